"""Decode a sound or video file as a player would: its default track, on the container's clock.

libsndfile reads what it can, since it is quick and seeks exactly. FFmpeg, through PyAV, reads the rest.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby, islice, pairwise
from typing import Any, BinaryIO

import numpy as np

from minasr.core.types import UserError
from minasr.records import Clip
from minasr.utils import log

Block = tuple[int, np.ndarray]  # a sample rate, and (S, channels) float32

BLOCK_SECONDS = 10
WARM_UP_SECONDS = 1.0  # a codec needs some packets before its output is right
CLOCK_TOLERANCE, LONGEST_GAP = 0.05, 3600.0  # seconds: less is rounding, and more is a clock that was reset
UNKNOWN_SIZE = 0x7FF0_0000  # a program that writes to a pipe claims this much or more, or an absurd size
OGG_PAGE = 65_307  # bytes, at most
# Telephone systems write these with no header: suffix -> FFmpeg's name for the format, and the sample rate.
HEADERLESS = {
    **dict.fromkeys((".ul", ".ulaw", ".pcmu"), ("mulaw", 8000)),
    **dict.fromkeys((".alaw", ".pcma"), ("alaw", 8000)),
    ".gsm": ("gsm", 8000),
    ".g722": ("g722", 16000),
    ".g729": ("g729", 8000),
    ".sln": ("s16le", 8000),
    ".sln16": ("s16le", 16000),
}
# Containers only: a playlist must not be able to make FFmpeg open other files or addresses.
_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,aac,ac3,aiff,au,caf,asf,amr,matroska,avi,mpeg,mpegts,flv,nistsphere"


class AudioError(UserError):
    def __init__(self, clip: Clip, reason: str) -> None:
        super().__init__(f"{clip.where}: {reason}.")
        self.reason = reason


@dataclass
class Sound:
    blocks: Iterator[Block]  # from the clip's start until the data ends, whatever the header says
    seconds: float | None  # of the whole file, if its header says
    cut_short: bool = False  # certain only once the blocks are used up
    holds_floats: bool = False  # which may have any scale


def open_sound(file: BinaryIO, clip: Clip) -> Sound:
    from minasr.data.libsndfile import soundfile  # here, so that arrays in memory need no decoder

    cut_short = _is_cut_short(file)
    parts = [soundfile.SoundFile(link) for link in _ogg_links(file)]
    if not (parts or _suffix(clip) in HEADERLESS or _is_mp3(file) or _is_unfinished_wav(file)):
        with suppress(soundfile.LibsndfileError):
            whole = soundfile.SoundFile(file)
            if 0 < whole.frames < 2**40 and whole.format != "MP3":  # it would believe an MP3's estimated length
                parts = [whole]
    sound = _with_soundfile(parts, clip.start) if parts else _with_pyav(file, clip)
    sound.cut_short = cut_short
    return sound


def _suffix(clip: Clip) -> str:
    return os.path.splitext(clip.audio)[1].lower()


def _with_soundfile(parts: list[Any], start: float) -> Sound:
    from minasr.data.libsndfile import soundfile

    def blocks() -> Iterator[Block]:
        seconds_to_skip = start
        for sound in parts:
            with sound:
                skip = min(round(seconds_to_skip * sound.samplerate), sound.frames)
                seconds_to_skip = max(seconds_to_skip - sound.frames / sound.samplerate, 0)
                if sound.seekable():
                    sound.seek(skip)
                else:  # GSM
                    sound.read(skip, "int16")
                size = min(sound.samplerate * BLOCK_SECONDS, sound.frames)
                while not whole.cut_short or sound.format != "FLAC":
                    block = np.full((size, sound.channels), np.nan, np.float32)
                    try:
                        block = sound.read(out=block)
                    except soundfile.LibsndfileError:  # which is how a FLAC file that is cut short ends
                        block, whole.cut_short = block[~np.isnan(block[:, 0])], True
                    if not len(block):
                        break
                    yield sound.samplerate, block

    whole = Sound(blocks(), sum(sound.frames / sound.samplerate for sound in parts))
    whole.holds_floats = parts[0].subtype in ("FLOAT", "DOUBLE")
    return whole


def _open_container(file: BinaryIO, clip: Clip) -> Any:
    import av

    kind, rate = HEADERLESS.get(_suffix(clip), (None, 0))
    options = {"format_whitelist": kind or _CONTAINERS, "protocol_whitelist": "none"}
    options |= {"sample_rate": str(rate)} if kind else {}
    options |= {"ignore_length": "1"} if _is_unfinished_wav(file) else {}
    file.seek(0)
    container = av.open(file, "r", kind, container_options=options, metadata_errors="ignore")
    if not container.streams.audio:
        raise ValueError("it has no sound track")
    return container


def _choose_track(tracks: Any, clip: Clip) -> Any:
    import av

    if len(tracks) == 1:
        return tracks[0]
    if clip.track is not None:
        if clip.track >= len(tracks):
            raise AudioError(clip, f"it has no track {clip.track}; its sound tracks are 0 to {len(tracks) - 1}")
        return tracks[clip.track]
    default = [bool(track.disposition & av.stream.Disposition.default) for track in tracks]
    chosen = default.index(any(default))
    _mention_tracks(clip.audio, chosen, tuple(track.language or "no language" for track in tracks))
    return tracks[chosen]


@lru_cache(maxsize=4096)  # so that each file is mentioned once
def _mention_tracks(name: str, chosen: int, languages: tuple[str, ...]) -> None:
    tracks = ", ".join(f"{number} ({language})" for number, language in enumerate(languages))
    log.warning("%s has the sound tracks %s. Using %d; --track or a track column picks another.", name, tracks, chosen)


def _with_pyav(file: BinaryIO, clip: Clip) -> Sound:
    container = _open_container(file, clip)
    track, origin = _choose_track(container.streams.audio, clip), (container.start_time or 0) / 1e6
    if track.codec_context is None:  # as for the shortened µ-law of Switchboard's and Fisher's files
        coding = re.search(rb"sample_coding -s\d+ ([!-~]+)", read_at(file, 0, 1024))
        reason = f"it is SPHERE coded as {coding[1].decode()}, which only sph2pipe reads" if coding else "no codec fits"
        raise AudioError(clip, f"{reason}; convert it to WAV")

    def blocks() -> Iterator[Block]:
        source, stream, shift = container, track, -origin  # `shift` turns a frame's time into a player's
        warm_from = clip.start - WARM_UP_SECONDS
        if warm_from > 0 and container.format.name not in ("mp3", "aac"):
            container.seek(int((origin + warm_from) / track.time_base), stream=track)
        elif warm_from > 5 and hasattr(file, "name"):  # those two have no index, and FFmpeg seeks in them only roughly
            part, part_time = _part_of(file, clip, origin + warm_from)
            source = _open_container(part, clip)
            stream, shift = source.streams.audio[0], part_time - origin
        with container, source:
            yield from _joined(_on_the_clock(_frames(source, stream, warm_from - shift), clip.start - shift))

    seconds = container.duration / 1e6 if container.duration and container.format.name != "wav" else None
    return Sound(blocks(), seconds, holds_floats=track.codec_context.name.startswith("pcm_f"))


def _part_of(file: BinaryIO, clip: Clip, start: float) -> tuple[BinaryIO, float]:
    """The packets of an MP3 or AAC file from just before `start` to just after the clip, and the first one's time."""
    status = os.fstat(file.fileno())
    times, positions = _packet_index(clip.audio, status.st_size, status.st_mtime_ns)
    first, last = np.searchsorted(times, [start, (clip.end or np.inf) + 2])
    size = positions[last] - positions[first - 1] if last < len(positions) else -1
    return io.BytesIO(read_at(file, int(positions[first - 1]), int(size))), times[first - 1]


