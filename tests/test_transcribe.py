"""Long recordings, guards, word times and subtitles."""

import io
import json
import shutil
import subprocess
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.decoding import seq2seq, subtitles, vad
from minasr.decoding.coverage import Part, covering
from minasr.decoding.segmentation import cut_at_pauses, overlapping_windows
from minasr.decoding.sequential import closed_segments
from minasr.decoding.speech_only import SpeechOnly
from minasr.decoding.word_times import dynamic_time_warping
from minasr.text.repetition import is_loop
from minasr.types import Transcript, UserError, Word

from helpers import SAMPLE, WORDS, noise, run_python, run_training, sung, tone, write_jsonl

SPEECH = soundfile.read(SAMPLE / "audio" / "test-000.ogg", dtype="float32")[0]


@given(st.integers(0, 5000), st.integers(1, 9))
def test_windows_tile_the_recording(length, blocks):
    wave = np.arange(length, dtype=np.float32)
    windows = list(overlapping_windows(iter(np.array_split(wave, blocks)), 1000, 100))
    assert np.array_equal(np.concatenate([window[start:end] for window, start, end in windows]), wave)
    assert max(len(window) for window, _, _ in windows) <= 1000


@pytest.mark.parametrize("eager_from", [None, 1.0])
def test_cuts_fall_in_pauses_and_lose_nothing(eager_from):
    wave = np.concatenate(
        [np.concatenate([noise(16000 * seconds), np.zeros(8000, np.float32)]) for seconds in [3, 7, 2, 11] * 5]
    )
    pieces = list(cut_at_pauses(iter(np.array_split(wave, 11)), 30, eager_from))
    assert np.array_equal(np.concatenate([piece for _, piece in pieces]), wave)
    assert len(pieces) == 20 if eager_from else 4 < len(pieces) < 9
    for start, piece in pieces[1:]:
        assert len(piece) <= 480_000 and not wave[round(start * 16000) - 800 :][:1600].any()


def test_a_late_pause_fills_the_window_even_if_an_earlier_one_is_a_little_quieter():
    wave = noise(40 * 16000)
    wave[16 * 16000 : 17 * 16000] *= 0.01
    wave[28 * 16000 : 29 * 16000] *= 0.02
    _, (start, _) = cut_at_pauses(iter([wave]), 30, None)
    assert 28 < start < 29


def test_a_long_recording_loses_and_doubles_no_word(tone_model, tmp_path):
    words = np.random.default_rng(0).choice(list(WORDS), 320).tolist()
    soundfile.write("long.wav", sung(" ".join(words)), 16000)  # 70 s, with a word every 0.22 s
    asr = minasr.load(tone_model)
    for result in (asr.transcribe("long.wav", words=True), asr.transcribe("long.wav", words=True, beam=4)):
        assert result.text.split() == [word.text for word in result.words] == words
        assert all(abs((word.start + word.end) / 2 - (0.14 + 0.22 * at)) < 0.11 for at, word in enumerate(result.words))
    scored = minasr.evaluate(
        asr, write_jsonl(tmp_path / "long.jsonl", [{"audio": "long.wav", "text": " ".join(words), "duration": 1}])
    )
    assert scored.wer == 0 and scored.audio_seconds == pytest.approx(70.46)


def test_forced_alignment(tone_model, folders):
    asr, wave = minasr.load(tone_model), sung("do re mi")
    words = asr.align(wave, "Do, — RE mi!", 16000)
    assert [word.text for word in words] == ["Do, —", "RE", "mi!"]
    assert all(
        abs((word.start + word.end) / 2 - (0.14 + 0.22 * at)) < 0.11 and word.confidence > 0.5
        for at, word in enumerate(words)
    )
    assert [word.text for word in asr.align(wave, "[music] do 5 mï", 16000)] == ["do", "5", "mï"]
    assert [word.text for word in minasr.load(folders["s2t"]).align(wave, "do re", 16000)] == ["do", "re"]


