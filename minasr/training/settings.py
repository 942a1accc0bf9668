"""Refuse settings that would do nothing, and fill in those that the user left open."""

import math
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from minasr.config import TrainConfig
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import as_list
from minasr.data.sampler import Position, Sampler, is_in_shards
from minasr.decoding.recognizer import Recognizer
from minasr.distributed import World
from minasr.models.checkpoint import Checkpoint
from minasr.models.frozen import split
from minasr.models.loading import families_for, starting_checkpoint
from minasr.models.registry import families, family_named
from minasr.options import DecodeOptions, flag, refuse_flags
from minasr.scoring.evaluation import score_corpus
from minasr.scoring.result import warn_of_idle_orthography
from minasr.training.corpora import Data, read_corpora, usable_by
from minasr.training.folder import STATE, RunFolder
from minasr.training.loaders import make_sampler
from minasr.training.state import RunState
from minasr.utils import log, plural, warn_no_effect

LORA_LR_FACTOR = 10  # low-rank changes start at zero, and need larger steps
PROBE_CLIPS = 16
FADE_HOURS = (10, 100)  # between these sizes of corpus, the default --start-share falls to nothing


def with_model(config: TrainConfig) -> TrainConfig:
    """With no --model, it is that of the run which is resumed, or else that of --init."""
    if config.model:
        return config
    folder = RunFolder(Path(config.out or "").expanduser())
    if config.out and (folder.last / STATE).exists() and (stored := folder.stored()):
        return replace(config, model=stored["settings"]["model"])
    follows_init = config.init and config.init != "scratch"
    return replace(config, model=next(families_for(config.init or "")).name if follows_init else "ctc")


def completed(config: TrainConfig, rows: Collection[str] = ()) -> TrainConfig:
    """What was asked for, checked and with absolute paths. `rows` names the corpora that are given in memory."""
    if "valid" in rows and "train" not in rows and not config.train and not config.unlabelled:
        raise UserError("Validation rows were given without training data. Pass train= too.")
    replaced_by_rows: dict[str, Any] = dict.fromkeys(rows)
    config = with_model(replace(config, **replaced_by_rows))
    check_options(config)
    if config.unlabelled and not (config.teacher or config.train or "train" in rows):
        raise UserError("--unlabelled needs a --teacher to label it, or --train for the model to learn from first.")
    return config.with_absolute_paths("train" in rows, family_named(config.model).needs_text)


def check_options(config: TrainConfig) -> None:
    family = family_named(config.model)
    own_options = {name for other in families() if other.name == family.name for name in other.options}
    others = sorted({name for other in families() for name in other.options} - own_options)
    given = [name for name in others if getattr(config, name) not in (None, 0.0) or getattr(config, name) is False]
    about_text = ("retain", "keep_empty", "unlabelled", "letters", "keep_case", "metric")
    given += [] if family.needs_text else [name for name in about_text if getattr(config, name)]
    refuse_flags(given, f"--model {config.model}")
    scratch = (config.init or family.default_init) == "scratch"
    for name in ("size", "vocab_size"):
        if getattr(config, name) and not scratch:
            raise UserError(f"{flag(name)} applies only to a new model. Add --init scratch, or leave it out.")
    if config.lora and scratch:
        raise UserError("--lora adapts a trained model, and this one starts from scratch. Name one with --init.")
    if config.start_share and scratch:
        raise UserError("--start-share keeps part of a trained model, and this one starts from scratch. Leave it out.")
    for name in ("teacher", "lm", "hotwords", "trust"):
        if getattr(config, name) and not config.unlabelled:
            raise UserError(f"{flag(name)} is for labelling audio. Name that with --unlabelled, or leave it out.")
    if config.lm and not Path(config.lm).expanduser().is_file():
        raise UserError(f"{config.lm} does not exist. Check --lm.")
    if config.packing and config.ctc_weight:
        raise UserError("--ctc-weight cannot align the timestamps and prompts of packed windows. Use --no-packing.")
    if config.weights and len(config.weights) != max(len(as_list(config.train)), 1):
        raise UserError("--weights needs one number for each --train corpus, in the same order.")
    if config.test and not family.needs_text:
        raise UserError(f"--test scores transcripts, and --model {config.model} writes none. Leave it out.")


