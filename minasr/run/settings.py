"""Refuse settings that would do nothing, and fill in those that the user left open."""

import math
from collections.abc import Collection
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from minasr.config import TrainConfig, Unchosen
from minasr.core.types import UserError
from minasr.corpus.corpus import Corpus
from minasr.corpus.formats.sources import as_list
from minasr.corpus.sampler import Position, Sampler
from minasr.distributed import World
from minasr.families.checkpoint import Checkpoint
from minasr.families.loading import families_for, starting_checkpoint
from minasr.families.registry import families, family_named
from minasr.records import DecodeOptions
from minasr.run.corpora import Data, read_corpora, usable_by
from minasr.run.folder import STATE, RunFolder
from minasr.run.loaders import make_sampler
from minasr.run.state import RunState
from minasr.scoring.evaluation import score_corpus
from minasr.transcribe.recognizer import Recognizer
from minasr.utils import flag, log, plural, warn_no_effect

LORA_LR_FACTOR = 10  # low-rank changes start at zero, and need larger steps
PROBE_CLIPS = 16


def with_model(config: TrainConfig) -> TrainConfig:
    """With no --model, it is that of the run which is resumed, or else that of --init."""
    if not isinstance(config.model, Unchosen):
        return config
    folder = RunFolder(Path(config.out or "").expanduser())
    if config.out and (folder.last / STATE).exists() and (stored := folder.stored()):
        return replace(config, model=stored["settings"]["model"])
    follows_init = config.init and config.init != "scratch"
    return replace(config, model=next(families_for(config.init or "")).name if follows_init else str(config.model))


def completed(config: TrainConfig, rows: Collection[str] = ()) -> TrainConfig:
    """What was asked for, checked and with absolute paths. `rows` names the corpora that are given in memory."""
    if "valid" in rows and "train" not in rows and not config.train:
        raise UserError("Validation rows were given without training data. Pass train= too.")
    replaced_by_rows: dict[str, Any] = dict.fromkeys(rows)
    config = with_model(replace(config, **replaced_by_rows))
    check_options(config)
    return config.with_absolute_paths("train" in rows, family_named(config.model).needs_text)


def check_options(config: TrainConfig) -> None:
    family = family_named(config.model)
    for name in {name for other in families() for name in other.options} - set(family.options):
        if getattr(config, name) not in (None, 0.0) or getattr(config, name) is False:
            raise UserError(f"{flag(name)} does not apply to --model {config.model}. Leave it out.")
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
    family = checkpoint.family
    has_spec_augment = family.needs_text and hasattr(checkpoint.model.config, "apply_spec_augment")
    idle = {
        "language": config.language and not family.takes_language(checkpoint),
        "no_restyle": not config.restyle and not family.has_own_style,
        "normalizer": config.normalizer and not family.needs_text,
        "augment": config.augment is not None and not has_spec_augment,
    }
    warn_no_effect(filter(idle.get, idle), "on this model")
    if config.valid_share and config.valid:
        warn_no_effect(["valid_share"], "with --valid")


def with_defaults(config: TrainConfig, checkpoint: Checkpoint, data: Data, world: World) -> TrainConfig:
    _warn_of_idle_settings(config, checkpoint)
    family = checkpoint.family
    error_rate = cache(partial(_starting_error_rate, config, checkpoint, data, world))
    defaults = asdict(family.recipe(checkpoint, data.train, config, error_rate))
    epochs, min_steps = defaults.pop("epochs"), defaults.pop("min_steps")
    if config.lora:
        defaults |= {"lr": defaults["lr"] * LORA_LR_FACTOR, "start_share": 0.0}
    defaults["init"] = family.default_init
    if family.needs_text:
        defaults["normalizer"] = family.default_normalizer(checkpoint, [clip.language for clip in data.valid])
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
    normalizer = checkpoint.family.default_normalizer(checkpoint, [clip.language for clip in clips])
    result = score_corpus(asr, clips, options, normalizer, 1.0, world, warn=False)
    rate = getattr(result, f"capped_{result.main_metric}")
    log.info(
        "The starting model's %s on %s is %.0f%%, which sets the default learning rate and epochs.",
        *(result.main_metric.upper(), plural(len(clips), "training clip"), 100 * rate),
    )
    return rate


def resolve_config(config: TrainConfig, listing: Path) -> TrainConfig:
    """Check the corpora and fill in the defaults, without starting a run."""
    data = read_corpora(config, {}, listing)
    checkpoint = starting_checkpoint(config, data.train)
    return with_defaults(config, checkpoint, usable_by(checkpoint, data, config), World())


def with_schedule(
    config: TrainConfig, checkpoint: Checkpoint, sampler: Sampler, total_steps: int, valid: Corpus
) -> TrainConfig:
    """By default, ten validations in a run, or fewer where they take much of its time, and never 2,000 steps apart."""
    batch_cost = min(sampler.batch_seconds, sampler.examples(0).costs.sum())
    training_cost = total_steps * sampler.batches_per_step * batch_cost
    validations = np.clip(training_cost // (3 * checkpoint.family.cost(checkpoint, valid.seconds).sum()), 2, 10)
    return replace(config, eval_every=config.eval_every or min(max(math.ceil(total_steps / validations), 1), 2000))


def count_steps(config: TrainConfig, sampler: Sampler, state: RunState) -> int:
    limit = math.inf if config.max_steps is None else config.max_steps
    if config.epochs and config.epochs > max(100, min(10_000, 1e7 / len(sampler.examples(0).costs))):
        # Too many to plan before step 1, so the first few stand for all.
        mean_steps = np.mean([sampler.steps_left_in_epoch(Position(epoch)) for epoch in range(3)])
        return max(int(min(config.epochs * mean_steps, limit)), state.step)
    steps = math.inf if config.epochs is None else state.step
    for epoch in range(state.epoch, config.epochs or 0):
        steps += sampler.steps_left_in_epoch(Position(epoch, state.position if epoch == state.epoch else []))
        if steps >= limit:
            break
    return max(int(min(steps, limit)), state.step)
