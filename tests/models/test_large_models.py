"""The published models of over 1 GB, against Transformers: `pytest -m large`."""

import pytest
import torch
import transformers as hf

import minasr
from minasr.core.masking import pad
from minasr.core.text import basic
from minasr.data import audio
from minasr.models.loading import locate
from minasr.models.w2v_bert import W2vBert, W2vBertConfig
from minasr.records import Clip

from helpers import SAMPLE, read_jsonl, run_training, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.large, pytest.mark.real_vad]
ROWS = [row | {"audio": str(SAMPLE / row["audio"])} for row in read_jsonl(SAMPLE / "test.jsonl")[:3]]
WAVES = [audio.read(Clip(row["audio"])) for row in ROWS]
GRANITE = "ibm-granite/granite-speech-5.0-470m-turboctc"
TURBO = "openai/whisper-large-v3-turbo"


def texts_of(name, waves, precision, **options):
    return [
        each.text for each in minasr.load(name, precision=precision).transcribe(waves, 16000, guards=False, **options)
    ]


@pytest.mark.parametrize("name", ["nvidia/parakeet-tdt-0.6b-v3", "nvidia/parakeet-ctc-0.6b"])
def test_parakeet_text(name):
    folder = locate(name)
    theirs = (hf.ParakeetForTDT if "tdt" in name else hf.ParakeetForCTC).from_pretrained(folder, dtype=torch.float32)
    processor, wanted = hf.AutoProcessor.from_pretrained(folder), []
    for wave in WAVES:
        written = theirs.generate(**processor(wave, sampling_rate=16000, return_tensors="pt"))
        wanted += processor.batch_decode(getattr(written, "sequences", written), skip_special_tokens=True)
    del theirs
    assert texts_of(name, WAVES, "fp32") == [text.strip() for text in wanted]


def test_granite_text():
    folder = locate(GRANITE)
    theirs = hf.GraniteSpeech5ForCTC.from_pretrained(folder, dtype=torch.float32)
    processor = hf.AutoProcessor.from_pretrained(folder)
    written = [theirs.generate(**processor(wave, sampling_rate=16000))[0] for wave in WAVES]
    del theirs
    assert texts_of(GRANITE, WAVES, "fp32") == [
        processor.decode(ids, skip_special_tokens=True).strip() for ids in written
    ]


@torch.no_grad()
def test_w2v_berts_encoder_alone_and_padded():
    folder = locate("facebook/w2v-bert-2.0")
    theirs, extractor = hf.Wav2Vec2BertModel.from_pretrained(folder), hf.AutoFeatureExtractor.from_pretrained(folder)
    with torch.device("meta"):
        ours = W2vBert(W2vBertConfig()).eval()
    ours.load_state_dict(theirs.state_dict(), assign=True)
    padded, _ = ours(*pad(WAVES))
    for wave, row in zip(WAVES, padded, strict=True):
        inputs = extractor(wave, sampling_rate=16000, return_tensors="pt")
        wanted = theirs(**inputs).last_hidden_state[0, : inputs.attention_mask.sum()]
        for found in (row, ours(*pad([wave]))[0][0]):
            torch.testing.assert_close(found[: len(wanted)], wanted, atol=1e-3, rtol=0)


def test_whisper_turbo_text_in_float32_and_int8():
    theirs = hf.WhisperForConditionalGeneration.from_pretrained(TURBO, dtype=torch.float32)
    processor = hf.AutoProcessor.from_pretrained(TURBO)
    written = theirs.generate(**processor(WAVES[:2], sampling_rate=16000, return_tensors="pt"), language="en")
    wanted = [text.strip() for text in processor.batch_decode(written, skip_special_tokens=True)]
    del theirs
    assert texts_of(TURBO, WAVES[:2], "fp32", language="en") == wanted
    assert list(map(basic, texts_of(TURBO, WAVES[:2], "int8", language="en"))) == list(map(basic, wanted))


def test_whisper_turbo_takes_two_lora_steps(tmp_path):
    corpora = {
        "train": write_jsonl(tmp_path / "t.jsonl", ROWS[:1]),
        "valid": write_jsonl(tmp_path / "v.jsonl", ROWS[2:]),
    }
    settings = {
        "lora": 8,
        "max_steps": 2,
        "eval_every": 2,
        "restyle": False,
        "checkpointing": True,
        "batch_seconds": 10,
    }
    reports = run_training(init=TURBO, language="en", out="run", **corpora, **settings)
    assert [report.metrics["grad_norm"] > 0 for report in reports if report.kind == "step"] == [True, True]
