"""`--unlabelled`: before a run's own steps, a first round on people's labels, and then a teacher's labels for the rest.

The run itself is the second round. Its step 0 is the model from before it, which stays best/ unless it is beaten.
Kahn et al., 2020, "Self-Training for End-to-End Speech Recognition".
"""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minasr import devices
from minasr.config import TrainConfig
from minasr.core.hf_files import ModelFiles
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import open_corpus
from minasr.decoding.recognizer import Recognizer
from minasr.distributed import World
from minasr.fast.training import frozen_precision
from minasr.files import json_lines, read_json, write_atomically, writing_to
from minasr.models.checkpoint import Checkpoint
from minasr.models.frozen import OutputCache
from minasr.models.loading import adapted, load_trained
from minasr.models.locating import locate
from minasr.options import ReadOptions
from minasr.scoring.evaluation import score_corpus
from minasr.training.checksums import checksums_of
from minasr.training.corpora import Checker, ModelLabels, label_problem, read_corpora, read_test_set
from minasr.training.costs import is_finished
from minasr.training.folder import RunFolder
from minasr.training.frozen_layers import frozen_layers, output_cache
from minasr.training.journal import discard
from minasr.training.known_audio import without_known_audio
from minasr.training.model_labels import LONGEST_WHOLE_CLIP, label_recordings, manifest_line, teacher_options, trusted
from minasr.training.origin import FromInit
from minasr.training.state import Report
from minasr.utils import digest, human_time, log, plural, quiet

FIRST_ROUND, MANIFEST, ACCOUNT = "first-round", "model-labelled.jsonl", "unlabelled.json"
LEAST_HUMAN_SHARE = 1 / 3  # of an epoch's audio: a few true labels are repeated, or the teacher's mistakes drown them
DEFAULT_TRUST = "all"
SCORED_CLIPS = 50  # of the validation set, on which the teacher is scored


class SecondRound(NamedTuple):
    config: TrainConfig
    rows: dict[str, Any]  # in place of the config's corpora
    origin: FromInit
    labels: ModelLabels


class Student(FromInit):
    """Starts from the first round's best/. With no first round, its vocabulary is made to suit `vocabulary_source`."""

    def __init__(self, first_round: Path | None, vocabulary_source: Corpus, outputs: OutputCache | None = None) -> None:
        self.first_round, self.vocabulary_source = first_round, vocabulary_source
        self.outputs = outputs  # the first round's, which last as long as they are held

    def start(self, config: TrainConfig, corpus: Corpus, world: World) -> Checkpoint:
        if not self.first_round:
            return super().start(config, self.vocabulary_source, world)
        checkpoint = self.best(self.first_round, config, corpus)
        checkpoint.meta.step = None
        return adapted(checkpoint, corpus, config, world)

    def start_again(self, config: TrainConfig, corpus: Corpus) -> Checkpoint:
        with quiet():
            return self.start(config, corpus, World())


