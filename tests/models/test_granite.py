"""Granite against Transformers, and what is particular to training it."""

import pytest
import torch
import transformers as hf

import minasr
from minasr.core.masking import pad
from minasr.models.granite import feature_count, features

from helpers import SPEECH, assert_same_gradients, noise, run_training, same_weights, weights_of

WAVES = [SPEECH[:30_001], noise(11_040, 1), SPEECH[20_000:26_000]]
TEXTS = ["do re mi the dog", "fa fa", "mi"]


def theirs_of(folder):
    return hf.GraniteSpeech5ForCTC.from_pretrained(folder).eval(), hf.AutoProcessor.from_pretrained(folder)


def test_features_equal_transformers_wherever_a_clip_ends():
    """On a hop or beside it, after an odd or an even number of them."""
    waves = [SPEECH[8000 : 8000 + length] for length in (1599, 1600, 1601, 1759, 1760, 1761, 4000)]
    together = features(*pad(waves), 80, feature_count(4000))
    for wave, found in zip(waves, together, strict=True):
        wanted = hf.GraniteSpeech5FeatureExtractor()(wave, sampling_rate=16000).input_features[0]
        assert len(wanted) == feature_count(len(wave))
        torch.testing.assert_close(found[: len(wanted)], wanted, atol=1e-4, rtol=0)


def test_logits_loss_and_gradients_equal_transformers_alone_and_padded(folders):
    checkpoint, (theirs, processor) = (
        minasr.load_checkpoint(folders["granite-deep"]),
        theirs_of(folders["granite-deep"]),
    )
    theirs.config.ctc_loss_reduction = "sum"
    ours, wanted_loss = checkpoint.model, 0
    padded = ours(checkpoint.collate(WAVES, TEXTS))
    for row, (wave, text) in enumerate(zip(WAVES, TEXTS, strict=True)):
        inputs = processor(wave, [text], sampling_rate=16000, return_tensors="pt")
        wanted, alone = theirs(**inputs), ours(checkpoint.collate([wave], [text]))
        assert inputs["labels"][0].tolist() == checkpoint.tokenizer.encode(text)
        assert padded.lengths[row] == ours.frame_count(len(wave)) == wanted.logits.shape[1]
        for found in (padded.logits[row, : padded.lengths[row]], alone.logits[0]):
            torch.testing.assert_close(found, wanted.logits[0], atol=1e-4, rtol=0)
        torch.testing.assert_close(alone.loss_sum, wanted.loss, atol=1e-4, rtol=1e-5)
        wanted_loss += wanted.loss
    torch.testing.assert_close(padded.loss_sum, wanted_loss, atol=1e-4, rtol=1e-5)
    padded.loss_sum.backward(), wanted_loss.backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("settings", [{}, {"train_layers": 3}, {"lora": 2}])
def test_transformers_gives_the_same_text_from_a_fine_tune(folders, quicker, settings):
    run_training(**quicker | {"init": folders["granite-deep"], "max_steps": 2, "lr": 1e-3} | settings)
    folder = quicker["out"] / "last"
    assert not same_weights(folder, folders["granite-deep"])
    assert weights_of(folder).keys() == weights_of(folders["granite-deep"]).keys()
    theirs, processor = theirs_of(folder)
    written = [theirs.generate(**processor(wave, sampling_rate=16000))[0] for wave in WAVES]
    wanted = [processor.decode(ids, skip_special_tokens=True).strip() for ids in written]
    assert wanted[0] and [each.text for each in minasr.load(folder).transcribe(WAVES, 16000, guards=False)] == wanted


def test_the_head_stays_frozen_with_the_cached_layers_that_read_it(folders, quick):
    run_training(**quick | {"init": folders["granite-deep"], "max_steps": 2, "lr": 1e-3, "train_layers": 2})
    before, after = weights_of(folders["granite-deep"]), weights_of(quick["out"] / "last")
    changed = {".".join(name.split(".")[:3]) for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"encoder.layers.2", "encoder.layers.3"}


def test_layerdrop_is_refused(folders, quick):
    with pytest.raises(minasr.UserError, match="cannot skip layers"):
        run_training(**quick | {"init": folders["granite-deep"], "layerdrop": 0.1})
