"""Where a run's batches come from: its sampler and data loaders, with mixing, packing and augmentation."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain

import numpy as np

from minasr.core.batching import fill_batches
from minasr.core.types import Batch, UserError
from minasr.data import audio, augmentation
from minasr.data.checks import Unusable, identity
from minasr.data.corpus import Corpus, into_regions, random_crop
from minasr.data.loader import Loader, Step
from minasr.data.sampler import (
    EpochPlan,
    Position,
    Random,
    Sampler,
    StepPlan,
    draw_epoch,
    in_turn,
    one_clip_each,
    shard_blocks,
    shuffle_buffers,
)
from minasr.distributed import World
from minasr.models.checkpoint import Checkpoint
from minasr.records import Clip
from minasr.training.corpora import Data
from minasr.utils import log

NOISE_ONLY_SHARE = 0.04  # of an epoch's audio
NOISE_CORPUS = -1  # the `corpus` of those clips


@dataclass(frozen=True)
class Batching:
    seed: int
    batch_seconds: float
    accumulate: int
    packing: bool | None
    workers: int | None  # None suits the device
    max_seconds: float | None = None  # None is the model's own limit
    weights: list[float] | None = None  # None gives each corpus its share of the audio
    noise: list[str] | None = None
    speed_perturb: bool = False
    in_order: bool = False


class Loaders:
    def __init__(self, batching: Batching, checkpoint: Checkpoint, data: Data, world: World) -> None:
        self.batching, self.noises, self.world = batching, data.noises, world
        self.examples = checkpoint.family.examples(checkpoint)
        self.clips, self.loss_clips = training_clips(checkpoint, data), data.loss_clips
        self.found_unusable = Unusable()  # the clips that have turned out bad since the last step
        self.sampler = make_sampler(batching, checkpoint, self.clips, world)
        self.valid = make_loader(batching, checkpoint, self.loss_clips, self.found_unusable, data.checker.crop_seconds)
        self.train = make_loader(batching, checkpoint, self.clips, self.found_unusable, data.checker.crop_seconds)
        self.train.transform = self.transform
        if batching.workers is None and world.device.type != "cpu":
            self.train.workers = min(4, (os.cpu_count() or 1) // world.local_size)
        if batching.packing:
            self.train = self.examples.packed_loader(self.train)

    def transform(self, wave: np.ndarray, random: Random) -> np.ndarray:
        """The place to add an augmentation. Validation never sees it."""
        if self.batching.speed_perturb:
            wave = augmentation.perturb_speed(wave, random, self.train.max_seconds)
        if self.noises is not None:
            wave = augmentation.add_noise(wave, random, self.noises)
        return wave

    def steps(self, start: Position) -> Iterator[Step]:
        return self.train.steps(self.sampler.steps(start))

    def batch_of(self, rows: Sequence[int] | np.ndarray) -> list[Batch]:
        """These examples of the first epoch as one batch; or no batch, if none of them can be read."""
        clips = self.sampler.examples(0).clips
        return self.train.load_step(StepPlan(0, [[clips[row] for row in rows]], Position())).batches

    def any_batch(self) -> Batch:
        """A batch of the shortest example that can be read."""
        shortest_first = np.argsort(self.sampler.examples(0).costs, kind="stable")
        return next(batch for row in shortest_first for batch in self.batch_of([row]))

    def loss_batches(self) -> Iterator[tuple[int, Batch]]:
        """This rank's batches for the validation loss, each with its number among all the ranks'."""
        clips = self.loss_clips
        if self.batching.packing and len(clips):
            examples = self.examples.packer(clips)(np.arange(len(clips)), None)
        else:
            examples = one_clip_each(self.examples.cost(clips.seconds))
        budget = min(self.sampler.batch_seconds, self.sampler.split_seconds)
        groups = fill_batches(np.argsort(examples.costs), examples.costs, budget)
        for number in range(self.world.rank, len(groups), self.world.size):
            plan = StepPlan(0, [[examples.clips[row] for row in groups[number]]], Position())
            yield from ((number, batch) for batch in self.valid.load_step(plan).batches)


def training_clips(checkpoint: Checkpoint, data: Data) -> Corpus:
    """With --noise, some models also get noise alone with no text, which teaches them not to invent words for it."""
    seconds = checkpoint.family.examples(checkpoint).noise_only_seconds
    if data.noises is None or not seconds:
        return data.train
    labelled_as = {"text": "", "language": data.train[0].language, "corpus": NOISE_CORPUS}
    regions = into_regions(data.noises, seconds)
    noises = (clip._replace(end=min(clip.end or np.inf, clip.start + seconds), **labelled_as) for clip in regions)  # type: ignore[arg-type]
    return Corpus(chain(data.train, noises))


def make_sampler(batching: Batching, checkpoint: Checkpoint, clips: Corpus, world: World) -> Sampler:
    draw, examples = _epoch_sampler(batching, clips), checkpoint.family.examples(checkpoint)
    room = min(augmentation.SPEEDS) if batching.speed_perturb else 1.0  # so that a window may be slowed down
    pack = examples.packer(clips, room) if batching.packing else None
    blocks = shard_blocks(clips) if batching.in_order else None

    def examples_of(indices: np.ndarray, random: Random) -> EpochPlan:
        if pack:
            return pack(indices, random)
        return one_clip_each(examples.cost(clips.seconds[indices % len(clips)]), indices)

    @lru_cache(maxsize=2)
    def plan_of(epoch: int) -> EpochPlan:
        random = np.random.default_rng([batching.seed, epoch, 0, 1])  # unlike the seeds of the batches and the clips
        if blocks is None:
            return examples_of(draw(random), random)
        return in_turn([examples_of(buffer, random) for buffer in shuffle_buffers(draw(random), blocks, random)])

    return Sampler(plan_of, batching.batch_seconds, batching.seed, batching.accumulate, world)


def _epoch_sampler(batching: Batching, clips: Corpus) -> Callable[[Random], np.ndarray]:
    """A function that draws the indices of an epoch's clips, so that each corpus gets its share of the audio."""
    if not batching.weights and not batching.noise:
        return lambda random: np.arange(len(clips))
    corpora = np.array([clip.corpus for clip in clips]) - NOISE_CORPUS  # so noise is 0, and the first corpus 1
    own_seconds = np.bincount(corpora, clips.seconds)[1:]
    shares = np.array(batching.weights or own_seconds)
    wanted = own_seconds.sum() * np.append(NOISE_ONLY_SHARE, shares / shares.sum())
    return partial(draw_epoch, corpora, clips.seconds, wanted.tolist())


def make_loader(
    batching: Batching, checkpoint: Checkpoint, clips: Corpus, found_unusable: Unusable, crop: float | None = None
) -> Loader:
    """A clip that the checks before step 1 did not decode may turn out bad. It is named once, and left out."""
    already_named = set()

    def skip(clip: Clip, error: UserError) -> None:
        key = (clip.audio, clip.source, clip.line) if crop else identity(clip)  # a recording gives many crops
        if key not in already_named:
            already_named.add(key)
            reason = error.reason if isinstance(error, audio.AudioError) else str(error).rstrip(".")
            found_unusable.add(clip, reason)
            log.warning("Skipping %s: %s.", clip.where, reason)

    return Loader(
        clips,
        read=audio.read,
        encode=partial(checkpoint.family.targets, checkpoint),
        seed=batching.seed,
        max_seconds=checkpoint.family.examples(checkpoint).longest(batching.max_seconds),
        crop=(lambda clip, random: random_crop(clip, crop, random)) if crop else None,
        skip=skip,
        workers=batching.workers or 0,
    )
