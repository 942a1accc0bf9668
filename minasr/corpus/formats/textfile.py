"""Lines of a text file, however an editor or a spreadsheet encoded it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from minasr.core.types import UserError
from minasr.utils import log

MAX_LINE = 2_000_000  # characters: about 35 hours of speech
# Other legacy encodings are too alike to be told apart in a short file, so they need --encoding.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def numbered_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """(line number, line without its ending), for LF, CRLF and CR alike."""
    try:
        with open(path, encoding=encoding or _encoding_of(path)) as file:
            for number, line in enumerate(file, 1):
                if len(line) > MAX_LINE:
                    raise UserError(f"{path}, line {number}: over {MAX_LINE:,} characters. Split the row.")
                if "\0" in line:
                    raise UserError(f"{path}, line {number}: holds a NUL byte. Save it as plain UTF-8 text.")
                yield number, line.lstrip("\ufeff").rstrip("\n\x1a")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path} cannot be read ({error}). Save it as UTF-8, or set --encoding.") from None


def _encoding_of(path: Path) -> str:
    import charset_normalizer

    data = path.read_bytes()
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
