"""The end of a run: the one use of the test set, and the account of what was gained."""

import zlib
from contextlib import suppress
from typing import Any

from minasr.data.corpus import Corpus
from minasr.evaluation import default_normalizer, score_corpus
from minasr.families.checkpoint import Checkpoint
from minasr.families.table import load_checkpoint, starting_checkpoint
from minasr.recognizer import Recognizer
from minasr.training import recordings
from minasr.training.corpora import read_test_corpus
from minasr.training.job import Job
from minasr.training.state import RunState
from minasr.types import DecodeOptions, UserError
from minasr.utils import log, quiet, read_json


def summarise(job: Job) -> dict[str, Any]:
    state = job.state
    summary = {
        **{name: state.best.get(name) for name in ("wer", "cer", "loss")},
        "metric": state.metric,
        "first": state.history[0],
        "best": state.best,
        "last": state.history[-1],
        "examples": state.examples,
        "last_examples": state.last_examples,
        "likely_cause": likely_cause(state) if state.step and not state.best["step"] else None,
        "stopped_early": state.step < job.total_steps,
        "skipped_steps": len(state.skipped_steps),
        "unusable_clips": len(job.data.unusable.rows),
        "shared_clips": job.data.shared_clips,
        "test": None,
        "retain": None,
    }
    if job.config.test:
        summary["test"] = _before_and_after(job, "test", *read_test_corpus(job.config), job.config.normalizer)
    if job.retention:
        clips = job.retention.scored
        normalizer = default_normalizer(job.retention.teacher, [clip.language for clip in clips])
        summary["retain"] = _before_and_after(job, "retain", clips, 0, normalizer)
    job.world.on_rank_zero(lambda: job.folder.write("summary.json", summary))
    return summary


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
    if first.get(state.ranked_by, 1) < 0.1:
        return "The starting model is already good on this speech. Gaining more takes far more data, or a larger model."
    return (
        "The validation loss did not rise, so the run may be too short, or the validation set too small to show a "
        "gain. Raise --epochs, or validate on more clips."
    )


def _before_and_after(job: Job, name: str, corpus: Corpus, skipped: int, normalizer: str | None) -> dict[str, Any]:
    """The scores of the starting model and of best/. A finished run that is run again reads them from its summary."""
    config, path = job.config, job.folder.path / "summary.json"
    key = {"corpus": corpus.fingerprint(), "best_step": job.state.best["step"], "skipped": skipped}
    key["audio"] = zlib.crc32(" ".join(recordings.stamps([corpus])).encode(errors="replace"))
    earlier = None
    with suppress(UserError):  # there is no summary yet, or it is damaged
        earlier = job.world.on_rank_zero(lambda: read_json(path).get(name))
    if earlier and key.items() <= earlier.items() and job.resumed:
        return earlier

    def score(checkpoint: Checkpoint) -> dict[str, Any]:
        asr, options = (
            Recognizer(checkpoint, job.world.device, fast=config.fast),
            DecodeOptions(language=config.language),
        )
        return score_corpus(asr, corpus, options, normalizer, config.max_unusable, job.world, warn=False).as_dict()

    with quiet():  # the summary says so if this is the starting model
        checkpoint = load_checkpoint(job.folder.best)
    best = score(checkpoint)
    try:
        with quiet():  # what it has to say was said at the start
            checkpoint = starting_checkpoint(config, job.data.vocabulary_source)
    except UserError as error:
        log.warning("The starting model cannot be scored on the %s set: %s", name, error)
        return key | {"start": None, "best": best}
    return key | {"start": score(checkpoint), "best": best}
