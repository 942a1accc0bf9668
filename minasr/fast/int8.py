"""Dynamic quantisation of linear layers: weights are rounded to 8 bits once, and activations at each call.

Dettmers et al., 2022, "LLM.int8()", for a scale on each row and each output. Shapes: N rows, I inputs, O outputs.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from minasr.fast.kernels import PackedLinear, has_bf16, has_onednn, in_place, is_plain_gelu, top_indices

ROUNDER = 2.0**23  # adding this to a float rounds it to an integer, which is then its lowest byte
GELU_MINIMUM = -0.17
WEIGHT_ROWS = 512  # that are rounded at once
SHORTLIST = 32  # tokens whose logits are computed again in float32


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, None)


def _matmul(x: Tensor, zero_point: int, packed: Tensor, scales: Tensor, weight_zero_points: Tensor) -> Tensor:
    """(N, I) uint8 in which `zero_point` stands for 0 -> (N, O) float32, each output times its scale."""
    no_activation: tuple = ("none", [], "")
    return torch.ops.onednn.qlinear_pointwise(
        x, 1.0, zero_point, packed, scales, weight_zero_points, None, 1.0, 0, torch.float32, *no_activation
    )


@cache
def largest_weight() -> int:
    """127 or 63, whichever this CPU multiplies exactly; or 0 if the private operators do not work.

    Without the VNNI instructions, pairs of products are added in 16 bits. That overflows unless weights keep to 7 bits.
    """
    if not has_onednn():
        return 0
    x = torch.tensor([255, 0, 255, 255] * 16, dtype=torch.uint8).repeat(40, 1)
    signs = torch.tensor([[1], [-1]]).repeat(24, 64)
    for limit in (127, 63):
        weight, scales = (signs * limit).to(torch.int8), torch.ones(48)
        exact = ((x.long() - 128) @ weight.long().T).float()
        try:
            dynamic = _matmul(x, 128, _pack(weight), scales, torch.zeros(48, dtype=torch.long))
            weight_only = torch._weight_int8pack_mm(x[:1].bfloat16() - 128, weight, scales.bfloat16())
        except (AttributeError, RuntimeError, TypeError):
            return 0
        if torch.equal(dynamic, exact) and torch.allclose(weight_only.float(), exact[:1], rtol=0.01):
            return limit
    return 0


def has_vnni() -> bool:
    return largest_weight() == 127


def _rounded_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(O, I) -> int8, and each output's (O,) scale. It takes a few rows at a time, to need no second float copy."""
    integers, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    for first in range(0, len(weight), WEIGHT_ROWS):
        rows = slice(first, first + WEIGHT_ROWS)
        scales[rows] = weight[rows].abs().amax(dim=1).clamp(min=1e-12) / largest_weight()
        integers[rows] = (weight[rows] / scales[rows, None]).round_()
    return integers, scales


class Int8Linear(nn.Module):
    """A linear layer and its activation, for inference. Float32 in and out.

    `after` is the activation that its input comes from. A GELU's output is hardly ever negative, so nearly all
    256 levels go to positive values. A `stepwise` layer may be given only a few rows, as at each step of a search.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: nn.Module | None = None,
        after: nn.Module | None = None,
        stepwise: bool = True,
    ) -> None:
        super().__init__()
        self.weight, self.scales = _rounded_weight(weight.detach())
        self.packed, self.weight_zero_points = _pack(self.weight), torch.zeros(len(weight), dtype=torch.long)
        self.bias = torch.zeros(len(weight)) if bias is None else bias.detach()
        self.activation = in_place(activation) if activation else lambda y: y

        # Up to `few_rows`, a weight-only kernel is faster: it leaves the activations as floats, and reads 16 at a time.
        self.few_rows = 1_200_000 // weight.numel() if has_vnni() else 16
        self.bf16_scales = self.scales.bfloat16()
        if not stepwise or self.few_rows < 2 or weight.shape[1] % 16:  # so the unpacked weight need not be kept
            self.few_rows, self.weight = 0, torch.empty(0)

        self.after_gelu = is_plain_gelu(after)
        self.zero_point = 16 if self.after_gelu else 128  # the byte that stands for 0
        self.levels = 255 - self.zero_point  # from there to a row's peak
        self.offsets = torch.full((weight.shape[1],), ROUNDER + self.zero_point)

    def forward(self, x: Tensor) -> Tensor:
        """(..., I) -> (..., O)."""
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) <= self.few_rows:
            y = self.bias + torch._weight_int8pack_mm(rows.bfloat16().contiguous(), self.weight, self.bf16_scales)
        else:
            integers, peaks = self.quantize(rows)
            y = _matmul(integers, self.zero_point, self.packed, self.scales, self.weight_zero_points)
            torch.addcmul(self.bias, y, peaks, value=1 / self.levels, out=y)  # y * peaks / levels + bias
        return self.activation(y).view(*x.shape[:-1], -1)

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(N, I) -> uint8, and each row's (N, 1) peak. With one scale for all, a single loud frame ruins the others."""
        peaks = x.amax(dim=1, keepdim=True)
        if self.after_gelu:  # the levels below the zero point must reach down to the GELU's minimum
            peaks.clamp_(min=-GELU_MINIMUM * self.levels / self.zero_point)
        else:
            peaks.clamp_(min=x.amin(dim=1, keepdim=True).neg_()).clamp_(min=1e-12)
        # One pass scales, shifts and rounds. torch's own cast from floats to bytes takes several times as long.
        rounded = torch.addcmul(self.offsets, x, peaks.reciprocal(), value=self.levels)
        return rounded.view(torch.int32).to(torch.uint8), peaks


class ShortlistHead(nn.Module):
    """The vocabulary projection, whose 80 MB of float32 weights would be read at every step of Whisper's search.

    A pass in int8 finds the likeliest tokens, and only their logits are computed in float32. So a search chooses the
    same tokens. The other logits are slightly off, which shows in a score's later decimals.
    """

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight = plain.weight.detach()
        self.int8 = Int8Linear(self.weight, None)
        # Without VNNI, int8 is the faster only for a few rows.
        self.float32 = None if has_vnni() else PackedLinear(self.weight, None, "fp32")

    def forward(self, x: Tensor) -> Tensor:
        """(..., I) -> (..., O)."""
        rows = x.reshape(-1, x.shape[-1])
        if self.float32 and len(rows) > self.int8.few_rows:
            return self.float32(x)
        logits = self.int8(rows)
        tokens = top_indices(logits, SHORTLIST)
        weights = self.weight.index_select(0, tokens.flatten()).view(*tokens.shape, -1)  # (N, SHORTLIST, I)
        exact = (weights @ rows[:, :, None])[:, :, 0]
        return logits.scatter_(1, tokens, exact).view(*x.shape[:-1], -1)


def cpu_supports(precision: str) -> bool:
    return (precision == "bf16" and has_bf16()) or (precision == "int8" and largest_weight() > 0)


def fast_linear(
    weight: Tensor,
    bias: Tensor | None,
    precision: str,
    activation: nn.Module | None = None,
    after: nn.Module | None = None,
    stepwise: bool = True,
) -> nn.Module:
    if precision == "int8":
        return Int8Linear(weight, bias, activation, after, stepwise)
    return PackedLinear(weight, bias, precision, activation)


def joined_projections(attention: Any, precision: str, stepwise: bool = True) -> nn.Module:
    """One matmul that gives the queries, keys and values side by side."""
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    biases = [torch.zeros(part.out_features) if part.bias is None else part.bias for part in parts]
    return fast_linear(torch.cat([part.weight for part in parts]), torch.cat(biases), precision, stepwise=stepwise)
