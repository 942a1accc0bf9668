"""Set up data/batching.py's sampler and loader from a run's settings: mixing, packing and augmentation."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain

import numpy as np

from minasr.config import TrainConfig
from minasr.data import audio, augmentation
from minasr.data.batching import EpochPlan, Loader, Random, Sampler, one_clip_each
from minasr.data.checks import Unusable, identity
from minasr.data.corpus import Corpus
from minasr.data.mixing import draw_epoch
from minasr.data.packing import WindowLoader, pack
from minasr.data.split import into_regions, random_crop
from minasr.distributed import World
from minasr.families.checkpoint import Checkpoint
from minasr.families.whisper import language_of
from minasr.models.whisper import Whisper
from minasr.training.corpora import Data, duration_limit
from minasr.types import Clip, UserError
from minasr.utils import log

NOISE_ONLY_SHARE = 0.04  # of an epoch's audio
NOISE_ONLY_SECONDS = 10.0
NOISE_CORPUS = -1  # the `corpus` of those clips


def training_clips(checkpoint: Checkpoint, data: Data) -> Corpus:
    """With --noise, Whisper also gets noise alone with no text, which teaches it not to invent words for it."""
    if data.noises is None or not isinstance(checkpoint.model, Whisper):
        return data.train
    seconds, language = min(NOISE_ONLY_SECONDS, checkpoint.model.window_seconds), data.train[0].language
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


def packer(checkpoint: Checkpoint, clips: Corpus, share_of_window: float = 1.0) -> Callable[..., EpochPlan]:
    """A function from clips' indices and a random generator to windows, each of one language and one corpus."""
    numbers: dict[tuple[str, int], int] = {}
    kinds = np.array([numbers.setdefault((language_of(checkpoint, clip), clip.corpus), len(numbers)) for clip in clips])
    tokens = np.array([len(checkpoint.tokenizer.encode(clip.text)) for clip in clips])
    # A little is held back, since a length from a header or a manifest can be slightly short.
    max_seconds = checkpoint.model.window_seconds * share_of_window - 0.2

    def windows(indices: np.ndarray, random: Random | None) -> EpochPlan:
        rows = indices % len(clips)
        sizes = clips.seconds[rows], tokens[rows], kinds[rows]
        groups = pack(indices, *sizes, max_seconds, checkpoint.model.config.max_target_positions, random)
        seconds = np.add.reduceat(clips.seconds[groups.order % len(clips)], groups.bounds[:, 0])
        return EpochPlan(groups, checkpoint.family.cost(checkpoint, seconds))

    return windows


def make_sampler(config: TrainConfig, checkpoint: Checkpoint, clips: Corpus, world: World) -> Sampler:
    assert config.batch_seconds is not None
    draw = epoch_drawer(config, clips)
    room = min(augmentation.SPEEDS) if config.speed_perturb else 1.0  # so that a window may be slowed down
    windows = packer(checkpoint, clips, room) if config.packing else None

    @lru_cache(maxsize=2)
    def examples(epoch: int) -> EpochPlan:
        random = np.random.default_rng([config.seed, epoch, 0, 1])  # unlike the seeds of the plan and of the clips
        indices = draw(random)
        if windows:
            return windows(indices, random)
        return one_clip_each(checkpoint.family.cost(checkpoint, clips.seconds[indices % len(clips)]), indices)

    return Sampler(examples, config.batch_seconds, config.seed, config.accumulate, world)


def make_training_loader(
    config: TrainConfig, checkpoint: Checkpoint, clips: Corpus, data: Data, found: Unusable
) -> Loader:
    """`make_loader`, with augmentation and with Whisper's timestamps and prompts."""
    loader = make_loader(config, checkpoint, clips, data.crop, found)

    def transform(wave: np.ndarray, random: Random) -> np.ndarray:
        """The place to add an augmentation."""
        if config.speed_perturb:
            wave = augmentation.perturb_speed(wave, random, loader.max_seconds)
        if data.noises is not None:
            wave = augmentation.add_noise(wave, random, data.noises)
        return wave

    loader.transform = transform
    if not config.packing:
        return loader
    return WindowLoader(
        **vars(loader),
        tokenizer=checkpoint.tokenizer,
        language_of=partial(language_of, checkpoint),
        task=checkpoint.generation.task,
        max_tokens=checkpoint.model.config.max_target_positions,
    )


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
