"""Any sound or video file -> 16 kHz mono float32, decoded on demand and a block at a time."""

import io
import math
import os
import threading
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache, lru_cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from minasr.core.types import SAMPLE_RATE, UserError, import_torchaudio
from minasr.data.decoders import BLOCK_SECONDS, HEADERLESS, AudioError, Block, Sound, open_sound, read_at
from minasr.records import Clip
from minasr.utils import require

AUDIO_SUFFIXES = frozenset(
    {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".aac", ".aif", ".aiff", ".au", ".caf"}
    | {".sph", ".wma", ".amr", ".webm", ".mp4", ".mkv", ".mka", ".mov", ".avi", ".mpg", ".3gp"}
    | {".wav49", ".w64", ".awb", ".3ga", ".spx", ".mp2", ".ac3", ".m4v", ".mpeg", ".mts", ".wmv", ".flv", *HEADERLESS}
)
LOWEST_RATE, HIGHEST_RATE = 1000, 768_000
OVERSHOOT = 0.15  # seconds that a row may end after its file, since times get rounded
MISSING = "no such audio file; relative paths start from the file that lists them"
# Parquet is read a chunk at a time: a row group, or several small ones that add up to this many rows.
CHUNK_ROWS = 100
CHUNKS_IN_MEMORY = 24  # a shuffle buffer has four chunks, and four loader threads may be in six buffers at once
_one_parquet_reader = threading.Lock()

Blocks = Iterator[np.ndarray]


class CutShortError(AudioError):
    """Raised after the last block, so that a caller may keep what there is."""


def as_clip(source: Any, sample_rate: int | None, channel: int | None = None, track: int | None = None) -> Clip:
    """A path, a file's bytes, an open binary file, or an array with its sample rate."""
    if min(channel or 0, track or 0) < 0:
        raise UserError("--channel and --track count from 0.")
    clip = Clip("the array", channels=() if channel is None else (channel,), track=track)
    if hasattr(source, "read") or isinstance(source, bytes | bytearray | memoryview):
        data = source.read() if hasattr(source, "read") else bytes(source)
        if not isinstance(data, bytes):
            raise UserError('The audio file is open as text. Open it with "rb".')
        return clip._replace(audio=str(getattr(source, "name", "the bytes")), fetch=lambda: data)
    if isinstance(source, str | os.PathLike):
        return clip._replace(audio=os.path.abspath(os.path.expanduser(source)))
    if sample_rate is None:
        raise UserError(f"An array does not say its sample rate. Pass it, as in sample_rate={SAMPLE_RATE}.")
    in_memory = checked_samples(source, sample_rate, has_channels=channel is not None)
    return clip._replace(fetch=lambda: in_memory)


def stream(clip: Clip) -> Blocks:
    """The clip's samples. Headers can be wrong, so decoding goes on until the data ends."""
    wanted, seconds = math.inf if clip.end is None else clip.end - clip.start, 0.0
    scale = cache(partial(_full_scale, clip))

    def scaled(mono: np.ndarray) -> np.ndarray:
        return mono / scale() if sound.holds_floats or mono.std() > 2 else mono

    with _opened(clip) as sound:
        for rate, blocks in groupby(_take(sound.blocks, wanted), lambda block: block[0]):
            for block in resample((scaled(_to_mono(samples, clip)) for _, samples in blocks), rate):
                seconds += len(block) / SAMPLE_RATE
                yield block
        if sound.cut_short and seconds < wanted - 0.01:
            raise CutShortError(clip, "the file is cut short, and its end is missing; copy or export it again")
        if not seconds and clip.start > 0:
            raise AudioError(clip, f"it ends before the row's start at {clip.start:g} s; times are in seconds")
        if clip.text and clip.end and seconds < wanted - OVERSHOOT:  # the label has words for the part that is missing
            ends = f"it ends at {clip.start + seconds:.2f} s and the row at {clip.end:g} s"
            raise CutShortError(clip, f"{ends}; check the row's times, and that the file is whole")


def read(clip: Clip) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.float32), *stream(clip)])


def header_seconds(clip: Clip) -> float:
    """The clip's length, from the header if there is one to trust."""
    if clip.end is not None:
        return clip.end - clip.start
    with _opened(clip) as sound:
        if sound.seconds is not None:
            return max(sound.seconds - clip.start, 0.0)
        return sum(len(samples) / rate for rate, samples in sound.blocks)


