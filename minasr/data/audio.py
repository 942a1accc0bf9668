"""Any sound or video file -> 16 kHz mono float32, decoded on demand and a block at a time."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
import soundfile

from minasr.data.formats.arrow import embedded_audio
from minasr.types import SAMPLE_RATE, Clip, UserError
from minasr.utils import import_torchaudio

AUDIO_SUFFIXES = frozenset(
    {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".aac", ".aif", ".aiff", ".au", ".caf"}
    | {".sph", ".wma", ".amr", ".webm", ".mp4", ".mkv", ".mka", ".mov", ".avi", ".mpg", ".3gp"}
)
LOWEST_RATE, HIGHEST_RATE = 1000, 768_000
BLOCK_SECONDS = 10
MISSING = "no such audio file; relative paths start from the file that lists them"
# Containers only: a playlist must not be able to make FFmpeg open other files or addresses.
_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,aac,aiff,au,caf,asf,amr,matroska,avi,mpeg,mpegts,flv,nistsphere"

Blocks = Iterator[np.ndarray]


class AudioError(UserError):
    def __init__(self, clip: Clip, reason: str) -> None:
        super().__init__(f"{clip.where}: {reason}.")
        self.reason = reason


def as_clip(source: Any, sample_rate: int | None) -> Clip:
    """A path, a file's bytes, an open binary file, or an array with its sample rate."""
    if hasattr(source, "read") or isinstance(source, bytes | bytearray | memoryview):
        data = source.read() if hasattr(source, "read") else bytes(source)
        if not isinstance(data, bytes):
            raise UserError('The audio file is open as text. Open it with "rb".')
        return Clip(str(getattr(source, "name", "the bytes")), fetch=lambda: data)
    if isinstance(source, str | os.PathLike):
        return Clip(os.path.abspath(os.path.expanduser(source)))
    if sample_rate is None:
        raise UserError(f"An array does not say its sample rate. Pass it, as in sample_rate={SAMPLE_RATE}.")
    in_memory = mono_samples(source, sample_rate)
    return Clip("the array", fetch=lambda: in_memory)


def stream(clip: Clip) -> Blocks:
    """The clip's samples. Headers can be wrong, so decoding goes on until the data ends."""
    with _opened(clip) as source:
        if isinstance(source, tuple):
            rate, blocks = _array_blocks(*source, clip.start)
        elif sound := _with_soundfile(source):
            rate, blocks = _soundfile_blocks(sound, clip.start)
        else:
            rate, blocks = _pyav_blocks(source, clip.start)
        if clip.end is not None:
            blocks = _take(blocks, round((clip.end - clip.start) * rate))
        empty = True
        for block in resample(blocks, rate):
            if not np.isfinite(block).all():
                raise ValueError("it holds NaN or infinite samples")
            empty = False
            yield block
        if empty and clip.start > 0:
            raise ValueError(f"it ends before the row's start at {clip.start:g} s; times are in seconds")


def read(clip: Clip) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.float32), *stream(clip)])


def header_seconds(clip: Clip) -> float:
    """The clip's length, from the header if there is one to trust."""
    if clip.end is not None:
        return clip.end - clip.start
    with _opened(clip) as file:
        if isinstance(file, tuple):
            samples, rate = file
            return max(len(samples) / rate - clip.start, 0.0)
        if sound := _with_soundfile(file):
            return max(sound.frames / sound.samplerate - clip.start, 0.0)
        with _with_pyav(file) as container:
            if container.duration and container.format.name != "wav":
                return max(container.duration / 1e6 - clip.start, 0.0)
    return sum(map(len, stream(clip))) / SAMPLE_RATE


def mono_samples(samples: Any, rate: int) -> tuple[np.ndarray, int]:
    """Samples in memory, integer or float, and (S,), (S, channels) or (channels, S) -> (S,) floats and their rate."""
    samples = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fiu" or not np.isfinite(samples).all():
        raise UserError("An audio array needs one or two dimensions of finite numbers.")
    if samples.dtype.kind != "f":
        if samples.itemsize > 4:
            raise UserError("64-bit integers do not say how loud a sample is. Pass int16, int32 or floats.")
        full_scale = 2 ** (8 * samples.itemsize - 1)
        samples = samples.astype(np.float32) / full_scale - (samples.dtype.kind == "u")
    if samples.ndim == 2:
        samples = samples.mean(axis=int(np.argmin(samples.shape))) if samples.size else samples.ravel()
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise UserError(f"The sample rate must be from {LOWEST_RATE} to {HIGHEST_RATE} Hz, not {rate}.")
    return samples, int(rate)


