"""wav2vec2's convolutions for inference: the front end a second at a time, and the positional convolution.

The front end's first layer writes 6.5 MB for each second of audio. In tiles, that stays in the CPU's cache.

Shapes: T frames, C channels, K kernel size.
"""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.wav2vec2 import ConvLayer, FeatureEncoder, WeightNormConv
from minasr.fast.int8 import Int8Linear, fast_linear
from minasr.fast.kernels import PackedLinear, conv1d_channels_last, has_avx512, has_bf16

TILE_FRAMES = 64


def windows(x: Tensor, kernel: int, stride: int) -> Tensor:
    """(T, C) -> (windows, K * C). This is im2col, which turns a convolution into a matmul."""
    return x.flatten(-2).unfold(-1, kernel * x.shape[-1], stride * x.shape[-1])


def as_matrix(conv: nn.Conv1d) -> Tensor:
    """The weight for that matmul: (out, C, K) -> (out, K * C)."""
    return conv.weight.detach().transpose(1, 2).flatten(1)


class MatmulConv(nn.Module):
    """A convolution with no padding: (T, C) -> (windows, out)."""

    def __init__(self, conv: nn.Conv1d, matmul: nn.Module) -> None:
        super().__init__()
        self.kernel, self.stride, self.matmul = conv.kernel_size[0], conv.stride[0], matmul

    def forward(self, x: Tensor) -> Tensor:
        return self.matmul(windows(x, self.kernel, self.stride))


def _packed_layer(layer: ConvLayer, precision: str) -> nn.Module:
    """(T, C) -> (fewer frames, C), without any group norm."""
    conv, norm = layer.conv, layer.layer_norm if isinstance(layer.layer_norm, nn.LayerNorm) else None
    fused = nn.Identity() if norm else layer.activation  # a norm comes between the matmul and the activation
    matmul = MatmulConv(conv, fast_linear(as_matrix(conv), conv.bias, precision, fused))
    return nn.Sequential(matmul, norm, layer.activation) if norm else matmul


def _fold_group_norm(layer: ConvLayer, wave: Tensor) -> nn.Module:
    """The first layer with one clip's norm folded in.

    The norm spans the whole clip, which tiles never see. But the convolution is linear, so each channel's mean
    and variance follow from the mean and covariance of the waveform's windows.
    """
    norm, weight = layer.layer_norm, as_matrix(layer.conv).double()
    assert isinstance(norm, nn.GroupNorm)
    rows = windows(wave, layer.kernel, layer.stride).double()
    mean = rows.mean(dim=0)
    centred = rows - mean
    variance = ((weight @ (centred.T @ centred / len(rows))) * weight).sum(dim=1)
    gain = norm.weight * torch.rsqrt(variance + norm.eps)
    bias = norm.bias - gain * (weight @ mean)  # the convolution's own bias cancels
    folded = PackedLinear((weight * gain[:, None]).float(), bias.float(), "fp32", layer.activation)
    return MatmulConv(layer.conv, folded)


class SmoothedSecondLayer(nn.Module):
    """The second layer in int8, after a group norm: (T, C) -> (fewer frames, C).

    In a quiet frame its input is mostly a constant, and rounding would drown the rest. So that constant moves into
    the bias, and each channel is scaled until it and its weights span the same range. Xiao et al., 2023, "SmoothQuant".
    """

    def __init__(self, first: ConvLayer, second: ConvLayer) -> None:
        super().__init__()
        norm, conv = first.layer_norm, second.conv
        assert isinstance(norm, nn.GroupNorm)
        silence = first.activation(norm.bias)  # (C,)
        # The norm gives each channel unit variance, so its usual values are known without any audio.
        deviations = torch.linspace(-2, 2, 9)[:, None]
        usual = first.activation(norm.bias + norm.weight * deviations)  # (9, C)
        input_range = (usual - silence).abs().amax(dim=0).clamp(min=1e-6)
        weight_range = conv.weight.abs().amax(dim=(0, 2)).clamp(min=1e-6)
        scale = (input_range / weight_range).sqrt()
        self.gain, self.shift = 1 / scale, -silence / scale

        matrix = as_matrix(conv)  # (out, kernel * C)
        weight = matrix * scale.repeat(second.kernel)
        bias = F.linear(silence.repeat(second.kernel), matrix, conv.bias)
        self.conv = MatmulConv(conv, Int8Linear(weight, bias, second.activation))

    def forward(self, x: Tensor) -> Tensor:
        torch.addcmul(self.shift, x, self.gain, out=x)  # (x - silence) / scale in one pass, which overwrites x
        return self.conv(x)


class TiledFrontEnd(nn.Module):
    """The same result as `FeatureEncoder`, with no gradient and no work spent on padding."""

    def __init__(self, plain: FeatureEncoder, precision: str) -> None:
        super().__init__()
        self.plain = plain
        float32 = "fp32" if has_avx512() else "unpacked"  # with only AVX2, MKL is the faster on these tall matmuls
        floats = "bf16" if precision != "fp32" and has_bf16() else float32
        later = "int8" if precision == "int8" else floats
        layers = cast(list[ConvLayer], list(plain.conv_layers))
        precisions = ["fp32", floats] + [later] * len(layers)  # the first two layers lose the most by rounding
        self.steps = nn.ModuleList(map(_packed_layer, layers, precisions))
        if later == "int8" and floats != "bf16" and plain.config.feat_extract_norm == "group":
            self.steps[1] = SmoothedSecondLayer(layers[0], layers[1])  # since the other choice is float32

    @torch.no_grad()
    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        config = self.plain.config
        receptive_field, hop = config.receptive_field, config.hop
        frames = ((lengths - receptive_field) // hop + 1).clamp(min=0)
        features = audio.new_zeros(len(audio), max(int(frames.max()), 1), config.conv_dim[-1])
        for wave, length, count, row in zip(
            self.plain.waveform(audio, lengths), lengths, frames.tolist(), features, strict=True
        ):
            steps = list(self.steps)
            if count and config.feat_extract_norm == "group":
                steps[0] = _fold_group_norm(self.plain.conv_layers[0], wave[:length])  # type: ignore[arg-type]
            for first in range(0, count, TILE_FRAMES):
                last = min(first + TILE_FRAMES, count)
                # The last tile is rounded up to 4 frames, since oneDNN compiles a kernel for each new shape.
                size = receptive_field + (math.ceil((last - first) / 4) * 4 - 1) * hop
                x = wave[first * hop : first * hop + size]
                x = F.pad(x, (0, 0, 0, size - len(x)))
                for step in steps:
                    x = step(x)
                row[first:last] = x[: last - first]
        return features, frames


class FrozenPositionalConv(nn.Module):
    """Its weight is normalised and laid out once, and not at every call."""

    def __init__(self, conv: WeightNormConv) -> None:
        super().__init__()
        self.weight = conv.weight().transpose(1, 2).contiguous().transpose(1, 2)
        self.bias, self.groups = conv.bias, conv.groups

    def forward(self, x: Tensor) -> Tensor:
        return conv1d_channels_last(x, self.weight, self.bias, 1, self.weight.shape[2] // 2, self.groups)
