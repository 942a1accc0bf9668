"""The records that the parts outside the core pass to each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minasr.core.types import UserError

# A recording of any length: each call starts again and yields it as blocks of 16 kHz mono float32.
AudioStream = Callable[[], Iterator[np.ndarray]]
Spans = list[tuple[float, float]]  # stretches of a recording, each as its start and end in seconds
Progress = Callable[[float], object]  # is told the seconds of audio as they are done


class TrainingError(Exception):
    """A run that cannot go on. Its last checkpoint is intact."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_flags(names: Iterable[str], what: str) -> None:
    """For settings without which the result would be another than the user asked for. See also `warn_no_effect`."""
    for name in names:
        raise UserError(f"{flag(name)} does not apply to {what}. Leave it out.")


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


@dataclass(frozen=True)
class DecodeOptions:
    beam: int = 1
    nbest: int = 1
    length_penalty: float | None = None  # 1, or 0 with a language model or hotwords
    language: str | None = None
    task: str | None = None
    prompt: str | None = None
    hotwords: Sequence[str] = ()
    hotword_weight: float = 1.0
    lm: str | None = None
    lm_weight: float | None = None  # these two default to the language model's own
    lm_bonus: float | None = None
    long_form: str = "auto"
    batch_seconds: float | None = None
    words: bool = False
    guards: bool = False  # for short clips too: voice activity detection, and temperature fallback
    vad: bool = True  # off, even a long recording is decoded whole

    def __post_init__(self) -> None:
        if not 1 <= self.beam <= 1000:
            raise UserError(f"--beam must be from 1 to 1000, not {self.beam}.")
        if not 1 <= self.nbest <= self.beam:
            raise UserError(f"--nbest must be from 1 to --beam ({self.beam}), not {self.nbest}.")
        if self.batch_seconds is not None and not self.batch_seconds > 0:
            raise UserError(f"--batch-seconds must be above 0, not {self.batch_seconds}.")
        if not (0 <= (self.lm_weight or 0) < math.inf and 0 <= self.hotword_weight < math.inf):
            raise UserError("--lm-weight and --hotword-weight must be 0 or more.")
        if not math.isfinite(self.lm_bonus or 0):
            raise UserError(f"--lm-bonus must be a number, not {self.lm_bonus}.")
        if self.long_form not in ("auto", "pauses", "timestamps"):
            raise UserError(f"--long-form must be auto, pauses or timestamps, not {self.long_form!r}.")

    def refuse(self, model: str, *names: str) -> None:
        """Raise if one of these options is set."""
        refuse_flags([name for name in names if getattr(self, name)], f"a {model} model")

    def given(self, *names: str) -> list[str]:
        """Those of these options that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(DecodeOptions, name)]
