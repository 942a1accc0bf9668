"""`--train-layers`, and the frozen layers' outputs that are kept in memory."""

import pytest
import torch

import minasr
from minasr.core.types import UserError
from minasr.training.activation_cache import CachedLayers

from helpers import NO_RANDOMNESS, read_jsonl, run_training, same_weights, set_up_trainer, weights_of

NAMES = ["layer", "group", "wavlm", "s2t", "whisper-3s", "tdt", "parakeet-ctc", "w2v-bert", "granite"]


@pytest.mark.parametrize("name", NAMES)
def test_only_the_top_layer_and_what_is_above_it_learn(folders, quicker, name):
    settings = quicker | {"init": folders[name], "train_layers": 1, "max_steps": 2, "language": None}
    run_training(**settings | NO_RANDOMNESS | {"language": "en" if "whisper" in name else None})
    before, after = (
        minasr.load_checkpoint(each).model.state_dict() for each in (folders[name], quicker["out"] / "last")
    )
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert any("encoder.layers.1." in key for key in changed)
    assert not [key for key in changed if "encoder.layers.0." in key or "feature_" in key or "subsampl" in key]


def test_frozen_weights_have_no_gradient_or_optimiser_state(folders, quick):
    with set_up_trainer(**quick | {"init": folders["parakeet-ctc"], "train_layers": 0}) as trainer:
        trained = [each for group in trainer.optimizer.param_groups for each in group["params"]]
        assert set(trained) == set(trainer.checkpoint.model.ctc_head.parameters())
        assert all(each.grad is None for each in trainer.checkpoint.model.encoder.parameters())


def test_each_clip_is_computed_once_and_a_full_cache_changes_nothing(folders, quick, monkeypatch):
    computed, one = [], CachedLayers.encode_clip

    def counted(self, *arguments):
        before = len(self.cache.outputs)
        found = one(self, *arguments)
        computed.append(len(self.cache.outputs) > before)
        return found

    monkeypatch.setattr(CachedLayers, "encode_clip", counted)
    settings = quick | {"init": folders["tdt"], "max_steps": None, "epochs": 2, "eval_every": 50, "restyle": False}
    run_training(**settings)
    different = len({path.read_bytes() for path in quick["train"].parent.glob("*.wav")})
    assert sum(computed) == different < len(computed) / 2
    run_training(**settings | {"out": "no-room", "cache_gb": 0})
    assert sum(computed) == different and same_weights("no-room/last", quick["out"] / "last")
    stored = sum(file.stat().st_size for file in quick["out"].rglob("*") if file.is_file())
    assert stored < 6 * sum(tensor.nbytes for tensor in weights_of(folders["tdt"]).values())


@pytest.mark.parametrize("name", ["tdt", "w2v-bert"])
def test_resuming_with_an_empty_cache_is_exact_and_validation_is_evals(folders, quick, name):
    settings = quick | {"init": folders[name], "train_layers": 1, "device": "cpu", "mask_frozen": name == "w2v-bert"}
    run_training(**settings | {"out": "whole"})
    for report in (reports := minasr.train(minasr.TrainConfig(**settings))):
        if report.kind == "validation" and report.step == 3:
            reports.close()
    assert run_training(**settings)[0].step == 3 and same_weights("whole/last", quick["out"] / "last")
    scored = minasr.evaluate(minasr.load(quick["out"] / "last"), quick["valid"])
    assert read_jsonl(quick["out"] / "metrics.jsonl")[-1]["cer"] == scored.cer


@pytest.mark.parametrize("name", ["tdt", "w2v-bert"])
def test_masks_change_what_is_trained_on_and_never_what_is_kept(folders, quicker, name):
    settings = quicker | NO_RANDOMNESS | {"init": folders[name], "train_layers": 1, "max_steps": 3}
    run_training(**settings | {"out": "plain"})
    run_training(**settings | {"out": "masked", "mask_frozen": True})
    run_training(**settings | {"out": "no-room", "mask_frozen": True, "cache_gb": 0})
    assert same_weights("masked/last", "no-room/last") and not same_weights("masked/last", "plain/last")


def test_masks_for_a_head_alone_are_named_as_idle(quick, caplog):
    with set_up_trainer(**quick | {"train_layers": 0, "mask_frozen": True}) as trainer:
        assert not trainer.plan.settings.mask_frozen and "--mask-frozen" in caplog.text


def test_more_layers_than_there_are_is_refused(quick):
    with pytest.raises(UserError, match="only 2 layers"):
        run_training(**quick, train_layers=3)
