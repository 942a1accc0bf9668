"""Parakeet and w2v-BERT for inference. They are large enough for the weights' size to matter as much as the time.

Shapes: B batch, T frames, D model width, H heads.
"""

from typing import Any

import torch
from torch import Tensor, nn

from minasr.fast.convolutions import conv1d_channels_last
from minasr.fast.int8 import fast_linear
from minasr.fast.replace import take_parts
from minasr.models import w2v_bert as w2v_bert
from minasr.models.conformer import PointwiseConv
from minasr.models.parakeet import encoder as parakeet
from minasr.models.parakeet.transducer import PredictionNetwork
from minasr.models.surgery import replace_modules


class DepthwiseConv(nn.Module):
    def __init__(self, plain: nn.Conv1d) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, x: Tensor) -> Tensor:
        return conv1d_channels_last(x, self.weight, self.bias, 1, 0, len(self.weight))


class JoinedProjections(nn.Module):
    """Queries, keys and values from one matmul, for which the input is rounded only once."""

    def __init__(self, parts: list[Any], heads: int, precision: str) -> None:
        super().__init__()
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        self.heads, self.matmul = heads, fast_linear(torch.cat([part.weight for part in parts]), bias, precision)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """(B, T, D) -> three (B, H, T, D/H)."""
        return self.matmul(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()


class ParakeetAttention(parakeet.SelfAttention):
    def __init__(self, plain: parakeet.SelfAttention, precision: str) -> None:
        take_parts(self, plain)
        self.heads, self.scale = plain.heads, plain.scale
        self.joined = JoinedProjections([plain.q_proj, plain.k_proj, plain.v_proj], plain.heads, precision)
        del self.q_proj, self.k_proj, self.v_proj

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.joined(x)


class W2vBertAttention(w2v_bert.SelfAttention):
    def __init__(self, plain: w2v_bert.SelfAttention, precision: str) -> None:
        take_parts(self, plain)
        self.heads, self.scale, self.back, self.ahead = plain.heads, plain.scale, plain.back, plain.ahead
        self.distance_embedding = plain.distance_embedding
        self.joined = JoinedProjections([plain.linear_q, plain.linear_k, plain.linear_v], plain.heads, precision)
        del self.linear_q, self.linear_k, self.linear_v

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.joined(x)


class PackedPredictionNetwork(PredictionNetwork):
    """A step of the search reads all of its weights for a few rows, so their size is its time."""

    def __init__(self, plain: PredictionNetwork, precision: str) -> None:
        take_parts(self, plain)
        self.depth = plain.depth
        self.joined = nn.ModuleList(
            fast_linear(torch.cat([input_weight, hidden_weight], dim=1), input_bias + hidden_bias, precision)
            for input_weight, hidden_weight, input_bias, hidden_bias in map(plain.weights_of, range(plain.depth))
        )

    def gates(self, layer: int, x: Tensor, hidden: Tensor) -> Tensor:
        return self.joined[layer](torch.cat([x, hidden], dim=1))


def faster_layer(layer: nn.Module, precision: str) -> nn.Module:
    """A Conformer layer, with faster parts. In float32 they share its weights, where packing would copy them."""
    if precision != "fp32":
        attention: Any = layer.self_attn
        kind = ParakeetAttention if type(attention) is parakeet.SelfAttention else W2vBertAttention
        layer.self_attn = kind(attention, precision)

    def replacement(module: nn.Module) -> nn.Module | None:
        if type(module) is nn.Linear or type(module) is PointwiseConv:
            return fast_linear(module.weight.flatten(1), module.bias, "shared" if precision == "fp32" else precision)
        return DepthwiseConv(module) if type(module) is nn.Conv1d else None

    replace_modules(layer, replacement)
    return layer
