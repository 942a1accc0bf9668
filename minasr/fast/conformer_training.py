"""Parts with which a Conformer trains faster on a CPU. They share the plain parts' parameters.

Shapes: B batch, T frames, D model width, H heads, K kernel size.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.fast.convolutions import conv1d_channels_last
from minasr.fast.replace import take_parts
from minasr.models import w2v_bert as w2v_bert
from minasr.models.conformer import PointwiseConv
from minasr.models.surgery import replace_modules

NARROWEST_BF16 = 256  # narrower layers do too little arithmetic to repay rounding their inputs
ROWS_MULTIPLE = 32  # oneDNN compiles a kernel for each new shape, so there should be few


class Bf16Linear(nn.Module):
    """Multiplies in bf16, as AMP does on a GPU. Its weights, their gradients and its output are float32."""

    def __init__(self, plain: nn.Linear | PointwiseConv) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).bfloat16()
        padded = F.pad(rows, (0, 0, 0, -len(rows) % ROWS_MULTIPLE))
        y = F.linear(padded, self.weight.flatten(1).bfloat16())[: len(rows)].float().view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class HeadwiseAttention(w2v_bert.SelfAttention):
    """One head of one clip at a time, so that its (T, T) scores stay in the cache. The matmuls are in bf16."""

    def __init__(self, plain: w2v_bert.SelfAttention) -> None:
        take_parts(self, plain)
        self.heads, self.scale, self.back, self.ahead = plain.heads, plain.scale, plain.back, plain.ahead

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        assert self.distance_embedding is not None
        queries, keys, values = self.project(F.pad(x, (0, 0, 0, -x.shape[1] % ROWS_MULTIPLE)))
        queries, distances = queries * self.scale, self.distances(queries)
        by_distance = queries @ self.distance_embedding.weight.T  # (B, H, T, distances)
        by_distance = F.pad(by_distance, (0, 1), value=-torch.inf)  # one more, which the padding's keys pick
        mixed = []
        parts = queries.bfloat16(), keys.bfloat16(), values.bfloat16(), by_distance
        for length, *clip in zip(lengths.tolist(), *parts, strict=True):
            picks = distances.clone()
            picks[:, max(length, 1) :] = by_distance.shape[-1] - 1
            for q, k, v, scores in zip(*clip, strict=True):
                weights = self.dropout((scores.gather(1, picks) + q @ k.T).softmax(dim=1))
                mixed.append(weights.bfloat16() @ v)
        joined = torch.stack(mixed).view(queries.shape).transpose(1, 2).flatten(2)
        return self.linear_out(joined[:, : x.shape[1]].float())


class _DepthwiseConv(torch.autograd.Function):
    """oneDNN takes five times as long over the weight's gradient as K plain products do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        """(B, D, T + K - 1) and (D, 1, K) -> (B, D, T)."""
        ctx.save_for_backward(x, weight)
        return conv1d_channels_last(x, weight, None, 1, 0, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), frames = ctx.saved_tensors, gradient.shape[2]
        gradient, kernel = gradient.mT.contiguous(), weight.shape[2]  # (B, T, D)
        padded = F.pad(gradient, (0, 0, kernel - 1, kernel - 1))
        for_x = conv1d_channels_last(padded.mT, weight.flip(2), None, 1, 0, len(weight))
        if not ctx.needs_input_grad[1]:
            return for_x, None
        taps = [(x.mT[:, tap : tap + frames] * gradient).sum(dim=(0, 1)) for tap in range(kernel)]
        return for_x, torch.stack(taps, dim=1)[:, None]


class TrainedDepthwiseConv(nn.Module):
    def __init__(self, plain: nn.Conv1d) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, x: Tensor) -> Tensor:
        y = _DepthwiseConv.apply(x, self.weight)
        return y if self.bias is None else y + self.bias[:, None]


def in_bf16(module: nn.Module) -> nn.Module | None:
    """What takes the place of a wide part, if anything does."""
    if isinstance(module, nn.Linear | PointwiseConv) and min(module.weight.shape[:2]) >= NARROWEST_BF16:
        return Bf16Linear(module)
    if type(module) is not w2v_bert.SelfAttention or module.distance_embedding is None:
        return None
    if module.heads * module.distance_embedding.embedding_dim < NARROWEST_BF16:
        return None
    attention = HeadwiseAttention(module)
    replace_modules(attention, in_bf16)
    return attention
