"""The training loop: one for every model, device, precision and number of ranks.

It needs only a model and batches. Validation, checkpoints and resuming are wrapped around it, in training/.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from minasr.core.types import SAMPLE_RATE, Batch

HALF_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
MIN_LOSS_SCALE = 1e-4  # the loss is a sum, so its scale may have to fall well below 1
AllReduce = Callable[[list[Tensor]], None]  # with several processes: sums each tensor over them, in place


@dataclass
class StepResult:
    """Totals over every rank's micro-batches."""

    loss_sum: float
    count: int  # the tokens in that sum
    grad_norm: float  # before clipping
    lr: float
    audio_seconds: float
    updated: bool  # false if the loss or the gradient was not finite, or there was nothing to train on


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, HALF_PRECISIONS.get(precision), enabled=precision in HALF_PRECISIONS)


def make_optimizer(model: nn.Module, weight_decay: float) -> torch.optim.Optimizer:
    """AdamW, with weight decay on matrices but not on biases or norms. `train_step` sets its learning rate."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.numel() > max(parameter.shape, default=1)]
    vectors = [parameter for parameter in trained if parameter.numel() <= max(parameter.shape, default=1)]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, lr=0.0, betas=(0.9, 0.98), fused=True)


def make_scaler(device: torch.device, precision: str) -> torch.amp.GradScaler:
    """fp16 needs the loss scaled up, or small gradients round to zero. A summed loss needs less of that than usual."""
    return torch.amp.GradScaler(device.type, init_scale=2**7, enabled=precision == "fp16")


def learning_rate(step: int, total_steps: int, peak: float, warmup: float) -> float:
    """Linear warm-up over the first `warmup` of the steps, then linear decay towards zero. Steps count from 1."""
    warmup_steps = max(round(warmup * total_steps), 1)
    rising = step / warmup_steps
    falling = (total_steps + 1 - step) / (total_steps + 1 - warmup_steps)
    return peak * min(rising, falling)


def zero_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Returns the parameters. Zeros and not None, so that a layer that LayerDrop skips still takes AdamW's step."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
    return parameters


def gradient_norm(gradients: list[Tensor]) -> Tensor:
    chunks = [chunk for gradient in gradients for chunk in gradient.flatten().split(1 << 20)]
    return torch.nn.utils.get_total_norm(chunks)  # in chunks, or rounding errors pile up


def train_step(
    model: nn.Module,
    batches: list[Batch],
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    lr: float,
    clip_norm: float,
    precision: str = "fp32",
    all_reduce: AllReduce | None = None,
    norm_of: Callable[[list[Tensor]], Tensor] = gradient_norm,
) -> StepResult:
    """One update, equal to that of a single batch holding every rank's micro-batches."""
    parameters = zero_gradients(optimizer)
    device = parameters[0].device
    totals = torch.zeros(3, device=device)  # the summed loss, its tokens, and the seconds of audio
    for batch in batches:
        with autocast(device, precision):
            output = model(batch.to(device))
        if output.loss_sum.requires_grad:  # LayerDrop can skip all that LoRA trains
            scaler.scale(output.loss_sum).backward()  # the scaler does nothing except in fp16
        totals[0] += output.loss_sum.detach()
        totals[1] += output.count
        totals[2] += int(batch.audio_lengths.sum()) / SAMPLE_RATE
        del output  # frees its logits before the next forward pass

    # Losses are sums, so the gradients of micro-batches and of ranks just add up. The backward pass has done that.
    if all_reduce:
        all_reduce([totals])
    scaler.scale(totals[0])  # sets the scaler up, even if there was no batch
    scaler.unscale_(optimizer)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    loss_sum, count, seconds, norm = torch.cat([totals, norm_of(gradients)[None]]).tolist()  # one wait for the GPU

    grad_norm = norm / max(count, 1)
    updated = count > 0 and math.isfinite(loss_sum) and math.isfinite(grad_norm)
    if updated:
        clipping = min(clip_norm / (grad_norm + 1e-6), 1.0)
        for gradient in gradients:
            # This is where the loss is divided: once, through its gradient, by the tokens of the whole step.
            gradient.mul_(clipping / count)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
    scaler.update()
    return StepResult(loss_sum, int(count), grad_norm, lr, seconds, updated)


def train_loop(
    model: nn.Module,
    steps: Iterable[list[Batch]],
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    *,
    peak_lr: float,
    total_steps: int,
    steps_done: int = 0,
    warmup: float = 0.1,
    clip_norm: float = 1.0,
    precision: str = "fp32",
    seed: int = 0,
    rank: int = 0,
    all_reduce: AllReduce | None = None,
    norm_of: Callable[[list[Tensor]], Tensor] = gradient_norm,
) -> Iterator[StepResult]:
    """Make an update from each list of micro-batches. Between two, the caller may validate or save."""
    for number, step in zip(range(steps_done + 1, total_steps + 1), steps, strict=False):
        model.train()
        batches = [batch._replace(progress=number / total_steps) for batch in step]
        lr = learning_rate(number, total_steps, peak_lr, warmup)
        while True:
            # Seeding each step makes a resumed run draw the same dropout, with no generator state to save.
            torch.manual_seed(hash((seed, number, rank)) % 2**32)
            result = train_step(model, batches, optimizer, scaler, lr, clip_norm, precision, all_reduce, norm_of)
            # In fp16, a finite loss whose gradient overflows is taken again, at the scaler's new and lower scale.
            overflowed = scaler.is_enabled() and math.isfinite(result.loss_sum) and not math.isfinite(result.grad_norm)
            if not overflowed or scaler.get_scale() < MIN_LOSS_SCALE:
                break
        yield result
