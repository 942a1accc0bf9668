"""Padding and the masks that hide it; and SpecAugment, which hides parts of the input on purpose.

SpecAugment: Park et al., 2019, "SpecAugment: A Simple Data Augmentation Method for Automatic Speech Recognition".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def pad(rows: Sequence[Any], dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Sequences -> (B, longest) padded with zeros, and their (B,) lengths."""
    padded = pad_sequence([torch.as_tensor(row, dtype=dtype) for row in rows], batch_first=True)
    return padded, torch.tensor([len(row) for row in rows])


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that does not wait for a CUDA device. On MPS, such a copy can read memory that has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def valid_mask(lengths: Tensor, padded: Tensor) -> Tensor:
    """(B,) lengths of a (B, T, ...) tensor -> (B, T), true where it is not padding."""
    positions = torch.arange(padded.shape[1], device=padded.device)
    return positions < to_device(lengths, padded.device)[:, None]


def has_padding(lengths: Tensor, width: int) -> bool:
    """If not, masks can be skipped. An exported graph keeps them, since it must serve inputs of every length."""
    return torch.compiler.is_exporting() or int(lengths.min()) < width


def zero_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """(B, T, C) with zeros past each length, which is what a convolution sees beyond a clip on its own."""
    if not has_padding(lengths, x.shape[1]):
        return x
    return x.masked_fill(~valid_mask(lengths, x)[..., None], 0)


def attention_mask(lengths: Tensor, keys: Tensor) -> Tensor | None:
    """(B, 1, 1, T), true on keys that may be attended to. None if all may, which allows faster kernels."""
    if not has_padding(lengths, keys.shape[1]):
        return None
    return valid_mask(lengths.clamp(min=1), keys)[:, None, None, :]  # an empty row would divide 0 by 0


def random_spans(lengths: Tensor, width: int, share: float, span: int, min_spans: int = 0) -> Tensor:
    """(B, width) on the CPU, true inside spans of `span` positions that cover up to `share` of each row.

    Starts are distinct but spans may overlap. A short row gets fewer spans, or none.
    """
    mask = torch.zeros(len(lengths), width, dtype=torch.bool)
    rounding = float(torch.rand(()))  # rounds up or down at random, so that the mean is right
    for row, length in enumerate(lengths.tolist()):
        fewest = min(min_spans, length // (2 * span))  # cap the minimum number of spans at half of the clip
        count = max(int(share * length / span + rounding), fewest)
        starts = torch.randperm(max(length - span + 1, 0))[:count]
        mask[row, (starts[:, None] + torch.arange(span)).flatten()] = True
    return mask


@dataclass(kw_only=True)
class SpecAugmentConfig:
    """Names and defaults are Hugging Face's."""

    apply_spec_augment: bool = False
    mask_time_prob: float = 0.05
    mask_time_length: int = 10
    mask_time_min_masks: int = 2
    mask_feature_prob: float = 0.0
    mask_feature_length: int = 10
    mask_feature_min_masks: int = 0


def spec_augment(x: Tensor, lengths: Tensor, config: SpecAugmentConfig, fill: Tensor | float = 0.0) -> Tensor:
    """(B, T, C) with spans of time set to `fill`, and spans of channels set to zero."""
    batch, frames, channels = x.shape
    if config.mask_time_prob > 0:
        settings = config.mask_time_prob, config.mask_time_length, config.mask_time_min_masks
        masked = random_spans(lengths, frames, *settings)  # (B, T)
        x = torch.where(to_device(masked, x.device)[:, :, None], fill, x)
    if config.mask_feature_prob > 0:
        settings = config.mask_feature_prob, config.mask_feature_length, config.mask_feature_min_masks
        masked = random_spans(torch.full((batch,), channels), channels, *settings)  # (B, C)
        x = x.masked_fill(to_device(masked, x.device)[:, None, :], 0)
    return x
