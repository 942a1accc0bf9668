"""Pseudo-labelling: a first round on people's labels, a teacher's labels for the rest, and a second round on both.

The second round's step 0 is the model from before it, which stays best/ unless it is beaten.
Kahn et al., 2020, "Self-Training for End-to-End Speech Recognition".
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minasr import devices
from minasr.config import TrainConfig
from minasr.core.hf_files import ModelFiles
from minasr.core.types import UserError
from minasr.data.checks import Digests, is_model_labelled
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import open_corpus
from minasr.decoding.recognizer import Recognizer, read_hotwords
from minasr.distributed import World
from minasr.fast.training import frozen_precision
from minasr.files import json_lines, read_json, write_atomically
from minasr.models.checkpoint import Checkpoint
from minasr.models.loading import adapted, load_trained, locate
from minasr.options import ReadOptions
from minasr.pseudo_label import labelling
from minasr.records import Clip
from minasr.scoring.evaluation import score_corpus
from minasr.scoring.table import corpus_row
from minasr.training.activation_cache import cache_frozen_layers
from minasr.training.corpora import Checker, label_problem, read_corpora, read_test_set, read_validation_set
from minasr.training.folder import RunFolder, audio_checksums
from minasr.training.initial import CPU, InitialModel
from minasr.training.request import Request, different_run_error
from minasr.training.state import Report
from minasr.training.train import held_folder, train, train_in
from minasr.utils import digest, human_time, log, plural, quiet

FIRST_ROUND, MANIFEST, LABELLING_RECORD = "first-round", "model-labelled.jsonl", "unlabelled.json"
LEAST_HUMAN_SHARE = 1 / 3  # of an epoch's audio: a few true labels are repeated, or the teacher's mistakes drown them
SCORED_CLIPS = 50  # of the validation set, on which the teacher is scored


@torch.inference_mode(False)
def train_with_teacher(request: Request) -> Generator[Report, None, None]:
    """Yields the reports of both rounds, except the first round's "end"."""
    with held_folder(request.config) as folder:
        has_begun = (stored := folder.recover()) is not None
        if stored and not stored["settings"].get("unlabelled"):
            raise different_run_error(request.config, "it had no --unlabelled")
        first_best = folder.path / FIRST_ROUND / "best" if request.config.train or "train" in request.rows else None
        if first_best and not has_begun:
            yield from _first_round(request, folder)

        with quiet():  # the rounds read these corpora too, and give their warnings
            human = _read_human_labels(request, first_best, folder)
        if not has_begun:
            _write_teachers_labels(request, human, folder)
        record = read_json(folder.path / LABELLING_RECORD)
        if has_begun and record.get("audio") not in (None, folder.on_rank_zero(partial(_audio_key, request.config))):
            raise different_run_error(request.config, "its --unlabelled has other recordings")
        facts = record["facts"]

        with closing(train_in(folder, _second_round_request(request, human, facts, folder))) as reports:
            for report in reports:
                if report.kind == "validation" and report.step == 0 < report.total_steps:
                    if problem := _teacher_problem(facts, report.metrics):
                        log.warning("This round is unlikely to help. %s", problem)
                elif report.kind == "end":
                    _add_to_summary(report.metrics, facts, folder)
                yield report


@dataclass
class HumanLabels:
    """What people have labelled. Any of the corpora may be empty."""

    train: Corpus
    valid: Corpus
    test: Corpus
    digests: Digests  # of all their audio
    first_best: Path | None  # the model that was trained on them


class Student(InitialModel):
    """Starts from the first round's best/. With no first round, its vocabulary is made to suit the teacher's labels."""

    def __init__(self, human: HumanLabels, by_model: Corpus, teacher_cer: float | None) -> None:
        self.first_best = human.first_best
        self.description = "a first round of training on people's labels alone" if human.first_best else None
        # A teacher that writes nonsense must not cost the student its alphabet.
        is_hopeless = (teacher_cer or 0) > 0.5 or not by_model
        self.vocabulary_source = human.valid if is_hopeless and human.valid else by_model

    def load(self, config: TrainConfig, corpus: Corpus, device: torch.device = CPU) -> Checkpoint:
        if not self.first_best:
            return super().load(config, self.vocabulary_source, device)
        checkpoint = self.load_copy(config, corpus, self.first_best)
        checkpoint.meta.step = None
        return adapted(checkpoint, corpus, config, device)


def _first_round(request: Request, folder: RunFolder) -> Iterator[Report]:
    log.info("The first round trains on the labelled clips alone.")
    left_out: Any = dict.fromkeys(("unlabelled", "teacher", "lm", "hotwords", "trust"))
    config = replace(request.config, **left_out, out=str(folder.path / FIRST_ROUND))
    with closing(train(replace(request, config=config, scores_test=False))) as reports:
        for report in reports:
            if report.finished:
                log.info("It is finished already.")
            elif report.kind != "end":
                yield report


