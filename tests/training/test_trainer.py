"""A run's steps and reports."""

import json
import math
import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
import torch

import minasr
from minasr.core.wav2vec2 import Wav2Vec2ForCTC
from minasr.records import TrainingError

from helpers import (
    NO_RANDOMNESS,
    noise,
    read_jsonl,
    run_training,
    same_weights,
    sung,
    weights_of,
    write_jsonl,
)


@pytest.mark.plots
def test_a_run_folder_and_its_reports(quick):
    reports = run_training(**quick | {"max_steps": 7}, test=quick["valid"], keep=2, tensorboard=True)
    assert [report.step for report in reports if report.kind == "validation"] == [0, 3, 6, 7]
    assert (reports[0].kind, reports[-1].kind) == ("start", "end") and 0 < reports[0].metrics["padding_share"] < 0.3
    out, lines = quick["out"], read_jsonl(quick["out"] / "metrics.jsonl")
    assert [line["step"] for line in lines] == [0, 3, 6, 7] and all(
        line["wer"] > 0 and line["cer"] > 0 for line in lines
    )
    assert [path.name for path in sorted((out / "checkpoints").iterdir())] == ["step-00000006", "step-00000007"]
    assert json.loads((out / "settings.json").read_text())["freeze"] == "front-end"
    assert (out / "curves.png").stat().st_size > 5000 and list((out / "tensorboard").iterdir())
    assert (
        str(out.parent) not in (out / "best" / "README.md").read_text()
        and not (out / "best" / "training_state.pt").exists()
    )
    assert reports[-1].metrics["test"]["start"]["cer"] == lines[0]["cer"]


def test_training_from_random_weights_learns(tone_model):
    first, last = read_jsonl(tone_model / "metrics.jsonl")
    assert first["wer"] >= 1 and last["wer"] < 0.1


@pytest.fixture
def poison(monkeypatch):
    """Multiply the training loss by a factor at these steps of 12."""

    def at(steps, factor=math.nan):
        plain = Wav2Vec2ForCTC.forward

        def forward(model, batch):
            loss = plain(model, batch)
            return replace(loss, loss_sum=loss.loss_sum * factor) if round(batch.progress * 12) in steps else loss

        monkeypatch.setattr(Wav2Vec2ForCTC, "forward", forward)

    return at


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_nan_step_changes_nothing_and_names_its_clips(quicker, poison, precision, caplog):
    poison({3})
    config = minasr.TrainConfig(**quicker | {"max_steps": 12, "eval_every": 1}, device="cpu", precision=precision)
    saved = {}
    for report in minasr.train(config):
        if report.kind == "validation":
            optimizer = torch.load(quicker["out"] / "last" / "training_state.pt", weights_only=True)["optimizer"][
                "state"
            ]
            saved[report.step] = (
                {name: tensor.clone() for name, tensor in weights_of(quicker["out"] / "last").items()},
                optimizer,
            )
            if report.step == 4:
                break
    torch.testing.assert_close(saved[3], saved[2], atol=0, rtol=0)
    assert not torch.equal(saved[4][0]["lm_head.bias"], saved[3][0]["lm_head.bias"])
    assert (
        "Step 3 is skipped" in caplog.text
        and "train.jsonl, line" in read_jsonl(quicker["out"] / "steps.jsonl")[2]["clips"][0]
    )


def test_repeated_nans_end_the_run_with_a_whole_checkpoint(quick, poison):
    poison(range(4, 13))
    with pytest.raises(TrainingError, match="not finite"):
        run_training(**quick | {"max_steps": 12})
    assert all(tensor.isfinite().all() for tensor in weights_of(quick["out"] / "last").values())
    assert minasr.evaluate(minasr.load(quick["out"] / "last"), quick["valid"]).utterances == 7


def test_the_scaler_backing_off_is_no_alarm(quicker, poison, caplog):
    poison(range(1, 13), factor=300)
    steps = [
        report.metrics["skipped"]
        for report in run_training(**quicker | {"max_steps": 12}, precision="fp16")
        if report.kind == "step"
    ]
    assert not any(steps) and "not finite" not in caplog.text


