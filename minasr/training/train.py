"""`minasr.train`: a run's stages, from its settings to its summary."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minasr import devices
from minasr.config import TrainConfig
from minasr.core.types import UserError
from minasr.distributed import World, join_world
from minasr.files import claimed
from minasr.models.checkpoint import Checkpoint
from minasr.training import checksums, resume, settings
from minasr.training.corpora import read_corpora, usable_by
from minasr.training.costs import measure_costs
from minasr.training.folder import RunFolder
from minasr.training.frozen_layers import frozen_layers
from minasr.training.job import Job
from minasr.training.labels import restyled
from minasr.training.learner import Loss, make_learner
from minasr.training.loaders import make_feed
from minasr.training.logs import report_logger
from minasr.training.memory import advice_before_step_one, advice_if_out_of_memory
from minasr.training.origin import origin_of
from minasr.training.parallel import Engine, make_engine
from minasr.training.retain import open_retention
from minasr.training.state import Report, RunState
from minasr.training.steps import steps_and_validations
from minasr.training.summary import summarise
from minasr.training.teaching import second_round
from minasr.training.validation import first_state
from minasr.training.writer import Writer


@torch.inference_mode(False)  # which also undoes a caller's `no_grad`
def train(
    config: TrainConfig,
    *,
    train: Any = None,
    valid: Any = None,
    checkpoint: Checkpoint | None = None,
    loss: Loss | None = None,
) -> Generator[Report, None, None]:
    """Train, yielding a report at the start, after each step and validation, and at the end.

    Nothing happens until it is iterated. If the run folder holds this run already, it is resumed. `train` and `valid`
    are rows in memory, in place of the config's corpora. `checkpoint` takes the place of `init`, and `loss(model,
    batch)` that of the model's own loss.
    """
    rows = {use: data for use, data in (("train", train), ("valid", valid)) if data is not None}
    if checkpoint:
        if config.unlabelled:
            raise UserError("`unlabelled` needs a model that `init` names. Save this checkpoint, and name its folder.")
        init = "scratch" if checkpoint.random_weights == "all" else checkpoint.files.source
        config = replace(config, model=checkpoint.family.name, init=init)
    asked = settings.completed(config, rows)

    with _held_folder(asked) as (world, folder, writer), origin_of(checkpoint, asked) as origin:
        stored = world.on_rank_zero(folder.recover)  # None for a new run
        identity = {"given": asdict(asked), "own_model": bool(checkpoint), "own_loss": bool(loss)}
        listing = folder.path / "unusable.jsonl" if world.rank == 0 else None
        if not stored and asked.init and Path(asked.init).is_relative_to(folder.path):
            raise UserError(f"--init is inside {folder.path}, and would be overwritten. Choose another --out.")

        # 0. With --unlabelled, train on people's labels first, and then let a teacher label the rest.
        model_labels = None
        if asked.unlabelled:
            first_round = partial(_train, loss=loss)
            asked, rows, origin, model_labels = yield from second_round(
                asked, rows, world, folder, bool(stored), first_round
            )

        # 1. Read and check the corpora, load the model, and settle every setting.
        config = resume.continued_config(asked, identity, stored) if stored else asked
        data = replace(read_corpora(config, rows, listing, world), teacher=model_labels)
        if stored:
            resume.check_same_corpus(config, data, stored, world)
            checkpoint = origin.resume(folder.last, config, data.train)
        else:
            world.on_rank_zero(lambda: checksums.record(folder, [data.train, data.valid]))
            checkpoint = origin.start(config, data.train, world)
        checkpoint.model.to(world.device)
        data = usable_by(checkpoint, data, config)
        error_rate = cache(partial(settings.starting_error_rate, config, checkpoint, data, world))
        if stored:
            identity["given"], state = stored["given"], RunState(**stored["state"])
        else:
            config, state = (
                settings.with_defaults(config, checkpoint, data, world, error_rate),
                first_state(data, config),
            )
        identity["corpus"] = data.fingerprint

        # 2. Put the labels into the model's style, and plan the batches.
        seconds = data.train.seconds.sum() + data.valid.seconds.sum()
        frozen = frozen_layers(checkpoint, config, seconds, world.device, world.size)
        data = restyled(data, checkpoint, config, world, folder.path / "labels.jsonl", frozen, error_rate)
        feed = make_feed(config, checkpoint, data, world)
        total_steps = settings.count_steps(config, feed.sampler, state)
        config = settings.with_schedule(config, checkpoint, feed.sampler, total_steps, data.valid)
        retention = open_retention(config, origin, data, world, folder.path) if config.retain else None

        # 3. Make the optimiser, and give every rank the same weights.
        def engine_for(model: nn.Module) -> Engine:
            model = retention.wrap(model, world) if retention else model
            return make_engine(model, world, feed.any_batch, config.shard, checkpoint.family.outside_layers)

        saved = folder.last if stored else None
        learner = make_learner(config, checkpoint, world, origin.training_only, saved, loss, frozen, engine_for)

        # 4. See that the heaviest batch fits in memory, and what the run will cost.
        job = Job(
            config, world, folder, identity, origin, data, feed, learner, retention, frozen, writer, state, total_steps
        )
        facts = measure_costs(job, stored)
        if state.step < total_steps or not stored:
            world.on_rank_zero(lambda: folder.write("settings.json", asdict(config)))

        # 5. Run the core's loop, validating and saving between its steps, and then score the test set.
        with report_logger(job) as report:
            yield report("start", facts)
            with advice_if_out_of_memory(job):
                yield from steps_and_validations(job, report)
                summary = summarise(job, resumed=bool(stored))
            end = report("end", summary)
            writer.wait()
            yield end


_train = train  # for use inside it, where its argument hides the name


@contextmanager
def _held_folder(config: TrainConfig) -> Iterator[tuple[World, RunFolder, Writer]]:
    """Join the other ranks, and keep other runs out of the folder."""
    folder = RunFolder(Path(config.out or ""))
    with join_world(devices.choose_device(config.device)) as world, advice_before_step_one(), ExitStack() as stack:
        world.on_rank_zero(lambda: stack.enter_context(claimed(folder.path, "settings.json")))
        stack.enter_context(devices.cuda_settings(world.device, tf32=config.precision != "fp32"))
        yield world, folder, stack.enter_context(closing(Writer(world)))
