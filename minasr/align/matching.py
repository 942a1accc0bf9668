"""Align the words that a model recognised with the words that someone wrote, when either may lack whole sentences.

Spans of equal words are anchors (Moreno et al., 1998, "A Recursive Algorithm for the Forced Alignment of Very Long
Audio Segments"). Between two anchors comes an edit distance with affine gaps (Gotoh, 1982): a gap costs much to open
and little to extend, so a missing sentence becomes one gap and is not scattered among its neighbours.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Indel, Levenshtein

ANCHOR_LETTERS = 12  # a run of equal words with this many letters is an anchor
WINDOW = 4000  # words on each side among which anchors are sought at one time: about half an hour of speech
GAP_OPEN, GAP_EXTEND = 0.2, 0.15
MID_PHRASE = 0.5  # the extra cost for each end of a gap that is not at a pause or a punctuation mark
MAX_CELLS = 2_000_000  # a longer stretch with no anchor is left unmatched
PAIR, ONLY_RECOGNISED, ONLY_WRITTEN = range(3)  # the kinds of step: a word from each side, or from one alone


class Link(NamedTuple):
    """One step of an alignment: the index of a word on each side, or None on the side that lacks it."""

    recognised: int | None
    written: int | None
    similarity: float = 0.0


class WordSequence(NamedTuple):
    keys: Sequence[str]  # the words, normalised for comparing
    breaks: Sequence[bool]  # whether a phrase ends before each word, and after the last


def match(recognised: WordSequence, written: WordSequence) -> list[Link]:
    links: list[Link] = []
    i = j = 0
    for first_i, first_j, size in _anchors(recognised.keys, written.keys):
        # The words at a run's ends may belong to the sentences beside it, so only those in its middle are fixed.
        trim = min((size - 1) // 2, 3)
        links += _between_anchors(recognised, range(i, first_i + trim), written, range(j, first_j + trim))
        links += [Link(first_i + step, first_j + step, 1.0) for step in range(trim, size - trim)]
        i, j = first_i + size - trim, first_j + size - trim
    return links + _between_anchors(recognised, range(i, len(recognised.keys)), written, range(j, len(written.keys)))


def _anchors(recognised: Sequence[str], written: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    """Where each begins on the two sides, and its number of words.

    The longest common subsequence takes quadratic time and memory, so it is found for one window after another.
    """
    i = j = 0
    window = WINDOW
    while True:
        blocks = Indel.opcodes(recognised[i : i + window], written[j : j + window]).as_matching_blocks()
        runs = [(i + first_i, j + first_j, size) for first_i, first_j, size in blocks]
        runs = [(a, b, size) for a, b, size in runs if sum(map(len, written[b : b + size])) >= ANCHOR_LETTERS]
        if i + window >= len(recognised) and j + window >= len(written):
            yield from runs
            return
        sure = runs[: (len(runs) + 1) // 2]  # the later ones may change once more words are in view
        if sum(size for _, _, size in sure) < window / 20:  # they may be chance, so look beyond a long gap
            window *= 2
            continue
        yield from sure
        first_i, first_j, size = sure[-1]
        i, j, window = first_i + size, first_j + size, WINDOW


def _between_anchors(recognised: WordSequence, rows: range, written: WordSequence, columns: range) -> list[Link]:
    if not rows or not columns or len(rows) * len(columns) > MAX_CELLS:
        return [Link(i, None) for i in rows] + [Link(None, j) for j in columns]

    def similarity(i: int, j: int) -> float:
        return Levenshtein.normalized_similarity(recognised.keys[rows[i]], written.keys[columns[j]])

    def best_way_into(state: int, i: int, j: int) -> tuple[float, int]:
        """From the cell that has used i and j words: the score before a step of this kind, and the kind before it."""
        edges = (
            0.0,
            MID_PHRASE * (not recognised.breaks[rows.start + i]),
            MID_PHRASE * (not written.breaks[columns.start + j]),
        )
        opening = 0.0 if state == PAIR else GAP_OPEN + edges[state]
        return max(
            (score if before == state else score - edges[before] - opening, before)
            for before, score in enumerate(scores[i][j])
        )

    # scores[i][j] has the best score for each kind of last step.
    scores = [[(0.0, -math.inf, -math.inf)] * (len(columns) + 1) for _ in range(len(rows) + 1)]
    for i in range(len(rows) + 1):
        for j in range(not i, len(columns) + 1):
            scores[i][j] = (
                best_way_into(PAIR, i - 1, j - 1)[0] + 3 * similarity(i - 1, j - 1) - 1 if i and j else -math.inf,
                best_way_into(ONLY_RECOGNISED, i - 1, j)[0] - GAP_EXTEND if i else -math.inf,
                best_way_into(ONLY_WRITTEN, i, j - 1)[0] - GAP_EXTEND if j else -math.inf,
            )

    links, state = [], PAIR  # backwards, from the anchor that follows
    i, j = len(rows), len(columns)
    while i or j:
        _, state = best_way_into(state, i, j)
        i, j = i - (state != ONLY_WRITTEN), j - (state != ONLY_RECOGNISED)
        if state == PAIR:
            links.append(Link(rows[i], columns[j], similarity(i, j)))
        else:
            links.append(Link(rows[i], None) if state == ONLY_RECOGNISED else Link(None, columns[j]))
    return links[::-1]
