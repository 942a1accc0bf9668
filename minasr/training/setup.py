"""Everything that happens before step 1, ending in the `Job` that run.py works on."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from minasr import devices
from minasr.config import TrainConfig
from minasr.data.batching import Position, Sampler
from minasr.data.checks import Unusable
from minasr.data.corpus import Corpus
from minasr.distributed import World, join_world
from minasr.families.checkpoint import Checkpoint
from minasr.families.mms import has_adapters
from minasr.families.table import load_checkpoint, starting_checkpoint
from minasr.fast.training import for_training
from minasr.models.seq2seq import Seq2Seq
from minasr.models.transformer import LayerStack
from minasr.models.whisper import Whisper
from minasr.text.normalizers import written_without_spaces
from minasr.training import lora, memory, recordings, resume
from minasr.training.corpora import Data, prepare_data, read_test_corpus
from minasr.training.defaults import check_options, with_defaults
from minasr.training.feeding import make_loader, make_sampler, make_training_loader, training_clips
from minasr.training.interpolation import trained_weights
from minasr.training.job import Job
from minasr.training.labels import restyled
from minasr.training.loop import make_optimizer
from minasr.training.retain import open_retention
from minasr.training.run_folder import RunFolder, claimed
from minasr.training.state import RunState
from minasr.types import UserError
from minasr.utils import plural


@contextmanager
def open_job(config: TrainConfig, rows: dict[str, Any]) -> Iterator[tuple[Job, dict[str, Any]]]:
    """The job, and the facts to report at its start. The run folder is held until the context ends."""
    check_options(config)
    if "valid" in rows and "train" not in rows and not config.train:
        raise UserError("Validation rows were given without training data. Pass train= too.")
    replaced_by_rows: dict[str, Any] = dict.fromkeys(rows)
    config = replace(config, **replaced_by_rows).with_absolute_paths(rows_in_memory="train" in rows)
    folder = RunFolder(Path(config.out or ""))
    with join_world(devices.choose_device(config.device)) as world, ExitStack() as stack:
        world.on_rank_zero(lambda: stack.enter_context(claimed(folder.path, "settings.json")))
        stack.enter_context(devices.cuda_settings(tf32=world.device.type == "cuda" and config.precision != "fp32"))
        stored = world.on_rank_zero(folder.recover)
        job = _make_job(config, rows, world, folder, stored)
        facts = memory.measure_costs(job, stored)
        if job.state.step < job.total_steps or not stored:
            world.on_rank_zero(lambda: folder.write("settings.json", asdict(job.config)))
        yield job, facts


def _make_job(
    config: TrainConfig, rows: dict[str, Any], world: World, folder: RunFolder, stored: dict[str, Any] | None
) -> Job:
    given = stored["given"] if stored else asdict(config)
    if stored:
        config = resume.continued_config(config, stored)
    elif config.init and Path(config.init).is_relative_to(folder.path):
        raise UserError(f"--init is inside {folder.path}, where this run would overwrite it. Choose another --out.")

    def make_model(train: Corpus, valid: Corpus, fingerprint: str) -> Checkpoint:
        if not stored:
            world.on_rank_zero(lambda: folder.write(recordings.FILE, {"stamps": recordings.stamps([train, valid])}))
            return starting_checkpoint(config, train)
        if changed := world.on_rank_zero(lambda: recordings.changed_since(folder.path, [train, valid])):
            raise resume.another_run(
                config, f"its corpus has lost or changed {plural(len(changed), 'recording')}: {', '.join(changed[:8])}"
            )
        if fingerprint != stored["corpus"]:
            raise resume.another_run(config, f"its corpus was ({stored['corpus']}) and is now ({fingerprint})")
        return load_checkpoint(folder.last, model=config.model)

    data, checkpoint = prepare_data(
        config, rows, folder.path / "unusable.jsonl" if world.rank == 0 else None, make_model
    )
    if not stored:
        config = with_defaults(config, checkpoint, data, world)
    if config.test:  # a wrong path should not wait until the run's end to be noticed
        read_test_corpus(config)
    if config.workers is None and world.device.type != "cpu":
        config = replace(config, workers=min(4, (os.cpu_count() or 1) // world.local_size))
    if isinstance(checkpoint.model, Whisper) and config.restyle:
        data = restyled(data, checkpoint, config, world, folder.path / "labels.jsonl")

    state = RunState(**stored["state"]) if stored else RunState(metric=_main_metric(data))
    clips = training_clips(checkpoint, data)
    sampler = make_sampler(config, checkpoint, clips, world)
    total_steps = _total_steps(config, sampler, state)
    eval_every = config.eval_every or _validation_interval(sampler, total_steps, checkpoint, data.valid)
    retention = open_retention(config, data, world, folder.path) if config.retain else None
    model = _configure_model(config, checkpoint).to(world.device)
    precision = devices.training_precision(config.precision, world.device)
    exact = config.precision != "auto"
    fast_model = for_training(model, world.device, precision, config.fast, config.compile, exact)
    found_unusable = Unusable()
    job = Job(
        config=replace(config, eval_every=eval_every),
        given=given,
        world=world,
        folder=folder,
        state=state,
        total_steps=total_steps,
        resumed=bool(stored),
        data=data,
        sampler=sampler,
        loader=make_training_loader(config, checkpoint, clips, data, found_unusable),
        valid_loader=make_loader(config, checkpoint, data.loss_clips, data.crop, found_unusable),
        found_unusable=found_unusable,
        retention=retention,
        checkpoint=checkpoint,
        model=fast_model.train(),
        precision=precision,
        optimizer=make_optimizer(model, config.weight_decay or 0.0),
        # The loss is a sum, so it starts from a lower scale than usual.
        scaler=torch.amp.GradScaler(world.device.type, init_scale=2**7, enabled=precision == "fp16"),
        start_weights=trained_weights(model) if config.start_share else {},
    )
    if stored:
        job.restore_tensors()
    world.broadcast(model.parameters())
    return job


def _configure_model(config: TrainConfig, checkpoint: Checkpoint) -> nn.Module:
    """Set, in the checkpoint's model, what applies only while training."""
    torch.manual_seed(config.seed)
    model = checkpoint.model
    model.config.apply_spec_augment = bool(config.augment)
    for module in model.modules():
        if isinstance(module, nn.Dropout) and config.dropout is not None:
            module.p = config.dropout
        if isinstance(module, LayerStack):
            module.layerdrop = module.layerdrop if config.layerdrop is None else config.layerdrop
            module.checkpointing = config.checkpointing
    if isinstance(model, Seq2Seq):
        model.label_smoothing = config.label_smoothing or 0.0
        if config.ctc_weight:
            model.add_ctc_head(config.ctc_weight)
    if isinstance(model, Whisper):
        model.padded = bool(checkpoint.meta.train_padding)

    if config.freeze == "all-but-adapter" and not has_adapters(checkpoint.files):
        raise UserError(f"{config.init} has no adapters. To train only its head, use --freeze encoder.")
    frozen = checkpoint.family.freezable.get(config.freeze or "none")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and re.match(frozen, name)))
    if config.lora:
        lora.add_lora(model, config.lora)
    return model


def _total_steps(config: TrainConfig, sampler: Sampler, state: RunState) -> int:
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


def _validation_interval(sampler: Sampler, total_steps: int, checkpoint: Checkpoint, valid: Corpus) -> int:
    """Ten validations in a run, or fewer where they would take much of its time, and never 2,000 steps apart."""
    batch_cost = min(sampler.batch_seconds, sampler.examples(0).costs.sum())
    training_cost = total_steps * sampler.batches_per_step * batch_cost
    validation_cost = checkpoint.family.cost(checkpoint, valid.seconds).sum()
    validations = np.clip(training_cost // (3 * validation_cost), 2, 10)
    return min(max(math.ceil(total_steps / validations), 1), 2000)


def _main_metric(data: Data) -> str:
    if data.crop:
        return "loss"
    return "cer" if written_without_spaces("".join(clip.text for clip in data.valid.sample(200))) else "wer"
