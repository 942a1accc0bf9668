"""Word and character error rates: of a clip, of a corpus, and how far they would move on another sample of clips.

The intervals follow Bisani and Ney, 2004, "Bootstrap Estimates for Confidence Intervals in ASR Performance Evaluation".
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from minasr.core.types import UserError
from minasr.core.wer import Errors, count_errors, total
from minasr.records import Clip
from minasr.text.normalizers import Orthography, characters_of, normalized, written_without_spaces
from minasr.text.repetition import is_loop
from minasr.utils import warn_no_effect

BOOTSTRAP_DRAWS = 2000
USUAL = Orthography()  # with no --letters or --keep-case


@dataclass
class ClipScore:
    """One clip's result."""

    clip: Clip  # with the length that was decoded
    hypothesis: str
    normalized: tuple[str, str]  # the reference and the hypothesis, as they were compared
    words: Errors
    characters: Errors
    alternatives: list[Any]  # the rest of the n-best list

    @property
    def looped(self) -> bool:
        return is_loop(self.hypothesis, self.clip.text)

    def as_dict(self) -> dict[str, Any]:
        """Its line in the file of `eval --hypotheses`."""
        line: dict[str, Any] = {"audio": self.clip.audio, "reference": self.clip.text, "hypothesis": self.hypothesis}
        if self.clip.start or self.clip.end:
            line |= {"start": self.clip.start, "end": self.clip.end}
        if self.clip.channels:
            line["channel"] = self.clip.channels
        return line | ({"alternatives": self.alternatives} if self.alternatives else {})


def score_clip(
    clip: Clip, hypothesis: str, normalizer: str, alternatives: Sequence[Any] = (), orthography: Orthography = USUAL
) -> ClipScore:
    expected, written = (normalized(text, normalizer, orthography) for text in (clip.text, hypothesis))
    words = count_errors(expected.split(), written.split())
    characters = count_errors(characters_of(expected), characters_of(written))
    return ClipScore(clip, hypothesis, (expected, written), words, characters, list(alternatives))


def aligned_words(reference: str, hypothesis: str) -> list[tuple[str, str]]:
    """(reference word, hypothesis word) in order. The side with no word has "" there."""
    expected, written = reference.split(), hypothesis.split()
    pairs: list[tuple[str, str]] = []
    for edit in Levenshtein.opcodes(expected, written):
        left, right = expected[edit.src_start : edit.src_end], written[edit.dest_start : edit.dest_end]
        pairs += zip_longest(left, right, fillvalue="")
    return pairs


@dataclass
class Evaluation:
    """A corpus's result. Error rates are fractions."""

    wer: float
    cer: float
    substitutions: int
    deletions: int
    insertions: int
    words: int
    utterances: int
    skipped: int
    audio_seconds: float
    decode_seconds: float  # from reading the audio to the final text
    normalizer: str
    capped_wer: float  # with each clip's errors capped at its reference's length; this chooses a run's best/
    capped_cer: float
    looped: int  # clips whose transcript is a repetition loop
    wer_without_loops: float | None  # of the other clips; None if they hold no words
    cer_without_loops: float | None
    rows: list[ClipScore] = field(repr=False)
    orthography: Orthography = USUAL  # the spelling that the basic normaliser keeps

    @property
    def references(self) -> list[str]:
        """Not normalised, and in the corpus's order. So are `hypotheses`."""
        return [row.clip.text for row in self.rows]

    @property
    def hypotheses(self) -> list[str]:
        return [row.hypothesis for row in self.rows]

    @cached_property
    def wer_interval(self) -> tuple[float, float] | None:
        return interval([row.words for row in self.rows])

    @cached_property
    def cer_interval(self) -> tuple[float, float] | None:
        return interval([row.characters for row in self.rows])

    @property
    def main_metric(self) -> str:
        """ "cer" for languages written without spaces, where a word means little. Otherwise "wer"."""
        return "cer" if written_without_spaces("".join(self.references[:200])) else "wer"

    def rescored(self, normalizer: str) -> "Evaluation":
        """The same transcripts under another normaliser, with no decoding."""
        rows = [
            score_clip(row.clip, row.hypothesis, normalizer, row.alternatives, self.orthography) for row in self.rows
        ]
        return totalled(rows, normalizer, self.orthography, self.skipped, self.decode_seconds)

    def as_dict(self) -> dict[str, Any]:
        names = [name for name in self.__dataclass_fields__ if name not in ("rows", "orthography")]
        figures = {name: getattr(self, name) for name in (*names, "wer_interval", "cer_interval", "main_metric")}
        return figures | (asdict(self.orthography) if self.orthography else {})


