"""Files of timed intervals: ELAN's, Praat's TextGrids and NIST's STM. The first two need the `annotations` extra."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from minasr.core.types import UserError, cause_of
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats.columns import audio_folders, parse_seconds, row_to_clip
from minasr.data.formats.folders import files_named_as
from minasr.data.formats.textfile import format_suffix, numbered_lines
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import log, require

SUFFIXES = (".eaf", ".textgrid")
TEXT_TIER, WORD_TIER = "transcript", "words"  # which `transcribe` writes
_CLOCK = re.compile(r"\d+:\d\d:\d\d\.\d+")


class Interval(NamedTuple):
    start: float
    end: float
    text: str
    speaker: str | None = None


Tiers = dict[str, list[Interval]]


def has_intervals(path: Path, encoding: str | None = None) -> bool:
    """A .txt has them if it is ELAN's tab-delimited export."""
    if format_suffix(path) != ".txt":
        return format_suffix(path) in SUFFIXES
    first = _cells(next((line[:9999] for _, line in numbered_lines(path, encoding) if line.strip()), ""))
    return (
        len(first) > 3 and not _CLOCK.fullmatch(first[0]) and sum(bool(_CLOCK.fullmatch(cell)) for cell in first) >= 2
    )


def read_intervals(path: Path, tier: str | None, encoding: str | None = None) -> list[Interval]:
    """Those with text, in the order of their times."""
    kind = format_suffix(path)
    try:
        tiers = (
            _from_elan(path)
            if kind == ".eaf"
            else (_from_textgrid if kind == ".textgrid" else _from_export)(path, encoding)
        )
    except UserError:
        raise
    except Exception as error:  # neither library has an error of its own
        program = "Praat" if kind == ".textgrid" else "ELAN"
        raise UserError(
            f"{path} cannot be read ({cause_of(error)}). Open it in {program}, and save it again."
        ) from None
    tiers = {
        name: [each._replace(text=" ".join(each.text.split())) for each in own if each.text.strip()]
        for name, own in tiers.items()
    }
    intervals = [each for name in _chosen_tiers(path, tiers, tier) for each in tiers[name]]
    if untimed := [each for each in intervals if each.start is None or each.end is None or each.end <= each.start]:
        raise UserError(
            f"{path}: {untimed[0].text[:60]!r} has no times of its own. Align it, or choose another --tier."
        )
    return sorted(intervals, key=lambda each: each[:2])


def _chosen_tiers(path: Path, tiers: Tiers, asked: str | None) -> list[str]:
    """ELAN's users name one kind of tier after each speaker, as in tx@A and tx@B. Those count as one."""
    filled = [name for name in tiers if tiers[name]]
    if not asked and len({name.partition("@")[0] for name in filled}) <= 1:
        return filled
    wanted = unicodedata.normalize("NFC", asked or TEXT_TIER)
    names = {name: unicodedata.normalize("NFC", name) for name in tiers}
    exact = [name for name, plain in names.items() if plain == wanted]
    if found := exact or [
        name for name, plain in names.items() if plain.partition("@")[0] == wanted or fnmatchcase(plain, wanted)
    ]:
        return found
    if TEXT_TIER in filled and set(filled) <= {TEXT_TIER, WORD_TIER}:  # corrected output, beside the user's own files
        return [TEXT_TIER]
    problem = f"has no tier {asked!r}" if asked else "has several tiers"
    raise UserError(f"{path} {problem}. Name the one with the transcript with --tier: {', '.join(filled)}.")


def _open_elan(path: Path) -> Any:
    elan = require("pympi.Elan", "annotations")
    document = elan.Eaf()
    document.adocument["{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation"] = ""  # it insists on one
    document.remove_tier("default")
    elan.parse_eaf(str(path), document, suppress_version_warning=True)
    return document


