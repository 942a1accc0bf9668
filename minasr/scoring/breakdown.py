"""Where the errors are: by group of clips, and by word."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import regex

from minasr.core.types import UserError
from minasr.corpus.normalizers import characters_of
from minasr.records import Clip
from minasr.scoring import error_rates, intervals
from minasr.scoring.error_rates import Scored

DURATION_EDGES = (2, 5, 10, 20, 30)
_DURATION_NAMES = ("under 2 s", "2 to 5 s", "5 to 10 s", "10 to 20 s", "20 to 30 s", "over 30 s")


def _cells(clip: Clip) -> dict[str, str | None]:
    duration = None if clip.seconds is None else _DURATION_NAMES[bisect(DURATION_EDGES, clip.seconds)]
    others = {name.casefold(): value for name, value in (clip.columns or {}).items()}
    return {**others, "speaker": clip.speaker, "language": clip.language, "duration": duration}


def column_names(clips: Iterable[Clip]) -> set[str]:
    """The columns that have a value in some row."""
    return {name for clip in clips for name, value in _cells(clip).items() if value}


def resolve_column(clips: Iterable[Clip], wanted: str, role: str | None) -> str:
    """`role` is what the reader made of the column: client_id, say, was read as the speaker."""
    names = column_names(clips)
    for name in (wanted.casefold(), role):
        if name in names:
            return name
    raise UserError(f"The corpus has no column {wanted!r} to group by. It has: {', '.join(sorted(names))}.")


def by_column(rows: Sequence[Scored], column: str) -> list[dict[str, Any]]:
    """Each group's scores: durations in order, and anything else worst first."""
    groups = defaultdict(list)
    for row in rows:
        groups[_cells(row.clip).get(column) or "(empty)"].append(row)
    results: list[dict[str, Any]] = [
        {
            "value": value,
            "utterances": len(members),
            "wer": error_rates.total(row.words for row in members).rate,
            "wer_interval": intervals.interval([row.words for row in members]),
            "cer": error_rates.total(row.characters for row in members).rate,
        }
        for value, members in groups.items()
    ]
    if column == "duration":
        return sorted(results, key=lambda result: (*_DURATION_NAMES, "(empty)").index(result["value"]))
    return sorted(results, key=lambda result: -result["wer"])


def confusions(rows: Sequence[Scored], count: int, unit: str | None = None) -> list[dict[str, Any]]:
    """The commonest errors in words or characters. A deletion has no hypothesis, and an insertion no reference."""

    def aligned(row: Scored) -> list[tuple[str, str]]:
        if unit != "characters":
            return error_rates.aligned_words(*row.normalized)
        # A letter goes with its marks, so that a wrong tone shows on its vowel.
        spelt = (" ".join(regex.findall(r"\X", characters_of(text).replace(" ", "␣"))) for text in row.normalized)
        return error_rates.aligned_words(*spelt)

    pairs = (pair for row in rows if row.words.count for pair in aligned(row))
    commonest = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(count)
    return [{"reference": said, "hypothesis": written, "count": times} for (said, written), times in commonest]