def test_pretraining_on_a_nested_folder_feeds_fine_tuning(quick):
    import transformers as hf

    Path("audio/deep/er").mkdir(parents=True)
    soundfile.write("audio/deep/er/long.flac", sung("do re mi fa " * 30), 16000)
    soundfile.write("audio/tick.wav", noise(800), 16000)
    reports = run_training(
        model="pretrain", train="audio", out="pre", max_steps=2, max_seconds=2, valid_share=0.25, batch_seconds=4
    )
    assert (reports[0].metrics["train_clips"], reports[0].metrics["valid_clips"]) == (10, 3)
    assert {"loss", "accuracy", "perplexity"} <= read_jsonl("pre/metrics.jsonl")[-1].keys()
    assert not any(hf.Wav2Vec2ForPreTraining.from_pretrained("pre/last", output_loading_info=True)[1].values())
    run_training(**quick | {"init": "pre/last", "max_steps": 1})
    name = "wav2vec2.feature_extractor.conv_layers.0.conv.weight"
    assert torch.equal(weights_of(quick["out"] / "last")[name], weights_of("pre/last")[name])


def test_nothing_is_cached_on_disk(quicker, tmp_path):
    sizes = []
    for copies in (1, 10):
        run_training(**quicker | {"train": [quicker["train"]] * copies, "out": f"run{copies}", "max_steps": 2})
        sizes.append(sum(path.stat().st_size for path in Path(f"run{copies}").rglob("*") if path.suffix != ".png"))
    assert sizes[1] - sizes[0] < 20_000 and {path.name for path in tmp_path.iterdir()} == {"run1", "run10"}


def test_the_decoded_length_governs(quicker, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("minasr.data.checks.BRIEF_CLIPS", 0)
    monkeypatch.setattr("minasr.data.checks.BRIEF_SAMPLE", 1)  # as for a corpus too large to listen to
    rows = [row | {"audio": str(quicker["train"].parent / row["audio"])} for row in read_jsonl(quicker["train"])]
    settings = quicker | NO_RANDOMNESS | {"batch_seconds": 1000, "max_steps": 1}
    wrong = [row | {"duration": 9} for row in rows] + [rows[0] | {"text": "do " * 40, "duration": 9}]
    true_loss = run_training(**settings)[2].loss
    assert run_training(**settings | {"train": write_jsonl(tmp_path / "t.jsonl", wrong), "out": "wrong"})[
        2
    ].loss == pytest.approx(true_loss, rel=1e-5)
    assert "Skipping" in caplog.text and read_jsonl("wrong/unusable.jsonl")[0]["line"] == 25


def test_signals_are_the_callers_between_reports_and_closing_frees_the_folder(quicker):
    handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with closing(minasr.train(minasr.TrainConfig(**quicker))) as reports:
        for report in reports:
            assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == handlers
            if report.step == 4:
                break
    assert run_training(**quicker)[0].step == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_learns_whatever_the_callers_grad_mode(quicker, mode):
    run_training(**quicker)
    with mode():
        for _ in minasr.train(minasr.TrainConfig(**quicker | {"out": "other", "device": "cpu"})):
            assert not torch.is_grad_enabled()
    assert same_weights(quicker["out"] / "last", "other/last")


def test_a_million_epochs_are_not_planned_first(quick, monkeypatch):
    planned, plan = [], minasr.data.sampler.plan_epoch
    monkeypatch.setattr("minasr.data.sampler.plan_epoch", lambda *args: planned.append(args) or plan(*args))
    reports = run_training(**quick | {"max_steps": None, "lr": 1e-12}, epochs=1_000_000, patience=2)
    assert reports[-1].step == 6 and reports[-1].total_steps > 1_000_000 and len(planned) < 20


def test_fp16_loses_no_step_to_an_overflow(quicker, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(
        torch.amp, "GradScaler", lambda *args, **kwargs: scaler(*args, **kwargs | {"init_scale": 2.0**20})
    )
    run_training(**quicker | {"max_steps": 2}, precision="fp16")
    assert [line["skipped"] for line in read_jsonl(quicker["out"] / "steps.jsonl")] == [False, False]
    assert torch.load(quicker["out"] / "last/training_state.pt", weights_only=True)["scaler"]["scale"] < 2**20
