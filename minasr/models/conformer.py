"""What the Conformers share. Parakeet and w2v-BERT each put these parts into layers of their own.

A Conformer layer is a transformer layer with a convolution after its attention, and half of its feed-forward block on
either side. Gulati et al., 2020, "Conformer: Convolution-augmented Transformer for Speech Recognition".

Shapes: B batch, T frames, D model width, H heads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.masking import attention_mask, zero_padding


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
