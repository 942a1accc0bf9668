"""Parakeet's and Granite's layers give the plain models' results, and their matmuls get no padding."""

import pytest
import torch
from torch import nn

from minasr.core.masking import pad
from minasr.fast import conformer, kernels
from minasr.fast.inference import for_inference
from minasr.models.frozen import split
from minasr.models.loading import load_checkpoint
from minasr.models.lora import LoraLinear, add_lora

from helpers import CPU, RAGGED, logits_of, noise

NAMES = ["parakeet-ctc", "granite-deep"]


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_layer_gets_only_the_real_frames(folders, name):
    fast, seen = for_inference(load_checkpoint(folders[name]).model, CPU, "fp32"), []
    *_, last = (module for module in fast.modules() if isinstance(module, conformer.UnpaddedLayer))
    last.layer.feed_forward1.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    _, frames = fast.logits(*pad(RAGGED[:3]))
    assert seen == [(1, int(frames.sum()))]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sizes", [[0], [1, 159, 700], [0, 41_000, 0, 40_960, 41_120, 42_240], [170_000, 1281, 2560]])
@torch.no_grad()
def test_clips_of_any_length_keep_apart_in_every_layer(folders, name, sizes):
    """Some are empty, and some end on the edge of a tile or just past it."""
    plain, batch = load_checkpoint(folders[name]).model, pad([noise(size, size) for size in sizes])
    fast, expected, found = for_inference(plain, CPU, "fp32"), [], []
    (hidden, frames), (own, own_frames) = plain.encode(*batch, expected), fast.encode(*batch)
    real = torch.arange(hidden.shape[1]) < frames[:, None]
    assert torch.equal(own_frames, frames) and own.isfinite().all()
    torch.testing.assert_close(own[real], hidden[real], atol=1e-4, rtol=1e-4)
    fast.encode(*batch, found)
    assert [each.shape for each in found] == [each.shape for each in expected]


@pytest.mark.parametrize("name", NAMES)
def test_a_split_encoder_takes_the_fast_path_too(folders, name):
    checkpoint = load_checkpoint(folders[name])
    fast = for_inference(split(checkpoint, 1)[0], CPU, "fp32")
    assert any(isinstance(module, conformer.UnpaddedLayer) for module in fast.modules())
    torch.testing.assert_close(logits_of(fast), logits_of(checkpoint.model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_layers_with_lora_keep_what_it_learnt(folders, name, monkeypatch):
    model = load_checkpoint(folders[name]).model
    before = logits_of(model)
    add_lora(model, 2, heads=())
    for module in model.modules():
        if isinstance(module, LoraLinear):
            nn.init.normal_(module.up.weight, std=0.2)
    monkeypatch.setattr(conformer, "mkl_is_slow", kernels.has_onednn)
    found = logits_of(for_inference(model, CPU, "fp32"))
    torch.testing.assert_close(found, logits_of(model), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found, before, atol=0.01)


@torch.no_grad()
def test_the_likeliest_tokens_stand_for_a_confident_guess():
    torch.manual_seed(0)
    plain, probabilities = nn.Linear(16_384, 24, bias=False), (torch.randn(2, 5, 16_384) * 12).softmax(dim=-1)
    plain.bias = nn.Parameter(torch.randn(24) * 0.001)
    expected = plain(probabilities)
    assert (conformer.LikeliestTokensLinear(plain)(probabilities) - expected).norm() < 0.01 * expected.norm()
