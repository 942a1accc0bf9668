"""The vocabulary projection, whose 80 MB of float32 weights would be read at every step of a search.

Shapes: N rows, D model width, V vocabulary size.
"""

import torch
from torch import Tensor, nn

from minasr.decoding.seq2seq import top_indices
from minasr.fast.int8 import Int8Linear, has_vnni
from minasr.fast.kernels import PackedLinear, has_onednn

SHORTLIST = 32
SMALLEST_VOCABULARY = 20_000


class HalfStoredHead(nn.Module):
    """Whisper was published in float16, so its weights fit that exactly and take half as long to read.

    The arithmetic is still float32's. The operator is private to torch, so `suits` tries it first.
    """

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(plain.weight.detach(), None)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)

    @staticmethod
    def suits(plain: nn.Linear) -> bool:
        try:
            torch.ops.quantized.linear_prepack_fp16(torch.ones(1, 1), None)
        except (AttributeError, RuntimeError):
            return False
        return has_onednn() and all(torch.equal(rows, rows.half().float()) for rows in plain.weight.split(1024))


class ShortlistHead(nn.Module):
    """A pass in int8 finds the likeliest tokens, and only their logits are computed in float32.

    So a search chooses the same tokens. The other logits are slightly off, which shows in a score's later decimals.
    """

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight = plain.weight.detach()
        self.rough = Int8Linear(self.weight, None)
        # Without VNNI, int8 is the faster only for a few rows.
        self.exact = None if has_vnni() else PackedLinear(self.weight, None, "fp32")

    def forward(self, x: Tensor) -> Tensor:
        """(..., D) -> (..., V)."""
        rows = x.reshape(-1, x.shape[-1])
        if self.exact and len(rows) > self.rough.few_rows:
            return self.exact(x)
        logits = self.rough(rows)
        tokens = top_indices(logits, SHORTLIST)
        exact = (self.weight.index_select(0, tokens.flatten()).view(*tokens.shape, -1) @ rows[:, :, None])[:, :, 0]
        return logits.scatter_(1, tokens, exact).view(*x.shape[:-1], -1)
