"""Files of timed intervals: ELAN's, Praat's TextGrids and NIST's STM. The first two need the `annotations` extra."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from minasr.core.types import UserError, cause_of
from minasr.data.formats.rows import audio_folders, parse_seconds, row_to_clip
from minasr.data.formats.textfile import format_suffix, numbered_lines
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import require

SUFFIXES = (".eaf", ".textgrid")
TEXT_TIER, WORD_TIER = "transcript", "words"  # the tiers that `transcribe` writes
_STM_LINE = re.compile(r"(\S+)\s+(\S+)\s+(\S+)\s+(\S+)\s+(\S+)\s*(?:<\S*,\S*>|<[A-Z]>)?(.*)")
_CLOCK = re.compile(r"\d+:\d\d:\d\d\.\d+")


class Interval(NamedTuple):
    start: float
    end: float
    text: str
    speaker: str | None = None


Tiers = dict[str, list[Interval]]


def has_intervals(path: Path, encoding: str | None = None) -> bool:
    """Whether it is an ELAN file, a TextGrid, or a .txt that is ELAN's tab-delimited export."""
    if format_suffix(path) != ".txt":
        return format_suffix(path) in SUFFIXES
    first = _cells(next((line[:9999] for _, line in numbered_lines(path, encoding) if line.strip()), ""))
    is_time = [bool(_CLOCK.fullmatch(cell)) for cell in first]
    return len(first) > 3 and not is_time[0] and sum(is_time) >= 2


def read_intervals(path: Path, tier: str | None, encoding: str | None = None) -> list[Interval]:
    """The tier's intervals that have text, in the order of their times."""
    read = {".eaf": _from_elan, ".textgrid": _from_textgrid}.get(format_suffix(path), _from_export)
    try:
        tiers = read(path, encoding)
    except UserError:
        raise
    except Exception as error:  # neither library has an error of its own
        program = "Praat" if read is _from_textgrid else "ELAN"
        raise UserError(f"{path} cannot be read ({cause_of(error)}). Save it again in {program}.") from None
    for name, own in tiers.items():
        tiers[name] = [each._replace(text=" ".join(each.text.split())) for each in own if each.text.strip()]
    intervals = [each for name in _chosen_tiers(path, tiers, tier) for each in tiers[name]]
    for start, end, text, _ in intervals:
        if start is None or end is None or end <= start:
            raise UserError(f"{path}: {text[:60]!r} has no times of its own. Align it, or choose another --tier.")
    return sorted(intervals, key=lambda each: (each.start, each.end))


def _chosen_tiers(path: Path, tiers: Tiers, asked: str | None) -> list[str]:
    """ELAN's users name one kind of tier after each speaker, as in tx@A and tx@B. Those count as one."""
    filled = [name for name in tiers if tiers[name]]
    if not asked and len({name.partition("@")[0] for name in filled}) <= 1:
        return filled
    wanted = unicodedata.normalize("NFC", asked or TEXT_TIER)
    names = {name: unicodedata.normalize("NFC", name) for name in tiers}
    exact = [name for name, plain in names.items() if plain == wanted]
    similar = [name for name, plain in names.items() if plain.partition("@")[0] == wanted or fnmatchcase(plain, wanted)]
    if exact or similar:
        return exact or similar
    if TEXT_TIER in filled and set(filled) <= {TEXT_TIER, WORD_TIER}:  # corrected output, beside the user's own files
        return [TEXT_TIER]
    problem = f"has no tier {asked!r}" if asked else "has several tiers"
    raise UserError(f"{path} {problem}. Name the one with the transcript with --tier: {', '.join(filled)}.")


def _open_elan(path: Path) -> Any:
    elan = require("pympi.Elan", "annotations")
    document = elan.Eaf()
    document.adocument["{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation"] = ""  # pympi needs it
    document.remove_tier("default")
    elan.parse_eaf(str(path), document, suppress_version_warning=True)
    return document


