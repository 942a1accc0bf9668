"""`minasr.train`: a run's stages, from its settings to its summary."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from minasr import devices
from minasr.config import TrainConfig
from minasr.core.types import UserError
from minasr.distributed import World, join_world
from minasr.families.checkpoint import Checkpoint
from minasr.run import checksums, resume, settings
from minasr.run.corpora import read_corpora, read_test_corpus, usable_by
from minasr.run.folder import RunFolder, claimed
from minasr.run.job import Job
from minasr.run.labels import restyled
from minasr.run.learner import Loss, make_learner
from minasr.run.loaders import make_feed
from minasr.run.logs import report_logger
from minasr.run.memory import advice_if_out_of_memory, measure_costs
from minasr.run.origin import origin_of
from minasr.run.retain import open_retention
from minasr.run.state import Report, RunState
from minasr.run.steps import steps_and_validations
from minasr.run.summary import summarise
from minasr.run.validation import main_metric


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
        init = "scratch" if checkpoint.random_weights == "all" else checkpoint.files.source
        config = replace(config, model=checkpoint.family.name, init=init)
    asked = settings.completed(config, rows)

    with _held_folder(asked) as (world, folder), origin_of(checkpoint, asked) as origin:
        stored = world.on_rank_zero(folder.recover)  # None for a new run
        identity = {"given": asdict(asked), "own_model": bool(checkpoint), "own_loss": bool(loss)}
        listing = folder.path / "unusable.jsonl" if world.rank == 0 else None

        # 1. Read and check the corpora, load the model, and settle every setting.
        if stored:
            config = resume.continued_config(asked, identity, stored)
            data = read_corpora(config, rows, listing)
            resume.check_same_corpus(config, data, stored, world)
            checkpoint = origin.resume(folder.last, config, data.train)
            data = usable_by(checkpoint, data, config)
            identity["given"], state = stored["given"], RunState(**stored["state"])
        else:
            if asked.init and Path(asked.init).is_relative_to(folder.path):
                raise UserError(f"--init is inside {folder.path}, and would be overwritten. Choose another --out.")
            data = read_corpora(asked, rows, listing)
            world.on_rank_zero(lambda: checksums.record(folder, [data.train, data.valid]))
            checkpoint = origin.start(asked, data.train)
            data = usable_by(checkpoint, data, asked)
            config = settings.with_defaults(asked, checkpoint, data, world)
            state = RunState(metric=main_metric(data))
        identity["corpus"] = data.fingerprint
        if config.test:  # a wrong path should not wait until the run's end to be noticed
            read_test_corpus(config)

        # 2. Put the labels into the model's style, and plan the batches.
        data = restyled(data, checkpoint, config, world, folder.path / "labels.jsonl")
        feed = make_feed(config, checkpoint, data, world)
        total_steps = settings.count_steps(config, feed.sampler, state)
        config = settings.with_schedule(config, checkpoint, feed.sampler, total_steps, data.valid)
        retention = open_retention(config, origin, data, world, folder.path) if config.retain else None

        # 3. Make the optimiser, and give every rank the same weights.
        learner = make_learner(config, checkpoint, world.device, loss, origin.training_only)
        if stored:
            learner.restore_state(folder.last)
        world.broadcast(checkpoint.model.parameters())

        # 4. See that the heaviest batch fits in memory, and what the run will cost.
        job = Job(config, world, folder, identity, origin, data, feed, learner, retention, state, total_steps)
        facts = measure_costs(job, stored)
        if state.step < total_steps or not stored:
            world.on_rank_zero(lambda: folder.write("settings.json", asdict(config)))

        # 5. Run the core's loop, validating and saving between its steps, and then score the test set.
        with report_logger(job) as report:
            yield report("start", facts)
            with advice_if_out_of_memory(job):
                yield from steps_and_validations(job, report)
                summary = summarise(job, resumed=bool(stored))
            yield report("end", summary)


@contextmanager
def _held_folder(config: TrainConfig) -> Iterator[tuple[World, RunFolder]]:
    """Join the other ranks, and keep other runs out of the folder."""
    folder = RunFolder(Path(config.out or ""))
    with join_world(devices.choose_device(config.device)) as world, ExitStack() as stack:
        world.on_rank_zero(lambda: stack.enter_context(claimed(folder.path, "settings.json")))
        stack.enter_context(devices.cuda_settings(tf32=world.device.type == "cuda" and config.precision != "fp32"))
        yield world, folder
