"""Readers for tables: JSON Lines, CSV and TSV, workbooks, and Parquet and Arrow files."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from minasr.core.types import UserError, cause_of
from minasr.data.audio import AUDIO_SUFFIXES, open_arrow, open_parquet
from minasr.data.formats import Findings, Unused
from minasr.data.formats.rows import (
    FORMULA,
    Row,
    audio_folders,
    find_columns,
    resolve_audio,
    role_of,
    row_to_clip,
    scalars,
)
from minasr.data.formats.textfile import MAX_LINE, ascii_head, file_bytes, numbered_lines
from minasr.files import read_json
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import log, plural, require

DELIMITERS = "\t,;|"
MAX_TITLE_LINES = 50  # the header is among this many lines
AUDIO_NAME = re.compile("|".join(re.escape(suffix) + r"\b" for suffix in AUDIO_SUFFIXES), re.IGNORECASE)
_ESCAPE = re.compile(f"^'(?={FORMULA})")
_NOT_SPACE = re.compile(r"\S")


def read_json_lines(path: Path, options: ReadOptions) -> Iterator[Clip]:
    """JSON objects one after another, usually one a line; or an array, whose rows are counted in place of lines."""
    # Numbers are kept as written, so that a transcript of 1.50 does not become 1.5.
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=str, strict=False)
    text = "\n".join(line for _, line in numbered_lines(path, options.encoding))
    folders, line, start, end = audio_folders(path), 1, 0, 0
    try:
        while found := _NOT_SPACE.search(text, end):
            number = line = line + text.count("\n", start, found.start())
            start = found.start()
            value, end = decoder.raw_decode(text, start)
            for number, entry in enumerate(value, 1) if isinstance(value, list) else [(line, value)]:
                for row in _flat_rows(entry):
                    # Lhotse's own paths start from the working folder.
                    roots = [*folders, os.getcwd()] if "supervisions" in entry else folders
                    yield row_to_clip(row, str(path), number, roots, options)
    except RecursionError:
        raise UserError(f"{path}, line {number}: the JSON is nested too deeply. Export it again.") from None
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {number}: not valid JSON Lines ({error.msg}). "
            'Each line should look like {"audio": "a.wav", "text": "hello"}'
        ) from None
    except ValueError as error:
        raise UserError(f"{path}, line {number}: {error}.") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path}, line {number}: the row lacks a part ({error!r}). Export it again.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice. Remove one")
    return row


def _flat_rows(row: Any) -> list[Row]:
    """Lhotse and Label Studio nest several rows in one."""
    if not isinstance(row, dict):
        raise ValueError('not a JSON object. A row should look like {"audio": "a.wav", "text": "hello"}')
    if isinstance(row.get("supervisions"), list):
        return list(_from_lhotse_cut(row))
    if isinstance(row.get("annotations"), list) and isinstance(row.get("data"), dict):
        return list(_from_label_studio_task(row))
    return [row]


def _from_lhotse_cut(cut: Row) -> Iterator[Row]:
    """A row for each supervision, whose times count from its cut's start."""
    if cut["recording"].get("transforms"):
        raise ValueError("this cut's audio is made by a transform. Save the cuts' audio with `save_audios`")
    for supervision in cut["supervisions"] or [{"start": 0, "duration": cut["duration"]}]:
        channels = supervision.get("channel", cut.get("channel", 0))
        channels = channels if isinstance(channels, list) else [channels]
        sources = cut["recording"]["sources"]
        if lacking := set(channels).difference(*(each["channels"] for each in sources)):
            raise ValueError(f"this cut's recording has no channel {lacking.pop()}. Correct it, or export it again")
        source = next(each for each in sources if channels[0] in each["channels"])
        if source["type"] != "file":
            raise ValueError(f"its audio comes from a {source['type']}, which minasr never runs or fetches. Use files")
        start = max(round(float(cut["start"]) + float(supervision["start"]), 6), 0.0)
        if math.isnan(start):
            raise ValueError("this cut's start is not a number. Export it again")
        row = {
            "audio": source["source"],
            "text": supervision.get("text") or "",
            "start": start,
            "duration": supervision["duration"],
        }
        row["channel"] = [source["channels"].index(channel) for channel in channels if channel in source["channels"]]
        yield row | {name: supervision.get(name) for name in ("id", "speaker", "language")}


