"""`--retain`."""

import json
from pathlib import Path

import pytest
import soundfile
import torch

import minasr

from helpers import (
    flags_of,
    run_training,
    same_weights,
    sung,
    tone,
    tone_corpus,
    weights_of,
    write_jsonl,
)


def test_retain_keeps_what_fine_tuning_alone_forgets(tone_model, tmp_path, cli):
    # The new corpus never has "mi" or "fa", and gives "do" and "re" new names.
    rows = []
    for number, text in enumerate(["do", "re", "do re", "re do", "do do", "re re"] * 4):
        wave = 0.5 * sung(text) + tone(5000, len(sung(text)) / 16000)
        soundfile.write(f"{number}.wav", wave * (1 if number < 18 else 0.9), 16000)
        rows.append({"audio": f"{number}.wav", "text": text.replace("do", "a").replace("re", "e")})
    corpus, valid = write_jsonl(tmp_path / "new.jsonl", rows[:18]), write_jsonl(tmp_path / "valid.jsonl", rows[18:])
    general = tone_corpus(tmp_path / "general", "g", 80, seed=4)
    settings = {"init": tone_model, "train": corpus, "valid": valid, "freeze": "none", "lr": 3e-3, "batch_seconds": 3}
    settings |= {"max_steps": 80, "eval_every": 80}
    run_training(**settings, out="plain")
    status, out, _ = cli("train", *flags_of(**settings, retain=general, out="kept"))
    forgot, kept = (minasr.evaluate(minasr.load(f"{run}/last"), general).wer for run in ("plain", "kept"))
    summary = json.loads(Path("kept/summary.json").read_text())
    assert status == 0 and kept < 0.15 and forgot > 0.5 and summary["last"]["wer"] < 0.2
    assert "retain WER" in out and "see --retain" not in out and summary["retain"]["start"]["utterances"] == 8


@pytest.mark.parametrize(("model", "name"), [("ctc", "layer"), ("s2t", "s2t"), ("whisper", "whisper-3s")])
def test_a_run_with_retain_resumes_exactly(folders, quicker, tmp_path, model, name):
    settings = quicker | {"model": model, "init": folders[name], "language": "en", "restyle": False}
    settings["retain"] = tone_corpus(tmp_path / "general", "g", 12, seed=4)
    run_training(**settings | {"out": "whole"})
    for report in minasr.train(minasr.TrainConfig(**settings, device="cpu")):
        if report.step == 5:
            break
    assert run_training(**settings)[0].step == 3 and same_weights("whole/last", quicker["out"] / "last")


def test_checkpointing_does_not_change_a_run_with_retain(quicker, tmp_path):
    settings = quicker | {"retain": tone_corpus(tmp_path / "general", "g", 12, seed=4), "dropout": 0.2}
    run_training(**settings | {"out": "plain"}), run_training(**settings | {"out": "saving", "checkpointing": True})
    torch.testing.assert_close(weights_of("saving/last"), weights_of("plain/last"))


def test_retain_needs_a_model_that_can_already_write(quick):
    with pytest.raises(minasr.UserError, match="new output layer"):
        run_training(**quick | {"init": "scratch"}, retain=quick["train"])