NOT_SPEECH = {
    "zeros": np.zeros(160_000, np.float32),
    "faint noise": 0.01 * noise(160_000),
    "loud noise": 3 * noise(160_000),
    "rumble": np.convolve(noise(160_000), np.ones(100, np.float32) / 100),
    "hum": 0.01 * sum(tone(50.1 * harmonic, 40) / harmonic for harmonic in (1, 2, 3, 5)),
    "hum after silence": np.concatenate([np.zeros(200_000, np.float32), 0.01 * tone(60, 5)]),
}


@pytest.mark.real_vad
@pytest.mark.parametrize("name", ["group", "s2t", "whisper"])
def test_no_speech_gives_no_text(folders, name):
    asr = minasr.load(folders[name])
    assert [result.text for result in asr.transcribe(list(NOT_SPEECH.values()), 16000)] == [""] * len(NOT_SPEECH)
    assert asr.transcribe(NOT_SPEECH["loud noise"], 16000, guards=False).text


@pytest.mark.real_vad
def test_quiet_noisy_and_sparse_speech_count_as_speech():
    sparse = np.concatenate([np.zeros(300_000, np.float32), SPEECH[:12000]])
    for wave in (SPEECH * 10**-1.5, SPEECH + noise(len(SPEECH)) * 5 * SPEECH.std(), sparse + 0.01 * noise(len(sparse))):
        assert vad.has_speech(wave.astype(np.float32))


def test_a_whisper_without_timestamps_transcribes_all_of_two_minutes(folders, quick, monkeypatch):
    run_training(
        **quick | {"init": folders["whisper"], "max_steps": 1},
        model="whisper",
        language="en",
        restyle=False,
        packing=False,
    )
    asr, seen = minasr.load(quick["out"] / "last"), []
    encode = asr.checkpoint.model.encode
    monkeypatch.setattr(
        asr.checkpoint.model, "encode", lambda audio, lengths: seen.extend(lengths.tolist()) or encode(audio, lengths)
    )
    monkeypatch.setattr("minasr.decoding.fallback.TEMPERATURES", ())
    wave = np.tile(SPEECH, 50)[: 120 * 16000]
    assert asr.transcribe(wave, 16000, vad=False).text and sum(seen) == len(wave) and max(seen) <= 480_000
    with pytest.raises(UserError, match="without timestamps"):
        asr.transcribe(wave, 16000, long_form="timestamps")


def test_a_loop_is_retried_and_then_cut_short(folders, monkeypatch):
    asr = minasr.load(folders["whisper-448"])
    script = asr.checkpoint.tokenizer.encode("do re " * 300)

    def dictate(log_probs, histories):
        log_probs[:] = -torch.inf
        log_probs[:, script[len(histories[0])]] = 0

    monkeypatch.setattr("minasr.decoding.seq2seq_pipeline.filters_for", lambda checkpoint: [dictate])
    result = asr.transcribe(SPEECH, 16000, language="en")
    assert result.text == "do re" == " ".join(word.text for word in result.words) and "loop" in result.warnings[0]
    assert not is_loop("मैं मोहन के साथ गेंद खेलने जा रहा हूँ। क्या पहनने वाली हो? मुझे नहीं पता कि वह कहाँ है।")


@given(st.lists(st.integers(95, 110), max_size=12))
def test_timestamp_seeking_always_advances(tokens):
    kept, advance = closed_segments(tokens, 100, 3000)
    assert 0 < advance <= 3000 and kept == tokens[: len(kept)]


def test_the_attention_path_follows_the_blocks():
    assert dynamic_time_warping(np.repeat(np.eye(4), [3, 1, 5, 2], axis=1)) == [0, 3, 4, 9]


