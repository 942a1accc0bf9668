"""The core runs alone, and the package keeps its shape."""

import ast
import graphlib
import re
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import minasr
from minasr.data.batching import EpochPlan, Groups, Loader, Position, Sampler, one_clip_each
from minasr.decoding import ctc, seq2seq
from minasr.distributed import World
from minasr.families.wav2vec2 import PRESETS
from minasr.models.wav2vec2 import Wav2Vec2Config, Wav2Vec2ForCTC
from minasr.text.characters import CharacterTokenizer
from minasr.training.loop import make_optimizer, train_loop
from minasr.training.setup import open_job
from minasr.types import Clip, DecodeOptions, UserError

from helpers import ROOT, WORDS, sung

PACKAGE = ROOT / "minasr"
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
CORE = {name for name in MODULES if name.startswith("minasr.models.")} | {
    f"minasr.{name}"
    for name in (
        *("types", "utils", "distributed", "data.batching", "training.loop"),
        *("text.characters", "text.subwords", "text.whisper_bpe", "text.normalizers", "text.languages"),
        *("decoding.ctc", "decoding.ctc_search", "decoding.seq2seq", "decoding.token_search", "decoding.logit_filters"),
    )
}
GUIDE = (ROOT / "docs" / "reading-guide.md").read_text(encoding="utf-8")


def nodes_of(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))))


def imports_of(module):
    names = set()
    for node in nodes_of(module):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names & MODULES.keys()


def test_the_core_imports_only_the_core():
    assert {module: imports_of(module) - CORE for module in CORE if imports_of(module) - CORE} == {}


def test_there_are_no_import_cycles():
    graph = {module: imports_of(module) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_nothing_reaches_into_private_members_swaps_classes_or_hooks_modules():
    public = {"_replace", "_make", "_asdict"}  # namedtuple's
    private_to_torch = {"_linear_pointwise", "_reorder_linear_weight", "_weight_int8pack_mm"}  # the fast path's kernels
    for module in MODULES:
        for node in nodes_of(module):
            if isinstance(node, ast.ImportFrom):
                assert not any(alias.name.startswith("_") for alias in node.names), module
            if isinstance(node, ast.Attribute):
                assert node.attr != "__class__" and "_hook" not in node.attr.replace("saved_tensors_hooks", ""), module
                if re.match("_[a-z]", node.attr) and node.attr not in public | private_to_torch:
                    assert ast.unparse(node.value) == "self" or module == "minasr.data.corpus", (module, node.attr)


def tone_clips(count):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(list(WORDS), random.integers(1, 4))) for _ in range(count)]
    return [Clip(f"clip {number}", text, len(sung(text)) / 16000) for number, text in enumerate(texts)]


TOKENIZER = CharacterTokenizer({token: index for index, token in enumerate(["<pad>", *"|doremifa"])}, blank=0)


def loader_of(clips, **options):
    return Loader(clips, lambda clip: sung(clip.text), lambda clip: TOKENIZER.encode(clip.text), **options)


def sampler_of(clips, **options):
    return Sampler(lambda epoch: one_clip_each(np.array([clip.seconds for clip in clips])), 4, **options)


def test_the_core_alone_learns_to_transcribe():
    clips = tone_clips(100)
    sizes = {key: value for key, value in PRESETS["small"].items() if hasattr(Wav2Vec2Config, key)}
    model = Wav2Vec2ForCTC(Wav2Vec2Config(**sizes | {"num_hidden_layers": 0}, vocab_size=10, apply_spec_augment=False))
    steps = loader_of(clips).steps(sampler_of(clips).steps(Position()))
    optimizer, scaler = make_optimizer(model, 0.01), torch.amp.GradScaler("cpu", enabled=False)
    assert len(list(train_loop(model, steps, optimizer, scaler, World(), peak_lr=2e-3, total_steps=250))) == 250
    (result,) = ctc.decode(model.eval(), TOKENIZER, [sung("fa do mi")], DecodeOptions())
    assert result.text == "fa do mi"


