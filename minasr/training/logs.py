"""What is written about a run as it goes: a plot, TensorBoard, and the model card in best/."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from minasr.models.whisper import Whisper
from minasr.training.job import Job
from minasr.training.state import Report
from minasr.utils import cause_of, log, plural, require, write_atomically


@contextmanager
def report_logger(job: Job) -> Iterator[Callable[[Report], None]]:
    board = None
    if job.config.tensorboard and require("tensorboard", "tensorboard") and job.world.rank == 0:
        from torch.utils.tensorboard import SummaryWriter

        board = SummaryWriter(str(job.folder.path / "tensorboard"), purge_step=job.state.step + 1)

    def log_report(report: Report) -> None:
        if board and report.kind in ("step", "validation"):
            for name, value in report.metrics.items():
                if isinstance(value, float):
                    board.add_scalar(f"{'train' if report.kind == 'step' else 'valid'}/{name}", value, report.step)
        if job.world.rank == 0 and report.kind in ("validation", "end"):
            try:
                write_atomically(job.folder.best / "README.md", model_card(job))
                if report.step and (report.kind == "validation" or not (job.folder.path / "curves.png").exists()):
                    plot_curves(job)
            except Exception as error:  # neither is worth a run
                log.warning("The model card or the plot could not be written: %s", cause_of(error))

    try:
        yield log_report
    finally:
        if board:
            board.close()


def plot_curves(job: Job) -> None:
    from matplotlib.figure import Figure

    logged = (job.folder.path / "steps.jsonl").read_text("utf-8", "replace")  # a damaged line is passed over
    steps = np.array(re.findall(r'"step": (\d+), "loss": (-?\d[\d.e+-]*),', logged), float).reshape(-1, 2)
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
    for name in ("accuracy",) if job.data.crop else ("wer", "cer"):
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
    if not job.data.crop:
        header["pipeline_tag"] = "automatic-speech-recognition"
    origin = "random weights" if config.init == "scratch" else "a local checkpoint"
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", config.init or "") and not Path(config.init or "").exists():
        header["base_model"] = origin = config.init or ""
    if re.fullmatch("[a-z]{2,3}", config.language or ""):
        header["language"] = config.language or ""
    names = [
        name
        for name in ("wer", "cer", "accuracy", "loss")
        if best.get(name) is not None and first.get(name) is not None
    ]
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        "---\n",
        f"# A {job.checkpoint.files.json('config.json')['architectures'][0]} trained with minasr\n",
        f"It started from {origin}, and took {plural(best['step'], 'step')} on {plural(len(job.data.train), 'clip')} "
        f"({job.data.train.seconds.sum() / 3600:.2f} hours), with a peak learning rate of {config.lr:g}.\n",
        f"These are validation figures, on the {plural(len(job.data.valid), 'clip')} that chose this checkpoint"
        + (f", with the `{config.normalizer}` normaliser.\n" if config.normalizer else ".\n"),
        "| | at the start | this model |\n| --- | --- | --- |",
        *(f"| {name} | {first[name]:.4f} | {best[name]:.4f} |" for name in names),
    ]
    if job.data.shared_clips:
        lines.append(
            f"\nThe training set held {job.data.shared_clips} of those clips, so the figures flatter the model."
        )
    if isinstance(job.checkpoint.model, Whisper):
        if job.checkpoint.meta.timestamps and (config.packing or not best["step"]):
            lines.append("\nIt keeps Whisper's timestamps, which long-form decoding in other runtimes depends on.")
        else:
            lines.append("\nIt was trained without timestamps, so cut long recordings at pauses before decoding them.")
    if best["step"] and job.checkpoint.meta.train_padding is False:
        lines.append("\nIt was trained without Whisper's 30 s padding. minasr follows that; other runtimes still pad.")
    return "\n".join(lines) + "\n"