def _from_elan(path: Path) -> Tiers:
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
        cells = _cells(line)
        times = [parse_seconds(cell) or 0.0 for cell in cells if _CLOCK.fullmatch(cell)]
        if cells and len(times) < 2:
            raise UserError(f"{path}, line {number}: no start and end between tabs. Export it from ELAN again.")
        if cells:
            # The same number of cells follows each time: its other forms. The text comes after the last of them.
            places = [at for at, cell in enumerate(cells) if _CLOCK.fullmatch(cell)][:3]
            text = " ".join(cells[places[-1] + places[1] - places[0] :])
            speaker = (cells[1] or None) if places[0] > 1 else None
            tiers.setdefault(cells[0], []).append(Interval(times[0], times[1], text, speaker))
    return tiers


def _cells(line: str) -> list[str]:
    """A spreadsheet may have put each in quotation marks."""
    if line.startswith('"'):
        return next(csv.reader([line], delimiter="\t"))
    return line.split("\t") if line.strip() else []


def recording_of(path: Path) -> Path:
    """The one of the same name; or the one that an ELAN file links to."""
    beside = [file for file, _ in files_named_as(path, exactly=True) if file.suffix.lower() in AUDIO_SUFFIXES]
    linked = []
    for media in _open_elan(path).media_descriptors if format_suffix(path) == ".eaf" else ():
        if int(media.get("TIME_ORIGIN", 0)):
            raise UserError(
                f"{path} links to its recording with an offset. Remove that in ELAN's synchronisation mode."
            )
        addresses = (unquote(media.get(key, "")) for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL"))
        names = [re.sub(r"^file:(//)?(/(?=[A-Za-z]:))?", "", address) for address in addresses]
        linked += [path.parent / name for name in (*names, *(name.rpartition("/")[2] for name in names))]
    found = [file for file in (*linked, *beside, path.with_suffix("")) if file.is_file()]
    if not found:
        raise UserError(f"{path} has no recording. Put it in the same folder, as {path.stem}.wav or the like.")
    return min(found, key=lambda file: file.suffix.lower() != ".wav")  # a video's sound is often saved beside it


def read_annotated(path: Path, options: ReadOptions, recording: Path | None = None) -> Iterator[Clip]:
    intervals = read_intervals(path, options.tier, options.encoding) if options.needs_text else []
    audio = os.path.abspath(recording or (recording_of(path) if options.needs_audio else path.with_suffix("")))
    if not options.needs_text:  # what nobody has transcribed is wanted too
        yield Clip(audio, source=str(path), line=1)
    elif not intervals:
        log.warning("%s has no interval with text, so none of its recording is used.", path)
    for number, (start, end, text, speaker) in enumerate(intervals, 1):
        yield Clip(audio, text, end - start, start, end, speaker, None, str(path), number)


def read_stm(path: Path, options: ReadOptions) -> Iterator[Clip]:
    """Lines of "RECORDING CHANNEL SPEAKER START END <LABELS> TEXT". TED-LIUM keeps the recordings in ../sph/."""
    folders = [*audio_folders(path), str(path.absolute().parent.parent / "sph")]
    for number, line in numbered_lines(path, options.encoding):
        if not line.strip() or line.startswith(";;"):
            continue
        if not (
            found := re.fullmatch(r"(\S+)\s+(\S+)\s+(\S+)\s+(\S+)\s+(\S+)\s*(?:<\S*,\S*>|<[A-Z]>)?(.*)", line.strip())
        ):
            raise UserError(f"{path}, line {number}: expected a recording, a channel, a speaker, a start and an end.")
        name, channel, speaker, start, end, text = found.groups()
        row = {"audio": name, "text": re.sub(r" '(?=(s|t|m|d|ll|re|ve)\b)", "'", text), "start": start, "end": end}
        row |= {"speaker": speaker, "channel": {"1": "a", "2": "b"}.get(channel, channel)}  # which it counts from 1
        yield row_to_clip(row, str(path), number, folders, replace(options, audio_column=None, text_column=None))
