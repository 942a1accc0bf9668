"""`--model ctc` for w2v-BERT: how much of it to use and to train, by the size of the corpus."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from minasr.config import TrainConfig
from minasr.core.hf import read_ctc_tokenizer
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights, build_model
from minasr.core.layers import ACTIVATIONS
from minasr.core.types import UserError
from minasr.corpus.corpus import Corpus
from minasr.families.base import Recipe, scaled_batch_seconds
from minasr.families.checkpoint import Checkpoint
from minasr.families.ctc.family import CTCFamily
from minasr.families.frozen import Anatomy
from minasr.families.w2v_bert.model import Adapter, W2vBertConfig, W2vBertForCTC, layer_inputs
from minasr.families.wav2vec2.folders import with_prefix
from minasr.utils import log, warn_no_effect

PREFIX = "wav2vec2_bert"
ADAPTER_WIDTH = 256


class Tier(NamedTuple):
    hours: float  # for a corpus below this size
    kept: float  # the share of the layers to keep. The top ones serve the pre-training task, and say less about sounds.
    trained: float  # the share of those to train
    lr: float
    epochs: int


TIERS = [Tier(2, 16 / 24, 2 / 16, 4e-4, 5), Tier(20, 18 / 24, 6 / 18, 2e-4, 8), Tier(math.inf, 1.0, 1.0, 5e-5, 10)]
HEAD_ALONE = Tier(math.inf, 14 / 24, 0.0, 1.5e-3, 12)  # with an adapter


def tier_of(corpus: Corpus, config: TrainConfig) -> Tier:
    if config.train_layers == 0 or config.freeze == "encoder":
        return HEAD_ALONE
    return next(tier for tier in TIERS if corpus.seconds.sum() / 3600 < tier.hours)


class W2vBertFamily(CTCFamily):
    model_types = ("wav2vec2-bert",)
    options = ("keep_layers",)
    freezable = {"front-end": rf"{PREFIX}\.feature_projection\.", "encoder": rf"{PREFIX}\.(?!adapter\.)"}
    heads = ("lm_head", f"{PREFIX}.adapter")
    space = {"dropout": {"low": 0.0, "high": 0.3}}

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        files.require("config.json", position_embeddings_type="relative_key", adapter_act=tuple(ACTIVATIONS))
        files.update("config.json", architectures=["Wav2Vec2BertForCTC"])
        tokenizer = read_ctc_tokenizer(files)
        config = files.config(W2vBertConfig)
        settings = dict.fromkeys(("feature_size", "num_mel_bins"), config.feature_projection_input_dim // 2)
        files.require("preprocessor_config.json", **settings, stride=2)
        kinds = {"feature_extractor_type": "SeamlessM4TFeatureExtractor", "processor_class": "Wav2Vec2BertProcessor"}
        files.update("preprocessor_config.json", (), **settings, **kinds)
        if weights is not None:  # only SpecAugment uses it, and a fine-tune without SpecAugment has none
            weights = {f"{PREFIX}.masked_spec_embed": torch.zeros(config.hidden_size)} | weights
        return build_model(lambda: W2vBertForCTC(config), files, weights, ignore=("*.masked_spec_embed",)), tokenizer

    def anatomy(self, model: Any) -> Anatomy | None:
        if model.config.use_intermediate_ffn_before_adapter:
            return None
        return Anatomy(PREFIX, layer_inputs, adapter="adapter" if model.config.add_adapter else None)

    def start(
        self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig, keep_head: bool = True
    ) -> Checkpoint:
        if weights is not None and "lm_head.weight" not in weights:
            weights = with_prefix(weights, PREFIX)
            _cut_top_off(files, weights, config, tier_of(corpus, config).kept)
            files.update("config.json", hidden_dropout=0.1)
            if tier_of(corpus, config) is HEAD_ALONE:
                _add_adapter(files, weights)
        elif config.keep_layers:
            warn_no_effect(["keep_layers"], "on a model that has a head already, or no weights")
        return super().start(files, weights, corpus, config, keep_head)

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        if checkpoint.random_weights == "all":
            return super().recipe(checkpoint, corpus, config, error_rate)
        tier, layers = tier_of(corpus, config), checkpoint.model.config.num_hidden_layers
        chosen = Recipe(tier.lr, scaled_batch_seconds(corpus.seconds, 8, min_clips=1), tier.epochs, min_steps=400)
        asked = layers if config.freeze in ("none", "front-end") else config.train_layers or 0
        if asked > math.ceil(tier.trained * layers):  # more layers need smaller steps
            rates = (each.lr for each in TIERS if asked <= math.ceil(each.trained * layers))
            chosen.lr = min(tier.lr, next(rates, TIERS[-1].lr))
        if checkpoint.random_weights == "none":
            chosen.epochs, chosen.min_steps = chosen.epochs // 2, 100
            if not config.unlabelled:  # a first round on a few labels leaves much to learn
                chosen.lr /= 2
        if tier.trained == 1:
            return replace(chosen, augment=True)
        return replace(chosen, train_layers=math.ceil(round(tier.trained * layers, 6)), layerdrop=0.0)


def _cut_top_off(files: ModelFiles, weights: Weights, config: TrainConfig, share: float) -> None:
    layers, asked = files.config(W2vBertConfig).num_hidden_layers, config.keep_layers
    if (asked or 0) > layers:
        raise UserError(f"--keep-layers is {asked}, and {files.source} has only {layers} layers.")
    kept = asked or max(math.ceil(round(share * layers, 6)), min(config.train_layers or 0, layers))
    if kept < layers:
        log.info("Keeping the lowest %d of the encoder's %d layers. --keep-layers chooses.", kept, layers)
    dropped = tuple(f"{PREFIX}.encoder.layers.{index}." for index in range(kept, layers))
    for name in [name for name in weights if name.startswith(dropped)]:
        del weights[name]
    files.update("config.json", num_hidden_layers=kept)


def _add_adapter(files: ModelFiles, weights: Weights) -> None:
    """A linear head sees one frame. Where the encoder learns nothing, the adapter gives it context."""
    config = files.config(W2vBertConfig)
    if config.add_adapter:
        return
    width = ADAPTER_WIDTH if config.hidden_size > ADAPTER_WIDTH else config.hidden_size
    shape = {"output_hidden_size": width, "num_adapter_layers": 1, "adapter_kernel_size": 3, "adapter_stride": 2}
    files.update("config.json", (), add_adapter=True, **shape)
    adapter = Adapter(files.config(W2vBertConfig))
    weights |= {f"{PREFIX}.adapter.{name}": tensor for name, tensor in adapter.state_dict().items()}
