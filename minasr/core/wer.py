"""The word error rate: all the errors divided by all the references' words, and never a mean of each clip's rate."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from minasr.core.text import basic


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


def count_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> Errors:
    """Levenshtein alignment of two lists of words, or of two strings' characters."""
    # The hint makes it look near the diagonal first, which is quick for long texts that mostly agree.
    edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis, score_hint=1000))
    return Errors(edits["replace"], edits["delete"], edits["insert"], len(reference))


def word_error_rate(references: Sequence[str], hypotheses: Sequence[str]) -> float:
    """Case and punctuation do not count."""
    pairs = zip(references, hypotheses, strict=True)
    return total(count_errors(basic(reference).split(), basic(text).split()) for reference, text in pairs).rate
