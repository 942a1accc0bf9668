"""Know the cost before step 1: the time and disk that a run will take, and how its batches must be split."""

import math
import shutil
import time
from dataclasses import asdict
from typing import Any, cast

import numpy as np

from minasr import devices
from minasr.core.batching import Groups, fill_batches
from minasr.data.corpus import Corpus
from minasr.data.sampler import EpochPlan, Position
from minasr.fast.training import has_bf16_layers, has_int8
from minasr.training.job import Job
from minasr.training.memory import bytes_of, every_layer, seconds_that_fit, try_batch
from minasr.training.state import Report
from minasr.utils import log


def seconds_per_step(job: Job, examples: EpochPlan, batches: Groups) -> float:
    """A rough figure, from timing a typical micro-batch."""
    typical = sorted(batches, key=lambda batch: examples.costs[batch].sum())[len(batches) // 2]
    parts = fill_batches(typical, examples.costs, job.feed.sampler.split_seconds)
    for _ in range(2):
        began = time.perf_counter()
        try_batch(job, examples, parts[0])
        took = max(job.world.gather(time.perf_counter() - began))
        if took > 1.5 and not job.frozen:  # too slow to notice a first run's one-off work
            break
    return 1.2 * took * len(parts) * job.config.accumulate  # a fifth more, for the optimiser


def padding_share(examples: EpochPlan, batches: Groups, clip_seconds: np.ndarray) -> float:
    padded = sum(len(batch) * examples.costs[batch].max() for batch in batches)
    speech = sum(clip_seconds[examples.clips[row] % len(clip_seconds)].sum() for batch in batches for row in batch)
    return float(1 - speech / padded)


def measure_costs(job: Job, stored: dict[str, Any] | None) -> dict[str, Any]:
    """The facts to report at a run's start. It also tells the sampler how to split batches that would not fit."""
    config, sampler, model = job.config, job.feed.sampler, job.checkpoint.model
    train, valid, examples = job.data.train, job.data.valid, sampler.examples(0)
    some_batches = sampler.remaining(Position())[0].select(slice(2000))  # they are shuffled, so these stand for all
    weights, trained = bytes_of(model)
    facts: dict[str, Any] = {
        "init": config.init,
        "device": devices.describe(job.world.device),
        "precision": "bf16" if has_bf16_layers(job.learner.model) else job.learner.precision,
        "frozen_precision": job.frozen.precision if job.frozen else "int8" if has_int8(job.learner.model) else None,
        "ranks": job.world.size,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "trained_parameters": sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        "train_clips": len(train),
        "train_seconds": float(train.seconds.sum()),
        "valid_clips": len(valid),
        "valid_seconds": float(valid.seconds.sum()),
        "padding_share": padding_share(examples, some_batches, cast(Corpus, job.feed.loader.clips).seconds),
        # The peak: best/, the kept models, and two of last/ while one replaces the other.
        "disk_bytes": (1 + config.keep) * weights + 2 * (weights + (4 if config.start_share else 2) * trained),
        "expected_seconds": 0.0,
        "settings": asdict(config),
    }
    steps_left = job.total_steps - job.state.step
    if not steps_left or job.state.out_of_patience(config.patience):
        return facts

    with every_layer(job.learner.engine), every_layer(job.learner.model):
        fit = config.split_seconds or seconds_that_fit(job, examples)
    if stored and not config.split_seconds and stored["settings"]["device"] == config.device:
        fit = min(fit, stored["split_seconds"] or math.inf)  # the same split gives the same random numbers
    sampler.split_seconds = min(job.world.gather(fit))
    if sampler.split_seconds < sampler.batch_seconds:
        needs_text = job.checkpoint.family.needs_text
        effect = "The gradient is the same." if needs_text else "The diversity loss is then measured on each part."
        log.info("To fit in memory, batches go through in parts of %.0f s. %s", sampler.split_seconds, effect)

    validations = steps_left / (config.eval_every or 1) + 1
    validation_cost = float(job.checkpoint.family.cost(job.checkpoint, valid.seconds).sum())
    validation_steps = validation_cost / (sampler.batch_seconds * sampler.batches_per_step) / 2  # no backward pass
    step_seconds = seconds_per_step(job, examples, some_batches) * (2.3 if job.retention else 1)
    facts["expected_seconds"] = step_seconds * (steps_left + validations * validation_steps)
    if not stored and (free := shutil.disk_usage(job.folder.path.parent).free) < facts["disk_bytes"]:
        log.warning(
            "The run needs up to %.0f MB of disk, and only %.0f MB are free.", facts["disk_bytes"] / 1e6, free / 1e6
        )
    return facts


def is_finished(start: Report) -> bool:
    """Whether a "start" report is that of a resumed run with no step left to take."""
    return start.step > 0 and not start.metrics["expected_seconds"]
