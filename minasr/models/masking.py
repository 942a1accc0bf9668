"""Masks: those that hide padding, and the random spans that training hides on purpose."""

from dataclasses import dataclass

import torch
from torch import Tensor


def valid_mask(lengths: Tensor, padded: Tensor) -> Tensor:
    """(B,) lengths of a (B, T, ...) tensor -> (B, T), true on the real positions."""
    positions = torch.arange(padded.shape[1], device=padded.device)
    return positions < lengths.to(padded.device, non_blocking=True)[:, None]


def zero_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """(B, T, C) with zeros past each length, which is what a convolution sees beyond a clip on its own."""
    if int(lengths.min()) >= x.shape[1]:
        return x
    return x.masked_fill(~valid_mask(lengths, x)[..., None], 0)


def attention_mask(lengths: Tensor, keys: Tensor) -> Tensor | None:
    """(B, 1, 1, T), true on keys that may be attended to. None if all may, which allows faster kernels."""
    if int(lengths.min()) >= keys.shape[1]:
        return None
    return valid_mask(lengths.clamp(min=1), keys)[:, None, None, :]  # an empty row would divide 0 by 0


def random_spans(lengths: Tensor, width: int, share: float, span: int, min_spans: int = 0) -> Tensor:
    """(B, width) on the CPU, true inside spans of `span` positions that cover up to `share` of each row.

    Starts are distinct but spans may overlap. A short row gets fewer spans, or none.
    """
    mask = torch.zeros(len(lengths), width, dtype=torch.bool)
    rounding = float(torch.rand(()))
    for row, length in enumerate(lengths.tolist()):
        # The minimum yields where it would hide over half of a clip, since no label can be learnt from that.
        count = max(int(share * length / span + rounding), min(min_spans, length // (2 * span)))
        starts = torch.randperm(max(length - span + 1, 0))[:count]
        mask[row, (starts[:, None] + torch.arange(span)).flatten()] = True
    return mask


@dataclass(kw_only=True)
class SpanMasking:
    """The masking settings, with the names and defaults that Hugging Face configs give them."""

    mask_time_prob: float = 0.05
    mask_time_length: int = 10
    mask_time_min_masks: int = 2
    mask_feature_prob: float = 0.0
    mask_feature_length: int = 10
    mask_feature_min_masks: int = 0

    def mask_spans(self, x: Tensor, lengths: Tensor, filler: Tensor | float = 0.0) -> Tensor:
        """SpecAugment on (B, T, C): spans of time become `filler`, and spans of channels become zero."""
        batch, frames, channels = x.shape
        if self.mask_time_prob > 0:
            settings = self.mask_time_prob, self.mask_time_length, self.mask_time_min_masks
            hidden = random_spans(lengths, frames, *settings).to(x.device, non_blocking=True)
            x = torch.where(hidden[:, :, None], filler, x)
        if self.mask_feature_prob > 0:
            settings = self.mask_feature_prob, self.mask_feature_length, self.mask_feature_min_masks
            hidden = random_spans(torch.full((batch,), channels), channels, *settings)
            x = x.masked_fill(hidden.to(x.device, non_blocking=True)[:, None, :], 0)
        return x
