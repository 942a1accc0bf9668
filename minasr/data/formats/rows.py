"""From a row to a clip: which column means what, and how a path or a time is read. The reader of rows in memory."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from minasr.core.types import UserError
from minasr.data.audio import checked_samples
from minasr.options import ReadOptions
from minasr.records import Clip

Row = dict[str, Any]

MAX_CLIP_SECONDS = 48 * 3600
# A column's role -> the other names that it goes by, as `simplified` spells them.
SYNONYMS = {
    "audio": "audiofilepath audiopath audiofile audiofilename filename filepath file path wav wavpath "
    "wavfilename wavfile recording clip",
    "text": "sentence transcription transcript utterance label words",
    "duration": "seconds",
    "start": "onset offset starttime begin begintime",
    "end": "endtime stop",
    "speaker": "speakerid clientid spk spkid speakername",
    "language": "lang locale",
}
_ROLES = {name: role for role, names in SYNONYMS.items() for name in (role, *names.split())}
TIMES = ("duration", "start", "end")
# A unit -> how many of it make a second.
UNITS = dict.fromkeys(("", "s", "sec", "seconds"), 1) | dict.fromkeys(("ms", "msec", "milliseconds"), 1000)
# A time's name may end in its unit, as in start_ms.
_ROLES |= {name + unit: role for name, role in _ROLES.items() if role in TIMES for unit in UNITS}
ID_NAMES = ("id", "key", "utt", "uttid", "utteranceid")
CHANNEL_NAMES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
NO_AUDIO = "no audio"  # in place of the path, for a row that is only scored and has no id either
_JSON_LIST = re.compile(r'(?s)\s*\[\s*(".*",\s*".*"|{.*})\s*]\s*')  # in a cell of Label Studio's CSV export
_UNIT_AT_END = re.compile(rf"(?<=\d)({'|'.join(filter(None, UNITS))})$")
FORMULA = r"'*[=+\-@]"  # a spreadsheet would run a cell that starts so, unless an apostrophe comes before it


@lru_cache(maxsize=1024)
def simplified(name: str) -> str:
    """A column's name in lower case, without spaces or underscores."""
    return re.sub(r"[\W_]", "", name.casefold())


def role_of(name: str, options: ReadOptions) -> str | None:
    """What a column holds: a key of SYNONYMS. A column that the user named displaces all others of its role."""
    chosen = {"audio": options.audio_column, "text": options.text_column}
    for role, column in chosen.items():
        if column and simplified(column) == simplified(name):
            return role
    found = "text" if simplified(name) in options.text_names else _ROLES.get(simplified(name))
    if not options.needs_audio and simplified(name) in ID_NAMES:
        found = "audio"
    return None if found and chosen.get(found) else found


@lru_cache(maxsize=64)
def find_columns(names: tuple[str, ...], options: ReadOptions) -> dict[str, str]:
    """Role -> column name. Raises ValueError if the audio or the text is missing or in doubt."""
    columns = {}
    for role in SYNONYMS:
        matches = [name for name in names if role_of(name, options) == role]
        for preferred in (options.text_names, [role], _ROLES):  # a role's own name outranks its synonyms, and ids
            matches = [name for name in matches if simplified(name) in preferred] or matches
        needed = (role == "audio" and options.needs_audio) or (role == "text" and options.needs_text)
        if needed and not matches:
            raise ValueError(f"no {role} column among {list(names)}. Add one, or name it with --{role}-column")
        if needed and len(matches) > 1 and not options.text_names:
            raise ValueError(f"{matches} could each be the {role}. Rename one, or pick with --{role}-column")
        if matches:
            columns[role] = matches[0]
    by_name = {simplified(name): name for name in names}
    for unit in UNITS:  # to a phonetician an offset is an end, and to NeMo a start
        if (onset := by_name.get(f"onset{unit}")) and (offset := by_name.get(f"offset{unit}")):
            return columns | {"start": onset, "end": offset}
    return columns


