import gc
import logging
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from filelock import FileLock
from hypothesis import settings

from minasr.cli.main import keep_freed_memory, main
from minasr.decoding import guards, vad
from minasr.models.wav2vec2.family import PRESETS
from minasr.utils import log

import helpers
from helpers import noise, read_jsonl, write_jsonl

FEW_BUCKETS = {"num_buckets": 16, "max_bucket_distance": 30}  # so that short clips reach the last one
NARROW_ADAPTERS = {
    "add_adapter": True,
    "output_hidden_size": 16,
    "num_adapter_layers": 2,
    "use_intermediate_ffn_before_adapter": True,
}
THIN_ENCODER = {"encoder_layers": 1, "encoder_attention_heads": 1}  # attention over 30 s is most of a test's time

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Tiny models gain nothing from more threads, and the other core runs another test.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = "20000"  # making a kernel for a tiny shape takes longer than running it
keep_freed_memory()


def pytest_collection_modifyitems(config, items):
    gc.freeze()  # or every collection walks through all that torch and Transformers imported
    gc.set_threshold(20_000)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
        if item.get_closest_marker("large") and "large" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="downloads a large model: ask for it with -m large"))


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    log.handlers, log.propagate = [], True  # as before the command line set it up
    log.setLevel(logging.INFO)
    monkeypatch.setattr("minasr.models.registry.REGISTERED", [])
    monkeypatch.setattr("minasr.models.registry.PLUGINS", [])


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Flushing a tiny checkpoint takes longer than training it, and only a power cut would show the difference."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def no_trimming_of_the_heap(monkeypatch):
    """A tiny model has nothing to give back, and each trim walks through all that Transformers has allocated."""
    for module in ("decoding.ctc", "decoding.decoder", "decoding.recognizer", "fast.inference"):
        monkeypatch.setattr(f"minasr.{module}.return_freed_memory", lambda: None)


@pytest.fixture(autouse=True)
def no_seeding_of_absent_gpus(monkeypatch):
    """Each step sets the seed, and torch formats the whole call stack for every kind of GPU that it has not started."""
    if not torch.accelerator.is_available():
        monkeypatch.setattr(torch, "manual_seed", torch.default_generator.manual_seed)


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    """Drawing the curves takes several times as long as training a tiny model."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("minasr.training.reports.plot_curves", lambda folder, history: None)


@pytest.fixture(autouse=True)
def one_retry_of_each_kind(request, monkeypatch):
    """A random model's text sets off every guard, 24 searches for one clip. Tests of decoding keep them all."""
    if request.path.parent.name != "decoding" and not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(guards, "TEMPERATURES", guards.TEMPERATURES[:1])
        monkeypatch.setattr(guards, "PAUSES_AND_NOISE", guards.PAUSES_AND_NOISE[:1])


@pytest.fixture(autouse=True)
def short_probe(request, monkeypatch):
    """Each run first decodes up to 48 training clips, which takes longer than its steps. Tests of that keep them."""
    if request.path.parent.name != "auditing" and not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("minasr.training.probe.PROBE_CLIPS", 2)
        monkeypatch.setattr("minasr.training.probe.PROBE_CHARACTERS", 20)


SILERO = vad.speech_probs


@pytest.fixture(autouse=True, scope="session")
def tones_count_as_speech():
    """The tiny models transcribe tones and noise, which Silero would rightly skip. So loudness stands in for it."""

    def by_loudness(wave):
        frames = np.pad(wave, (0, -len(wave) % vad.FRAME)).reshape(-1, vad.FRAME)
        loud = np.convolve(frames.std(axis=1) > 0.005, np.ones(5), "full")[2:-2] if len(frames) else np.zeros(0)
        return (loud > 0).astype(np.float32)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vad, "speech_probs", by_loudness)
        yield


