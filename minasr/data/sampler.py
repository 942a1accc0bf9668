"""Which examples each rank trains on at each step.

The plan is a pure function of the seed and the epoch, so resuming needs only a position in it.

Shards are read in order, and their clips are shuffled in a buffer. A block is a run of one shard's clips that is read
as a whole, and a buffer holds the next block of each of a few shards.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from minasr.core.batching import Groups, fill_batches, plan_epoch
from minasr.data.audio import chunk_of
from minasr.data.corpus import Corpus
from minasr.distributed import World

Random = np.random.Generator

SHARDS_AT_ONCE = 4
TAR_BLOCK = 500  # clips. A tar's block is never held in memory, so it can be larger than a chunk of Parquet.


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
            if not len(batches):  # the corpus has lost some clips since this position was stored
                break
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


def draw_epoch(corpora: np.ndarray, seconds: np.ndarray, wanted: Sequence[float], random: Random) -> np.ndarray:
    """Mix corpora: indices of clips, with about `wanted[i]` seconds from corpus i. `corpora` holds each clip's.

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


def is_in_shards(clips: Corpus) -> bool:
    """Whether most of the sound is in tar or Parquet files."""
    sample = clips.sample(200)
    return 2 * sum(bool(clip.embedded) and not clip.audio.endswith(".arrow") for clip in sample) > len(sample)


def shard_blocks(clips: Corpus) -> np.ndarray:
    """(clips, 2): the number of each clip's shard, and of its block there. Loose files count as shards of one block."""
    numbers: dict[object, int] = {}
    counts: Counter[str] = Counter()
    shard: str | int
    places = np.zeros((len(clips), 2), np.int32)
    for index, clip in enumerate(clips):
        if not clip.embedded:  # neighbours in a manifest are often one speaker's, so they are dealt out
            shard, block = index % (len(clips) // TAR_BLOCK + 1), 0
        elif clip.audio.lower().endswith(".parquet"):
            shard, block = clip.audio, chunk_of(clip.audio, clip.embedded[1])
        else:
            shard, block = clip.audio, counts[clip.audio] // TAR_BLOCK
            counts[clip.audio] += 1
        places[index] = numbers.setdefault(shard, len(numbers)), block
    return places


def shuffle_buffers(indices: np.ndarray, blocks: np.ndarray, random: Random) -> Iterator[np.ndarray]:
    """An epoch's clips, buffer by buffer. An index beyond the clips is a repeat, for which its shard is read again."""
    repeats, rows = np.divmod(indices, len(blocks))
    shards, numbers = blocks[rows, 0] + repeats * (blocks[:, 0].max() + 1), blocks[rows, 1]
    order = np.lexsort((indices, shards))
    by_shard = np.split(order, np.flatnonzero(np.diff(shards[order])) + 1)
    waiting = deque(by_shard[at] for at in random.permutation(len(by_shard)))
    reading: deque[deque[np.ndarray]] = deque()  # each open shard's blocks that are left
    while waiting or reading:
        buffer: list[np.ndarray] = []
        while len(buffer) < SHARDS_AT_ONCE and (waiting or reading):
            if waiting and len(reading) < SHARDS_AT_ONCE:
                shard = waiting.popleft()
                reading.appendleft(deque(np.split(shard, np.flatnonzero(np.diff(numbers[shard])) + 1)))
            buffer.append(reading[0].popleft())
            if blocks_left := reading.popleft():  # the shard goes to the back of the queue
                reading.append(blocks_left)
        yield indices[np.concatenate(buffer)]
