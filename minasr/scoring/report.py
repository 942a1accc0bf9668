"""Explain a WER: by group of clips, by word, and as one HTML page. Its template, report.html, escapes users' text."""

import base64
import io
import os
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import regex

from minasr.core.types import SAMPLE_RATE, UserError
from minasr.core.wer import Errors, total
from minasr.data import audio
from minasr.data.formats.rows import role_of, simplified
from minasr.data.libsndfile import soundfile
from minasr.decoding.recordings import StreamReader
from minasr.files import path_from
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.scoring.error_rates import ClipScore, Evaluation, aligned_words, interval, paired_difference, sampling_of
from minasr.scoring.summary import headline, tables
from minasr.scoring.terms import errors_of, score_numbers, score_terms
from minasr.text.normalizers import characters_of
from minasr.utils import plural

# Together these keep a page under about 10 MB, whatever the corpus.
MAX_CLIPS, MAX_CHANGED, MAX_WORDS, MAX_GROUPS, MAX_CHARACTERS = 100, 10, 400, 50, 200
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
    known = {simplified(name): name for name in names}
    columns = {name: known.get(simplified(name)) or role_of(name, options) or "" for name in wanted}
    if unknown := [name for name, column in columns.items() if column not in names]:
        raise UserError(f"The corpus has no column {unknown[0]!r} to group by. It has: {', '.join(sorted(names))}.")
    return list(columns.values())


@dataclass(frozen=True)
class Details:
    """What is asked for besides the error rates: --by, --terms, --confusions and --confusion-unit."""

    columns: Sequence[str] = ()
    terms: Sequence[str] = ()
    confusions: int = 0
    confusion_unit: str | None = None


def explained(result: Evaluation, details: Details) -> Evaluation:
    return replace(
        result,
        numbers=score_numbers(result),
        by={column: by_column(result.rows, column) for column in details.columns} or None,
        confusions=confusions(result.rows, details.confusions, details.confusion_unit) if details.confusions else None,
        **(score_terms(result, details.terms) if details.terms else {}),
    )


def compared(result: Evaluation, other: Evaluation, name: str) -> Evaluation:
    """`result` with its comparison with another system, which is called `name`."""
    other = explained(other, Details(terms=[term["term"] for term in result.terms or ()]))
    difference = paired_difference(_main_errors(result), _main_errors(other), result.sampling.groups)
    comparison = {"checkpoint": name, **other.as_dict(), "difference": asdict(difference)}
    if result.terms and other.terms:
        gaps = {a["term"]: errors_of(a) - errors_of(b) for a, b in zip(result.terms, other.terms, strict=True)}
        comparison["terms_better"] = [term for term, gap in gaps.items() if gap < 0]
        comparison["terms_worse"] = [term for term, gap in gaps.items() if gap > 0]
    return replace(result, comparison=comparison)


def _main_errors(result: Evaluation) -> list[Errors]:
    return [row.characters if result.main_metric == "cer" else row.words for row in result.rows]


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


class Entry(NamedTuple):
    """One clip on a page."""

    row: ClipScore
    compared: ClipScore | None = None  # another system's result for it
    remark: str = ""


class Section(NamedTuple):
    title: str
    introduction: str
    entries: Sequence[Entry]


def evaluation_page(
    title: list[str], result: Evaluation, other: Evaluation | None, details: Details, output: Path
) -> str:
    """For --report. It has the usual tables, whether or not they were asked for."""
    present = column_names(row.clip for row in result.rows)
    columns = [*(name for name in ("speaker", "duration") if name in present), *details.columns]
    with_tables = explained(result, Details(columns, (), details.confusions or 10, details.confusion_unit))
    figures = with_tables.as_dict()
    lines = headline(figures, seen_from(output, result.comparison["checkpoint"]) if result.comparison else None)

    entries = [Entry(row, other.rows[at] if other else None) for at, row in enumerate(result.rows)]
    errors, sections = _main_errors(result), []
    if other:
        gaps = [ours.count - theirs.count for ours, theirs in zip(errors, _main_errors(other), strict=True)]
        for word, sign in (("better", -1), ("worse", 1)):
            changed = sorted((at for at, gap in enumerate(gaps) if sign * gap > 0), key=lambda at: -abs(gaps[at]))
            count = f"This model is {word} than the compared one on {plural(len(changed), 'clip')}."
            shown = [entries[at] for at in changed[:MAX_CHANGED]]
            sections.append(Section(f"The clips that got most {word}", count, shown))
    wrong = [at for at, row in enumerate(result.rows) if row.words.count]
    wrong.sort(key=lambda at: (errors[at].count, errors[at].rate), reverse=True)
    count = f"There are errors in {len(wrong)} of {plural(len(entries), 'clip')}; up to {MAX_CLIPS} are shown."
    sections.append(Section("The clips with the most errors", count, [entries[at] for at in wrong]))
    return render("Evaluation report", [*title, *lines], tables(figures), sections, output)


def render(
    title: str, lines: Sequence[str], tables: dict[str, list[list[Any]]], sections: Sequence[Section], output: Path
) -> str:
    """`tables` maps a title to its rows, of which the first is the header."""
    audio_bytes = 0

    def sound_and_note(clip: Clip) -> tuple[str, str]:
        nonlocal audio_bytes
        if audio_bytes >= MAX_AUDIO_BYTES:
            return "", "No audio, to keep the page small."
        try:
            sound = _mp3(clip)
        except (UserError, soundfile.LibsndfileError):
            return "", "The audio could not be read."
        audio_bytes += len(sound)
        return sound, f"the first {MAX_CLIP_SECONDS} s" if (clip.seconds or 0) > MAX_CLIP_SECONDS else ""

    def where(clip: Clip) -> str:
        return clip._replace(audio=seen_from(output, clip.audio), source=seen_from(output, clip.source)).where

    templates = jinja2.Environment(loader=jinja2.PackageLoader("minasr", "scoring"), autoescape=True)
    templates.filters["short"] = _truncated
    templates.globals |= {"plural": plural, "basename": os.path.basename, "where": where}
    templates.globals |= {"aligned_words": aligned_words, "sound_and_note": sound_and_note}
    templates.globals |= {"max_clips": MAX_CLIPS, "max_words": MAX_WORDS, "max_groups": MAX_GROUPS}
    return templates.get_template("report.html").render(title=title, lines=lines, tables=tables, sections=sections)


def _mp3(clip: Clip) -> str:
    """The start of the clip, in base 64."""
    file = io.BytesIO()
    wave = StreamReader(audio.stream(clip)).read(0, MAX_CLIP_SECONDS * SAMPLE_RATE)
    soundfile.write(file, wave.clip(-1, 1), SAMPLE_RATE, format="MP3")
    return base64.b64encode(file.getvalue()).decode()


def _truncated(value: object, limit: int = MAX_CHARACTERS) -> str:
    text = str(value)
    return text if len(text) <= limit else text[:limit] + "…"
