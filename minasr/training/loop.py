"""The training loop: one for every model, device, precision and number of ranks."""

import math
import time
from collections.abc import Iterator
from typing import Any

import torch

from minasr import devices
from minasr.interfaces import SAMPLE_RATE, TrainingError
from minasr.support import log
from minasr.training.config import TrainConfig
from minasr.training.feed import Loaded
from minasr.training.job import Job
from minasr.training.preparation import open_job
from minasr.training.state import Report
from minasr.training.stopping import StopRequest, stop_requests
from minasr.training.summary import summarise
from minasr.training.validation import validate
from minasr.training.watch import watcher

MAX_SKIPS, SKIP_WINDOW = 5, 20  # this many bad steps among the last so many end the run


def train(config: TrainConfig) -> Iterator[Report]:
    """Train, yielding a report at the start, after each step and validation, and at the end.

    Nothing happens until it is iterated. If the run folder holds this run already, it is resumed.
    """
    with open_job(config) as (job, facts), watcher(job) as watch:
        try:
            for kind, metrics in _run(job, facts):
                report = Report(kind, job.state.step, job.total_steps, str(job.folder.path), metrics)
                watch(report)
                yield report
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            half = min(job.feed.split_seconds, job.feed.budget) / 2
            raise TrainingError(
                f"Out of memory at step {job.state.step + 1}. The last checkpoint is whole. Resume with "
                f"--split-seconds {half:g}, which gives the same gradient, and perhaps --checkpointing."
            ) from error


def _run(job: Job, facts: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    config, state, world = job.config, job.state, job.world
    assert config.eval_every is not None
    yield "start", facts
    steps, saved_at = job.feed.steps(state), time.monotonic()
    with stop_requests() as stop:
        while True:
            due = state.step % config.eval_every == 0 or state.step >= job.total_steps
            if due and not state.validated:
                try:
                    line = validate(job, stop)
                except InterruptedError:
                    _save_and_leave(job, stop)
                job.save()
                saved_at = time.monotonic()
                yield "validation", line
            if fault := state.history[-1].get("fault"):
                raise TrainingError(fault)
            if state.step >= job.total_steps or state.out_of_patience(config.patience):
                break

            state.epoch, state.position, micro_batches = next(steps)
            metrics = train_step(job, micro_batches)
            # Clocks and signals differ between ranks, so they decide together.
            wishes = (
                stop(),
                time.monotonic() - saved_at > 60 * config.save_minutes,
                job.feed.found_unusable.take_all(),
            )
            stops, saves, newly_unusable = zip(*world.gather(wishes), strict=True)
            _record(job, metrics, [row for rows in newly_unusable for row in rows])
            yield "step", metrics
            if any(stops):
                _save_and_leave(job, stop)
            if any(saves):
                job.save()
                saved_at = time.monotonic()
    yield "end", summarise(job)


def learning_rate(step: int, total_steps: int, peak: float, warmup: float) -> float:
    """For steps counted from 1: a straight line up to the peak, and another down towards zero."""
    rising = max(round(warmup * total_steps), 1)
    return peak * min(step / rising, (total_steps + 1 - step) / (total_steps + 1 - rising))


def train_step(job: Job, micro_batches: list[Loaded]) -> dict[str, Any]:
    """One update, equal to that of a single batch holding every rank's micro-batches."""
    config, state, world = job.config, job.state, job.world
    assert config.lr is not None
    state.step += 1
    # Seeding each step makes a resumed run draw the same dropout, with no generator state to save.
    torch.manual_seed(hash((config.seed, state.step, world.rank)) % 2**32)

    job.gradient.zero_()
    loss_sum, count, samples = torch.zeros((), device=world.device), 0, 0
    for _, batch in micro_batches:
        with devices.autocast(world.device, job.precision):
            loss = job.model(batch._replace(progress=state.step / job.total_steps))
        if loss.total.requires_grad:  # LayerDrop can skip all that LoRA trains
            job.scaler.scale(loss.total).backward()
        loss_sum += loss.total.detach()
        count, samples = count + loss.count, samples + int(batch.audio_lengths.sum())

    # Losses are sums, so the gradients just add up. They are divided once, by the count over all ranks.
    world.sum(job.gradient)
    totals = torch.tensor([0.0, count, samples]).to(world.device, non_blocking=True)
    totals[0] = loss_sum
    world.sum(totals)
    job.scaler.scale(loss_sum)  # sets the scaler up, even on a rank that had no batch
    job.scaler.unscale_(job.optimizer)
    norm = torch.nn.utils.get_total_norm(job.gradient.split(1 << 20))  # in parts, or rounding errors pile up
    total, count, samples, norm = torch.cat([totals, norm[None]]).tolist()  # the step's one wait for the GPU
    norm /= max(count, 1)

    rate = learning_rate(state.step, job.total_steps, config.lr, config.warmup)
    metrics = {"loss": None, "lr": rate, "grad_norm": None, "audio_seconds": samples / SAMPLE_RATE, "skipped": True}
    if count and math.isfinite(total) and math.isfinite(norm):
        job.gradient.mul_(min(config.clip_norm / (norm + 1e-6), 1.0) / count)
        for group in job.optimizer.param_groups:
            group["lr"] = rate
        job.optimizer.step()
        state.loss_sum, state.loss_count = state.loss_sum + total, state.loss_count + count
        metrics |= {"loss": total / count, "grad_norm": norm, "skipped": False}
    elif count and not (math.isfinite(total) and job.scaler.get_scale() > 1):  # else fp16 is finding its scale
        mine = [clip.where for clips, _ in micro_batches for clip in clips]
        metrics["clips"] = [clip for clips in world.gather(mine) for clip in clips]
    job.scaler.update()
    return metrics


def _record(job: Job, metrics: dict[str, Any], newly_unusable: list[dict[str, Any]]) -> None:
    """Log a step, and end the run if too much has gone wrong."""
    state, folder, unusable = job.state, job.folder, job.data.unusable
    if job.world.rank == 0:
        folder.log_step(state, metrics)
    if newly_unusable:
        unusable.rows += newly_unusable
        listing = folder.path / "unusable.jsonl"
        job.world.on_first(lambda: unusable.write(listing))
        if len(unusable.rows) > job.config.max_unusable * job.data.rows_read:
            job.save()
            unusable.judge(0, job.data.rows_read, job.config.max_unusable, "listed", listing)
    if clips := metrics.get("clips"):
        state.skipped_steps.append(state.step)
        log.warning(
            "Step %d is skipped: its loss or gradient is not finite. Its clips: %s", state.step, "; ".join(clips[:8])
        )
        if sum(step > state.step - SKIP_WINDOW for step in state.skipped_steps) >= MAX_SKIPS:
            raise TrainingError(
                f"{MAX_SKIPS} of the last {SKIP_WINDOW} steps were not finite. The last good checkpoint is whole, "
                f"in {folder.last}. Look at the clips in steps.jsonl, or try a lower --lr or --precision fp32."
            )


def _save_and_leave(job: Job, stop: StopRequest) -> None:
    job.save()
    log.warning("Saved at step %d. Run the same command to go on.", job.state.step)
    stop.leave()
