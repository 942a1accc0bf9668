"""Set up the sampler and the loaders from a run's settings: mixing, packing and augmentation."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain

import numpy as np

from minasr.config import TrainConfig
from minasr.core.types import Batch, UserError
from minasr.data import audio, augmentation
from minasr.data.checks import Unusable, identity
from minasr.data.corpus import Corpus, into_regions, random_crop
from minasr.data.formats import arrow
from minasr.data.loader import Loader, Random
from minasr.data.sampler import (
    SHARDS_AT_ONCE,
    EpochPlan,
    Position,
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


@dataclass
class Feed:
    """Where a run's batches come from."""

    sampler: Sampler
    loader: Loader
    valid_loader: Loader  # of the clips that the validation loss is measured on
    found_unusable: Unusable  # what the loaders have met since the last step

    def any_batch(self) -> Batch:
        """Of one short example."""
        examples = self.sampler.examples(0)
        plans = (StepPlan(0, [[examples.clips[row]]], Position()) for row in np.argsort(examples.costs, kind="stable"))
        return next(batch for plan in plans for batch in self.loader.load_step(plan).batches)


def make_feed(config: TrainConfig, checkpoint: Checkpoint, data: Data, world: World) -> Feed:
    clips, found = training_clips(checkpoint, data), Unusable()
    loader = make_training_loader(config, checkpoint, clips, data, found)
    valid_loader = make_loader(config, checkpoint, data.loss_clips, data.checker.crop_seconds, found)
    if config.workers is None and world.device.type != "cpu":
        loader.workers = min(4, (os.cpu_count() or 1) // world.local_size)
    if loader.workers and world.size > 1:  # a step of all the ranks can use up most of a buffer
        arrow.keep_blocks(SHARDS_AT_ONCE * (loader.workers + 2))
    return Feed(make_sampler(config, checkpoint, clips, world), loader, valid_loader, found)


def training_clips(checkpoint: Checkpoint, data: Data) -> Corpus:
    """With --noise, some models also get noise alone with no text, which teaches them not to invent words for it."""
    seconds, language = checkpoint.family.noise_only_seconds(checkpoint), data.train[0].language
    if data.noises is None or not seconds:
        return data.train
    noises = (
        clip._replace(end=min(clip.end or np.inf, clip.start + seconds)) for clip in into_regions(data.noises, seconds)
    )
    return Corpus(
        chain(data.train, (clip._replace(text="", language=language, corpus=NOISE_CORPUS) for clip in noises))
    )


def epoch_drawer(config: TrainConfig, clips: Corpus) -> Callable[[Random], np.ndarray]:
    """A function that gives the indices of an epoch's clips."""
    if not config.weights and not config.noise:
        return lambda random: np.arange(len(clips))
    corpora = np.array([clip.corpus for clip in clips]) - NOISE_CORPUS  # so noise is 0, and the first corpus 1
    own_seconds = np.bincount(corpora, clips.seconds)[1:]
    shares = np.array(config.weights or own_seconds)
    wanted = own_seconds.sum() * np.append(NOISE_ONLY_SHARE, shares / shares.sum())
    return partial(draw_epoch, corpora, clips.seconds, wanted.tolist())


def make_sampler(config: TrainConfig, checkpoint: Checkpoint, clips: Corpus, world: World) -> Sampler:
    assert config.batch_seconds is not None
    draw = epoch_drawer(config, clips)
    room = min(augmentation.SPEEDS) if config.speed_perturb else 1.0  # so that a window may be slowed down
    windows = checkpoint.family.packer(checkpoint, clips, room) if config.packing else None

    blocks = shard_blocks(clips) if config.in_order else None

    def examples_of(indices: np.ndarray, random: Random) -> EpochPlan:
        if windows:
            return windows(indices, random)
        return one_clip_each(checkpoint.family.cost(checkpoint, clips.seconds[indices % len(clips)]), indices)

    @lru_cache(maxsize=2)
    def examples(epoch: int) -> EpochPlan:
        random = np.random.default_rng([config.seed, epoch, 0, 1])  # unlike the seeds of the plan and of the clips
        if blocks is None:
            return examples_of(draw(random), random)
        return in_turn([examples_of(buffer, random) for buffer in shuffle_buffers(draw(random), blocks, random)])

    return Sampler(examples, config.batch_seconds, config.seed, config.accumulate, world)


def make_training_loader(
    config: TrainConfig, checkpoint: Checkpoint, clips: Corpus, data: Data, found: Unusable
) -> Loader:
    """`make_loader`, with augmentation and packing."""
    loader = make_loader(config, checkpoint, clips, data.checker.crop_seconds, found)

    def transform(wave: np.ndarray, random: Random) -> np.ndarray:
        """The place to add an augmentation."""
        if config.speed_perturb:
            wave = augmentation.perturb_speed(wave, random, loader.max_seconds)
        if data.noises is not None:
            wave = augmentation.add_noise(wave, random, data.noises)
        return wave

    loader.transform = transform
    return checkpoint.family.packed_loader(checkpoint, loader) if config.packing else loader


def make_loader(
    config: TrainConfig, checkpoint: Checkpoint, clips: Corpus, crop: float | None, found_unusable: Unusable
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
        seed=config.seed,
        max_seconds=checkpoint.family.longest_example(checkpoint, config.max_seconds),
        crop=(lambda clip, random: random_crop(clip, crop, random)) if crop else None,
        skip=skip,
        workers=config.workers or 0,
    )