@pytest.mark.parametrize("name", ["s2t", "whisper"])
def test_attention_words_are_ordered_and_spell_the_text(folders, name):
    result = minasr.load(folders[name]).transcribe(SPEECH, 16000, words=True, guards=False)
    assert "".join(word.text for word in result.words) == "".join(result.text.split()) != ""
    times = [time for word in result.words for time in (word.start, word.end)]
    assert times == sorted(times) and times[0] < times[-1] <= len(SPEECH) / 16000 + 0.04
    assert sum(word.end - word.start for word in result.words) > 0.1


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("name", ["s2t", "whisper"])
@torch.inference_mode()
def test_the_steps_of_a_search_equal_teacher_forcing(folders, name, beam):
    """Rows move as beams fork and clips finish, and word times must follow each clip's own."""
    asr = minasr.load(folders[name])
    model, tokenizer, options = asr.checkpoint.model, asr.checkpoint.tokenizer, asr.options(beam=beam, words=True)

    def first_row_ends(log_probs, histories):
        if len(histories[0]) == 3:
            log_probs[:beam, torch.arange(log_probs.shape[1]) != tokenizer.end] = -torch.inf

    memory, frames = seq2seq.encode(model, [SPEECH, noise(9000), tone(300, 1)])
    found = seq2seq.search(model, tokenizer, memory, frames, [[5, 6]] * 3, [first_row_ends], options)
    assert len(found[0][0].tokens) <= 3 < len(found[2][0].tokens)
    for row, (best, *_) in enumerate(found):
        assert len(best.steps) == len(best.tokens) + 1
        for count in range(min(len(best.tokens), 6)):
            cache = model.decoder.new_cache(memory[row : row + 1], frames[row : row + 1])
            cache.cross_queries = []
            probs = model.next_logits(torch.tensor([[5, 6, *best.tokens[:count]]]), cache).softmax(dim=-1)
            assert best.steps[count].prob == pytest.approx(float(probs[0, best.tokens[count]]), rel=1e-3)
            torch.testing.assert_close(best.steps[count].queries, torch.cat(cache.cross_queries), atol=1e-4, rtol=1e-3)


def test_threads_that_share_a_whisper_get_the_same_word_times(folders):
    asr = minasr.load(folders["whisper"])
    waves = [SPEECH[: 16000 + 2000 * number] for number in range(8)]

    def words(wave):
        return asr.transcribe(wave, 16000, words=True, guards=False).words

    alone = list(map(words, waves))
    with ThreadPoolExecutor(4) as pool:
        assert all(alone) and list(pool.map(words, waves * 2)) == alone * 2


def test_the_command_line_aligns_a_transcript(tone_model, cli):
    soundfile.write("a.wav", sung("do re mi"), 16000)
    Path("a.txt").write_text("Do, re\r\nmi!\r\n", encoding="utf-16")
    status, out, _ = cli("transcribe", "--checkpoint", tone_model, "a.wav", "--align", "a.txt", "--format", "json")
    words = json.loads(out)["words"]
    assert status == 0 and [word["text"] for word in words] == ["Do,", "re", "mi!"]
    assert [(word["start"] + word["end"]) / 2 for word in words] == pytest.approx([0.14, 0.36, 0.58], abs=0.11)
    lines = cli("transcribe", "--checkpoint", tone_model, "a.wav", "--align", "a.txt")[1].splitlines()
    assert lines == [f"{word['start']:.2f}\t{word['end']:.2f}\t{word['text']}" for word in words]


@pytest.mark.parametrize("name", ["group", "s2t", "whisper"])
def test_nbest_gives_different_transcripts_best_first(folders, cli, name):
    soundfile.write("a.wav", SPEECH, 16000)
    flags = ["--checkpoint", folders[name], "a.wav", "--format", "json", "--no-guards", "--beam", 4]
    one, three = (json.loads(cli("transcribe", *flags, "--nbest", count)[1]) for count in (1, 3))
    texts, scores = zip(*three["alternatives"], strict=True)
    assert len(set(texts)) == 3 and list(scores) == sorted(scores, reverse=True)
    assert one["alternatives"] == three["alternatives"][:1] == [[three["text"], three["score"]]]


