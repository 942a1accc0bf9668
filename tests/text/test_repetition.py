"""A clip that loops is counted, and cannot swamp the choice of a checkpoint or a trial."""

import json
from pathlib import Path

import pytest

from minasr.core.wer import Errors
from minasr.scoring import evaluation
from minasr.scoring.error_rates import capped_rate
from minasr.text.repetition import is_loop

from helpers import flags_of, read_jsonl, same_weights, tone_corpus


def poor(texts):
    return [text if number % 2 else "la" for number, text in enumerate(texts)]


def good_but_looping(texts):
    return ["do re " * 200, *texts[1:]]


@pytest.fixture
def scripted(quick, tmp_path, monkeypatch):
    """Settings with 20 validation clips. Each decoding pass writes what the next function makes of their texts."""
    valid = tone_corpus(tmp_path / "twenty", "valid", 20, seed=5)
    texts = [row["text"] for row in read_jsonl(valid)]

    def script(*writers):
        real, remaining = evaluation._decode, iter(writers)

        def decode(*arguments):
            written = next(remaining)(texts)
            return (result._replace(text=written[result.number]) for result in real(*arguments))

        monkeypatch.setattr(evaluation, "_decode", decode)
        for module in ("training.train", "tuning.search"):
            monkeypatch.setattr(f"minasr.{module}.starting_error_rate", lambda *_: 1.0)
        return quick | {"valid": valid, "eval_every": 1}

    return script


def test_a_better_checkpoint_that_loops_on_one_clip_of_twenty_wins(scripted, cli):
    settings = scripted(poor, good_but_looping, poor, good_but_looping)
    status, out, err = cli("train", *flags_of(**settings, patience=1, keep=9))
    run = settings["out"]
    start, trained, _ = read_jsonl(run / "metrics.jsonl")
    assert trained["wer"] > 5 > start["wer"] and (trained["looped"], trained["wer_without_loops"]) == (1, 0)
    assert status == 0 and "Stopped early at step 2. The best model, from step 1" in out and "did not help" not in out
    assert same_weights(run / "best", run / "checkpoints" / "step-00000001")

    said = "1 of 20 clips looped; without it the WER is 0.00%"
    scored = cli("eval", "--checkpoint", run, "--data", settings["valid"])[1]
    assert said in err and said in out and said in scored and f"WER {100 * trained['wer']:.2f}%" in scored


def test_a_better_trial_that_loops_wins_the_search(scripted, cli):
    settings = scripted(poor, poor, poor, good_but_looping) | {"max_steps": 1, "lr": None}
    out = cli("tune", "--trials", 2, *flags_of(**settings))[1]
    first, second = (json.loads(path.read_text()) for path in sorted(Path(settings["out"]).glob("trials/*.json")))
    assert second["value"] > first["value"] and "from trial 1" in out and "1 looped" in out and "No trial" not in out
    assert json.loads((settings["out"] / "best" / "minasr.json").read_text())["step"] == 1


def test_no_clip_counts_as_more_than_wholly_wrong():
    assert capped_rate([Errors(1, 0, 400, 5), Errors(1, 0, 0, 15), Errors(0, 0, 7, 0)]) == (5 + 1 + 1) / 20


def test_text_that_is_repetitive_by_right_is_no_loop():
    chant = "one two three four " * 20
    assert is_loop(chant, "one two three four") and not is_loop(chant, chant + "five") and not is_loop("")
