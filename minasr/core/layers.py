"""Transformer parts that every model shares.

Vaswani et al., 2017, "Attention Is All You Need". LayerDrop: Fan et al., 2020, "Reducing Transformer Depth on Demand".

Shapes: B batch, T positions, D model width, H heads, and D/H each head's width.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minasr.core.masking import to_device

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": lambda: nn.GELU("tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


class Attention(nn.Module):
    """Multi-head attention."""

    def __init__(self, width: int, heads: int, dropout: float, key_bias: bool = True) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"{heads} attention heads do not divide a width of {width}")
        self.heads = heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width, bias=key_bias)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)  # (B, T, D) -> (B, H, T, D/H)

    def keys_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.split_heads(self.k_proj(x)), self.split_heads(self.v_proj(x))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.split_heads(self.q_proj(x)), *self.keys_values(x)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool = False
    ) -> Tensor:
        """softmax(Q K' / sqrt(D/H)) V for each head, and the heads joined again: -> (B, T, D)."""
        dropout = self.dropout.p if self.training else 0.0
        if queries.is_mps and not queries.requires_grad:  # a frozen layer; Apple's kernel for those has no dropout
            dropout = 0.0
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask, dropout, is_causal=causal)
        return mixed.transpose(1, 2).flatten(2)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Self-attention: (B, T, D) -> (B, T, D)."""
        return self.out_proj(self.attend(*self.project(x), mask))


class LayerStack(nn.ModuleList):
    """Layers run in turn, with LayerDrop and activation checkpointing while training."""

    def __init__(self, layers: Iterable[nn.Module], layerdrop: float) -> None:
        super().__init__(layers)
        self.layerdrop = layerdrop
        self.checkpointing = False  # recompute each layer in the backward pass, instead of keeping it
        self.generator: torch.Generator | None = None  # decides which layers are skipped, if not torch's own

    def forward(self, x: Tensor, *context: Any, states: list[Tensor] | None = None) -> Tensor:
        """Each layer is given x and the `context`. A list in `states` collects every layer's output."""
        for layer in self:
            if self.training and self.layerdrop > 0 and torch.rand((), generator=self.generator) < self.layerdrop:
                pass  # a skipped layer's output is its input
            elif self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, *context, use_reentrant=False)
            else:
                x = layer(x, *context)
            if states is not None:
                states.append(x)
        return x


@dataclass
class LayerConfig:
    """The settings that Speech2Text and Whisper share, under Hugging Face's names."""

    vocab_size: int
    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int
    max_target_positions: int
    activation_function: str
    dropout: float
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    encoder_layerdrop: float = 0.0
    decoder_layerdrop: float = 0.0
    tie_word_embeddings: bool = True


class EncoderLayer(nn.Module):
    """Pre-norm: each block reads a normalised copy of x, and adds its result to x."""

    def __init__(self, config: LayerConfig, heads: int, inner_width: int, key_bias: bool) -> None:
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(config.d_model)
        self.self_attn = Attention(config.d_model, heads, config.attention_dropout, key_bias)
        self.final_layer_norm = nn.LayerNorm(config.d_model)
        self.fc1 = nn.Linear(config.d_model, inner_width)
        self.activation = ACTIVATIONS[config.activation_function]()
        self.fc2 = nn.Linear(inner_width, config.d_model)
        self.dropout = nn.Dropout(config.dropout)
        self.activation_dropout = nn.Dropout(config.activation_dropout)

    def feed_forward(self, x: Tensor) -> Tensor:
        inner = self.activation_dropout(self.activation(self.fc1(self.final_layer_norm(x))))
        return x + self.dropout(self.fc2(inner))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.self_attn_layer_norm(x), mask))
        return self.feed_forward(x)


