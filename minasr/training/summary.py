"""The end of a run: the one use of the test set, and the account of what was gained."""

import zlib
from contextlib import suppress
from typing import Any

from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.decoding.recognizer import Recognizer
from minasr.files import read_json
from minasr.models.checkpoint import Checkpoint
from minasr.options import DecodeOptions
from minasr.scoring.evaluation import score_corpus
from minasr.training.checksums import checksums_of
from minasr.training.job import Job
from minasr.training.state import RunState
from minasr.utils import log


def summarise(job: Job, resumed: bool) -> dict[str, Any]:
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
        "unusable_clips": len(job.data.checker.unusable.rows),
        "shared_clips": job.data.shared_clips,
        "test": None,
        "retain": None,
    }
    earlier: dict[str, Any] = {}  # a finished run that is run again need not decode again
    with suppress(UserError):  # there is no summary yet, or it is damaged
        earlier = job.world.on_rank_zero(lambda: read_json(job.folder.path / "summary.json")) if resumed else {}
    if (job.data.test or job.retention) and job.world.device.type != "cpu":
        _make_room(job)
    if job.data.test:
        summary["test"] = _before_and_after(job, earlier.get("test"), *job.data.test, job.config.normalizer)
    if teacher := job.data.teacher:
        summary["unlabelled"] = teacher.facts | {"helped": bool(state.best["step"])}
        if not state.best["step"]:
            summary["likely_cause"] = doubt_about_teacher(teacher.facts, state) or likely_cause(state)
    if job.retention:
        clips = job.retention.scored
        normalizer = job.retention.teacher.family.default_normalizer(
            job.retention.teacher, [clip.language for clip in clips]
        )
        summary["retain"] = _before_and_after(job, earlier.get("retain"), clips, 0, normalizer)
    job.world.on_rank_zero(lambda: job.folder.write("summary.json", summary))
    return summary


def _make_room(job: Job) -> None:
    """Scoring loads a saved model onto the GPU, and nothing of the training is needed there any more."""
    job.learner.optimizer.zero_grad(set_to_none=True)
    job.learner.optimizer.state.clear()
    if not job.config.shard:
        for checkpoint in (job.checkpoint, *([job.retention.teacher] if job.retention else [])):
            checkpoint.model.cpu()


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


def doubt_about_teacher(facts: dict[str, Any], state: RunState) -> str | None:
    """A reason to expect nothing from its labels. It is known from step 0 on."""
    if not facts["rows"]:
        return "The teacher gave no label that could be trained on. Check that it knows this language."
    teacher, student = facts["teacher_wer"], state.history[0].get("capped_wer")
    if teacher is not None and student is not None and teacher > student - 0.02:
        return (
            f"The teacher is no better than its student: on validation their WERs are {teacher:.1%} and {student:.1%}. "
            "Name a stronger --teacher, or give it a language model with --lm."
        )
    return None


def _before_and_after(
    job: Job, earlier: dict[str, Any] | None, corpus: Corpus, skipped: int, normalizer: str | None
) -> dict[str, Any]:
    """The scores of the starting model and of best/; or the `earlier` ones, if they are of the same."""
    config = job.config
    key = {"corpus": corpus.fingerprint(), "best_step": job.state.best["step"], "skipped": skipped}
    key["audio"] = zlib.crc32(" ".join(checksums_of([corpus])).encode(errors="replace"))
    if earlier and key.items() <= earlier.items():
        return earlier

    def score(checkpoint: Checkpoint) -> dict[str, Any]:
        asr = Recognizer(checkpoint, job.world.device, fast=config.fast, in_place=True)
        options = DecodeOptions(language=config.language)
        return score_corpus(asr, corpus, options, normalizer, config.max_unusable, job.world, warn=False).as_dict()

    best = score(job.origin.best(job.folder.best, config, job.data.vocabulary_source))
    if not job.state.best["step"]:  # best/ is the starting model
        return key | {"start": best, "best": best}
    try:
        start = job.origin.start_again(config, job.data.vocabulary_source)
    except UserError as error:
        log.warning("The starting model cannot be scored: %s", error)
        return key | {"start": None, "best": best}
    return key | {"start": score(start), "best": best}
