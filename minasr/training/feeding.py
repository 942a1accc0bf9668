"""Set up data/batching.py's sampler and loader from a run's settings."""

from dataclasses import replace
from functools import partial

import numpy as np

from minasr.config import TrainConfig
from minasr.data import audio
from minasr.data.batching import Loader, Random, Sampler, one_clip_each
from minasr.data.checks import Unusable, identity
from minasr.data.corpus import Corpus
from minasr.data.split import random_crop
from minasr.distributed import World
from minasr.families.checkpoint import Checkpoint
from minasr.training.corpora import Data, duration_limit
from minasr.types import Clip, UserError
from minasr.utils import log


def make_sampler(config: TrainConfig, checkpoint: Checkpoint, data: Data, world: World) -> Sampler:
    assert config.batch_seconds is not None
    examples = one_clip_each(checkpoint.family.cost(checkpoint, data.train.seconds))
    return Sampler(lambda epoch: examples, config.batch_seconds, config.seed, config.accumulate, world)


def make_training_loader(
    config: TrainConfig, checkpoint: Checkpoint, clips: Corpus, data: Data, found: Unusable
) -> Loader:
    def transform(wave: np.ndarray, random: Random) -> np.ndarray:
        """The place to add an augmentation."""
        return wave

    return replace(make_loader(config, checkpoint, clips, data.crop, found), transform=transform)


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
        max_seconds=duration_limit(checkpoint, config.max_seconds),
        crop=(lambda clip, random: random_crop(clip, crop, random)) if crop else None,
        skip=skip,
        workers=config.workers or 0,
    )