def second_round(
    asked: TrainConfig,
    rows: dict[str, Any],
    world: World,
    folder: RunFolder,
    has_begun: bool,
    train: Callable[..., Generator[Report, None, None]],
) -> Generator[Report, None, SecondRound]:
    """Yields the first round's reports, but for its last."""
    supervised: Any = dict.fromkeys(("unlabelled", "teacher", "lm", "hotwords", "trust"))
    first_config = replace(asked, **supervised, out=str(folder.path / FIRST_ROUND), test=None)
    has_labels = bool(asked.train) or "train" in rows
    first_best = folder.path / FIRST_ROUND / "best" if has_labels else None
    outputs = output_cache(asked)  # held here, so that it outlasts the first round
    if has_labels and not has_begun:
        log.info("The first round trains on the labelled clips alone.")
        with closing(train(first_config, **rows)) as reports:
            for report in reports:
                if report.kind == "start" and is_finished(report):
                    log.info("It is finished already.")
                elif report.kind != "end":
                    yield report

    with quiet():  # all that there is to say of these is said when they are read for training
        human, held_out, digests = _labelled_by_people(asked, rows, world, has_labels)
    if not has_begun:
        _label(asked, folder, world, first_best, human, held_out, digests)
    facts = read_json(folder.path / ACCOUNT)["facts"]

    number = max((clip.corpus for clip in human), default=-1) + 1
    listed = open_corpus(folder.path / MANIFEST, "train", ReadOptions(precut=False)) if facts["rows"] else ()
    by_model = Corpus(clip._replace(corpus=number) for clip in listed)
    rows = {"train": Corpus(chain(human, by_model))} | ({"valid": held_out["valid"]} if "valid" in held_out else {})
    if not len(by_model):
        if "valid" not in held_out:
            raise UserError(
                f"{facts['teacher']} gave no label that can be trained on. Check that it knows the language."
            )
        rows["train"], asked = human if has_labels else held_out["valid"], replace(asked, max_steps=0, epochs=None)
    elif has_labels:
        asked = replace(asked, weights=_weights(asked, human, by_model))
    student = Student(first_best, _vocabulary_source(by_model, held_out, facts), outputs)
    labels = ModelLabels(number, "valid" not in held_out, facts, nothing_to_train_on=not (has_labels or len(by_model)))
    return SecondRound(asked, rows, student, labels)


def _labelled_by_people(
    config: TrainConfig, rows: dict[str, Any], world: World, has_labels: bool
) -> tuple[Corpus, dict[str, Corpus], dict[Any, bytes]]:
    """The training clips; the "valid" and "test" clips, where there are any; and the digests of them all."""
    if has_labels:
        data = read_corpora(config, rows, None, world)
        human, held_out, checker, test = data.train, {"valid": data.valid}, data.checker, data.test
    else:
        human, checker = Corpus(()), Checker(config, None, world=world)
        valid = rows.get("valid", config.valid)
        held_out = {} if valid is None else {"valid": checker.read(valid, "valid")}
        test = read_test_set(config, checker)
    return human, held_out | ({"test": test.clips} if test else {}), checker.digests


def _weights(config: TrainConfig, human: Corpus, by_model: Corpus) -> list[float]:
    seconds = np.bincount([clip.corpus for clip in human], human.seconds)
    share = max(seconds.sum() / (seconds.sum() + by_model.seconds.sum()), LEAST_HUMAN_SHARE)
    own = np.array(config.weights or seconds).clip(min=1e-9)
    return [*(share * own / own.sum()).round(6).clip(min=1e-6).tolist(), max(round(float(1 - share), 6), 1e-6)]


def _vocabulary_source(by_model: Corpus, held_out: dict[str, Corpus], facts: dict[str, Any]) -> Corpus:
    """A teacher that writes nonsense must not cost the student its alphabet."""
    is_hopeless = (facts["teacher_cer"] or 0) > 0.5 or not len(by_model)
    return held_out["valid"] if is_hopeless and "valid" in held_out else by_model


