"""Augmentation, mixing corpora, retaining general speech, and averaging checkpoints."""

import json
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.data import augmentation
from minasr.data.batching import Position
from minasr.data.mixing import draw_epoch
from minasr.training.setup import open_job

from helpers import (
    flags_of,
    noise,
    read_jsonl,
    run_training,
    same_weights,
    sung,
    tone,
    tone_corpus,
    weights_of,
    write_jsonl,
)


def test_speed_perturbation_changes_length_and_pitch_together_within_the_limit():
    def outcomes(max_seconds):
        waves = [
            augmentation.perturb_speed(tone(1000, 1), np.random.default_rng(seed), max_seconds) for seed in range(20)
        ]
        return {(round(len(wave) / 1600), int(np.abs(np.fft.rfft(wave, 16000)).argmax())) for wave in waves}

    assert outcomes(30) == {(11, 900), (10, 1000), (9, 1100)} and outcomes(1.05) == {(10, 1000), (9, 1100)}


@given(st.floats(-5, 30))
def test_noise_is_mixed_at_the_ratio_asked_for(snr):
    speech = tone(440, 1)
    added = augmentation.mix(speech, noise(16000), snr) - speech
    assert 10 * np.log10(speech.var() / added.var()) == pytest.approx(snr, abs=0.01)
    assert augmentation.mix(speech, np.zeros(16000, np.float32), snr) is speech


@pytest.fixture
def noises():
    Path("noises").mkdir()
    (
        soundfile.write("noises/short.wav", noise(3000), 8000),
        soundfile.write("noises/long.flac", noise(400_000, 1), 16000),
    )
    return "noises"


def batches_of(settings, steps):
    with open_job(minasr.TrainConfig(**settings, device="cpu"), {}) as (job, _):
        return list(islice(job.loader.steps(job.sampler.steps(Position())), steps))


@pytest.mark.parametrize(
    ("model", "name"), [("ctc", "layer"), ("s2t", "s2t"), ("whisper", "whisper"), ("pretrain", "pretrained")]
)
def test_augmented_runs_resume_exactly_and_leave_validation_clean(folders, quick, noises, model, name):
    plain = quick | {"model": model, "init": folders[name], "language": "en", "restyle": False}
    settings = plain | {"noise": noises, "speed_perturb": True}
    whole, without = run_training(**settings | {"out": "whole"}), run_training(**plain | {"out": "plain"})
    assert whole[1].metrics == without[1].metrics and not same_weights("whole/last", "plain/last")
    for report in minasr.train(minasr.TrainConfig(**settings, device="cpu")):
        if report.step == 5:
            break
    assert run_training(**settings, workers=2)[0].step == 3 and same_weights("whole/last", quick["out"] / "last")


@pytest.mark.parametrize("packing", [True, False])
def test_with_noise_whisper_also_gets_noise_alone_with_no_text(folders, quick, noises, packing):
    settings = quick | {"model": "whisper", "init": folders["whisper"], "language": "en", "restyle": False}
    steps = batches_of(settings | {"noise": noises, "packing": packing}, 40)
    alone = [step.batches[0] for step in steps if "noises" in step.clips[0].audio]
    assert 0 < len(alone) < 10 and all(
        batch.target_lengths.tolist() == [5] and batch.audio.std() > 0.01 for batch in alone
    )


@pytest.mark.parametrize(("model", "name"), [("ctc", "layer"), ("s2t", "s2t"), ("whisper", "whisper")])
def test_empty_transcripts_are_trained_on_only_when_asked(folders, quick, noises, tmp_path, model, name):
    empty = write_jsonl(tmp_path / "empty.jsonl", [{"audio": "noises/short.wav", "text": ""}] * 12)
    settings = quick | {"model": model, "init": folders[name], "train": [quick["train"], empty], "language": "en"}
    with pytest.raises(minasr.UserError, match="--keep-empty"):
        run_training(**settings)
    reports = run_training(**settings | {"batch_seconds": 0.5, "max_steps": 20, "eval_every": 20}, keep_empty=True)
    assert reports[0].metrics["train_clips"] == 36 and all(each.loss > 0 for each in reports if each.kind == "step")


