"""Validation decodes freely, exactly as `eval.py` does. The loss is logged beside the WER, and never stands for it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from minasr.config import TrainConfig
from minasr.core.loop import autocast
from minasr.core.types import Batch
from minasr.data.checks import is_model_labelled
from minasr.data.corpus import Corpus
from minasr.decoding.recognizer import Recognizer
from minasr.distributed import World
from minasr.files import FORMAT_VERSION
from minasr.models.checkpoint import Checkpoint
from minasr.options import DecodeOptions
from minasr.scoring.error_rates import Evaluation, capped_count, totalled
from minasr.scoring.evaluation import score_corpus
from minasr.text.normalizers import default_normalizer, written_without_spaces
from minasr.training.corpora import Data
from minasr.training.state import RunState
from minasr.utils import log

LOGGED = (
    *("wer", "cer", "wer_interval", "normalizer", "utterances"),
    *("capped_wer", "capped_cer", "looped", "wer_without_loops", "cer_without_loops"),
)
EXAMPLES = 3
BLANK_PATIENCE = 500  # steps after warm-up; a new CTC head is blank for a few hundred


@dataclass(frozen=True)
class Validation:
    language: str | None  # None is each row's own, or else detected
    normalizer: str | None  # None in pre-training
    metric: str | None  # None leaves the choice of best/ to `RunState.add`
    max_unusable: float
    valid_precision: str


def default_metric(data: Data, config: TrainConfig) -> str:
    """What makes a checkpoint the best."""
    if not data.checker.needs_text:
        return "loss"
    if any(map(is_model_labelled, data.valid)):  # a score against a model's labels is no error rate
        return "agreement"
    texts = "".join(clip.text for clip in data.valid.sample(200))
    return config.metric or ("cer" if written_without_spaces(texts) else "wer")


def normalizer_for(checkpoint: Checkpoint, clips: Corpus, task: str | None = None) -> str:
    """By the references' language. Where a row names none, that is the run's."""
    if task == "translate":
        return "whisper-english"
    named = [clip._replace(language=clip.language or checkpoint.meta.label_language) for clip in clips.sample(2000)]
    return default_normalizer(named, written=checkpoint.has_own_style)


def decode(
    asr: Recognizer, clips: Corpus, plan: Validation, world: World, interrupted: Callable[[], bool] = lambda: False
) -> Evaluation:
    options = DecodeOptions(language=plan.language)
    return score_corpus(asr, clips, options, plan.normalizer, plan.max_unusable, world, interrupted, warn=False)


@torch.no_grad()
def held_out_loss(
    model: nn.Module, batches: Iterable[tuple[int, Batch]], precision: str, world: World
) -> dict[str, float]:
    """The loss and the model's other figures, over all ranks. For an encoder-decoder, the loss is teacher-forced."""
    model.eval()
    sums = Counter[str]()
    for number, batch in batches:
        torch.manual_seed(number)  # pre-training gets the same masks at every validation
        with autocast(world.device, precision):
            output = model(batch.to(world.device))
        figures = {"loss": output.loss_sum, "count": output.count, **output.metric_sums}
        sums.update({name: float(value) for name, value in figures.items()})
    totals = Counter[str]()
    for share in world.gather(sums):
        totals.update(share)
    count = totals.pop("count", 0)
    return {name: total / count for name, total in totals.items()} or {"loss": math.nan}


def record(
    state: RunState,
    result: Evaluation | None,
    losses: dict[str, float],
    checkpoint: Checkpoint,
    data: Data,
    plan: Validation,
) -> dict[str, Any]:
    """Add a line of metrics.jsonl to the run's history, and return it. Pre-training has no `result`."""
    line: dict[str, Any] = {"format": FORMAT_VERSION, "step": state.step, "epoch": state.epoch, "metric": state.metric}
    if result:
        line |= scores(result, state.metric)
        if len({row.clip.corpus for row in result.rows}) > 1:
            line["corpora"] = _by_corpus(result, data.valid_names)
    line |= losses | {"train_loss": state.loss_sum / state.loss_count if state.loss_count else None}
    line |= {name: None for name, value in line.items() if isinstance(value, float) and not math.isfinite(value)}
    if state.step and (fault := checkpoint.family.fault(checkpoint, line)):
        line["fault"] = fault

    rows = result.rows if result else []
    errors = [[capped_count(row.words), capped_count(row.characters)] for row in rows]
    loops = [at for at, row in enumerate(rows) if row.looped]
    state.add(line, errors, loops, outright=state.metric == "agreement" or bool(plan.metric))
    if result:
        _keep_examples(state, result)
    return line


def scores(result: Evaluation, metric: str) -> dict[str, Any]:
    if metric == "agreement":
        rate = getattr(result, f"capped_{result.main_metric}")
        return {"agreement": 1 - rate, "normalizer": result.normalizer, "utterances": result.utterances}
    return {name: getattr(result, name) for name in LOGGED}


def _by_corpus(result: Evaluation, names: list[str]) -> list[dict[str, Any]]:
    """Each validation corpus's own scores. With no --valid, they are the held-out parts of the training corpora."""
    found = []
    for number, name in enumerate(names):
        rows = [row for row in result.rows if row.clip.corpus == number]
        if any(row.words.length for row in rows):
            metric = "agreement" if any(is_model_labelled(row.clip) for row in rows) else "wer"
            found.append({"corpus": name} | scores(totalled(rows, result.normalizer), metric))
    return found


def _keep_examples(state: RunState, result: Evaluation) -> None:
    spread = np.linspace(0, result.utterances - 1, min(EXAMPLES, result.utterances)).astype(int)
    rows = [(result.references[at][:200], result.hypotheses[at][:200]) for at in spread]
    if not state.examples:
        state.examples = [[reference, text, text] for reference, text in rows]
    elif state.best_step == state.step:
        for example, (_, text) in zip(state.examples, rows, strict=False):
            example[2] = text
    worst = sorted(result.rows, key=lambda row: -row.characters.count)[:EXAMPLES]
    state.last_examples = [[row.clip.text[:200], row.hypothesis[:200]] for row in worst]


def warn_if_blank(result: Evaluation | None, step: int, warmup: float, total_steps: int) -> None:
    warmed_up = warmup * total_steps
    is_overdue = step > min(warmed_up + BLANK_PATIENCE, (warmed_up + total_steps) / 2)
    if result and is_overdue and not any(result.hypotheses):
        log.warning(
            "At step %d, well after warm-up, the model writes only blanks: every transcript is empty. The likely "
            "causes are too few steps (a new CTC head needs several hundred), a learning rate that is too high "
            "or too low, a frozen encoder, or labels that do not match their audio.",
            step,
        )
