"""What wav2vec2's two families share: the sizes of a new model, and the names in its weights."""

from dataclasses import asdict
from typing import Any

from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights
from minasr.data.corpus import Corpus
from minasr.models.family import preset
from minasr.models.wav2vec2.pretraining import PretrainConfig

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


def preset_files(corpus: Corpus, size: str | None) -> ModelFiles:
    """The folder of a new model."""
    size = size or ("small" if corpus.seconds.sum() < 100 * 3600 else "base")
    files = ModelFiles(f"the {size} preset", {})
    files.set("config.json", asdict(PretrainConfig(**preset(PRESETS, size))))
    return files


def with_prefix(weights: Weights, model_type: str) -> Weights:
    """The file of a model with no head has no prefix on its names."""
    if any(name.startswith(f"{model_type}.") for name in weights):
        return weights
    return {f"{model_type}.{name}": tensor for name, tensor in weights.items()}