@given(st.lists(st.floats(0, 500), min_size=2, max_size=2), st.integers(0, 9))
def test_an_epoch_has_the_seconds_wanted_from_each_corpus(wanted, seed):
    corpora, seconds = np.repeat([0, 1], [40, 5]), np.random.default_rng(0).uniform(1, 3, 45)
    drawn = draw_epoch(corpora, seconds, wanted, np.random.default_rng(seed))
    assert len(set(drawn)) == len(drawn)
    assert np.bincount(corpora[drawn % 45], seconds[drawn % 45]) == pytest.approx(wanted, abs=3)


def test_weights_set_the_shares_and_each_validation_corpus_is_scored(quick, tmp_path, cli):
    small, other = (
        tone_corpus(tmp_path / "small", "small", 3, seed=2),
        tone_corpus(tmp_path / "other", "other", 4, seed=3),
    )
    settings = quick | {"train": [quick["train"], small], "valid": [quick["valid"], other], "weights": [1, 3]}
    clips = [clip for step in batches_of(settings, 40) for clip in step.clips]
    assert sum(clip.seconds for clip in clips if "small" in clip.audio) / sum(
        clip.seconds for clip in clips
    ) == pytest.approx(0.75, abs=0.05)

    status, out, _ = cli("train", *flags_of(**settings))
    own = read_jsonl(quick["out"] / "metrics.jsonl")[-1]["corpora"]
    asr = minasr.load(quick["out"] / "last")
    assert [(each["corpus"], each["cer"]) for each in own] == [
        (str(path), minasr.evaluate(asr, path).cer) for path in settings["valid"]
    ]
    assert status == 0 and "other.jsonl) WER" in out and out.count("Nothing outside this corpus was measured") == 1
    assert "one number for each" in cli("train", *flags_of(**settings | {"weights": [1]}))[2]


def test_retain_keeps_what_fine_tuning_alone_forgets(tone_model, tmp_path, cli):
    # The new corpus never has "mi" or "fa", and gives "do" and "re" new names.
    rows = []
    for number, text in enumerate(["do", "re", "do re", "re do", "do do", "re re"] * 3):
        soundfile.write(f"{number}.wav", 0.5 * sung(text) + tone(5000, len(sung(text)) / 16000), 16000)
        rows.append({"audio": f"{number}.wav", "text": text.replace("do", "a").replace("re", "e")})
    corpus, general = write_jsonl(tmp_path / "new.jsonl", rows), tone_corpus(tmp_path / "general", "g", 80, seed=4)
    settings = {"init": tone_model, "train": corpus, "valid": corpus, "freeze": "none", "lr": 3e-3, "batch_seconds": 3}
    settings |= {"max_steps": 80, "eval_every": 80}
    run_training(**settings, out="plain")
    status, out, _ = cli("train", *flags_of(**settings, retain=general, out="kept"))
    forgot, kept = (minasr.evaluate(minasr.load(f"{run}/last"), general).wer for run in ("plain", "kept"))
    summary = json.loads(Path("kept/summary.json").read_text())
    assert status == 0 and kept < 0.15 and forgot > 0.5 and summary["last"]["wer"] < 0.2
    assert "retain WER" in out and "Nothing outside" not in out and summary["retain"]["start"]["utterances"] == 8


@pytest.mark.parametrize(("model", "name"), [("ctc", "layer"), ("s2t", "s2t"), ("whisper", "whisper")])
def test_a_run_with_retain_resumes_exactly(folders, quick, tmp_path, model, name):
    settings = quick | {"model": model, "init": folders[name], "language": "en", "restyle": False}
    settings["retain"] = tone_corpus(tmp_path / "general", "g", 12, seed=4)
    run_training(**settings | {"out": "whole"})
    for report in minasr.train(minasr.TrainConfig(**settings, device="cpu")):
        if report.step == 5:
            break
    assert run_training(**settings)[0].step == 3 and same_weights("whole/last", quick["out"] / "last")


