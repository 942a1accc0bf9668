"""What each release stored opens whole, and goes on. See released/make.py."""

import json
from pathlib import Path

import pytest
import torch

import minasr
from minasr.files import FORMAT_VERSION

from helpers import (
    WRITTEN_AT,
    flags_of,
    read_jsonl,
    run_training,
    same_weights,
    set_up_trainer,
    stored_copy,
    stored_settings,
)

RELEASED = Path(__file__).parent / "released"
RUNS = [
    (release, name) for release in WRITTEN_AT for name in json.loads((RELEASED / release / "expected.json").read_text())
]
RECOGNISERS = [(release, name) for release, name in RUNS if name not in ("pretrain", "two-rounds")]


@pytest.fixture
def stored(release, tmp_path):
    return stored_copy(release, tmp_path)


def expected(stored, name):
    return json.loads((stored / "expected.json").read_text())[name]


def corpus_of(stored):
    return {name: stored / "corpus" / f"{name}.jsonl" for name in ("train", "valid")}


def missing_keys(released, now, path=""):
    """The keys, at any depth, that the released value has and today's lacks."""
    if isinstance(released, dict):
        lost = [f"{path}.{key}" for key in released if key not in now]
        return lost + [deep for key in released if key in now for deep in missing_keys(released[key], now[key], key)]
    if isinstance(released, list) and released and isinstance(released[0], dict):
        return missing_keys(released[0], now[0], path)
    return []


@pytest.mark.parametrize(("release", "name"), RECOGNISERS)
def test_a_stored_model_writes_what_it_did(stored, name):
    result = minasr.evaluate(minasr.load(stored / name / "last"), corpus_of(stored)["valid"], guards=False)
    assert [result.wer, result.cer, result.hypotheses] == [
        expected(stored, name)[key] for key in ("wer", "cer", "hypotheses")
    ]
    best = json.loads((stored / name / "summary.json").read_text())["best"]
    assert minasr.evaluate(minasr.load(stored / name), corpus_of(stored)["valid"], guards=False).cer == best["cer"]


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_finished_run_gives_its_summary_again(release, stored, name, cli):
    before = json.loads((stored / name / "summary.json").read_text())
    test = {"test": corpus_of(stored)["valid"]} if (release, name) in RECOGNISERS else {}
    status, out, _ = cli("train", *flags_of(**stored_settings(stored, name), **test, out=stored / name))
    after = json.loads((stored / name / "summary.json").read_text())
    assert status == 0 and f"The best model, from step {before['best']['step']}" in out
    assert [after[key] for key in ("first", "best", "last")] == [before[key] for key in ("first", "best", "last")]
    assert not missing_keys(before, after)
    assert all(same_weights(stored / name / model, RELEASED / release / name / model) for model in ("best", "last"))


@pytest.mark.parametrize(("release", "name"), [run for run in RUNS if run[1] != "two-rounds"])
def test_a_stored_run_keeps_its_weights_optimiser_and_position(stored, name):
    last = stored / name / "last"
    tensors = torch.load(last / "training_state.pt", weights_only=True)
    state = json.loads((last / "training_state.json").read_text())["state"]
    weights = minasr.load_checkpoint(last).model.state_dict() | tensors["extras"]
    with set_up_trainer(**stored_settings(stored, name), out=stored / name) as trainer:
        optimizer = trainer.optimizer.state_dict()["state"]
        torch.testing.assert_close(optimizer, tensors["optimizer"]["state"], atol=0, rtol=0)
        assert all(torch.equal(each, weights[key]) for key, each in trainer.checkpoint.model.named_parameters())
        assert (trainer.state.epoch, trainer.state.position) == (state["epoch"], state["position"])


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stored_run_goes_on_and_reports_all_that_it_did(stored, name):
    history = read_jsonl(stored / name / "metrics.jsonl")
    reports = run_training(**stored_settings(stored, name), out=stored / name, max_steps=6)
    assert reports[0].step == 4 and all(report.loss > 0 for report in reports if report.kind == "step")
    *earlier, new = read_jsonl(stored / name / "metrics.jsonl")
    assert earlier == history and new["step"] == 6 and not missing_keys(history[-1], new)
    assert [line["step"] for line in read_jsonl(stored / name / "steps.jsonl")] == list(range(1, 7))
    for report in reports:
        assert set(expected(stored, name).get("reports", {}).get(report.kind, ())) <= report.metrics.keys()
    assert json.loads((stored / name / "last" / "training_state.json").read_text())["format"] == FORMAT_VERSION


@pytest.mark.parametrize("release", ["f01b6a7"])
def test_a_stored_run_keeps_its_way_of_splitting(stored):
    with set_up_trainer(**stored_settings(stored, "ctc"), out=stored / "ctc") as trainer:
        assert trainer.state.split_by_row


@pytest.mark.parametrize("release", ["f01b6a7"])
def test_a_whisper_that_was_trained_without_padding_goes_on_without_it(stored):
    run_training(**stored_settings(stored, "unpadded"), out=stored / "unpadded", max_steps=5)
    # 50 frames a second and 64 of silence, but never so few that a one-word clip is unlike all it was trained on.
    model = minasr.load(stored / "unpadded" / "last").checkpoint.model
    assert model.encode(torch.zeros(2, 96_000), torch.tensor([16_000, 96_000]))[1].tolist() == [256, 6 * 50 + 64]


@pytest.mark.parametrize("release", WRITTEN_AT)
def test_a_stored_search_opens_and_goes_on(stored, cli):
    def trials():
        return [json.loads(path.read_text()) for path in sorted(stored.glob("search/trials/*.json"))]

    before = trials()
    flags = flags_of(**corpus_of(stored), init=stored / "start" / "ctc", max_steps=2, out=stored / "search", fast=False)
    status, out, _ = cli("tune", "--trials", 2, *flags)
    assert status == 0 and f"from trial {min(before, key=lambda trial: trial['value'])['number']}" in out
    assert cli("tune", "--trials", 3, *flags)[0] == 0
    *earlier, new = trials()
    assert earlier == before and new["value"] is not None and not missing_keys(before[0], new)
    assert minasr.load(stored / "search").transcribe(stored / "corpus" / "valid0.wav").error is None
