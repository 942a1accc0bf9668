"""The records that the parts outside the core pass to each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

# A recording of any length: each call starts again and yields it as blocks of 16 kHz mono float32.
AudioStream = Callable[[], Iterator[np.ndarray]]
Spans = list[tuple[float, float]]  # stretches of a recording, each as its start and end in seconds
Progress = Callable[[float], object]  # a callback, given the seconds of audio as they are decoded


class TrainingError(Exception):
    """A run that cannot go on. Its last checkpoint is intact."""


class Clip(NamedTuple):
    """One row of a corpus. Every reader gives these."""

    audio: str  # an absolute path; for a row in memory, only a name
    text: str = ""
    seconds: float | None = None  # only a hint for batching: the decoded length governs
    start: float = 0.0
    end: float | None = None
    speaker: str | None = None
    language: str | None = None
    source: str = ""  # the file that listed this row, and its line there
    line: int = 0
    embedded: tuple | None = None  # where in `audio` it is: a table's (column, row), or a tar's (name, offset, size)
    columns: dict[str, str] | None = None  # the row's other cells
    corpus: int = 0  # which of several corpora it came from
    channels: Sequence[int] = ()  # the channels to read, counted from 0; empty means all
    track: int | None = None  # which of a video's sound tracks to use, if not its default
    fetch: Callable[[], Any] | None = None  # for a row in memory: gives (samples, sample rate), or a file's bytes

    @property
    def where(self) -> str:
        """How messages name this row."""
        if not self.source:
            return self.audio
        if self.embedded or self.fetch:
            return f"{self.source}, row {self.line}"
        return f"{self.source}, line {self.line} ({self.audio})"


@dataclass
class Recording:
    stream: AudioStream
    seconds: float  # a hint, for sorting
    language: str | None = None
    speech: Spans | None = None  # if voice activity detection has run
    warnings: set[str] = field(default_factory=set)  # about the file, from reading it


@dataclass(frozen=True)
class Word:
    text: str
    start: float  # seconds from the start of the recording
    end: float
    confidence: float


@dataclass(frozen=True)
class Segment:
    """A sentence or a clause, as much as one subtitle holds."""

    text: str
    start: float
    end: float


class TimedWarning(NamedTuple):
    seconds: float  # from the start of the recording
    text: str

    def __str__(self) -> str:
        return f"at {self.seconds:.0f} s, {self.text}"


@dataclass
class Decoded:
    """What decoding made of some audio. Users get it as a `Transcript`."""

    text: str
    words: list[Word] = field(default_factory=list)
    language: str | None = None
    score: float | None = None  # what the search ranked by
    alternatives: list[tuple[str, float]] = field(default_factory=list)  # n-best (text, score), best first
    warnings: list[Any] = field(default_factory=list)  # each a text, or in a long recording a TimedWarning
    error: str | None = None  # set when one file in a list could not be read

    @staticmethod
    def best_of(alternatives: list[tuple[str, float]]) -> Decoded:
        text, score = alternatives[0]
        return Decoded(text, score=score, alternatives=alternatives)


Results = Iterator[tuple[int, Decoded]]  # each recording's index and its result, in the order that they finish
