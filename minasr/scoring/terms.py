"""Recall and precision of the words that matter, such as product names and figures, which a WER hides among the rest.

In each clip, a term is right as many times as both the reference and the hypothesis have it.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import regex

from minasr.core.types import UserError
from minasr.data.formats.textfile import numbered_lines
from minasr.scoring.error_rates import Evaluation, aligned_words
from minasr.text.normalizers import join_texts, normalized, written_without_spaces
from minasr.utils import log

Phrase = tuple[str, ...]  # a term's words, after the normaliser
MOST_INSTEAD = 5  # of the texts that were written in a term's place


def read_terms(terms: str | os.PathLike | Iterable[str], encoding: str | None) -> list[str]:
    """From a file with one on each line, or a list."""
    if isinstance(terms, str | os.PathLike):
        terms = [line for _, line in numbered_lines(Path(terms).expanduser(), encoding)]
    if not (listed := [term.strip() for term in terms if term.strip()]):
        raise UserError("The list of terms is empty. Give --terms a file with a word or a phrase on each line.")
    return listed


def words_of(text: str) -> list[str]:
    """In a script without spaces each grapheme counts as a word, so that a term is found inside a sentence."""
    if text.isascii():
        return text.split()
    return "".join(f" {each} " if written_without_spaces(each) else each for each in regex.findall(r"\X", text)).split()


def score_terms(result: Evaluation, terms: Sequence[str]) -> dict[str, Any]:
    """The fields `terms`, `term_recall` and `term_precision`. Terms that the normaliser makes equal count as one."""
    names: dict[Phrase, str] = {}
    for term in terms:
        if phrase := tuple(words_of(normalized(term, result.normalizer, result.orthography))):
            names.setdefault(phrase, term)
        else:
            log.warning("The %s normaliser leaves nothing of the term %r, so it is left out.", result.normalizer, term)

    said, written, right = Counter[Phrase](), Counter[Phrase](), Counter[Phrase]()
    instead = defaultdict[Phrase, Counter[str]](Counter)
    lengths = {len(phrase) for phrase in names}
    for row in result.rows:
        reference, hypothesis = map(words_of, row.normalized)
        own_said = Counter(phrase for phrase in _n_grams(reference, lengths) if phrase in names)
        own_written = Counter(phrase for phrase in _n_grams(hypothesis, lengths) if phrase in names)
        said.update(own_said)
        written.update(own_written)
        right.update(own_said & own_written)
        if missed := own_said - own_written:
            pairs = aligned_words(" ".join(reference), " ".join(hypothesis))
            for phrase, times in missed.items():
                instead[phrase].update(list(_written_instead(phrase, pairs))[:times])

    each_term = [
        {
            "term": name,
            **_figures(said[phrase], written[phrase], right[phrase]),
            "instead": dict(instead[phrase].most_common(MOST_INSTEAD)),
        }
        for phrase, name in names.items()
    ]
    overall = _figures(said.total(), written.total(), right.total())
    return {"terms": each_term, "term_recall": overall["recall"], "term_precision": overall["precision"]}


def score_numbers(result: Evaluation) -> dict[str, Any] | None:
    """The same for the words that hold a digit, all together. None if the references have none."""
    said = written = right = 0
    for row in result.rows:
        own_said, own_written = (Counter(filter(_has_digit, words_of(text))) for text in row.normalized)
        said += own_said.total()
        written += own_written.total()
        right += (own_said & own_written).total()
    return _figures(said, written, right) if said else None


def errors_of(term: dict[str, Any]) -> int:
    """The times that it was missed, and those that it was written and not said."""
    return term["said"] + term["written"] - 2 * term["right"]


def _has_digit(word: str) -> bool:
    return any(map(str.isdecimal, word))


def _figures(said: int, written: int, right: int) -> dict[str, Any]:
    recall, precision = right / said if said else None, right / written if written else None
    return {"said": said, "written": written, "right": right, "recall": recall, "precision": precision}


def _n_grams(words: list[str], lengths: set[int]) -> Iterator[Phrase]:
    return (tuple(words[start : start + n]) for n in lengths for start in range(len(words) - n + 1))


def _written_instead(phrase: Phrase, pairs: list[tuple[str, str]]) -> Iterator[str]:
    """Wherever the reference has the phrase and the aligned hypothesis does not: what the hypothesis has there."""
    reference = [said for said, _ in pairs if said]
    places = [-1, *(at for at, (said, _) in enumerate(pairs) if said), len(pairs)]  # of those words, between two ends
    for start in range(len(reference)):
        if tuple(reference[start : start + len(phrase)]) != phrase:
            continue
        if any(said != written for said, written in pairs[places[start + 1] : places[start + len(phrase)] + 1]):
            # With any insertions on either side, since a rare word tends to come out as several common ones.
            between_neighbours = pairs[places[start] + 1 : places[start + len(phrase) + 1]]
            yield join_texts(written for _, written in between_neighbours)
