"""Refuse settings that would do nothing, and fill in those that the user left open."""

import math
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path

from minasr.config import TrainConfig, flag
from minasr.data.batching import Position
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import as_list
from minasr.distributed import World
from minasr.evaluation import default_normalizer, score_corpus
from minasr.families.checkpoint import Checkpoint
from minasr.families.mms import has_adapters
from minasr.families.table import FAMILIES, starting_checkpoint
from minasr.recognizer import Recognizer
from minasr.training.corpora import Data, prepare_data
from minasr.training.feeding import make_sampler
from minasr.types import DecodeOptions, UserError
from minasr.utils import log, plural

LORA_LR_FACTOR = 10  # low-rank changes start at zero, and need larger steps
PROBE_CLIPS = 16


def check_options(config: TrainConfig) -> None:
    family = FAMILIES[config.model]
    for name in {name for other in FAMILIES.values() for name in other.options} - set(family.options):
        if getattr(config, name) not in (None, 0.0) or getattr(config, name) is False:
            raise UserError(f"{flag(name)} does not apply to --model {config.model}. Leave it out.")
    if config.freeze not in (None, "none", *family.freezable):
        raise UserError(f"--freeze {config.freeze} does not apply to --model {config.model}. Leave it out.")
    scratch = (config.init or family.default_init) == "scratch"
    for name in ("size", "vocab_size"):
        if getattr(config, name) and not scratch:
            raise UserError(f"{flag(name)} applies only to a new model. Add --init scratch, or leave it out.")
    if config.lora and scratch:
        raise UserError("--lora adapts a trained model, and this one starts from scratch. Name one with --init.")
    if config.start_share and scratch:
        raise UserError("--start-share keeps part of a trained model, and this one starts from scratch. Leave it out.")
    for name in ("retain", "keep_empty"):
        if getattr(config, name) and not family.needs_text:
            raise UserError(f"{flag(name)} does not apply to --model {config.model}. Leave it out.")
    if config.packing and config.ctc_weight:
        raise UserError("--ctc-weight cannot align the timestamps and prompts of packed windows. Use --no-packing.")
    if config.weights and len(config.weights) != max(len(as_list(config.train)), 1):
        raise UserError("--weights needs one number for each --train corpus, in the same order.")
    if config.test and not family.needs_text:
        raise UserError(f"--test scores transcripts, and --model {config.model} writes none. Leave it out.")


def _warn_of_idle_settings(config: TrainConfig, checkpoint: Checkpoint) -> None:
    takes_language = config.model == "whisper" or has_adapters(checkpoint.files)
    idle = {
        "--language has no effect on this model": config.language and not takes_language,
        "--no-restyle has no effect on this model": not config.restyle and config.model != "whisper",
        "--valid-share has no effect with --valid": config.valid_share and config.valid,
        "--normalizer has no effect on this model": config.normalizer and not checkpoint.family.needs_text,
        "--augment has no effect on this model": config.augment is not None and not checkpoint.family.needs_text,
    }
    for message in filter(idle.get, idle):
        log.warning("%s.", message)


def with_defaults(config: TrainConfig, checkpoint: Checkpoint, data: Data, world: World) -> TrainConfig:
    _warn_of_idle_settings(config, checkpoint)
    family = checkpoint.family
    if "packing" in family.options and config.packing is None:
        config = replace(config, packing=bool(checkpoint.meta.train_padding) and not config.ctc_weight)
    error_rate = cache(partial(_starting_error_rate, config, checkpoint, data, world))
    defaults = asdict(family.recipe(checkpoint, data.train, config, error_rate))
    epochs, min_steps = defaults.pop("epochs"), defaults.pop("min_steps")
    if config.lora:
        defaults |= {"lr": defaults["lr"] * LORA_LR_FACTOR, "start_share": 0.0}
    defaults["init"] = family.default_init
    if family.needs_text:
        defaults["normalizer"] = default_normalizer(checkpoint, [clip.language for clip in data.valid])
    config = replace(config, **{name: value for name, value in defaults.items() if getattr(config, name) is None})
    config = replace(config, language=checkpoint.meta.label_language or config.language)
    if config.epochs is None and config.max_steps is None:
        steps_per_epoch = make_sampler(config, checkpoint, data.train, world).steps_left_in_epoch(Position())
        config = replace(config, epochs=max(epochs, math.ceil(min_steps / steps_per_epoch)))
    return config


def _starting_error_rate(config: TrainConfig, checkpoint: Checkpoint, data: Data, world: World) -> float:
    """The capped WER, or CER for a script without spaces, on a few training clips."""
    clips = Corpus(clip for clip in data.train.sample(2000) if clip.text).sample(PROBE_CLIPS)
    asr, options = Recognizer(checkpoint, world.device, fast=config.fast), DecodeOptions(language=config.language)
    normalizer = default_normalizer(checkpoint, [clip.language for clip in clips])
    result = score_corpus(asr, clips, options, normalizer, 1.0, world, warn=False)
    rate = getattr(result, f"capped_{result.main_metric}")
    log.info(
        "The starting model's %s on %s is %.0f%%, which sets the default learning rate and epochs.",
        *(result.main_metric.upper(), plural(len(clips), "training clip"), 100 * rate),
    )
    return rate


def resolve_config(config: TrainConfig, listing: Path) -> TrainConfig:
    """Check the corpora and fill in the defaults, without starting a run."""
    check_options(config)
    data, checkpoint = prepare_data(config, {}, listing, lambda train, *_: starting_checkpoint(config, train))
    return with_defaults(config, checkpoint, data, World())
