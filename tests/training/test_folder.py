"""Saving into the run folder."""

import shutil

import pytest

from minasr.core.types import UserError
from minasr.records import TrainingError
from minasr.training.folder import copy_model

from helpers import run_training, same_weights


def test_a_failed_save_blames_the_disk_only_if_it_is_full(quicker, monkeypatch):
    def forbidden(*_):
        raise PermissionError(13, "Permission denied", "training_state.pt")

    monkeypatch.setattr("torch.save", forbidden)
    with pytest.raises(TrainingError, match="Permission denied") as raised:
        run_training(**quicker)
    assert "Make room" not in str(raised.value)


def test_backups_in_a_run_folder_are_kept(quicker):
    run_training(**quicker | {"max_steps": 3}, keep=1)
    names = ["best.old", "best.new", "last.old", "last.tmp", "checkpoints/step-00000000-good"]
    for name in names:
        shutil.copytree(quicker["out"] / "best", quicker["out"] / name)
    assert run_training(**quicker, keep=1)[-1].step == 6
    assert all((quicker["out"] / name / "model.safetensors").exists() for name in names)


def test_a_run_that_the_first_release_left_in_mid_swap_resumes(quicker):
    run_training(**quicker | {"max_steps": 3})
    (quicker["out"] / "last").rename(quicker["out"] / "last.new")
    assert run_training(**quicker)[0].step == 3


def test_trained_weights_with_no_state_are_not_started_over(quicker):
    settings = quicker | {"lr": 1e-12}
    assert run_training(**settings)[-1].metrics["best"]["step"] == 0
    for path in quicker["out"].glob("last/training_state.*"):
        path.unlink()
    shutil.copytree(quicker["out"] / "last", "before")
    with pytest.raises(UserError, match="trained last/"):
        run_training(**settings)
    assert same_weights("before", quicker["out"] / "last")


def test_files_that_the_user_puts_in_best_outlive_its_replacement(quicker):
    run_training(**quicker | {"max_steps": 3})
    best, names = quicker["out"] / "best", ["lm.arpa", "onnx/config.json"]
    for name in (*names, "added_tokens.json"):  # the last would be taken for the new model's
        (best / name).parent.mkdir(exist_ok=True)
        (best / name).write_text("mine")
    copy_model(quicker["out"] / "last", best)
    assert [(best / name).read_text() for name in names] == ["mine", "mine"]
    assert not (best / "added_tokens.json").exists() and same_weights(best, quicker["out"] / "last")
