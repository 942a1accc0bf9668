"""The plan of a run, and the settings that are refused or warned of on the way to it."""

import os
from dataclasses import FrozenInstanceError, asdict, replace

import pytest
import soundfile

import minasr
from minasr.core.types import UserError

from helpers import (
    plan_of,
    sung,
    write_jsonl,
)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"lora": 2, "freeze": "encoder"}, "nothing to adapt"), ({"language": "de"}, "--language has no effect"),
     ({"valid_share": 0.2}, "--valid-share has no effect")],
)  # fmt: skip
def test_a_setting_that_does_nothing_gets_a_warning(quick, settings, message, caplog):
    assert plan_of(**quick, **settings).schedule.total_steps == 6 and message in caplog.text


@pytest.mark.parametrize("fault", ["no text", "bad audio"])
def test_a_bad_test_corpus_is_named_before_step_1(quick, tmp_path, fault):
    soundfile.write("a.flac", sung("do re mi fa " * 5), 16000)
    if fault == "bad audio":
        os.truncate("a.flac", os.path.getsize("a.flac") // 2)
    test = write_jsonl(tmp_path / "test.jsonl", [{"audio": "a.flac", "text": "" if fault == "no text" else "do"}])
    with pytest.raises(UserError, match="test"):
        next(minasr.train(minasr.TrainConfig(**quick, test=test)))


@pytest.mark.parametrize(
    "name", ["layer", "tdt", "parakeet-ctc", "granite", "w2v-bert", "s2t", "whisper", "pretrained"]
)
def test_the_plan_leaves_no_number_open_and_agrees_with_its_settings(folders, tones, name):
    model = "pretrain" if name == "pretrained" else None
    plan = plan_of(**tones, model=model, init=folders[name], out="run", restyle=False)
    schedule, settings = asdict(plan.schedule), asdict(plan.settings)
    assert [key for key, value in schedule.items() if value is None] == ["patience"]
    assert 0 < plan.schedule.eval_every <= plan.schedule.total_steps and plan.settings.epochs >= 1
    for group in (plan.batching, plan.tuning, plan.validation):
        assert asdict(group).items() <= settings.items()
    with pytest.raises(FrozenInstanceError):
        plan.schedule.lr = 1.0


def test_a_given_setting_wins_and_lora_takes_larger_steps(quick):
    open_lr = quick | {"lr": None}
    assert plan_of(**quick).schedule.lr == 1e-3
    assert plan_of(**open_lr, lora=2).schedule.lr == pytest.approx(10 * plan_of(**open_lr).schedule.lr)


def test_the_default_epochs_follow_from_the_settings_as_the_user_gave_them(folders, tones, monkeypatch):
    family = type(minasr.load_checkpoint(folders["layer"]).family)
    real = family.recipe

    def recipe(self, checkpoint, corpus, config, error_rate):
        return replace(
            real(self, checkpoint, corpus, config, error_rate), epochs=3 if config.freeze else 7, min_steps=1
        )

    monkeypatch.setattr(family, "recipe", recipe)
    assert plan_of(**tones, init=folders["layer"], out="run").settings.epochs == 7


@pytest.mark.parametrize(("given", "rank"), [({}, 32), ({"lora": 0}, 0), ({"freeze": "encoder"}, None)])
def test_a_transducer_gets_lora_unless_the_user_says_what_to_train(folders, tones, monkeypatch, given, rank):
    monkeypatch.setattr("minasr.training.train.starting_error_rate", lambda probed: 0.2)
    assert plan_of(**tones, **given, init=folders["tdt"], out="run", restyle=False).tuning.lora == rank
