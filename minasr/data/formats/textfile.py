"""Lines of a text file, however an editor or a spreadsheet encoded it; or what the file is instead."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from minasr.core.types import UserError
from minasr.files import is_stream
from minasr.utils import log

MAX_LINE = 2_000_000  # characters: about 35 hours of speech
# Other legacy encodings are too alike to be told apart in a short file, so they need --encoding.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# How files begin that are often given where text is wanted.
SIGNATURES = {
    rb"PK\x03\x04": "a ZIP archive, or an office document",
    rb"\xd0\xcf\x11\xe0": "an old office document",
    rb"%PDF-": "a PDF",
    rb"{\\rtf": "an RTF document",
    rb"(\xef\xbb\xbf)?\s*<(\?xml|!(?i:doctype)|html)": "XML or HTML",
    rb"7z\xbc\xaf|Rar!\x1a|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed archive",
    rb".{257}ustar": "a tar archive",
    rb"SQLite format 3": "an SQLite database",
    rb"PAR1\x15": "a Parquet file",
    rb"\x89PNG|\xff\xd8\xff": "a picture",
    rb"RIFF....WAVE|fLaC\x00|OggS\x00|ID3[\x02-\x04]": "a recording",
}


def format_suffix(path: Path) -> str:
    """In lower case, and without any .gz after it."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_bytes(path: Path) -> bytes:
    """Unpacked, if it is gzipped. A pipe is read once and remembered."""
    try:
        data = _from_pipe(path) if is_stream(path) else path.read_bytes()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        if cause := getattr(error, "strerror", None):
            raise UserError(f"{path} cannot be read: {cause}. Check the path.") from None
        raise UserError(f"{path} cannot be unpacked: {error}. Copy it again.") from None


@lru_cache(maxsize=3)
def _from_pipe(path: Path) -> bytes:
    return path.read_bytes()


class NotTextError(UserError):
    def __init__(self, path: Path, kind: str) -> None:
        super().__init__(f"{path} seems to be {kind}, and not text. Save it as plain UTF-8 text.")
        self.kind = kind


def kind_of_file(data: bytes) -> str | None:
    """What a file seems to be, if it is not plain text."""
    if kind := next((kind for pattern, kind in SIGNATURES.items() if re.match(pattern, data[:400], re.DOTALL)), None):
        return kind
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return None
    # UTF-16 has NUL bytes too, but only in every other place.
    head = data[:4000]
    controls = [len(re.findall(rb"[\x00-\x08\x0e-\x19]", half)) for half in (head[::2], head[1::2])]
    return "a binary file" if min(controls) > max(len(head) / 50, 2) and not _is_utf_16(head) else None


def _is_utf_16(head: bytes) -> bool:
    """With no byte order mark. A script's letters share their high byte, so one half has few different bytes."""
    return min(len(set(head[::2])), len(set(head[1::2]))) < 5 and b"\0\0\0\0" not in head


def numbered_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """(line number, line without its ending), for LF, CRLF and CR alike."""
    data = file_bytes(path)
    if kind := kind_of_file(data):
        raise NotTextError(path, kind)
    try:
        for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), encoding or encoding_of(data, path)), 1):
            if len(line) > MAX_LINE and not line.lstrip("\ufeff").startswith("[{"):  # a JSON array may be one line
                raise UserError(f"{path}, line {number}: over {MAX_LINE:,} characters. Split the row.")
            if "\0" in line:
                raise UserError(f"{path}, line {number}: holds a NUL byte. Save it as plain UTF-8 text.")
            yield number, line.lstrip("\ufeff").rstrip("\n\x1a")
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path} cannot be read ({error}). Save it as UTF-8, or set --encoding.") from None


def encoding_of(data: bytes, path: Path) -> str:
    import charset_normalizer

    with suppress(UnicodeDecodeError):  # valid UTF-8 needs no guess, and the library takes "0€" for Windows-1252
        if "\0" not in data.decode():
            return "utf-8"
    match = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=0.09).best()
    if match is None:
        raise UserError(
            f"{path} is not Unicode or Western European text. Save it as UTF-8, or name its encoding, such as "
            "--encoding cp1251."
        )
    if match.encoding == "cp1252":
        log.warning("%s is not UTF-8, so it is read as Windows-1252. If that is wrong, set --encoding.", path)
    return match.encoding


# The times that a transcript has when it was copied from a player, a meeting tool or subtitles. Nobody says them.

_TIME = r"(?:\d\d?:)?\d\d?:\d\d(?:[.,]\d+)?"
_STAMP = rf"[\[(]?{_TIME}(?:\s*-+>\s*{_TIME})?[\])]?"
_ALONE = re.compile(rf"\s*{_STAMP}\s*$")
_FIRST = re.compile(rf"\s*{_STAMP}(?=\s)")  # as in "0:06 text"
_NAME = r"[^\W_a-z][\w.'’-]*"  # which does not start with a small letter
_HEADING = re.compile(rf"\s*{_NAME}(?:,? {_NAME}){{0,2}}\s+{_STAMP}\s*$")  # as in "Anna Lee  0:03"


def without_timestamps(lines: list[str]) -> tuple[list[str], list[str]]:
    """As many lines, some now empty; and what was taken out. A time that may be speech goes only if it is a habit."""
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
