"""Runs that survive a kill, and what a second command does to a run folder."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import soundfile
import torch

import minasr
from minasr.core.types import UserError
from minasr.records import TrainingError
from minasr.training.trainer import Trainer

from helpers import (
    DYING,
    edit_json,
    flags_of,
    noise,
    plan_of,
    posix_only,
    read_jsonl,
    run_python,
    run_training,
    same_weights,
    write_jsonl,
)

SIGKILL = 9  # Windows has no name for it, and must still be able to import this file


def interrupted_at(step, **settings):
    for report in minasr.train(minasr.TrainConfig(device="cpu", **settings)):
        if report.step == step:
            break


@pytest.mark.parametrize(
    "changes",
    [
        {"augment": True, "layerdrop": 0.3, "accumulate": 2},
        {"model": "s2t", "init": "scratch"},
        {"model": "whisper", "init": "whisper-3s", "lora": 2, "batch_seconds": 9},
        {"model": "pretrain", "init": "pretrained", "max_seconds": 0.4},
        {"precision": "fp16"},
    ],
    ids=lambda changes: "-".join(map(str, changes.values())),
)
def test_a_resumed_run_equals_an_unbroken_one(folders, quick, one_clip, changes):
    settings = quick | {"valid": one_clip} | {"max_steps": 7} | changes
    if changes.get("init", "scratch") != "scratch":
        settings["init"] = folders[changes["init"]]
    run_training(**settings | {"out": "whole"})
    interrupted_at(5, **settings)
    assert run_training(**settings)[0].step == 3
    assert same_weights("whole/last", quick["out"] / "last") and same_weights("whole/best", quick["out"] / "best")
    for name in ("metrics.jsonl", "steps.jsonl"):
        assert read_jsonl(f"whole/{name}") == read_jsonl(quick["out"] / name)


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize(
    ("module", "function", "call", "number", "status", "resumed_from"),
    [
        ("minasr.core.loop", "train_step", 5, SIGKILL, -9, 3),
        ("torch", "save", 3, SIGKILL, -9, 3),  # in the middle of a save
        ("minasr.files", "rename", 16, SIGKILL, -9, 3),  # the new last/ is whole, the old still there
        ("minasr.files", "rename", 17, SIGKILL, -9, 3),  # between the two, with no last/
        ("minasr.core.loop", "train_step", 5, signal.SIGTERM, 143, 5),
        ("minasr.training.validation", "score_corpus", 2, signal.SIGINT, 130, 3),
    ],
)
@pytest.mark.plots  # as the process that is killed does
def test_a_real_signal(quick, module, function, call, number, status, resumed_from):
    settings = quick | {"max_steps": 9, "augment": True}
    run_training(**settings | {"out": "whole"})
    died = run_python("-c", DYING, module, function, call, int(number), *flags_of(**settings))
    assert died.returncode == status and "Traceback" not in died.stderr
    assert run_training(**settings)[0].step == resumed_from
    assert same_weights("whole/last", quick["out"] / "last") and same_weights("whole/best", quick["out"] / "best")
    assert read_jsonl("whole/metrics.jsonl") == read_jsonl(quick["out"] / "metrics.jsonl")
    assert {path.name for path in quick["out"].iterdir()} == {path.name for path in Path("whole").iterdir()}


def test_checkpoints_are_also_written_on_time(quicker):
    interrupted_at(3, **quicker | {"eval_every": 100, "save_minutes": 0})
    assert run_training(**quicker)[0].step == 2


def test_a_finished_run_is_left_alone_and_can_be_extended(quicker, caplog):
    run_training(**quicker)
    assert [report.kind for report in run_training(**quicker)] == ["start", "end"]
    reports = run_training(**quicker | {"max_steps": None, "epochs": 3})
    assert reports[0].step == 6 and reports[-1].metrics["last"]["epoch"] == 3 and "--epochs None -> 3" in caplog.text


def test_another_batch_size_loses_and_repeats_no_clip(quicker, monkeypatch, caplog):
    seen, record = [], Trainer.record_step
    monkeypatch.setattr(
        Trainer,
        "record_step",
        lambda trainer, step, result: seen.extend(clip.line for clip in step.clips) or record(trainer, step, result),
    )
    run_training(**quicker | {"max_steps": 2})
    run_training(**quicker | {"max_steps": 3, "batch_seconds": 1})
    run_training(**quicker | {"max_steps": None, "epochs": 1, "batch_seconds": 3})
    assert sorted(seen) == list(range(1, 25)) and "--batch-seconds 1.0 -> 3.0" in caplog.text


def test_any_other_change_is_named_with_the_command_that_was_meant(quick, cli, tmp_path):
    run_training(**quick)
    shutil.copytree(quick["out"], "before")
    status, _, err = cli("train", *flags_of(**quick | {"lr": 0.5, "warmup": 0.5}))
    assert "--warmup 0.1 -> 0.5" in err
    assert status == 2 and "--lr 0.001 -> 0.5" in err and f"--init {quick['out']}/best" in err
    command = next(line for line in err.splitlines() if line.startswith("  minasr")).split()[1:]
    assert cli(*command)[0] == 0 and same_weights("before/last", quick["out"] / "last")
    with pytest.raises(UserError, match="its corpus has lost or changed"):
        run_training(**quick | {"train": quick["valid"]})


def test_a_corpus_and_a_run_may_move(quick):
    run_training(**quick | {"max_steps": 3})
    shutil.copytree(quick["train"].parent, "moved"), quick["out"].rename("elsewhere")
    assert (
        run_training(**quick | {"train": "moved/train.jsonl", "valid": "moved/valid.jsonl", "out": "elsewhere"})[0].step
        == 3
    )


def test_two_runs_cannot_share_a_folder(quicker):
    first = minasr.train(minasr.TrainConfig(**quicker))
    next(first)
    with pytest.raises(UserError, match="Another run is using"):
        run_training(**quicker)
    assert list(first)[-1].kind == "end"


@pytest.mark.parametrize(
    ("target", "error", "advice"),
    [
        ("torch.save", OSError(errno.ENOSPC, "No space left on device"), "Make room"),
        ("minasr.core.loop.train_step", torch.OutOfMemoryError("CUDA out of memory"), "--split-seconds 1"),
    ],
)
def test_a_full_disk_or_memory_leaves_the_last_checkpoint_whole(quicker, monkeypatch, target, error, advice):
    run_training(**quicker | {"max_steps": 3})
    shutil.copytree(quicker["out"] / "last", "before")

    def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match=advice):
        patch.setattr(target, fail)
        run_training(**quicker)
    assert same_weights("before", quicker["out"] / "last") and not (quicker["out"] / ".last.tmp").exists()
    assert run_training(**quicker, split_seconds=1)[-1].step == 6


def test_a_newer_format_is_refused(quicker):
    run_training(**quicker | {"max_steps": 1})
    edit_json(quicker["out"] / "last" / "training_state.json", format=99)
    with pytest.raises(UserError, match="newer minasr"):
        run_training(**quicker)


def test_another_test_corpus_with_the_same_names_gets_its_own_scores(quick, tone_model):
    for name in ("clean", "noisy"):
        shutil.copytree(quick["valid"].parent, name)
    for path in Path("noisy").glob("valid*.wav"):
        soundfile.write(path, noise(soundfile.info(path).frames), 16000)
    settings = quick | {"init": tone_model, "max_steps": 1}
    clean, noisy = (
        run_training(**settings, test=f"{name}/valid.jsonl")[-1].metrics["test"] for name in ("clean", "noisy")
    )
    assert clean["start"]["wer"] < 0.2 and noisy["start"]["wer"] > 0.7


@pytest.mark.parametrize(
    "change", [os.unlink, lambda path: soundfile.write(path, noise(soundfile.info(path).frames), 16000)]
)
def test_recordings_that_change_before_a_resume_are_named(quicker, change):
    shutil.copytree(quicker["train"].parent, "c")
    settings = quicker | {"train": "c/train.jsonl"}
    run_training(**settings | {"max_steps": 3})
    change("c/train5.wav")
    with pytest.raises(UserError, match=r"1 recording: train5.wav"):
        run_training(**settings)


def test_another_channel_is_another_corpus(quicker):
    def on_channel(channel):
        rows = [row | {"audio": str(quicker["train"].parent / row["audio"])} for row in read_jsonl(quicker["train"])]
        return quicker | {"train": write_jsonl(Path("calls.jsonl"), [row | {"channel": channel} for row in rows])}

    run_training(**on_channel(0) | {"max_steps": 1})
    with pytest.raises(UserError, match="other channels"):
        run_training(**on_channel(1))


def test_a_longer_run_gets_a_longer_interval_between_validations(quicker):
    run_training(**quicker | {"max_steps": 2, "eval_every": None})
    assert plan_of(**quicker | {"max_steps": 5000, "eval_every": None}).schedule.eval_every == 500
