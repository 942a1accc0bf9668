"""Linear layers in 8-bit integers: weights are rounded once, and activations at each call.

Dettmers et al., 2022, "LLM.int8()", for a scale on each row and each output. Shapes: N rows, I inputs, O outputs.
"""

from functools import cache

import torch
from torch import Tensor, nn

from minasr.fast.kernels import PackedLinear, has_bf16, has_onednn, in_place, is_plain_gelu

ROUNDER = 2.0**23  # adding this to a float rounds it to an integer, which is then its lowest byte
GELU_MINIMUM = -0.17


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, None)


def _matmul(x: Tensor, zero: int, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """(N, I) uint8 in which `zero` stands for 0 -> (N, O) float32, each output times its scale."""
    no_activation: tuple = ("none", [], "")
    return torch.ops.onednn.qlinear_pointwise(
        x, 1.0, zero, packed, scales, zeros, None, 1.0, 0, torch.float32, *no_activation
    )


@cache
def largest_weight() -> int:
    """127 or 63, whichever this CPU multiplies exactly; or 0 if the private operators do not work.

    Without VNNI, pairs of products are added in 16 bits, which overflows silently unless one side keeps to 7.
    """
    if not has_onednn():
        return 0
    x = torch.tensor([255, 0, 255, 255] * 16, dtype=torch.uint8).repeat(40, 1)
    signs = torch.tensor([[1], [-1]]).repeat(24, 64)
    for limit in (127, 63):
        weight, scales = (signs * limit).to(torch.int8), torch.ones(48)
        exact = ((x.long() - 128) @ weight.long().T).float()
        try:
            rounded = _matmul(x, 128, _pack(weight), scales, scales.long() - 1)
            few = torch._weight_int8pack_mm(x[:1].bfloat16() - 128, weight, scales.bfloat16())
        except (AttributeError, RuntimeError, TypeError):
            return 0
        if torch.equal(rounded, exact) and torch.allclose(few.float(), exact[:1], rtol=0.01):
            return limit
    return 0


def has_vnni() -> bool:
    return largest_weight() == 127


class Int8Linear(nn.Module):
    """A linear layer and its activation, for inference. Float32 in and out.

    `after` is the activation that its input comes from. A GELU's output is hardly ever negative, which gains a bit.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None = None, after: nn.Module | None = None
    ) -> None:
        super().__init__()
        weight = weight.detach()
        self.scales = weight.abs().amax(dim=1).clamp(min=1e-12) / largest_weight()  # (O,)
        self.weight = (weight / self.scales[:, None]).round_().to(torch.int8)
        self.packed, self.zeros = _pack(self.weight), torch.zeros(len(weight), dtype=torch.long)
        # For few rows, a kernel that leaves the activations as floats is the faster. It takes 16 inputs at a time.
        self.few_rows = (1_200_000 // weight.numel() if has_vnni() else 16) * (weight.shape[1] % 16 == 0)
        if self.few_rows < 2:  # which is not worth a second copy
            self.few_rows, self.weight = 0, torch.empty(0)
        self.short_scales = self.scales.bfloat16()
        self.bias = torch.zeros(len(weight)) if bias is None else bias.detach()
        self.activation = in_place(activation) if activation else lambda y: y
        self.after_gelu = is_plain_gelu(after)
        self.zero = 16 if self.after_gelu else 128  # the byte that stands for 0
        self.steps = 255 - self.zero  # from there to a row's peak
        self.offsets = torch.full((weight.shape[1],), ROUNDER + self.zero)

    def forward(self, x: Tensor) -> Tensor:
        """(..., I) -> (..., O)."""
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) <= self.few_rows:
            y = self.bias + torch._weight_int8pack_mm(rows.bfloat16().contiguous(), self.weight, self.short_scales)
        else:
            integers, peaks = self.quantized(rows)
            y = _matmul(integers, self.zero, self.packed, self.scales, self.zeros)
            torch.addcmul(self.bias, y, peaks, value=1 / self.steps, out=y)
        return self.activation(y).view(*x.shape[:-1], -1)

    def quantized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(N, I) -> uint8, and each row's (N, 1) peak. With one scale for all, a single loud frame ruins the others."""
        peaks = x.amax(dim=1, keepdim=True)
        if self.after_gelu:
            peaks.clamp_(min=-GELU_MINIMUM * self.steps / self.zero)
        else:
            peaks.clamp_(min=x.amin(dim=1, keepdim=True).neg_()).clamp_(min=1e-12)
        # One pass scales, shifts and rounds. torch's own cast from floats to bytes takes several times as long.
        rounded = torch.addcmul(self.offsets, x, peaks.reciprocal(), value=self.steps)
        return rounded.view(torch.int32).to(torch.uint8), peaks


def cpu_supports(precision: str) -> bool:
    return (precision == "bf16" and has_bf16()) or (precision == "int8" and largest_weight() > 0)


def fast_linear(
    weight: Tensor,
    bias: Tensor | None,
    precision: str,
    activation: nn.Module | None = None,
    after: nn.Module | None = None,
) -> nn.Module:
    if precision == "int8":
        return Int8Linear(weight, bias, activation, after)
    return PackedLinear(weight, bias, precision, activation)
