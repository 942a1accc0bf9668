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
from minasr.core.types import Batch, UserError
from minasr.data.sampler import EpochPlan
from minasr.records import TrainingError
from minasr.training.parallel import ReplayBatch
from minasr.training.trainer import Trainer
from minasr.utils import log

TEMPORARIES = 2.0  # a CPU's peak is taken as this many times the activations that the backward pass keeps
USABLE_SHARE = 0.9  # of a GPU's free memory; the rest is lost between the allocator's blocks


def split_batches_to_fit(trainer: Trainer) -> None:
    """Tell the sampler how many padded seconds may go through the model at once."""
    sampler, stored = trainer.loaders.sampler, trainer.stored
    seconds = trainer.plan.hardware.split_seconds
    if not seconds:
        with _without_layerdrop(trainer):
            seconds = _seconds_that_fit(trainer)
        if stored and stored["settings"]["device"] == trainer.plan.settings.device:
            seconds = min(seconds, stored["split_seconds"] or math.inf)  # the same split gives the same random numbers
    sampler.split_seconds = min(trainer.world.gather(seconds))
    if sampler.split_seconds < sampler.batch_seconds:
        needs_text = trainer.checkpoint.family.needs_text
        effect = "The gradient is the same." if needs_text else "The diversity loss is then measured on each part."
        log.info("To fit in memory, batches go through in parts of %.0f s. %s", sampler.split_seconds, effect)


def _seconds_that_fit(trainer: Trainer) -> float:
    """Infinity if a whole micro-batch fits. A GPU is tested with real batches, and a CPU's need is estimated."""
    loaders, world = trainer.loaders, trainer.world
    examples = loaders.sampler.examples(0)
    longest_row = int(heaviest_batches(examples, 0)[0][0])
    longest = float(examples.costs[longest_row])
    wanted = max(min(loaders.sampler.batch_seconds, len(examples.costs) * longest), longest)
    seconds: float | None
    if world.device.type == "cpu":
        seconds = _estimate_for_cpu(trainer, longest_row, wanted, longest)
    elif world.device.type == "cuda" and trainer.plan.hardware.shard:
        seconds = _grow_on_shards(trainer, wanted, longest)
    else:
        seconds = largest_that_fits(partial(_fits_on_gpu, trainer), wanted, longest)
    if seconds is None:
        clip = loaders.clips[examples.clips[longest_row][0] % len(loaders.clips)]
        raise UserError(
            f"Even the longest clip alone does not fit in memory: {clip.where}. "
            "Use --checkpointing, --lora 16, --train-layers, a lower --max-seconds, or a smaller model."
        )
    return seconds


def try_batch(trainer: Trainer, rows: np.ndarray, kind: type[Batch] = Batch) -> None:
    """A forward and a backward pass on these examples of the first epoch. With several ranks, all try the same."""
    device, hardware = trainer.world.device, trainer.plan.hardware
    model = trainer.strategy if hardware.shard else trainer.strategy.model  # only shards need the other ranks
    for batch in trainer.loaders.batch_of(rows):
        with autocast(device, hardware.precision):
            output = model.train()(kind(*batch).to(device))
        if output.loss_sum.requires_grad:
            output.loss_sum.backward()
        float(output.loss_sum.detach())  # waits for a GPU


def _try_heaviest(trainer: Trainer, seconds: float) -> None:
    for rows in heaviest_batches(trainer.loaders.sampler.examples(0), seconds):
        try_batch(trainer, rows)
        if trainer.replay:
            try_batch(trainer, rows, ReplayBatch)


@contextmanager
def _with_optimizer_memory(trainer: Trainer) -> Iterator[None]:
    """Take up the memory that the gradients and AdamW's moments will take in a real step."""
    zero_gradients(trainer.optimizer)
    moments = torch.empty(moments_to_come(trainer.optimizer), dtype=torch.uint8, device=trainer.world.device)
    yield
    del moments


def _fits_on_gpu(trainer: Trainer, seconds: float) -> bool:
    try:
        with _with_optimizer_memory(trainer):
            _try_heaviest(trainer, seconds)
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        return False
    return True