def test_one_bad_file_is_reported_and_the_rest_go_on(tone_model, cli):
    Path("in/sub").mkdir(parents=True)
    soundfile.write("in/a.wav", sung("do re"), 16000), soundfile.write("in/sub/c.flac", sung("mi"), 16000)
    Path("in/b.wav").write_text("not audio")
    assert [(result.text, bool(result.error)) for result in minasr.load(tone_model).transcribe("in")] == [
        ("do re", False),
        ("", True),
        ("mi", False),
    ]
    status, out, err = cli("transcribe", "--checkpoint", tone_model, "in", "--format", "json")
    assert (
        status == 2
        and "b.wav" in err
        and [json.loads(line)["words"][0]["text"] for line in out.splitlines()] == ["do", "mi"]
    )
    assert cli("transcribe", "--checkpoint", tone_model, "in/a.wav")[:2] == (0, "do re\n")
    cli("transcribe", "--checkpoint", tone_model, "in", "--format", "srt", "--out", "out")
    assert "do re" in Path("out/a.srt").read_text() and "mi" in Path("out/sub/c.srt").read_text()
    assert (
        "Keeping 2 files" in cli("transcribe", "--checkpoint", tone_model, "in", "--format", "srt", "--out", "out")[2]
    )


@given(st.lists(st.tuples(st.text("abc.", min_size=1, max_size=15), st.floats(0, 2), st.floats(0.02, 1)), max_size=60))
def test_cues_are_readable_ordered_and_complete(parts):
    words, now = [], 0.0
    for text, gap, length in parts:
        words.append(Word(text, now + gap, now := now + gap + length, 1.0))
    cues = subtitles.timed_lines(words, 42, 7.0)
    assert " ".join(line for _, _, lines in cues for line in lines).split() == [word.text for word in words]
    assert all(
        len(lines) <= 2 and max(map(len, lines)) <= 42 and 0 < end - start <= 7.001 for start, end, lines in cues
    )
    assert all(before[1] <= after[0] for before, after in pairwise(cues))


def spoken(text, pauses=()):
    words, now = [], 0.0
    for word in text.split():
        words.append(Word(word, now, now + 0.3, 1.0))
        now += 0.3 + (0.9 if word in pauses else 0.02)
    return words


def test_cues_end_at_sentences_clauses_and_pauses_with_no_stranded_word():
    first = "When the last of the boats had come in from the bay,"
    second = "Mr. Hale went down to the harbour to count them all again."
    assert [cue.text for cue in subtitles.cues(spoken(f"{first} {second} It was late."))] == [
        first,
        second,
        "It was late.",
    ]
    run_on = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
    assert [cue.text.split()[-1] for cue in subtitles.cues(spoken(run_on, ["nine"]))] == ["nine", "fifteen"]
    assert min(len(cue.text.split()) for cue in subtitles.cues(spoken(run_on))) > 1


def test_lines_never_break_inside_a_grapheme_cluster():
    text = "น้ำที่นี่ไม่ใช่น้ำที่ฉันต้องการเลยแม้แต่นิดเดียว" * 2
    words = [Word(letter, at / 20, (at + 1) / 20, 1.0) for at, letter in enumerate(text)]
    for width in range(10, 30):
        lines = [line for _, _, cue in subtitles.timed_lines(words, width, 7.0) for line in cue]
        assert "".join(lines) == text and all(
            unicodedata.category(line[0]) == "Lo" and line[0] != "ำ" for line in lines
        )
        assert max(map(subtitles.width_of, lines)) <= width


def test_a_transcript_has_segments_and_writes_subtitles_from_bytes_files_and_stdin(tone_model, cli, monkeypatch):
    soundfile.write("a.wav", sung("do re mi fa " * 4), 16000)
    asr, data = minasr.load(tone_model), Path("a.wav").read_bytes()
    result = asr.transcribe("a.wav")
    with open("a.wav", "rb") as file:
        assert asr.transcribe(data) == asr.transcribe(file) == result
    assert [segment.text for segment in result.segments] == [result.text] and result.vtt().startswith("WEBVTT")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    out = cli("transcribe", "--checkpoint", tone_model, "-", "--format", "srt", "--line-width", 12, "--cue-seconds", 2)[
        1
    ]
    assert out == result.srt(12, 2) != result.srt() and all(
        len(line) <= 12 for line in out.splitlines() if ">" not in line
    )
    with pytest.raises(UserError, match="words=True"):
        asr.transcribe("a.wav", words=False).srt()


