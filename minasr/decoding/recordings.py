"""Recordings of any length, and batches of them for decoding."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from minasr.types import SAMPLE_RATE, AudioStream, Runs
from minasr.utils import prefetch

Progress = Callable[[float], object]  # is told the seconds of audio as they are done


@dataclass
class Recording:
    stream: AudioStream
    seconds: float  # a hint, for sorting
    language: str | None = None
    speech: Runs | None = None  # if voice activity detection has run
    warnings: set[str] = field(default_factory=set)  # about the file, from reading it


class Piece(NamedTuple):
    """Audio that fits one forward pass: a short recording, or a segment of a long one."""

    recording: int  # its index
    wave: np.ndarray
    start: float = 0.0  # in seconds


def in_batches(pieces: Iterable[Piece], cost: Callable[[float], float], budget: float) -> Iterator[list[Piece]]:
    """Group a stream by padded cost. Audio for the next batch is read while the model runs."""

    def batches() -> Iterator[list[Piece]]:
        batch, max_cost = list[Piece](), 0.0
        for piece in pieces:
            own_cost = max(cost(len(piece.wave) / SAMPLE_RATE), 0.1)
            if batch and (len(batch) + 1) * max(max_cost, own_cost) > budget:
                yield batch
                batch, max_cost = [], 0.0
            batch.append(piece)
            max_cost = max(max_cost, own_cost)
        if batch:
            yield batch

    return prefetch(batches())
