"""Encoder layers that spend nothing on padding: the clips' real frames go through end to end, as one long row.

Only attention looks across frames, so only it needs to know where each clip ends.
"""

import torch
from torch import Tensor

from minasr.models.transformer import Attention, DecoderLayer, LayerStack

SHORT_CLIP = 100  # frames: below this, attending clip by clip costs more than the padding does


class UnpaddedStack(LayerStack):
    """Its layers get the clips' lengths in place of a mask, so their attention must be `ClipByClip`."""

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:  # type: ignore[override]
        if mask is None or x.shape[1] < SHORT_CLIP:
            return super().forward(x, mask)
        real = mask[:, 0, 0]  # (B, T)
        joined = super().forward(x[real][None], real.sum(dim=1).tolist())  # (1, all real frames, D)
        return torch.zeros_like(x).index_put_((real,), joined[0])


class ClipByClip(Attention):
    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """The attention itself, for subclasses to replace."""
        return super().attend(queries, keys, values, mask)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | list[int] | None) -> Tensor:
        if not isinstance(mask, list):
            return self.mix(queries, keys, values, mask)
        clips = zip(queries.split(mask, dim=2), keys.split(mask, dim=2), values.split(mask, dim=2), strict=True)
        return torch.cat([self.mix(*clip, None) for clip in clips], dim=1)


def skip_padding(stack: LayerStack) -> None:
    """A decoder's layers are left alone: their mask hides the future, and their padding is slight."""
    if not any(isinstance(layer, DecoderLayer) for layer in stack):
        stack.__class__ = UnpaddedStack
