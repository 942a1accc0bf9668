"""A long recording goes through a CTC model in overlapping windows, which are joined frame by frame."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from minasr.core.ctc_decoding import frame_log_probs
from minasr.core.types import SAMPLE_RATE
from minasr.decoding.segmentation import Piece, overlapping_windows
from minasr.decoding.words import token_texts
from minasr.models.checkpoint import Checkpoint
from minasr.options import DecodeOptions
from minasr.records import Recording
from minasr.utils import prefetch

WINDOW_SECONDS, MARGIN_SECONDS = 20, 2  # of a long recording; each margin is computed twice and used once


def parts(checkpoint: Checkpoint, recording: Recording, options: DecodeOptions) -> Iterator[Tensor]:
    """The recording's (T, V) log-probabilities, in parts that can each be searched and forgotten."""
    return _cut_between_words(_long_log_probs(checkpoint, recording, options), checkpoint.tokenizer)


def _long_log_probs(checkpoint: Checkpoint, recording: Recording, options: DecodeOptions) -> Iterator[Tensor]:
    """A long recording's frames, each exactly once and in order."""
    hop = checkpoint.model.hop
    size, margin = (seconds * SAMPLE_RATE // hop * hop for seconds in (WINDOW_SECONDS, MARGIN_SECONDS))
    kept_frames: list[slice] = []  # of each window; the rest is only context

    def windows() -> Iterator[Piece]:
        for window, start, end in overlapping_windows(recording.stream(), size, margin):
            kept_frames.append(slice(start // hop, end // hop))
            yield Piece(0, window)

    for batch in prefetch(checkpoint.family.batches(checkpoint, windows(), options)):
        for log_probs in frame_log_probs(checkpoint.model, [piece.wave for piece in batch]):
            yield log_probs[kept_frames.pop(0)]


def _cut_between_words(chunks: Iterator[Tensor], tokenizer: Any) -> Iterator[Tensor]:
    """The same frames, regrouped to end between words."""
    pending = next(chunks)
    opens_word = torch.tensor([text.startswith(" ") for text in token_texts(tokenizer, pending.shape[1])])
    for chunk in chunks:
        best = pending.argmax(dim=-1)
        is_blank = best[1:] == tokenizer.blank
        before_word = opens_word[best[1:]] & (best[1:] != best[:-1])
        places = (before_word if before_word.any() else is_blank).nonzero()
        cut = int(places[-1]) + 1 if len(places) else len(pending)
        yield pending[:cut]
        pending = torch.cat([pending[cut:], chunk])
    yield pending
