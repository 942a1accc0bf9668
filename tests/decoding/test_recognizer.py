"""Transcribing and aligning recordings of any length."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import minasr
from minasr.core.types import UserError
from minasr.decoding.ctc import CTCDecoder
from minasr.records import Decoded

from helpers import (
    SPEECH,
    WORDS,
    noise,
    run_training,
    sung,
    write_jsonl,
)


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


def test_a_whisper_without_timestamps_transcribes_all_of_two_minutes(folders, quicker, monkeypatch):
    run_training(
        **quicker | {"init": folders["whisper"], "max_steps": 1},
        model="whisper",
        language="en",
        restyle=False,
        packing=False,
    )
    asr, seen = minasr.load(quicker["out"] / "last"), []
    encode = asr.checkpoint.model.encode
    monkeypatch.setattr(
        asr.checkpoint.model, "encode", lambda audio, lengths: seen.extend(lengths.tolist()) or encode(audio, lengths)
    )
    monkeypatch.setattr("minasr.decoding.guards.TEMPERATURES", ())
    wave = np.tile(SPEECH, 50)[: 120 * 16000]
    assert asr.transcribe(wave, 16000, vad=False).text and sum(seen) == len(wave) and max(seen) <= 480_000
    with pytest.raises(UserError, match="without timestamps"):
        asr.transcribe(wave, 16000, long_form="timestamps")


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


def test_decoding_halves_a_batch_that_does_not_fit(tone_model, tones, monkeypatch, caplog):
    asr, decode = minasr.load(tone_model), CTCDecoder.decode_batch
    expected = minasr.evaluate(asr, tones["valid"]).hypotheses

    def small_memory(decoder, batch, options):
        if len(batch) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return decode(decoder, batch, options)

    monkeypatch.setattr(CTCDecoder, "decode_batch", small_memory)
    assert minasr.evaluate(asr, tones["valid"]).hypotheses == expected and "ran out of memory" in caplog.text


def test_a_plain_family_does_its_own_decoding(folders):
    class Counting(minasr.Family):
        name, model_types = "counting", ("wav2vec2",)

        def load(self, files, weights):
            return torch.nn.Linear(1, 1), None

        def decode_batch(self, checkpoint, waves, languages, options):
            return [Decoded(f"{len(wave)} {language}") for wave, language in zip(waves, languages, strict=True)]

        def decode_long(self, checkpoint, recordings, options, progress):
            for index, recording in recordings.items():
                yield index, Decoded(f"long {sum(map(len, recording.stream()))}")

    minasr.register(Counting())
    asr = minasr.load(folders["group"], fast=False)
    results = asr.transcribe([noise(61 * 16000), noise(800)], 16000, language="sw", vad=False)
    assert [result.text for result in results] == ["long 976000", "800 sw"]


@pytest.mark.parametrize("name", ["layer", "tdt", "s2t", "whisper"])
def test_a_transcripts_language_is_the_same_on_every_route(folders, monkeypatch, name):
    monkeypatch.setattr("minasr.decoding.guards.TEMPERATURES", ())
    asr = minasr.load(folders[name])
    monkeypatch.setattr(asr.decoder, "one_pass_seconds", lambda options: 1.0)
    short, long, silent, long_and_silent = sung("do"), sung("do re mi fa do"), np.zeros(8000), np.zeros(32000)
    results = asr.transcribe([short, long, silent, long_and_silent], 16000, language="German", words=False)
    assert [result.language for result in results] == ["de"] * 4
