"""wav2vec2's folders, and `--model pretrain`. wav2vec2_ctc.py builds `--model ctc` on this."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from minasr.config import TrainConfig
from minasr.data.corpus import Corpus
from minasr.families.checkpoint import Checkpoint, Family, Meta, Recipe, preset, scaled_batch_seconds
from minasr.families.files import META, ModelFiles
from minasr.families.weights import Weights, build_model
from minasr.models.pretraining import PretrainConfig, Wav2Vec2ForPreTraining
from minasr.models.wav2vec2 import Wav2Vec2Config
from minasr.types import SAMPLE_RATE, Clip, UserError
from minasr.utils import log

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


def new_files(corpus: Corpus, config: TrainConfig) -> ModelFiles:
    """The folder of a new model."""
    size = config.size or ("small" if corpus.seconds.sum() < 100 * 3600 else "base")
    files = ModelFiles(f"the {size} preset", {})
    files.set("config.json", asdict(PretrainConfig(**preset(PRESETS, size))))
    return files


def with_prefix(weights: Weights, model_type: str) -> Weights:
    """The file of a model with no head has no prefix on its names."""
    if any(name.startswith(f"{model_type}.") for name in weights):
        return weights
    return {f"{model_type}.{name}": tensor for name, tensor in weights.items()}


def load_model(
    make: Callable[[], nn.Module], config: Wav2Vec2Config, files: ModelFiles, weights: Weights | None, ignore: tuple
) -> nn.Module:
    files.require("config.json", add_adapter=False, conv_pos_batch_norm=False, feat_extract_norm=("group", "layer"))
    features = {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "feature_size": 1,
        "sampling_rate": SAMPLE_RATE,
        "do_normalize": config.do_normalize,
        "padding_value": 0.0,
        "return_attention_mask": config.feat_extract_norm == "layer",
    }
    files.set("preprocessor_config.json", features)
    if weights is not None:
        # wav2vec2-base-960h lacks this, though its config implies it. Only SpecAugment uses it.
        embedding = torch.rand(config.hidden_size, generator=torch.Generator().manual_seed(0))
        weights = {f"{config.model_type}.masked_spec_embed": embedding} | with_prefix(weights, config.model_type)
    return build_model(make, weights, files.source, (*ignore, "*.masked_spec_embed"))


def build(files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
    files.require("config.json", adapter_attn_dim=None)
    config = files.config(PretrainConfig)
    config.mask_time_prob = config.mask_time_prob or PretrainConfig.mask_time_prob  # or there is no mask embedding
    files.update("config.json", architectures=["Wav2Vec2ForPreTraining"], mask_time_prob=config.mask_time_prob)
    model = load_model(lambda: Wav2Vec2ForPreTraining(config), config, files, weights, ignore=("lm_head.*",))
    random_weights = "all" if weights is None else "none"
    return Checkpoint(model, None, files, files.record(Meta, META), PRETRAINING, random_weights=random_weights)


def start(stored: tuple[ModelFiles, Weights] | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
    if stored is None:
        return build(new_files(corpus, config), None)
    files, weights = stored[0], with_prefix(stored[1], "wav2vec2")
    if "quantizer.codevectors" not in weights:
        log.warning("%s has no pre-training heads, so they start from random weights.", files.source)
        random = build(files, None).model.state_dict()
        weights = {name: tensor for name, tensor in random.items() if not name.startswith("wav2vec2.")} | weights
    files.update("config.json", apply_spec_augment=True)
    return build(files, weights)


def targets(checkpoint: Checkpoint, clip: Clip) -> list[int]:
    span = max(checkpoint.model.config.mask_time_length, 2)
    if checkpoint.model.config.frame_count(clip.seconds or 0) < span:
        raise UserError(f"the audio is shorter than one mask of {span} frames; raise --min-seconds")
    return []


def recipe(checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]) -> Recipe:
    from_scratch = checkpoint.random_weights == "all"
    lr = 1e-3 * math.sqrt(128 / checkpoint.model.config.hidden_size) if from_scratch else 5e-5
    return Recipe(lr, scaled_batch_seconds(corpus.seconds, 24, min_clips=3), epochs=15, min_steps=1000)


PRETRAINING = Family(
    model_types=("wav2vec2",),
    default_init="scratch",
    build=build,
    start=start,
    targets=targets,
    recipe=recipe,
    freezable=FREEZABLE,
    max_seconds=10.0,
    needs_text=False,
    space={"dropout": {"low": 0.0, "high": 0.2}},
)
