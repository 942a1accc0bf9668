"""The programs in examples/."""

import ast
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

import minasr

from helpers import ROOT, read_jsonl, run_example, run_training, same_weights, sung, tone_corpus, weights_of


@pytest.mark.parametrize("name", ["layer", "s2t", "whisper"])
def test_the_example_with_its_own_loop_lowers_the_loss(folders, tones, monkeypatch, capsys, name):
    flags = "--steps", 12, "--lr", 3e-3, "--language", "en"
    run_example("own_loop.py", monkeypatch, folders[name], tones["train"], tones["valid"], "out", *flags)
    lines = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[-1]) for line in lines[:12]]
    assert sum(losses[-3:]) < sum(losses[:3]) and lines[-1].startswith("out: WER") and weights_of("out")


def write_toml(settings):
    lines = (f"{key} = '{value}'" if isinstance(value, Path) else f"{key} = {value}" for key, value in settings.items())
    Path("run.toml").write_text("\n".join(lines))


def test_the_tracker_example_logs_each_step(quick, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    write_toml(quick)
    run_example("log_to_tracker.py", monkeypatch, "run.toml")
    logged = events.EventAccumulator("tracker").Reload()
    assert [event.step for event in logged.Scalars("validation/wer")] == [0, 3, 6]
    losses = [line["loss"] for line in read_jsonl(quick["out"] / "steps.jsonl")]
    assert [event.value for event in logged.Scalars("step/loss")] == pytest.approx(losses)


@pytest.mark.parametrize(("name", "precision"), [("layer", "bf16"), ("whisper", "fp32")])
def test_the_minimal_example_trains_and_gives_evals_wer(folders, tones, monkeypatch, capsys, name, precision):
    flags = "--steps", 12, "--lr", 3e-3, "--precision", precision
    run_example("minimal.py", monkeypatch, folders[name], tones["train"], tones["valid"], "out", *flags)
    *steps, greedy, beam = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[-1]) for line in steps]
    assert len(losses) == 12 and sum(losses[-3:]) < sum(losses[:3])
    asr = minasr.load("out", language="en")
    for line, width in ((greedy, 1), (beam, 4)):
        scored = minasr.evaluate(asr, tones["valid"], normalizer="basic", beam=width, guards=False)
        assert line.endswith(f"{scored.wer:.1%}")


def test_intermediate_ctc_lowers_the_middle_layers_loss(quicker, monkeypatch, capsys):
    write_toml(quicker)
    run_example("intermediate_ctc.py", monkeypatch, "run.toml")
    first, _, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    run_training(**quicker | {"out": "plain"})
    assert last < first and not same_weights("plain/last", quicker["out"] / "last")


def test_a_new_encoder_trains_resumes_evaluates_and_transcribes(tones, cli, tmp_path):
    tones = tones | {"train": tone_corpus(tmp_path, "many", 120)}
    plugin = "--plugin", ROOT / "examples" / "own_encoder.py"
    train = "train", *plugin, "--train", tones["train"], "--valid", tones["valid"], "--out", "run", "--max-steps"
    status, out, _ = cli(*train, 4, "--batch-seconds", 2, "--model", "gated-conv")
    assert status == 0 and "--plugin" in out.splitlines()[-1]
    assert "Resuming from step 4" in cli(*train, 150, "--eval-every", 150)[2]
    assert json.loads(cli("eval", *plugin, "--checkpoint", "run", "--data", tones["valid"], "--json")[1])["wer"] < 0.2
    soundfile.write("long.wav", np.concatenate([sung("do mi " * 4), np.zeros(61 * 16000), sung("fa re " * 4)]), 16000)
    words = json.loads(cli("transcribe", *plugin, "--checkpoint", "run", "long.wav", "--format", "json")[1])["words"]
    assert words[0]["start"] < 0.5 and words[-1]["start"] > 61


def test_the_examples_use_only_the_public_api_and_the_core():
    for path in (ROOT / "examples").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("minasr"):
                assert node.module.startswith("minasr.core"), path
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "minasr":
                assert node.attr in minasr.__all__ and path.name != "minimal.py", path
