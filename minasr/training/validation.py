"""Validation decodes freely, exactly as `eval.py` does. The loss is logged beside the WER, and is never it."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from minasr import devices
from minasr.corpus.plan import fill_batches
from minasr.evaluation import Evaluation, score_corpus
from minasr.interfaces import DecodeOptions
from minasr.support import FORMAT_VERSION, log
from minasr.training.job import Job

LOGGED = (
    *("wer", "cer", "wer_interval", "normalizer", "utterances"),
    *("capped_wer", "capped_cer", "looped", "wer_without_loops", "cer_without_loops"),
)
EXAMPLES = 3
BLANK_PATIENCE = 500  # steps after warm-up; a new CTC head is blank for a few hundred


def validate(job: Job, interrupted: Callable[[], bool]) -> dict[str, Any]:
    """Add a line to the run's history, and return it."""
    config, state = job.config, job.state
    line: dict[str, Any] = {"format": FORMAT_VERSION, "step": state.step, "epoch": state.epoch, "metric": state.metric}
    result = None
    if not job.data.crop:
        options = DecodeOptions(language=config.language)
        with devices.tensor_float32(False):
            result = score_corpus(
                job.recognizer(),
                job.data.valid,
                options,
                config.normalizer,
                config.max_unusable,
                job.world,
                interrupted,
                warn=False,
            )
        line |= {name: getattr(result, name) for name in LOGGED}
    line |= held_out_loss(job)
    line["train_loss"] = state.loss_sum / state.loss_count if state.loss_count else None
    line = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in line.items()
    }
    if state.step and (fault := job.bundle.fatal_fault(line)):
        line["fault"] = fault
    state.history.append(line)
    state.loss_sum = state.loss_count = 0.0
    if result:
        _keep_examples(job, result)
        _warn_if_blank(job, result)
    return line


@torch.no_grad()
def held_out_loss(job: Job) -> dict[str, float]:
    """The loss and the model's other figures. For an encoder-decoder, the loss is teacher-forced."""
    probe, feed = job.data.probe, job.feed
    costs = job.bundle.cost(probe.seconds)
    batches = list(enumerate(fill_batches(np.argsort(costs), costs, min(feed.budget, feed.split_seconds))))
    sums = Counter[str]()
    job.model.eval()
    for number, indices in batches[job.world.rank :: job.world.size]:
        for _, batch in filter(None, feed.load([[feed.cropped(probe[index], index, 0) for index in indices.tolist()]])):
            torch.manual_seed(number)  # the same masks at every validation
            with devices.autocast(job.world.device, job.precision):
                loss = job.model(batch)
            sums.update(
                {name: float(value) for name, value in {"loss": loss.total, "count": loss.count, **loss.sums}.items()}
            )
    job.model.train()
    shares = job.world.gather(sums)
    totals = {name: sum(share.get(name, 0) for share in shares) for share in shares for name in share}
    count = totals.pop("count", 0)
    return {name: total / count for name, total in totals.items()} or {"loss": math.nan}


def _keep_examples(job: Job, result: Evaluation) -> None:
    state = job.state
    spread = np.linspace(0, result.utterances - 1, min(EXAMPLES, result.utterances)).astype(int)
    rows = [(result.references[at][:200], result.hypotheses[at][:200]) for at in spread]
    if not state.examples:
        state.examples = [[reference, text, text] for reference, text in rows]
    elif state.best["step"] == state.step:
        for example, (_, text) in zip(state.examples, rows, strict=False):
            example[2] = text
    worst = sorted(result._rows, key=lambda row: -row.characters.count)[:EXAMPLES]
    state.last_examples = [[row.clip.text[:200], row.hypothesis[:200]] for row in worst]


def _warn_if_blank(job: Job, result: Evaluation) -> None:
    warmed_up = job.config.warmup * job.total_steps
    overdue = job.state.step > min(warmed_up + BLANK_PATIENCE, (warmed_up + job.total_steps) / 2)
    if overdue and not any(result.hypotheses):
        log.warning(
            "At step %d, well after warm-up, the model writes only blanks: every transcript is empty. The likely "
            "causes are too few steps (a new CTC head needs several hundred), a learning rate that is too high "
            "or too low, a frozen encoder, or labels that do not match their audio.",
            job.state.step,
        )
