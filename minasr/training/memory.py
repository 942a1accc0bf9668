"""How much audio fits in memory at once, and what to say when it does not."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from minasr import devices
from minasr.core.layers import LayerStack
from minasr.core.loop import autocast, zero_gradients
from minasr.core.types import UserError
from minasr.data.sampler import EpochPlan, Position, StepPlan
from minasr.records import TrainingError
from minasr.training.job import Job
from minasr.training.retain import GeneralBatch

TEMPORARIES = 2.0  # a CPU's peak is taken as this many times the activations that the backward pass keeps
USABLE_SHARE = 0.9  # of a GPU's free memory; the rest is lost between the allocator's blocks


def available_memory() -> float:
    """In bytes. Inside a container, the limit that counts is the container's."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def try_batch(job: Job, examples: EpochPlan, rows: np.ndarray, general: bool = False) -> None:
    """`general` takes the batch as one of --retain's. With several ranks, all must try the same."""
    engine, plan = job.learner.engine, StepPlan(0, [[examples.clips[row] for row in rows]], Position())
    model = engine if job.config.shard else engine.model  # only sharded weights need the other ranks
    for batch in job.feed.loader.load_step(plan).batches:
        model.train()
        with autocast(job.world.device, job.learner.precision):
            output = model((GeneralBatch(*batch) if general else batch).to(job.world.device))
        if output.loss_sum.requires_grad:
            output.loss_sum.backward()
        float(output.loss_sum.detach())  # waits for a GPU


def _try_heaviest(job: Job, examples: EpochPlan, seconds: float) -> None:
    for rows in heaviest_batches(examples, seconds):
        for general in (False, True) if job.retention else (False,):
            try_batch(job, examples, rows, general=general)


@contextmanager
def _as_in_a_step(job: Job) -> Iterator[None]:
    """A step's batches lie beside the gradients and AdamW's moments."""
    zero_gradients(job.learner.optimizer)
    moments = torch.empty(moments_to_come(job.learner.optimizer), dtype=torch.uint8, device=job.world.device)
    yield
    del moments


def _fits_on_gpu(job: Job, examples: EpochPlan, seconds: float) -> bool:
    try:
        with _as_in_a_step(job):
            _try_heaviest(job, examples, seconds)
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        return False
    return True


def _seconds_that_fit_in_shards(job: Job, examples: EpochPlan, wanted: float, longest: float) -> float:
    """A rank that ran out in the middle of FSDP's exchanges would leave the others waiting, so none is let to."""
    device = job.world.device

    def share_of_free_memory(seconds: float) -> float:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before, free = torch.cuda.memory_allocated(device), torch.cuda.mem_get_info(device)[0]
        _try_heaviest(job, examples, seconds)
        return max(job.world.gather((torch.cuda.max_memory_allocated(device) - before) / free))

    with _as_in_a_step(job):
        with job.learner.engine.whole_model():  # validation and saving need room for this
            pass
        return largest_by_growing(share_of_free_memory, wanted, longest)


