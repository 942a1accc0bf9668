"""Augmentation, and mixing corpora."""

from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.data import augmentation
from minasr.data.sampler import Position, draw_epoch
from minasr.options import flag

from helpers import (
    copy_of,
    edit_json,
    flags_of,
    noise,
    read_jsonl,
    run_training,
    same_weights,
    set_up_trainer,
    tone,
    tone_corpus,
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


def batches_of(settings, steps):
    with set_up_trainer(**settings) as trainer:
        return list(islice(trainer.loaders.train.steps(trainer.loaders.sampler.steps(Position())), steps))


@pytest.mark.parametrize(
    ("model", "name"), [("ctc", "layer"), ("s2t", "s2t"), ("whisper", "whisper-3s"), ("pretrain", "pretrained")]
)
def test_augmented_runs_resume_exactly_and_leave_validation_clean(folders, quicker, noises, model, name):
    plain = quicker | {"model": model, "init": folders[name], "language": "en", "restyle": False}
    settings = plain | {"noise": noises, "speed_perturb": True}
    whole, without = (
        run_training(**settings | {"out": "whole"}),
        run_training(**plain | {"out": "plain", "eval_every": 6}),
    )
    assert whole[1].metrics == without[1].metrics and not same_weights("whole/last", "plain/last")
    for report in minasr.train(minasr.TrainConfig(**settings, device="cpu")):
        if report.step == 5:
            break
    assert run_training(**settings, workers=2)[0].step == 3 and same_weights("whole/last", quicker["out"] / "last")


@pytest.mark.parametrize("packing", [True, False])
def test_with_noise_whisper_also_gets_noise_alone_with_no_text(folders, quick, noises, packing):
    settings = quick | {"model": "whisper", "init": folders["whisper"], "language": "en", "restyle": False}
    steps = batches_of(settings | {"noise": noises, "packing": packing}, 40)
    alone = [step.batches[0] for step in steps if "noises" in step.clips[0].audio]
    assert 0 < len(alone) < 10 and all(
        batch.target_lengths.tolist() == [5] and batch.audio.std() > 0.01 for batch in alone
    )


@pytest.mark.parametrize(("model", "name"), [("ctc", "layer"), ("s2t", "s2t"), ("whisper", "whisper-3s")])
def test_empty_transcripts_are_trained_on_only_when_asked(folders, quicker, noises, tmp_path, model, name):
    empty = write_jsonl(tmp_path / "empty.jsonl", [{"audio": "noises/short.wav", "text": ""}] * 12)
    settings = quicker | {"model": model, "init": folders[name], "train": [quicker["train"], empty], "language": "en"}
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
    assert status == 0 and "other.jsonl) WER" in out and out.count("other speech") == 1
    assert "one number for each" in cli("train", *flags_of(**settings | {"weights": [1]}))[2]


def test_a_runs_noise_may_move_but_not_change(quicker, noises):
    run_training(**quicker | {"max_steps": 2}, noise=noises)
    Path(noises).rename("moved")
    assert run_training(**quicker | {"max_steps": 3}, noise="moved")[-1].step == 3
    Path("moved/short.wav").unlink()
    with pytest.raises(minasr.UserError, match="differs from this one"):
        run_training(**quicker | {"max_steps": 4}, noise="moved")


def test_a_weighted_corpus_with_no_rows_left_is_named(quick, tmp_path):
    soundfile.write("long.wav", noise(16000 * 20), 16000)
    corpora = [quick["train"], write_jsonl(tmp_path / "long.jsonl", [{"audio": "long.wav", "text": "do"}])]
    with pytest.raises(minasr.UserError, match="long.jsonl has a weight"):
        run_training(**quick | {"train": corpora}, weights=[1, 1], max_seconds=10)


@pytest.mark.parametrize("source", ["noise", "retain"])
def test_validation_audio_in_any_source_of_training_audio_is_named(quick, cli, source):
    status, out, err = cli("train", *flags_of(**quick | {"max_steps": 1, source: quick["valid"]}))
    assert status == 2 and "valid" in err and f"--{source}" in err and ".wav" in err


def test_settings_that_would_do_nothing_are_named(folders, quicker, cli):
    edit_json(copy_of(folders["layer"]) / "config.json", mask_time_prob=0, mask_feature_prob=0)
    Path("hush").mkdir(), soundfile.write("hush/a.wav", np.zeros(16000), 16000)
    cases = {"augment": (True, "model"), "noise": ("hush", "model"), "start_share": (0.2, folders["pretrained"])}
    for name, (value, init) in cases.items():
        _, _, err = cli("train", *flags_of(**quicker | {"max_steps": 1, "out": name, "init": init, name: value}))
        assert ("a.wav: the audio is silent" if name == "noise" else f"{flag(name)} has no effect") in err


def test_a_noise_of_one_sample_does_not_hang(quicker, cli):
    Path("click").mkdir(), soundfile.write("click/a.wav", np.ones(1) / 2, 16000)
    assert cli("train", *flags_of(**quicker | {"max_steps": 1, "noise": "click"}))[0] == 0
