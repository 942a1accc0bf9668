"""Open a recording of any length, and cut it as it streams by, so that memory does not grow with it."""

import os
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data import audio
from minasr.data.formats.folders import walk
from minasr.records import Clip, Recording, Spans

FRAME = SAMPLE_RATE // 100
PAUSE_FRAMES = 20  # 0.2 s: longer than the silence inside a word
PAUSE_DEPTH = 10 ** (-30 / 10)  # 30 dB below the loudest speech nearby
LATE_BONUS = 1.0  # dB a second in favour of a later cut: a longer piece has more context, and costs Whisper no more


@dataclass
class Piece:
    """Audio that fits one forward pass: a short recording, or a segment of a long one."""

    recording: int  # its index
    wave: np.ndarray
    language: str | None = None
    language_is_guess: bool = False  # so that a model which is sure of another language may use that
    start: float = 0.0  # in the recording, in seconds
    speech: Spans = field(default_factory=list)  # as the voice detector found it, counted from the piece's start

    @property
    def seconds(self) -> float:
        return len(self.wave) / SAMPLE_RATE


def audio_files(paths: Iterable[str | os.PathLike]) -> list[Path]:
    """The files named, with each folder replaced by the recordings below it."""
    files = []
    for name in paths:
        if not os.fspath(name):  # as from a shell variable that is not set. It would mean the current folder.
            raise UserError("A path is empty. Name a recording or a folder.")
        path = Path(name)
        if not path.is_dir():
            files.append(path)
        elif found := [file for file in walk(path) if file.suffix.lower() in audio.AUDIO_SUFFIXES]:
            files += found
        else:
            raise UserError(f"{path} has no audio files in it. Check the path.")
    return files


def recording_of(clip: Clip) -> Recording:
    """For a row of a corpus."""
    return Recording(partial(audio.stream, clip), clip.seconds or 0.0, clip.language)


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
    with suppress(UserError):  # decoding meets the same error, and reports it
        recording.seconds = audio.header_seconds(clip)
    return recording


class StreamReader:
    """Random access to a stream of blocks, for a caller that only ever moves forward."""

    def __init__(self, blocks: Iterator[np.ndarray]) -> None:
        self.blocks, self.held, self.position = blocks, np.zeros(0, np.float32), 0

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` samples from `start`, or fewer at the end."""
        parts, reached = [self.held], self.position + len(self.held)
        while reached < start + count and (block := next(self.blocks, None)) is not None:
            parts.append(block)
            reached += len(block)
            if reached <= start:  # what is skipped is not held
                parts, self.position = [block[:0]], reached
        held = np.concatenate(parts) if len(parts) > 1 else parts[0]
        self.held, self.position = held[start - self.position :], min(start, reached)
        return self.held[:count]


def overlapping_windows(blocks: Iterator[np.ndarray], size: int, margin: int) -> Iterator[tuple[np.ndarray, int, int]]:
    """(window, start, end) in samples. The parts from start to end tile the recording; the rest is context."""
    reader, position = StreamReader(blocks), 0
    while len(window := reader.read(position, size + 1)) > size:
        yield window[:size], margin if position else 0, size - margin
        position += size - 2 * margin
    yield window, margin if position else 0, len(window)


def cut_at_pauses(
    blocks: Iterator[np.ndarray], limit: float, min_seconds: float | None, turns: Sequence[float] = ()
) -> Iterator[tuple[float, np.ndarray]]:
    """(start in seconds, piece). Each piece ends at the quietest moment in the second half of `limit` seconds.

    A model trained on short clips stops early on long ones. For it, any clear pause ends a piece of at
    least `min_seconds`. A piece also ends at each of the `turns`, which are times in order.
    """
    reader, position, size = StreamReader(blocks), 0, int(limit * SAMPLE_RATE)
    ends = [*(round(time * SAMPLE_RATE) for time in turns), sys.maxsize]
    while len(window := reader.read(position, size + 1)[: ends[bisect_right(ends, position)] - position]):
        cut = None if min_seconds is None else _first_pause(window, int(min_seconds * 100))
        if cut is None and len(window) > size:
            cut = quietest_moment(window, limit / 2, limit, LATE_BONUS)
        piece = window[:cut].copy()  # a view would hold on to all that was read with it
        yield position / SAMPLE_RATE, piece
        position += len(piece)


def quietest_moment(wave: np.ndarray, start: float, end: float, late_bonus: float = 0.0) -> int:
    """The sample at the middle of the quietest stretch between two times. A long pause beats a short one.

    A stretch counts as `late_bonus` dB quieter for each second that it comes later.
    """
    first = max(int(start * SAMPLE_RATE), 0)
    part = wave[first : int(end * SAMPLE_RATE)]
    if len(part) < 3 * PAUSE_FRAMES * FRAME:
        return first + len(part) // 2
    short, long = _smoothed_power(part, PAUSE_FRAMES), _smoothed_power(part, 2 * PAUSE_FRAMES)
    centred = short[PAUSE_FRAMES // 2 :][: len(long)]
    decibels = 10 * np.log10(centred + 0.1 * long + 1e-12) - late_bonus * np.arange(len(long)) / 100
    return first + (int(decibels.argmin()) + PAUSE_FRAMES) * FRAME


def _smoothed_power(wave: np.ndarray, frames: int) -> np.ndarray:
    """Entry i is the mean power of `frames` frames of 10 ms, from frame i on."""
    power = wave[: len(wave) // FRAME * FRAME].reshape(-1, FRAME).var(axis=1, dtype=float)
    return np.convolve(power, np.ones(frames) / frames, "valid")


def _first_pause(wave: np.ndarray, earliest_frame: int) -> int | None:
    if len(wave) < (earliest_frame + 2 * PAUSE_FRAMES) * FRAME:
        return None
    power = _smoothed_power(wave, PAUSE_FRAMES)
    loudest_so_far = np.maximum.accumulate(power)
    quiet = power < loudest_so_far * PAUSE_DEPTH
    quiet[:earliest_frame] = False
    if not quiet.any():
        return None
    begins = int(quiet.argmax())
    if quiet[begins:].all():  # the silence runs to the end
        return None
    ends = begins + int(quiet[begins:].argmin())
    return ((begins + ends) // 2 + PAUSE_FRAMES // 2) * FRAME


def sounding_seconds(wave: np.ndarray) -> float:
    """How much of a clip is not a pause."""
    if len(wave) < PAUSE_FRAMES * FRAME:
        return len(wave) / SAMPLE_RATE
    power = _smoothed_power(wave, PAUSE_FRAMES)
    return float((power >= power.max() * PAUSE_DEPTH).mean()) * len(wave) / SAMPLE_RATE
