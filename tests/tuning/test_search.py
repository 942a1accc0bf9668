"""Hyperparameter search."""

import json
import math
import shlex
import shutil
from pathlib import Path

import pytest

import minasr
from minasr.training import validation
from minasr.training.state import Report
from minasr.training.trainer import Trainer
from minasr.tuning import search

from helpers import DYING, flags_of, posix_only, read_jsonl, run_python, same_weights, with_wer


def trials_in(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("trials/*.json"))]


def test_trials_start_alike_fail_alone_and_leave_one_model(quick, cli, monkeypatch):
    record = Trainer.record_step

    def fragile(trainer, *arguments):
        if trainer.folder.path.name == "0002":
            raise ZeroDivisionError("on purpose")
        return record(trainer, *arguments)

    monkeypatch.setattr(Trainer, "record_step", fragile)
    status, out, _ = cli("tune", "--trials", 7, *flags_of(**quick | {"init": "scratch", "lr": None, "max_steps": 2}))
    trials = trials_in(quick["out"])
    assert status == 0 and [trial["status"] == "failed" for trial in trials] == [number == 2 for number in range(7)]
    assert "on purpose" in out and len({trial["params"]["lr"] for trial in trials}) == 7
    assert len({read_jsonl(path)[0]["loss"] for path in quick["out"].glob("trials/*/metrics.jsonl")}) == 1
    assert list(quick["out"].rglob("*.safetensors")) == [quick["out"] / "best" / "model.safetensors"]
    suggested = shlex.split(out.splitlines()[-1])
    assert cli(*suggested[suggested.index("train") :])[0] == 0
    assert same_weights(quick["out"] / "best", f"{quick['out']}-best/best")


def test_the_lowest_wer_wins_and_poor_trials_are_pruned(quick, cli, monkeypatch):
    real, wers = (validation.score_corpus, iter([1, 0.5, 0.5, 1, 0.3, 0.2, 1, 0.3, 0.3, 1, math.nan, math.nan, 1, 0.9]))
    monkeypatch.setattr(
        validation, "score_corpus", lambda *args, **options: with_wer(real(*args, **options), next(wers))
    )
    Path("space.toml").write_text("[space]\nweight-decay = [0.0, 0.1]\naccumulate = {low = 1, high = 2}\n")
    out = cli("tune", "--trials", 5, "--config", "space.toml", *flags_of(**quick))[1]
    assert [(trial["value"], trial["status"]) for trial in trials_in(quick["out"])] == [
        (0.5, "complete"),
        (0.2, "complete"),
        (0.3, "complete"),
        (None, "complete"),
        (0.9, "pruned"),
    ]
    assert "from trial 1" in out and "weight_decay" in out
    assert "another --max-steps" in cli("tune", "--config", "space.toml", *flags_of(**quick | {"max_steps": 9}))[2]


@pytest.mark.slow
@posix_only
def test_optuna_resumes_after_a_kill(quick, cli):
    flags = ["--trials", 3, *flags_of(**quick | {"lr": None})]
    assert (
        run_python("-c", DYING.replace('"train"', '"tune"'), "minasr.core.loop", "train_step", 9, 9, *flags).returncode
        == -9
    )
    (first,) = trials_in(quick["out"])
    assert cli("tune", *flags)[0] == 0
    trials = trials_in(quick["out"])
    assert trials[0] == first and len({trial["params"]["lr"] for trial in trials}) == 3


@pytest.mark.slow
def test_ray_with_relative_paths_and_an_unpicklable_caller(tones, loopback_only):
    pytest.importorskip("ray.tune")
    shutil.copytree(tones["train"].parent, ".", dirs_exist_ok=True)
    caller = "import sys, threading; from minasr.cli.main import main; lock = threading.Lock(); main(sys.argv[1:])"
    flags = "tune --backend ray --trials 3 --model ctc --init scratch"
    flags += " --train train.jsonl --valid valid.jsonl --max-steps 10 --out search"
    done = run_python("-c", caller, *flags.split(), prefix=loopback_only, timeout=600)
    assert done.returncode == 0, done.stderr
    trials = trials_in("search")
    assert len(trials) == 3 and {trial["status"] for trial in trials} <= {"complete", "pruned"}
    assert done.stdout.split()[:3] == ["trial", "status", "wer"] and "minasr train" in done.stdout
    assert (
        len(list(Path("search").rglob("*.safetensors"))) == 1
        and minasr.load("search").transcribe("valid0.wav").error is None
    )


def test_on_a_models_labels_the_highest_agreement_wins(monkeypatch):
    trials = [search.Trial(number, {}) for number in range(3)]
    for trial, agreement in zip(trials, (0.2, 0.9, 0.5), strict=True):
        report = Report("validation", 1, 1, "run", {"metric": "agreement", "agreement": agreement, "chosen": True})
        monkeypatch.setattr(search, "train", lambda request, report=report: (each for each in [report]))
        list(search.run_trial({}, trial))
    assert search.best_of(trials).value == 0.9


def test_the_default_space_is_that_of_the_starting_models_family(folders, quicker, cli):
    cli("tune", "--trials", 1, *flags_of(**quicker | {"init": folders["granite"], "lr": None, "max_steps": 1}))
    assert list(trials_in(quicker["out"])[0]["params"]) == ["lr"]
