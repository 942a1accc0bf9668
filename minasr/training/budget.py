"""Know the cost before step 1: whether the heaviest batch fits in memory, and the time and disk it will take."""

import math
import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from minasr import devices
from minasr.corpus.plan import Plan, padding_share
from minasr.interfaces import UserError
from minasr.support import log
from minasr.training.feed import Feed
from minasr.training.job import Job

TEMPORARIES = 2.0  # a CPU's peak is taken as this many times the activations that the backward pass keeps


def available_memory() -> float:
    """In bytes. Inside a container, the limit that counts is the container's."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def _try_batch(model: nn.Module, feed: Feed, indices: np.ndarray, precision: str, backward: bool = True) -> None:
    for loaded in filter(None, feed.load([feed.clips(indices, 0)])):
        with devices.autocast(feed.world.device, precision):
            loss = model(loaded.batch).total
        if backward and loss.requires_grad:
            loss.backward()
        float(loss.detach())  # waits for a GPU


def _try_on_gpu(model: nn.Module, feed: Feed, indices: np.ndarray, precision: str, reserved: int) -> None:
    stand_in = torch.empty(reserved, dtype=torch.uint8, device=feed.world.device)
    _try_batch(model, feed, indices, precision)
    del stand_in


def _activation_bytes(model: nn.Module, feed: Feed, index: int, precision: str) -> int:
    """What one clip's backward pass would keep. It is counted and thrown away, so this cannot run out."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    sizes = []

    def count(tensor: torch.Tensor) -> None:
        if tensor.untyped_storage().data_ptr() not in weights:
            sizes.append(tensor.nbytes)

    with torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing):
        _try_batch(model, feed, np.array([index]), precision, backward=False)
    return sum(sizes)


def seconds_that_fit(model: nn.Module, feed: Feed, precision: str) -> float:
    """The padded seconds that can go through the model at once: infinity if a whole micro-batch can."""
    dearest = int(feed.costs.argmax())
    cost = float(feed.costs[dearest])
    clips = whole = max(min(int(feed.budget // cost), len(feed.costs)), 1)
    heaviest = max(feed.budget if len(feed.costs) > whole else 0, whole * cost)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer_bytes = 2 * sum(parameter.nbytes for parameter in trainable)  # not allocated until step 1

    if feed.world.device.type == "cpu":
        # Ranks on one machine share its memory; and validation needs a copy of the weights.
        weights = sum(parameter.nbytes for parameter in model.parameters())
        room = available_memory() / feed.world.ranks_here - optimizer_bytes - weights
        fit = room * cost / max(TEMPORARIES * _activation_bytes(model, feed, dearest, precision), 1)
        if fit >= cost / TEMPORARIES:  # an estimate should refuse only what cannot possibly fit
            return math.inf if fit >= heaviest else max(fit, cost)
    else:
        while clips:
            try:
                _try_on_gpu(model, feed, np.full(clips, dearest), precision, optimizer_bytes)
                return math.inf if clips == whole else clips * cost
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                clips //= 2
    raise UserError(
        f"Even the longest clip alone does not fit in memory: {feed.data.train[dearest].where}. "
        "Use --checkpointing, --lora 16, a lower --max-seconds, or a smaller model."
    )


def seconds_per_step(model: nn.Module, feed: Feed, precision: str, batches: Plan) -> float:
    """A rough figure, from timing a typical micro-batch."""
    typical = sorted(batches, key=lambda batch: feed.costs[batch].sum())[len(batches) // 2]
    parts = list(feed.split(typical))
    for _ in range(2):
        began = time.perf_counter()
        _try_batch(model, feed, parts[0], precision)
        if (took := time.perf_counter() - began) > 1.5:  # too slow to notice a first run's one-off work
            break
    return 1.2 * took * len(parts) * feed.config.accumulate  # a fifth more, for the optimiser


def disk_bytes(model: nn.Module, keep: int) -> int:
    """The peak: best/, the kept models, and two of last/ while one replaces the other."""
    weights = sum(parameter.nbytes for parameter in model.parameters())
    optimizer = 2 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return (1 + keep) * weights + 2 * (weights + optimizer)


def measure_costs(job: Job, stored: dict[str, Any] | None) -> dict[str, Any]:
    """The facts to report at a run's start. It also tells the feed how to split batches that would not fit."""
    config, feed, steps_left = job.config, job.feed, job.total_steps - job.state.step
    model, train, valid = job.bundle.model, job.data.train, job.data.valid
    some_batches = feed.remaining(0, [])[0][:2000]  # they are shuffled, so these stand for all
    facts: dict[str, Any] = {
        "init": config.init,
        "device": devices.describe(job.world.device),
        "precision": job.precision,
        "ranks": job.world.size,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "trained_parameters": len(job.gradient),
        "train_clips": len(train),
        "train_seconds": float(train.seconds.sum()),
        "valid_clips": len(valid),
        "valid_seconds": float(valid.seconds.sum()),
        "padding_share": padding_share(some_batches, feed.costs, train.seconds),
        "disk_bytes": disk_bytes(model, config.keep),
        "expected_seconds": 0.0,
        "settings": asdict(config),
    }
    if not steps_left or job.state.out_of_patience(config.patience):
        return facts
    fit = config.split_seconds or seconds_that_fit(job.model, feed, job.precision)
    if stored and not config.split_seconds and stored["settings"]["device"] == config.device:
        fit = min(fit, stored["split_seconds"] or math.inf)  # the same split gives the same random numbers
    feed.split_seconds = min(job.world.gather(fit))
    if feed.split_seconds < feed.budget:
        log.info(
            "To fit in memory, batches go through in parts of %.0f s. The gradient is the same.", feed.split_seconds
        )
    step_seconds = seconds_per_step(job.model, feed, job.precision, some_batches)
    validations = steps_left / (config.eval_every or 1) + 1
    validation_steps = job.bundle.cost(valid.seconds).sum() / (feed.budget * feed.per_step) / 2
    facts["expected_seconds"] = step_seconds * (steps_left + validations * float(validation_steps))
    if not stored and (free := shutil.disk_usage(job.folder.path.parent).free) < facts["disk_bytes"]:
        log.warning(
            "The run needs up to %.0f MB of disk, and only %.0f MB are free.", facts["disk_bytes"] / 1e6, free / 1e6
        )
    return facts
