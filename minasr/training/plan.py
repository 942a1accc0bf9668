"""From the settings that the user gave to a plan, in which nothing is left open."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from minasr import devices
from minasr.config import TrainConfig
from minasr.data.sampler import Position, Sampler, is_in_shards
from minasr.decoding.scripts import script_for
from minasr.distributed import World
from minasr.models.checkpoint import Checkpoint
from minasr.models.family import NOTHING_RIGHT, Recipe
from minasr.models.frozen import split
from minasr.options import DecodeOptions
from minasr.scoring.error_rates import warn_of_idle_orthography
from minasr.training.batches import Batching, make_sampler, training_clips
from minasr.training.corpora import Data
from minasr.training.state import RunState
from minasr.training.validation import Validation, normalizer_for
from minasr.training.weights import Hardware, Tuning
from minasr.utils import warn_no_effect

LORA_LR_FACTOR = 10  # low-rank changes start at zero, and need larger steps
USUAL_START_SHARE = 0.25
FADE_HOURS = (10, 100)  # between these sizes of corpus, the default --start-share falls to nothing


@dataclass(frozen=True)
class Schedule:
    seed: int
    lr: float
    warmup: float
    weight_decay: float
    clip_norm: float
    total_steps: int
    eval_every: int
    patience: int | None  # None never stops early
    save_minutes: float
    keep: int


@dataclass(frozen=True)
class Plan:
    """Each group's fields are the settings of the same names, which config.py describes."""

    schedule: Schedule
    batching: Batching
    tuning: Tuning
    validation: Validation
    hardware: Hardware
    settings: TrainConfig  # all of them, as settings.json records them and as a family's methods take them


def with_defaults(
    config: TrainConfig,
    recipe: Recipe,
    checkpoint: Checkpoint,
    data: Data,
    world: World,
    error_rate: Callable[[], float],
) -> TrainConfig:
    """A new run's settings, except its length. The family's recipe gives those that the user left open."""
    _warn_of_ignored_settings(config, checkpoint, world)
    family = checkpoint.family
    if recipe.lora if config.lora is None else config.lora:
        recipe.lr *= LORA_LR_FACTOR
    if config.freeze and recipe.train_layers is not None:  # the user has said what to freeze
        recipe.train_layers = {"encoder": 0, "decoder": recipe.train_layers}.get(config.freeze)

    defaults: dict[str, Any] = asdict(recipe) | {"init": family.default_init, "in_order": is_in_shards(data.train)}
    del defaults["epochs"], defaults["min_steps"]
    if family.needs_text:
        usual = normalizer_for(checkpoint, data.valid, config.task)
        defaults["normalizer"] = "basic" if checkpoint.meta.orthography else usual

    settings = asdict(config) | {name: value for name, value in defaults.items() if getattr(config, name) is None}
    settings["language"] = checkpoint.meta.label_language or config.language
    settings["mask_frozen"] = _masks_frozen_output(config, checkpoint, settings["train_layers"], settings["augment"])
    share = _start_share(config, recipe, checkpoint, error_rate)
    hours = data.train.seconds.sum() / 3600
    settings["start_share"] = faded_start_share(share, hours) if config.start_share is None else share
    return TrainConfig(**settings)


def _start_share(config: TrainConfig, recipe: Recipe, checkpoint: Checkpoint, error_rate: Callable[[], float]) -> float:
    """How much of the starting weights the saved model keeps, so that it does not forget what it knew."""
    if checkpoint.random_weights != "none":  # interpolation would mix random weights back in
        return 0.0
    if config.start_share is not None:
        return config.start_share
    builds_on_a_round = config.unlabelled and checkpoint.meta.step is not None
    if config.lora or builds_on_a_round or not checkpoint.family.needs_text:
        return 0.0
    if recipe.start_share is not None:
        return recipe.start_share
    return USUAL_START_SHARE if error_rate() < NOTHING_RIGHT else 0.0


def resolve(
    config: TrainConfig, recipe: Recipe | None, checkpoint: Checkpoint, data: Data, world: World, state: RunState
) -> Plan:
    """Settle the run's length, which depends on how its labels are batched. A resumed run has no `recipe`."""
    settings = asdict(config)
    batching = _group(Batching, settings)
    sampler = make_sampler(batching, checkpoint, training_clips(checkpoint, data), world)
    if recipe and config.epochs is None and config.max_steps is None:
        steps_per_epoch = sampler.steps_left_in_epoch(Position())
        settings["epochs"] = max(recipe.epochs, math.ceil(recipe.min_steps / steps_per_epoch))
    total_steps = count_steps(settings["epochs"], config.max_steps, sampler, state)
    validation_cost = checkpoint.family.examples(checkpoint).cost(data.valid.seconds).sum()
    settings["eval_every"] = config.eval_every or _validation_interval(sampler, total_steps, validation_cost)

    is_sharded = config.shard and world.size > 1
    precision = devices.training_precision(config.precision, world.device)
    return Plan(
        _group(Schedule, settings, total_steps=total_steps),
        batching,
        _group(Tuning, settings),
        _group(Validation, settings),
        _group(Hardware, settings, precision=precision, exact=config.precision != "auto", shard=is_sharded),
        TrainConfig(**settings),
    )