@lru_cache(maxsize=1024)
def _packet_index(path: str, *version: int) -> tuple[np.ndarray, np.ndarray]:
    """The times and byte positions of every 64th packet. It takes one pass, which is then spared for every row."""
    with open(path, "rb") as file, _open_container(file, Clip(path)) as container:
        packets = (packet for packet in islice(container.demux(audio=0), 0, None, 64) if packet.size)
        times, positions = np.array([(float(packet.pts * packet.time_base), packet.pos) for packet in packets]).T
    return times, positions


def _frames(container: Any, track: Any, start: float) -> Iterator[tuple[float | None, Block]]:
    """Each decoded frame from `start` on, with its time."""
    import av

    converters: dict[tuple, Any] = {}
    for packet in container.demux(track):
        if packet.pts is not None and start > 0 and packet.pts * track.time_base < start:
            continue
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if container.format.name == "mp3" or packet.is_corrupt:  # a tag between joined files, or a cut-off end
                continue
            raise
        for frame in frames:
            kind = frame.format.name, frame.layout.name, frame.rate
            if kind not in converters:  # packed, since that form allows any number of channels
                converters[kind] = av.AudioResampler("flt")
            for converted in converters[kind].resample(frame):
                yield frame.time, (frame.rate, converted.to_ndarray().reshape(converted.samples, -1))


