"""Convolutions whose time comes before their channels in memory."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.wav2vec2 import WeightNormConv


def as_matrix(conv: nn.Conv1d) -> Tensor:
    """The weight for rows that each hold a window of (T, C) input: (out, C, K) -> (out, K * C)."""
    return conv.weight.detach().transpose(1, 2).flatten(1)


def windows(x: Tensor, kernel: int, stride: int) -> Tensor:
    """(..., T, C) -> (..., windows, kernel * C), which turns a convolution into a matmul."""
    return x.flatten(-2).unfold(-1, kernel * x.shape[-1], stride * x.shape[-1])


class MatmulConv(nn.Module):
    """A convolution with no padding: (..., T, C) -> (..., windows, out)."""

    def __init__(self, conv: nn.Conv1d, matmul: nn.Module) -> None:
        super().__init__()
        self.kernel, self.stride, self.matmul = conv.kernel_size[0], conv.stride[0], matmul

    def forward(self, x: Tensor) -> Tensor:
        return self.matmul(windows(x, self.kernel, self.stride))


def conv1d_channels_last(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, groups: int
) -> Tensor:
    """`F.conv1d` for a (B, C, T) view of memory laid out as (B, T, C), without copying it to and fro."""
    weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    x = x.transpose(1, 2)
    x = F.pad(x, (0, 0, padding, padding)) if padding else x  # oneDNN compiles a kernel for each padded position
    return F.conv2d(x.contiguous()[:, None].permute(0, 3, 1, 2), weight, bias, (1, stride), groups=groups)[:, :, 0]


class FrozenPositionalConv(nn.Module):
    """wav2vec2's positional convolution for inference, with its weight normalised and laid out once."""

    def __init__(self, conv: WeightNormConv) -> None:
        super().__init__()
        self.weight = conv.weight().transpose(1, 2).contiguous().transpose(1, 2)
        self.bias, self.groups = conv.bias, conv.groups

    def forward(self, x: Tensor) -> Tensor:
        return conv1d_channels_last(x, self.weight, self.bias, 1, self.weight.shape[2] // 2, self.groups)
