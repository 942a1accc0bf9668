"""Readers for manifests: JSON Lines, CSV or TSV (Common Voice's and Hugging Face's among them), and workbooks."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats.columns import audio_folders, find_columns, resolve_audio, role_of, rows_to_clips
from minasr.data.formats.textfile import MAX_LINE, file_bytes, numbered_lines
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import log, plural

Rows = Iterator[tuple[int, dict[str, Any]]]

DELIMITERS = "\t,;|"
MAX_TITLE_LINES = 50
AUDIO_NAME = re.compile("|".join(re.escape(suffix) + r"\b" for suffix in AUDIO_SUFFIXES), re.IGNORECASE)


def read_json_lines(path: Path, options: ReadOptions) -> Iterable[Clip]:
    return rows_to_clips(_json_rows(path, options), path, options)


def read_delimited(path: Path, options: ReadOptions) -> Iterable[Clip]:
    return rows_to_clips(_delimited_rows(path, options), path, options)


def read_workbook(path: Path, options: ReadOptions) -> Iterable[Clip]:
    """Its first sheet that has audio and text columns."""
    return rows_to_clips(_workbook_rows(path, options), path, options)


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return row


def _json_rows(path: Path, options: ReadOptions) -> Rows:
    """JSON Lines; or one JSON array, whose rows are then counted in place of lines."""
    # Numbers are kept as written, so that a transcript of 1.50 does not become 1.5.
    decode = json.JSONDecoder(object_pairs_hook=_no_repeats, parse_float=str, strict=False).decode
    lines = ((number, line) for number, line in numbered_lines(path, options.encoding) if line.strip())
    number, first = next(lines, (0, ""))
    try:
        if first.lstrip().startswith("["):
            rows = enumerate(decode("\n".join([first, *(line for _, line in lines)])), 1)
        else:
            rows = (((number := at), decode(line)) for at, line in chain([(number, first)] if first else [], lines))  # type: ignore[assignment]
        for number, row in rows:
            if not isinstance(row, dict):
                raise ValueError("not an object")
            _refuse_half_characters(row, options)
            try:
                yield from ((number, flat) for flat in flattened(row))
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}, line {number}: not valid JSON Lines ({getattr(error, 'msg', error)}). "
            'Each line should look like {"audio": "a.wav", "text": "hello"}'
        ) from None


def _refuse_half_characters(row: dict[str, Any], options: ReadOptions) -> None:
    """JSON can spell half of a surrogate pair. In a path, some of those stand for bytes that are not UTF-8."""
    for name, cell in row.items():
        if isinstance(cell, str) and not cell.isascii():
            cell.encode(errors="surrogateescape" if role_of(name, options) == "audio" else "strict")


def _delimited_rows(path: Path, options: ReadOptions) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = numbered_lines(path, options.encoding)
    top = list(islice(lines, MAX_TITLE_LINES))
    if not any(line.strip() for _, line in top):
        return
    splits = [
        (number, delimiter, line.split("|") if delimiter == "|" else next(csv.reader([line], delimiter=delimiter), []))
        for number, line in top
        for delimiter in DELIMITERS
    ]
    header_line, delimiter, header = _find_header(splits, path, options)
    roles = [role_of(name, options) for name in header]
    last_needed = max(at for at, role in enumerate(roles) if role in ("audio", "text"))

    body = (line for _, line in chain(top[header_line:], lines))
    is_ljspeech = delimiter == "|" and not header_line and not top[0][1].startswith('"')
    if is_ljspeech:  # which has no quoting
        body = (_quoted(line, "|") for line in body)
    elif delimiter == "\t" and not top[max(header_line - 1, 0)][1].lstrip().startswith('"'):
        common_voice = {"path", "sentence"} <= {name.lower() for name in header}
        body = (_quoted(line) if _quotes_are_text(line, len(header), common_voice) else line for line in body)
    body = (line.rstrip(" ") + "\n" for line in body)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    number = header_line + 1  # of the line on which the next row begins
    try:
        for cells in reader:
            if any("\n" in cell for cell in cells) and len(AUDIO_NAME.findall(" ".join(cells))) > 1:
                raise csv.Error("a quotation mark is opened and not closed")  # it has swallowed the next row
            if not _is_filler(cells, header):
                if any(cell.strip() for cell in cells[len(header) :]) or len(cells) <= last_needed:
                    raise csv.Error(f"{plural(len(cells), 'cell')} where the header has {len(header)}")
                if delimiter == ",":
                    _refuse_doubtful_times(cells, roles)
                yield number, _named(cells, header)
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: {error}. Put double quotes around a cell that holds {delimiter!r} "
            "or a quotation mark, and double each mark inside it."
        ) from None


def _workbook_rows(path: Path, options: ReadOptions) -> Rows:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(file_bytes(path)))
        sheets = [workbook.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in workbook.sheet_names]
    except (OSError, CalamineError) as error:
        raise UserError(f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV UTF-8.") from None
    roles = [{role_of(str(cell), options) for row in each[:MAX_TITLE_LINES] for cell in row} for each in sheets]
    sheet = max(zip(sheets, roles, strict=True), key=lambda pair: len(pair[1] & {"audio", "text"}))[0]
    # A sheet keeps every number as a float, and a transcript of 7 must not become 7.0.
    rows = [[str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row] for row in sheet]
    if rows:
        top = [(number, "", cells) for number, cells in enumerate(rows[:MAX_TITLE_LINES], 1)]
        header_line, _, header = _find_header(top, path, options)
        for number, cells in enumerate(rows[header_line:], header_line + 1):
            if not _is_filler(cells, header):
                yield number, _named(cells, header)


def _find_header(top: list[tuple[int, str, list[str]]], path: Path, options: ReadOptions) -> tuple[int, str, list[str]]:
    """Of these (line number, delimiter, cells), the one with the most known column names. Above it is a title."""
    best_rank, best = (-1, 0, 0, 0), top[0]
    for number, delimiter, cells in top:
        names = [cell.strip().strip('"') for cell in cells]
        roles = {role_of(name, options) for name in names} - {None}
        rank = len(roles & {"audio", "text"}), len(roles), -number, len(names)
        if best_rank[0] > 0 and number > best[0] and AUDIO_NAME.search(" ".join(cells)):
            break  # the data has begun
        if rank > best_rank:
            best_rank, best = rank, (number, delimiter, names)
    try:
        find_columns(tuple(best[2]), options)
    except ValueError as error:
        if made_up := _made_up_header(top, path):
            return 0, *made_up
        raise UserError(f"{path}, line {best[0]}: {error}. The table needs a header row.") from None
    return best


def _made_up_header(top: list[tuple[int, str, list[str]]], path: Path) -> tuple[str, list[str]] | None:
    """The delimiter and column names, if a cell of the first row is a recording. The text is the last with words."""
    folders = audio_folders(path)
    for _, delimiter, first in (split for split in top if split[0] == 1 and len(split[2]) > 1):
        names = [cell.strip('"') for cell in first[:-1]]
        found = (
            at for at, name in enumerate(names) if 0 < len(name) < 256 and os.path.isfile(resolve_audio(name, folders))
        )
        if (audio := next(found, None)) is None:
            continue
        rows = [cells for _, own, cells in top if own == delimiter and len(cells) == len(first)]
        columns = [" ".join(column) for column in zip(*rows, strict=True)]
        # FLEURS has a column in which the words are spelt out, l i k e | t h i s.
        letters = {
            at: sum(map(str.isalpha, column)) * (" | " not in column) for at, column in enumerate(columns) if at > audio
        }
        text = max(at for at, count in letters.items() if count >= 0.8 * max(letters.values()))
        log.info(
            "%s has no header, so column %d is taken as the audio, and column %d as the text.",
            path,
            audio + 1,
            text + 1,
        )
        return delimiter, [{audio: "audio", text: "text"}.get(at, f"column {at + 1}") for at in range(len(first))]
    return None


def _is_filler(cells: list[str], header: list[str]) -> bool:
    """An empty row, or the header again where two files were joined."""
    stripped = [cell.strip() for cell in cells]
    return not any(stripped) or stripped == header


def _named(cells: list[str], header: list[str]) -> dict[str, str]:
    return {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}


def _quotes_are_text(line: str, width: int, common_voice: bool) -> bool:
    """Spreadsheets quote awkward cells, but in Common Voice's files and many others a quotation mark is only text."""
    cells = line.split("\t")
    quoted = [cell for cell in cells if cell.startswith('"')]
    if not quoted:
        return False
    if len(cells) != width:  # a tab or a line break inside quotes
        return common_voice and len(cells) < width and cells[-1] not in quoted
    well_formed = all(re.fullmatch(r'"([^"]|"")*"', cell) for cell in quoted)
    return not well_formed or (common_voice and not any('""' in cell for cell in quoted))


