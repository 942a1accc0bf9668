"""The stages of a training run: set up, take the steps, and summarise."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

import torch

from minasr import devices
from minasr.config import TrainConfig
from minasr.data import leaks
from minasr.distributed import join_world
from minasr.files import claimed
from minasr.training import memory, reports
from minasr.training.activation_cache import cache_frozen_layers
from minasr.training.corpora import for_training, is_heard_by_vad, read_corpora, usable_by
from minasr.training.folder import RunFolder
from minasr.training.labels import restyled
from minasr.training.plan import resolve, with_defaults
from minasr.training.probe import probe, starting_error_rate, without_wrong_labels
from minasr.training.request import Request, check_same_corpus, resumed_settings
from minasr.training.state import Report, RunState
from minasr.training.trainer import Trainer
from minasr.training.validation import default_metric


@torch.inference_mode(False)  # which also undoes a caller's `no_grad`
def train(request: Request) -> Generator[Report, None, None]:
    """Train, with a report at the start, after each step and validation, and at the end."""
    with held_folder(request.config) as folder, request.initial.restoring_requires_grad():
        yield from train_in(folder, request)


def train_in(folder: RunFolder, request: Request) -> Generator[Report, None, None]:
    """Start a run in this folder, or resume the one that it holds."""
    trainer = set_up(folder, request)

    # See that the heaviest batch fits in memory, and what the run will cost.
    if not trainer.is_finished:
        memory.split_batches_to_fit(trainer)
    if not trainer.is_finished and trainer.checkpoint.family.needs_text:  # audio alone gives no label away
        clips = chain(trainer.data.train, trainer.replay.replayed if trainer.replay else ())
        folder.on_rank_zero(lambda: leaks.record_trained_on(folder.path, clips, trainer.data.checker.digests))
    if not trainer.is_finished or not trainer.state.step:
        folder.write("settings.json", asdict(trainer.plan.settings))
    start = trainer.report("start", reports.start_metrics(trainer))

    # Take the steps, validating and saving between them. Then score the test set.
    with closing(reports.Logger(trainer)) as logger, memory.advice_if_out_of_memory(trainer):
        yield logger.log(start)
        yield from map(logger.log, trainer.run())
        yield logger.log(trainer.report("end", reports.summarise(trainer)))


def set_up(folder: RunFolder, request: Request) -> Trainer:
    """All that comes before the first step."""
    world = folder.world
    stored = folder.recover()  # last/training_state.json, or None for a new run
    config = resumed_settings(request, stored) if stored else request.config

    # 1. Read the corpora, and leave out the rows whose audio cannot be used or is held out.
    if not stored:
        folder.note_trained_before(config.init)
    by_row = bool(stored and stored["state"]["split_by_row"])
    data = read_corpora(config, request.rows, folder.listing("unusable.jsonl"), world, by_row, folder.path)
    if stored:
        check_same_corpus(config, data, stored, folder)
    else:
        folder.record_audio([data.train, data.valid])
    data = for_training(data) if request.scores_test else replace(for_training(data), test=None)

    # 2. Load the model, and leave out the rows whose labels it cannot learn, or shows to be another clip's.
    if stored:
        checkpoint = request.initial.resume(folder.last, config, data.train)
    else:
        checkpoint = request.initial.load(config, data.train, world.device)
        checkpoint.family.check(checkpoint, data.train, data.valid, config)
    checkpoint.model.to(world.device)
    data = usable_by(checkpoint, data, config)
    if not stored and checkpoint.family.needs_text:
        checkpoint.meta.vad = is_heard_by_vad(data.train)
    probed = cache(partial(probe, config, checkpoint, data.train, world))  # it decodes, so it runs only when asked
    can_judge = checkpoint.family.needs_text and checkpoint.random_weights == "none"
    data = without_wrong_labels(data, folder, None if stored else probed().wrong_labels if can_judge else [])

    # 3. Fill in the settings that were left open, from the family's recipe for this model and corpus.
    error_rate = cache(partial(starting_error_rate, probed))
    recipe = None if stored else checkpoint.family.recipe(checkpoint, data.train, config, error_rate)
    settings = with_defaults(config, recipe, checkpoint, data, world, error_rate) if recipe else config
    state = RunState(**stored["state"]) if stored else RunState(metric=default_metric(data, settings))

    # 4. Cache the output of any frozen layers, and put the labels into the model's own case and punctuation.
    seconds = data.train.seconds.sum() + data.valid.seconds.sum()
    frozen = cache_frozen_layers(checkpoint, settings, seconds, world, request.activations)
    data = restyled(data, checkpoint, settings, folder, frozen, error_rate)

    # 5. Count the steps. From here on, nothing about the run is left to decide.
    plan = resolve(settings, recipe, checkpoint, data, world, state)
    return Trainer(plan, request, checkpoint, data, state, folder, frozen, stored)


@contextmanager
def held_folder(config: TrainConfig) -> Iterator[RunFolder]:
    """Join the process group, if torchrun started this process, and lock the run folder against other runs."""
    path, device = Path(config.out or ""), devices.choose_device(config.device)
    with join_world(device) as world, memory.advice_if_out_of_memory(), ExitStack() as stack:
        world.on_rank_zero(lambda: stack.enter_context(claimed(path, "settings.json")))
        stack.enter_context(devices.cuda_settings(device, tf32=config.precision != "fp32"))
        yield RunFolder(path, world)