def _group(kind: Any, settings: dict[str, Any], **derived: Any) -> Any:
    values = settings | derived
    return kind(**{field.name: values[field.name] for field in fields(kind)})


def count_steps(epochs: int | None, max_steps: int | None, sampler: Sampler, state: RunState) -> int:
    """The run's length: the steps that are done, and those that its epochs have left, up to `max_steps`."""
    limit = math.inf if max_steps is None else max_steps
    steps: float = state.step
    if epochs is None:
        steps = limit
    elif epochs > np.clip(1e7 / len(sampler.examples(0).costs), 100, 10_000):  # too many to plan before step 1
        steps = epochs * float(np.mean([sampler.steps_left_in_epoch(Position(epoch)) for epoch in range(3)]))
    else:
        for epoch in range(state.epoch, epochs):
            steps += sampler.steps_left_in_epoch(Position(epoch, state.position if epoch == state.epoch else []))
            if steps >= limit:
                break
    return max(int(min(steps, limit)), state.step)


def _validation_interval(sampler: Sampler, total_steps: int, validation_cost: float) -> int:
    """Ten validations in a run, or fewer where they would take much of its time, and never 2,000 steps apart."""
    batch_cost = min(sampler.batch_seconds, sampler.examples(0).costs.sum())
    training_cost = total_steps * sampler.batches_per_step * batch_cost
    validations = np.clip(training_cost // (3 * validation_cost), 2, 10)
    return min(max(math.ceil(total_steps / validations), 1), 2000)


def faded_start_share(start_share: float, hours: float) -> float:
    """A large corpus makes a model forget little, and the starting weights would only hold it back."""
    return round(start_share * float(np.interp(np.log10(max(hours, 1)), np.log10(FADE_HOURS), [1, 0])), 4)


def _masks_frozen_output(config: TrainConfig, checkpoint: Checkpoint, train_layers: int | None, augment: bool) -> bool:
    """A model learns more from its own labels if it must find them again with part of the input hidden."""
    teaches_itself = bool(config.unlabelled) and not config.teacher
    is_wanted = teaches_itself and not augment if config.mask_frozen is None else config.mask_frozen
    if is_wanted and train_layers and split(checkpoint, train_layers)[1]:
        return True  # only with trained layers above the masks, since a head alone cannot fill a gap in
    if config.mask_frozen:
        warn_no_effect(["mask_frozen"], "without frozen layers below trained ones")
    return False


def _warn_of_ignored_settings(config: TrainConfig, checkpoint: Checkpoint, world: World) -> None:
    family, model_config = checkpoint.family, checkpoint.model.config
    has_spec_augment = family.needs_text and hasattr(model_config, "apply_spec_augment")
    has_masks = any(getattr(model_config, f"mask_{axis}_prob", 0) for axis in ("time", "feature"))
    uses_language = checkpoint.takes_language or script_for(checkpoint, DecodeOptions(language=config.language))
    for name, is_ignored, why in (
        ("language", config.language not in (None, "en") and not uses_language, "on this model"),
        ("no_restyle", not config.restyle and not checkpoint.has_own_style, "on this model"),
        ("normalizer", config.normalizer and not family.needs_text, "on this model"),
        ("keep_layers", config.keep_layers and "keep_layers" not in family.options, "on this model"),
        ("augment", config.augment is not None and not has_spec_augment, "on this model"),
        ("augment", config.augment and has_spec_augment and not has_masks, "while config.json's mask shares are 0"),
        ("valid_share", config.valid_share and config.valid, "with --valid"),
        ("shard", config.shard and world.size == 1, "without torchrun"),
        ("valid_precision", config.valid_precision != "fp32" and world.device.type == "cpu", "on a CPU"),
        ("start_share", config.start_share and checkpoint.random_weights != "none", "with a new head, and is left out"),
    ):
        if is_ignored:
            warn_no_effect([name], why)
    warn_of_idle_orthography(config.normalizer, config.orthography)
