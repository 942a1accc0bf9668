"""Files of timed intervals: ELAN's, which need the `annotations` extra, Praat's TextGrids and NIST's STM."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from minasr.core.types import UserError, cause_of
from minasr.data.formats.rows import MAX_CLIP_SECONDS, audio_folders, parse_seconds, role_of, row_to_clip
from minasr.data.formats.tables import AUDIO_NAME
from minasr.data.formats.textfile import format_suffix, numbered_lines
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import log, require

SUFFIXES = (".eaf", ".textgrid")
TEXT_TIER, WORD_TIER = "transcript", "words"  # the tiers that `transcribe` writes
_SOURCE = re.compile(r"[^@]*@(?:channel-(?P<channel>\d+))?-?(?:track-(?P<track>\d+))?")
_STM_LINE = re.compile(r"(\S+)\s+(\S+)\s+(\S+)\s+(\S+)\s+(\S+)\s*(?:<[^<>]*>)?(.*)")
_ALTERNATION = re.compile(r"{([^{}/]*)/[^{}]*}")  # as in { um / uh / @ }, where @ is no word; a label takes the first
# A text in quotes, in which a quotation mark is doubled; a comment; or any other word.
_PRAAT_TOKEN = re.compile(r'"((?:[^"]|"")*+)"|!.*|([^\s="]+|")')
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_EXPORTED_TIMES = (r"\d+:\d\d:\d\d[.,]\d+", r"\d+[.,]\d+([eE].\d+)?", r"\d+")  # a clock, seconds, milliseconds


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
    top = [cells for _, cells in islice(_exported_rows(path, encoding), 3)]
    timed = [cells for cells in top if _time_columns(cells)]
    if not timed or AUDIO_NAME.search(timed[0][0]):
        return False
    if not _is_header(top[0]):
        return _time_columns(timed[0])[0] > 0  # or else it is a transcript with timestamps
    return all(role_of(name, ReadOptions(needs_audio=False)) != "audio" for name in top[0])  # or a table of clips


def read_intervals(path: Path, tier: str | None, encoding: str | None = None) -> list[Interval]:
    """The tier's intervals that have text, in the order of their times."""
    intervals = [each for own in read_tiers(path, tier, encoding).values() for each in own]
    return sorted(intervals, key=lambda each: (each.start, each.end))


def read_tiers(path: Path, tier: str | None, encoding: str | None = None) -> Tiers:
    """The tiers that --tier stands for, with their intervals that have text."""
    tiers = {".eaf": _from_elan, ".textgrid": _from_textgrid}.get(format_suffix(path), _from_export)(path, encoding)
    for name, own in tiers.items():
        tiers[name] = [each._replace(text=" ".join(each.text.split())) for each in own if each.text.strip()]
    chosen = {name: tiers[name] for name in _chosen_tiers(path, tiers, tier)}
    for start, end, text, _ in (each for own in chosen.values() for each in own):
        if start is None or end is None or not 0 <= start < end <= MAX_CLIP_SECONDS:
            raise UserError(f"{path}: {text[:60]!r} has no times of its own. Align it, or choose another --tier.")
    return chosen


def source_columns(tier: str) -> dict[str, int]:
    """The channel and the track that `transcribe` put in a tier's name, as in transcript@channel-1-track-0."""
    found = _SOURCE.fullmatch(tier)
    return {name: int(number) for name, number in found.groupdict().items() if number} if found else {}


def _chosen_tiers(path: Path, tiers: Tiers, asked: str | None) -> list[str]:
    """ELAN's users name one kind of tier after each speaker, as in tx@A and tx@B. Those count as one."""
    filled = [name for name in tiers if tiers[name]]
    names = {name: unicodedata.normalize("NFC", name) for name in tiers}
    kinds, ours = {names[name].partition("@")[0] for name in filled}, {TEXT_TIER, WORD_TIER}
    if TEXT_TIER in kinds and kinds <= ours and (asked or "").partition("@")[0] not in ours:
        asked = None  # this is corrected output, and --tier is for the user's own files beside it
    if not asked and len(kinds) <= 1:
        return filled
    wanted = unicodedata.normalize("NFC", asked or TEXT_TIER)
    named = [name for name, plain in names.items() if wanted in (plain, plain.partition("@")[0])]
    if found := named or [name for name, plain in names.items() if fnmatchcase(plain, wanted)]:
        return found
    problem = f"has no tier {asked!r}" if asked else "has several tiers"
    raise UserError(f"{path} {problem}. Name the one with the transcript with --tier: {', '.join(filled)}.")