def _label(
    config: TrainConfig,
    folder: RunFolder,
    world: World,
    first_best: Path | None,
    human: Corpus,
    held_out: dict[str, Corpus],
    digests: dict[Any, bytes],
) -> None:
    """Write the manifest and its account, unless they are there already."""
    config = replace(config, trust=config.trust or DEFAULT_TRUST)
    checker = Checker(config, folder.path / "unusable-unlabelled.jsonl" if world.rank == 0 else None, "all", world)
    checker.needs_text = False
    clips = checker.read(config.unlabelled, "train")
    checker.enforce_limit("unlabelled", len(clips))
    name, digests = config.teacher or str(first_best), digests | checker.digests
    known = held_out | {"train": human}
    clips, left_out = without_known_audio(clips, known, digests, world)

    settings = config.lm and digest(Path(config.lm).read_bytes()), config.hotwords, config.language, config.trust
    key = digest((name, ModelFiles.read(locate(name), name).contents, settings, config.max_seconds))
    whole_key = digest(
        (key, clips.fingerprint(), checksums_of([clips]), [each.fingerprint() for each in known.values()])
    )
    account = folder.path / ACCOUNT
    if world.on_rank_zero(lambda: account.exists() and read_json(account).get("key") == whole_key):
        return

    teacher = cache(partial(_teacher, name, config, world, first_best, clips))
    facts: dict[str, Any] = {"teacher": name, "trust": config.trust, "seconds": float(clips.seconds.sum())}
    log.info("Labelling %s of audio with %s.", human_time(facts["seconds"]), name)
    labelled = label_recordings(clips, teacher, config, key, folder.path / ".labelling", world)
    facts |= _teacher_scores(teacher(), config, held_out.get("valid"), world)
    teacher.cache_clear()  # which frees it

    kept = trusted(labelled, config.trust or "")
    with quiet():
        student = Student(first_best, _vocabulary_source(Corpus(kept), held_out, facts)) if kept else None
        checkpoint = student.start(config, Corpus(kept), World()) if student else None
    usable = [clip for clip in kept if checkpoint and not label_problem(checkpoint, clip, config.max_seconds)]
    facts |= {"rows": len(usable), "rows_seconds": sum(clip.seconds or 0 for clip in usable)}
    facts |= {"distrusted": len(labelled) - len(kept), "unspellable": len(kept) - len(usable)}
    facts["held_out"] = left_out
    log.info(
        "Of the teacher's %s, %d are kept (%s); %d are not trusted, and the student cannot train on %d.",
        *(
            plural(len(labelled), "label"),
            len(usable),
            human_time(facts["rows_seconds"]),
            facts["distrusted"],
            facts["unspellable"],
        ),
    )

    def store() -> None:
        with writing_to(folder.path):
            write_atomically(folder.path / MANIFEST, json_lines(manifest_line(clip, name) for clip in usable))
        folder.write(ACCOUNT, {"key": whole_key, "facts": facts})
        discard(folder.path / ".labelling")

    world.on_rank_zero(store)


def _teacher(name: str, config: TrainConfig, world: World, first_best: Path | None, clips: Corpus) -> Recognizer:
    """In a low precision, unless the run asks for float32."""
    device = world.device
    mostly_whole = clips.seconds[clips.seconds <= LONGEST_WHOLE_CLIP].sum() > clips.seconds.sum() / 2
    if first_best and not config.teacher and mostly_whole:  # its frozen layers' outputs serve the second round too
        with quiet():
            checkpoint = load_trained(first_best)
        first = read_json(first_best.with_name("settings.json"))
        first_config = replace(config, **{name: first[name] for name in ("train_layers", "augment", "packing")})
        checkpoint.model.to(device)
        if frozen := frozen_layers(checkpoint, first_config, float(clips.seconds.sum()), device):
            return Recognizer(frozen.within(checkpoint, always_rough=True), device, fast=config.fast)
    precision = devices.training_precision(config.precision, device)
    with quiet():
        checkpoint = load_trained(name)
        if device.type == "cpu" and config.precision == "auto" and config.fast:
            precision = frozen_precision(checkpoint.model)
        precision = devices.inference_precision(precision, device)
    return Recognizer(checkpoint, device, precision, config.fast, in_place=True)


def _teacher_scores(teacher: Recognizer, config: TrainConfig, valid: Corpus | None, world: World) -> dict[str, Any]:
    if valid is None:
        return {"teacher_wer": None, "teacher_cer": None}
    clips, options = valid.sample(SCORED_CLIPS), teacher_options(teacher, config)
    result = score_corpus(teacher, clips, options, config.normalizer, 1.0, world, warn=False)
    rates = 100 * result.capped_wer, 100 * result.capped_cer
    log.info("On %s, the teacher's WER is %.1f%% and its CER %.1f%%.", plural(len(clips), "validation clip"), *rates)
    return {"teacher_wer": result.capped_wer, "teacher_cer": result.capped_cer}