def _second_round_request(request: Request, human: HumanLabels, facts: dict[str, Any], folder: RunFolder) -> Request:
    number = max((clip.corpus for clip in human.train), default=-1) + 1
    listed = open_corpus(folder.path / MANIFEST, "train", ReadOptions(precut=False)) if facts["rows"] else ()
    by_model = Corpus(clip._replace(corpus=number) for clip in listed)

    config, clips = request.config, Corpus(chain(human.train, by_model))
    if by_model and human.train:
        config = replace(config, weights=_weights(config.weights, human.train, by_model))
    elif not by_model and human.valid:  # a run of no steps still scores the model, saves it and explains itself
        config, clips = replace(config, max_steps=0, epochs=None), human.train or human.valid
    elif not by_model:
        raise UserError(f"{facts['teacher']} gave no label that can be trained on. Check that it knows the language.")
    rows = request.rows | {"train": clips}
    if human.valid and not config.valid:  # the clips that the first round held out
        rows.setdefault("valid", human.valid)
    return replace(request, config=config, rows=rows, initial=Student(human, by_model, facts["teacher_cer"]))


def _weights(given: list[float] | None, human: Corpus, by_model: Corpus) -> list[float]:
    """The share of an epoch for each of the --train corpora, and then for the teacher's labels."""
    seconds = np.bincount([clip.corpus for clip in human], human.seconds)
    human_share = max(seconds.sum() / (seconds.sum() + by_model.seconds.sum()), LEAST_HUMAN_SHARE)
    proportions = np.array(given or seconds).clip(min=1e-9)
    shares = np.append(human_share * proportions / proportions.sum(), 1 - human_share)
    return shares.round(6).clip(min=1e-6).tolist()


def _audio_key(config: TrainConfig) -> str:
    with quiet():
        return digest(audio_checksums([open_corpus(config.unlabelled, "train", config.read_options(needs_text=False))]))


def _read_human_labels(request: Request, first_best: Path | None, folder: RunFolder) -> HumanLabels:
    config, empty, world, listing = request.config, Corpus(()), folder.world, folder.listing("unusable.jsonl")
    if first_best:
        first = RunFolder(first_best.parent).stored()
        by_row = bool(first and first["state"]["split_by_row"])
        data = read_corpora(config, request.rows, listing, world, by_row, first_best.parent)
        clips, valid, test, checker = data.train, data.valid, data.test, data.checker
    else:
        checker, sources = Checker(config, listing, world=world), request.rows.get("valid", config.valid)
        clips, valid = empty, empty if sources is None else read_validation_set(sources, checker)
        test = read_test_set(config, checker)
    return HumanLabels(clips, valid, test.clips if test else empty, checker.digests, first_best)


def _write_teachers_labels(request: Request, human: HumanLabels, folder: RunFolder) -> None:
    """Write the manifest and a record of how it was made, unless they are there already."""
    config, world = replace(request.config, trust=request.config.trust or "all"), folder.world
    known = {use: corpus for use in ("valid", "test", "train") if (corpus := getattr(human, use))}
    checker = Checker(config, folder.listing("unusable-unlabelled.jsonl"), "all", world)
    checker.needs_text = False
    recordings = checker.read(config.unlabelled, "train")
    checker.enforce_limit("unlabelled", len(recordings))
    clips, held_out = labelling.without_known_audio(recordings, known, human.digests | checker.digests, world)

    # The keys change with the teacher, its options or the audio, so that stale labels are never reused.
    name = config.teacher or str(human.first_best)
    hotwords = config.hotwords and read_hotwords(config.hotwords)
    options = config.lm and digest(Path(config.lm).read_bytes()), hotwords, config.language, config.trust
    teacher_key = digest((name, ModelFiles.read(locate(name), name).contents, options, config.max_seconds))
    teacher_key += config.task or ""
    fingerprints = [corpus.fingerprint() for corpus in (clips, *known.values())]
    key = digest((teacher_key, fingerprints, audio_checksums([clips])))
    record = folder.path / LABELLING_RECORD
    if folder.on_rank_zero(lambda: record.exists() and read_json(record).get("key") == key):
        return

    log.info("Labelling %s of audio with %s.", human_time(clips.seconds.sum()), name)
    teacher = cache(partial(_load_teacher, name, request, clips, world))
    labelled = labelling.label_recordings(clips, teacher, config, teacher_key, folder)
    facts = {"teacher": name, "trust": config.trust, "seconds": float(clips.seconds.sum()), "held_out": held_out}
    is_scorable = human.valid and not any(map(is_model_labelled, human.valid))
    wer, cer = _score_teacher(teacher(), config, human.valid, world) if is_scorable else (None, None)
    teacher.cache_clear()  # which frees it, so that it and its student never need memory together

    usable, counts = _filter_labels(labelled, config, human, cer)
    facts |= {"teacher_wer": wer, "teacher_cer": cer} | counts
    manifest = json_lines(corpus_row(clip, {"labelled_by": "model", "teacher": name}) for clip in usable)
    folder.on_rank_zero(lambda: write_atomically(folder.path / MANIFEST, manifest))
    folder.write(
        LABELLING_RECORD, {"key": key, "audio": folder.on_rank_zero(partial(_audio_key, config)), "facts": facts}
    )
    folder.discard_journal("Labelling")


