"""Restyle a corpus's labels for a model that has a style of its own. It is paid for once, and kept in the run."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from minasr.config import TrainConfig
from minasr.corpus import audio
from minasr.corpus.checks import identity
from minasr.corpus.corpus import Corpus
from minasr.corpus.restyle import foreign_style, restyle, restyle_together
from minasr.distributed import World
from minasr.families.checkpoint import Checkpoint
from minasr.records import DecodeOptions, Recording
from minasr.run.corpora import Data
from minasr.run.folder import writing_to
from minasr.scoring.evaluation import score_corpus
from minasr.transcribe.recognizer import Recognizer
from minasr.utils import FORMAT_VERSION, human_time, json_lines, log, write_atomically


def stored_labels(path: Path, key: str, count: int) -> list[str] | None:
    """None if there are none for this key, or if their file is damaged."""
    with suppress(OSError, ValueError, KeyError), open(path, encoding="utf-8", newline="\n") as file:
        header, *rows = map(json.loads, file)
        if header["key"] == key and len(rows) == count:
            return [row["text"] for row in rows]
    return None


def restyled(data: Data, checkpoint: Checkpoint, config: TrainConfig, world: World, path: Path) -> Data:
    """The data with new labels, if it needs them. References for scoring stay as the corpus has them."""
    style = foreign_style([clip.text for clip in data.train.sample(2000) if clip.text])
    if not (style and config.restyle and checkpoint.family.has_own_style):
        return data
    log.info("The labels are %s, which is not how this model writes and would make it worse.", style)
    clips = [*data.train, *data.loss_clips]
    key = f"{config.init}, {config.language}, {config.task}, {data.fingerprint}, {len(data.train)} usable"
    key += ", packed" if config.packing else ""
    labels = world.on_rank_zero(lambda: stored_labels(path, key, len(clips)))
    if labels is None:
        length = human_time(data.train.seconds.sum())
        log.info("Restyling them takes one pass of decoding over %s of audio; --no-restyle turns it off.", length)
        asr, options = Recognizer(checkpoint, world.device, fast=config.fast), DecodeOptions(language=config.language)
        corpus, began = Corpus(clips), time.perf_counter()
        if config.packing:
            labels = _restyle_in_windows(corpus, asr, world)
        else:
            decoded = score_corpus(asr, corpus, options, "none", 1.0, world, warn=False)
            transcripts = {identity(row.clip): row.hypothesis for row in decoded.rows}
            labels = [restyle(clip.text, transcripts.get(identity(clip), "")) for clip in clips]
        log.info("Restyling took %s. The labels are kept in %s.", human_time(time.perf_counter() - began), path)
        rows = [{"audio": clip.audio, "text": label} for clip, label in zip(clips, labels, strict=True)]
        if world.rank == 0:
            with writing_to(path.parent):
                write_atomically(path, json_lines([{"format": FORMAT_VERSION, "key": key}, *rows]))
    log.info("For example: %r -> %r", clips[0].text[:100], labels[0][:100])
    relabelled = [clip._replace(text=label) for clip, label in zip(clips, labels, strict=True)]
    return replace(data, train=Corpus(relabelled[: len(data.train)]), loss_clips=Corpus(relabelled[len(data.train) :]))


def _restyle_in_windows(clips: Corpus, asr: Recognizer, world: World) -> list[str]:
    """Decoding a window of several clips takes little longer than decoding one of them."""
    windows = asr.family.packer(asr.checkpoint, clips)(np.arange(len(clips)), None).clips
    mine = [windows[number].tolist() for number in range(world.rank, len(windows), world.size)]

    def stream(window: list[int]) -> Iterator[np.ndarray]:
        for index in window:
            with suppress(audio.AudioError):  # training names the clip when it meets it
                yield from audio.stream(clips[index])

    recordings = [
        Recording(
            partial(stream, window),
            clips.seconds[window].sum(),
            asr.family.label_language(asr.checkpoint, clips[window[0]]),
        )
        for window in mine
    ]
    labelled: list[tuple[int, str]] = []
    for number, transcript in asr.decode(recordings, DecodeOptions(), "Restyling"):
        texts = [clips[index].text for index in mine[number]]
        labelled += zip(mine[number], restyle_together(texts, transcript.text), strict=True)
    return [label for _, label in sorted(pair for share in world.gather(labelled) for pair in share)]
