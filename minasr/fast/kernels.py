"""Matmuls on this CPU's fastest back end.

`F.linear` goes to MKL, which leaves AVX-512 unused on AMD's processors, and is slow on a few rows everywhere.
torch also ships oneDNN, which can pack a weight once and fuse an activation. Its operators are private, so they
are tried before they are trusted.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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

    `precision` is "fp32", "bf16", "plain" for `F.linear`, or "shared" for float32 without a packed copy.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, precision: str, activation: nn.Module | None = None):
        super().__init__()
        self.precision = precision if has_onednn() else "plain"
        # With only AVX2, a fused GELU makes the whole matmul a third slower.
        self.fused = is_plain_gelu(activation) and self.precision in ("fp32", "bf16") and has_avx512()
        self.activation = nn.Identity() if self.fused or activation is None else in_place(activation)
        weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        if self.precision in ("plain", "shared"):
            self.weight, self.dtype = weight, torch.float32
        else:
            self.dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
            self.weight = _packed(weight.to(self.dtype))

    def forward(self, x: Tensor) -> Tensor:
        if self.precision == "plain" or (self.precision == "shared" and not mkl_is_slow()):
            return self.activation(F.linear(x, self.weight, self.bias))
        return self.activation(onednn_linear(x.to(self.dtype), self.weight, self.bias, self.fused).float())
