"""Explain a WER: by group of clips, by word, and as one HTML page. Its template, report.html, escapes users' text."""

import base64
import io
import os
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import regex

from minasr.core.types import SAMPLE_RATE, UserError
from minasr.core.wer import total
from minasr.data import audio
from minasr.data.formats.rows import role_of
from minasr.data.libsndfile import soundfile
from minasr.decoding.recordings import StreamReader
from minasr.files import path_from
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.scoring.error_rates import ClipScore, aligned_words, interval, sampling_of
from minasr.text.normalizers import characters_of
from minasr.utils import plural

# Together these keep a page under about 10 MB, whatever the corpus.
MAX_CLIPS, MAX_WORDS, MAX_GROUPS, MAX_CHARACTERS = 100, 400, 50, 200
MAX_CLIP_SECONDS, MAX_AUDIO_BYTES = 30, 6_000_000
DURATION_EDGES = (2, 5, 10, 20, 30)
_DURATION_NAMES = ("under 2 s", "2 to 5 s", "5 to 10 s", "10 to 20 s", "20 to 30 s", "over 30 s")


def _groups_of(clip: Clip) -> dict[str, str | None]:
    """The clip's group under each column that --by can name."""
    duration = None if clip.seconds is None else _DURATION_NAMES[bisect(DURATION_EDGES, clip.seconds)]
    others = {name.casefold(): value for name, value in (clip.columns or {}).items()}
    return {**others, "speaker": clip.speaker, "language": clip.language, "duration": duration}


def column_names(clips: Iterable[Clip]) -> set[str]:
    """The columns that have a value in some row."""
    return {name for clip in clips for name, value in _groups_of(clip).items() if value}


def columns_named(wanted: Iterable[str], names: set[str], options: ReadOptions) -> list[str]:
    """The `names` that --by means. A column also goes by its role: client_id, say, was read as the speaker."""
    columns = {name: name.casefold() if name.casefold() in names else role_of(name, options) or "" for name in wanted}
    if unknown := [name for name, column in columns.items() if column not in names]:
        raise UserError(f"The corpus has no column {unknown[0]!r} to group by. It has: {', '.join(sorted(names))}.")
    return list(columns.values())


def breakdown(rows: Sequence[ClipScore], columns: list[str], most_confusions: int, unit: str | None) -> dict[str, Any]:
    """The figures of --by and --confusions."""
    figures = {"by": {column: by_column(rows, column) for column in columns}} if columns else {}
    return figures | ({"confusions": confusions(rows, most_confusions, unit)} if most_confusions else {})


def by_column(rows: Sequence[ClipScore], column: str) -> list[dict[str, Any]]:
    """Each group's scores: durations in order, and anything else worst first."""
    groups = defaultdict(list)
    for row in rows:
        groups[_groups_of(row.clip).get(column) or "(empty)"].append(row)
    results: list[dict[str, Any]] = [
        {
            "value": value,
            "utterances": len(members),
            "wer": total(row.words for row in members).rate,
            "wer_interval": interval([row.words for row in members], sampling_of([row.clip for row in members]).groups),
            "cer": total(row.characters for row in members).rate,
        }
        for value, members in groups.items()
    ]
    if column == "duration":
        return sorted(results, key=lambda result: (*_DURATION_NAMES, "(empty)").index(result["value"]))
    return sorted(results, key=lambda result: -result["wer"])


def confusions(rows: Sequence[ClipScore], count: int, unit: str | None = None) -> list[dict[str, Any]]:
    """The commonest errors in words or characters. A deletion has no hypothesis, and an insertion no reference."""

    def aligned(row: ClipScore) -> list[tuple[str, str]]:
        if unit != "characters":
            return aligned_words(*row.normalized)
        # A letter goes with its marks, so that a wrong tone shows on its vowel.
        spelt = (" ".join(regex.findall(r"\X", characters_of(text).replace(" ", "␣"))) for text in row.normalized)
        return aligned_words(*spelt)

    pairs = (pair for row in rows if row.words.count for pair in aligned(row))
    commonest = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(count)
    return [{"reference": said, "hypothesis": written, "count": times} for (said, written), times in commonest]


def seen_from(output: Path | None, name: str) -> str:
    """A path as an output names it. Outputs are shared, and an absolute path has the user's name in it."""
    is_path = os.path.isabs(name) or os.path.exists(name)  # and not a hub name, or a row's id
    return path_from(output, name) if output and is_path else name


def render(
    headline: Sequence[str],
    tables: dict[str, list[list[Any]]],
    rows: Sequence[ClipScore],
    by_characters: bool,
    compared: Sequence[ClipScore] = (),
    output: Path | None = None,
) -> str:
    """`tables` maps a title to its rows, of which the first is the header. `compared` are another system's `rows`."""

    def severity(row: ClipScore) -> tuple[int, float]:
        errors = row.characters if by_characters else row.words
        return errors.count, errors.rate

    def where(clip: Clip) -> str:
        return clip._replace(audio=seen_from(output, clip.audio), source=seen_from(output, clip.source)).where

    wrong = sorted((row for row in rows if row.words.count), key=severity, reverse=True)
    others = {id(row): other for row, other in zip(rows, compared, strict=False)}
    clips = ((entry, others.get(id(entry[0]))) for entry in _entries(wrong[:MAX_CLIPS]))
    templates = jinja2.Environment(loader=jinja2.PackageLoader("minasr", "scoring"), autoescape=True)
    templates.filters["short"] = _truncated
    templates.globals |= {"plural": plural, "basename": os.path.basename, "where": where}
    templates.globals |= {"max_clips": MAX_CLIPS, "max_words": MAX_WORDS, "max_groups": MAX_GROUPS}
    return templates.get_template("report.html").render(
        headline=headline, tables=tables, clips=clips, wrong=len(wrong), total=len(rows)
    )


def _entries(rows: Sequence[ClipScore]) -> Iterator[tuple[ClipScore, list[tuple[str, str]], str, str]]:
    """Each row with its aligned words, its sound, and a note on the sound."""
    audio_bytes = 0
    for row in rows:
        sound, note = "", "No audio, to keep the page small."
        if audio_bytes < MAX_AUDIO_BYTES:
            try:
                sound = _mp3(row.clip)
                note = f"the first {MAX_CLIP_SECONDS} s" if (row.clip.seconds or 0) > MAX_CLIP_SECONDS else ""
            except (UserError, soundfile.LibsndfileError):
                note = "The audio could not be read."
        audio_bytes += len(sound)
        yield row, aligned_words(*row.normalized), sound, note


def _mp3(clip: Clip) -> str:
    """The start of the clip, in base 64."""
    file = io.BytesIO()
    wave = StreamReader(audio.stream(clip)).read(0, MAX_CLIP_SECONDS * SAMPLE_RATE)
    soundfile.write(file, wave.clip(-1, 1), SAMPLE_RATE, format="MP3")
    return base64.b64encode(file.getvalue()).decode()


def _truncated(value: object, limit: int = MAX_CHARACTERS) -> str:
    text = str(value)
    return text if len(text) <= limit else text[:limit] + "…"
