"""Bucketing: clips of similar length share a batch, so that little of it is padding.

A clip's cost is its seconds as the model pads them: for Whisper, always 30.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from minasr.core.masking import pad
from minasr.core.types import Batch

JITTER = 0.1  # noise on each cost before sorting: batches differ more between epochs, for a little more padding


@dataclass
class Groups:
    """A list of arrays of indices, stored as two arrays, since a large corpus has a million of them."""

    order: np.ndarray
    bounds: np.ndarray  # (groups, 2): where each group starts and ends in `order`

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, group: int) -> np.ndarray:
        start, end = self.bounds[group]
        return self.order[start:end]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def select(self, groups: slice | np.ndarray) -> "Groups":
        return Groups(self.order, self.bounds[groups])


def fill_batches(order: np.ndarray, costs: np.ndarray, budget: float) -> Groups:
    """Cut `order` into batches whose padded cost, rows times the largest cost, is within the budget.

    A row that costs more than the whole budget goes alone.
    """
    starts, max_cost = array("q"), 0.0
    for position, cost in enumerate(costs[order].astype(float).data):
        max_cost = max(max_cost, cost)
        if not starts or (position - starts[-1] + 1) * max_cost > budget:
            starts.append(position)
            max_cost = cost
    edges = np.append(starts, len(order))
    return Groups(order, np.stack([edges[:-1], edges[1:]], axis=1))


def plan_epoch(costs: np.ndarray, budget: float, seed: int, epoch: int) -> Groups:
    """Every index once, in batches of similar cost, in a new order for each epoch."""
    random = np.random.default_rng([seed, epoch])
    order = np.argsort(costs * random.uniform(1 - JITTER, 1 + JITTER, len(costs)))
    batches = fill_batches(order, costs, budget)
    return batches.select(random.permutation(len(batches)))


def collate(waves: Sequence[np.ndarray], targets: Sequence[list[int]]) -> Batch:
    audio, audio_lengths = pad(waves)  # (B, S)
    padded_targets, target_lengths = pad(targets, torch.long)  # (B, L)
    return Batch(audio, audio_lengths, padded_targets, target_lengths)
