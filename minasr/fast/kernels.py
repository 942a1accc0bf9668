"""Matmuls and convolutions on this CPU's fastest back end.

`F.linear` goes to MKL, which leaves AVX-512 unused on AMD's processors, and is slow on a few rows everywhere.
torch also ships oneDNN, which can fuse an activation and pack a weight, that is, reorder it once into the layout that
its kernel reads. Its operators are private to torch, so each is tested on a small input before it is used.

Shapes: B batch, C channels, T frames, V vocabulary size.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMALL_MATMUL = 3e7  # multiplications: too few to repay compiling a kernel for their shape


def cpu_features() -> dict[str, Any]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    activation: tuple = ("gelu", [], "none") if gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, *activation)


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)


@cache
def has_onednn() -> bool:
    x, weight = torch.linspace(-1, 1, 64).view(4, 16), torch.linspace(-1, 1, 128).view(8, 16)
    try:
        result = onednn_linear(x, _packed(weight), weight[:, 0].contiguous(), gelu=True)
    except (AttributeError, RuntimeError, TypeError):
        return False
    correct = torch.allclose(result, F.gelu(F.linear(x, weight, weight[:, 0])), atol=1e-4)
    return correct and cpu_features().get("architecture") == "x86_64"


@cache
def has_bf16() -> bool:
    if not has_onednn() or not any(map(cpu_features().get, ("avx512_bf16", "amx_bf16"))):
        return False
    ones = torch.ones(16, 16, dtype=torch.bfloat16)
    try:
        onednn_linear(ones, _packed(ones))
    except RuntimeError:  # ONEDNN_MAX_CPU_ISA can forbid oneDNN the CPU's instructions
        return False
    return True


def has_avx512() -> bool:
    return bool(cpu_features().get("avx512_f"))


def mkl_is_slow() -> bool:
    """Decided by the kind of CPU and not by timing, so that a resumed run takes the same path."""
    return has_onednn() and has_avx512() and "intel" not in cpu_features().get("cpu_name", "").lower()


def is_plain_gelu(activation: nn.Module | None) -> bool:
    return type(activation) is nn.GELU and activation.approximate == "none"


def in_place(activation: nn.Module) -> Callable[[Tensor], Tensor]:
    """For inference: the same function, which may overwrite its input."""
    return (lambda x: torch.ops.aten.gelu_(x.detach())) if is_plain_gelu(activation) else activation


class PackedLinear(nn.Module):
    """A linear layer and its activation, for inference. Float32 in and out, whatever the precision inside.

    `precision` is "fp32" or "bf16" for oneDNN, or "unpacked" for `F.linear` in float32.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, precision: str, activation: nn.Module | None = None):
        super().__init__()
        self.packed = precision != "unpacked" and has_onednn()
        # With only AVX2, a fused GELU makes the whole matmul a third slower.
        self.fused = self.packed and is_plain_gelu(activation) and has_avx512()
        self.activation = nn.Identity() if self.fused or activation is None else in_place(activation)
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.weight = _packed(weight.detach().to(self.dtype)) if self.packed else weight.detach()
        self.bias = None if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        if not self.packed:
            return self.activation(F.linear(x, self.weight, self.bias))
        return self.activation(onednn_linear(x.to(self.dtype), self.weight, self.bias, self.fused).float())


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
    """A linear layer on oneDNN with no packed copy of its weight, so it takes no more memory and can be trained."""

    def __init__(self, plain: nn.Linear | nn.Conv1d) -> None:
        """A convolution must be one frame wide."""
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, x: Tensor) -> Tensor:
        rows, weight = x.reshape(-1, x.shape[-1]).contiguous(), self.weight.flatten(1)
        if len(rows) * weight.numel() < SMALL_MATMUL:
            return F.linear(x, weight, self.bias)
        return _OneDnnMatmul.apply(rows, weight, self.bias).view(*x.shape[:-1], -1)


def conv1d_channels_last(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, groups: int
) -> Tensor:
    """`F.conv1d` for a (B, C, T) view of memory laid out as (B, T, C), without copying it to and fro."""
    weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    x = x.transpose(1, 2)
    x = F.pad(x, (0, 0, padding, padding)) if padding else x  # oneDNN compiles a kernel for each padded position
    return F.conv2d(x.contiguous()[:, None].permute(0, 3, 1, 2), weight, bias, (1, stride), groups=groups)[:, :, 0]


class ChannelsLastConv(nn.Module):
    def __init__(self, plain: nn.Conv1d) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias
        self.stride, self.padding, self.groups = plain.stride[0], int(plain.padding[0]), plain.groups

    def forward(self, x: Tensor) -> Tensor:
        return conv1d_channels_last(x, self.weight, self.bias, self.stride, self.padding, self.groups)


def top_indices(x: Tensor, count: int, columns: int = 512) -> Tensor:
    """As `x.topk(count).indices` for (rows, V), but a CPU ranks only a small part of each row."""
    if x.shape[1] < 32 * columns or count > columns // 8 or not x.is_cpu:
        return x.topk(count).indices
    # Folded into a table, the best values lie in the columns with the best maxima, or in the rest that did not fit.
    whole = x.shape[1] - x.shape[1] % columns
    best_columns = x[:, :whole].unflatten(1, (-1, columns)).amax(dim=1).topk(count).indices
    inside = (best_columns[:, :, None] + torch.arange(0, whole, columns)).flatten(1)
    indices = torch.cat([inside, torch.arange(whole, x.shape[1]).expand(len(x), -1)], dim=1)
    return indices.gather(1, x.gather(1, indices).topk(count).indices)
