"""The loop."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import minasr
from minasr.data.batching import Position, StepPlan
from minasr.models.wav2vec2 import Wav2Vec2ForCTC
from minasr.training import memory, validation
from minasr.training.loop import learning_rate, train_step
from minasr.training.setup import open_job
from minasr.training.state import RunState
from minasr.training.summary import likely_cause
from minasr.types import TrainingError, UserError

from helpers import noise, read_jsonl, run_training, same_weights, sung, weights_of, with_wer, write_jsonl

NO_RANDOMNESS = {"dropout": 0.0, "layerdrop": 0.0, "augment": False, "restyle": False}
MODELS = [("ctc", "group"), ("s2t", "s2t"), ("whisper", "whisper")]


def gradient_of(settings, grouping):
    """The gradient that the optimiser is given for the first 8 clips, in micro-batches of these sizes."""
    with open_job(minasr.TrainConfig(device="cpu", **settings), {}) as (job, _):
        groups = np.split(np.arange(8)[:, None], np.cumsum(grouping)[:-1])
        torch.manual_seed(0)
        batches = job.loader.load_step(StepPlan(0, groups, Position())).batches
        train_step(job.model, batches, job.optimizer, job.scaler, 0.0, 1e9, job.world)
        return torch.cat([each.grad.flatten() for each in job.checkpoint.model.parameters() if each.requires_grad])


@pytest.mark.parametrize(("model", "name"), MODELS)
def test_accumulation_equals_one_large_batch(folders, quick, model, name):
    settings = quick | NO_RANDOMNESS | {"model": model, "init": folders[name], "freeze": "none", "language": "en"}
    settings |= {"ctc_weight": 0.3} if model == "s2t" else {}
    whole = gradient_of(settings, [8])
    assert whole.abs().max() > 0.01
    for grouping in ([2] * 4, [3, 5]):
        torch.testing.assert_close(gradient_of(settings, grouping), whole, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_activation_checkpointing_gives_the_same_gradient_under_dropout(quick, fast):
    settings = quick | {"layerdrop": 0.3, "augment": True, "fast": fast}
    torch.testing.assert_close(gradient_of(settings | {"checkpointing": True}, [8]), gradient_of(settings, [8]))


def test_the_learning_rate_rises_and_falls():
    rates = [learning_rate(step, 100, 1.0, 0.1) for step in range(1, 101)]
    assert rates[:10] == pytest.approx(np.arange(1, 11) / 10) and 0 < rates[-1] < 0.02
    assert rates[9:] == sorted(rates[9:], reverse=True) and learning_rate(1, 1, 1.0, 0.1) == 1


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


@pytest.mark.parametrize(("model", "name"), [("s2t", "scratch"), *MODELS])
def test_validation_decodes_freely_and_equals_eval(folders, quick, model, name):
    init = name if name == "scratch" else folders[name]
    run_training(**quick | {"init": init, "max_steps": 3}, model=model, restyle=False)
    first, last = read_jsonl(quick["out"] / "metrics.jsonl")
    scored = minasr.evaluate(minasr.load(quick["out"] / "last"), quick["valid"])
    assert first["wer"] >= 0.95 and first["loss"] > 0
    assert (scored.wer, scored.cer, scored.normalizer) == (last["wer"], last["cer"], last["normalizer"])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("model", "name"), [*MODELS, ("pretrain", "pretrained")])
def test_mixed_precision_on_a_cpu_tracks_float32(folders, quick, model, name, precision):
    settings = quick | NO_RANDOMNESS | {"model": model, "init": folders[name], "max_steps": 1, "fast": False}
    full, half = (run_training(**settings | {"out": each}, precision=each)[2].loss for each in ("fp32", precision))
    assert half != full and half == pytest.approx(full, rel=0.1)
    assert all(tensor.dtype == torch.float32 for tensor in weights_of(f"{precision}/last").values())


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
def test_a_nan_step_changes_nothing_and_names_its_clips(quick, poison, precision, caplog):
    poison({3})
    config = minasr.TrainConfig(**quick | {"max_steps": 12, "eval_every": 1}, device="cpu", precision=precision)
    saved = {}
    for report in minasr.train(config):
        if report.kind == "validation":
            optimizer = torch.load(quick["out"] / "last" / "training_state.pt", weights_only=True)["optimizer"]["state"]
            saved[report.step] = (
                {name: tensor.clone() for name, tensor in weights_of(quick["out"] / "last").items()},
                optimizer,
            )
            if report.step == 4:
                break
    torch.testing.assert_close(saved[3], saved[2], atol=0, rtol=0)
    assert not torch.equal(saved[4][0]["lm_head.bias"], saved[3][0]["lm_head.bias"])
    assert (
        "Step 3 is skipped" in caplog.text
        and "train.jsonl, line" in read_jsonl(quick["out"] / "steps.jsonl")[2]["clips"][0]
    )


def test_repeated_nans_end_the_run_with_a_whole_checkpoint(quick, poison):
    poison(range(4, 13))
    with pytest.raises(TrainingError, match="not finite"):
        run_training(**quick | {"max_steps": 12})
    assert all(tensor.isfinite().all() for tensor in weights_of(quick["out"] / "last").values())
    assert minasr.evaluate(minasr.load(quick["out"] / "last"), quick["valid"]).utterances == 7


def test_the_scaler_backing_off_is_no_alarm(quick, poison, caplog):
    poison(range(1, 13), factor=300)
    steps = [
        report.metrics["skipped"]
        for report in run_training(**quick | {"max_steps": 12}, precision="fp16")
        if report.kind == "step"
    ]
    assert not any(steps) and "not finite" not in caplog.text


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
    settings = quick | {"eval_every": 1, "keep": 9}
    assert run_training(**settings | {"max_steps": 3})[-1].wer == 0.2
    end = run_training(**settings | {"max_steps": 4})[-1]
    assert end.metrics["best"]["step"] == 1 and same_weights(
        quick["out"] / "best", quick["out"] / "checkpoints" / "step-00000001"
    )
    assert [line["wer"] for line in read_jsonl(quick["out"] / "metrics.jsonl")] == [0.5, 0.2, 0.3, None, 0.21]


def test_a_tie_goes_to_the_lower_loss_but_never_displaces_the_starting_model():
    def best(*figures):
        lines = [
            {"step": step, "wer": wer, "capped_wer": wer, "loss": loss} for step, (wer, loss) in enumerate(figures)
        ]
        return RunState(history=lines).best["step"]

    assert best((0.5, 3), (0.2, 2), (0.2, 1), (0.2, 1)) == 2 and best((0.5, 3), (0.5, 1)) == 0


def test_early_stopping_and_a_run_that_did_not_help(quick, scripted_wers, cli):
    scripted_wers(0.2, 0.3, 0.2)
    flags = minasr.TrainConfig(**quick | {"eval_every": 1}, patience=2).as_flags()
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
        model.quantizer.weight_proj.bias.data[::12] = 1e4
        return train_step(model, *arguments)

    monkeypatch.setattr("minasr.training.loop.train_step", collapse)
    with pytest.raises(TrainingError, match="collapsed"):
        run_training(**quick | {"init": folders["pretrained"]}, model="pretrain")
    first, last = read_jsonl(quick["out"] / "metrics.jsonl")
    assert last["contrastive_loss"] == 0 and last["loss"] < first["loss"] and last["accuracy"] == 0
    assert json.loads((quick["out"] / "best" / "minasr.json").read_text())["step"] == 0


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


def test_nothing_is_cached_on_disk(quick, tmp_path):
    sizes = []
    for copies in (1, 10):
        run_training(**quick | {"train": [quick["train"]] * copies, "out": f"run{copies}", "max_steps": 2})
        sizes.append(sum(path.stat().st_size for path in Path(f"run{copies}").rglob("*") if path.suffix != ".png"))
    assert sizes[1] - sizes[0] < 20_000 and {path.name for path in tmp_path.iterdir()} == {"run1", "run10"}


def test_the_decoded_length_governs(quick, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("minasr.data.checks.BRIEF_CLIPS", 0)
    monkeypatch.setattr("minasr.data.checks.BRIEF_SAMPLE", 1)  # as for a corpus too large to listen to
    rows = [row | {"audio": str(quick["train"].parent / row["audio"])} for row in read_jsonl(quick["train"])]
    settings = quick | NO_RANDOMNESS | {"batch_seconds": 1000, "max_steps": 1}
    wrong = [row | {"duration": 9} for row in rows] + [rows[0] | {"text": "do " * 40, "duration": 9}]
    true_loss = run_training(**settings)[2].loss
    assert run_training(**settings | {"train": write_jsonl(tmp_path / "t.jsonl", wrong), "out": "wrong"})[
        2
    ].loss == pytest.approx(true_loss, rel=1e-5)
    assert "Skipping" in caplog.text and read_jsonl("wrong/unusable.jsonl")[0]["line"] == 25


def test_a_batch_that_does_not_fit_is_split_to_the_same_gradient(quick, monkeypatch, caplog):
    settings = quick | NO_RANDOMNESS | {"batch_seconds": 8, "max_steps": 1}
    whole = run_training(**settings)[2].metrics
    monkeypatch.setattr(memory, "available_memory", lambda: 3e6)
    split = run_training(**settings | {"out": "split"})[2].metrics
    assert "go through in parts" in caplog.text and split == pytest.approx(whole, rel=1e-5)
    monkeypatch.setattr(memory, "available_memory", lambda: 1e3)
    with pytest.raises(UserError, match="does not fit in memory"):
        run_training(**settings | {"out": "hopeless"})


@pytest.mark.parametrize(("model", "name"), MODELS)
def test_lora_trains_little_and_saves_plain_weights(folders, quick, model, name):
    settings = quick | {"model": model, "init": folders[name], "lora": 2, "restyle": False, "freeze": "none"}
    facts = run_training(**settings)[0].metrics
    assert facts["trained_parameters"] < facts["parameters"] / 8
    before, after = weights_of(folders[name]), weights_of(quick["out"] / "last")
    key = next(key for key in after if key.endswith("q_proj.weight"))
    assert torch.linalg.matrix_rank(after[key] - before[key], atol=1e-5) == 2
    assert (
        minasr.evaluate(minasr.load(quick["out"] / "last"), quick["valid"]).cer
        == read_jsonl(quick["out"] / "metrics.jsonl")[-1]["cer"]
    )


def test_whisper_without_padding_is_recorded_and_followed(folders, quick):
    run_training(
        **quick | {"init": folders["whisper"], "max_steps": 3}, model="whisper", padding=False, restyle=False, keep=2
    )
    # 50 frames a second and 64 of silence, but never so few that a one-word clip is unlike all it was trained on.
    for folder, frames in (("checkpoints/step-00000000", [1500, 1500]), ("last", [256, 6 * 50 + 64])):
        model = minasr.load(quick["out"] / folder).checkpoint.model
        assert model.encode(torch.zeros(2, 96_000), torch.tensor([16_000, 96_000]))[1].tolist() == frames
