"""The core's loop, with validation, checkpoints and a way to stop between its steps."""

import time
from collections.abc import Iterator
from typing import Any, NoReturn

from minasr.core.loop import StepResult, train_loop
from minasr.core.types import Batch
from minasr.data.loader import Step
from minasr.data.sampler import Position
from minasr.records import TrainingError
from minasr.training.job import Job
from minasr.training.logs import Reporter
from minasr.training.state import Report
from minasr.training.stopping import StopRequest, stop_requests
from minasr.training.summary import doubt_about_teacher
from minasr.training.validation import validate
from minasr.utils import log

MAX_SKIPS, SKIP_WINDOW = 5, 20  # this many bad steps among the last so many end the run


def steps_and_validations(job: Job, report: Reporter) -> Iterator[Report]:
    config, state, learner = job.config, job.state, job.learner
    assert config.eval_every is not None and config.lr is not None
    steps = job.feed.loader.steps(job.feed.sampler.steps(Position(state.epoch, state.position)))
    if job.retention:
        steps = job.retention.added_to(steps, state.step, job.world, job.feed.sampler.split_seconds)
    current: list[Step] = []  # the step that the loop has taken last, which knows its clips and its position

    def batches() -> Iterator[list[Batch]]:
        for number, step in enumerate(steps, state.step + 1):
            current[:] = [step]
            yield learner.engine.begin_step(step.batches, _layerdrop_seed(job, number))

    updates = train_loop(
        learner.engine,
        batches(),
        learner.optimizer,
        learner.scaler,
        peak_lr=config.lr,
        total_steps=job.total_steps,
        steps_done=state.step,
        warmup=config.warmup,
        clip_norm=config.clip_norm,
        precision=learner.precision,
        seed=config.seed,
        rank=job.world.rank,
        all_reduce=job.world.all_reduce,
        norm_of=learner.engine.norm_of,
    )
    saved_at = time.monotonic()
    with stop_requests() as stop:
        while True:
            validation_due = state.step % config.eval_every == 0 or state.step >= job.total_steps
            if validation_due and not state.validated:
                try:
                    with learner.as_saved(config):
                        line = validate(job, stop)
                except InterruptedError:
                    _save_and_leave(job, stop)
                job.save()
                saved_at = time.monotonic()
                with stop.released():
                    yield report("validation", line)
                if state.step == 0 < job.total_steps:
                    _warn_of_weak_teacher(job)
            if fault := state.history[-1].get("fault"):
                raise TrainingError(fault)
            if state.step >= job.total_steps or state.out_of_patience(config.patience):
                break

            result = next(updates)
            metrics = _record_step(job, current[0], result)
            # Clocks and signals differ between ranks, so they decide together.
            save_due = time.monotonic() - saved_at > 60 * config.save_minutes
            gathered = job.world.gather((stop(), save_due, job.feed.found_unusable.take_all()))
            stop_votes, save_votes, unusable_rows = zip(*gathered, strict=True)
            _record_unusable(job, [row for rows in unusable_rows for row in rows])
            if any(stop_votes):  # before the report, after which the caller may not come back
                _save_and_leave(job, stop)
            with stop.released():
                yield report("step", metrics)
            if any(save_votes):
                job.save()
                saved_at = time.monotonic()
        job.writer.wait()


def _warn_of_weak_teacher(job: Job) -> None:
    if job.data.teacher and (doubt := doubt_about_teacher(job.data.teacher.facts, job.state)):
        log.warning("This round is unlikely to help. %s", doubt)


def _layerdrop_seed(job: Job, step: int) -> int | None:
    """The loop's own seed for the first rank, so that a step in parts skips the layers that one batch would.

    None lets each batch draw its own. With dropout, a step in parts never equals one batch, so one process does that.
    """
    sampler = job.feed.sampler
    in_parts = sampler.batches_per_step > 1 or sampler.split_seconds < sampler.batch_seconds
    is_wanted = job.state.shares_layerdrop and (job.world.size > 1 or job.config.dropout == 0)
    return hash((job.config.seed, step, 0)) % 2**32 if in_parts and (is_wanted or job.config.shard) else None


def _record_step(job: Job, step: Step, result: StepResult) -> dict[str, Any]:
    """Move the run's state on, and return the step's line of steps.jsonl."""
    state = job.state
    state.step += 1
    state.epoch, state.position = step.position.epoch, [list(pair) for pair in step.position.done]
    metrics: dict[str, Any] = {"loss": None, "lr": result.lr, "grad_norm": None}
    metrics |= {"audio_seconds": result.audio_seconds, "skipped": not result.updated}
    if result.updated:
        state.loss_sum += result.loss_sum
        state.loss_count += result.count
        metrics |= {"loss": result.loss_sum / result.count, "grad_norm": result.grad_norm}
    elif result.count:
        metrics["clips"] = [name for names in job.world.gather([clip.where for clip in step.clips]) for name in names]
    if job.world.rank == 0:
        job.folder.log_step(state, metrics)
    if "clips" in metrics:
        _record_divergence(job, metrics["clips"])
    return metrics


def _record_divergence(job: Job, clips: list[str]) -> None:
    state = job.state
    state.skipped_steps.append(state.step)
    log.warning(
        "Step %d is skipped: its loss or gradient is not finite. Its clips: %s", state.step, "; ".join(clips[:8])
    )
    if sum(step > state.step - SKIP_WINDOW for step in state.skipped_steps) >= MAX_SKIPS:
        raise TrainingError(
            f"{MAX_SKIPS} of the last {SKIP_WINDOW} steps were not finite. The last good checkpoint is intact, "
            f"in {job.folder.last}. Look at the clips in steps.jsonl, or try a lower --lr or --precision fp32."
        )


def _record_unusable(job: Job, rows: list[dict[str, Any]]) -> None:
    """List the clips that loading found bad, and end the run if they have become too many."""
    if not rows:
        return
    unusable, listing = job.data.checker.unusable, job.folder.path / "unusable.jsonl"
    unusable.rows += rows
    job.world.on_rank_zero(lambda: unusable.write(listing))
    if len(unusable.rows) > job.config.max_unusable * job.data.rows_read:
        job.save()
        job.writer.wait()
        unusable.enforce_limit(0, job.data.rows_read, job.config.max_unusable, "listed", listing)


def _save_and_leave(job: Job, stop: StopRequest) -> NoReturn:
    job.save()
    job.writer.wait()
    log.warning("Saved at step %d. Run the same command to go on.", job.state.step)
    stop.leave()
