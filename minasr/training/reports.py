"""What a run reports: its cost before step 1, its plot and model card as it goes, and its summary."""

import shutil
import time
import zlib
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from minasr import devices
from minasr.core.batching import Groups, fill_batches
from minasr.core.types import UserError, cause_of
from minasr.data.checks import is_model_labelled
from minasr.data.corpus import Corpus
from minasr.data.sampler import Position
from minasr.decoding.recognizer import Recognizer
from minasr.fast.training import has_bf16_layers, has_int8
from minasr.files import read_json, read_json_lines, write_atomically
from minasr.training import memory, validation
from minasr.training.folder import audio_checksums
from minasr.training.model_card import model_card
from minasr.training.state import Report, RunState
from minasr.training.trainer import Trainer
from minasr.utils import log, require


def start_metrics(trainer: Trainer) -> dict[str, Any]:
    """The metrics of the "start" report."""
    plan, model, loaders = trainer.plan, trainer.checkpoint.model, trainer.loaders
    train, valid, examples = trainer.data.train, trainer.data.valid, loaders.sampler.examples(0)
    batches = loaders.sampler.remaining(Position())[0].select(slice(2000))  # they are shuffled, so these stand for all
    padded = sum(len(batch) * examples.costs[batch].max() for batch in batches)
    clips = np.concatenate([examples.clips[row] for batch in batches for row in batch]) % len(loaders.clips)

    # At its peak the folder holds best/, the kept models, and two of last/ while one replaces the other.
    weights, trained = memory.bytes_of(model)
    last = weights + (4 if plan.tuning.start_share else 2) * trained
    disk_bytes = (1 + plan.schedule.keep) * weights + 2 * last
    free = trainer.world.on_rank_zero(lambda: shutil.disk_usage(trainer.folder.path).free)
    # A run that was stopped before step 1 has its first checkpoints on the disk already.
    if free < disk_bytes and not trainer.folder.last.exists():
        raise UserError(
            f"The run needs up to {disk_bytes / 1e6:,.0f} MB of disk, and only {free / 1e6:,.0f} MB are free. "
            "Make room, or choose an --out on another disk."
        )

    frozen_precision = "int8" if has_int8(trainer.model) else None
    return {
        "init": plan.settings.init,
        "device": devices.describe(trainer.world.device),
        "precision": "bf16" if has_bf16_layers(trainer.model) else plan.hardware.precision,
        "frozen_precision": trainer.frozen.precision if trainer.frozen else frozen_precision,
        "ranks": trainer.world.size,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "trained_parameters": sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        "train_clips": len(train),
        "train_seconds": float(train.seconds.sum()),
        "valid_clips": len(valid),
        "valid_seconds": float(valid.seconds.sum()),
        "padding_share": float(1 - loaders.clips.seconds[clips].sum() / padded),
        "disk_bytes": disk_bytes,
        "expected_seconds": 0.0 if trainer.is_finished else _expected_seconds(trainer, batches),
        "settings": asdict(plan.settings),
    }


