"""Long recordings, guards, word times and subtitles."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.decoding import subtitles, vad
from minasr.decoding.segmentation import cut_at_pauses, overlapping_windows
from minasr.decoding.sequential import closed_segments
from minasr.decoding.word_times import dynamic_time_warping
from minasr.text.repetition import is_loop
from minasr.types import UserError, Word

from helpers import SAMPLE, WORDS, noise, run_training, sung, tone, write_jsonl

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
    assert [word.text for word in words] == ["Do,", "RE", "mi!"]
    assert all(
        abs((word.start + word.end) / 2 - (0.14 + 0.22 * at)) < 0.11 and word.confidence > 0.5
        for at, word in enumerate(words)
    )
    for model, text, message in (
        (asr, "do 5", "'5' cannot be aligned"),
        (asr, "do " * 99, "too long"),
        (minasr.load(folders["s2t"]), "do", "needs a CTC"),
    ):
        with pytest.raises(UserError, match=message):
            model.align(wave, text, 16000)


NOT_SPEECH = {
    "zeros": np.zeros(160_000, np.float32),
    "faint noise": 0.01 * noise(160_000),
    "loud noise": 3 * noise(160_000),
    "rumble": np.convolve(noise(160_000), np.ones(100, np.float32) / 100),
    "hum": 0.01 * sum(tone(50.1 * harmonic, 40) / harmonic for harmonic in (1, 2, 3, 5)),
    "hum after silence": np.concatenate([np.zeros(200_000, np.float32), 0.01 * tone(60, 5)]),
}


@pytest.mark.parametrize("name", ["group", "s2t", "whisper"])
def test_no_speech_gives_no_text(folders, name):
    asr = minasr.load(folders[name])
    assert [result.text for result in asr.transcribe(list(NOT_SPEECH.values()), 16000)] == [""] * len(NOT_SPEECH)
    assert asr.transcribe(NOT_SPEECH["loud noise"], 16000, guards=False).text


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
    assert asr.transcribe(wave, 16000).text and sum(seen) == len(wave) and max(seen) <= 480_000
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
    assert result.text == "do re" and "loop" in result.warnings[0]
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
    assert "exists already" in cli("transcribe", "--checkpoint", tone_model, "in", "--format", "srt", "--out", "out")[2]


@given(st.lists(st.tuples(st.text("abc.", min_size=1, max_size=15), st.floats(0, 2), st.floats(0.02, 1)), max_size=60))
def test_cues_are_readable_ordered_and_complete(parts):
    words, now = [], 0.0
    for text, gap, length in parts:
        words.append(Word(text, now + gap, now := now + gap + length, 1.0))
    cues = list(subtitles.cues(words))
    assert " ".join(line for _, _, lines in cues for line in lines).split() == [word.text for word in words]
    assert all(
        len(lines) <= 2 and max(map(len, lines)) <= 42 and 0 < end - start <= 7.001 for start, end, lines in cues
    )
    assert all(before[1] <= after[0] for before, after in pairwise(cues))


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
