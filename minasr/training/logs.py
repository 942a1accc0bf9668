"""What is written about a run as it goes: a plot, TensorBoard, and the model card in best/."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minasr.config import TrainConfig
from minasr.core.types import cause_of
from minasr.files import write_atomically
from minasr.training.corpora import ModelLabels
from minasr.training.job import Job
from minasr.training.state import Report
from minasr.utils import log, plural, require

Reporter = Callable[[str, dict[str, Any]], Report]


@contextmanager
def report_logger(job: Job) -> Iterator[Reporter]:
    """Gives a function that makes a report, and logs it."""
    board = None
    if job.config.tensorboard and require("tensorboard", "tensorboard") and job.world.rank == 0:
        from torch.utils.tensorboard import SummaryWriter

        board = SummaryWriter(str(job.folder.path / "tensorboard"), purge_step=job.state.step + 1)

    def log_report(kind: str, metrics: dict[str, Any]) -> Report:
        report = Report(kind, job.state.step, job.total_steps, str(job.folder.path), metrics)
        if board and report.kind in ("step", "validation"):
            for name, value in report.metrics.items():
                if isinstance(value, float):
                    board.add_scalar(f"{'train' if report.kind == 'step' else 'valid'}/{name}", value, report.step)
        if job.world.rank == 0 and report.kind in ("validation", "end"):
            job.writer.submit(partial(_write_card_and_plot, replace(job, state=copy.deepcopy(job.state)), report))
        return report

    try:
        yield log_report
    finally:
        if board:
            board.close()


def _write_card_and_plot(job: Job, report: Report) -> None:
    try:
        write_atomically(job.folder.best / "README.md", model_card(job))
        if report.step and (report.kind == "validation" or not (job.folder.path / "curves.png").exists()):
            plot_curves(job)
    except Exception as error:  # neither is worth a run
        log.warning("The model card or the plot could not be written: %s", cause_of(error))


def plot_curves(job: Job) -> None:
    from matplotlib.figure import Figure

    steps = np.array(job.folder.logged_losses())
    history = job.state.history
    validated = [line["step"] for line in history]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    if len(steps):
        losses.plot(
            *np.array([part.mean(axis=0) for part in np.array_split(steps, min(len(steps), 200))]).T, label="training"
        )
    losses.plot(validated, np.array([line["loss"] for line in history], float), "o-", label="validation")
    losses.set(xlabel="step", title="Loss")
    for name in (name for name in ("wer", "cer", "accuracy", "agreement") if name in history[0]):
        scores.plot(validated, 100 * np.array([line.get(name) for line in history], float), "o-", label=name.upper())
    scores.set(xlabel="step", ylabel="%", title="Validation", ylim=(0, min(scores.get_ylim()[1], 120)))
    for axes in (losses, scores):
        axes.legend()
        axes.grid(alpha=0.3)
    figure.savefig(job.folder.path / "curves.png", dpi=100)


def model_card(job: Job) -> str:
    """It is meant to be uploaded, so it holds no paths and none of the corpus's text."""
    config, first, best = job.config, job.state.history[0], job.state.best
    header = {"library_name": "transformers", "tags": ["minasr"]}
    if job.checkpoint.family.needs_text:
        header["pipeline_tag"] = "automatic-speech-recognition"
    origin = "random weights" if config.init == "scratch" else "a local checkpoint"
    if _is_hub_name(config.init or ""):
        header["base_model"] = origin = config.init or ""
    if re.fullmatch("[a-z]{2,3}", config.language or ""):
        header["language"] = config.language or ""
    names = [
        name
        for name in ("wer", "cer", "accuracy", "agreement", "loss")
        if None not in (first.get(name), best.get(name))
    ]
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        "---\n",
        f"# A {type(job.checkpoint.model).__name__} trained with minasr\n",
        f"It started from {origin}, and took {plural(best['step'], 'step')} on {plural(len(job.data.train), 'clip')} "
        f"({job.data.train.seconds.sum() / 3600:.2f} hours), with a peak learning rate of {config.lr:g}.\n",
        f"These are validation figures, on the {plural(len(job.data.valid), 'clip')} that chose this checkpoint"
        + (f", with the `{config.normalizer}` normaliser.\n" if config.normalizer else ".\n"),
        "| | at the start | this model |\n| --- | --- | --- |",
        *(f"| {name} | {first[name]:.4f} | {best[name]:.4f} |" for name in names),
    ]
    if job.data.teacher:
        lines.append(f"\n{_about_model_labels(job.data.teacher, config, bool(best['step']))}")
    if job.data.shared_clips:
        lines.append(
            f"\nThe training set held {job.data.shared_clips} of those clips, so the figures flatter the model."
        )
    lines += [
        f"\n{note}" for note in job.checkpoint.family.model_card_notes(job.checkpoint, config, bool(best["step"]))
    ]
    return "\n".join(lines) + "\n"


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def _about_model_labels(labels: ModelLabels, config: TrainConfig, helped: bool) -> str:
    teacher = "an earlier round of itself" if not config.teacher else "a local checkpoint"
    teacher = str(config.teacher) if _is_hub_name(config.teacher or "") else teacher
    text = f"Of the training clips, {labels.facts['rows']:,} are model-labelled, by {teacher}."
    if labels.corpus:
        text += " The start in this table is a first round of training on the other clips alone."
    if labels.labelled_valid:
        text += " So are the validation clips: `agreement` is with that teacher, and no WER has been measured."
    return text if helped else f"{text} Training on them did not help, so this is the model from before it."
