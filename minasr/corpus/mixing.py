"""Give each of several corpora its share of an epoch."""

from collections.abc import Sequence

import numpy as np

from minasr.corpus.loader import Random


def draw_epoch(corpora: np.ndarray, seconds: np.ndarray, wanted: Sequence[float], random: Random) -> np.ndarray:
    """Indices of clips, with about `wanted[i]` seconds from corpus i. `corpora` holds each clip's corpus.

    A corpus is taken whole as often as it fits, and the rest is a random part of it. The nth repeat of a clip has the
    index `clip + n * len(seconds)`, which gives it augmentation of its own.
    """
    drawn = []
    for corpus, amount in enumerate(wanted):
        own = np.flatnonzero(corpora == corpus)
        if not len(own):
            continue
        repeats, rest = divmod(amount, seconds[own].sum())
        shuffled = random.permutation(own)
        midpoints = seconds[shuffled].cumsum() - seconds[shuffled] / 2
        part = shuffled[midpoints < rest] if repeats else shuffled[: max((midpoints < rest).sum(), 1)]
        drawn += [own + repeat * len(seconds) for repeat in range(int(repeats))]
        drawn.append(part + int(repeats) * len(seconds))
    return np.concatenate(drawn)
