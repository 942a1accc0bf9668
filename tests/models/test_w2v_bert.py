"""w2v-BERT against Transformers, and its recipe for a new language."""

import json

import pytest
import torch
import transformers as hf

import minasr
from minasr.core.masking import pad
from minasr.data.corpus import Corpus
from minasr.models.loading import starting_checkpoint
from minasr.records import Clip

from helpers import SPEECH, assert_same_gradients, noise, run_training, weights_of

# Odd and even counts of filterbank frames, and of the frames that two of those make.
WAVES = [SPEECH[: 400 + 160 * (count - 1)] + noise(400 + 160 * (count - 1)) / 10 for count in (103, 101, 82, 60)]
TEXTS = ["DO RE MI", "FA", "MI MI", "DO"]


def theirs_of(folder):
    return hf.Wav2Vec2BertForCTC.from_pretrained(folder).eval(), hf.AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize("name", ["w2v-bert", "w2v-bert-plain", "w2v-bert-narrow"])
def test_logits_loss_and_gradients_equal_transformers_alone_and_padded(folders, name):
    checkpoint, (theirs, processor) = minasr.load_checkpoint(folders[name]), theirs_of(folders[name])
    output, wanted_loss = checkpoint.model(checkpoint.collate(WAVES, TEXTS)), 0
    for row, (wave, text) in enumerate(zip(WAVES, TEXTS, strict=True)):
        labels = torch.tensor([checkpoint.tokenizer.encode(text)])
        wanted = theirs(**processor(wave, sampling_rate=16000, return_tensors="pt"), labels=labels)
        frames, alone = output.lengths[row], checkpoint.model(checkpoint.collate([wave], [text]))
        assert frames == checkpoint.model.frame_count(len(wave))
        for found in (output.logits[row], alone.logits[0]):
            torch.testing.assert_close(found[:frames], wanted.logits[0, :frames], atol=1e-4, rtol=0)
        wanted_loss += wanted.loss
    torch.testing.assert_close(output.loss_sum, wanted_loss, atol=0, rtol=1e-5)
    output.loss_sum.backward(), wanted_loss.backward()
    assert_same_gradients(checkpoint.model, theirs)


def test_an_encoder_is_cut_gets_an_adapter_and_loads_in_transformers(folders, quick):
    settings = run_training(**quick | {"init": folders["w2v-bert-encoder"], "train_layers": 0})[0].metrics["settings"]
    folder = quick["out"] / "last"
    assert (settings["model"], settings["train_layers"]) == ("ctc", 0)
    assert json.loads((folder / "config.json").read_text())["num_hidden_layers"] == 3
    start, trained = weights_of(folders["w2v-bert-encoder"]), weights_of(folder)
    kept = [name for name in start if ".layers.3." not in name]
    assert all(torch.equal(start[name], trained[f"wav2vec2_bert.{name}"]) for name in kept)

    _, report = hf.Wav2Vec2BertForCTC.from_pretrained(folder, output_loading_info=True)
    theirs, processor = theirs_of(folder)
    assert not any(report.values())
    wanted = theirs(**processor(WAVES[0], sampling_rate=16000, return_tensors="pt")).logits[0]
    found, frames = minasr.load_checkpoint(folder).model.logits(*pad(WAVES[:1]))
    torch.testing.assert_close(found[0, :frames], wanted[:frames], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("hours", "layers", "trained"), [(1, 3, 1), (5, 3, 1), (50, 4, None)])
def test_a_larger_corpus_uses_more_of_the_model(folders, hours, layers, trained):
    corpus = Corpus(Clip("a.wav", "do re", hours * 36.0) for _ in range(100))
    config = minasr.TrainConfig(model="ctc", init=folders["w2v-bert-encoder"])
    checkpoint = starting_checkpoint(config, corpus)
    recipe = checkpoint.family.recipe(checkpoint, corpus, config, lambda: 1.0)
    assert (checkpoint.model.config.num_hidden_layers, recipe.train_layers) == (layers, trained)


def test_a_clip_shorter_than_a_frame_gets_no_text(folders):
    results = minasr.load(folders["w2v-bert"]).transcribe([noise(10), noise(401), WAVES[0]], 16000, guards=False)
    assert [bool(result.text) for result in results] == [False, False, True]


def test_every_layer_that_is_to_be_trained_is_kept(folders, quick):
    run_training(**quick | {"init": folders["w2v-bert-encoder"], "max_steps": 1}, train_layers=4)
    assert json.loads((quick["out"] / "last/config.json").read_text())["num_hidden_layers"] == 4