def _array_blocks(samples: np.ndarray, rate: int, start: float) -> tuple[int, Blocks]:
    step = rate * BLOCK_SECONDS
    return rate, (samples[at : at + step].astype(np.float32) for at in range(round(start * rate), len(samples), step))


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
def _opened(clip: Clip) -> Iterator[BinaryIO | tuple[np.ndarray, int]]:
    """The clip's bytes, or its samples and their rate. Whatever goes wrong in reading them becomes one AudioError."""
    try:
        if clip.fetch:
            sound = clip.fetch()
            yield io.BytesIO(sound) if isinstance(sound, bytes) else sound
        elif clip.embedded:
            yield io.BytesIO(embedded_audio(clip.audio, *clip.embedded))
        elif not os.path.isfile(clip.audio):
            raise AudioError(clip, MISSING)
        else:
            with open(clip.audio, "rb") as file:
                yield file
    except UserError:
        raise
    except Exception as error:  # the two decoders and the system raise a dozen unrelated types
        cause = getattr(error, "strerror", None) or getattr(error, "error_string", None) or error
        raise AudioError(clip, f"cannot be decoded ({cause}); export the recording again") from None


def _with_soundfile(file: BinaryIO) -> soundfile.SoundFile | None:
    """None for what libsndfile cannot read, or would cut short because it believes the header."""
    magic = file.read(4)
    if magic[:3] == b"ID3" or magic[:1] == b"\xff" or _unfinished_wav(file):  # the first two are MP3
        return None
    try:
        sound = soundfile.SoundFile(file)
    except soundfile.LibsndfileError:
        return None
    return sound if 0 < sound.frames < 2**40 and sound.format != "MP3" else None


def _unfinished_wav(file: BinaryIO) -> bool:
    """A recorder that was cut off, or wrote to a pipe, leaves samples past the size in the header."""
    file.seek(0)
    header = file.read(8)
    file.seek(int.from_bytes(header[4:], "little") + 8 if header[:4] == b"RIFF" else 0)
    beyond = file.read(256)
    file.seek(0)
    return header[:4] == b"RIFF" and len(beyond) == 256 and beyond[:3].upper() not in (b"ID3", b"LIS")


def _soundfile_blocks(sound: soundfile.SoundFile, start: float) -> tuple[int, Blocks]:
    def blocks() -> Blocks:
        with sound:
            sound.seek(min(round(start * sound.samplerate), sound.frames))
            while len(block := sound.read(sound.samplerate * BLOCK_SECONDS, "float32", always_2d=True)):
                yield block.mean(axis=1) if sound.channels > 1 else block[:, 0]

    return sound.samplerate, blocks()


def _with_pyav(file: BinaryIO) -> Any:
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    if _unfinished_wav(file):
        options["ignore_length"] = "1"
    container = av.open(file, "r", container_options=options, metadata_errors="ignore")
    if not container.streams.audio:
        raise ValueError("it has no sound track")
    return container


def _pyav_blocks(file: BinaryIO, start: float) -> tuple[int, Blocks]:
    import av

    container = _with_pyav(file)
    track = container.streams.audio[0]
    rate, origin = track.rate, float((track.start_time or 0) * track.time_base)
    warm_from = origin + start - 1  # a codec needs some packets before its output is right
    if start > 1 and container.format.name not in ("mp3", "aac"):  # those two seek only roughly
        container.seek(int(warm_from / track.time_base), stream=track)

    def frames() -> Iterator[Any]:
        for packet in container.demux(track):
            if packet.pts is None or packet.pts * track.time_base >= warm_from:
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    if container.format.name != "mp3":  # joined MP3 files have tags between their frames
                        raise

    def blocks() -> Blocks:
        converters: dict[tuple, Any] = {}
        skip, pending = None, []
        with container:
            for frame in frames():
                if skip is None:
                    skip = max(round((origin + start - (frame.time or 0)) * rate), 0) if start else 0
                kind = frame.format.name, frame.layout.name, frame.rate
                if kind not in converters:  # packed, since that form allows any number of channels
                    converters[kind] = av.AudioResampler("flt", rate=rate)
                for converted in converters[kind].resample(frame):
                    mono = converted.to_ndarray().reshape(converted.samples, -1).mean(axis=1)
                    pending.append(mono[skip:])
                    skip = max(skip - len(mono), 0)
                if len(pending) >= 200:
                    yield np.concatenate(pending)
                    pending = []
        if pending:
            yield np.concatenate(pending)

    return rate, filter(len, blocks())


def _take(blocks: Blocks, count: int) -> Blocks:
    for block in blocks:
        yield block[:count]
        count -= len(block)
        if count <= 0:
            return
