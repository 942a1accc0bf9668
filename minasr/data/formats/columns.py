"""From a table's rows to clips: which column means what, and how to read a path or a time."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from minasr.core.types import UserError
from minasr.options import ReadOptions
from minasr.records import Clip

MAX_CLIP_SECONDS = 48 * 3600
# Names are compared in lower case, without spaces or underscores. A role's own name outranks its synonyms.
SYNONYMS = {
    "audio": "audiofilepath audiopath audiofile audiofilename filename filepath file path wav wavpath "
    "wavfilename wavfile recording clip",
    "text": "sentence transcription transcript utterance label words",
    "duration": "seconds durations durationsec durationseconds",
    "start": "offset starttime begin begintime starts startsec startseconds",
    "end": "endtime stop ends endsec endseconds",
    "speaker": "speakerid clientid spk spkid speakername",
    "language": "lang locale",
}
_ROLES = {name: role for role, names in SYNONYMS.items() for name in (role, *names.split())}
CHANNEL_NAMES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
NO_AUDIO = "no audio"  # in place of the path, for a row that is only scored and has no id either
FORMULA = r"'*[=+\-@]"  # a spreadsheet would run a cell that starts so, unless an apostrophe comes before it
ID_NAMES = ("id", "key", "utt", "uttid", "utteranceid")


@lru_cache(maxsize=1024)
def simplified(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def role_of(name: str, options: ReadOptions) -> str | None:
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
        for preferred in (options.text_names, [role], _ROLES):
            matches = [name for name in matches if simplified(name) in preferred] or matches
        needed = (role == "audio" and options.needs_audio) or (role == "text" and options.needs_text)
        if needed and not matches:
            raise ValueError(f"no {role} column among {list(names)}. Add one, or name it with --{role}-column")
        if needed and len(matches) > 1 and not options.text_names:
            raise ValueError(f"{matches} could each be the {role}. Rename one, or pick with --{role}-column")
        if matches:
            columns[role] = matches[0]
    return columns


def parse_seconds(value: Any) -> float | None:
    """None for an empty cell."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            value = _written_time(value)
    if value is None or value != value:  # only NaN differs from itself
        return None
    if type(value) not in (int, float) or not 0 <= value <= MAX_CLIP_SECONDS:
        raise ValueError(f"{value!r} is not a time from 0 to {MAX_CLIP_SECONDS} seconds. Write it in seconds")
    return float(value)


def _written_time(cell: str) -> float | None:
    """Such as "1,5", "1 234,5", "0:01.5" or "1.5 s"."""
    text = re.sub(r"[\s'’]|(?<=\d)\s*(s|sec|seconds)$", "", unicodedata.normalize("NFKC", cell).strip().lower())
    if text in ("", "-", "na", "n/a", "#n/a", "null", "none"):
        return None
    if "," in text and "." in text:  # the earlier mark groups thousands
        text = text.replace(min(",.", key=text.index), "")
    if text.count(":") > 2:
        raise ValueError(f"{cell!r} counts frames, whose rate is unknown. Write seconds, such as 1.5")
    try:
        parts = [float(part) for part in text.replace(",", ".").split(":")]
    except ValueError:
        raise ValueError(f"{cell!r} is not a time. Write seconds, such as 1.5") from None
    return sum(part * 60**place for place, part in enumerate(reversed(parts)))


def resolve_audio(name: str, folders: Sequence[str]) -> str:
    """The file that a row means: relative to its table, with either slash, in either Unicode form, or by its id."""
    plain = os.path.join(folders[0], name)
    if os.path.exists(plain):
        return os.path.normpath(plain) if ".." not in name else os.path.realpath(plain)
    name = os.path.expanduser(name.strip().replace("\\", "/"))
    name = re.sub(r"^/data/(upload/\d+/|local-files/\?d=)", "", name)  # Label Studio's addresses
    forms = dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)])
    for suffix, folder, form in product(("", ".wav", ".flac", ".mp3", ".sph"), folders, forms):
        if os.path.exists(path := os.path.join(folder, form + suffix)):
            return os.path.realpath(path)
    return os.path.join(folders[0], name)