@dataclass
class KVCache:
    """The keys and values that the decoder need not compute twice. The caller owns it; each list has one entry a layer.

    A clip may have several rows (its beams). They lie next to each other and share the clip's cross-attention entries.
    """

    cross_kv: list[tuple[Tensor, Tensor]]  # of the encoder's output: (clips, H, frames, D/H)
    cross_mask: Tensor | None  # (clips, 1, 1, frames)
    self_kv: list[tuple[Tensor, Tensor]]  # of the tokens so far: (rows, H, capacity, D/H). Empty in teacher forcing.
    length: int = 0  # the positions of `self_kv` that are filled
    cross_queries: list[Tensor] | None = None  # for word times: a list collects (rows, D) from each layer at each step

    def reorder(self, rows: list[int], clips: list[int]) -> None:
        """Make row i a copy of `rows[i]` and clip i of `clips[i]`, and drop the rest."""
        self.self_kv = _reordered(self.self_kv, rows, slice(self.length))
        self.cross_kv = _reordered(self.cross_kv, clips, slice(None))
        if self.cross_mask is not None and clips != list(range(len(self.cross_mask))):
            self.cross_mask = self.cross_mask[to_device(torch.tensor(clips), self.cross_mask.device)]


def _reordered(pairs: list[tuple[Tensor, Tensor]], order: list[int], filled: slice) -> list[tuple[Tensor, Tensor]]:
    # In place, and only the rows that move: one clip's keys can be many megabytes.
    moves = [(new, old) for new, old in enumerate(order) if new != old]
    if moves:
        new, old = to_device(torch.tensor(moves), pairs[0][0].device).unbind(1)
        for keys, values in pairs:  # both are read before either is written, since they may be one tensor
            moved_keys = keys[:, :, filled].index_select(0, old)
            moved_values = values[:, :, filled].index_select(0, old)
            keys[:, :, filled].index_copy_(0, new, moved_keys)
            values[:, :, filled].index_copy_(0, new, moved_values)
    return [(keys[: len(order)], values[: len(order)]) for keys, values in pairs]


class DecoderLayer(EncoderLayer):
    """Causal self-attention, then cross-attention to the encoder's output, then the feed-forward block."""

    def __init__(self, config: LayerConfig, index: int, key_bias: bool) -> None:
        heads = config.decoder_attention_heads
        super().__init__(config, heads, config.decoder_ffn_dim, key_bias)
        self.index = index
        self.encoder_attn_layer_norm = nn.LayerNorm(config.d_model)
        self.encoder_attn = Attention(config.d_model, heads, config.attention_dropout, key_bias)

    def forward(self, x: Tensor, cache: KVCache) -> Tensor:  # type: ignore[override]
        """(rows, L, D) -> (rows, L, D)."""
        x = x + self.dropout(self.self_attention(self.self_attn_layer_norm(x), cache))
        x = x + self.dropout(self.cross_attention(self.encoder_attn_layer_norm(x), cache))
        return self.feed_forward(x)

    def self_attention(self, x: Tensor, cache: KVCache) -> Tensor:
        queries, keys, values = self.self_attn.project(x)
        if cache.self_kv:  # decoding: x holds only the new tokens
            all_keys, all_values = cache.self_kv[self.index]
            end = cache.length + x.shape[1]
            all_keys[:, :, cache.length : end] = keys
            all_values[:, :, cache.length : end] = values
            keys, values = all_keys[:, :, :end], all_values[:, :, :end]
        # No token may see a later one. A single new token is the latest, so it needs no mask.
        return self.self_attn.out_proj(self.self_attn.attend(queries, keys, values, None, causal=x.shape[1] > 1))

    def cross_attention(self, x: Tensor, cache: KVCache) -> Tensor:
        attention = self.encoder_attn
        keys, values = cache.cross_kv[self.index]
        queries = attention.q_proj(x)
        if cache.cross_queries is not None:
            cache.cross_queries.append(queries[:, -1])
        # A clip's beams become extra queries to the same keys, so those are never copied.
        queries = attention.split_heads(queries.reshape(len(keys), -1, x.shape[2]))
        return attention.out_proj(attention.attend(queries, keys, values, cache.cross_mask)).reshape(x.shape)


def encoder_layers(config: LayerConfig, key_bias: bool) -> LayerStack:
    sizes = config.encoder_attention_heads, config.encoder_ffn_dim
    layers = (EncoderLayer(config, *sizes, key_bias) for _ in range(config.encoder_layers))
    return LayerStack(layers, config.encoder_layerdrop)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(...) positions -> (..., width): all the sines, then all the cosines, of wavelengths up to 10,000."""
    half = width // 2
    frequencies = torch.exp(torch.arange(half, device=positions.device) * -(math.log(10_000) / (half - 1)))
    angles = positions[..., None] * frequencies
    return F.pad(torch.cat([angles.sin(), angles.cos()], dim=-1), (0, width % 2))
