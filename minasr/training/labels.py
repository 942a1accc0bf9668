"""Restyle a corpus's labels for a model that has a style of its own. It is paid for once, and kept in the run."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from minasr import devices
from minasr.config import TrainConfig
from minasr.data import audio
from minasr.data.corpus import Corpus
from minasr.data.sampler import one_clip_each
from minasr.decoding.recognizer import Recognizer
from minasr.distributed import World
from minasr.files import FORMAT_VERSION, json_lines, write_atomically, writing_to
from minasr.models.checkpoint import Checkpoint
from minasr.models.family import UNKNOWN_LANGUAGE
from minasr.options import DecodeOptions
from minasr.records import Clip, Recording
from minasr.text.labels import foreign_style, looks_english, restyle, restyle_together, style_of
from minasr.training.corpora import Data
from minasr.training.frozen_layers import FrozenLayers
from minasr.training.journal import Part, discard, work_through
from minasr.utils import digest, human_time, log

WINDOWS_IN_A_PART = 200  # of the work; without packing, a window is one clip


def stored_labels(path: Path, key: str, count: int) -> list[str] | None:
    """None if there are none for this key, or if their file is damaged."""
    with suppress(OSError, ValueError, KeyError), open(path, encoding="utf-8", newline="\n") as file:
        header, *rows = map(json.loads, file)
        if header["key"] == key and len(rows) == count:
            return [row["text"] for row in rows]
    return None


def restyled(
    data: Data,
    checkpoint: Checkpoint,
    config: TrainConfig,
    world: World,
    path: Path,
    frozen: FrozenLayers | None,
    error_rate: Callable[[], float],
) -> Data:
    """The data with new labels, if it needs them. References for scoring stay as the corpus has them."""
    if not checkpoint.family.has_own_style(checkpoint):
        return data
    clips = [*data.train, *data.loss_clips]
    # A model that has learnt from labels in some style keeps to it. Once labels are stored, they are the run's.
    learnt = None if world.on_rank_zero(path.exists) else checkpoint.meta.label_style
    foreign = _in_foreign_style(clips, data, learnt) if config.restyle and not checkpoint.meta.orthography else []
    if foreign:
        key = f"{config.init}, {config.language}, {config.task}, {data.fingerprint}, {len(data.train)} usable"
        key += ", packed" if config.packing else ""
        labels = world.on_rank_zero(lambda: stored_labels(path, key, len(clips)))
        if labels is None:
            labels, journal = [clip.text for clip in clips], path.with_name(".restyling")
            chosen = Corpus(clips[index] for index in foreign)
            if (
                checkpoint.meta.label_language == "en"
                or looks_english(labels[:2000])
                or error_rate() < UNKNOWN_LANGUAGE
            ):
                model = frozen.within(checkpoint, always_rough=True) if frozen else checkpoint
                new_labels = _from_transcripts(chosen, model, config, world, journal, key)
            else:
                log.info("The model barely knows this language, so its case and punctuation are not copied.")
                new_labels = [restyle(clip.text, "") if clip.text.isupper() else clip.text for clip in chosen]
            for index, label in zip(foreign, new_labels, strict=True):
                labels[index] = label
            world.on_rank_zero(lambda: _store(path, key, clips, labels, journal))
        if labels[foreign[0]] != clips[foreign[0]].text:
            log.info("For example: %r -> %r", clips[foreign[0]].text[:100], labels[foreign[0]][:100])
        clips = [clip._replace(text=label) for clip, label in zip(clips, labels, strict=True)]
        data = replace(data, train=Corpus(clips[: len(data.train)]), loss_clips=Corpus(clips[len(data.train) :]))
    texts = [clip.text for clip in data.train.sample(2000) if clip.text]
    return replace(data, label_style=style_of(texts, checkpoint.meta.orthography.letters))


def _in_foreign_style(clips: list[Clip], data: Data, learnt_style: str | None) -> list[int]:
    """The indices of the clips to restyle. People's labels and a teacher's are judged apart."""

    def is_teachers(clip: Clip) -> bool:
        return data.teacher is not None and clip.corpus == data.teacher.corpus

    sample, foreign = list(data.train.sample(2000)), []
    for by_teacher, whose in ((False, "The labels"), (True, "The teacher's labels")):
        texts = [clip.text for clip in sample if clip.text and is_teachers(clip) == by_teacher]
        if (style := foreign_style(texts)) and style_of(texts) != learnt_style:
            log.info("%s are %s, which is not how this model writes and would make it worse.", whose, style)
            foreign += [index for index, clip in enumerate(clips) if is_teachers(clip) == by_teacher]
    return foreign


def _store(path: Path, key: str, clips: list[Clip], labels: list[str], journal: Path) -> None:
    rows = [{"audio": clip.audio, "text": label} for clip, label in zip(clips, labels, strict=True)]
    with writing_to(path.parent):
        write_atomically(path, json_lines([{"format": FORMAT_VERSION, "key": key}, *rows]))
    discard(journal)


def _from_transcripts(
    clips: Corpus, checkpoint: Checkpoint, config: TrainConfig, world: World, journal: Path, key: str
) -> list[str]:
    length, began = human_time(clips.seconds.sum()), time.perf_counter()
    log.info("Restyling them takes one pass of decoding over %s of audio; --no-restyle turns it off.", length)
    precision = "fp32" if world.device.type == "cpu" else devices.training_precision(config.precision, world.device)
    asr = Recognizer(checkpoint, world.device, precision, config.fast)
    # Decoding a window of several clips takes little longer than decoding one of them.
    plan = (
        asr.family.packer(checkpoint, clips)(np.arange(len(clips)), None)
        if config.packing
        else one_clip_each(clips.seconds)
    )
    windows = [window.tolist() for window in plan.clips]

    def stream(window: list[int]) -> Iterator[np.ndarray]:
        for index in window:
            with suppress(audio.AudioError):  # training names the clip when it meets it
                yield from audio.stream(clips[index])

    def restyle_some(some: list[list[int]]) -> list[tuple[int, str]]:
        languages = [asr.family.label_language(checkpoint, clips[window[0]]) for window in some]
        recordings = [
            Recording(partial(stream, window), clips.seconds[window].sum(), language)
            for window, language in zip(some, languages, strict=True)
        ]
        labelled: list[tuple[int, str]] = []
        for number, transcript in asr.decode(recordings, DecodeOptions(), None):
            texts = [clips[index].text for index in some[number]]
            labels = (
                restyle_together(texts, transcript.text) if config.packing else [restyle(texts[0], transcript.text)]
            )
            labelled += zip(some[number], labels, strict=True)
        return labelled

    parts = []
    for first in range(0, len(windows), WINDOWS_IN_A_PART):
        some = windows[first : first + WINDOWS_IN_A_PART]
        seconds = sum(clips.seconds[window].sum() for window in some)
        parts.append(Part(digest((key, some)), seconds, partial(restyle_some, some)))
    labels = dict(pair for result in work_through(parts, journal, world, "Restyling") for pair in result)
    log.info(
        "Restyling took %s. The labels are kept in the run's labels.jsonl.", human_time(time.perf_counter() - began)
    )
    return [labels[index] for index in range(len(clips))]