def test_the_waveform_hook_is_seeded_by_epoch_and_clip_and_not_by_threads():
    clips = tone_clips(6)

    def gains(**options):
        loader = loader_of(clips, transform=lambda wave, random: np.full_like(wave, random.random()), **options)
        steps = islice(loader.steps(sampler_of(clips).steps(Position())), 6)
        return [float(row[0]) for step in steps for batch in step.batches for row in batch.audio]

    assert gains() == gains(workers=3) != gains(seed=1) and len(set(gains())) == len(gains()) > len(clips)


def test_a_transform_that_spoils_the_label_is_passed_over():
    def encode(clip):
        if clip.seconds < 0.1:
            raise UserError("too short")
        return [1]

    loader = Loader(tone_clips(1), lambda clip: sung("do"), encode, transform=lambda wave, random: wave[:10])
    assert len(loader.load_examples(np.array([0]), 0)[0].wave) == len(sung("do"))


def test_an_example_may_hold_several_clips():
    clips = tone_clips(5)
    examples = EpochPlan(Groups(np.array([4, 0, 2, 1, 3]), np.array([[0, 3], [3, 5]])), np.array([2.0, 2.0]))
    step = next(loader_of(clips).steps(Sampler(lambda epoch: examples, 4).steps(Position())))
    (batch,) = step.batches
    texts = {
        TOKENIZER.decode(row[:length].tolist()) for row, length in zip(batch.targets, batch.target_lengths, strict=True)
    }
    assert texts == {" ".join(clips[index].text for index in group) for group in examples.clips}
    assert int(batch.audio_lengths.sum()) == sum(len(sung(clip.text)) for clip in clips) and step.position == Position(
        1
    )


def files_run_by(work):
    """The package's files whose code runs."""
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        work()
    finally:
        sys.setprofile(None)
    return {Path(file).relative_to(PACKAGE).as_posix() for file in files if Path(file).is_relative_to(PACKAGE)}


def listed_under(heading):
    section = GUIDE.split(heading)[1].split("\n#")[0]
    return set(re.findall(r"^\|[^|]*\| `([\w/]+\.py)` \|", section, re.M))


@pytest.mark.parametrize(
    ("name", "heading"), [("group", "### A batch, with CTC"), ("whisper", "### A batch, with Whisper")]
)
def test_the_guide_lists_every_file_from_a_batch_to_the_loss(folders, name, heading):
    checkpoint, wave = minasr.load_checkpoint(folders[name], language="en"), sung("do")
    checkpoint.collate([wave], ["do"])  # fills the tokenizer's tables
    files = files_run_by(lambda: checkpoint.model(checkpoint.collate([wave], ["do"]))) - {"types.py"}
    assert files - {"families/checkpoint.py"} == listed_under(heading) - {"training/loop.py"}
    assert len(listed_under(heading)) <= 10


def test_the_guide_names_every_file_that_a_training_step_runs(quick):
    with open_job(minasr.TrainConfig(**quick, fast=False, device="cpu"), {}) as (job, _):
        steps = job.loader.steps(job.sampler.steps(Position()))
        updates = train_loop(job.model, steps, job.optimizer, job.scaler, job.world, peak_lr=0, total_steps=1)
        assert {file for file in files_run_by(lambda: next(updates)) if f"`{file}`" not in GUIDE} == set()


@pytest.mark.parametrize(
    ("name", "heading"), [("group", "### A clip, with CTC"), ("whisper", "### A clip, with Whisper")]
)
def test_the_guide_lists_every_file_from_a_clip_to_its_text(folders, name, heading):
    checkpoint = minasr.load_checkpoint(folders[name])
    inputs = checkpoint.model, checkpoint.tokenizer, [sung("do")]
    if name == "group":
        files = files_run_by(lambda: ctc.decode(*inputs, DecodeOptions()))
    else:
        files = files_run_by(
            lambda: seq2seq.decode(*inputs, [checkpoint.tokenizer.prompt("en", "transcribe")], [], DecodeOptions())
        )
    assert files - {"types.py"} == listed_under(heading) and len(listed_under(heading)) <= 8