def row_to_clip(row: Row, source: str, line: int, folders: Sequence[str], options: ReadOptions) -> Clip:
    """`folders` are where a relative path may start."""
    try:
        columns = find_columns(tuple(row), options)
        cells = {role: row[name] for role, name in columns.items()}
        audio = _audio_path(cells["audio"], folders, options) if "audio" in cells else NO_AUDIO
        text = _transcript(cells["text"]) if options.needs_text else ""
        seconds, start, end = _times(row, columns)
    except ValueError as error:
        raise UserError(f"{source}, line {line}: {error}.") from None
    used = [name for role, name in columns.items() if role != "text" or not options.text_names]
    others = {name: _as_text(value) for name, value in row.items() if name not in used}
    speaker, language = _as_text(cells.get("speaker")) or None, _as_text(cells.get("language")) or None
    clip = Clip(audio, text, seconds, start, end, speaker, language, source, line, columns=others or None)
    if not others:
        return clip
    with suppress(ValueError):  # the rows that minasr writes can point into a shard; in a CSV file, as JSON
        place = row.get("embedded")
        if isinstance(place := json.loads(place) if isinstance(place, str) else place, list):
            clip = clip._replace(embedded=tuple(place))
    return clip._replace(channels=chosen_channels(others), track=next(iter(_numbers_in(others, "track")), None))


def _as_text(cell: Any) -> str:
    return "" if cell is None or cell != cell else str(cell).strip()  # only NaN, pandas' empty cell, is not itself


def _audio_path(cell: Any, folders: Sequence[str], options: ReadOptions) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    if isinstance(name, int | float) and not options.needs_audio:  # an id
        name = str(name)
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise ValueError("the audio path is empty or is not text. Fill it in, or remove the row")
    return resolve_audio(name, folders)


def _transcript(cell: Any) -> str:
    if isinstance(cell, list) or (isinstance(cell, str) and _JSON_LIST.fullmatch(cell)):
        raise ValueError("the text is a list. Give each text a row of its own; from Label Studio, export as JSON")
    if isinstance(cell, bool | dict):
        raise ValueError(f"the text is {cell!r}. Write it as a string, in quotes")
    return _as_text(cell).encode().decode()  # encoding raises a ValueError at half a character, which JSON can spell


def _times(row: Row, columns: dict[str, str]) -> tuple[float | None, float, float | None]:
    """The clip's length, start and end, in seconds."""
    names = (columns.get(role) for role in TIMES)
    seconds, start, end = (parse_seconds(row[name], _per_second(name)) if name else None for name in names)
    if end is None and start is not None and seconds:  # NeMo's offset and duration
        end = start + seconds
    if end is None:
        return seconds or None, start or 0.0, None
    if start is None and "start" in columns:
        raise ValueError("the row has an end but no start. Write 0 if it starts with the file")
    if end <= (start := start or 0.0):
        raise ValueError(f"the end ({end:g} s) is not after the start. Correct the times")
    return end - start, start, end


@lru_cache(maxsize=64)
def _per_second(column: str) -> int:
    return max(count for unit, count in UNITS.items() if simplified(column).endswith(unit))


def parse_seconds(cell: Any, per_second: int = 1) -> float | None:
    """Such as 1.5, "1,5", "1 234,5", "0:01.5" or "1500 ms". None for an empty cell.

    `per_second` is the unit of a bare number.
    """
    if cell is None:
        return None
    text = re.sub(r"[\s'’]", "", unicodedata.normalize("NFKC", _as_text(cell)).lower())
    if text in ("", "-", "na", "nan", "n/a", "#n/a", "null", "none"):
        return None
    cure = "Write seconds, such as 1.5" if per_second == 1 else "Write milliseconds, such as 1500"
    if unit := _UNIT_AT_END.search(text):
        text, per_second = text[: unit.start()], UNITS[unit[0]]
    if "," in text and "." in text:  # the earlier mark groups thousands
        text = text.replace(min(",.", key=text.index), "")
    if text.count(":") > 2:
        raise ValueError(f"{cell!r} counts frames, whose rate is unknown. {cure}")
    try:
        parts = [float(part) for part in text.replace(",", ".").split(":")]
    except ValueError:
        raise ValueError(f"{cell!r} is not a time. {cure}") from None
    is_clock = len(parts) > 1
    seconds = sum(part * 60**place for place, part in enumerate(parts[::-1])) if is_clock else parts[0] / per_second
    if not 0 <= seconds <= MAX_CLIP_SECONDS:
        raise ValueError(f"{cell!r} is not a time from 0 to {MAX_CLIP_SECONDS} seconds. {cure}")
    return seconds


def audio_folders(manifest: Path) -> list[str]:
    """Where a manifest's relative paths start: beside it, or in a subfolder as in Common Voice, LJSpeech and FLEURS."""
    names = ("", "clips", "wavs", "audios", "audio", "wav", f"audio/{manifest.name.partition('.')[0]}")
    return [str(folder) for name in names if (folder := manifest.absolute().parent / name).is_dir()]