def _expected_seconds(trainer: Trainer, batches: Groups) -> float:
    """A rough figure for the rest of the run, from timing a typical micro-batch."""
    schedule, sampler = trainer.plan.schedule, trainer.loaders.sampler
    costs = sampler.examples(0).costs
    typical = sorted(batches, key=lambda batch: costs[batch].sum())[len(batches) // 2]
    parts = fill_batches(typical, costs, sampler.split_seconds)
    for _ in range(2):  # the first pass includes warm-up, so a quick model is timed again
        began = time.perf_counter()
        memory.try_batch(trainer, parts[0])
        took = max(trainer.world.gather(time.perf_counter() - began))
        if took > 1.5 and not trainer.frozen:
            break
    step_seconds = 1.2 * took * len(parts) * sampler.accumulate  # a fifth more, for the optimiser
    step_seconds *= 2.3 if trainer.replay else 1  # the replayed batch, and the teacher's forward pass on it

    steps_left = schedule.total_steps - trainer.state.step
    validation_cost = float(trainer.loaders.examples.cost(trainer.data.valid.seconds).sum())
    validation_steps = validation_cost / (sampler.batch_seconds * sampler.batches_per_step) / 2  # no backward pass
    return step_seconds * (steps_left + (steps_left / schedule.eval_every + 1) * validation_steps)


class Logger:
    """Keeps TensorBoard, the plot and the model card up to date. Only rank 0 writes."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.board = trainer, None
        if trainer.plan.settings.tensorboard and require("tensorboard", "tensorboard") and trainer.world.rank == 0:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(trainer.folder.path / "tensorboard"), purge_step=trainer.state.step + 1)

    def log(self, report: Report) -> Report:
        trainer, folder = self.trainer, self.trainer.folder
        if self.board and (prefix := {"step": "train", "validation": "valid"}.get(report.kind)):
            for name, value in report.metrics.items():
                if isinstance(value, float):
                    self.board.add_scalar(f"{prefix}/{name}", value, report.step)
        if trainer.world.rank == 0 and report.kind in ("validation", "end"):
            try:
                write_atomically(folder.best / "README.md", model_card(trainer, report.metrics.get("test")))
                if report.step and (report.kind == "validation" or not (folder.path / "curves.png").exists()):
                    plot_curves(folder.path, trainer.state.history)
            except Exception as error:  # neither is worth ending a run for
                log.warning("The model card or the plot could not be written: %s", cause_of(error))
        return report

    def close(self) -> None:
        if self.board:
            self.board.close()


def plot_curves(folder: Path, history: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    lines = read_json_lines(folder / "steps.jsonl")
    steps = np.array([(line["step"], line["loss"]) for line in lines if line["loss"] is not None])
    validated = [line["step"] for line in history]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    if len(steps):
        smoothed = np.array([part.mean(axis=0) for part in np.array_split(steps, min(len(steps), 200))])
        losses.plot(*smoothed.T, label="training")
    losses.plot(validated, np.array([line["loss"] for line in history], float), "o-", label="validation")
    losses.set(xlabel="step", title="Loss")
    for name in (name for name in ("wer", "cer", "accuracy", "agreement") if name in history[0]):
        scores.plot(validated, 100 * np.array([line.get(name) for line in history], float), "o-", label=name.upper())
    scores.set(xlabel="step", ylabel="%", title="Validation", ylim=(0, min(scores.get_ylim()[1], 120)))
    for axes in (losses, scores):
        axes.legend()
        axes.grid(alpha=0.3)
    figure.savefig(folder / "curves.png", dpi=100)


def summarise(trainer: Trainer) -> dict[str, Any]:
    """The metrics of the "end" report, which are also written to summary.json. This is the one use of the test set."""
    state, data, replay = trainer.state, trainer.data, trainer.replay
    summary = {
        **{name: state.best.get(name) for name in ("wer", "cer", "loss")},
        "metric": state.metric,
        "first": state.history[0],
        "best": state.best,
        "last": state.history[-1],
        "examples": state.examples,
        "last_examples": state.last_examples,
        "likely_cause": likely_cause(state) if state.step and not state.best_step else None,
        "stopped_early": state.step < trainer.plan.schedule.total_steps,
        "skipped_steps": len(state.skipped_steps),
        "unusable_clips": len(data.checker.unusable.rows),
        "shared_clips": data.shared_clips,
        "test": None,
        "retain": None,
    }
    if (data.test or replay) and trainer.world.device.type != "cpu":
        _free_the_gpu(trainer)
    if data.test:
        summary["test"] = _before_and_after(trainer, "test", *data.test, trainer.plan.validation.normalizer)
    if replay:
        normalizer = validation.normalizer_for(replay.teacher, replay.scored, trainer.plan.settings.task)
        summary["retain"] = _before_and_after(trainer, "retain", replay.scored, 0, normalizer)
    trainer.folder.write("summary.json", summary)
    return summary


def _free_the_gpu(trainer: Trainer) -> None:
    """Scoring loads a saved model onto it, and nothing of the training is needed there any more."""
    trainer.optimizer.zero_grad(set_to_none=True)
    trainer.optimizer.state.clear()
    if not trainer.plan.hardware.shard:
        for checkpoint in (trainer.checkpoint, *([trainer.replay.teacher] if trainer.replay else [])):
            checkpoint.model.cpu()


def _before_and_after(
    trainer: Trainer, name: str, corpus: Corpus, skipped: int, normalizer: str | None
) -> dict[str, Any]:
    """The scores of the starting model and of best/. A finished run that is run again does not decode again."""
    config, folder, world = trainer.plan.settings, trainer.folder, trainer.world
    key = {"corpus": corpus.fingerprint(), "best_step": trainer.state.best_step, "skipped": skipped}
    key["audio"] = zlib.crc32(" ".join(audio_checksums([corpus])).encode(errors="replace"))
    with suppress(UserError):  # there is no summary yet, or it is damaged
        earlier = trainer.stored and world.on_rank_zero(lambda: read_json(folder.path / "summary.json").get(name))
        if earlier and key.items() <= earlier.items():
            return earlier

    def score(saved_in: Path | None) -> dict[str, Any]:
        checkpoint = trainer.initial.load_copy(config, trainer.data.vocabulary_source, saved_in)
        asr = Recognizer(checkpoint, world.device, fast=config.fast, in_place=True)
        result = validation.decode(asr, corpus, replace(trainer.plan.validation, normalizer=normalizer), world)
        return validation.scores(result, "agreement") if any(map(is_model_labelled, corpus)) else result.as_dict()

    best = score(folder.best)
    try:
        return key | {"start": score(None) if trainer.state.best_step else best, "best": best}
    except UserError as error:
        log.warning("The starting model cannot be scored: %s", error)
        return key | {"start": None, "best": best}


def likely_cause(state: RunState) -> str:
    """Why no checkpoint beat step 0, as far as the run's own figures can tell, and what to try."""
    first, last = state.history[0], state.history[-1]
    start_loss, end_loss = first["loss"], last["loss"]
    if state.last_examples and not any(text for _, text in state.last_examples):
        return "The model writes nothing yet, as is usual for a new output layer. Train for more steps."
    if last.get("looped", 0) > first.get("looped", 0) + 0.1 * last.get("utterances", 0):
        return (
            "The model has learnt to loop, as happens when labels lack words that are said. Check them, or lower --lr."
        )
    if start_loss is not None and (end_loss is None or end_loss > start_loss):
        if last["train_loss"] is not None and last["train_loss"] < start_loss:
            return (
                "The loss fell on the training clips and rose on the validation clips: the model overfits, or the two "
                "differ in kind. Add data, lower --epochs, or check that both are transcribed in the same way."
            )
        return "The loss rose, so the learning rate is probably too high. Try a third of --lr."
    if state.metric in ("wer", "cer") and first[state.metric] < 0.1:
        return "The starting model is already good on this speech. Gaining more takes far more data, or a larger model."
    return (
        "The validation loss did not rise, so the run may be too short, or the validation set too small to show a "
        "gain. Raise --epochs, or validate on more clips."
    )
