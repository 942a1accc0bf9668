"""Published checkpoints against Transformers, and against pinned transcripts."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from huggingface_hub import snapshot_download

import minasr
from minasr.core.masking import pad
from minasr.data import audio
from minasr.models.loading import load_checkpoint
from minasr.options import DecodeOptions
from minasr.records import Clip

from helpers import ROOT, SAMPLE, noise, read_jsonl, run_python, run_training, tone, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.real_vad]
WAV2VEC2, WHISPER = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"
ENGLISH_REVISION = "87c7102498dcde7456f24cfd30239ca606ed9063"
PINNED = SAMPLE / "audio" / "test-000.ogg"


def waves_of(manifest, count):
    return [audio.read(Clip(str(manifest.parent / row["audio"]))) for row in read_jsonl(manifest)[:count]]


@pytest.fixture(params=["synthetic", "real"])
def waves(request):
    real = request.param == "real"
    return waves_of(
        request.getfixturevalue("corpora") / "librispeech" / "bench.jsonl" if real else SAMPLE / "test.jsonl", 3
    )


@torch.no_grad()
def test_wav2vec2_logits_and_text(waves):
    theirs, processor = (hf.Wav2Vec2ForCTC.from_pretrained(WAV2VEC2), hf.AutoProcessor.from_pretrained(WAV2VEC2))
    wanted = [
        theirs(processor(wave, sampling_rate=16000, return_tensors="pt").input_values).logits[0] for wave in waves
    ]
    logits, frames = load_checkpoint(WAV2VEC2).model.logits(*pad(waves))
    for row, count, alone in zip(logits, frames, wanted, strict=True):
        # Logits reach 30 here, and Transformers' own two attention kernels differ by up to 2e-3.
        torch.testing.assert_close(row[:count], alone, atol=5e-3, rtol=0)
    assert [result.text for result in minasr.load(WAV2VEC2).transcribe(waves, 16000)] == [
        processor.decode(each.argmax(-1)) for each in wanted
    ]


@pytest.mark.parametrize("beam", [1, 5])
@pytest.mark.parametrize("name", [WHISPER, "openai/whisper-tiny.en"])
def test_whisper_text(waves, name, beam):
    if name != WHISPER:  # one fixed revision, so that both libraries read the same files
        name = snapshot_download(name, revision=ENGLISH_REVISION, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    theirs, processor = hf.WhisperForConditionalGeneration.from_pretrained(name), hf.AutoProcessor.from_pretrained(name)
    features = [processor(wave, sampling_rate=16000, return_tensors="pt").input_features for wave in waves]
    wanted = [
        processor.decode(theirs.generate(each, num_beams=beam)[0], skip_special_tokens=True).strip()
        for each in features
    ]
    assert [result.text for result in minasr.load(name).transcribe(waves, 16000, beam=beam, guards=False)] == wanted


def test_whisper_translates_german_into_english(corpora):
    asr, clips = minasr.load(WHISPER), sorted((corpora / "common-voice" / "de").rglob("*.mp3"))[:6]
    german, english = (
        " ".join(result.text for result in asr.transcribe(clips, language="de", task=task)).lower().split()
        for task in ("transcribe", "translate")
    )
    assert "the" in english and "the" not in german


def test_whispers_word_times_fall_on_the_speech():
    speech, silence = audio.read(Clip(str(PINNED))), np.zeros(3 * 16000, np.float32)
    words = minasr.load(WHISPER).transcribe(np.concatenate([silence, speech, silence]), 16000, words=True).words
    assert len(words) >= 4 and all(before.start < after.start for before, after in pairwise(words))
    assert 3 < words[0].end < 4 and 2 < words[-1].end - len(speech) / 16000 < 3.1


@pytest.mark.parametrize(
    ("name", "text"),
    [(WAV2VEC2, "SWITCH HIM FROM NAPROXEN TO TRAMMADOL"), (WHISPER, "Switch him from naprox into tramadol.")],
)
def test_pinned_transcripts_and_quiet_speech(name, text):
    asr = minasr.load(name)
    assert asr.transcribe(PINNED).text == text
    assert (
        asr.transcribe(audio.read(Clip(str(PINNED))) * 10**-1.5, 16000).text.lower().split()[:2]
        == text.lower().split()[:2]
    )
    assert asr.transcribe(0.01 * tone(50, 40) + 0.001 * noise(640_000), 16000).text == ""


@torch.inference_mode()
def test_whisper_timestamps_on_over_a_minute(corpora):
    wave = np.concatenate(waves_of(corpora / "librispeech" / "valid.jsonl", 9))
    theirs, processor = (
        hf.WhisperForConditionalGeneration.from_pretrained(WHISPER),
        hf.AutoProcessor.from_pretrained(WHISPER),
    )
    inputs = processor(
        wave, sampling_rate=16000, truncation=False, padding="longest", return_attention_mask=True, return_tensors="pt"
    )
    wanted = processor.decode(
        theirs.generate(**inputs, language="en", return_timestamps=True, temperature=0.0)[0], skip_special_tokens=True
    )
    asr = minasr.load(WHISPER)
    ours = asr.decoder.decode_by_timestamps(lambda: iter([wave]), "en", DecodeOptions(guards=False), print)
    assert len(wave) > 60 * 16000 and ours.text == wanted.strip()


def test_words_at_40_seconds_are_transcribed():
    speech = audio.read(Clip(str(PINNED)))
    wave = np.concatenate([speech, np.zeros(40 * 16000 - len(speech), np.float32), speech, np.zeros(32000, np.float32)])
    asr = minasr.load(WHISPER)
    for method in ("pauses", "timestamps"):
        late = [
            word
            for word in asr.transcribe(wave, 16000, words=True, language="en", long_form=method).words
            if word.start > 39.5
        ]
        assert len(late) >= 4 and late[0].text == asr.transcribe(PINNED).text.split()[0]


def test_whisper_follows_a_change_of_language_and_skips_music(corpora):
    def read(path):
        return audio.read(Clip(str(corpora / path)))

    music = np.resize(read(next((corpora / "noise" / "valid").glob("music*"))), 10 * 16000)
    wave = np.concatenate([music, read("librivox/en.mp3")[: 45 * 16000], read("librivox/de.mp3")[: 60 * 16000]])
    result = minasr.load(WHISPER).transcribe(wave, 16000)
    assert "creatures" in result.text and " und " in result.text and result.words[0].start > 9
    assert any("from en to de" in warning for warning in result.warnings)


@pytest.mark.parametrize("name", [WAV2VEC2, WHISPER])
def test_prepare_on_real_speech_leaves_out_what_does_not_match(corpora, cli, name):
    manifest = corpora / "librispeech" / "valid.jsonl"
    waves, texts = waves_of(manifest, 3), [row["text"].capitalize() + "." for row in read_jsonl(manifest)[:3]]
    soundfile.write("talk.flac", np.concatenate(waves), 16000)
    Path("talk.txt").write_text(f"Part 2\n\n{texts[0]} {texts[2]} Nobody ever reads this sentence aloud.")
    assert cli("prepare", "talk.flac", "--checkpoint", name, "--out", "rows.jsonl")[0] == 0
    rows, edges = read_jsonl("rows.jsonl"), np.cumsum([len(wave) / 16000 for wave in waves])
    assert " ".join(row["text"] for row in rows) == f"{texts[0]} {texts[2]}"
    assert all(row["end"] < edges[0] + 0.5 or row["start"] > edges[1] - 0.5 for row in rows)


def test_a_fine_tuned_whisper_keeps_its_timestamps_in_faster_whisper():
    faster_whisper = pytest.importorskip("faster_whisper")
    rows = [row | {"audio": str(SAMPLE / row["audio"])} for row in read_jsonl(SAMPLE / "train.jsonl")[:24]]
    corpora = {"train": write_jsonl(Path("t.jsonl"), rows), "valid": write_jsonl(Path("v.jsonl"), rows[:2])}
    run_training(model="whisper", language="en", **corpora, out="run", max_steps=4, batch_seconds=30, eval_every=4)
    copied = "--copy_files", "tokenizer.json", "preprocessor_config.json"
    converted = run_python(
        "-m", "ctranslate2.converters.transformers", "--model", "run/last", "--output_dir", "ct2", *copied
    )
    assert converted.returncode == 0, converted.stderr
    wave = np.concatenate([np.pad(each, (0, 8000)) for each in waves_of(SAMPLE / "train.jsonl", 14)])
    segments = list(faster_whisper.WhisperModel("ct2", device="cpu").transcribe(wave, language="en", temperature=0)[0])
    scored = minasr.score(" ".join(row["text"] for row in rows[:14]), " ".join(each.text for each in segments))
    assert len(segments) >= 7 and segments[-1].end > len(wave) / 16000 - 3 > 30 and scored.wer < 0.5


def test_the_teacher_forcing_example_shows_two_numbers(tones):
    run_training(model="s2t", **tones, out="run", max_steps=30, eval_every=30)
    done = run_python(ROOT / "examples" / "teacher_forcing.py", "run/last", tones["valid"])
    assert (
        done.returncode == 0
        and f"{100 * read_jsonl('run/metrics.jsonl')[-1]['wer']:.1f}%" in done.stdout.splitlines()[-1]
    )