def _quoted(line: str, delimiter: str = "\t") -> str:
    """A line as a spreadsheet would have written it."""
    return delimiter.join('"' + cell.replace('"', '""') + '"' for cell in line.split(delimiter))


def _refuse_doubtful_times(cells: list[str], roles: list[str | None]) -> None:
    for cell, role in zip(cells, roles, strict=False):
        if role in ("start", "end") and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell.strip()):
            raise csv.Error(f"{cell} could be thousands or a decimal; write the time with a point")


# Rows that other tools nest inside each other, as flat rows: Lhotse's cuts, and Label Studio's tasks.

Row = dict[str, Any]


def flattened(row: Row) -> list[Row]:
    """Any other row comes back as it is. Raises ValueError, with the cure, for an export that cannot be used."""
    try:
        if isinstance(row.get("supervisions"), list):
            return list(_from_cut(row))
        if isinstance(row.get("annotations"), list) and isinstance(row.get("data"), dict):
            return list(_from_task(row))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"this export lacks a part ({error!r}). Export it again") from None
    is_part_of_lhotse = {"sources", "sampling_rate"} <= row.keys() or {"recording_id", "start", "channel"} <= row.keys()
    if "tracks" in row and row.get("type") == "MixedCut":
        raise ValueError("a mixed Lhotse cut has no file of its own. Save the cuts' audio with `save_audios`")
    if is_part_of_lhotse and not any(_is_path(cell) for cell in row.values()):
        raise ValueError("this is one of Lhotse's manifests, but not its cuts. Make those with `lhotse cut simple`")
    return [row]