def _filter_labels(
    labelled: list[Clip], config: TrainConfig, human: HumanLabels, teacher_cer: float | None
) -> tuple[list[Clip], dict[str, float]]:
    """The rows that pass --trust and that the student can train on, and how many did and did not."""
    usable = kept = labelling.trusted(labelled, config.trust or "")
    if kept:
        student = Student(human, Corpus(kept), teacher_cer).load_copy(config, Corpus(kept))
        usable = [clip for clip in kept if not label_problem(student, clip, config.max_seconds)]
    seconds = sum(clip.seconds or 0 for clip in usable)
    distrusted, unspellable = len(labelled) - len(kept), len(kept) - len(usable)
    log.info(
        "Of the teacher's %s, %d are kept (%s); %d are not trusted, and the student cannot train on %d.",
        *(plural(len(labelled), "label"), len(usable), human_time(seconds), distrusted, unspellable),
    )
    return usable, {"rows": len(usable), "rows_seconds": seconds, "distrusted": distrusted, "unspellable": unspellable}


def _load_teacher(name: str, request: Request, clips: Corpus, world: World) -> Recognizer:
    """In a low precision, unless the run asks for float32."""
    config, device = request.config, world.device
    with quiet():
        checkpoint = load_trained(name)

    # When a model teaches itself, the output of its frozen layers on whole clips serves the second round too.
    whole_seconds = clips.seconds[clips.seconds <= labelling.LONGEST_WHOLE_CLIP].sum()
    if not config.teacher and whole_seconds > clips.seconds.sum() / 2:
        first = read_json(Path(name).with_name("settings.json"))
        config = replace(config, **{setting: first[setting] for setting in ("train_layers", "augment", "packing")})
        checkpoint.model.to(device)
        if frozen := cache_frozen_layers(checkpoint, config, clips.seconds.sum(), world, request.activations):
            return Recognizer(frozen.attach(checkpoint, low_precision=True), device, fast=config.fast)

    with quiet():
        precision = devices.training_precision(config.precision, device)
        if device.type == "cpu" and config.precision == "auto" and config.fast:
            precision = frozen_precision(checkpoint.model)
        precision = devices.inference_precision(precision, device)
    return Recognizer(checkpoint, device, precision, config.fast, in_place=True)


def _score_teacher(teacher: Recognizer, config: TrainConfig, valid: Corpus, world: World) -> tuple[float, float]:
    clips, options = valid.sample(SCORED_CLIPS), labelling.teacher_options(teacher, config)
    result = score_corpus(teacher, clips, options, config.normalizer, 1.0, world, warn=False)
    rates = 100 * result.capped_wer, 100 * result.capped_cer
    log.info("On %s, the teacher's WER is %.1f%% and its CER %.1f%%.", plural(len(clips), "validation clip"), *rates)
    return result.capped_wer, result.capped_cer


def _teacher_problem(facts: dict[str, Any], first_validation: dict[str, Any]) -> str | None:
    """Why the teacher's labels are unlikely to help, or None."""
    if not facts["rows"]:
        return "The teacher gave no label that could be trained on. Check that it knows this language."
    teacher, student = facts["teacher_wer"], first_validation.get("capped_wer")
    if teacher is not None and student is not None and teacher > student - 0.02:
        return (
            f"The teacher is no better than its student: on validation their WERs are {teacher:.1%} and {student:.1%}. "
            "Name a stronger --teacher, or give it a language model with --lm."
        )
    return None


def _add_to_summary(summary: dict[str, Any], facts: dict[str, Any], folder: RunFolder) -> None:
    best = summary["best"]
    summary["unlabelled"] = facts | {"helped": bool(best["step"]) and best.get("clear_gain", True)}
    if not best["step"]:
        summary["likely_cause"] = _teacher_problem(facts, summary["first"]) or summary["likely_cause"]
    folder.write("summary.json", summary)
