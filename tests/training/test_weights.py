"""Freezing and LoRA."""

import pytest
import torch

import minasr
from minasr.models.frozen import encoder_stack
from minasr.models.loading import load_checkpoint

from helpers import (
    MODELS,
    read_jsonl,
    run_training,
    set_up_trainer,
    weights_of,
)


@pytest.mark.parametrize(
    ("model", "name", "freeze", "fixed"),
    [
        ("ctc", "group", "front-end", "wav2vec2.feature_extractor."),
        ("s2t", "s2t", "encoder", "model.encoder."),
        ("whisper", "whisper-3s", "encoder", "model.encoder."),
        ("whisper", "whisper-3s", "none", "model.encoder.embed_positions."),
    ],
)
def test_frozen_parts_and_position_tables_do_not_move(folders, quicker, model, name, freeze, fixed):
    run_training(
        **quicker | {"init": folders[name], "max_steps": 10, "eval_every": 10},
        model=model,
        freeze=freeze,
        restyle=False,
        weight_decay=0.1,
    )
    before, after = load_checkpoint(folders[name]).model.state_dict(), weights_of(quicker["out"] / "last")
    unchanged = {key for key in after if torch.equal(before[key], after[key])}
    frozen = {key for key in before if key.startswith(fixed)}
    assert frozen and unchanged - {"wav2vec2.masked_spec_embed"} == frozen


@pytest.mark.parametrize(("model", "name"), MODELS)
def test_lora_trains_little_and_saves_plain_weights(folders, quick, model, name):
    settings = quick | {"model": model, "init": folders[name], "lora": 2, "restyle": False, "freeze": "none"}
    settings["eval_every"] = 6
    facts = run_training(**settings)[0].metrics
    assert facts["trained_parameters"] < facts["parameters"] / 8
    before, after = weights_of(folders[name]), weights_of(quick["out"] / "last")
    key = next(key for key in after if key.endswith("q_proj.weight"))
    assert torch.linalg.matrix_rank(after[key] - before[key], atol=1e-5) == 2
    assert (
        minasr.evaluate(minasr.load(quick["out"] / "last"), quick["valid"]).cer
        == read_jsonl(quick["out"] / "metrics.jsonl")[-1]["cer"]
    )


@pytest.mark.parametrize(("name", "changes"), [("whisper-3s", {"packing": False, "language": "en"}), ("mms", {})])
def test_no_default_freezes_the_layers_that_are_asked_for(folders, quick, name, changes):
    with set_up_trainer(**quick | changes | {"init": folders[name], "train_layers": 1, "restyle": False}) as trainer:
        _, (bottom, top) = encoder_stack(trainer.checkpoint.model)
        assert all(each.requires_grad for each in top.parameters())
        assert not any(each.requires_grad for each in bottom.parameters())
