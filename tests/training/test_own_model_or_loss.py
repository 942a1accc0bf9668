"""`minasr.train(config, checkpoint=..., loss=...)`."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch import nn

import minasr
from minasr.core.types import UserError

from helpers import run_training, same_weights


def with_a_head(folder):
    checkpoint = minasr.load_checkpoint(folder)
    torch.manual_seed(1)
    checkpoint.model.extra_head = nn.Linear(32, 1)
    return checkpoint


def loss_with_a_head(model, batch):
    output = model(batch, layer_states=True)
    return replace(output, loss_sum=output.loss_sum + model.extra_head(output.layer_states[0][:, 0]).square().sum())


def reports(settings, **own):
    return minasr.train(minasr.TrainConfig(**settings | {"init": None}, device="cpu"), **own)


@pytest.mark.parametrize("name", ["layer", "s2t", "whisper-3s"])
def test_a_checkpoint_and_its_own_loss_train_as_its_folder_does(folders, quick, one_clip, name):
    settings = quick | {"init": folders[name], "test": quick["valid"], "language": "en", "restyle": False}
    settings |= {"valid": one_clip, "max_steps": 3}
    plain = run_training(**settings | {"out": "plain"})[-1]
    *_, own = reports(
        settings, checkpoint=minasr.load_checkpoint(folders[name]), loss=lambda model, batch: model(batch)
    )
    assert same_weights("plain/last", quick["out"] / "last")
    for model in ("start", "best"):
        assert own.metrics["test"][model]["cer"] == plain.metrics["test"][model]["cer"]


@pytest.mark.parametrize("changes", [{}, {"lora": 2}, {"start_share": 0.2, "freeze": "encoder"}], ids=str)
def test_an_added_head_is_trained_and_resumed_and_left_out_of_the_saved_model(quicker, changes):
    whole, broken, resumed = (with_a_head(quicker["init"]) for _ in range(3))
    list(reports(quicker | changes | {"out": "whole"}, checkpoint=whole, loss=loss_with_a_head))
    with closing(reports(quicker | changes, checkpoint=broken, loss=loss_with_a_head)) as run:
        next(report for report in run if report.step == 5)
    assert list(reports(quicker | changes, checkpoint=resumed, loss=loss_with_a_head))[0].step == 3
    assert same_weights("whole/last", quicker["out"] / "last") and minasr.load(quicker["out"])
    head = resumed.model.extra_head.weight
    assert torch.equal(head, whole.model.extra_head.weight)
    assert not torch.equal(head, with_a_head(quicker["init"]).model.extra_head.weight)
    assert all(parameter.requires_grad for parameter in resumed.model.parameters())


def test_the_callers_frozen_parameters_and_edited_config_are_kept(quicker):
    checkpoint = minasr.load_checkpoint(quicker["init"])
    layers = checkpoint.model.wav2vec2.encoder.layers
    del layers[1]
    checkpoint.model.config.num_hidden_layers = 1
    before = layers[0].requires_grad_(False).attention.q_proj.weight.clone()
    list(reports(quicker, checkpoint=checkpoint))
    (layer,) = minasr.load_checkpoint(quicker["out"] / "last").model.wav2vec2.encoder.layers
    assert torch.equal(layer.attention.q_proj.weight, before)


def test_a_model_that_its_config_does_not_describe_is_named_before_step_1(quick, caplog):
    checkpoint = minasr.load_checkpoint(quick["init"])
    checkpoint.model.lm_head = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), checkpoint.model.lm_head)
    run = reports(quick | {"test": quick["valid"]}, checkpoint=checkpoint)
    assert next(run).kind == "start" and "register a family" in caplog.text
    assert list(run)[-1].metrics["test"]["best"]["utterances"] == 7


def test_a_run_is_not_resumed_with_another_objective(quicker):
    list(reports(quicker | {"max_steps": 3}, checkpoint=with_a_head(quicker["init"]), loss=loss_with_a_head))
    with pytest.raises(UserError, match=r"begun with minasr.train\(checkpoint="):
        run_training(**quicker)
    with pytest.raises(UserError, match=r"begun with minasr.train\(loss="):
        list(reports(quicker, checkpoint=with_a_head(quicker["init"])))


def test_a_loss_that_returns_a_tensor_is_named(quick):
    with pytest.raises(UserError, match="must return an Output"):
        next(minasr.train(minasr.TrainConfig(**quick), loss=lambda model, batch: model(batch).loss))
