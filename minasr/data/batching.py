"""From clips to batches, in three steps: plan which go together, load them, and pad them.

The plan is a pure function of the seed and the epoch, so resuming needs only a position in it. Audio is decoded when
a batch needs it, and nothing is cached.
"""

import math
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from minasr.distributed import World
from minasr.models.masking import pad
from minasr.types import SAMPLE_RATE, Batch, Clip, UserError

Random = np.random.Generator
JITTER = 0.1  # noise on each cost before sorting: batches differ more between epochs, for a little more padding


# 1. Plan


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


class EpochPlan(NamedTuple):
    """What one epoch trains on. An example is one row of a batch: a clip, or several joined end to end."""

    clips: Groups  # for each example, the indices of its clips
    costs: np.ndarray  # for each example, its seconds as the model pads it: for Whisper, 30


def one_clip_each(costs: np.ndarray, indices: np.ndarray | None = None) -> EpochPlan:
    rows = np.arange(len(costs), dtype=np.int32)
    return EpochPlan(Groups(rows if indices is None else indices, np.stack([rows, rows + 1], axis=1)), costs)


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
    """Bucketing: every index once, in batches of similar cost, in a new order for each epoch."""
    random = np.random.default_rng([seed, epoch])
    order = np.argsort(costs * random.uniform(1 - JITTER, 1 + JITTER, len(costs)))
    batches = fill_batches(order, costs, budget)
    return batches.select(random.permutation(len(batches)))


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
        costs, done = self.examples(position.epoch).costs, list(position.done)
        if not done or done[-1][0] != self.batch_seconds:
            done.append([self.batch_seconds, 0])
        left = np.arange(len(costs))
        for number, (budget, finished) in enumerate(done, 1):
            plan = plan_epoch(costs[left], budget, self.seed, position.epoch)
            batches = Groups(left[plan.order], plan.bounds[int(finished) :])
            if number < len(done):
                left = np.concatenate(list(batches))
        return batches, done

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


# 2. Load


class Example(NamedTuple):
    clips: list[Clip]
    wave: np.ndarray  # (S,)
    targets: list[int]  # (L,)
    context_length: int = 0  # the first of the targets that are read but not learnt: Whisper's earlier text


class Step(NamedTuple):
    batches: list[Batch]  # this rank's micro-batches
    clips: list[Clip]  # all that are in them, for messages
    position: Position  # after this step


def check_duration(clip: Clip, limit: float) -> None:
    """A long clip is refused, since cutting its audio would leave words in the label that are never said."""
    if (clip.seconds or 0) > limit:
        raise UserError(f"it lasts {clip.seconds:.2f} s and the limit is {limit:g} s; cut it with `minasr prepare`")


def _refuse(clip: Clip, error: UserError) -> None:
    raise error


@dataclass
class Loader:
    """A data loader. Each clip gets a random generator of its own, seeded by the epoch and its index."""

    clips: Sequence[Clip]
    read: Callable[[Clip], np.ndarray]  # -> (S,) samples at 16 kHz
    encode: Callable[[Clip], list[int]]  # -> the label's ids. Raises UserError if the model cannot train on the clip.
    seed: int = 0
    max_seconds: float = math.inf
    crop: Callable[[Clip, Random], Clip] | None = None  # picks the part to read, when there is no label to keep whole
    transform: Callable[[np.ndarray, Random], np.ndarray] | None = None  # the place for waveform augmentation
    skip: Callable[[Clip, UserError], None] = _refuse  # told of each clip that turns out to be unusable
    workers: int = 0  # threads that load the next steps while the model runs

    def load_examples(self, indices: np.ndarray, epoch: int) -> list[Example]:
        """The clips joined into one example; or no example if they are unusable, or several if they are too long."""
        loaded, waves = [], []
        for index in indices.tolist():
            random = np.random.default_rng([self.seed, epoch, index])
            index %= len(self.clips)  # a higher index is a repeat of the clip within the epoch
            clip = self.clips[index]
            try:
                waves.append(self.read(self.crop(clip, random) if self.crop else clip))
                loaded.append(index)
            except UserError as error:
                self.skip(clip, error)
        if not loaded:
            return []
        wave = np.concatenate(waves)
        if len(loaded) > 1 and len(wave) > self.max_seconds * SAMPLE_RATE:
            return [example for half in np.array_split(indices, 2) for example in self.load_examples(half, epoch)]
        random = np.random.default_rng([self.seed, epoch, indices[0], 2])  # for the example as a whole
        if self.transform:
            transformed = self.transform(wave.copy(), random)
            with suppress(UserError):  # a new length may not suit the label, and then the original is used
                return [self.labelled(loaded, waves, transformed, random)]
        try:
            return [self.labelled(loaded, waves, wave, random)]
        except UserError as error:
            for index in loaded:
                self.skip(self.clips[index], error)
            return []

    def labelled(self, indices: list[int], waves: list[np.ndarray], wave: np.ndarray, random: Random) -> Example:
        """`waves` are the clips as they were read, and `wave` is them joined and transformed."""
        clips = [self.clips[index] for index in indices]
        # The decoded length governs, whatever a header or a manifest said.
        joined = clips[0]._replace(text=" ".join(clip.text for clip in clips).strip(), seconds=len(wave) / SAMPLE_RATE)
        check_duration(joined, self.max_seconds)
        return Example(clips, wave, self.encode(joined))

    def load_step(self, plan: StepPlan) -> Step:
        batches, clips = [], []
        for micro_batch in plan.micro_batches:
            examples = [example for indices in micro_batch for example in self.load_examples(indices, plan.epoch)]
            if examples:
                batches.append(collate(examples))
                clips += [clip for example in examples for clip in example.clips]
        return Step(batches, clips, plan.position)

    def steps(self, plans: Iterable[StepPlan]) -> Iterator[Step]:
        if not self.workers:
            yield from map(self.load_step, plans)
            return
        with ThreadPoolExecutor(self.workers) as pool:
            loading: deque[Future[Step]] = deque()
            for plan in plans:
                loading.append(pool.submit(self.load_step, plan))
                if len(loading) > self.workers:
                    yield loading.popleft().result()
            yield from (future.result() for future in loading)


# 3. Pad


def collate(examples: Sequence[Example]) -> Batch:
    audio, audio_lengths = pad([example.wave for example in examples])  # (B, S)
    targets, target_lengths = pad([example.targets for example in examples], torch.long)  # (B, L)
    context_lengths = torch.tensor([example.context_length for example in examples])
    return Batch(audio, audio_lengths, targets, target_lengths, context_lengths=context_lengths)
