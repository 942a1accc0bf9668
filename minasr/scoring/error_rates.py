"""WER and CER: all the errors divided by all the reference's words, never a mean of each clip's rate."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from minasr.text.normalizers import characters_of, get_normalizer
from minasr.text.repetition import is_loop
from minasr.types import Clip


class Errors(NamedTuple):
    """The fewest edits that turn a reference into a hypothesis."""

    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    length: int = 0  # of the reference

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        return self.count / max(self.length, 1)


def total(errors: Iterable[Errors]) -> Errors:
    return Errors(*map(sum, zip(*errors, strict=True)))


def capped_rate(clips: Sequence[Errors]) -> float:
    """The error rate if no clip can be more than wholly wrong. One loop can add hundreds of errors otherwise."""
    errors = sum(min(clip.count, max(clip.length, 1)) for clip in clips)
    return errors / max(total(clips).length, 1)


def count_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> Errors:
    """Levenshtein alignment of two lists of words, or of two strings' characters."""
    edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
    return Errors(edits["replace"], edits["delete"], edits["insert"], len(reference))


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


def score_clip(clip: Clip, hypothesis: str, normalizer: str, alternatives: Sequence[Any] = ()) -> Scored:
    normalize = get_normalizer(normalizer)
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
