"""One clip's word and character errors, under a normaliser."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from rapidfuzz.distance import Levenshtein

from minasr.core.wer import Errors, count_errors, total
from minasr.corpus.normalizers import characters_of, get_normalizer
from minasr.corpus.orthography import Orthography
from minasr.corpus.repetition import is_loop
from minasr.records import Clip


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
