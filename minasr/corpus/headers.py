"""What a file's own bytes say about it, where the decoders would not: that it is unfinished, cut short or chained."""

import io
import re
from typing import BinaryIO

UNKNOWN_SIZE = 0x7FF0_0000  # a program that writes to a pipe claims this much or more, or an absurd size
OGG_PAGE = 65_307  # bytes, at most


def read_at(file: BinaryIO, position: int, count: int) -> bytes:
    """A negative count reads to the end. The file is left at its start."""
    file.seek(position)
    data = file.read(max(count, -1))
    file.seek(0)
    return data


def is_mp3(file: BinaryIO) -> bool:
    return read_at(file, 0, 3).startswith((b"ID3", b"\xff"))


def is_unfinished_wav(file: BinaryIO) -> bool:
    """A recorder that was cut off, or wrote to a pipe, leaves samples past the size in the header."""
    header = read_at(file, 0, 8)
    beyond = read_at(file, int.from_bytes(header[4:], "little") + 8, 256) if header[:4] == b"RIFF" else b""
    return len(beyond) == 256 and beyond[:3].upper() not in (b"ID3", b"LIS")


def _last_ogg_page(file: BinaryIO) -> bytes:
    tail = read_at(file, max(file.seek(0, io.SEEK_END) - OGG_PAGE, 0), -1)
    return tail[tail.rfind(b"OggS\0") :]


def ogg_link_starts(file: BinaryIO) -> list[int]:
    """Where each part of a chained Ogg file starts. Empty for any other file."""
    first, size = read_at(file, 0, 32), file.seek(0, io.SEEK_END)
    # Each part should have its own serial number, so a large file that ends with its first one is not searched.
    if first[:4] != b"OggS" or (size > 1 << 20 and first[14:18] == _last_ogg_page(file)[14:18]):
        file.seek(0)
        return []
    first_pages = rb"(?s)OggS\x00\x02.{20}\x01.(\x01vorbis|OpusHead)"
    starts = [page.start() for page in re.finditer(first_pages, read_at(file, 0, -1))]
    return starts if len(starts) > 1 and starts[0] == 0 else []


def is_cut_short(file: BinaryIO) -> bool:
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
    elif is_mp3(file):  # only the encoder's own first frame knows the length
        tag = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])) if head[:3] == b"ID3" else 0
        if first_frame := re.search(rb"(?s)(Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", read_at(file, tag, 64)):
            promised = int.from_bytes(first_frame[2])
    return promised > size + 2048  # a tag that was taken off the end is no loss