def _is_path(cell: Any) -> bool:
    return isinstance(cell, str) and os.path.splitext(cell)[1].lower() in AUDIO_SUFFIXES


def _from_cut(cut: Row) -> Iterator[Row]:
    """A supervision's times count from its cut's start."""
    if cut["recording"].get("transforms"):
        raise ValueError("this cut's audio is made by a transform. Save the cuts' audio with `save_audios`")
    for said in cut["supervisions"] or [{"start": 0, "duration": cut["duration"]}]:
        channels = said.get("channel", cut.get("channel", 0))
        channels = channels if isinstance(channels, list) else [channels]
        source = next(each for each in cut["recording"]["sources"] if channels[0] in each["channels"])
        if source["type"] != "file":
            raise ValueError(f"its audio comes from a {source['type']}, which minasr never runs or fetches. Use files")
        start = max(round(float(cut["start"]) + float(said["start"]), 6), 0.0)
        if math.isnan(start):
            raise ValueError("this cut's start is not a number. Export it again")
        row = {"audio": source["source"], "text": said.get("text") or "", "start": start, "duration": said["duration"]}
        row["channel"] = [source["channels"].index(channel) for channel in channels if channel in source["channels"]]
        yield row | {name: said.get(name) for name in ("id", "speaker", "language")}


def _from_task(task: Row) -> Iterator[Row]:
    """Its newest annotation: one text for the recording, or one for each region."""
    audio = next(filter(_is_path, task["data"].values()), None) or task["data"]["audio"]
    done = [each for each in task["annotations"] if not each.get("was_cancelled")]
    values = [each["value"] for each in (done[-1]["result"] if done else ()) if each["type"] == "textarea"]
    for value in values or [{"text": []}]:
        times = {name: value[name] for name in ("start", "end") if name in value}
        yield {"audio": audio, "text": " ".join(value["text"]), "id": task.get("id"), **times}