def _grow_on_shards(trainer: Trainer, wanted: float, longest: float) -> float:
    """A rank that ran out of memory during FSDP's all-gather would leave the others waiting, so sizes only grow."""
    device = trainer.world.device

    def share_of_free_memory(seconds: float) -> float:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before, free = torch.cuda.memory_allocated(device), torch.cuda.mem_get_info(device)[0]
        _try_heaviest(trainer, seconds)
        return max(trainer.world.gather((torch.cuda.max_memory_allocated(device) - before) / free))

    with _with_optimizer_memory(trainer):
        with trainer.strategy.whole_model():  # validation and saving need room for this
            pass
        return largest_by_growing(share_of_free_memory, wanted, longest)


def _estimate_for_cpu(trainer: Trainer, longest_row: int, wanted: float, longest: float) -> float | None:
    # Ranks on one machine share its memory. Gradients, AdamW's two moments and validation's copy are still to come.
    weights, trained = bytes_of(trainer.checkpoint.model)
    to_come = trained + moments_to_come(trainer.optimizer) + (trained if trainer.frozen else weights)
    room = available_memory() / trainer.world.local_size - to_come
    seconds = room * longest / max(TEMPORARIES * _activation_bytes(trainer, longest_row), 1)
    if seconds < longest / TEMPORARIES:  # an estimate should refuse only what surely cannot fit
        return None
    return math.inf if seconds >= wanted else max(seconds, longest)


def _activation_bytes(trainer: Trainer, row: int) -> int:
    """What one example's backward pass would keep. It is counted and thrown away, so this cannot run out."""
    sizes = []

    def count(tensor: torch.Tensor) -> torch.Tensor | None:
        sizes.append(0 if tensor.untyped_storage().data_ptr() in weights else tensor.nbytes)
        # A transducer goes backwards through its small float64 lattice within its forward pass.
        return tensor.detach() if tensor.dtype in (torch.float64, torch.long, torch.bool) else None

    with trainer.strategy.whole_model(), torch.autograd.graph.saved_tensors_hooks(count, lambda kept: kept):
        weights = {parameter.untyped_storage().data_ptr() for parameter in trainer.checkpoint.model.parameters()}
        for batch in trainer.loaders.batch_of([row]):
            with autocast(trainer.world.device, trainer.plan.hardware.precision):
                trainer.model(batch)
    return sum(sizes)


def available_memory() -> float:
    """In bytes. Inside a container, the limit that counts is the container's."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def bytes_of(model: nn.Module) -> tuple[int, int]:
    """The size of all the weights, and of those that are trained."""
    parameters = list(model.parameters())
    return sum(each.nbytes for each in parameters), sum(each.nbytes for each in parameters if each.requires_grad)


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
    """Like `largest_that_fits`, but it doubles the size, and only if the memory used so far says that it will fit."""
    seconds = longest
    while seconds < wanted:
        larger = min(2 * seconds, wanted)
        if share_used(seconds) * larger / seconds > USABLE_SHARE:
            return seconds
        seconds = larger
    return math.inf


@contextmanager
def _without_layerdrop(trainer: Trainer) -> Iterator[None]:
    """LayerDrop would make a trial lighter than the heaviest real step."""
    modules = (*trainer.strategy.modules(), *trainer.model.modules())
    stacks = {module: module.layerdrop for module in modules if isinstance(module, LayerStack)}
    for stack in stacks:
        stack.layerdrop = 0.0
    try:
        yield
    finally:
        for stack, layerdrop in stacks.items():
            stack.layerdrop = layerdrop


@contextmanager
def advice_if_out_of_memory(trainer: Trainer | None = None) -> Iterator[None]:
    """There is no `trainer` while a run is being set up."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if trainer and (advice := devices.advice_for_mps(error)):
            raise TrainingError(advice) from error
        if not devices.is_out_of_memory(error):
            raise
        if not trainer:
            raise UserError(
                "The run does not fit in memory. Use --checkpointing, --lora 16, --train-layers, a lower "
                "--split-seconds, --shard on several GPUs, or a smaller model."
            ) from error
        half = min(trainer.loaders.sampler.split_seconds, trainer.loaders.sampler.batch_seconds) / 2
        raise TrainingError(
            f"Out of memory at step {trainer.state.step + 1}. The last checkpoint is intact. Resume with "
            f"--split-seconds {half:g}, which takes each batch in smaller parts, and perhaps --checkpointing."
        ) from error