def resolve_audio(name: str, folders: Sequence[str]) -> str:
    """The file that a row means: with either slash, in either Unicode form, and with or without its suffix."""
    as_written = os.path.join(folders[0], name)
    if os.path.exists(as_written):
        return os.path.normpath(as_written) if ".." not in name else os.path.realpath(as_written)
    name = os.path.expanduser(name.strip().replace("\\", "/"))
    name = re.sub(r"^/data/(upload/\d+/|local-files/\?d=)", "", name)  # Label Studio's addresses
    forms = dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)])
    for suffix, folder, form in product(("", ".wav", ".flac", ".mp3", ".sph"), folders, forms):
        if os.path.exists(path := os.path.join(folder, form + suffix)):
            return os.path.realpath(path)
    return os.path.join(folders[0], name)


def chosen_channels(row: Mapping[str, Any]) -> list[int]:
    return _numbers_in(row, "channel", "channelselector")


def _numbers_in(row: Mapping[str, Any], *names: str) -> list[int]:
    """The indices in the column of one of these names. A value such as "BBC" gives none."""
    cell = next((str(value).lower().strip() for name, value in row.items() if simplified(name) in names), "")
    if cell in CHANNEL_NAMES:
        return [CHANNEL_NAMES[cell]]
    numbers = cell.removesuffix(".0").strip("[] ").split(",")
    return [int(number) for number in numbers] if all(number.strip().isdecimal() for number in numbers) else []


def are_rows(data: Any) -> bool:
    """Whether it is rows in memory, as opposed to a path or a list of paths."""
    if data is None or isinstance(data, str | os.PathLike):
        return False
    return not isinstance(data, list | tuple) or not all(isinstance(each, str | os.PathLike) for each in data)


def read_rows(rows: Any, name: str, options: ReadOptions) -> Iterator[Clip]:
    """Any sequence of dicts, such as a `datasets.Dataset`. The audio stays there, and is fetched when it is wanted."""
    if isinstance(rows, Mapping) or not hasattr(rows, "__getitem__"):
        raise UserError(f"{name} must be a sequence of rows, such as a list or one split of a dataset.")
    if hasattr(rows, "iterrows"):  # a pandas DataFrame, which is indexed by column
        rows = rows.rename(columns=str).to_dict("records")
    for column, feature in getattr(rows, "features", {}).items():
        if type(feature).__name__ == "Audio":  # its own decoding needs more packages than minasr's does
            rows = rows.cast_column(column, type(feature)(decode=False))
    for index in range(len(rows)):
        row, where = rows[index], f"{name}, row {index}"
        try:
            column = find_columns(tuple(row) if isinstance(row, Mapping) else (), options)["audio"]
            sound = _sound_in(row, column)
        except (ValueError, UserError) as error:
            raise UserError(f"{where}: {str(error).rstrip('.')}.") from None
        is_path = isinstance(sound, str)
        clip = row_to_clip(scalars(row) | {column: sound if is_path else "-"}, name, index, [os.getcwd()], options)
        yield clip if is_path else clip._replace(audio=where, fetch=partial(_fetch, rows, index, column))


def scalars(row: Mapping[str, Any]) -> Row:
    """The row without its bytes, arrays and nested cells."""
    cells = {name: cell.item() if isinstance(cell, np.generic) else cell for name, cell in row.items()}
    return {name: cell for name, cell in cells.items() if isinstance(cell, str) or not isinstance(cell, Sized)}


def _sound_in(row: Mapping[str, Any], column: str) -> Any:
    """A path, the bytes of a file, or (samples, sample rate)."""
    sound = row[column]
    if isinstance(sound, Mapping):  # as `datasets` gives it
        row = {**row, **sound}
        sound = next((sound[key] for key in ("array", "bytes", "path") if sound.get(key) is not None), None)
    if isinstance(sound, str | os.PathLike | bytes):
        return os.fspath(sound)
    if not (rate := row.get("sample_rate") or row.get("sampling_rate")):
        raise ValueError('an array does not say its sample rate. Add it to the row, as in "sample_rate": 16000')
    return checked_samples(sound, rate, has_channels=bool(chosen_channels(row)))


def _fetch(rows: Any, index: int, column: str) -> Any:
    return _sound_in(rows[index], column)
