"""Convolutions as matmuls, some of them with fewer multiplications. Time comes before channels in memory."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.fast.kernels import PackedLinear, in_place
from minasr.models.wav2vec2 import WeightNormConv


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


class WinogradConv(nn.Module):
    """A convolution of kernel 3 and stride 2, by Winograd's trick: five matmuls for two outputs, not six.

    With taps a, b, c and inputs x0 to x4, neighbouring outputs share the term (a + c) x2:
        a x0 + b x1 + c x2  =  (a + c) x2 + a (x0 - x2) + b x1
        a x2 + b x3 + c x4  =  (a + c) x2 + b x3 + c (x4 - x2)
    """

    def __init__(self, conv: nn.Conv1d, precision: str, activation: nn.Module) -> None:
        super().__init__()
        a, b, c = conv.weight.detach().unbind(2)
        self.shared = PackedLinear(a + c, conv.bias, precision)
        self.first = PackedLinear(torch.cat([a, b], dim=1), None, precision)
        self.second = PackedLinear(torch.cat([b, c], dim=1), None, precision)
        self.activation = in_place(activation)

    def forward(self, x: Tensor) -> Tensor:
        """(T, C) -> (2 * pairs, out). An output without a partner is left out."""
        inputs = windows(x, 5, 4).unflatten(1, (5, -1))  # (pairs, 5, C)
        left, centre, right = inputs[:, :2].clone(), inputs[:, 2], inputs[:, 3:].clone()
        left[:, 0] -= centre
        right[:, 1] -= centre
        shared = self.shared(centre)
        pairs = shared.new_empty(len(shared), 2, shared.shape[1])
        torch.add(shared, self.first(left.flatten(1)), out=pairs[:, 0])
        torch.add(shared, self.second(right.flatten(1)), out=pairs[:, 1])
        return self.activation(pairs.flatten(0, 1))


class FourierConv(nn.Module):
    """wav2vec2's positional convolution. In the spectrum, its 128 taps become one matmul for each frequency."""

    def __init__(self, conv: WeightNormConv) -> None:
        super().__init__()
        self.kernel, self.groups, self.bias = conv.weight_v.shape[2], conv.groups, conv.bias
        self.block = self.kernel + math.ceil(self.kernel / 2)  # a longer block needs a larger table
        # Group by group, to keep the temporaries small. Flipped, since torch's convolution is a correlation.
        weights = conv.weight().chunk(self.groups)
        spectra = [torch.fft.rfft(weight.flip(2), self.block).permute(2, 1, 0) for weight in weights]
        self.spectra = torch.stack(spectra, dim=1)  # (frequencies, groups, in, out)

    def forward(self, x: Tensor) -> Tensor:
        """(B, D, T) -> (B, D, at least T). Blocks overlap, because each one's first outputs wrap around."""
        hop, before = self.block - self.kernel + 1, self.kernel // 2
        count = math.ceil(x.shape[2] / hop)
        x = F.pad(x, (before, (count - 1) * hop + self.block - before - x.shape[2]))
        spectra = torch.fft.rfft(x.unfold(2, self.block, hop))  # (B, D, blocks, frequencies)
        rows = spectra.unflatten(1, (self.groups, -1)).permute(4, 1, 0, 3, 2).flatten(2, 3)
        # (frequencies, groups, B * blocks, in) -> (frequencies, groups, B, blocks, out)
        mixed = (rows.contiguous() @ self.spectra).unflatten(2, (len(x), count))
        blocks = torch.fft.irfft(mixed.permute(2, 1, 4, 3, 0), self.block)[..., self.kernel - 1 :]
        return (blocks.flatten(1, 2) + self.bias[:, None, None]).flatten(2)


def conv1d_channels_last(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, groups: int
) -> Tensor:
    """`F.conv1d` for a (B, C, T) view of memory laid out as (B, T, C), without copying it to and fro."""
    weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    x = x.transpose(1, 2)
    x = F.pad(x, (0, 0, padding, padding)) if padding else x  # oneDNN compiles a kernel for each padded position
    return F.conv2d(x.contiguous()[:, None].permute(0, 3, 1, 2), weight, bias, (1, stride), groups=groups)[:, :, 0]