def _on_the_clock(frames: Iterator[tuple[float | None, Block]], start: float) -> Iterator[Block]:
    """Put each frame at its time, from `start` on: a gap becomes silence, and an overlap is dropped."""
    now, started = start, False
    for time, (rate, samples) in frames:
        late = 0.0 if time is None else time - now
        if started and abs(late) <= CLOCK_TOLERANCE:
            late = 0.0
        elif started and not -1 < late < LONGEST_GAP:  # the clock was reset, and the sound simply goes on
            now, late = now + late, 0.0
        for left in range(round(min(late, LONGEST_GAP) * rate), 0, -rate):
            yield rate, np.zeros((min(left, rate), samples.shape[1]), np.float32)
        if len(samples := samples[max(round(-late * rate), 0) :]):
            now, started = now + max(late, 0) + len(samples) / rate, True
            yield rate, samples


def _joined(frames: Iterator[Block]) -> Iterator[Block]:
    """A codec's frames last some milliseconds each, so they are passed on many at a time."""
    for (rate, _), alike in groupby(frames, lambda frame: (frame[0], frame[1].shape[1])):
        for first in alike:
            yield rate, np.concatenate([samples for _, samples in chain([first], islice(alike, 99))])  # noqa: B031


def read_at(file: BinaryIO, position: int, count: int) -> bytes:
    """A negative count reads to the end. The file is left at its start."""
    file.seek(position)
    data = file.read(max(count, -1))
    file.seek(0)
    return data


def _is_mp3(file: BinaryIO) -> bool:
    return read_at(file, 0, 3).startswith((b"ID3", b"\xff"))


def _is_unfinished_wav(file: BinaryIO) -> bool:
    """A recorder that was cut off, or wrote to a pipe, leaves samples past the size in the header."""
    header = read_at(file, 0, 8)
    beyond = read_at(file, int.from_bytes(header[4:], "little") + 8, 256) if header[:4] == b"RIFF" else b""
    return len(beyond) == 256 and beyond[:3].upper() not in (b"ID3", b"LIS")


def _last_ogg_page(file: BinaryIO) -> bytes:
    tail = read_at(file, max(file.seek(0, io.SEEK_END) - OGG_PAGE, 0), -1)
    return tail[tail.rfind(b"OggS\0") :]


def _ogg_links(file: BinaryIO) -> list[BinaryIO]:
    """The parts of a chained Ogg file, which is several files end to end. Both decoders would stop after the first."""
    first, size = read_at(file, 0, 32), file.seek(0, io.SEEK_END)
    # Each part should have its own serial number, so a large file that ends with its first one is not searched.
    if first[:4] != b"OggS" or (size > 1 << 20 and first[14:18] == _last_ogg_page(file)[14:18]):
        file.seek(0)
        return []
    first_pages = rb"(?s)OggS\x00\x02.{20}\x01.(\x01vorbis|OpusHead)"
    starts = [page.start() for page in re.finditer(first_pages, read_at(file, 0, -1))]
    if len(starts) < 2 or starts[0] > 0:
        return []
    return [io.BytesIO(read_at(file, start, end - start)) for start, end in pairwise([*starts, size])]


def _is_cut_short(file: BinaryIO) -> bool:
    """Whether the file has fewer bytes than it says, as when a copy or a download was interrupted."""
    size, head = file.seek(0, io.SEEK_END), read_at(file, 0, 128)
    promised = 0
    if head[:4] in (b"RIFF", b"FORM"):  # WAV and AVI; AIFF
        promised = int.from_bytes(head[4:8], "little" if head[:4] == b"RIFF" else "big")
        promised = promised if promised < min(UNKNOWN_SIZE, 1000 * size) else 0
    elif head[4:8] == b"ftyp":  # MP4: boxes end to end, each opening with its size
        while len(box := read_at(file, promised, 16)) == 16 and box[4:8].isalnum():
            promised += max(int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4]) or size - promised, 8)
    elif segment := re.search(rb"(?s)\x18\x53\x80\x67\x01([^\xff].{6})", head):  # Matroska and WebM
        promised = int.from_bytes(segment[1])
    elif head[:4] == b"OggS":
        page = _last_ogg_page(file)  # 27 bytes, a table of its segments' sizes, and those segments
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    elif _is_mp3(file):  # only the encoder's own first frame knows the length
        tag = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])) if head[:3] == b"ID3" else 0
        if first_frame := re.search(rb"(?s)(Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", read_at(file, tag, 64)):
            promised = int.from_bytes(first_frame[2])
    return promised > size + 2048  # a tag that was taken off the end is no loss