@pytest.fixture(autouse=True)
def real_vad_where_marked(request, monkeypatch):
    if request.node.get_closest_marker("real_vad"):
        monkeypatch.setattr(vad, "speech_probs", SILERO)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Model folders written by Transformers, made when first asked for. Copy one before changing it."""
    makers = {
        "group": helpers.save_wav2vec2,
        "layer": lambda folder: helpers.save_wav2vec2(folder, "layer"),
        "hubert": lambda folder: helpers.save_wav2vec2(folder, model_type="hubert", feat_proj_layer_norm=False),
        "hubert-layer": lambda folder: helpers.save_wav2vec2(folder, "layer", model_type="hubert"),
        "wavlm": lambda folder: helpers.save_wav2vec2(folder, model_type="wavlm", **FEW_BUCKETS),
        "wavlm-layer": lambda folder: helpers.save_wav2vec2(folder, "layer", model_type="wavlm", **FEW_BUCKETS),
        "mms": helpers.save_mms,
        "granite": helpers.save_granite,
        "granite-deep": lambda folder: helpers.save_granite(folder, layers=4),
        "tdt": helpers.save_parakeet,
        "rnnt": lambda folder: helpers.save_parakeet(folder, "rnnt"),
        "parakeet-ctc": lambda folder: helpers.save_parakeet(folder, "ctc"),
        "w2v-bert": lambda folder: helpers.save_w2v_bert(folder, add_adapter=True),
        "w2v-bert-plain": helpers.save_w2v_bert,
        "w2v-bert-narrow": lambda folder: helpers.save_w2v_bert(folder, **NARROW_ADAPTERS),
        "w2v-bert-encoder": lambda folder: helpers.save_w2v_bert(folder, head=False, num_hidden_layers=4),
        "pretrained": helpers.save_pretrained_wav2vec2,
        "s2t": helpers.save_s2t,
        "s2t-untied": lambda folder: helpers.save_s2t(folder, tie_word_embeddings=False, scale_embedding=False),
        "whisper": lambda folder: helpers.save_whisper(folder, **THIN_ENCODER),
        "whisper-3s": lambda folder: helpers.save_whisper(folder, max_source_positions=150),
        "whisper-deep": helpers.save_whisper,
        "whisper-448": lambda folder: helpers.save_whisper(folder, max_target_positions=448, **THIN_ENCODER),
        "whisper-64-deep": lambda folder: helpers.save_whisper(folder, max_target_positions=64),
        "whisper-en": lambda folder: helpers.save_whisper(folder, multilingual=False, **THIN_ENCODER),
        "whisper-turbo": lambda folder: helpers.save_whisper(
            folder, num_mel_bins=128, decoder_layers=1, **THIN_ENCODER
        ),
    }

    class Folders(dict):
        def __missing__(self, name):
            with torch.random.fork_rng():
                self[name] = makers[name](tmp_path_factory.mktemp(name))
            return self[name]

    return Folders()


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    return {"train": helpers.tone_corpus(folder, "train", 24), "valid": helpers.tone_corpus(folder, "valid", 7, 1)}


@pytest.fixture
def quick(folders, tones, tmp_path):
    """Settings for a run of a second or so."""
    return {
        "init": folders["layer"],
        **tones,
        "out": tmp_path / "run",
        "max_steps": 6,
        "eval_every": 3,
        "batch_seconds": 2,
        "lr": 1e-3,
    }


@pytest.fixture(scope="session")
def one_clip(tones):
    """A validation set for tests that do not look at its scores, since decoding is most of a tiny run's time."""
    return write_jsonl(tones["valid"].with_name("one-clip.jsonl"), read_jsonl(tones["valid"])[:1])


@pytest.fixture
def quicker(quick, one_clip):
    return quick | {"valid": one_clip}


@pytest.fixture(scope="session")
def tone_model(tmp_path_factory):
    """A CTC model that has really learnt to write the tones down."""
    # The test processes share it. The second to ask finds the run finished.
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "learnt"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "run" / "summary.json").exists():
            train, valid = helpers.tone_corpus(folder, "train", 120), helpers.tone_corpus(folder, "valid", 12, 1)
            # With no attention, what it learns from short clips holds for long ones.
            init = helpers.save_pretrained_wav2vec2(folder / "init", **PRESETS["small"] | {"num_hidden_layers": 0})
            settings = {"freeze": "none", "max_steps": 300, "eval_every": 300, "batch_seconds": 4}
            helpers.run_training(init=init, train=train, valid=valid, out=folder / "run", **settings)
    return folder / "run"


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process -> (exit status, stdout, stderr)."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def corpora():
    if not (folder := os.environ.get("MINASR_CORPORA")):
        pytest.skip("needs real speech: set MINASR_CORPORA (see docs/development.md)")
    return Path(folder)


@pytest.fixture(scope="session")
def loopback_only():
    """A command prefix that leaves a process no network but its own loopback, where the system allows it."""
    prefix = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    allowed = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if allowed else []


@pytest.fixture
def noises():
    Path("noises").mkdir()
    (
        soundfile.write("noises/short.wav", noise(3000), 8000),
        soundfile.write("noises/long.flac", noise(400_000, 1), 16000),
    )
    return "noises"
