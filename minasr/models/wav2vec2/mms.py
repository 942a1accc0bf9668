"""MMS: wav2vec2 with a small adapter after each layer. Each language has its own adapters and CTC head.

Its folder has a file of those weights for each language, and a vocab.json with an alphabet for each. In
tokenizer_config.json, `target_lang` names the language of the main weights. Other CTC folders have none.

Pratap et al., 2023, "Scaling Speech Technology to 1,000+ Languages".
"""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights, read_weight_file, write_weights
from minasr.core.layers import Attention
from minasr.core.types import UserError
from minasr.core.wav2vec2 import Encoder, Layer, Wav2Vec2Config
from minasr.models.checkpoint import Checkpoint
from minasr.models.ctc import alphabet_language, set_vocabulary
from minasr.models.loading import locate
from minasr.utils import log


@dataclass
class MMSConfig(Wav2Vec2Config):
    adapter_attn_dim: int = 16


class Adapter(nn.Module):
    """A bottleneck: (B, T, D) -> (B, T, 16) -> (B, T, D)."""

    def __init__(self, config: MMSConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_size)
        self.linear_1 = nn.Linear(config.hidden_size, config.adapter_attn_dim)
        self.linear_2 = nn.Linear(config.adapter_attn_dim, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2(F.relu(self.linear_1(self.norm(x))))


class AdapterLayer(Layer):
    def __init__(self, config: MMSConfig) -> None:
        super().__init__(config, Attention(config.hidden_size, config.num_attention_heads, config.attention_dropout))
        self.adapter_layer = Adapter(config)

    def forward(self, x: Tensor, *attention_inputs: Any) -> Tensor:
        x = super().forward(x, *attention_inputs)
        return x + self.adapter_layer(x)


class MMSEncoder(Encoder):
    def make_layer(self, config: MMSConfig, index: int) -> nn.Module:
        return AdapterLayer(config)


def has_adapters(files: ModelFiles) -> bool:
    return bool(files.json("config.json").get("adapter_attn_dim"))


def _languages(files: ModelFiles) -> list[str]:
    return [name for name, alphabet in files.json("vocab.json").items() if isinstance(alphabet, dict)]


def _no_adapter(files: ModelFiles, language: str) -> str:
    close = difflib.get_close_matches(language, _languages(files), n=5, cutoff=0.5) or _languages(files)[:5]
    return f"{files.source} has no adapter for {language!r}. It names languages by codes such as {', '.join(close)}."


def load_adapter(files: ModelFiles, weights: Weights, language: str | None) -> None:
    """Put a language's adapter and head into `weights`, and its alphabet into `files`."""
    if not _languages(files):
        return
    own_language = alphabet_language(files)
    language = language or own_language or "eng"  # Transformers' default
    if language not in _languages(files):
        raise UserError(_no_adapter(files, language))
    if language != own_language:
        names = [f"adapter.{language}.safetensors", f"adapter.{language}.bin"]
        folder = locate(files.source, also=names)
        path = next((folder / name for name in names if (folder / name).exists()), folder / names[0])
        weights |= read_weight_file(path)
        files.update("config.json", vocab_size=len(weights["lm_head.weight"]))
        files.update("tokenizer_config.json", ("added_tokens_decoder",), target_lang=language)
        files.contents.pop("added_tokens.json", None)  # these ids belong to the language before
    set_vocabulary(files, files.json("vocab.json")[language])


def start_adapter(files: ModelFiles, weights: Weights, language: str | None) -> None:
    """The same before training. For a language that MMS lacks, the head is dropped, so that a new one is made."""
    is_new_code = language and language not in _languages(files) and re.fullmatch("[a-z]{3}(-.+)?", language)
    if not (language and is_new_code and _languages(files)):  # "fr" or "French" is a slip, and is refused there
        load_adapter(files, weights, language)
    else:
        log.warning("%s A new adapter and head are trained for it.", _no_adapter(files, language))
        files.update("tokenizer_config.json", target_lang=language)
        weights.pop("lm_head.weight", None)


class MMSCheckpoint(Checkpoint):
    def save(self, folder: str | os.PathLike, without: Sequence[str] = ()) -> None:
        """Also writes the language's own file, which Transformers' `load_adapter` reads."""
        super().save(folder, without)
        if self.adapter_language:
            weights = self.model.state_dict()
            own = {name: tensor for name, tensor in weights.items() if "adapter_layer." in name or "lm_head." in name}
            write_weights(Path(folder, f"adapter.{self.adapter_language}.safetensors"), own)
