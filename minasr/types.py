"""The records that the parts pass to each other.

Shapes: B batch, S samples, L label tokens, T output positions, D model width, V vocabulary size.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

SAMPLE_RATE = 16_000

# A recording of any length: each call starts again and yields it as blocks of 16 kHz mono float32.
AudioStream = Callable[[], Iterator["np.ndarray"]]
Runs = list[tuple[float, float]]  # stretches of a recording, each as its start and end in seconds


class UserError(Exception):
    """A mistake in the input. The message gives the cause and the cure."""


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
    embedded: tuple[str, int] | None = None  # (column, row), if `audio` is a table that holds the sound
    columns: dict[str, str] | None = None  # the row's other cells
    corpus: int = 0  # which of several corpora it came from
    channels: Sequence[int] = ()  # those to use, counted from 0; all of them if empty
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


class Batch(NamedTuple):
    """Padded clips and their labels. Lengths stay on the CPU, so reading them never waits for the GPU."""

    audio: Tensor  # (B, S)
    audio_lengths: Tensor  # (B,)
    targets: Tensor  # (B, L)
    target_lengths: Tensor  # (B,)
    progress: float = 0.0  # the share of the run that is done, for objectives that anneal
    context_lengths: Tensor | None = None  # (B,): the first of the targets that are read but not learnt
    distill: bool = (
        False  # learn the starting model's outputs on this batch, and not its labels: see training/retain.py
    )

    def to(self, device: torch.device | str) -> Batch:
        return self._replace(audio=self.audio.to(device), targets=self.targets.to(device))


@dataclass
class Output:
    """A forward pass. The loss comes as a sum and a count, so that batches of any size add up exactly."""

    loss_sum: Tensor
    count: int  # the tokens in the sum; in pre-training, the masked frames
    logits: Tensor  # (B, T, V), for each frame (CTC) or each decoder position
    hidden_states: Tensor  # (B, T, D): the last layer's output, which the logits are computed from
    lengths: Tensor  # (B,): how many of the T positions are not padding
    encoder_states: Tensor | None = None  # (B, frames, D), from an encoder-decoder
    metric_sums: dict[str, Tensor] = field(default_factory=dict)  # other figures to divide by `count`

    @property
    def loss(self) -> Tensor:
        """The mean loss of a token."""
        return self.loss_sum / max(self.count, 1)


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


@dataclass
class Transcript:
    text: str
    words: list[Word] = field(default_factory=list)
    language: str | None = None
    score: float | None = None  # what the search ranked by
    alternatives: list[tuple[str, float]] = field(default_factory=list)  # n-best (text, score), best first
    warnings: list[str] = field(default_factory=list)
    error: str | None = None  # set when one file in a list could not be read


@dataclass(frozen=True)
class DecodeOptions:
    beam: int = 1
    nbest: int = 1
    length_penalty: float = 1.0
    language: str | None = None
    task: str | None = None
    prompt: str | None = None
    hotwords: Sequence[str] = ()
    hotword_weight: float = 1.0
    lm: str | None = None
    lm_weight: float = 0.5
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
        if not (self.lm_weight >= 0 and self.hotword_weight >= 0):
            raise UserError("--lm-weight and --hotword-weight must be 0 or more.")
        if self.long_form not in ("auto", "pauses", "timestamps"):
            raise UserError(f"--long-form must be auto, pauses or timestamps, not {self.long_form!r}.")

    def refuse(self, model: str, *names: str) -> None:
        """Raise if one of these options is set."""
        for name in names:
            if getattr(self, name):
                raise UserError(f"--{name} does not apply to a {model} model. Leave it out.")

    def warn_unused(self, why: str, *names: str) -> None:
        """Warn if one of these options is not at its default."""
        for name in names:
            if getattr(self, name) != getattr(DecodeOptions, name):
                logging.getLogger("minasr").warning("--%s has no effect %s.", name.replace("_", "-"), why)


class Tokenizer(Protocol):
    """What decoding needs of an encoder-decoder's tokenizer."""

    end: int  # the token that ends a transcript

    def decode(self, ids: Sequence[int]) -> str: ...