def checked_samples(samples: Any, rate: int, has_channels: bool = False) -> tuple[np.ndarray, int]:
    """Integers or floats, as (S,), (S, channels) or (2, S) -> (S, channels) floats and their rate."""
    samples = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fiu" or not np.isfinite(samples).all():
        raise UserError("An audio array needs one or two dimensions of finite numbers.")
    if samples.dtype.kind != "f":
        if samples.itemsize > 4:
            raise UserError("64-bit integers do not say how loud a sample is. Pass int16, int32 or floats.")
        full_scale = 2 ** (8 * samples.itemsize - 1)
        samples = samples.astype(np.float32) / full_scale - (samples.dtype.kind == "u")
    if samples.ndim == 1 or not samples.size:
        samples = samples.reshape(-1, 1)
    elif len(samples) < samples.shape[1]:
        if len(samples) > 2 and not has_channels:
            raise UserError(
                f"An array of shape {samples.shape} could be a batch of clips, or channels. Pass clips as a list, "
                "and channels transposed, as (samples, channels)."
            )
        samples = samples.T
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise UserError(f"The sample rate must be from {LOWEST_RATE} to {HIGHEST_RATE} Hz, not {rate}.")
    return samples, int(rate)


def _to_mono(samples: np.ndarray, clip: Clip) -> np.ndarray:
    """(S, channels) -> (S,): the mean of the clip's channels."""
    if not np.isfinite(samples).all():
        raise ValueError("it holds NaN or infinite samples")
    if clip.channels and (count := samples.shape[1]) > 1:
        if max(clip.channels) >= count:
            raise AudioError(clip, f"it has no channel {max(clip.channels)}; its channels are 0 to {count - 1}")
        samples = samples[:, list(clip.channels)]
    if samples.shape[1] > 1:
        # A channel that is wired the other way round would cancel the others, so it is inverted.
        products = np.cov(samples.T, ddof=0)
        loudest = np.argmax(products.diagonal() >= products.diagonal().max() / 2)
        opposed = products[loudest] < -0.5 * np.sqrt(products[loudest, loudest] * products.diagonal())
        samples = np.where(opposed, -samples, samples).mean(axis=1, keepdims=True)
    return samples[:, 0]


def _full_scale(clip: Clip) -> int:
    """Floats may never have been divided by their integers' full scale. That is judged on the whole recording."""
    whole = Clip(clip.audio, embedded=clip.embedded and tuple(clip.embedded), track=clip.track, fetch=clip.fetch)
    if clip.fetch:
        return _scale_of.__wrapped__(whole, 0)
    return _scale_of(whole, os.stat(clip.audio).st_mtime_ns)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)  # so that a long file's rows do not each read all of it
def _scale_of(whole: Clip, version: int) -> int:
    peak, is_unscaled = 0.0, False
    with _opened(whole) as sound:
        for _, samples in sound.blocks:
            if (own_peak := max(np.nanmax(samples), -np.nanmin(samples))) > 2:
                peak, is_unscaled = max(peak, own_peak), is_unscaled or np.nanstd(samples, axis=0).max() > 2
    return 1 if not is_unscaled else 2**15 if peak <= 2**16 else 2**23 if peak <= 2**23 else 2**31


def _take(blocks: Iterator[Block], seconds: float) -> Iterator[Block]:
    for rate, samples in blocks:
        if len(samples) + 0.5 > seconds * rate:
            if count := round(seconds * rate):
                yield rate, samples[:count]
            return
        seconds -= len(samples) / rate
        yield rate, samples