def moments_to_come(optimizer: torch.optim.Optimizer) -> int:
    """The bytes that AdamW's first step will add. A resumed run has them already."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return sum(2 * _own_bytes(parameter) for parameter in parameters if parameter not in optimizer.state)


def _own_bytes(parameter: Any) -> int:
    return (parameter.to_local() if hasattr(parameter, "to_local") else parameter).nbytes


def heaviest_batches(examples: EpochPlan, seconds: float) -> list[np.ndarray]:
    """The rows of two batches: as many of the longest example as fit, and the fullest that shorter ones can make."""
    clip_counts = np.diff(examples.clips.bounds)[:, 0]  # Whisper's windows all cost the same, but not their labels
    order = np.lexsort((clip_counts, examples.costs))[::-1]
    costs, counts = examples.costs[order], np.arange(1, len(order) + 1)
    rows = np.minimum(np.maximum(seconds // costs, 1), counts[::-1]).astype(int)  # with each example as the longest
    fullest = int((rows * costs * (costs <= seconds)).argmax())
    return [order[first : first + rows[first]] for first in sorted({0, fullest})]


def largest_that_fits(fits: Callable[[float], bool], wanted: float, longest: float) -> float | None:
    """The seconds of audio to take at once: infinity if all that is `wanted` fits, and None if one clip does not."""
    seconds = wanted
    while not fits(seconds):
        if seconds <= longest:
            return None
        seconds = max(seconds / 2, longest)
    return math.inf if seconds == wanted else seconds


def largest_by_growing(share_used: Callable[[float], float], wanted: float, longest: float) -> float:
    """The same, but it tries a size only if the one before, scaled up to it, would fit."""
    seconds = longest
    while seconds < wanted:
        larger = min(2 * seconds, wanted)
        if share_used(seconds) * larger / seconds > USABLE_SHARE:
            return seconds
        seconds = larger
    return math.inf


@contextmanager
def every_layer(model: nn.Module) -> Iterator[None]:
    """LayerDrop would make a trial lighter than the heaviest real step."""
    stacks = {module: module.layerdrop for module in model.modules() if isinstance(module, LayerStack)}
    for stack in stacks:
        stack.layerdrop = 0.0
    try:
        yield
    finally:
        for stack, layerdrop in stacks.items():
            stack.layerdrop = layerdrop


def _activation_bytes(job: Job, examples: EpochPlan, row: int) -> int:
    """What one example's backward pass would keep. It is counted and thrown away, so this cannot run out."""
    sizes = []

    def count(tensor: torch.Tensor) -> torch.Tensor | None:
        sizes.append(0 if tensor.untyped_storage().data_ptr() in weights else tensor.nbytes)
        # A transducer goes backwards through its small float64 lattice within its forward pass.
        return tensor.detach() if tensor.dtype in (torch.float64, torch.long, torch.bool) else None

    with job.learner.engine.whole_model(), torch.autograd.graph.saved_tensors_hooks(count, lambda kept: kept):
        weights = {parameter.untyped_storage().data_ptr() for parameter in job.checkpoint.model.parameters()}
        plan = StepPlan(0, [[examples.clips[row]]], Position())
        for batch in job.feed.loader.load_step(plan).batches:
            with autocast(job.world.device, job.learner.precision):
                job.learner.model(batch)
    return sum(sizes)


def bytes_of(model: nn.Module) -> tuple[int, int]:
    """Of all the weights, and of those that are trained."""
    parameters = list(model.parameters())
    return sum(each.nbytes for each in parameters), sum(each.nbytes for each in parameters if each.requires_grad)


def seconds_that_fit(job: Job, examples: EpochPlan) -> float:
    """The padded seconds that can go through the model at once: infinity if a whole micro-batch can."""
    longest = int(heaviest_batches(examples, 0)[0][0])
    max_cost = float(examples.costs[longest])
    heaviest = max(min(job.feed.sampler.batch_seconds, len(examples.costs) * max_cost), max_cost)
    if job.world.device.type == "cuda" and job.config.shard and job.world.size > 1:
        return _seconds_that_fit_in_shards(job, examples, heaviest, max_cost)
    if job.world.device.type != "cpu":
        fit = largest_that_fits(partial(_fits_on_gpu, job, examples), heaviest, max_cost)
    else:
        # Ranks on one machine share its memory. Gradients, AdamW's two moments and validation's copy are still to come.
        weights, trained = bytes_of(job.checkpoint.model)
        to_come = trained + moments_to_come(job.learner.optimizer) + (trained if job.frozen else weights)
        room = available_memory() / job.world.local_size - to_come
        estimate = room * max_cost / max(TEMPORARIES * _activation_bytes(job, examples, longest), 1)
        fit = math.inf if estimate >= heaviest else max(estimate, max_cost)
        fit = None if estimate < max_cost / TEMPORARIES else fit  # an estimate should refuse only what cannot fit
    if fit is None:
        longest_clip = job.feed.loader.clips[examples.clips[longest][0] % len(job.feed.loader.clips)]
        raise UserError(
            f"Even the longest clip alone does not fit in memory: {longest_clip.where}. "
            "Use --checkpointing, --lora 16, --train-layers, a lower --max-seconds, or a smaller model."
        )
    return fit


@contextmanager
def advice_before_step_one() -> Iterator[None]:
    """For setting up a run. From step 1 on, `advice_if_out_of_memory` knows more."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise UserError(
            "The run does not fit in memory. Use --checkpointing, --lora 16, --train-layers, a lower --split-seconds, "
            "--shard on several GPUs, or a smaller model."
        ) from error


@contextmanager
def advice_if_out_of_memory(job: Job) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if advice := devices.advice_for_mps(error):
            raise TrainingError(advice) from error
        if not devices.is_out_of_memory(error):
            raise
        half = min(job.feed.sampler.split_seconds, job.feed.sampler.batch_seconds) / 2
        raise TrainingError(
            f"Out of memory at step {job.state.step + 1}. The last checkpoint is intact. Resume with "
            f"--split-seconds {half:g}, which takes each batch in smaller parts, and perhaps --checkpointing."
        ) from error
