"""From a file to its text, and from a transcript to the lines that are spoken."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from minasr.core.types import UserError
from minasr.files import is_stream

MAX_LINE = 2_000_000  # characters: about 35 hours of speech
# Past this many bytes, a gzipped file may be only so many times its packed size. Real text is 3 to 30 times.
MAX_UNPACKED, MAX_PACKING_RATIO = 200_000_000, 100
_DOCUMENT = re.compile(r"(?i)\s*({\\rtf|<!doctype html|<html|%PDF-|PK\x03\x04|\x11\x1a)")  # the last two are Word's
USUAL_ENCODINGS = (
    "The usual values of --encoding are cp1252 (Western European), cp1250 (Central European), cp1251 (Cyrillic), "
    "cp1254 (Turkish), cp1256 (Arabic), gbk or big5 (Chinese), shift_jis (Japanese) and cp949 (Korean)."
)
# The timestamps in a transcript that was copied from a player, a meeting tool or subtitles.
_TIME = r"(?:\d\d?:)?\d\d?:\d\d(?:[.,]\d+)?"
_STAMP = rf"[\[(]?{_TIME}(?:\s*-+>\s*{_TIME})?[\])]?"
_ALONE = re.compile(rf"\s*{_STAMP}\s*$")
_FIRST = re.compile(rf"\s*{_STAMP}(?=\s)|\d+[.,]\d+\t\d+[.,]\d+(?=\t)")  # as in "0:06 text", and Audacity's labels
_NAME = r"[^\W_a-z][\w.'’-]*"  # which does not start with a small letter
_HEADING = re.compile(rf"\s*{_NAME}(?:,? {_NAME}){{0,2}}\s+{_STAMP}\s*$")  # as in "Anna Lee  0:03"
_from_pipe = lru_cache(maxsize=3)(Path.read_bytes)


def format_suffix(path: Path) -> str:
    """The suffix that tells the format: ".csv" for a.CSV and for a.csv.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_bytes(path: Path) -> bytes:
    """Decompressed, if the file is gzipped. A pipe can be read only once, so its bytes are cached."""
    try:
        return unpacked(_from_pipe(path) if is_stream(path) else path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def unpacked(data: bytes, name: str) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    packed, plain = io.BytesIO(data), io.BytesIO()
    try:
        with gzip.open(packed) as file:
            while plain.write(file.read(1 << 22)):
                if plain.tell() > max(MAX_UNPACKED, MAX_PACKING_RATIO * packed.tell()):
                    raise UserError(f"{name} unpacks to over {MAX_PACKING_RATIO} times its size. Unpack it yourself.")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{name} cannot be unpacked: {error}. Copy it again.") from None
    return plain.getvalue()


def ascii_head(data: bytes) -> str:
    """The ASCII characters near the start, which are the same in any encoding once UTF-16's zeros are gone."""
    return data[: 1 << 16].replace(b"\0", b"").decode("ascii", "ignore")


def encoding_of(data: bytes, encoding: str | None = None) -> str:
    """UTF-8, UTF-16 or UTF-32, which the first bytes tell apart. `encoding` is for the files that are none of those."""
    found = json.detect_encoding(data)
    try:
        if not encoding or codecs.lookup(encoding).name.startswith(found.removesuffix("-sig")):
            return encoding or found
        # A word or two in GBK or Big5 can be valid UTF-8 by chance, and then has as many characters in both.
        is_unicode = len(data.decode(found)) != len(data.decode(encoding, "replace"))
    except LookupError:
        raise UserError(f"There is no encoding {encoding!r}. {USUAL_ENCODINGS}") from None
    except UnicodeError:
        return encoding or found
    return found if is_unicode or found != "utf-8" else encoding


def read_text(path: Path, encoding: str | None = None) -> str:
    return as_text(file_bytes(path), str(path), encoding)


def as_text(data: bytes, name: str, encoding: str | None) -> str:
    """With its own line endings. Encodings other than Unicode look alike, so they must be named."""
    if _DOCUMENT.match(ascii_head(data)):
        raise UserError(f"{name} is an RTF, HTML, PDF, Office or zip file, whatever its name. Save it as plain text.")
    try:
        text = data.decode(encoding_of(data, encoding))
    except (UnicodeError, LookupError):
        problem = f"{name} is not {encoding or 'Unicode'} text"
        raise UserError(f"{problem}. Save it as plain UTF-8 text, or name its encoding. {USUAL_ENCODINGS}") from None
    if "\0" in text:
        raise UserError(f"{name} holds a NUL byte, which text never does. Save it as plain UTF-8 text.")
    return text


def numbered_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """(line number, line without its ending), for LF, CRLF and CR alike."""
    for number, line in enumerate(io.StringIO(read_text(path, encoding), newline=None), 1):
        line = line.lstrip("\ufeff").rstrip("\n\x1a")  # files that were joined each bring a byte order mark
        if len(line) > MAX_LINE and not line.startswith("[{"):  # a JSON array may be one line
            raise UserError(f"{path}, line {number}: over {MAX_LINE:,} characters. Split the row.")
        yield number, line


def looks_like_json(text: str) -> bool:
    """Whether it starts as JSON Lines or a JSON array of rows does."""
    return bool(re.match(r'\s*(\[\s*)?{\s*"', text))


def without_timestamps(lines: list[str]) -> tuple[list[str], list[str]]:
    """The lines without their timestamps, and those timestamps.

    A time beside words may be speech, as in "10:30 suits me", so it goes only if the lines have one as a rule.
    """
    patterns = [_ALONE]
    openings = [found[0] for line in lines if (found := _FIRST.match(line))]
    are_usual = len(openings) > len(list(filter(str.strip, lines))) / 2
    if are_usual and (len(openings) > 1 or not re.fullmatch(_TIME, openings[0].strip())):
        patterns.append(_FIRST)
    if sum(bool(_HEADING.match(line)) for line in lines) > 1 and _HEADING.match(next(filter(str.strip, lines))):
        patterns.append(_HEADING)

    kept, removed = list(lines), []
    for at, line in enumerate(lines):
        if found := next(filter(None, (pattern.match(line) for pattern in patterns)), None):
            kept[at] = line[found.end() :]
            removed.append(found[0].strip())
            if ">" in found[0] and at and kept[at - 1].strip().isdecimal():  # a cue's number
                kept[at - 1] = ""
    return kept, removed
