"""Encoder layers that spend nothing on padding: the clips' real frames go through end to end, as one long row.

Only attention looks across frames, so only it needs to know where each clip ends.
"""

import torch
from torch import Tensor, nn

from minasr.core.layers import Attention, DecoderLayer, LayerStack
from minasr.fast.replace import take_parts

SHORT_CLIP = 100  # frames: below this, attending clip by clip costs more than the padding does


class UnpaddedStack(LayerStack):
    """Its layers get the clips' lengths in place of a mask."""

    def forward(self, x: Tensor, mask: Tensor | None, states: list[Tensor] | None = None) -> Tensor:  # type: ignore[override]
        if mask is None or x.shape[1] < SHORT_CLIP:
            return super().forward(x, mask, states=states)
        real = mask[:, 0, 0]  # (B, T)

        def padded(joined: Tensor) -> Tensor:
            """(1, all real frames, D) -> (B, T, D)."""
            return torch.zeros_like(x).index_put_((real,), joined[0])

        output = super().forward(x[real][None], real.sum(dim=1).tolist(), states=states)
        if states:
            states[:] = map(padded, states)
        return padded(output)


class UnpaddedAttention(Attention):
    """Attention that also takes a list of lengths as its mask."""

    def __init__(self, plain: Attention) -> None:
        take_parts(self, plain)
        self.heads = plain.heads

    def kernel(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        """The attention itself, for subclasses to replace."""
        return super().attend(queries, keys, values, mask, causal)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | list[int] | None, causal: bool = False
    ) -> Tensor:
        if not isinstance(mask, list):
            return self.kernel(queries, keys, values, mask, causal)
        clips = zip(queries.split(mask, dim=2), keys.split(mask, dim=2), values.split(mask, dim=2), strict=True)
        return torch.cat([self.kernel(*clip, None, causal) for clip in clips], dim=1)


def without_padding(stack: LayerStack) -> nn.Module:
    """A decoder's layers are left alone, since their padding is slight; so are those with another kind of attention."""
    attentions = [module for module in stack.modules() if isinstance(module, Attention)]
    suitable = all(isinstance(attention, UnpaddedAttention) for attention in attentions)
    if not suitable or not attentions or isinstance(stack[0], DecoderLayer):
        return stack
    unpadded = UnpaddedStack(stack, stack.layerdrop)
    unpadded.checkpointing = stack.checkpointing
    return unpadded
