"""Restyling gives a corpus's labels the case and punctuation that the model writes. The run stores the result."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from minasr import devices
from minasr.config import TrainConfig
from minasr.data import audio
from minasr.data.checks import is_model_labelled
from minasr.data.corpus import Corpus
from minasr.decoding.recognizer import Recognizer
from minasr.files import FORMAT_VERSION, json_lines, read_json_lines, write_atomically
from minasr.models.checkpoint import Checkpoint
from minasr.models.family import UNKNOWN_LANGUAGE
from minasr.options import DecodeOptions
from minasr.records import Clip, Recording
from minasr.text.labels import foreign_style, looks_english, restyle, restyle_together, style_of
from minasr.training.activation_cache import CachedLayers
from minasr.training.corpora import Data
from minasr.training.folder import Part, RunFolder
from minasr.utils import digest, human_time, log, plural

LABELS = "labels.jsonl"
WINDOWS_IN_A_PART = 200  # the work is stored after each part. Without packing, a window is one clip


def restyled(
    data: Data,
    checkpoint: Checkpoint,
    config: TrainConfig,
    folder: RunFolder,
    frozen: CachedLayers | None,
    error_rate: Callable[[], float],
) -> Data:
    """The data with new labels, if it needs them. References for scoring stay as the corpus has them."""
    if not checkpoint.has_own_style:
        return data
    clips, path = [*data.train, *data.loss_clips], folder.path / LABELS
    # A model that has learnt from labels in some style keeps to it. A run that has stored labels keeps to those.
    learnt_style = None if folder.on_rank_zero(path.exists) else checkpoint.meta.label_style
    may_restyle = config.restyle and not checkpoint.meta.orthography
    if may_restyle and (foreign := _in_foreign_style(clips, len(data.train), learnt_style)):
        key = f"{config.init}, {config.language}, {config.task}, {data.fingerprint}, {len(data.train)} usable"
        key += ", packed" if config.packing else ""
        labels = folder.on_rank_zero(lambda: _stored_labels(path, key, len(clips)))
        if labels is None:
            labels, chosen = [clip.text for clip in clips], Corpus(clips[index] for index in foreign)
            is_english = checkpoint.meta.label_language == "en" or looks_english(labels[:2000])
            if is_english or error_rate() < UNKNOWN_LANGUAGE:
                model = frozen.attach(checkpoint, low_precision=True) if frozen else checkpoint
                new_labels = _from_transcripts(chosen, model, config, folder, key)
            else:
                log.info("The model barely knows this language, so its case and punctuation are not copied.")
                new_labels = [restyle(clip.text, "") if clip.text.isupper() else clip.text for clip in chosen]
            for index, label in zip(foreign, new_labels, strict=True):
                labels[index] = label
            _store_labels(folder, key, clips, labels)
        if labels[foreign[0]] != clips[foreign[0]].text:
            log.info("For example: %r -> %r", clips[foreign[0]].text[:100], labels[foreign[0]][:100])
        clips = [clip._replace(text=label) for clip, label in zip(clips, labels, strict=True)]
        data = replace(data, train=Corpus(clips[: len(data.train)]), loss_clips=Corpus(clips[len(data.train) :]))
    texts = [clip.text for clip in data.train.sample(2000) if clip.text]
    return replace(data, label_style=style_of(texts, checkpoint.meta.orthography.letters))


def _in_foreign_style(clips: list[Clip], train_count: int, learnt_style: str | None) -> list[int]:
    """The indices of the clips to restyle. Each corpus is judged alone, and people's labels apart from a model's."""
    groups = defaultdict(list)
    for index, clip in enumerate(clips):
        groups[index < train_count, clip.corpus, is_model_labelled(clip)].append(index)
    foreign = []
    for (is_trained_on, _, by_model), indices in groups.items():
        texts = [clips[index].text for index in indices[:: len(indices) // 2000 + 1] if clips[index].text]
        if (style := foreign_style(texts)) and style_of(texts) != learnt_style:
            foreign += indices
            if is_trained_on:
                whose = "The teacher's labels" if by_model else f"The labels of {plural(len(indices), 'clip')}"
                log.info("%s are %s, which is not how this model writes and would make it worse.", whose, style)
    return sorted(foreign) if min(foreign, default=train_count) < train_count else []  # not for the logged loss alone


def _store_labels(folder: RunFolder, key: str, clips: list[Clip], labels: list[str]) -> None:
    header = {"format": FORMAT_VERSION, "key": key}
    rows = [{"audio": clip.audio, "text": label} for clip, label in zip(clips, labels, strict=True)]
    folder.on_rank_zero(lambda: write_atomically(folder.path / LABELS, json_lines([header, *rows])))
    folder.discard_journal("Restyling")


def _stored_labels(path: Path, key: str, count: int) -> list[str] | None:
    """None if there are none for this key, or if their file is damaged."""
    header, *rows = read_json_lines(path) or [{}]
    return [row["text"] for row in rows] if header.get("key") == key and len(rows) == count else None


def _from_transcripts(
    clips: Corpus, checkpoint: Checkpoint, config: TrainConfig, folder: RunFolder, key: str
) -> list[str]:
    """Each clip's own words, with the case and punctuation of the model's transcript of it."""
    length, began, device = human_time(clips.seconds.sum()), time.perf_counter(), folder.world.device
    log.info("Restyling them takes one pass of decoding over %s of audio; --no-restyle turns it off.", length)
    precision = "fp32" if device.type == "cpu" else devices.training_precision(config.precision, device)
    asr, examples = Recognizer(checkpoint, device, precision, config.fast), checkpoint.family.examples(checkpoint)
    windows = [[index] for index in range(len(clips))]
    if config.packing:  # decoding a window of several clips takes little longer than decoding one of them
        windows = [window.tolist() for window in examples.packer(clips)(np.arange(len(clips)), None).clips]

    def stream(window: list[int]) -> Iterator[np.ndarray]:
        for index in window:
            with suppress(audio.AudioError):  # training names the clip when it meets it
                yield from audio.stream(clips[index])

    def restyle_some(some: list[list[int]]) -> list[tuple[int, str]]:
        recordings = [
            Recording(partial(stream, window), clips.seconds[window].sum(), examples.language(clips[window[0]]))
            for window in some
        ]
        labelled: list[tuple[int, str]] = []
        for number, transcript in asr.decode(recordings, DecodeOptions(guards=False), None):
            texts = [clips[index].text for index in some[number]]
            new = restyle_together(texts, transcript.text) if config.packing else [restyle(texts[0], transcript.text)]
            labelled += zip(some[number], new, strict=True)
        return labelled

    parts = []
    for first in range(0, len(windows), WINDOWS_IN_A_PART):
        some = windows[first : first + WINDOWS_IN_A_PART]
        seconds = sum(clips.seconds[window].sum() for window in some)
        parts.append(Part(digest((key, some)), seconds, partial(restyle_some, some)))
    labels = dict(pair for result in folder.work_through(parts, "Restyling") for pair in result)
    log.info("Restyling took %s. The labels are kept in the run's %s.", human_time(time.perf_counter() - began), LABELS)
    return [labels[index] for index in range(len(clips))]
