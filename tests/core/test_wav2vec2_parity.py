"""wav2vec2 against Transformers at batch size 1."""

import numpy as np
import pytest
import torch
import transformers as hf

import minasr
from minasr.core.masking import pad, random_spans
from minasr.models.loading import load_checkpoint
from minasr.models.wav2vec2.pretraining import sample_negatives

from helpers import LABELS, assert_same_gradients, make_batch, noise, run_training, wav2vec2_inputs

WAVES = [noise(9000, 1) + 0.05, noise(16000, 2), noise(4321, 3)]
norms = pytest.mark.parametrize("norm", ["group", "layer"])


@norms
@torch.no_grad()
def test_features_and_logits(folders, norm):
    ours, theirs = load_checkpoint(folders[norm]).model, hf.Wav2Vec2ForCTC.from_pretrained(folders[norm])
    features, frames = ours.wav2vec2.feature_extractor(*pad(WAVES))
    logits, _ = ours.logits(*pad(WAVES))
    for row, wave in enumerate(WAVES):
        wanted = theirs.wav2vec2.feature_extractor(wav2vec2_inputs(wave))[0].T
        torch.testing.assert_close(features[row, : frames[row]], wanted, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            logits[row, : frames[row]], theirs(wav2vec2_inputs(wave)).logits[0], atol=1e-4, rtol=0
        )


@norms
def test_loss_and_gradients(folders, norm):
    ours, theirs = load_checkpoint(folders[norm]).model, hf.Wav2Vec2ForCTC.from_pretrained(folders[norm])
    loss = ours(make_batch(WAVES, LABELS))
    wanted = sum(
        theirs(wav2vec2_inputs(wave), labels=torch.tensor([label])).loss
        for wave, label in zip(WAVES, LABELS, strict=True)
    )
    torch.testing.assert_close(loss.loss_sum, wanted)
    assert loss.count == 12
    loss.loss_sum.backward()
    wanted.backward()
    assert_same_gradients(ours, theirs)


def test_time_masks_insert_the_embedding(folders, monkeypatch):
    mask = torch.zeros(1, 49, dtype=torch.bool)
    mask[0, 5:15] = True
    monkeypatch.setattr("minasr.core.masking.random_spans", lambda *_: mask)
    ours, theirs = (
        load_checkpoint(folders["layer"]).model.wav2vec2,
        hf.Wav2Vec2Model.from_pretrained(folders["layer"]),
    )
    ours.training = True  # only the masking, not the dropout below it
    wanted = theirs(wav2vec2_inputs(WAVES[1]), mask_time_indices=mask).last_hidden_state
    torch.testing.assert_close(ours(*pad(WAVES[1:2]))[0], wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("init", ["group", "pretrained", "scratch"])
def test_transformers_loads_what_training_saves(folders, quicker, init):
    run_training(**quicker | {"init": init if init == "scratch" else folders[init], "max_steps": 2, "lr": 1e-5})
    saved = quicker["out"] / "last"
    theirs, report = hf.AutoModelForCTC.from_pretrained(saved, output_loading_info=True)
    assert not any(report.values())
    processor = hf.AutoProcessor.from_pretrained(saved)
    logits = theirs(**processor(WAVES[1], sampling_rate=16000, return_tensors="pt")).logits
    torch.testing.assert_close(load_checkpoint(saved).model.logits(*pad(WAVES[1:2]))[0], logits, atol=1e-4, rtol=0)
    text = minasr.load(saved).transcribe(WAVES[1], 16000, guards=False).text
    assert text and text == processor.batch_decode(logits.argmax(-1))[0]


@pytest.mark.parametrize("training", [True, False])
def test_pretraining_loss_perplexity_and_gradients(folders, monkeypatch, training):
    ours = load_checkpoint(folders["pretrained"], model="pretrain").model
    theirs = hf.Wav2Vec2ForPreTraining.from_pretrained(folders["pretrained"])
    ours.quantizer.train(training), theirs.quantizer.train(training)
    waves = [noise(16000, 1), noise(16000, 2)]
    features, frames = ours.wav2vec2.feature_extractor(*pad(waves))
    mask = random_spans(frames, 49, 0.65, 10, 2)
    negatives = sample_negatives(mask.sum(1).tolist(), 7)
    gumbel = -torch.empty(2 * 49, 2, 12).exponential_().log()
    masked = mask.flatten().nonzero()[:, 0]
    loss = ours.objective(features, frames, mask, negatives, gumbel[masked], 1.3)

    def with_that_noise(logits, tau, hard):
        soft = ((logits + gumbel.flatten(0, 1)) / tau).softmax(-1)
        return torch.nn.functional.one_hot(soft.argmax(-1), 12) - soft.detach() + soft

    monkeypatch.setattr(torch.nn.functional, "gumbel_softmax", with_that_noise)
    theirs.set_gumbel_temperature(1.3)
    every_negative = torch.zeros(2 * 49, 7, dtype=torch.long)
    every_negative[masked] = masked[negatives]
    wanted = theirs(
        torch.cat([wav2vec2_inputs(wave) for wave in waves]),
        mask_time_indices=mask,
        sampled_negative_indices=every_negative.view(2, 49, 7),
    )
    torch.testing.assert_close(loss.loss_sum, wanted.loss, rtol=1e-4, atol=0)
    torch.testing.assert_close(loss.metric_sums["perplexity"] / loss.count, wanted.codevector_perplexity)
    loss.loss_sum.backward()
    wanted.loss.backward()
    assert_same_gradients(ours, theirs)


def test_negatives_are_other_frames_of_the_same_clip():
    clips = np.repeat([0, 2], [2, 5])
    negatives = sample_negatives([2, 0, 5], 200).numpy()
    for frame, drawn in enumerate(negatives):
        assert set(drawn) == set(np.flatnonzero(clips == clips[frame])) - {frame}
