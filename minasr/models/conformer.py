"""What the Conformers share. Parakeet, Granite and w2v-BERT each put these parts into layers of their own.

A Conformer layer is a transformer layer with a convolution after its attention, and half of its feed-forward block on
either side. Gulati et al., 2020, "Conformer: Convolution-augmented Transformer for Speech Recognition".

Shapes: B batch, T frames, D model width, H heads.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.layers import ACTIVATIONS
from minasr.core.masking import attention_mask, zero_padding


@dataclass
class ConformerConfig:
    """The settings that Parakeet's and Granite's encoders share. Names and defaults are Hugging Face's."""

    num_mel_bins: int = 80
    hidden_size: int = 1024
    num_attention_heads: int = 8
    intermediate_size: int = 4096
    hidden_act: str = "silu"
    attention_bias: bool = True  # despite its name, the feed-forward blocks follow it
    activation_dropout: float = 0.0

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})


class FeedForward(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.linear1 = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.attention_bias)
        self.activation = ACTIVATIONS[config.hidden_act]()
        self.dropout = nn.Dropout(config.activation_dropout)
        self.linear2 = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.attention_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class PointwiseConv(nn.Conv1d):
    """A linear layer that Hugging Face's files store as a convolution one frame wide."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, kernel_size=1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, inputs) -> (B, T, outputs)."""
        return F.linear(x, self.weight.squeeze(2), self.bias)


class Convolution(nn.Module):
    """Attention relates frames that are far apart, and this relates each to its neighbours."""

    def __init__(self, width: int, kernel: int, bias: bool, causal: bool) -> None:
        super().__init__()
        self.padding = (kernel - 1, 0) if causal else (kernel // 2, kernel // 2)  # frames before and after
        self.pointwise_conv1 = PointwiseConv(width, 2 * width, bias)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, groups=width, bias=bias)  # each channel on its own
        self.pointwise_conv2 = PointwiseConv(width, width, bias)

    def mix_neighbours(self, x: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, D) -> (B, T, D). A subclass goes on with its norm, its activation and `pointwise_conv2`."""
        gated = zero_padding(F.glu(self.pointwise_conv1(x)), lengths)
        return self.depthwise_conv(F.pad(gated, (0, 0, *self.padding)).transpose(1, 2)).transpose(1, 2)


class FrozenBatchNorm(nn.BatchNorm1d):
    """It keeps to its stored statistics while training too. A batch's own would make a clip depend on the others."""

    def gain_and_bias(self) -> tuple[Tensor, Tensor]:
        assert self.running_mean is not None and self.running_var is not None
        gain = self.weight * torch.rsqrt(self.running_var + self.eps)
        return gain, self.bias - gain * self.running_mean

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, D) -> (B, T, D)."""
        gain, bias = self.gain_and_bias()
        return torch.addcmul(bias, x, gain)


def relative_shift(scores: Tensor) -> Tensor:
    """(B, H, T, 2T - 1) scores for each distance -> (B, H, T, T) for each key.

    Query i finds its keys from column T - 1 - i on. In rows that are cut one shorter, that is the same column for all.
    """
    frames = scores.shape[2]
    if frames == 1:
        return scores
    return scores.flatten(2)[:, :, frames - 1 : -1].unflatten(2, (frames, 2 * frames - 2))[..., :frames]


class RelativeAttention(nn.Module):
    """Self-attention whose scores also depend on the distance between two frames, and never on where they are."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"{heads} attention heads do not divide a width of {width}")
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.dropout = nn.Dropout(dropout)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)  # (B, T, D) -> (B, H, T, D/H)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, distance_scores: Tensor | None, lengths: Tensor
    ) -> Tensor:
        """Three (B, H, T, D/H) and the (B, H, T, T) to add to the scaled scores -> (B, T, D)."""
        mask = attention_mask(lengths, keys.transpose(1, 2))
        if distance_scores is not None:
            mask = distance_scores if mask is None else distance_scores.masked_fill(~mask, -torch.inf)
        dropout = self.dropout.p if self.training else 0.0
        return F.scaled_dot_product_attention(queries, keys, values, mask, dropout).transpose(1, 2).flatten(2)