def _open_elan(path: Path) -> tuple[Any, dict[str, list[tuple]]]:
    """The document, and each tier's annotations."""
    elan = require("pympi.Elan", "annotations")
    document = elan.Eaf()
    document.adocument["{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation"] = ""  # pympi needs it
    document.remove_tier("default")
    try:
        elan.parse_eaf(str(path), document, suppress_version_warning=True)
        return document, {name: document.get_annotation_data_for_tier(name) for name in document.get_tier_names()}
    except Exception as error:  # the library has no error of its own
        raise UserError(f"{path} cannot be read ({cause_of(error)}). Save it again in ELAN.") from None


def _from_elan(path: Path, encoding: str | None) -> Tiers:
    """`encoding` is not needed, since XML names its own."""
    (document, annotations), tiers = _open_elan(path), {}
    for name, own in annotations.items():
        texts: dict[tuple, list[str]] = {}  # a tier may divide its parent's annotation into words with no times
        for start, end, text, *_ in own:
            texts.setdefault((start and start / 1000, end and end / 1000), []).append(text)
        ending = "" if source_columns(name) else name.partition("@")[2]
        speaker = document.get_parameters_for_tier(name).get("PARTICIPANT") or ending or None
        tiers[name] = [Interval(start, end, " ".join(words), speaker) for (start, end), words in texts.items()]
    return tiers


def linked_media(path: Path) -> list[dict[str, str]]:
    """What an ELAN file says of its recordings. Refuses an offset, since its times are then not the recording's."""
    linked = _open_elan(path)[0].media_descriptors if format_suffix(path) == ".eaf" else []
    for offset in (media.get("TIME_ORIGIN", "0") for media in linked):
        if offset.strip("0. "):
            raise UserError(f"{path} has an offset (TIME_ORIGIN) of {offset}. Undo it in ELAN's synchronisation mode.")
    return linked


