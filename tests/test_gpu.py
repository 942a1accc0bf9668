"""CUDA: `pytest -m gpu`. They need no network: the audio is generated and the weights are random."""

import pytest
import torch

import minasr
from minasr.core.masking import pad
from minasr.core.speech2text import Speech2Text, Speech2TextConfig
from minasr.core.wav2vec2 import Wav2Vec2Config, Wav2Vec2ForCTC
from minasr.core.whisper import Whisper, WhisperConfig
from minasr.devices import cuda_settings
from minasr.models.granite import GraniteConfig, GraniteForCTC
from minasr.models.parakeet.transducer import Transducer, TransducerConfig
from minasr.models.w2v_bert import W2vBertConfig, W2vBertForCTC
from minasr.training import memory

from families import EVERY_FAMILY
from helpers import (
    NO_RANDOMNESS,
    ROOT,
    flags_of,
    make_batch,
    noise,
    read_jsonl,
    run_python,
    run_training,
    tone_corpus,
    weights_of,
)

pytestmark = pytest.mark.gpu
WAVES = [noise(80_000), noise(33_000, 1)]
REAL_SIZES = {
    "wav2vec2-base": lambda: Wav2Vec2ForCTC(Wav2Vec2Config()),
    "s2t-small": lambda: Speech2Text(Speech2TextConfig()),
    "whisper-tiny": lambda: Whisper(WhisperConfig()),
    "parakeet-tdt": lambda: Transducer(TransducerConfig(encoder_config={"num_hidden_layers": 2})),
    "granite": lambda: GraniteForCTC(GraniteConfig(encoder_config={"num_hidden_layers": 4})),
    "w2v-bert": lambda: W2vBertForCTC(W2vBertConfig(num_hidden_layers=2, add_adapter=True)),
}


@pytest.mark.parametrize("size", REAL_SIZES)
def test_the_gpu_computes_what_the_cpu_does(size):
    model, batch = REAL_SIZES[size]().eval(), make_batch(WAVES, [[2, 5, 6, 7, 2], [2, 8, 2]])
    wanted = model(batch).loss_sum
    with cuda_settings(torch.device("cuda"), False):
        found = model.cuda()(batch.to("cuda")).loss_sum
    torch.testing.assert_close(found.cpu(), wanted, rtol=1e-3, atol=0)


@pytest.mark.parametrize("size", REAL_SIZES)
@torch.no_grad()
def test_encoding_never_waits_for_the_gpu(size):
    model, (audio, lengths) = REAL_SIZES[size]().eval().cuda(), pad(WAVES)
    encode, audio = getattr(model, "logits", None) or model.encode, audio.cuda()
    encode(audio, lengths)  # one-off set-up may wait
    torch.cuda.set_sync_debug_mode(
        "warn" if size in ("s2t-small", "w2v-bert") else "error"
    )  # torchaudio copies its filters
    try:
        output, _ = encode(audio, lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.isfinite().all()


@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_training_lowers_the_loss_and_resumes_on_a_cpu(folders, quick, name, precision):
    model = minasr.load_checkpoint(folders[name]).family.name
    settings = quick | {"model": model, "init": folders[name], "restyle": False, "max_steps": 30, "eval_every": 30}
    assert "cuda" in run_training(**settings, device="auto", precision=precision)[0].metrics["device"]
    first, last = read_jsonl(quick["out"] / "metrics.jsonl")
    assert last["loss"] < first["loss"]
    assert run_training(**settings | {"max_steps": 31})[0].step == 30


@pytest.mark.parametrize(
    "options", [{"precision": each} for each in ("fp32", "tf32", "bf16", "fp16")] + [{"compile": True}], ids=str
)
def test_decoding_in_every_precision(tone_model, folders, tones, options):
    assert minasr.evaluate(minasr.load(tone_model, device="cuda", **options), tones["valid"]).wer < 0.1
    for name in ("s2t", "whisper"):
        results = minasr.load(folders[name], device="cuda", **options).transcribe(
            WAVES, 16000, beam=3, words=True, guards=False
        )
        assert all(result.score > -10 for result in results)


def test_the_heaviest_batch_is_tried_and_split(quick, monkeypatch, caplog):
    tried = []

    def small_gpu(trainer, rows):
        tried.append(len(rows))
        torch.empty(2**50 if len(rows) > 3 else 1, device="cuda")

    monkeypatch.setattr(memory, "try_batch", small_gpu)
    assert run_training(**quick | {"batch_seconds": 10}, device="cuda")[-1].step == 6 and "in parts" in caplog.text
    assert max(tried) > 3


@pytest.mark.parametrize("extra", ["lora", "retain", "teacher", "valid_precision"])
def test_a_run_with_an_extra_resumes(folders, quick, tone_model, tmp_path, extra):
    extras = {"lora": {"lora": 2}, "valid_precision": {"valid_precision": "fp16"}}
    extras["retain"] = {"retain": tone_corpus(tmp_path / "general", "g", 12, seed=7)}
    extras["teacher"] = {"teacher": tone_model, "unlabelled": tmp_path / "general"}
    settings = quick | {"init": folders["tdt"], "device": "cuda"} | extras[extra]
    run_training(**settings)
    assert [report.step for report in run_training(**settings | {"max_steps": 7}) if report.kind == "step"] == [7]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("shard", [False, True])
def test_two_gpus_give_one_gpus_weights(quick, shard):
    settings = quick | NO_RANDOMNESS | {"device": "cuda", "precision": "fp32", "lr": 1e-4}
    done = run_python(
        "-m", "torch.distributed.run", "--nproc-per-node", 2, ROOT / "train.py", *flags_of(**settings, shard=shard)
    )
    assert done.returncode == 0, done.stderr
    run_training(**settings | {"out": "alone", "accumulate": 2})
    torch.testing.assert_close(weights_of("alone/last"), weights_of("run/last"), atol=1e-4, rtol=0)
