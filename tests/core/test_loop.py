"""The training loop."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from minasr.core import ctc_decoding, seq2seq_decoding
from minasr.core.batching import collate, plan_epoch
from minasr.core.ctc_tokenizer import CharacterTokenizer
from minasr.core.loop import learning_rate, make_optimizer, make_scaler, train_loop, train_step
from minasr.core.speech2text import Speech2Text, Speech2TextConfig
from minasr.core.wav2vec2 import Wav2Vec2Config, Wav2Vec2ForCTC
from minasr.core.wer import word_error_rate
from minasr.data.sampler import Position, StepPlan
from minasr.models.wav2vec2.family import PRESETS

from helpers import CPU, MODELS, NO_RANDOMNESS, WORDS, run_training, set_up_trainer, sung, tone_corpus, weights_of


def gradient_of(settings, grouping):
    """The gradient that the optimiser is given for the first 8 clips, in micro-batches of these sizes."""
    with set_up_trainer(**settings) as trainer:
        groups = np.split(np.arange(8)[:, None], np.cumsum(grouping)[:-1])
        torch.manual_seed(0)
        batches = trainer.loaders.train.load_step(StepPlan(0, groups, Position())).batches
        train_step(trainer.model, batches, trainer.optimizer, trainer.scaler, 0.0, 1e9)
        return torch.cat([each.grad.flatten() for each in trainer.checkpoint.model.parameters() if each.requires_grad])


@pytest.mark.parametrize(("model", "name"), MODELS)
def test_accumulation_equals_one_large_batch(folders, quicker, model, name):
    settings = quicker | NO_RANDOMNESS | {"model": model, "init": folders[name], "freeze": "none", "language": "en"}
    settings |= {"ctc_weight": 0.3} if model == "s2t" else {}
    whole = gradient_of(settings, [8])
    assert whole.abs().max() > 0.01
    for grouping in ([2] * 4, [3, 5]):
        torch.testing.assert_close(gradient_of(settings, grouping), whole, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_activation_checkpointing_gives_the_same_gradient_under_dropout(quick, fast):
    settings = quick | {"layerdrop": 0.3, "augment": True, "fast": fast}
    torch.testing.assert_close(gradient_of(settings | {"checkpointing": True}, [8]), gradient_of(settings, [8]))


def test_the_learning_rate_rises_and_falls():
    rates = [learning_rate(step, 100, 1.0, 0.1) for step in range(1, 101)]
    assert rates[:10] == pytest.approx(np.arange(1, 11) / 10) and 0 < rates[-1] < 0.02
    assert rates[9:] == sorted(rates[9:], reverse=True) and learning_rate(1, 1, 1.0, 0.1) == 1


@pytest.mark.parametrize(("model", "name"), [*MODELS, ("pretrain", "pretrained")])
def test_mixed_precision_on_a_cpu_tracks_float32(folders, quick, model, name):
    settings = quick | NO_RANDOMNESS | {"model": model, "init": folders[name], "max_steps": 1, "fast": False}
    settings["valid"] = tone_corpus(Path("one"), "valid", 1, seed=1)
    full = run_training(**settings, precision="fp32")[2].loss
    for precision in ("bf16", "fp16"):
        half = run_training(**settings | {"out": precision}, precision=precision)[2].loss
        assert half != full and half == pytest.approx(full, rel=0.1)
        assert all(tensor.dtype == torch.float32 for tensor in weights_of(f"{precision}/last").values())


def learn_tones(model, target_of, steps, lr):
    """Train on the core alone, and return other sentences of tones to decode."""
    random = np.random.default_rng(0)
    texts = list({" ".join(random.choice(list(WORDS), random.integers(1, 4))): None for _ in range(300)})
    held_out = [text for text in texts if len(text) > 5][::6]
    texts = [text for text in texts if text not in held_out]
    waves = [sung(text) for text in texts]
    plans = (plan_epoch(np.array([len(wave) / 16000 for wave in waves]), 4, 0, epoch) for epoch in range(steps))
    batches = (
        [collate([waves[at] for at in rows], [target_of(texts[at]) for at in rows])] for plan in plans for rows in plan
    )
    optimizer, scaler = make_optimizer(model, 0.01), make_scaler(CPU, "fp32")
    assert len(list(train_loop(model, batches, optimizer, scaler, peak_lr=lr, total_steps=steps))) == steps
    model.eval()
    return [sung(text) for text in held_out], held_out


LETTERS = CharacterTokenizer({token: index for index, token in enumerate(["<s>", "<pad>", "</s>", *"|doremifa"])}, 1)


def test_a_ctc_model_with_transformer_layers_learns_from_scratch():
    sizes = {key: value for key, value in PRESETS["small"].items() if hasattr(Wav2Vec2Config, key)}
    sizes |= {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "apply_spec_augment": False}
    sizes["conv_dim"] = [24] * 5
    model = Wav2Vec2ForCTC(Wav2Vec2Config(**sizes, vocab_size=12, pad_token_id=LETTERS.blank))
    waves, texts = learn_tones(model, LETTERS.encode, steps=150, lr=6e-3)
    for beam in (1, 4):
        assert word_error_rate(texts, ctc_decoding.decode(model, LETTERS, waves, beam)) < 0.1


def test_an_encoder_decoder_learns_from_scratch():
    words = ["<s>", "<pad>", "</s>", *WORDS]
    tokenizer = SimpleNamespace(end=2, decode=lambda ids: " ".join(words[index] for index in ids))
    sizes = {"d_model": 64, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "encoder_layers": 1, "decoder_layers": 1}
    model = Speech2Text(Speech2TextConfig(len(words), **sizes, conv_channels=64, max_target_positions=8, dropout=0.0))
    waves, texts = learn_tones(model, lambda text: [2, *map(words.index, text.split()), 2], steps=250, lr=3e-3)
    for beam in (1, 4):
        assert word_error_rate(texts, seq2seq_decoding.decode(model, tokenizer, waves, [2], beam)) < 0.1