def test_checkpointing_does_not_change_a_run_with_retain(quick, tmp_path):
    settings = quick | {"retain": tone_corpus(tmp_path / "general", "g", 12, seed=4), "dropout": 0.2}
    run_training(**settings | {"out": "plain"}), run_training(**settings | {"out": "saving", "checkpointing": True})
    torch.testing.assert_close(weights_of("saving/last"), weights_of("plain/last"))


def test_a_runs_noise_may_move_but_not_change(quick, noises):
    run_training(**quick | {"max_steps": 2}, noise=noises)
    Path(noises).rename("moved")
    assert run_training(**quick | {"max_steps": 3}, noise="moved")[-1].step == 3
    Path("moved/short.wav").unlink()
    with pytest.raises(minasr.UserError, match="differs from this one"):
        run_training(**quick | {"max_steps": 4}, noise="moved")


def test_a_weighted_corpus_with_no_rows_left_is_named(quick, tmp_path):
    soundfile.write("long.wav", noise(16000 * 20), 16000)
    corpora = [quick["train"], write_jsonl(tmp_path / "long.jsonl", [{"audio": "long.wav", "text": "do"}])]
    with pytest.raises(minasr.UserError, match="long.jsonl has a weight"):
        run_training(**quick | {"train": corpora}, weights=[1, 1], max_seconds=10)


def test_retain_needs_a_model_that_can_already_write(quick):
    with pytest.raises(minasr.UserError, match="new output layer"):
        run_training(**quick | {"init": "scratch"}, retain=quick["train"])


@pytest.mark.parametrize(("model", "name"), [("ctc", "layer"), ("whisper", "whisper")])
def test_average_mixes_a_fine_tune_with_its_start(folders, quick, cli, model, name):
    run_training(**quick | {"init": folders[name]}, model=model, language="de", restyle=False)
    assert cli("average", folders[name], quick["out"] / "last", "--weights", 1, 3, "--out", "mean")[0] == 0
    start, tuned = minasr.load_checkpoint(folders[name]).model.state_dict(), weights_of(quick["out"] / "last")
    for key, tensor in weights_of("mean").items():
        torch.testing.assert_close(tensor, 0.25 * start[key] + 0.75 * tuned[key])
    assert minasr.load("mean").transcribe(sung("do"), 16000).language == ("de" if model == "whisper" else None)


def test_average_keeps_added_characters_and_refuses_unlike_models(folders, quick, cli, tmp_path):
    rows = [
        row | {"audio": str(quick["train"].parent / row["audio"]), "text": "dö"} for row in read_jsonl(quick["train"])
    ]
    run_training(**quick | {"train": write_jsonl(tmp_path / "umlaut.jsonl", rows)})
    assert cli("average", folders["layer"], quick["out"] / "last", "--out", "mean")[0] == 0
    torch.testing.assert_close(
        weights_of("mean")["lm_head.weight"][32], weights_of(quick["out"] / "last")["lm_head.weight"][32]
    )
    for arguments, message in [
        ([folders["layer"], folders["s2t"], "--out", "other"], "different architectures"),
        ([folders["layer"], "mean", "--out", "other", "--weights", 1], "one number for each"),
        ([folders["layer"], "mean", "--out", "mean"], "exists already"),
    ]:
        status, _, err = cli("average", *arguments)
        assert status == 2 and message in err


def test_a_share_of_the_start_is_saved_and_training_goes_on_without_it(quick):
    run_training(**quick | {"out": "plain"})
    for steps in (3, 6):  # resumed halfway, at the learning rates of the whole run
        with closing(minasr.train(minasr.TrainConfig(**quick, start_share=0.25, device="cpu"))) as reports:
            last = next(report for report in reports if (report.kind, report.step) == ("validation", steps))
    start, plain, mixed = (
        minasr.load_checkpoint(each).model for each in (quick["init"], "plain/last", quick["out"] / "last")
    )
    for name, weight in mixed.named_parameters():
        torch.testing.assert_close(weight, 0.75 * plain.get_parameter(name) + 0.25 * start.get_parameter(name))
    assert not same_weights("plain/last", quick["out"] / "last")
    assert minasr.evaluate(minasr.load(quick["out"] / "last"), quick["valid"]).cer == last.cer