def _warn_of_idle_settings(config: TrainConfig, checkpoint: Checkpoint, world: World) -> None:
    family, settings = checkpoint.family, checkpoint.model.config
    masks = [getattr(settings, f"mask_{axis}_prob", 0) for axis in ("time", "feature")]
    has_spec_augment = family.needs_text and hasattr(settings, "apply_spec_augment")
    idle = {
        "language": config.language and not family.takes_language(checkpoint),
        "no_restyle": not config.restyle and not family.has_own_style(checkpoint),
        "normalizer": config.normalizer and not family.needs_text,
        "augment": config.augment is not None and not has_spec_augment,
        "keep_layers": config.keep_layers and "keep_layers" not in family.options,
    }
    warn_no_effect(filter(idle.get, idle), "on this model")
    in_vain = [
        ("augment", config.augment and has_spec_augment and not any(masks), "while config.json's mask shares are 0"),
        ("valid_share", config.valid_share and config.valid, "with --valid"),
        ("shard", config.shard and world.size == 1, "without torchrun"),
        ("valid_precision", config.valid_precision != "fp32" and world.device.type == "cpu", "on a CPU"),
        ("start_share", config.start_share and checkpoint.random_weights != "none", "with a new head, and is left out"),
    ]
    for name, applies, why in in_vain:
        warn_no_effect([name] if applies else [], why)
    warn_of_idle_orthography(config.normalizer, config.orthography)


def with_defaults(
    config: TrainConfig, checkpoint: Checkpoint, data: Data, world: World, error_rate: Callable[[], float]
) -> TrainConfig:
    _warn_of_idle_settings(config, checkpoint, world)
    family = checkpoint.family
    if config.start_share and checkpoint.random_weights != "none":  # it would mix random weights back in
        config = replace(config, start_share=0.0)
    defaults = asdict(family.recipe(checkpoint, data.train, config, error_rate))
    epochs, min_steps = defaults.pop("epochs"), defaults.pop("min_steps")
    defaults["start_share"] = faded(defaults["start_share"], data.train.seconds.sum() / 3600)
    if config.lora:
        defaults |= {"lr": defaults["lr"] * LORA_LR_FACTOR, "start_share": 0.0}
    if config.freeze and defaults["train_layers"] is not None:  # the user has said what to freeze
        defaults["train_layers"] = {"encoder": 0, "decoder": defaults["train_layers"]}.get(config.freeze)
    defaults |= {"init": family.default_init, "in_order": is_in_shards(data.train)}
    if family.needs_text:
        usual = family.default_normalizer(checkpoint, [clip.language for clip in data.valid])
        defaults["normalizer"] = "basic" if checkpoint.meta.orthography else usual
    config = replace(config, **{name: value for name, value in defaults.items() if getattr(config, name) is None})
    config = replace(config, language=checkpoint.meta.label_language or config.language)
    config = replace(config, mask_frozen=_masks_frozen_output(config, checkpoint))
    if config.epochs is None and config.max_steps is None:
        steps_per_epoch = make_sampler(config, checkpoint, data.train, world).steps_left_in_epoch(Position())
        config = replace(config, epochs=max(epochs, math.ceil(min_steps / steps_per_epoch)))
    return config


def _masks_frozen_output(config: TrainConfig, checkpoint: Checkpoint) -> bool:
    """A model learns more from its own labels if it must find them again with part of the input hidden."""
    teaches_itself = bool(config.unlabelled) and not config.teacher
    by_default = teaches_itself and not config.augment
    is_wanted = by_default if config.mask_frozen is None else config.mask_frozen
    if is_wanted and config.train_layers and split(checkpoint, config.train_layers)[1]:
        return True  # only with trained layers above the masks, since a head alone cannot fill a gap in
    warn_no_effect(["mask_frozen"] if config.mask_frozen else [], "without frozen layers below trained ones")
    return False


def faded(start_share: float, hours: float) -> float:
    """A large corpus makes a model forget little, and the starting weights would only hold it back."""
    return round(start_share * float(np.interp(np.log10(max(hours, 1)), np.log10(FADE_HOURS), [1, 0])), 4)


def starting_error_rate(config: TrainConfig, checkpoint: Checkpoint, data: Data, world: World) -> float:
    """The capped WER, or CER for a script without spaces, on a few training clips."""
    clips = Corpus(clip for clip in data.train.sample(2000) if clip.text).sample(PROBE_CLIPS)
    asr, options = Recognizer(checkpoint, world.device, fast=config.fast), DecodeOptions(language=config.language)
    normalizer = checkpoint.family.default_normalizer(checkpoint, [clip.language for clip in clips])
    result = score_corpus(asr, clips, options, normalizer, 1.0, world, warn=False)
    rate = getattr(result, f"capped_{result.main_metric}")
    log.info(
        "The starting model's %s on %s is %.0f%%, which the defaults follow.",
        *(result.main_metric.upper(), plural(len(clips), "training clip"), 100 * rate),
    )
    return rate


def resolve_config(config: TrainConfig, listing: Path) -> TrainConfig:
    """Check the corpora and fill in the defaults, without starting a run."""
    data = read_corpora(config, {}, listing)
    checkpoint = starting_checkpoint(config, data.train)
    data = usable_by(checkpoint, data, config)
    return with_defaults(
        config, checkpoint, data, World(), cache(partial(starting_error_rate, config, checkpoint, data, World()))
    )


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