def totalled(
    rows: list[ClipScore],
    normalizer: str,
    orthography: Orthography = USUAL,
    skipped: int = 0,
    decode_seconds: float = 0.0,
) -> Evaluation:
    """A corpus's rate is all its errors over all its words, and not the mean of its clips' rates."""
    words = total(row.words for row in rows)
    characters = total(row.characters for row in rows)
    if not words.length:
        raise UserError("The references hold no words, so there is nothing to score. Check the text column.")
    others = [row for row in rows if not row.looped]
    other_words = total(row.words for row in others)
    other_characters = total(row.characters for row in others)
    return Evaluation(
        wer=words.rate,
        cer=characters.rate,
        substitutions=words.substitutions,
        deletions=words.deletions,
        insertions=words.insertions,
        words=words.length,
        utterances=len(rows),
        skipped=skipped,
        audio_seconds=sum(row.clip.seconds or 0 for row in rows),
        decode_seconds=decode_seconds,
        normalizer=normalizer,
        capped_wer=capped_rate([row.words for row in rows]),
        capped_cer=capped_rate([row.characters for row in rows]),
        looped=len(rows) - len(others),
        wer_without_loops=other_words.rate if other_words.length else None,
        cer_without_loops=other_characters.rate if other_words.length else None,
        rows=rows,
        orthography=orthography,
    )


def capped_count(errors: Errors) -> int:
    """A clip's errors, but no more than its reference has words or characters."""
    return min(errors.count, max(errors.length, 1))


def capped_rate(clips: Sequence[Errors]) -> float:
    """The error rate if no clip can be more than wholly wrong. One loop can add hundreds of errors otherwise."""
    return sum(map(capped_count, clips)) / max(total(clips).length, 1)


def score(
    references: Sequence[str],
    hypotheses: Sequence[str],
    normalizer: str = "basic",
    *,
    letters: str = "",
    keep_case: bool = False,
) -> Evaluation:
    """The error rates of any system's transcripts, given as two lists of text in the same order."""
    if isinstance(references, str) and isinstance(hypotheses, str):
        references, hypotheses = [references], [hypotheses]
    if isinstance(references, str) or isinstance(hypotheses, str) or len(references) != len(hypotheses):
        raise UserError("score needs a list of references, and a list with one hypothesis for each.")
    if not all(isinstance(text, str) for text in (*references, *hypotheses)):
        raise UserError('Every reference and hypothesis must be text. Write "" for an empty one.')
    pairs = zip((Clip("", text) for text in references), hypotheses, strict=True)
    return score_pairs(pairs, normalizer, Orthography(letters, keep_case))


def score_pairs(pairs: Iterable[tuple[Clip, str]], normalizer: str, orthography: Orthography) -> Evaluation:
    warn_of_idle_orthography(normalizer, orthography)
    rows = [score_clip(clip, hypothesis, normalizer, (), orthography) for clip, hypothesis in pairs]
    return totalled(rows, normalizer, orthography)


def warn_of_idle_orthography(normalizer: str | None, orthography: Orthography) -> None:
    if normalizer not in (None, "basic"):
        warn_no_effect([name for name, value in asdict(orthography).items() if value], f"on {normalizer} scores")


def interval(clips: Sequence[Errors]) -> tuple[float, float] | None:
    """The 95% bootstrap interval of the error rate. One clip is too few to give one."""
    if len(clips) < 2:
        return None
    return _bootstrap(*np.array([(clip.count, clip.length) for clip in clips]).T)


@dataclass(frozen=True)
class Difference:
    value: float  # the first system's rate minus the second's
    interval: tuple[float, float]
    real: bool  # whether the interval leaves out zero


def paired_difference(first: Sequence[Errors], second: Sequence[Errors]) -> Difference:
    """Both systems get the same clips in each draw, so a hard clip counts against neither."""
    gaps, lengths = np.array([(a.count - b.count, a.length) for a, b in zip(first, second, strict=True)]).T
    low, high = _bootstrap(gaps, lengths)
    # With under six clips that differ, even a clean sweep happens by chance more than one time in twenty.
    real = (low > 0 or high < 0) and np.count_nonzero(gaps) >= 6
    return Difference(float(gaps.sum() / max(lengths.sum(), 1)), (low, high), bool(real))


def _bootstrap(errors: np.ndarray, lengths: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the error rates of clips that are drawn with replacement."""
    # Many clips have the same (errors, length), so it is far quicker to draw how often each such pair comes up.
    pairs, counts = np.unique(np.stack([errors, lengths], axis=1), axis=0, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(errors), counts / len(errors), BOOTSTRAP_DRAWS)  # (draws, pairs)
    sums = draws @ pairs  # (draws, 2): each draw's errors and length
    low, high = np.percentile(sums[:, 0] / np.maximum(sums[:, 1], 1), [2.5, 97.5]).tolist()
    return low, high
