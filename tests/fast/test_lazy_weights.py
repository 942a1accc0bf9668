"""A model that is quantised as it is read is the same model, and its float32 weights are never all in memory."""

import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from minasr.core.types import UserError
from minasr.fast import int8
from minasr.fast.inference import for_inference
from minasr.models import lazy_weights
from minasr.models.loading import load_trained

from helpers import CPU, copy_of, logits_of

pytestmark = pytest.mark.skipif(not int8.cpu_supports("int8"), reason="this CPU cannot compute in int8")


@pytest.fixture(autouse=True)
def tiny_weights_are_lazy(monkeypatch):
    monkeypatch.setattr(lazy_weights, "SMALLEST_LAZY", 1)


def quantised(folder, lazy=True):
    return for_inference(load_trained(folder, lazy=lazy).model, CPU, "int8", in_place=True)


@pytest.mark.parametrize("name", ["group", "mms", "s2t", "whisper", "parakeet-ctc", "w2v-bert", "granite-deep"])
def test_it_is_the_same_model_and_nothing_stays_lazy(folders, name):
    model = quantised(folders[name])
    held = [*model.parameters(), *(value for module in model.modules() for value in vars(module).values())]
    assert not any(isinstance(each, lazy_weights.LazyWeight) for each in held)
    assert torch.equal(logits_of(model), logits_of(quantised(folders[name], lazy=False)))


@pytest.mark.parametrize("name", ["tdt", "granite-deep"])
def test_only_one_layers_matrices_are_in_memory_at_a_time(folders, name, monkeypatch):
    matrices, layers_in_memory = weakref.WeakValueDictionary(), []

    def note(weight, key, path):
        if ".feed_forward" in key:
            matrices[key] = weight
            layers_in_memory.append(len({each.split(".")[2] for each in matrices}))

    monkeypatch.setattr(lazy_weights, "check_finite", note)
    quantised(folders[name])
    assert len(layers_in_memory) >= 8 and max(layers_in_memory) == 1 and not matrices


def test_a_file_that_is_replaced_meanwhile_is_not_mixed_in(folders):
    folder = copy_of(folders["granite"])
    model, path = load_trained(folder, lazy=True).model, folder / "model.safetensors"
    zeros = {name: torch.zeros_like(weight) for name, weight in load_file(path).items()}
    path.unlink(), save_file(zeros, path)
    found = logits_of(for_inference(model, CPU, "int8", in_place=True))
    assert torch.equal(found, logits_of(quantised(folders["granite"])))


def test_bad_weights_are_named(folders):
    path, name = copy_of(folders["granite"]) / "model.safetensors", "encoder.layers.1.self_attn.o_proj.weight"
    weights = {key: weight.clone() for key, weight in load_file(path).items()}
    save_file(weights | {name: weights[name] * torch.nan}, path)
    with pytest.raises(UserError, match=f"NaN or infinite weights, in {name}"):
        quantised(path.parent)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged"):
        quantised(path.parent)
