"""Transcripts to correct by hand, as CSV, TextGrid or ELAN. Each is then a corpus that `--train` reads."""

import csv
import io
import mimetypes
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

from minasr.align.rows import Row, with_margins
from minasr.data.formats.annotations import TEXT_TIER, WORD_TIER
from minasr.data.formats.rows import FORMULA
from minasr.records import Segment, Word
from minasr.utils import printable, require

CSV_COLUMNS = ("audio", "start", "end", "text", "confidence")
SHORTEST = 0.01  # seconds: neither Praat nor ELAN takes an interval of no length
# ELAN picks its player by media types of its own. Any other file is "audio/*" or "video/*" to it.
ELAN_TYPES = {".wav": "audio/x-wav", ".mp4": "video/mp4", ".mpg": "video/mpeg", ".mov": "video/quicktime"}
Choices = dict[str, int]  # the channel and the track, if they were chosen


def rows_of(segments: Sequence[Segment], words: Sequence[Word], seconds: float) -> list[Row]:
    """Word times are rough, so a row reaches a little into the pauses around it, and its audio holds all its words."""
    duration = max(seconds, segments[-1].end) if segments else seconds
    starts, rows = [word.start for word in words], []
    for segment, (start, end) in zip(segments, with_margins(segments, duration), strict=True):
        first = max(bisect_right(starts, segment.start) - 1, 0)  # without spaces, a word may span several segments
        own = words[first : max(bisect_left(starts, segment.end), first + 1)]
        rows.append(Row(start, end, segment.text, round(fmean(word.confidence for word in own), 3)))
    return _without_overlap(rows)


def _without_overlap(rows: list[Row]) -> list[Row]:
    """In whole milliseconds, each with some length, and none over another."""
    apart: list[Row] = []
    for row in rows:
        start = max(round(row.start, 3), apart[-1].end if apart else 0.0)
        apart.append(row._replace(start=start, end=round(max(row.end, start + SHORTEST), 3)))
    return apart


def as_csv(rows: Sequence[Row], audio: str, choices: Choices) -> str:
    """Excel needs the byte order mark to read UTF-8."""
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*CSV_COLUMNS, *choices])
    audio = f"./{audio}" if re.match(FORMULA, audio) else audio
    for start, end, text, confidence in rows:
        text = f"'{text}" if re.match(FORMULA, text) else text  # or a spreadsheet would run it
        writer.writerow([audio, start, end, text, confidence, *choices.values()])
    return "\ufeff" + file.getvalue()


def _tiers(rows: list[Row], words: Sequence[Word], choices: Choices | None) -> dict[str, list[Row]]:
    """Neither format has a place for the channel, so a tier's name holds it: transcript@channel-1."""
    word_rows = [Row(word.start, word.end, word.text, word.confidence) for word in words]
    source = "@" + "-".join(f"{name}-{number}" for name, number in choices.items()) if choices else ""
    return {TEXT_TIER + source: rows, WORD_TIER + source: _without_overlap(word_rows)}


def as_textgrid(rows: list[Row], words: Sequence[Word], seconds: float, choices: Choices | None = None) -> str:
    tiers = _tiers(rows, words, choices)
    span = {"xmin": 0.0, "xmax": max([seconds, SHORTEST, *(row.end for own in tiers.values() for row in own[-1:])])}
    listed = [
        {"class": "IntervalTier", "name": name, **span, "entries": [row[:3] for row in own]}
        for name, own in tiers.items()
    ]
    library = require("praatio.utilities.textgrid_io", "annotations")
    return library.getTextgridAsStr({**span, "tiers": listed}, "long_textgrid", includeBlankSpaces=True)


def as_eaf(
    rows: list[Row], words: Sequence[Word], recording: Path, relative_path: str, choices: Choices | None = None
) -> str:
    elan = require("pympi.Elan", "annotations")
    document = elan.Eaf(author="minasr")
    document.remove_tier("default")
    is_video = (mimetypes.guess_type(recording)[0] or "").startswith("video")
    kind = ELAN_TYPES.get(recording.suffix.lower(), "video/*" if is_video else "audio/*")
    # ELAN follows a relative address only if it starts with ./ or ../, and does not decode %20 and the like.
    address = relative_path if relative_path.startswith("../") or Path(relative_path).anchor else f"./{relative_path}"
    address = printable(address).encode(errors="replace").decode()  # XML holds only Unicode, with no control codes
    document.add_linked_file(f"file:{address}", relpath=address, mimetype=kind)
    for name, own in _tiers(rows, words, choices).items():
        document.add_tier(name)
        for start, end, text, _ in own:
            document.add_annotation(name, round(1000 * start), round(1000 * end), printable(text))
    return ElementTree.tostring(elan.to_adocument(document, True), "utf-8", xml_declaration=True).decode() + "\n"
