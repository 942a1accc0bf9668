"""Which examples each rank trains on at each step.

The plan is a pure function of the seed and the epoch, so resuming needs only a position in it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from minasr.core.batching import Groups, fill_batches, plan_epoch
from minasr.distributed import World


class EpochPlan(NamedTuple):
    """What one epoch trains on. An example is one row of a batch: a clip, or several joined end to end."""

    clips: Groups  # for each example, the indices of its clips
    costs: np.ndarray  # for each example, its seconds as the model pads it: for Whisper, 30
    buffers: np.ndarray | None = None  # for each example, its shuffle buffer's number; None shuffles them all as one


def one_clip_each(costs: np.ndarray, indices: np.ndarray | None = None) -> EpochPlan:
    rows = np.arange(len(costs), dtype=np.int32)
    return EpochPlan(Groups(rows if indices is None else indices, np.stack([rows, rows + 1], axis=1)), costs)


def in_turn(buffers: list[EpochPlan]) -> EpochPlan:
    """One plan, which finishes each of these before it begins the next."""
    clips = _joined([buffer.clips for buffer in buffers])
    numbers = np.repeat(np.arange(len(buffers)), [len(buffer.costs) for buffer in buffers])
    return EpochPlan(clips, np.concatenate([buffer.costs for buffer in buffers]), numbers)


def _joined(parts: list[Groups]) -> Groups:
    offsets = np.cumsum([0, *(len(part.order) for part in parts)])
    bounds = [part.bounds + offset for part, offset in zip(parts, offsets, strict=False)]
    return Groups(np.concatenate([part.order for part in parts]), np.concatenate(bounds))


class Position(NamedTuple):
    """How far training has got."""

    epoch: int = 0
    # [batch seconds, micro-batches done] in this epoch. A run that is resumed with another batch size adds a pair.
    done: Sequence[Sequence[float]] = ()


class StepPlan(NamedTuple):
    epoch: int
    micro_batches: list[list[np.ndarray]]  # this rank's: each a list of examples, each the indices of its clips
    position: Position  # after this step


@dataclass
class Sampler:
    """A bucketing sampler: which examples each rank trains on at each step."""

    examples: Callable[[int], EpochPlan]  # an epoch's number -> its examples
    batch_seconds: float  # the budget of one micro-batch
    seed: int = 0
    accumulate: int = 1  # micro-batches in a step, on each rank
    world: World = World()
    split_seconds: float = math.inf  # a micro-batch is split to this size when it does not fit in memory

    @property
    def batches_per_step(self) -> int:
        return self.accumulate * self.world.size

    def remaining(self, position: Position) -> tuple[Groups, list[Sequence[float]]]:
        """The epoch's micro-batches that are still to do, and `position.done` with a pair for today's batch size.

        If the batch size has changed, the examples that were left are planned again, so none is lost or repeated.
        """
        examples, done = self.examples(position.epoch), list(position.done)
        if not done or done[-1][0] != self.batch_seconds:
            done.append([self.batch_seconds, 0])
        left = np.arange(len(examples.costs))
        for number, (budget, finished) in enumerate(done, 1):
            batches = self._bucketed(examples, left, budget, position.epoch).select(slice(int(finished), None))
            if number < len(done):
                left = np.concatenate(list(batches))
        return batches, done

    def _bucketed(self, examples: EpochPlan, left: np.ndarray, budget: float, epoch: int) -> Groups:
        edges: Any = [] if examples.buffers is None else np.flatnonzero(np.diff(examples.buffers[left])) + 1
        plans = []
        for number, some in enumerate(np.split(left, edges)):
            plan = plan_epoch(examples.costs[some], budget, self.seed + number, epoch)
            plans.append(Groups(some[plan.order], plan.bounds))
        return _joined(plans)

    def steps_left_in_epoch(self, position: Position) -> int:
        return math.ceil(len(self.remaining(position)[0]) / self.batches_per_step)

    def steps(self, start: Position) -> Iterator[StepPlan]:
        """Every step from `start` on, without end. In an epoch's last step, some ranks may get nothing."""
        for epoch in count(start.epoch):
            examples = self.examples(epoch)
            batches, done = self.remaining(start if epoch == start.epoch else Position(epoch))
            for first in range(0, len(batches), self.batches_per_step):
                end = first + self.batches_per_step
                mine = batches.select(slice(first + self.world.rank, end, self.world.size))
                parts = [part for batch in mine for part in fill_batches(batch, examples.costs, self.split_seconds)]
                after = Position(epoch, [*done[:-1], [self.batch_seconds, done[-1][1] + end]])
                micro_batches = [[examples.clips[example] for example in part] for part in parts]
                yield StepPlan(epoch, micro_batches, after if end < len(batches) else Position(epoch + 1))
