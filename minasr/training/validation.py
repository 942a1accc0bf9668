"""Validation decodes freely, exactly as `eval.py` does. The loss is logged beside the WER, and is never it."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from minasr.config import TrainConfig
from minasr.core.batching import fill_batches
from minasr.core.loop import autocast
from minasr.data.sampler import Position, StepPlan, one_clip_each
from minasr.decoding.recognizer import Recognizer
from minasr.files import FORMAT_VERSION
from minasr.options import DecodeOptions
from minasr.scoring.error_rates import capped_count
from minasr.scoring.evaluation import score_corpus
from minasr.scoring.result import Evaluation, totalled
from minasr.text.normalizers import written_without_spaces
from minasr.training.corpora import Data
from minasr.training.job import Job
from minasr.training.state import RunState
from minasr.utils import log

LOGGED = (
    *("wer", "cer", "wer_interval", "normalizer", "utterances"),
    *("capped_wer", "capped_cer", "looped", "wer_without_loops", "cer_without_loops"),
)
EXAMPLES = 3
BLANK_PATIENCE = 500  # steps after warm-up; a new CTC head is blank for a few hundred


def first_state(data: Data, config: TrainConfig) -> RunState:
    """It says what makes a checkpoint the best."""
    if not data.checker.needs_text:
        return RunState(metric="loss", shares_layerdrop=True)
    if data.teacher and data.teacher.labelled_valid:
        return RunState(metric="agreement", shares_layerdrop=True)
    usual = "cer" if written_without_spaces("".join(clip.text for clip in data.valid.sample(200))) else "wer"
    return RunState(metric=config.metric or usual, shares_layerdrop=True, doubts_small_gaps=not config.metric)


def validate(job: Job, interrupted: Callable[[], bool]) -> dict[str, Any]:
    """Add a line to the run's history, and return it."""
    config, state = job.config, job.state
    line: dict[str, Any] = {"format": FORMAT_VERSION, "step": state.step, "epoch": state.epoch, "metric": state.metric}
    result = None
    if job.checkpoint.family.needs_text:
        # Exactly what `minasr.load` would make of the saved model, so that the two give the same WER.
        snapshot = job.snapshot(job.checkpoint.model)
        precision = "fp32" if job.world.device.type == "cpu" else config.valid_precision
        snapshot = job.frozen.within(snapshot, always_rough=precision != "fp32") if job.frozen else snapshot
        asr = Recognizer(snapshot, job.world.device, precision, config.fast)
        options = DecodeOptions(language=config.language)
        result = score_corpus(
            asr, job.data.valid, options, config.normalizer, config.max_unusable, job.world, interrupted, warn=False
        )
        del asr, snapshot  # which may hold packed copies of the weights
        if state.metric == "agreement":  # the references are a model's, so this is no error rate
            rate = getattr(result, f"capped_{result.main_metric}")
            line |= {"agreement": 1 - rate, "normalizer": result.normalizer, "utterances": result.utterances}
        else:
            line |= {name: getattr(result, name) for name in LOGGED}
        if len({row.clip.corpus for row in result.rows}) > 1:
            line["corpora"] = _by_corpus(job, result)
    line |= held_out_loss(job)
    line["train_loss"] = state.loss_sum / state.loss_count if state.loss_count else None
    line = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in line.items()
    }
    if state.step and (fault := job.checkpoint.family.fault(job.checkpoint, line)):
        line["fault"] = fault
    state.history.append(line)
    state.loss_sum = state.loss_count = 0.0
    if result:
        if state.doubts_small_gaps:
            state.choose([[capped_count(row.words), capped_count(row.characters)] for row in result.rows])
        _keep_examples(job, result)
        _warn_if_blank(job, result)
    return line


def _by_corpus(job: Job, result: Evaluation) -> list[dict[str, Any]]:
    """Each validation corpus's own scores. With no --valid, they are the held-out parts of the training corpora."""
    scores = []
    for number, name in enumerate(job.data.valid_names):
        rows = [row for row in result.rows if row.clip.corpus == number]
        if any(row.words.length for row in rows):
            own = totalled(rows, result.normalizer)
            scores.append({"corpus": name} | {key: getattr(own, key) for key in LOGGED})
    return scores


@torch.no_grad()
def held_out_loss(job: Job) -> dict[str, float]:
    """The loss and the model's other figures. For an encoder-decoder, the loss is teacher-forced."""
    clips = job.data.loss_clips
    if job.config.packing and len(clips):
        examples, costs, _ = job.checkpoint.family.packer(job.checkpoint, clips)(np.arange(len(clips)), None)
    else:
        examples, costs, _ = one_clip_each(job.checkpoint.family.cost(job.checkpoint, clips.seconds))
    batches = fill_batches(
        np.argsort(costs), costs, min(job.feed.sampler.batch_seconds, job.feed.sampler.split_seconds)
    )
    sums = Counter[str]()
    job.learner.model.eval()
    for number in range(job.world.rank, len(batches), job.world.size):
        plan = StepPlan(0, [[examples[row] for row in batches[number]]], Position())
        for batch in job.feed.valid_loader.load_step(plan).batches:
            torch.manual_seed(number)  # pre-training gets the same masks at every validation
            with autocast(job.world.device, job.learner.precision):
                output = job.learner.model(batch.to(job.world.device))
            figures = {"loss": output.loss_sum, "count": output.count, **output.metric_sums}
            sums.update({name: float(value) for name, value in figures.items()})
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
    worst = sorted(result.rows, key=lambda row: -row.characters.count)[:EXAMPLES]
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