def test_long_silences_are_skipped_and_times_stay_the_recordings_own(tone_model):
    silence = 0.01 * noise(40 * 16000)
    words = (
        minasr.load(tone_model).transcribe(np.concatenate([silence, sung("do re"), silence, sung("mi")]), 16000).words
    )
    assert [word.text[-1] for word in words] == ["o", "e", "i"]  # after a pause, this model drops a first letter
    assert [(word.start + word.end) / 2 for word in words] == pytest.approx([40.14, 40.36, 80.64], abs=0.11)


def test_runs_of_speech_follow_their_audio_when_silence_is_cut_out():
    runs = [(0.1, 1.0), (1.5, 2.0), (9.0, 10.5), (20.0, 21.0)]
    clock = np.arange(22 * 16000, dtype=np.float32) / 16000
    shortened = SpeechOnly(lambda: iter([clock]), runs)
    heard = np.concatenate(list(shortened.stream()))
    assert len(heard) < 7 * 16000
    assert heard[(np.array(shortened.speech) * 16000).round().astype(int)] == pytest.approx(np.array(runs), abs=1e-3)


def test_speech_that_a_transcript_skipped_is_decoded_again():
    gap = np.zeros(8000, np.float32)
    wave = np.concatenate([tone(300, 2), gap, tone(700, 2), gap, tone(1500, 2)])

    calls = []

    def decode(parts):
        waves = [part.wave for part in parts]
        calls.append([part.language for part in parts])
        names = [
            {300: "first", 700: "second", 1500: "third"}[round(np.abs(np.fft.rfft(each, 16000)).argmax(), -2)]
            for each in waves
        ]
        return [
            Transcript(f"{name} of three words", [Word("x" * 20, 0, len(each) / 16000, 1)])
            for name, each in zip(names, waves, strict=True)
        ]

    skipped = Transcript("first third", [Word("x" * 20, 0, 2, 1), Word("x" * 20, 5, 7, 1)])
    speech = [(0, 2), (2.5, 4.5), (5, 7)]
    complete = replace(skipped, words=[*skipped.words[:1], Word("x" * 20, 2.5, 4.5, 1), *skipped.words[1:]])
    parts = [Part(wave, speech, language) for language in ("de", "en", "es")]
    first, second, third = covering(parts, [skipped, complete, skipped], decode)
    assert first.text.split()[::4] == third.text.split()[::4] == ["first", "second", "third"]
    assert [word.start for word in third.words] == pytest.approx([0, 2.25, 4.75], abs=0.25)
    assert second is complete
    assert [call for call in calls if call] == [["de"] * 3 + ["es"] * 3]


@pytest.mark.real_vad
def test_the_voice_detector_equals_silero_s_own():
    script = (
        "import silero_vad, soundfile, sys, torch; wave = torch.tensor(soundfile.read(sys.argv[1], dtype='float32')[0])"
    )
    script += "; print(silero_vad.load_silero_vad().audio_forward(wave[None], 16000)[0].tolist())"
    wanted = json.loads(run_python("-c", script, SAMPLE / "audio" / "test-000.ogg").stdout)  # it sets torch's threads
    with torch.no_grad():
        assert vad._model()(torch.from_numpy(SPEECH)).tolist() == pytest.approx(wanted, abs=1e-4)


HOSTILE = [Word(text, 3661 + at, 3661.5 + at, 1.0) for at, text in enumerate(["<script>", "a-->b", "{\\an8}", "R&D"])]


def test_markup_stays_text_in_subtitles():
    assert (
        subtitles.vtt(HOSTILE) == "WEBVTT\n\n01:01:01.000 --> 01:01:04.500\n&lt;script&gt; a--&gt;b {\\an8} R&amp;D\n\n"
    )
    assert subtitles.srt(HOSTILE) == "1\n01:01:01,000 --> 01:01:04,500\n‹script› a--›b ｛＼an8｝ R&D\n\n"


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="FFmpeg is not installed")
@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_ffmpeg_reads_the_subtitles(kind):
    Path(f"a.{kind}").write_text(getattr(subtitles, kind)(HOSTILE), encoding="utf-8")
    converted = subprocess.run(
        ["ffmpeg", "-v", "error", "-i", f"a.{kind}", "-f", "ass", "-"],
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    assert "1:01:01.00,1:01:04.50" in converted.stdout and "script" in converted.stdout and not converted.stderr
