"""Clips with their results, as a table that a spreadsheet opens and that is itself a corpus."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minasr.data.formats.rows import FORMULA, Row, chosen_channels, simplified
from minasr.files import path_from
from minasr.records import Clip
from minasr.scoring.error_rates import ClipScore, Evaluation


def corpus_row(clip: Clip, results: Row) -> Row:
    """The cells that describe a clip, and then the `results`. A cell that is None is left out."""
    own = clip.columns or {}
    row: Row = {"audio": clip.audio, "text": clip.text}
    if clip.start or clip.end:
        row |= {"start": clip.start, "end": clip.end}
    row |= {"duration": clip.seconds and round(clip.seconds, 3), "speaker": clip.speaker, "language": clip.language}
    if clip.channels and not chosen_channels(own):
        row["channel"] = ",".join(map(str, clip.channels))
    if clip.track is not None and "track" not in map(simplified, own):
        row["track"] = clip.track
    if clip.embedded:
        row["embedded"] = json.dumps(clip.embedded)

    taken = set(map(simplified, [*row, *results]))
    for name, cell in own.items():
        while simplified(name) in taken:  # the corpus may have a score of its own, say
            name = f"corpus_{name}"
        taken.add(simplified(name))
        row[name] = cell
    return {name: cell for name, cell in (row | results).items() if cell is not None}


def as_csv(rows: Sequence[Row], last_columns: Sequence[str], output: Path) -> str:
    """Excel needs the byte order mark to read UTF-8."""
    present = dict.fromkeys(name for row in rows for name in row)
    names = [*(name for name in present if name not in last_columns), *last_columns]
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_without_formula, names))
    for row in rows:
        audio = path_from(output, row["audio"]) if Path(row["audio"]).is_absolute() else row["audio"]
        writer.writerow(_without_formula(audio if name == "audio" else row.get(name, "")) for name in names)
    return "\ufeff" + file.getvalue()


def _without_formula(cell: Any) -> str:
    """A spreadsheet would run a cell that starts as a formula does. The corpus reader takes the apostrophe off."""
    text = str(cell)
    is_negative_number = re.fullmatch(r"-\d+(\.\d+)?", text)
    return f"'{text}" if re.match(FORMULA, text) and not is_negative_number else text


def per_clip_table(result: Evaluation, other: Evaluation | None, output: Path) -> str:
    """For --per-clip, in the corpus's order."""
    rows, results = [], {}
    for index, row in enumerate(result.rows):
        results = {"reference_words": row.words.length, **_errors(row)}
        if other:
            results |= {f"compared_{name}": cell for name, cell in _errors(other.rows[index]).items()}
        rows.append(corpus_row(row.clip, results))
    return as_csv(rows, list(results), output)


def _errors(row: ClipScore) -> Row:
    edits = {name: getattr(row.words, name) for name in ("substitutions", "deletions", "insertions")}
    rates = {"wer": round(row.words.rate, 4), "cer": round(row.characters.rate, 4)}
    return {"hypothesis": row.hypothesis, "errors": row.words.count, **edits, **rates}
