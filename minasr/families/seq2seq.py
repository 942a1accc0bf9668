"""What the two encoder-decoder families share: loading and saving tied embeddings."""

from typing import Any

import torch

from minasr.families.checkpoint import Checkpoint
from minasr.families.files import ModelFiles
from minasr.families.weights import WEIGHTS, Weights, build_model

FREEZABLE = {"front-end": r"model\.encoder\.conv", "encoder": r"model\.encoder\.", "embeddings": r".*\.embed_tokens\."}
OPTIONS = ("label_smoothing", "ctc_weight")


def load_model(kind: Any, config: Any, files: ModelFiles, weights: Weights | None, ignore: tuple[str, ...] = ()) -> Any:
    files.require("generation_config.json", repetition_penalty=1.0, no_repeat_ngram_size=0, bad_words_ids=None)
    embedding = (weights or {}).get("model.decoder.embed_tokens.weight")
    if weights is not None and embedding is not None and config.tie_word_embeddings:
        head = weights.setdefault(f"{kind.head_name}.weight", embedding)
        if head is not embedding and not torch.equal(head, embedding):  # untied, whatever the config says
            config.tie_word_embeddings = False
            files.update("config.json", tie_word_embeddings=False)
    model = build_model(lambda: kind(config), weights, files.source, ignore)
    model.tie_weights()
    return model


def export(checkpoint: Checkpoint) -> dict[str, Weights]:
    """Transformers has no place for the auxiliary CTC head, and stores a tied output layer only as the embedding."""
    model = checkpoint.model
    left_out = ("ctc_head.", f"{model.head_name}.") if model.config.tie_word_embeddings else ("ctc_head.",)
    return {WEIGHTS: {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(left_out)}}