def _from_elan(path: Path, encoding: str | None) -> Tiers:
    """`encoding` is not needed, since XML names its own."""
    document, tiers = _open_elan(path), {}
    for name in document.get_tier_names():
        texts: dict[tuple, list[str]] = {}  # a tier may divide its parent's annotation into words with no times
        for start, end, text, *_ in document.get_annotation_data_for_tier(name):
            texts.setdefault((start and start / 1000, end and end / 1000), []).append(text)
        speaker = document.get_parameters_for_tier(name).get("PARTICIPANT") or name.partition("@")[2] or None
        tiers[name] = [Interval(start, end, " ".join(own), speaker) for (start, end), own in texts.items()]
    return tiers


def _from_textgrid(path: Path, encoding: str | None) -> Tiers:
    text = "\n".join(line for _, line in numbered_lines(path, encoding)) + "\n"
    tiers: Tiers = {}
    for tier in require("praatio.utilities.textgrid_io", "annotations").parseTextgridStr(text, True)["tiers"]:
        if tier["class"] == "IntervalTier":
            own = tiers.setdefault(tier["name"], [])
            own += [Interval(float(start), float(end), label) for start, end, label in tier["entries"]]
    promised = sum(map(int, re.findall(r"intervals: size = (\d+)", text)))
    if promised > sum(map(len, tiers.values())):
        raise ValueError("it is cut short")
    return tiers


def _from_export(path: Path, encoding: str | None) -> Tiers:
    """Its columns are the tier, the speaker, the start, end and duration in one or more forms, and the text."""
    tiers: Tiers = {}
    for number, line in numbered_lines(path, encoding):
        if not (cells := _cells(line)):
            continue
        places = [at for at, cell in enumerate(cells) if _CLOCK.fullmatch(cell)][:3]
        if len(places) < 2:
            raise UserError(f"{path}, line {number}: no start and end between tabs. Export it from ELAN again.")
        start, end = (parse_seconds(cells[at]) or 0.0 for at in places[:2])
        # The same number of cells follows each time: its other forms. The text comes after the last of them.
        text = " ".join(cells[places[-1] + places[1] - places[0] :])
        speaker = (cells[1] or None) if places[0] > 1 else None
        tiers.setdefault(cells[0], []).append(Interval(start, end, text, speaker))
    return tiers


def _cells(line: str) -> list[str]:
    """Split at tabs. A spreadsheet may have put each cell in quotation marks."""
    if line.startswith('"'):
        return next(csv.reader([line], delimiter="\t"))
    return line.split("\t") if line.strip() else []


def linked_recordings(path: Path) -> Iterator[Path]:
    """Where the recordings that an ELAN file links to may be: at either of their addresses, or beside it."""
    for media in _open_elan(path).media_descriptors if format_suffix(path) == ".eaf" else ():
        if media.get("TIME_ORIGIN", "0") != "0":
            raise UserError(f"{path} links to its recording with an offset. Undo that in ELAN's synchronisation mode.")
        addresses = (unquote(media.get(key, "")) for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL"))
        names = [re.sub(r"^file:(//)?(/(?=[A-Za-z]:))?", "", address) for address in addresses]
        yield from (path.parent / name for name in (*names, *(name.rpartition("/")[2] for name in names)))


def read_stm(path: Path, options: ReadOptions) -> Iterator[Clip]:
    """Lines of "RECORDING CHANNEL SPEAKER START END <LABELS> TEXT". TED-LIUM keeps the recordings in ../sph/."""
    folders = [*audio_folders(path), str(path.absolute().parent.parent / "sph")]
    for number, line in numbered_lines(path, options.encoding):
        if not line.strip() or line.startswith(";;"):
            continue
        if not (found := _STM_LINE.fullmatch(line.strip())):
            raise UserError(f"{path}, line {number}: expected a recording, a channel, a speaker, a start and an end.")
        name, channel, speaker, start, end, text = found.groups()
        row = {"audio": name, "text": re.sub(r" '(?=(s|t|m|d|ll|re|ve)\b)", "'", text), "start": start, "end": end}
        row |= {"speaker": speaker, "channel": {"1": "a", "2": "b"}.get(channel, channel)}  # STM counts from 1
        yield row_to_clip(row, str(path), number, folders, replace(options, audio_column=None, text_column=None))
