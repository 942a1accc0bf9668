"""A run of wrong labels stops `train`, and a weak starting model does not."""

import json
from pathlib import Path

import pytest

import minasr

from helpers import read_jsonl, run_training, set_up_trainer, write_jsonl


@pytest.fixture
def rows(spoken):
    return spoken(60)


@pytest.fixture
def settings(spoken, rows, folders):
    valid = write_jsonl(Path("valid.jsonl"), spoken(2))
    return lambda **more: {
        "init": folders["layer"],
        "train": write_jsonl(Path("train.jsonl"), rows),
        "valid": valid,
        "out": "run",
        "max_steps": 1,
        "batch_seconds": 2,
        **more,
    }


def shift(rows):
    for at in range(20, 40):
        rows[at]["text"] = rows[at + 1]["said"]


def replace_labels(rows):
    for at in range(20, 40):
        rows[at]["text"] = "but what can you say if all is up" + "s" * (at % 3)
        rows[at]["said"] = "the morning of the winter concert in the garden"


@pytest.mark.parametrize("spoil", [shift, replace_labels])
def test_a_run_of_wrong_labels_stops_training(rows, settings, spoil):
    spoil(rows)
    with pytest.raises(minasr.UserError, match=r"(?s)20 of 60 training clips.*minasr audit"):
        run_training(**settings())
    assert [row["line"] for row in read_jsonl("run/unusable.jsonl")] == list(range(21, 41))


def test_a_resumed_run_leaves_out_the_same_rows(rows, settings):
    shift(rows)
    run_training(**settings(max_unusable=0.5))
    for row in rows:  # as if the model had changed
        row["said"] = ""
    with set_up_trainer(**settings(max_unusable=0.5, max_steps=2)) as trainer:
        assert trainer.state.step == 1 and len(trainer.data.train) == 40
    assert len(json.loads(Path("run/wrong-labels.json").read_text())["rows"]) == 20


def test_the_search_gives_up_on_a_very_long_run(rows, settings, monkeypatch):
    monkeypatch.setattr("minasr.training.probe.LONGEST_RUN", 6)
    shift(rows)
    with pytest.raises(minasr.UserError, match="search for more stopped"):
        run_training(**settings(max_unusable=0.5))


def unsure_of_a_speaker(rows):
    replace_labels(rows)
    for row in rows[20:40]:
        row["confidence"] = 0.6


def new_language_in_part(rows):
    for row in rows[20:40]:
        row["text"] = "habari za asubuhi kwa kila mtu hapa sokoni"


def new_language(rows):
    for row in rows:
        row["said"] = "thank you for watching"


def one_wrong_label(rows):
    rows[0]["text"] = "but what can you say if all is up"


@pytest.mark.parametrize("change", [unsure_of_a_speaker, new_language_in_part, new_language, one_wrong_label])
def test_what_the_model_cannot_judge_is_trained_on(rows, settings, change):
    change(rows)
    with set_up_trainer(**settings()) as trainer:
        assert len(trainer.data.train) == 60


def test_right_labels_cost_only_the_clips_that_give_the_error_rate(spoken, settings, caplog):
    with set_up_trainer(**settings()):
        assert spoken.decoded == 16 and "WER on 16 training clips is 0%" in caplog.text
