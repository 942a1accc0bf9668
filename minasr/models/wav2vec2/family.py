"""`--model ctc` for wav2vec2, HuBERT, WavLM and MMS; and `--model pretrain`, whose objective is in pretraining.py."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from minasr.config import TrainConfig
from minasr.core.hf import build_wav2vec2, read_ctc_tokenizer
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.core.wav2vec2 import Encoder, Wav2Vec2Config, Wav2Vec2ForCTC
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.ctc import CTCFamily, alphabet_language
from minasr.models.family import NOTHING_RIGHT, Family, Recipe, preset, scaled_batch_seconds, with_prefix
from minasr.models.frozen import EncoderParts
from minasr.models.wav2vec2.mms import MMSCheckpoint, MMSConfig, MMSEncoder, has_adapters, load_adapter, start_adapter
from minasr.models.wav2vec2.pretraining import PretrainConfig, Wav2Vec2ForPreTraining
from minasr.models.wav2vec2.wavlm import WavLMConfig, WavLMEncoder
from minasr.records import Clip
from minasr.utils import log

WORD_SECONDS = 1.5  # clips that are shorter than this on average hold a word or two
FREEZABLE = {"front-end": r"\w+\.feature_extractor\.", "encoder": r"(?!lm_head|quantizer|project_)"}
_LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
PRESETS: dict[str, dict[str, Any]] = {
    "small": {  # for a CPU
        **_LAYER_NORM,
        "conv_dim": [32, 64, 96, 96, 96],
        "conv_kernel": [80, 4, 3, 3, 2],
        "conv_stride": [20, 2, 2, 2, 2],
        "hidden_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "intermediate_size": 512,
        "num_conv_pos_embeddings": 32,
        "num_conv_pos_embedding_groups": 8,
        "attention_dropout": 0.0,
        "layerdrop": 0.0,
        "mask_time_length": 4,
        "mask_time_min_masks": 0,
        "num_codevectors_per_group": 64,
        "codevector_dim": 64,
        "proj_codevector_dim": 64,
        "num_negatives": 50,
    },
    "base": {},
    "large": {
        **_LAYER_NORM,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
    },
}
# config.json's model_type -> Transformers' class for it, and minasr's config and encoder
ARCHITECTURES: dict[str, tuple[str, type[Wav2Vec2Config], type[Encoder]]] = {
    "wav2vec2": ("Wav2Vec2ForCTC", Wav2Vec2Config, Encoder),
    "hubert": ("HubertForCTC", Wav2Vec2Config, Encoder),
    "wavlm": ("WavLMForCTC", WavLMConfig, WavLMEncoder),
}


def preset_files(corpus: Corpus, size: str | None) -> ModelFiles:
    """The folder of a new model."""
    size = size or ("small" if corpus.seconds.sum() < 100 * 3600 else "base")
    files = ModelFiles(f"the {size} preset", {})
    files.set("config.json", asdict(PretrainConfig(**preset(PRESETS, size))))
    return files


def _keeping_what_it_knew(recipe: Recipe, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> Recipe:
    """Trained whole on a few minutes, wav2vec2 triples its WER on other speech, and on single words far more.

    Attention alone learns as much and forgets less, and the starting weights' share brings most of the rest back.
    """
    has_single_words = bool(corpus.seconds.mean() < WORD_SECONDS)
    recipe = replace(recipe, start_share=0.45, packing=has_single_words)
    is_left_to_us = config.freeze is None and config.train_layers is None
    if not (is_left_to_us and checkpoint.model.config.num_hidden_layers and corpus.seconds.sum() < 3600):
        return recipe
    if has_single_words and not checkpoint.has_new_letters:  # the top layers would learn that no other words exist
        return replace(recipe, freeze="all-but-low-attention", lr=3e-4, dropout=0.0, start_share=0.3)
    return replace(recipe, freeze="all-but-attention", lr=2e-4, dropout=0.0)


class Wav2Vec2Family(CTCFamily):
    model_types = tuple(ARCHITECTURES)
    default_init = "facebook/wav2vec2-base-960h"
    options = ("packing",)
    freezable = FREEZABLE | {
        "all-but-attention": r"(?!lm_head|.*\.attention\.)",
        "all-but-low-attention": r"(?!.*layers\.[0-8]\.attention\.)",
        "all-but-adapter": r"(?!lm_head|.*\.adapter_layer\.)",
    }
    outside_layers = ("rel_attn_embed",)
    space = {"dropout": {"low": 0.0, "high": 0.2}, "augment": [False, True]}

    def takes(self, weights: Weights) -> bool:
        return "lm_head.weight" in weights or "quantizer.codevectors" not in weights

    def build(self, files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
        if weights is not None and "lm_head.weight" not in weights:
            raise UserError(
                f"{files.source} has no CTC head (lm_head.weight), so it cannot write text yet. "
                "Give it one by fine-tuning: train --model ctc --init ..."
            )
        if weights is not None and has_adapters(files):
            load_adapter(files, weights, language)
        checkpoint = super().build(files, weights)
        checkpoint.takes_language, checkpoint.adapter_language = has_adapters(files), alphabet_language(files)
        return MMSCheckpoint(**vars(checkpoint)) if has_adapters(files) else checkpoint

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        architecture, config_type, encoder = ARCHITECTURES[files.json("config.json")["model_type"]]
        if has_adapters(files):
            config_type, encoder = MMSConfig, MMSEncoder
        files.update("config.json", architectures=[architecture])
        tokenizer = read_ctc_tokenizer(files)
        config = files.config(config_type)
        return build_wav2vec2(lambda: Wav2Vec2ForCTC(config, encoder), config, files, weights), tokenizer

    def encoder_parts(self, model: Any) -> EncoderParts:
        name = model.config.model_type
        encoder = model.get_submodule(name).encoder
        return EncoderParts(
            name, encoder.attention_inputs, final_norm="encoder.layer_norm" if encoder.pre_norm else None
        )

    def new_files(self, corpus: Corpus, config: TrainConfig) -> ModelFiles:
        return preset_files(corpus, config.size)

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        if weights is not None:
            weights = with_prefix(weights, files.json("config.json")["model_type"])
            if has_adapters(files):
                start_adapter(files, weights, config.language)
        return super().start(files, weights, corpus, config)

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        chosen = super().recipe(checkpoint, corpus, config, error_rate)
        is_trained_mms = has_adapters(checkpoint.files) and checkpoint.random_weights != "all"
        wants_adapters = config.freeze == "all-but-adapter" or not (config.freeze or config.train_layers)
        if is_trained_mms and wants_adapters and not config.lora:
            chosen.freeze, chosen.lr = "all-but-adapter", 1e-3
        elif checkpoint.random_weights == "none" and not config.lora and error_rate() < NOTHING_RIGHT:
            chosen = _keeping_what_it_knew(chosen, checkpoint, corpus, config)
        return chosen

    def configure(self, checkpoint: Checkpoint, config: TrainConfig) -> None:
        if config.freeze == "all-but-adapter" and not has_adapters(checkpoint.files):
            raise UserError(f"{config.init} has no adapters. To train only its head, use --freeze encoder.")


class PretrainingFamily(Family):
    """wav2vec2 learns from audio alone."""

    name = "pretrain"
    model_types = ("wav2vec2",)
    max_seconds = 10.0
    needs_text = False
    freezable = FREEZABLE
    heads = ("quantizer", "project_hid", "project_q")
    space = {"dropout": {"low": 0.0, "high": 0.2}}

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        files.require("config.json", adapter_attn_dim=None)
        files.update("config.json", architectures=["Wav2Vec2ForPreTraining"])
        config = files.config(PretrainConfig)
        config.mask_time_prob = config.mask_time_prob or PretrainConfig.mask_time_prob  # or there is no mask embedding
        if weights is not None:
            weights = {name: tensor for name, tensor in weights.items() if not name.startswith("lm_head.")}
        return build_wav2vec2(lambda: Wav2Vec2ForPreTraining(config), config, files, weights), None

    def new_files(self, corpus: Corpus, config: TrainConfig) -> ModelFiles:
        return preset_files(corpus, config.size)

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        files.update("config.json", apply_spec_augment=True)
        weights = weights and with_prefix(weights, "wav2vec2")
        if weights and "quantizer.codevectors" not in weights:
            log.info("%s has no pre-training heads, so new ones are trained.", files.source)
            random = self.build(files, None).model.state_dict()
            weights = {name: tensor for name, tensor in random.items() if not name.startswith("wav2vec2.")} | weights
            return replace(self.build(files, weights), random_weights="head")
        return self.build(files, weights)

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        span = max(checkpoint.model.config.mask_time_length, 2)
        if checkpoint.model.config.frame_count(round((clip.seconds or 0) * SAMPLE_RATE)) < span:
            raise UserError(f"the audio is shorter than one mask of {span} frames; raise --min-seconds")
        return []

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        from_scratch = checkpoint.random_weights == "all"
        lr = 1e-3 * math.sqrt(128 / checkpoint.model.config.hidden_size) if from_scratch else 5e-5
        return Recipe(lr, scaled_batch_seconds(corpus.seconds, 24, min_clips=3), epochs=15, min_steps=1000)

    def fault(self, checkpoint: Checkpoint, figures: dict[str, Any]) -> str | None:
        perplexity, groups = figures.get("perplexity"), checkpoint.model.config.num_codevector_groups
        if perplexity is None or perplexity > 1.5 * groups:
            return None
        return (
            f"The codebook has collapsed: its perplexity is {perplexity:.1f} over {groups} groups, so nearly "
            "every frame gets the same code and the loss means nothing. Start again with a lower --lr, a larger "
            "--batch-seconds, or more varied audio."
        )
