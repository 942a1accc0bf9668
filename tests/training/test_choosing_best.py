"""Which checkpoint becomes best/."""

import json

import pytest

from minasr.training.state import RunState

from helpers import read_jsonl, run_training


def state_after(*validations, metric="wer", loops=None):
    """A validation is each clip's [word errors, character errors], of 10 words and 50 characters."""
    state = RunState(metric=metric)
    for step, errors in enumerate(validations):
        wer, cer = (sum(clip[at] for clip in errors) / len(errors) / size for at, size in ((0, 10), (1, 50)))
        line = {"step": step, "wer": wer, "capped_wer": wer, "cer": cer, "capped_cer": cer, "loss": 1}
        state.add(line, errors, (loops or {}).get(step, ()))
    return state


def best_step(*validations, **options):
    return state_after(*validations, **options).best["step"]


def test_the_cer_leads_while_the_wer_is_near_100():
    assert best_step([[10, 50]] * 9, [[10, 20]] * 9) == 1
    assert best_step([[10, 50]] * 9, [[10, 20]] * 9, [[9, 40]] * 9) == 1


def test_the_later_of_two_that_cannot_be_told_apart_wins():
    start, lowest = [[8, 30]] * 8, [[2, 5], [4, 9]] * 4
    assert best_step(start, lowest, [[5, 9], [2, 5], *[[4, 9], [2, 5]] * 3]) == 2
    assert best_step(start, lowest, [[4, 9], [5, 9]] * 4) == 1


def test_on_a_large_validation_set_the_lowest_wins_however_close():
    start, lowest = [[8, 30]] * 100, [[2, 5], [4, 9]] * 50
    assert best_step(start, lowest, [[5, 9], [2, 5], *lowest[2:]]) == 1


def test_one_that_loops_on_a_new_clip_must_be_clearly_better():
    start, first = [[8, 30]] * 8, [[2, 5], [4, 9]] * 4
    for later in ([[5, 9], [2, 5], *[[4, 9], [2, 5]] * 3], [[1, 5], *first[1:]]):  # a little worse, and a little better
        assert best_step(start, first, later, loops={1: [3], 2: [3]}) == 2
        assert best_step(start, first, later, loops={1: [3], 2: [4]}) == 1
    assert best_step(start, first, [[1, 2]] * 8, loops={2: [4]}) == 2


def test_a_gain_is_claimed_only_beyond_noise():
    start = [[2, 5], [4, 9]] * 4
    for later, is_clear in (([[1, 2], [2, 5]] * 4, True), ([[3, 9], [2, 5], *[[4, 9], [2, 5]] * 3], False)):
        best = state_after(start, later).best
        assert best["step"] == 1 and best["clear_gain"] is is_clear
    assert not state_after([[4, 9]] * 3, [[2, 5]] * 3).best["clear_gain"]


def test_a_checkpoint_must_beat_the_start():
    assert best_step([[2, 5], [4, 9]] * 4, [[5, 9], [2, 5], *[[4, 9], [2, 5]] * 3]) == 0


@pytest.mark.parametrize(("metric", "step"), [("wer", 1), ("cer", 2)])
def test_the_metric_decides_outright(metric, step):
    assert best_step([[8, 30]] * 9, [[2, 9]] * 9, [[5, 5]] * 9, metric=metric) == step


def test_a_run_whose_wer_stays_at_100_keeps_a_trained_model(quick):
    run_training(**quick | {"init": "scratch", "max_steps": 40, "eval_every": 20})
    lines = read_jsonl(quick["out"] / "metrics.jsonl")
    assert all(line["capped_wer"] >= 0.9 for line in lines) and lines[-1]["capped_cer"] < lines[0]["capped_cer"]
    assert json.loads((quick["out"] / "best" / "minasr.json").read_text())["step"] > 0
