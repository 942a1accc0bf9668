"""Padding, tiny clips and the loss."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.core.layers import LayerStack
from minasr.core.masking import pad, random_spans
from minasr.models.loading import load_checkpoint
from minasr.records import Clip

from families import EVERY_FAMILY, RECOGNIZERS
from helpers import make_batch, noise, targets_of


def encode(model, audio, lengths):
    return model.logits(audio, lengths) if hasattr(model, "logits") else model.encode(audio, lengths)


@pytest.mark.parametrize("name", [*RECOGNIZERS, "unpadded"])
@torch.no_grad()
def test_padding_never_changes_a_result(folders, name):
    checkpoint = load_checkpoint(folders["whisper" if name == "unpadded" else name])
    longest = 480_000 if checkpoint.family.name == "whisper" else 128_000  # the first fills Whisper's window
    model, waves = checkpoint.model, [noise(32_000), noise(longest, 1)]
    model.padded = name != "unpadded"
    targets = [targets_of(checkpoint, Clip("", text, 2.0)) for text in ("do", "do re mi")]
    batch = make_batch(waves, targets)
    batch.audio[0, 32_000:] = 1e4 * torch.randn(longest - 32_000)
    batch.targets[0, len(targets[0]) :] = 9
    alone, frames = encode(model, *pad(waves[:1]))
    torch.testing.assert_close(
        encode(model, batch.audio, batch.audio_lengths)[0][:1, : frames[0]], alone, atol=1e-4, rtol=0
    )
    one_by_one = sum(model(make_batch([wave], [target])).loss_sum for wave, target in zip(waves, targets, strict=True))
    torch.testing.assert_close(model(batch).loss_sum, one_by_one)


@pytest.mark.parametrize("name", RECOGNIZERS)
@pytest.mark.parametrize("fast", [True, False])
def test_batching_never_changes_the_text(folders, name, fast):
    asr, waves = minasr.load(folders[name], fast=fast), [noise(32_000), noise(200_000, 1), noise(9000, 2)]
    together = [result.text for result in asr.transcribe(waves, 16000, guards=False)]
    assert any(together) and together == [asr.transcribe(wave, 16000, guards=False).text for wave in waves]


@pytest.mark.parametrize("name", RECOGNIZERS)
@pytest.mark.parametrize("samples", [0, 159, 399, 400, 3280])
def test_silent_and_tiny_clips(folders, name, samples):
    # Parakeet pads its first window, and this Granite needs three mel frames.
    one_frame = {"parakeet-ctc": 160, "tdt": 160, "rnnt": 160, "granite": 480}.get(name, 400)
    waves = [np.zeros(samples, np.float32), noise(samples)]
    with torch.no_grad():
        assert encode(load_checkpoint(folders[name]).model, *pad(waves))[0].isfinite().all()
    for fast in (True, False):
        results = minasr.load(folders[name], fast=fast).transcribe(waves, 16000, guards=False, words=True, beam=2)
        assert [result.error for result in results] == [None, None]
        assert samples >= one_frame or [result.text for result in results] == ["", ""]


@given(st.lists(st.integers(0, 300), min_size=1, max_size=5), st.floats(0, 0.7), st.integers(1, 12), st.integers(0, 3))
def test_spans_stay_inside_each_clip(lengths, share, span, min_spans):
    mask = random_spans(torch.tensor(lengths), max(lengths), share, span, min_spans)
    for row, length in zip(mask, lengths, strict=True):
        assert not row[length:].any()
        assert row.sum() <= max(share * length + span, length / 2)
        assert row.sum() >= span or not (min_spans and length >= 2 * span)


@pytest.mark.parametrize("name", ["s2t", "whisper"])
@torch.no_grad()
def test_the_loss_is_what_cached_decoding_pays(folders, name):
    checkpoint, wave = load_checkpoint(folders[name]), noise(8000)
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    target = [tokenizer.start, 11, 12, tokenizer.end]
    memory, frames = model.encode(*pad([wave]))

    def all_logits(tokens):
        return model.head(model.decoder(torch.tensor([tokens]), model.decoder.new_cache(memory, frames)))[0]

    logits, loss = all_logits(target[:-1]), model(make_batch([wave], [target]))
    by_hand = sum(logits[at].exp().sum().log() - logits[at, token] for at, token in enumerate(target[1:]))
    cache = model.decoder.new_cache(memory, frames, capacity=3)
    stepwise = [model.next_logits(torch.tensor([[token]]), cache)[0].log_softmax(-1) for token in target[:-1]]
    assert loss.count == 3
    torch.testing.assert_close(loss.loss_sum, by_hand)
    torch.testing.assert_close(
        loss.loss_sum, -sum(step[token] for step, token in zip(stepwise, target[1:], strict=True))
    )
    changed = all_logits([*target[:2], 13])
    assert torch.equal(changed[:2], logits[:2]) and not torch.equal(changed[2], logits[2])

    model.label_smoothing, model.training = 0.1, True
    model.config.apply_spec_augment = False
    smoothed = 0.9 * by_hand - 0.1 * logits.log_softmax(-1).mean(-1).sum()
    torch.testing.assert_close(model(make_batch([wave], [target])).loss_sum, smoothed)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_layer_states_has_every_encoder_layer_even_those_that_are_skipped(folders, name):
    checkpoint = load_checkpoint(folders[name], language="en" if name == "whisper-deep" else None)
    model, batch = checkpoint.model, checkpoint.collate([noise(16_000), noise(9000, 1)], ["do re", "mi"])
    assert model(batch).layer_states is None
    first, second = model(batch, layer_states=True).layer_states
    assert first.shape == second.shape and first.shape[::2] == (2, 32) and not torch.equal(first, second)
    next(module for module in model.modules() if isinstance(module, LayerStack)).layerdrop = 1
    first, second = model.train()(batch, layer_states=True).layer_states
    assert torch.equal(first, second)
