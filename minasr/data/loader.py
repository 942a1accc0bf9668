"""From a step's plan to its batches. Audio is decoded when a batch needs it, and nothing is cached."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from minasr.core.batching import collate
from minasr.core.types import SAMPLE_RATE, Batch, UserError
from minasr.data.sampler import Position, Random, StepPlan
from minasr.records import Clip


class Example(NamedTuple):
    clips: list[Clip]
    wave: np.ndarray  # (S,)
    targets: list[int]  # (L,)
    context_length: int = 0  # how many of the targets are only read, as Whisper's earlier text is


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
        # The decoded length counts, whatever a header or a manifest said.
        joined = clips[0]._replace(text=" ".join(clip.text for clip in clips).strip(), seconds=len(wave) / SAMPLE_RATE)
        check_duration(joined, self.max_seconds)
        return Example(clips, wave, self.encode(joined))

    def load_step(self, plan: StepPlan) -> Step:
        batches, clips = [], []
        for micro_batch in plan.micro_batches:
            examples = [example for indices in micro_batch for example in self.load_examples(indices, plan.epoch)]
            if examples:
                batches.append(collate_examples(examples))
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


def collate_examples(examples: Sequence[Example]) -> Batch:
    batch = collate([example.wave for example in examples], [example.targets for example in examples])
    return batch._replace(context_lengths=torch.tensor([example.context_length for example in examples]))
