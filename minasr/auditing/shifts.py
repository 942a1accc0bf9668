"""Find the rows whose text has slipped, as when a transcript loses a line and every later clip gets the next one's.

A row's offset says how many rows away its own text is. Offsets stay the same over a run of rows, so they are found
together by the Viterbi algorithm, and a clip that the model got wrong is carried along by those around it.
Shapes: N rows, K offsets.
"""

from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

MAX_OFFSET = 10
OFFSETS = range(-MAX_OFFSET, MAX_OFFSET + 1)
UNRELATED = 0.6  # texts that differ in this share of their characters are no more alike than chance makes them
MARGIN = 0.15  # another row's label must be closer than the row's own by this much
# Costs are in bytes of UTF-8 that differ, so that a Chinese character counts for more than a letter.
SWITCH_COST, MOST_BYTES = 5, 40


def distance(label: str, hypothesis: str) -> float:
    """The share of their characters that differ, from 0 to 1. The start of a long text is enough to tell."""
    return Levenshtein.normalized_distance(label[:1000], hypothesis[:1000])


def shifted_rows(labels: Sequence[str], hypotheses: Sequence[str]) -> dict[int, int | None]:
    """Each row that has another's text -> the row that has its own, or None if that is lost. Texts are normalised."""
    distances = np.ones((len(labels), len(OFFSETS)), np.float32)  # (N, K)
    for row, hypothesis in enumerate(hypotheses):
        for column, offset in enumerate(OFFSETS):
            if hypothesis and 0 <= row + offset < len(labels):
                distances[row, column] = distance(labels[row + offset], hypothesis)
    own = distances[:, MAX_OFFSET]

    costs = np.minimum(distances + MARGIN * (np.array(OFFSETS) != 0), UNRELATED)
    # A short hypothesis could match any label by chance, so it weighs less.
    evidence = np.array([min(len(hypothesis.encode()), MOST_BYTES) for hypothesis in hypotheses])

    sources = {}
    for row, column in enumerate(_cheapest_path(costs * evidence[:, None])):
        source = row + OFFSETS[column]
        if 0 <= source < len(labels) and distances[row, column] < min(own[row], own[source]):
            sources[row] = source
    # At one end of a run is a row whose text has gone to a neighbour, and whose own was never there.
    return {row: None for row in sources.values() if own[row] > 2 * MARGIN} | sources


def _cheapest_path(costs: np.ndarray) -> list[int]:
    """(N, K) -> each row's column. The path starts and ends at offset 0, and pays for each change."""
    columns = np.arange(len(OFFSETS))
    switch_from_zero = SWITCH_COST * (columns != MAX_OFFSET)
    totals, came_from = switch_from_zero, np.zeros(costs.shape, np.int8)
    for row, row_costs in enumerate(costs):
        switched = totals.min() + SWITCH_COST
        came_from[row] = np.where(switched < totals, totals.argmin(), columns)
        totals = np.minimum(totals, switched) + row_costs
    path = [int((totals + switch_from_zero).argmin())]
    for previous in came_from[:0:-1]:
        path.append(int(previous[path[-1]]))
    return path[::-1]
