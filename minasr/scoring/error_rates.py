"""WER and CER: all the errors divided by all the reference's words, never a mean of each clip's rate."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jiwer

from minasr.interfaces import Clip
from minasr.text.normalizers import get_normalizer
from minasr.text.repetition import is_loop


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


def _errors(result: jiwer.WordOutput | jiwer.CharacterOutput) -> Errors:
    length = result.hits + result.substitutions + result.deletions
    return Errors(result.substitutions, result.deletions, result.insertions, length)


def word_errors(reference: str, hypothesis: str) -> Errors:
    """Both sides must be normalised already."""
    return _errors(jiwer.process_words([reference], [hypothesis]))


def character_errors(reference: str, hypothesis: str) -> Errors:
    return _errors(jiwer.process_characters([reference], [hypothesis]))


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


def score_clip(clip: Clip, hypothesis: str, normalizer: str, alternatives: list[Any]) -> Scored:
    normalize = get_normalizer(normalizer)
    pair = normalize(clip.text), normalize(hypothesis)
    return Scored(clip, hypothesis, pair, word_errors(*pair), character_errors(*pair), alternatives)


def aligned_words(reference: str, hypothesis: str) -> list[tuple[str, str]]:
    """(reference word, hypothesis word) in order. The side with no word has "" there."""
    wanted, found = reference.split(), hypothesis.split()
    pairs: list[tuple[str, str]] = []
    for chunk in jiwer.process_words([reference], [hypothesis]).alignments[0]:
        left, right = (wanted[chunk.ref_start_idx : chunk.ref_end_idx], found[chunk.hyp_start_idx : chunk.hyp_end_idx])
        pairs += zip(left or [""] * len(right), right or [""] * len(left), strict=True)
    return pairs
