"""Recordings of any length, and batches of them for decoding."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minasr.data import audio
from minasr.data.formats.folders import walk
from minasr.types import SAMPLE_RATE, AudioStream, Runs, UserError

Progress = Callable[[float], object]  # is told the seconds of audio as they are done


@dataclass
class Recording:
    stream: AudioStream
    seconds: float  # a hint, for sorting
    language: str | None = None
    speech: Runs | None = None  # if voice activity detection has run
    warnings: set[str] = field(default_factory=set)  # about the file, from reading it


def audio_files(paths: Iterable[str | os.PathLike]) -> list[Path]:
    """The files named, with each folder replaced by the recordings below it."""
    files = []
    for path in map(Path, paths):
        if not path.is_dir():
            files.append(path)
        elif found := [file for file in walk(path) if file.suffix.lower() in audio.AUDIO_SUFFIXES]:
            files += found
        else:
            raise UserError(f"{path} has no audio files in it. Check the path.")
    return files


def as_recording(
    source: Any, sample_rate: int | None, channel: int | None = None, track: int | None = None
) -> Recording:
    clip = audio.as_clip(source, sample_rate, channel, track)

    def stream() -> Iterator[np.ndarray]:
        try:
            yield from audio.stream(clip)
        except audio.CutShortError as error:  # a part is better than nothing, unless it is trained on or scored
            recording.warnings.add(error.reason)

    recording = Recording(stream, 0.0)
    with suppress(UserError):  # decoding meets the same fault, and reports it
        recording.seconds = audio.header_seconds(clip)
    return recording


class Piece(NamedTuple):
    """Audio that fits one forward pass: a short recording, or a segment of a long one."""

    recording: int  # its index
    wave: np.ndarray
    start: float = 0.0  # in seconds


def in_batches(pieces: Iterable[Piece], cost: Callable[[float], float], budget: float) -> Iterator[list[Piece]]:
    """Group a stream by padded cost."""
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
