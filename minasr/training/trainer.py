"""The trainer owns all that changes during a run. `run` is its loop, and `take_step` one step."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from minasr.core.loop import StepResult, make_optimizer, make_scaler, train_loop
from minasr.data.loader import Step
from minasr.data.sampler import Position
from minasr.decoding.recognizer import Recognizer
from minasr.models import lora
from minasr.models.checkpoint import Checkpoint
from minasr.models.surgery import copy_on_cpu, copy_sharing_weights
from minasr.records import TrainingError
from minasr.training import validation, weights
from minasr.training.activation_cache import CachedLayers
from minasr.training.batches import Loaders
from minasr.training.corpora import Data
from minasr.training.folder import TENSORS, RunFolder
from minasr.training.parallel import full_tensor, full_tensor_to_save, make_strategy, shard_like
from minasr.training.plan import Plan
from minasr.training.replay import open_replay
from minasr.training.request import Request, resume_keys
from minasr.training.state import Report, RunState
from minasr.training.stopping import StopRequest
from minasr.utils import log

MAX_SKIPS, SKIP_WINDOW = 5, 20  # this many bad steps among the last so many end the run


class Trainer:
    def __init__(
        self,
        plan: Plan,
        request: Request,
        checkpoint: Checkpoint,
        data: Data,
        state: RunState,
        folder: RunFolder,
        frozen: CachedLayers | None,
        stored: dict[str, Any] | None,
    ) -> None:
        """`stored` is last/training_state.json, if the run is resumed."""
        self.plan, self.checkpoint, self.data, self.state = plan, checkpoint, data, state
        self.folder, self.world, self.frozen, self.stored = folder, folder.world, frozen, stored
        self.initial, self.saved_at = request.initial, time.monotonic()
        self.resume_keys = resume_keys(request, data) | ({"given": stored["given"]} if stored else {})
        self.loaders = Loaders(plan.batching, checkpoint, data, self.world)
        self.replay = open_replay(plan, self.initial, data, folder) if plan.settings.retain else None

        # Choose the weights to train, and give every rank the same values.
        torch.manual_seed(plan.schedule.seed)
        checkpoint.family.configure(checkpoint, plan.settings)
        trained = weights.make_trainable(checkpoint, plan.tuning, self.initial.training_only, self.world.device)
        with folder.reading_tensors() as path:
            tensors = dict(torch.load(path, "cpu", weights_only=True)) if stored else {}
        checkpoint.model.load_state_dict(tensors.get("extras", {}), strict=False)
        self.world.broadcast(checkpoint.model.parameters())
        start = tensors.get("start", {})  # the weights at step 0, for weight interpolation
        if plan.tuning.start_share and not stored:
            start = weights.copy_trainable(checkpoint.model)

        # `model` computes a batch's loss on this rank. `strategy` wraps it in DDP or FSDP if there are several ranks.
        shard = plan.hardware.shard
        model = weights.with_loss(weights.training_model(checkpoint, plan.tuning, plan.hardware, frozen), request.loss)
        self.model = weights.with_loss(checkpoint.model, request.loss) if shard else model  # FSDP takes `model` apart
        model = self.replay.wrap(model) if self.replay else model
        units = checkpoint.family.outside_layers
        self.strategy = make_strategy(model, self.world, self.loaders.any_batch, shard, units)

        parameters = {name: self.strategy.parameter_for(each) for name, each in trained.items()}
        self.optimizer = make_optimizer(nn.ParameterList(parameters.values()), plan.schedule.weight_decay)
        self.scaler = make_scaler(self.world.device, plan.hardware.precision)
        self.start_weights = {name: shard_like(each, parameters[name]) for name, each in start.items()}
        if stored:
            with folder.reading_tensors():
                weights.restore_optimizer(self.optimizer, self.scaler, tensors)

    @property
    def is_finished(self) -> bool:
        schedule = self.plan.schedule
        return self.state.step >= schedule.total_steps or self.state.out_of_patience(schedule.patience)

    def report(self, kind: str, metrics: dict[str, Any]) -> Report:
        return Report(kind, self.state.step, self.plan.schedule.total_steps, str(self.folder.path), metrics)

    def run(self) -> Iterator[Report]:
        """Validate at step 0, and then take steps, with a validation and a checkpoint after every so many."""
        schedule, state = self.plan.schedule, self.state
        steps = self.loaders.steps(Position(state.epoch, state.position))
        if self.replay:
            steps = self.replay.added_to(steps, state.step, self.loaders.sampler.split_seconds)

        with StopRequest() as stop:
            while True:
                is_validation_due = state.step % schedule.eval_every == 0 or state.step >= schedule.total_steps
                if is_validation_due and not state.validated:
                    line = self.validate(stop)
                    self.save()
                    with stop.released():
                        yield self.report("validation", line)
                if fault := state.history[-1].get("fault"):
                    raise TrainingError(fault)
                if self.is_finished:
                    return

                metrics = self.take_step(next(steps))

                # Clocks and signals differ between ranks, so they decide together.
                is_save_due = time.monotonic() - self.saved_at > 60 * schedule.save_minutes
                votes = self.world.gather((stop(), is_save_due, self.loaders.found_unusable.take_all()))
                stop_votes, save_votes, unusable = zip(*votes, strict=True)
                self._record_unusable([row for rows in unusable for row in rows])
                if any(stop_votes):  # save now, since after the yield the caller may never ask for another step
                    self._save_and_exit(stop)
                with stop.released():
                    yield self.report("step", metrics)
                if any(save_votes):
                    self.save()

    def take_step(self, step: Step) -> dict[str, Any]:
        """One optimiser step on this rank's micro-batches, by the core's loop. Returns its line of steps.jsonl."""
        schedule = self.plan.schedule
        (result,) = train_loop(
            self.strategy,
            [self.strategy.begin_step(step.batches, self._layerdrop_seed())],
            self.optimizer,
            self.scaler,
            peak_lr=schedule.lr,
            total_steps=schedule.total_steps,
            steps_done=self.state.step,
            warmup=schedule.warmup,
            clip_norm=schedule.clip_norm,
            precision=self.plan.hardware.precision,
            seed=schedule.seed,
            rank=self.world.rank,
            all_reduce=self.world.all_reduce,
            norm_of=self.strategy.norm_of,
        )
        return self.record_step(step, result)

    def record_step(self, step: Step, result: StepResult) -> dict[str, Any]:
        """Advance the run's state, and log the step."""
        state = self.state
        state.step += 1
        state.epoch, state.position = step.position.epoch, [list(pair) for pair in step.position.done]
        metrics: dict[str, Any] = {"loss": None, "lr": result.lr, "grad_norm": None}
        metrics |= {"audio_seconds": result.audio_seconds, "skipped": not result.updated}
        if result.updated:
            state.loss_sum += result.loss_sum
            state.loss_count += result.count
            metrics |= {"loss": result.loss_sum / result.count, "grad_norm": result.grad_norm}
        elif result.count:  # it had clips, so its loss or gradient was not finite
            names_by_rank = self.world.gather([clip.where for clip in step.clips])
            metrics["clips"] = [name for names in names_by_rank for name in names]
        self.folder.log_step(state, metrics)
        if "clips" in metrics:
            self._record_divergence(metrics["clips"])
        return metrics

    def validate(self, stop: StopRequest) -> dict[str, Any]:
        """Decode the validation set and measure its loss. Returns the line that this adds to the run's history."""
        plan, world = self.plan, self.world
        try:
            with self._interpolated():
                result = None
                if self.checkpoint.family.needs_text:
                    result = validation.decode(self._recognizer(), self.data.valid, plan.validation, world, stop)
                losses = validation.held_out_loss(
                    self.model, self.loaders.loss_batches(), plan.hardware.precision, world
                )
        except InterruptedError:
            self._save_and_exit(stop)
        validation.warn_if_blank(result, self.state.step, plan.schedule.warmup, plan.schedule.total_steps)
        return validation.record(self.state, result, losses, self.checkpoint, self.data, plan.validation)

    def save(self) -> None:
        """Write last/, from which the run can be resumed exactly. Every rank must call this."""
        split_seconds = self.loaders.sampler.split_seconds
        record = {"settings": asdict(self.plan.settings), **self.resume_keys}
        record["split_seconds"] = None if math.isinf(split_seconds) else split_seconds
        with self._interpolated() as trained:
            tensors = weights.resume_tensors(
                self.checkpoint.model, self.optimizer, self.world, self.initial.training_only
            )
            tensors["extras"] |= trained
            tensors["start"] = {
                name: full_tensor_to_save(each, self.world) for name, each in self.start_weights.items()
            }
            tensors["scaler"] = self.scaler.state_dict()

            def write_model(folder: Path) -> None:
                model = self.checkpoint.model
                snapshot = self._snapshot(model if self.world.device.type == "cpu" else copy_on_cpu(model))
                snapshot.save(folder, without=self.initial.training_only)
                torch.save(tensors, folder / TENSORS)

            self.folder.save(self.state, record, write_model)
        self.saved_at = time.monotonic()

    @contextmanager
    def _interpolated(self) -> Iterator[dict[str, Tensor]]:
        """Inside this, the model has the interpolated weights, to be validated and saved. Yields the trained ones."""
        with self.strategy.whole_model():
            start = {name: full_tensor(weight).cpu() for name, weight in self.start_weights.items()}
            with weights.interpolated(self.checkpoint.model, start, self.plan.tuning.start_share) as trained:
                yield trained

    def _snapshot(self, model: nn.Module) -> Checkpoint:
        """The checkpoint as it would be saved now, given the model or a copy of it."""
        checkpoint, settings = self.checkpoint, self.plan.settings
        meta = replace(checkpoint.meta, step=self.state.step, normalizer=settings.normalizer)
        if self.state.step and self.data.label_style:
            meta.label_style = self.data.label_style
        # A GPU is spared the second copy of each weight that merging LoRA makes.
        model = lora.merged(model) if next(model.parameters()).is_cpu else copy_sharing_weights(model)
        snapshot = replace(checkpoint, model=model, meta=meta)
        if hasattr(config := snapshot.model.config, "apply_spec_augment"):  # --augment is the run's, not the model's
            config.apply_spec_augment = checkpoint.files.config(type(config)).apply_spec_augment
        seconds = self.loaders.sampler.examples(0).costs if settings.packing else self.data.train.seconds
        checkpoint.family.record_training(snapshot, settings, seconds)
        return snapshot

    def _recognizer(self) -> Recognizer:
        """Exactly what `minasr.load` would make of the saved model, so that validation and `eval` agree."""
        snapshot = self._snapshot(self.checkpoint.model)
        precision = "fp32" if self.world.device.type == "cpu" else self.plan.validation.valid_precision
        if self.frozen:
            snapshot = self.frozen.attach(snapshot, low_precision=precision != "fp32")
        return Recognizer(snapshot, self.world.device, precision, self.plan.hardware.fast)

    def _layerdrop_seed(self) -> int | None:
        """One seed for all of a step's batches, so that a step in parts skips the layers that one batch would.

        None lets each batch draw its own. One process does that if it has dropout, which differs between parts anyway.
        """
        sampler = self.loaders.sampler
        is_in_parts = sampler.batches_per_step > 1 or sampler.split_seconds < sampler.batch_seconds
        if is_in_parts and (self.world.size > 1 or self.plan.tuning.dropout == 0):
            return hash((self.plan.schedule.seed, self.state.step + 1, 0)) % 2**32  # as `train_loop` seeds rank 0
        return None

    def _record_divergence(self, clips: list[str]) -> None:
        step, skipped = self.state.step, self.state.skipped_steps
        skipped.append(step)
        log.warning("Step %d is skipped: its loss or gradient is not finite. Its clips: %s", step, "; ".join(clips[:8]))
        if sum(earlier > step - SKIP_WINDOW for earlier in skipped) >= MAX_SKIPS:
            raise TrainingError(
                f"{MAX_SKIPS} of the last {SKIP_WINDOW} steps were not finite. The last good checkpoint is intact, "
                f"in {self.folder.last}. Look at the clips in steps.jsonl, or try a lower --lr or --precision fp32."
            )

    def _record_unusable(self, rows: list[dict[str, Any]]) -> None:
        """List the clips that loading found bad, and end the run if they have become too many."""
        if not rows:
            return
        unusable, listing = self.data.checker.unusable, self.folder.path / "unusable.jsonl"
        allowed = self.plan.validation.max_unusable
        unusable.rows += rows
        self.folder.on_rank_zero(lambda: unusable.write(listing))
        if unusable.share(0, self.data.rows_read) > allowed:
            self.save()
            unusable.enforce_limit(0, self.data.rows_read, allowed, "listed", listing)

    def _save_and_exit(self, stop: StopRequest) -> NoReturn:
        self.save()
        log.warning("Saved at step %d. Run the same command to go on.", self.state.step)
        stop.exit()