def linked_recordings(path: Path) -> Iterator[Path]:
    """Where the recordings that an ELAN file links to may be: at either of their addresses, or beside it."""
    for media in linked_media(path):
        written = [media.get(key, "") for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL")]
        addresses = [*written, *map(unquote, written)]  # ELAN does not percent-encode them, but other programs do
        names = [re.sub(r"^file:(//)?(/(?=[A-Za-z]:))?", "", address) for address in addresses]
        yield from (path.parent / name for name in (*names, *(name.rpartition("/")[2] for name in names)))


def _from_textgrid(path: Path, encoding: str | None) -> Tiers:
    """To Praat, the long form and the short are one series of texts and numbers, and all other words are comments."""
    tokens = _PRAAT_TOKEN.finditer("\n".join(line for _, line in numbered_lines(path, encoding)))
    values = (token for token in tokens if token[1] is not None or token[2] == '"' or _NUMBER.fullmatch(token[2] or ""))

    def damaged(token: re.Match | None) -> UserError:
        line = token and token.string.count("\n", 0, token.start()) + 1
        cause = f"line {line} does not fit its header and sizes" if token else "it is cut short"
        return UserError(f"{path} cannot be read ({cause}). Save it again in Praat, as a text file.")

    def take(*kinds: type) -> Iterator[Any]:
        for kind in kinds:
            token = next(values, None)
            if not token or token[0] == '"' or (kind is str) != (token[1] is not None):
                raise damaged(token)
            yield token[1].replace('""', '"') if kind is str else float(token[2])

    tiers: Tiers = {}
    *_, tiers_left = take(str, str, float, float, float)  # the file's type, "TextGrid", its start, its end and its size
    while (tiers_left := tiers_left - 1) >= 0:
        kind, name, _, _, left = take(str, str, float, float, float)
        if kind == "TextTier" and left:
            log.info("%s: leaving out the tier %r, whose points have no audio.", path, name)
        while (left := left - 1) >= 0:
            if kind == "TextTier":
                _, _ = take(float, str)
            else:
                start, end, text = take(float, float, str)
                tiers.setdefault(name, []).append(Interval(max(start, 0.0), end, text))
    if surplus := next(values, None):
        raise damaged(surplus)
    return tiers


def _from_export(path: Path, encoding: str | None) -> Tiers:
    """Its columns are the tier, the speaker, the start, end and perhaps duration in one or more forms, and the text.

    Or it starts with the times, and has a column of text for each tier, which a header names.
    """
    rows = list(_exported_rows(path, encoding))
    header = rows.pop(0)[1] if _is_header(rows[0][1]) else []
    # A spreadsheet may have made 2 of 2.0, so the row with the most decimals shows the columns best.
    timed = (cells for _, cells in rows if _time_columns(cells))
    model = max(timed, key=lambda cells: sum(not cells[at].isdecimal() for at in _time_columns(cells)))
    first, second, *others = _time_columns(model)
    forms, unit = second - first, 1000 if model[first].isdecimal() else 1
    has_duration = second + forms in others
    text_column = second + forms * (2 if has_duration else 1)

    tiers: Tiers = {}
    for number, cells in rows:
        names, texts = header[text_column:] if first == 0 else cells[:1], cells[text_column:]
        try:
            start, end = (parse_seconds(int(cells[at]) if unit > 1 else cells[at], unit) for at in (first, second))
            if start is None or end is None or not cells[text_column - 1] or any(texts[len(names) :]):
                raise ValueError
        except (ValueError, IndexError):
            raise UserError(f"{path}, line {number}: expected times and a text. Export it from ELAN again.") from None
        for name, text in zip(names, texts, strict=False):
            tiers.setdefault(name, []).append(Interval(start, end, text, (cells[1] or None) if first > 1 else None))
    return tiers


def _exported_rows(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells, without the lines in which ELAN names its recordings."""
    for number, line in numbered_lines(path, encoding):
        resaved = re.search(r'([;,])"?[\d:]+\.\d+"?\1"?[\d:]+\.\d', line) if "\t" not in line else None
        delimiter = resaved[1] if resaved else "\t"  # a spreadsheet may have changed it, and added quotation marks
        is_csv = len(line) < csv.field_size_limit() and (resaved or line.startswith('"') or '""' in line)
        cells = next(csv.reader([line], delimiter=delimiter)) if is_csv else line.split(delimiter)
        if line.strip('"\t;, ') and not re.match(r'"?#file:', line):
            yield number, [cell.strip() for cell in cells]


def _is_header(cells: list[str]) -> bool:
    return any(re.match(r"(?i)begin|start", cell) for cell in cells) and not _time_columns(cells)


def _time_columns(cells: list[str]) -> list[int]:
    """The cells that hold the row's times in the first of their forms. Empty unless there is a start and an end."""
    found = ([at for at, cell in enumerate(cells[:-1]) if re.fullmatch(form, cell)] for form in _EXPORTED_TIMES)
    return next((places for places in found if len(places) > 1), [])


def read_stm(path: Path, options: ReadOptions) -> Iterator[Clip]:
    """Lines of "RECORDING CHANNEL SPEAKER START END <LABELS> TEXT". TED-LIUM keeps the recordings in ../sph/."""
    folders = [*audio_folders(path), str(path.absolute().parent.parent / "sph")]
    lines = [(number, line.strip()) for number, line in numbered_lines(path, options.encoding)]
    # TED-LIUM writes "it 's". In other languages, as in the Dutch "'s avonds", that is a word of its own.
    splits_english = any(re.search(r"\b(it|that) 's\b| '(ll|re|ve)\b", line) for _, line in lines)
    for number, line in lines:
        if not line or line.startswith(";;"):  # a comment
            continue
        if not (found := _STM_LINE.fullmatch(line)):
            raise UserError(f"{path}, line {number}: expected a recording, a channel, a speaker, a start and an end.")
        name, channel, speaker, start, end, text = found.groups()
        text = re.sub(r" '(?=(s|t|m|d|ll|re|ve)\b)", "'", text) if splits_english else text
        while _ALTERNATION.search(text):  # from the innermost outwards
            text = " ".join(_ALTERNATION.sub(lambda found: found[1].strip(" @"), text).split())
        row = {"audio": name, "text": text, "start": start, "end": end}
        row |= {"speaker": speaker, "channel": {"1": "a", "2": "b"}.get(channel, channel)}  # STM counts from 1
        yield row_to_clip(row, str(path), number, folders, replace(options, audio_column=None, text_column=None))