def resample(blocks: Iterable[np.ndarray], rate: int) -> Blocks:
    """Blocks at `rate` -> blocks at 16 kHz, the same as if the recording had been resampled whole."""
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise ValueError(f"its sample rate of {rate} Hz is outside {LOWEST_RATE} to {HIGHEST_RATE}")
    ratio = Fraction(SAMPLE_RATE, rate).limit_denominator(1000)  # exact for every usual rate
    up, down = ratio.numerator, ratio.denominator
    if up == down:
        yield from blocks
        return
    margin = down * math.ceil(400 / down)  # wider than the filter, and a whole number of its periods
    step = down * (rate * BLOCK_SECONDS // down)
    pending, context = np.zeros(0, np.float32), 0  # the first `context` samples were sent already
    for block in blocks:
        pending = np.concatenate([pending, block])
        while len(pending) >= context + step + margin:
            piece = _resampler(down, up)(pending[: context + step + margin])
            yield piece[context * up // down : (context + step) * up // down]
            pending, context = pending[context + step - margin :], margin
    if len(pending) > context:
        yield _resampler(down, up)(pending)[context * up // down :]


@lru_cache(maxsize=16)
def _resampler(down: int, up: int) -> Callable[[np.ndarray], np.ndarray]:
    import torch

    transform = import_torchaudio().transforms.Resample(down, up)
    return lambda samples: transform(torch.from_numpy(samples)).numpy()


@contextmanager
def _opened(clip: Clip) -> Iterator[Sound]:
    """Whatever goes wrong in reading the sound becomes one AudioError."""
    try:
        if clip.fetch or clip.embedded:
            held = clip.fetch() if clip.fetch else _embedded_sound(clip.audio, clip.embedded)
            yield open_sound(io.BytesIO(held), clip) if isinstance(held, bytes) else _array_sound(held, clip.start)
        elif not os.path.isfile(clip.audio):
            raise AudioError(clip, MISSING)
        else:
            with open(clip.audio, "rb") as file:
                yield open_sound(file, clip)
    except UserError:
        raise
    except Exception as error:  # the two decoders and the system raise a dozen unrelated types
        cause = getattr(error, "strerror", None) or getattr(error, "error_string", None) or error
        raise AudioError(clip, f"cannot be decoded ({cause}); export the recording again") from None


def _array_sound(held: tuple[np.ndarray, int], start: float) -> Sound:
    samples, rate = held
    step = rate * BLOCK_SECONDS
    starts = range(round(start * rate), len(samples), step)
    blocks = ((rate, samples[at : at + step].astype(np.float32)) for at in starts)
    return Sound(blocks, len(samples) / rate, holds_floats=True)


def _embedded_sound(path: str, place: Any) -> bytes | tuple[np.ndarray, int]:
    """The sound inside a tar, Parquet or Arrow file: the bytes of an audio file, or samples and their rate."""
    if len(place) == 3:
        name, offset, size = place
        with open(path, "rb") as file:
            if len(data := read_at(file, offset, size)) < size:
                raise ValueError(f"the shard is cut off in {name}")
        return data
    column, row = place
    if path.lower().endswith(".parquet"):
        version, chunk = os.stat(path).st_mtime_ns, chunk_of(path, row)
        with _one_parquet_reader:  # or every thread that wants a new chunk would read it
            cells = _read_chunk(path, version, column, chunk)
        cell = cells[row - _chunk_starts(path, version)[0][chunk]].as_py()
    else:
        cell = _mapped_arrow(path)[column][row].as_py()
    if isinstance(cell, bytes):
        return cell
    return cell.get("bytes") or checked_samples(np.array(cell["array"], np.float32), cell["sampling_rate"])


def open_parquet(path: str) -> Any:
    return require("pyarrow.parquet", "datasets").ParquetFile(path)


def open_arrow(path: str) -> Any:
    pyarrow = require("pyarrow", "datasets")
    return pyarrow.ipc.open_stream(pyarrow.memory_map(path)).read_all()  # mapped, not read


_mapped_arrow = lru_cache(maxsize=256)(open_arrow)


def chunk_of(path: str, row: int) -> int:
    return bisect(_chunk_starts(path, os.stat(path).st_mtime_ns)[0], row) - 1


@lru_cache(maxsize=4096)
def _chunk_starts(path: str, version: int) -> tuple[list[int], list[int]]:
    """Each chunk's first row and first row group, and then the counts of both."""
    metadata, rows, groups, row = open_parquet(path).metadata, [0], [0], 0
    for group in range(1, metadata.num_row_groups + 1):
        row += metadata.row_group(group - 1).num_rows
        if row - rows[-1] >= CHUNK_ROWS or group == metadata.num_row_groups:
            rows.append(row)
            groups.append(group)
    return rows, groups


@lru_cache(maxsize=CHUNKS_IN_MEMORY)
def _read_chunk(path: str, version: int, column: str, chunk: int) -> Any:
    first, end = _chunk_starts(path, version)[1][chunk : chunk + 2]
    batches = open_parquet(path).iter_batches(16, range(first, end), [column], use_threads=False)
    return [cell for batch in batches for cell in batch[column]]
