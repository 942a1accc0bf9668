"""Validation, and the choice of the best checkpoint."""

import json
import math

import pytest
import torch

import minasr
from minasr.core.loop import train_step
from minasr.records import TrainingError
from minasr.training import validation
from minasr.training.reports import likely_cause
from minasr.training.state import RunState

from helpers import MODELS, read_jsonl, run_training, same_weights, weights_of, with_wer


@pytest.mark.parametrize(("model", "name"), [("s2t", "scratch"), *MODELS])
def test_validation_decodes_freely_and_equals_eval(folders, quick, model, name):
    init = name if name == "scratch" else folders[name]
    run_training(**quick | {"init": init, "max_steps": 3}, model=model, restyle=False)
    first, last = read_jsonl(quick["out"] / "metrics.jsonl")
    scored = minasr.evaluate(minasr.load(quick["out"] / "last"), quick["valid"])
    assert first["wer"] >= 0.95 and first["loss"] > 0
    assert (scored.wer, scored.cer, scored.normalizer) == (last["wer"], last["cer"], last["normalizer"])


@pytest.fixture
def scripted_wers(monkeypatch):
    def script(*wers):
        real, remaining = validation.score_corpus, iter(wers)
        monkeypatch.setattr(
            validation, "score_corpus", lambda *args, **options: with_wer(real(*args, **options), next(remaining))
        )

    return script


def test_the_best_is_the_lowest_and_survives_resuming(quick, scripted_wers):
    scripted_wers(0.5, 0.2, 0.3, math.nan, 0.21)
    settings = quick | {"eval_every": 1, "keep": 9, "metric": "wer"}
    assert run_training(**settings | {"max_steps": 3})[-1].wer == 0.2
    end = run_training(**settings | {"max_steps": 4})[-1]
    assert end.metrics["best"]["step"] == 1 and same_weights(
        quick["out"] / "best", quick["out"] / "checkpoints" / "step-00000001"
    )
    assert [line["wer"] for line in read_jsonl(quick["out"] / "metrics.jsonl")] == [0.5, 0.2, 0.3, None, 0.21]


def test_a_tie_goes_to_the_lower_loss_but_never_displaces_the_starting_model():
    def best(*figures):
        state = RunState()
        for step, (wer, loss) in enumerate(figures):
            state.add({"step": step, "wer": wer, "capped_wer": wer, "loss": loss})
        return state.best["step"]

    assert best((0.5, 3), (0.2, 2), (0.2, 1), (0.2, 1)) == 2 and best((0.5, 3), (0.5, 1)) == 0


def test_early_stopping_and_a_run_that_did_not_help(quick, scripted_wers, cli):
    scripted_wers(0.2, 0.3, 0.2)
    flags = minasr.TrainConfig(**quick | {"eval_every": 1}, metric="wer", patience=2).as_flags()
    status, out, _ = cli("train", *flags)
    assert status == 0 and "Stopped early at step 2" in out and "no checkpoint beat step 0" in out
    start = weights_of(quick["init"])
    assert all(
        torch.equal(start[name], tensor) for name, tensor in weights_of(quick["out"] / "best").items() if name in start
    )
    assert cli("train", *flags)[:2] == (0, out)
    assert out.count("last/ wrote") == 3 and "the run may be too short" in out
    for command in (["eval", "--data", quick["valid"]], ["transcribe", quick["valid"].with_name("valid0.wav")]):
        assert "is the model that its run started from" in cli(*command, "--checkpoint", quick["out"])[2]
        assert "started from" not in cli(*command, "--checkpoint", quick["out"] / "last")[2]


@pytest.mark.parametrize(
    ("first", "last", "text", "cause"),
    [
        ({}, {}, "", "writes nothing"),
        ({}, {"looped": 5}, "a", "learnt to loop"),
        ({}, {"loss": 3.0, "train_loss": 0.2}, "a", "overfits"),
        ({}, {"loss": None, "train_loss": 9.0}, "a", "too high"),
        ({"wer": 0.04}, {}, "a", "already good"),
    ],
)
def test_the_likely_cause_follows_from_the_figures(first, last, text, cause):
    line = {"wer": 0.5, "loss": 2.0, "train_loss": 1.0, "looped": 0, "utterances": 20}
    assert cause in likely_cause(RunState(history=[line | first, line | last], last_examples=[["a", text]]))


def test_only_blanks_after_warm_up_is_named(quick, caplog):
    run_training(**quick | {"init": "scratch", "max_steps": 20, "eval_every": 10, "lr": 3e-3})
    assert caplog.text.count("only blanks") == 1 and "At step 20" in caplog.text and "learning rate" in caplog.text


def test_a_collapse_stops_the_run_and_is_never_best(folders, quick, monkeypatch):
    def collapse(model, *arguments):
        model.model.quantizer.weight_proj.bias.data[::12] = 1e4
        return train_step(model, *arguments)

    monkeypatch.setattr("minasr.core.loop.train_step", collapse)
    with pytest.raises(TrainingError, match="collapsed"):
        run_training(**quick | {"init": folders["pretrained"]}, model="pretrain")
    first, last = read_jsonl(quick["out"] / "metrics.jsonl")
    assert last["contrastive_loss"] == 0 and last["loss"] < first["loss"] and last["accuracy"] == 0
    assert json.loads((quick["out"] / "best" / "minasr.json").read_text())["step"] == 0
