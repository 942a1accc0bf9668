"""A copy of a model that trains faster on a CPU. It shares the model's parameters."""

from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core import wav2vec2, whisper
from minasr.core.layers import Attention, LayerStack
from minasr.fast import inference
from minasr.fast.conformer_training import Bf16Linear, TrainedDepthwiseConv, in_bf16
from minasr.fast.convolutions import conv1d_channels_last
from minasr.fast.int8 import Int8Linear, cpu_supports
from minasr.fast.kernels import mkl_is_slow, onednn_linear
from minasr.fast.replace import compile_layers, is_all_known, is_known, take_parts
from minasr.fast.unpadded import UnpaddedAttention, without_padding
from minasr.models import w2v_bert as w2v_bert
from minasr.models.parakeet import encoder as parakeet
from minasr.models.parakeet.transducer import JointNetwork
from minasr.models.surgery import copy_sharing_weights, replace_modules
from minasr.utils import log

M = TypeVar("M", bound=nn.Module)

SMALL_MATMUL = 3e7  # multiplications: too few to repay compiling a kernel for their shape
NARROWEST_INT8 = 256  # narrower layers do too little arithmetic to repay rounding their inputs
ENCODERS = (wav2vec2.FeatureEncoder, wav2vec2.Wav2Vec2, whisper.Encoder, parakeet.Encoder, w2v_bert.W2vBert)
BF16_PARTS = (parakeet.Layer, JointNetwork, w2v_bert.Layer, w2v_bert.Adapter)
CACHED_SCORES = 1 << 19  # attention scores to compute at once: 2 MB, which stays in the cache


class _OneDnnMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.contiguous()
        return (
            onednn_linear(gradient, weight.T) if for_x else None,
            onednn_linear(gradient.T, x.T) if for_weight else None,
            gradient.sum(dim=0) if for_bias else None,
        )


class OneDnnLinear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if len(rows) * self.weight.numel() < SMALL_MATMUL:
            return F.linear(x, self.weight, self.bias)
        return _OneDnnMatmul.apply(rows, self.weight, self.bias).view(*x.shape[:-1], -1)


class ChannelsLastConv(nn.Module):
    def __init__(self, plain: nn.Conv1d) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias
        self.geometry = plain.stride[0], int(plain.padding[0]), plain.groups

    def forward(self, x: Tensor) -> Tensor:
        return conv1d_channels_last(x, self.weight, self.bias, *self.geometry)


class ChannelsLastPositionalConv(wav2vec2.WeightNormConv):
    def __init__(self, plain: wav2vec2.WeightNormConv) -> None:
        take_parts(self, plain)
        self.groups = plain.groups

    def forward(self, x: Tensor) -> Tensor:
        return conv1d_channels_last(x, self.weight(), self.bias, 1, self.weight_v.shape[2] // 2, self.groups)


class FastDropout(nn.Dropout):
    """On a CPU, torch takes longer to draw a mask than to do the matmul before it, and keeps it as floats.

    This takes 16 random bits an element from a faster generator. The masks are as independent as torch's, but they
    are other masks, so a seeded run has other losses than with `--no-fast`.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p in (0, 1):
            return super().forward(x)
        seed = int(torch.randint(2**62, ()))  # from torch, so that seeding and activation checkpointing still hold
        bits = np.random.SFC64(seed).random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
        kept = torch.from_numpy((bits >= min(round(self.p * 2**16), 2**16 - 1)).view(np.uint8)).view(x.shape)
        return (x * kept).mul_(1 / (1 - self.p))


class BlockwiseAttention(UnpaddedAttention):
    def kernel(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        if not self.training or self.dropout.p == 0 or causal:
            return super().kernel(queries, keys, values, mask, causal)
        # With dropout the fused kernel is not used anyway. A few heads at a time, the scores stay in the cache.
        clips, _, count, width = queries.shape
        step = max(CACHED_SCORES // (clips * count * keys.shape[2]), 1)
        mixed = []
        for q, k, v in zip(*(x.split(step, dim=1) for x in (queries * width**-0.5, keys, values)), strict=True):
            scores = q @ k.transpose(2, 3)
            if mask is not None:
                scores += torch.where(mask, 0.0, -torch.inf)
            mixed.append((self.dropout(scores.softmax(dim=-1)) @ v).transpose(1, 2))
        return torch.cat(mixed, dim=2).flatten(2)


def _only_runs_forwards(module: nn.Module) -> bool:
    """A frozen part at the start of the model, with nothing random in it."""
    frozen = not any(parameter.requires_grad for parameter in module.parameters())
    random = any(getattr(part, "p", 0) or getattr(part, "layerdrop", 0) for part in module.modules())
    return type(module) in ENCODERS and frozen and not random and is_all_known(module)


def frozen_precision(module: nn.Module) -> str:
    """int8 makes a frozen encoder much faster, and what is above it learns as well."""
    widths = [len(each.weight) for each in module.modules() if isinstance(each, nn.LayerNorm)]
    is_wide = type(module) is not wav2vec2.FeatureEncoder and max(widths, default=0) >= NARROWEST_INT8
    if not (is_wide and is_all_known(module) and cpu_supports("int8")):
        return "fp32"
    log.info("The frozen encoder runs in int8, which is faster. --precision fp32 keeps it in float32.")
    return "int8"


def has_int8(model: nn.Module) -> bool:
    return any(isinstance(module, Int8Linear) for module in model.modules())


def has_bf16_layers(model: nn.Module) -> bool:
    return any(isinstance(module, Bf16Linear) for module in model.modules())


def _is_plain_depthwise(conv: nn.Conv1d) -> bool:
    is_plain = (conv.stride, conv.padding, conv.dilation) == ((1,), (0,), (1,))
    return is_plain and 1 < conv.groups == conv.in_channels == conv.out_channels


def faster(module: nn.Module, exact: bool) -> nn.Module:
    """What to train in place of a module, which is taken apart for the purpose. An unknown one is left alone."""
    if not is_known(module):
        return module
    if _only_runs_forwards(module):
        return inference.faster(module, "fp32" if exact else frozen_precision(module))
    all_known = is_all_known(module)
    if type(module) in BF16_PARTS and all_known and not exact and cpu_supports("bf16"):
        replace_modules(module, in_bf16)
    for name, child in list(module.named_children()):
        setattr(module, name, faster(child, exact))

    if type(module) is nn.Linear and mkl_is_slow():
        return OneDnnLinear(module)
    if type(module) is nn.Conv1d and _is_plain_depthwise(module):
        return TrainedDepthwiseConv(module)
    if type(module) is nn.Conv1d and module.dilation == (1,):
        return ChannelsLastConv(module)
    if type(module) is wav2vec2.WeightNormConv:
        return ChannelsLastPositionalConv(module)
    if type(module) is nn.Dropout:
        return FastDropout(module.p)
    if type(module) is Attention:
        return BlockwiseAttention(module)
    return without_padding(module) if type(module) is LayerStack and all_known else module


def for_training(model: M, device: torch.device, precision: str, fast: bool, compiled: bool, exact: bool = True) -> M:
    """Unless `exact`, a frozen part may compute in int8, and a Conformer's layers in bf16."""
    model = copy_sharing_weights(model)
    if compiled:
        compile_layers(model)
    elif fast and device.type == "cpu" and precision == "fp32":
        faster(model, exact)
    return model.train(model.training)  # which the new modules are not told otherwise
