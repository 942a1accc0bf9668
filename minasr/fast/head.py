"""The vocabulary projection, which takes as long as reading its 80 MB of weights does, at every step of a search.

Shapes: N rows, D model width, V vocabulary size.
"""

from torch import Tensor, nn

from minasr.decoding.token_search import top_indices
from minasr.fast.int8 import Int8Linear, has_vnni
from minasr.fast.kernels import PackedLinear

SHORTLIST = 32
SMALLEST_VOCABULARY = 20_000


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
