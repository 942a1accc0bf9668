"""A twin of a model that trains faster on a CPU. It shares the model's parameters."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from minasr.models import wav2vec2, whisper
from minasr.models.transformer import Attention, LayerStack
from minasr.speed.convolutions import conv1d_channels_last
from minasr.speed.front_end import TiledFrontEnd
from minasr.speed.inference import compile_layers, optimised
from minasr.speed.kernels import mkl_is_slow, onednn_linear
from minasr.speed.twin import swap, twin
from minasr.speed.unpadded import ClipByClip, skip_padding

M = TypeVar("M", bound=nn.Module)

SMALL_PRODUCT = 3e7  # multiplications: too few to repay compiling a kernel for their shape
CACHED_SCORES = 1 << 19  # attention scores to compute at once: 2 MB, which stays in the cache
MASK_STARTS = 1 << 22  # the places where a dropout mask can start


class _OneDnnProduct(torch.autograd.Function):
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


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if len(rows) * self.weight.numel() < SMALL_PRODUCT:
            return super().forward(x)
        return _OneDnnProduct.apply(rows, self.weight, self.bias).view(*x.shape[:-1], -1)


class FastConv(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        return conv1d_channels_last(x, self.weight, self.bias, self.stride[0], int(self.padding[0]), 1)


class FastWeightNormConv(wav2vec2.WeightNormConv):
    def forward(self, x: Tensor) -> Tensor:
        return conv1d_channels_last(x, self.weight(), self.bias, 1, self.weight_v.shape[2] // 2, self.groups)


_dropout_scales: dict[float, Tensor] = {}


def dropout_scales(p: float, count: int) -> Tensor:
    """At least `count` values of one endless random sequence: 0 with chance p, and otherwise 1 / (1 - p)."""
    if len(_dropout_scales.get(p, ())) < count:
        kept = np.random.default_rng(0).random(count + count // 4, dtype=np.float32) >= p
        _dropout_scales[p] = torch.from_numpy(np.multiply(kept, np.float32(1 / (1 - p))))
    return _dropout_scales[p]


class FastDropout(nn.Dropout):
    """On a CPU, drawing a mask takes longer than the product before it, and keeping it takes as much memory as x.

    So each mask is a view of one random sequence, from a random start.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p in (0, 1):
            return super().forward(x)
        start = int(torch.randint(MASK_STARTS, ()))  # from torch, so that seeding and checkpointing still hold
        return x * dropout_scales(self.p, MASK_STARTS + x.numel())[start : start + x.numel()].view(x.shape)


class FastAttention(ClipByClip):
    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        if not self.training or self.dropout.p == 0:
            return super().mix(queries, keys, values, mask)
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


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _is_deterministic(module: nn.Module) -> bool:
    return not any(getattr(part, "p", 0) or getattr(part, "layerdrop", 0) for part in module.modules())


def for_training(model: M, device: torch.device, precision: str, fast: bool, compiled: bool) -> M:
    model = twin(model)
    if compiled:
        compile_layers(model)
    if compiled or not fast or device.type != "cpu" or precision != "fp32":
        return model
    faster_kinds: dict[type, type] = {
        nn.Conv1d: FastConv,
        wav2vec2.WeightNormConv: FastWeightNormConv,
        nn.Dropout: FastDropout,
        Attention: FastAttention,
    }
    if mkl_is_slow():
        faster_kinds[nn.Linear] = FastLinear

    def faster(module: nn.Module) -> nn.Module | None:
        # A frozen part at the start of the model is only ever run forwards, so it takes the inference path.
        if isinstance(module, wav2vec2.FrontEnd) and _is_frozen(module):
            return TiledFrontEnd(module, "fp32")
        if isinstance(module, whisper.Encoder) and _is_frozen(module) and _is_deterministic(module):
            return optimised(module, "fp32")
        if isinstance(module, LayerStack):
            skip_padding(module)
        module.__class__ = faster_kinds.get(type(module), type(module))
        return None

    swap(model, faster)
    return model