def _from_label_studio_task(task: Row) -> Iterator[Row]:
    """The task's newest annotation: one text for the recording, or one for each region."""
    paths = [cell for cell in task["data"].values() if os.path.splitext(str(cell))[1].lower() in AUDIO_SUFFIXES]
    audio = paths[0] if paths else task["data"]["audio"]
    done = [each for each in task["annotations"] if not each.get("was_cancelled")]
    values = [each["value"] for each in (done[-1]["result"] if done else ()) if each["type"] == "textarea"]
    for value in values or [{"text": []}]:
        times = {name: value[name] for name in ("start", "end") if name in value}
        yield {"audio": audio, "text": " ".join(value["text"]), "id": task.get("id"), **times}


class _Line(NamedTuple):
    """A line near the top of a table, split at one of the delimiters."""

    number: int  # 0 for a header that the file itself lacks
    cells: list[str]
    delimiter: str = ""


def read_delimited(path: Path, options: ReadOptions) -> Findings:
    """CSV, or the like with tabs, semicolons or bars. The delimiter is the one that splits the header into names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = [line for _, line in numbered_lines(path, options.encoding)]
    if not any(map(str.strip, lines)):
        return
    top = [
        _Line(number, line.split("|") if delimiter == "|" else next(csv.reader([line], delimiter=delimiter)), delimiter)
        for number, line in enumerate(lines[:MAX_TITLE_LINES], 1)
        for delimiter in DELIMITERS
    ]
    header = _find_header(top, path, options)
    yield from _titles([line for line in top if line.delimiter == header.delimiter], header, path)
    roles, folders = [role_of(name, options) for name in header.cells], audio_folders(path)
    fewest_cells = max((count for count, role in enumerate(roles, 1) if role in ("audio", "text")), default=1)
    if header.delimiter == "," and not header.number:  # or a comma in the first row's text would pass for a column
        fewest_cells = len(roles)
    body = lines[header.number :]
    if not lines[max(header.number - 1, 0)].lstrip().startswith('"'):  # or else every cell is in quotes
        body = [_quoted(line, header.delimiter) if _quotes_are_text(line, header) else line for line in body]
    body = [line.rstrip(" ") + "\n" for line in body]
    reader = csv.reader(body, delimiter=header.delimiter, strict=True, skipinitialspace=True)
    number = header.number + 1  # of the line on which the next row begins
    try:
        for cells in reader:
            if row := _as_row(cells, header):
                if any(cell.strip() for cell in cells[len(roles) :]) or len(cells) < fewest_cells:
                    raise csv.Error(f"{plural(len(cells), 'cell')} where the first row has {len(roles)}")
                _refuse_doubtful_cells(cells, roles, header.delimiter)
                yield row_to_clip(row, str(path), number, folders, options)
            number = header.number + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: {error}. Put double quotes around a cell that holds {header.delimiter!r} "
            "or a quotation mark, and double each mark inside it."
        ) from None


def _find_header(top: list[_Line], path: Path, options: ReadOptions) -> _Line:
    """The first line with the most known column names. What stands above it is a title."""
    best = max(top, key=lambda line: (_header_score(line.cells, options), -line.number, len(line.cells)))
    names = [cell.strip().strip('"') for cell in best.cells]
    try:
        find_columns(tuple(names), options)
    except ValueError as error:
        if header := _header_by_position(top, path):
            return header
        raise UserError(f"{path}, line {best.number}: {error}. The table needs a header row.") from None
    return best._replace(cells=names)


def _titles(top: list[_Line], header: _Line, path: Path) -> Iterator[Unused]:
    for number, cells, _ in top[: max(header.number - 1, 0)]:
        if filled := [cell for cell in cells if cell.strip()]:
            is_row = len(filled) > 1 and AUDIO_NAME.search(" ".join(filled))  # as when the header was sorted too
            yield Unused(f"{path}, line {number}", "it is above the header", "Move it below" if is_row else None)


def _header_score(cells: list[Any], options: ReadOptions) -> tuple[int, int]:
    """How much the cells look like a header: how many of audio and text they name, and how many roles in all."""
    roles = {role_of(str(cell), options) for cell in cells} - {None}
    return len(roles & {"audio", "text"}), len(roles)


def _header_by_position(top: list[_Line], path: Path) -> _Line | None:
    """As in LJSpeech and FLEURS: the audio is the first cell that names a file, and the text the last long one."""
    folders = audio_folders(path)
    for _, first, delimiter in (line for line in top if line.number == 1):
        is_file = [os.path.isfile(resolve_audio(cell.strip('"'), folders)) for cell in first[:-1]]
        if not any(is_file):
            continue
        audio = is_file.index(True)
        rows = [line.cells for line in top if line.delimiter == delimiter and len(line.cells) == len(first)]
        columns = {at: " ".join(row[at] for row in rows) for at in range(audio + 1, len(first))}
        # FLEURS has a column in which the words are spelt out, l i k e | t h i s.
        letters = {at: 0 if " | " in column else sum(map(str.isalpha, column)) for at, column in columns.items()}
        text = max(at for at, count in letters.items() if count >= 0.8 * max(letters.values()))
        log.info("%s has no header, so column %d is taken as the audio, and %d as the text.", path, audio + 1, text + 1)
        names = [{audio: "audio", text: "text"}.get(at, f"column {at + 1}") for at in range(len(first))]
        return _Line(0, names, delimiter)
    return None


def _as_row(cells: list[str], header: _Line) -> Row:
    """Column name -> cell. Empty for a blank row, and for a second header where two files were joined."""
    stripped = [cell.strip() for cell in cells]
    if not any(stripped) or stripped == header.cells:
        return {}
    row = {name: cell for name, cell in zip_longest(header.cells, cells, fillvalue="") if name}
    if "confidence" in row or "hypothesis" in row:  # minasr wrote this table, and put an apostrophe before a formula
        return {_ESCAPE.sub("", name): _ESCAPE.sub("", cell) for name, cell in row.items()}
    return row


def _quotes_are_text(line: str, header: _Line) -> bool:
    """CSV quotes awkward cells. LJSpeech and Common Voice never do, and other TSV files may or may not."""
    if header.delimiter != "\t":
        return header.delimiter == "|" and not header.number
    cells = line.split("\t")
    quoted = [cell for cell in cells if cell.startswith('"')]
    is_common_voice = {"path", "sentence"} <= set(map(str.lower, header.cells))
    if len(cells) != len(header.cells):  # a tab or a line break inside quotes, or empty cells left off the end
        return bool(quoted) and is_common_voice and len(cells) < len(header.cells) and cells[-1] not in quoted
    are_valid_csv = all(re.fullmatch(r'"([^"]|"")*"', cell) for cell in quoted)
    return bool(quoted) and (not are_valid_csv or (is_common_voice and not any('""' in cell for cell in quoted)))


def _quoted(line: str, delimiter: str) -> str:
    """A line as a spreadsheet would have written it."""
    return delimiter.join('"' + cell.replace('"', '""') + '"' for cell in line.split(delimiter))


def _refuse_doubtful_cells(cells: list[str], roles: list[str | None], delimiter: str) -> None:
    for cell, role in zip(cells, roles, strict=False):
        if "\n" in cell and len(AUDIO_NAME.findall(" ".join(cells))) > 1:  # it has swallowed the next row
            raise csv.Error("a quotation mark is opened and not closed")
        if delimiter == "," and role in ("start", "end") and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell.strip()):
            whole, decimal = cell.replace(",", ""), cell.replace(",", ".")
            raise csv.Error(f"{cell} could be thousands or a decimal; write {whole} or {decimal}")


def is_transcript(path: Path) -> bool:
    """Whether it is a CSV file as `transcribe --out` writes them: one recording's rows, under that recording's name."""
    if path.suffix.lower() != ".csv" or not path.is_file():
        return False
    header, _, rows = ascii_head(file_bytes(path)).partition("\n")
    name = ascii_head(os.fsencode(path.name)).partition(".")[0]
    return "confidence" in header and (f"{name}." in rows or not rows.strip())


def read_workbook(path: Path, options: ReadOptions) -> Findings:
    """Reads the first sheet that has audio and text columns."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(file_bytes(path)))
        names = workbook.sheet_names
        sheets = [workbook.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names]
    except (OSError, CalamineError) as error:
        raise UserError(f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV UTF-8.") from None
    sheet = max(sheets, key=lambda rows: _header_score(sum(rows[:MAX_TITLE_LINES], []), options)[0])
    for name, other in zip(names, sheets, strict=True):
        if other and other is not sheet:
            yield Unused(f"{path}, sheet {name!r}", "only one sheet is read")
    # A sheet keeps every number as a float, and a transcript of 7 must not become 7.0.
    rows = [[str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row] for row in sheet]
    if lines := [_Line(number, cells) for number, cells in enumerate(rows, 1)]:
        header, folders = _find_header(lines[:MAX_TITLE_LINES], path, options), audio_folders(path)
        yield from _titles(lines, header, path)
        for line in lines[header.number :]:
            if row := _as_row(line.cells, header):
                yield row_to_clip(row, str(path), line.number, folders, options)


def read_arrow(path: Path, options: ReadOptions) -> Iterator[Clip]:
    """A Parquet or Arrow file. Audio that is stored inside it stays there, and is fetched when it is wanted."""
    folders, location = audio_folders(path), str(path.absolute())
    try:
        is_parquet = path.suffix.lower() == ".parquet"
        batches = open_parquet(location).iter_batches(64) if is_parquet else open_arrow(location).to_batches(64)
        for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            column = find_columns(tuple(row), options)["audio"]
            sound = row[column]
            inside = isinstance(sound, bytes) or isinstance(sound, dict) and (sound.get("bytes") or sound.get("array"))
            cells = scalars(row) | {column: location if inside else sound}
            clip = row_to_clip(cells, str(path), index + 1, folders, options)
            yield clip._replace(embedded=(column, index)) if inside else clip
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as a table: {error}. If it is cut off, copy it again.") from None


def read_saved_dataset(state: Path, options: ReadOptions) -> Iterator[Clip]:
    """A folder from `datasets`' `save_to_disk`, whose state.json lists its Arrow files."""
    for entry in read_json(state).get("_data_files", []):
        yield from read_arrow(state.parent / entry["filename"], options)


def download_dataset(name: str, subset: str | None, choose_split: Callable[[list[str]], str]) -> list[Path]:
    """The Arrow files of one split of a dataset on the hub."""
    datasets = require("datasets", "datasets")
    try:
        files = datasets.load_dataset_builder(name, subset).config.data_files
        split = choose_split(list(map(str, files)))
        # Given only `split`, the library would download and prepare all the others too.
        only = {split: list(files[split])}
        dataset = datasets.load_dataset(name, subset, data_files=only, split=split, verification_mode="no_checks")
    except UserError:
        raise
    except Exception as error:  # the library has no common base for its errors
        raise UserError(
            f"{name} is neither a path here nor a dataset that the hub gave ({cause_of(error)}). If it is a folder of "
            f"recordings on the hub, fetch it with `hf download {name} --repo-type dataset --local-dir FOLDER`."
        ) from None
    return [Path(entry["filename"]) for entry in dataset.cache_files]