def audio_folders(table: Path) -> list[str]:
    """Where a table's relative paths start: beside it, or in a subfolder as in Common Voice and LJSpeech."""
    split = table.name.partition(".")[0]  # FLEURS has a folder for each
    choices = (
        table.absolute().parent / name for name in ("", "clips", "wavs", "audios", "audio", "wav", f"audio/{split}")
    )
    return [str(path) for path in choices if path.is_dir()]


def _cell(value: Any) -> str | None:
    return None if value is None or value != value else str(value).strip() or None  # pandas writes NaN for nothing


def _numbers_in(row: Mapping[str, Any], *names: str) -> list[int]:
    """A cell that counts from 0, or names a side. Any other word, such as a broadcaster, counts nothing."""
    cell = next((str(value).lower() for name, value in row.items() if simplified(name) in names), "")
    if cell.strip() in CHANNEL_NAMES:
        return [CHANNEL_NAMES[cell.strip()]]
    numbers = cell.removesuffix(".0").strip("[] ").split(",")
    return [int(number) for number in numbers] if all(number.strip().isdecimal() for number in numbers) else []


def chosen_channels(row: Mapping[str, Any]) -> list[int]:
    return _numbers_in(row, "channel", "channelselector")


def _only_entry(text: str) -> Any:
    """A table's cell may hold a list as JSON. One text in it is the text."""
    try:
        listed = json.loads(text)
    except ValueError:
        return text
    return listed[0] if len(listed) == 1 and isinstance(listed[0], str) else listed


def row_to_clip(row: dict[str, Any], source: str, line: int, folders: Sequence[str], options: ReadOptions) -> Clip:
    try:
        columns = find_columns(tuple(row), options)
        cells = {role: row[name] for role, name in columns.items()}
        audio, text = cells.get("audio", NO_AUDIO), cells.get("text") if options.needs_text else ""
        if isinstance(audio, dict):
            audio = audio.get("path")
        if isinstance(audio, int | float) and not options.needs_audio:
            audio = str(audio)
        if not isinstance(audio, str) or not audio.strip() or "\0" in audio:
            raise ValueError("the audio path is empty or is not text. Fill it in, or remove the row")
        if isinstance(text, str) and re.fullmatch(r'(?s)\s*\[\s*(".*"|{.*})\s*]\s*', text):
            text = _only_entry(text)
        if isinstance(text, list) and len(text) > 1:
            raise ValueError("the text is a list. Give each text a row of its own; from Label Studio, export as JSON")
        if isinstance(text, bool | list | dict):
            raise ValueError(f"the text is {text!r}. Write it as a string, in quotes")
        seconds, start, end = (parse_seconds(cells.get(role)) for role in ("duration", "start", "end"))
        if end is None and start is not None and seconds:  # NeMo's offset and duration
            end = start + seconds
        if end is not None and start is None and "start" in cells:
            raise ValueError("the row has an end but no start. Write 0 if it starts with the file")
        if end is not None:
            seconds = end - (start or 0)
            if seconds <= 0:
                raise ValueError(f"the end ({end:g} s) is not after the start. Correct the times")
    except ValueError as error:
        raise UserError(f"{source}, line {line}: {error}.") from None
    others = None
    used = [name for role, name in columns.items() if role != "text" or not options.text_names]
    if len(row) > len(used):
        others = {name: _cell(value) or "" for name, value in row.items() if name not in used}
    if others and "confidence" in others and isinstance(text, str):  # as `transcribe --format csv` writes it
        text = re.sub(f"^'(?={FORMULA})", "", text)
    speaker, language = _cell(cells.get("speaker")), _cell(cells.get("language"))
    path, span = audio if audio == NO_AUDIO else resolve_audio(audio, folders), (seconds or None, start or 0.0, end)
    clip = Clip(path, _cell(text) or "", *span, speaker, language, source, line, None, others)
    if not others:
        return clip
    if isinstance(place := row.get("embedded"), list):  # a run's model-labelled rows can point into a shard
        clip = clip._replace(embedded=tuple(place))
    return clip._replace(channels=chosen_channels(others), track=next(iter(_numbers_in(others, "track")), None))


def rows_to_clips(rows: Iterable[tuple[int, dict[str, Any]]], table: Path, options: ReadOptions) -> Iterable[Clip]:
    folders, source = audio_folders(table), str(table)
    return (row_to_clip(row, source, line, folders, options) for line, row in rows)
