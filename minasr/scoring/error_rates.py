"""A clip's word and character errors, and how far an error rate would move on another sample of clips.

The intervals follow Bisani and Ney, 2004, "Bootstrap Estimates for Confidence Intervals in ASR Performance Evaluation".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from minasr.core.wer import Errors, count_errors, total
from minasr.records import Clip
from minasr.text.normalizers import Orthography, characters_of, get_normalizer
from minasr.text.repetition import is_loop

DRAWS = 2000  # of the bootstrap


def capped_count(errors: Errors) -> int:
    return min(errors.count, max(errors.length, 1))


def capped_rate(clips: Sequence[Errors]) -> float:
    """The error rate if no clip can be more than wholly wrong. One loop can add hundreds of errors otherwise."""
    return sum(map(capped_count, clips)) / max(total(clips).length, 1)


@dataclass
class Scored:
    """One clip's result."""

    clip: Clip  # with the length that was decoded
    hypothesis: str
    normalized: tuple[str, str]  # the reference and the hypothesis, as they were compared
    words: Errors
    characters: Errors
    alternatives: list[Any]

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
    clip: Clip,
    hypothesis: str,
    normalizer: str,
    alternatives: Sequence[Any] = (),
    orthography: Orthography | None = None,
) -> Scored:
    normalize = orthography.normalize if orthography and normalizer == "basic" else get_normalizer(normalizer)
    expected, written = normalize(clip.text), normalize(hypothesis)
    words = count_errors(expected.split(), written.split())
    characters = count_errors(characters_of(expected), characters_of(written))
    return Scored(clip, hypothesis, (expected, written), words, characters, list(alternatives))


def aligned_words(reference: str, hypothesis: str) -> list[tuple[str, str]]:
    """(reference word, hypothesis word) in order. The side with no word has "" there."""
    expected, written = reference.split(), hypothesis.split()
    pairs: list[tuple[str, str]] = []
    for edit in Levenshtein.opcodes(expected, written):
        left, right = expected[edit.src_start : edit.src_end], written[edit.dest_start : edit.dest_end]
        pairs += zip_longest(left, right, fillvalue="")
    return pairs


def _bootstrap(errors: np.ndarray, lengths: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the error rates of clips that are drawn with replacement."""
    # Many clips have the same two counts, so drawing how often each pair comes up is far quicker.
    pairs, counts = np.unique(np.stack([errors, lengths], axis=1), axis=0, return_counts=True)
    sums = np.random.default_rng(0).multinomial(len(errors), counts / len(errors), DRAWS) @ pairs  # (draws, 2)
    low, high = np.percentile(sums[:, 0] / np.maximum(sums[:, 1], 1), [2.5, 97.5]).tolist()
    return low, high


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
