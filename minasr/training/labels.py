"""Restyle a corpus's labels for a model that has a style of its own. It is paid for once, and kept in the run."""

import json
from dataclasses import replace
from pathlib import Path

from minasr.config import TrainConfig
from minasr.data.checks import identity
from minasr.data.corpus import Corpus
from minasr.distributed import World
from minasr.evaluation import score_corpus
from minasr.families.checkpoint import Checkpoint
from minasr.recognizer import Recognizer
from minasr.text.restyle import foreign_style, restyle
from minasr.training.corpora import Data
from minasr.training.run_folder import writing_to
from minasr.types import DecodeOptions
from minasr.utils import FORMAT_VERSION, human_time, json_lines, log, write_atomically


def stored_labels(path: Path, key: str) -> list[str] | None:
    if not path.exists():
        return None
    with open(path, encoding="utf-8", newline="\n") as file:
        header, *rows = map(json.loads, file)
    return [row["text"] for row in rows] if header["key"] == key else None


def restyled(data: Data, checkpoint: Checkpoint, config: TrainConfig, world: World, path: Path) -> Data:
    """The data with new labels, if it needs them. References for scoring stay as the corpus has them."""
    style = foreign_style([clip.text for clip in data.train.sample(2000)])
    if not style:
        return data
    log.info("The labels are %s, which is not how this model writes and would make it worse.", style)
    clips = [*data.train, *data.loss_clips]
    key = f"{config.init}, {config.language}, {config.task}, {data.fingerprint}, {len(data.train)} usable"
    labels = world.on_rank_zero(lambda: stored_labels(path, key))
    if labels is None:
        length = human_time(data.train.seconds.sum())
        log.info("Restyling them takes one pass of decoding over %s of audio; --no-restyle turns it off.", length)
        asr, options = Recognizer(checkpoint, world.device, fast=config.fast), DecodeOptions(language=config.language)
        decoded = score_corpus(asr, Corpus(clips), options, "none", 1.0, world, warn=False)
        transcripts = {identity(row.clip): row.hypothesis for row in decoded.rows}
        labels = [restyle(clip.text, transcripts.get(identity(clip), "")) for clip in clips]
        log.info("Restyling took %s. The labels are kept in %s.", human_time(decoded.decode_seconds), path)
        rows = [{"audio": clip.audio, "text": label} for clip, label in zip(clips, labels, strict=True)]
        if world.rank == 0:
            with writing_to(path.parent):
                write_atomically(path, json_lines([{"format": FORMAT_VERSION, "key": key}, *rows]))
    log.info("For example: %r -> %r", clips[0].text[:100], labels[0][:100])
    relabelled = [clip._replace(text=label) for clip, label in zip(clips, labels, strict=True)]
    return replace(data, train=Corpus(relabelled[: len(data.train)]), loss_clips=Corpus(relabelled[len(data.train) :]))
