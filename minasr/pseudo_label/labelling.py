"""A teacher labels recordings. A short clip gets one label, and a long recording is cut into rows at its pauses."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from minasr.align import rows as long_rows
from minasr.config import TrainConfig
from minasr.core.text import basic
from minasr.core.types import SAMPLE_RATE
from minasr.core.wer import count_errors
from minasr.data import audio, leaks
from minasr.data.checks import Digests, identity
from minasr.data.corpus import Corpus
from minasr.decoding.recognizer import SORTED_TOGETHER, Recognizer
from minasr.decoding.recordings import recording_of
from minasr.distributed import World
from minasr.options import DecodeOptions
from minasr.records import Clip, Recording, Spans
from minasr.text.repetition import is_runaway
from minasr.training.folder import Part, RunFolder
from minasr.utils import digest, log, plural

CLIPS_IN_A_PART = 32
LONGEST_WHOLE_CLIP = long_rows.MAX_SECONDS  # any longer one is cut into rows
CONFIDENT_SHARE = 0.7  # of the rows, for --trust confident. It is a share, since a weak model is sure of nothing.
MOST_DISAGREEMENT = 0.1  # for --trust consistent: the share of characters that a change of speed may alter
SHORTEST_GAP = 1.0  # seconds between two labelled stretches, for what lies there to be worth labelling
Row = dict[str, Any]  # `start`, `end`, `text`, `score` and perhaps `language` and `disagreement`


def without_known_audio(
    clips: Corpus, known: dict[str, Corpus], digests: Digests, world: World
) -> tuple[Corpus, list[str]]:
    """The audio that is in no `known` corpus, and the names of the clips that had validation or test audio.

    A short clip or a copy is left out whole. A long recording loses only the stretches that are known.
    """
    shared, names = dict[int, Spans](), []
    for use, corpus in known.items():
        if found := world.on_rank_zero(partial(leaks.overlaps, clips, corpus, digests)):
            shared |= {index: shared.get(index, []) + stretches for index, stretches in found}
            places = [clips[index].where for index, _ in found]
            names += [] if use == "train" else places
            count, first = plural(len(found), "unlabelled clip"), "; ".join(places[:3])
            log.info("Leaving out the audio of %s that --%s has too, such as %s.", count, use, first)

    def unknown_parts(index: int, clip: Clip) -> Iterator[Clip]:
        if index not in shared:
            yield clip
        elif clips.seconds[index] > LONGEST_WHOLE_CLIP:
            yield from _gaps(clip, shared[index])

    return Corpus(part for index, clip in enumerate(clips) for part in unknown_parts(index, clip)), names


def _gaps(clip: Clip, stretches: Spans) -> Iterator[Clip]:
    now, last = clip.start, clip.start + (clip.seconds or 0.0)
    for start, end in [*sorted(map(tuple, stretches)), (last, last)]:
        if (until := min(start, last)) - now >= SHORTEST_GAP:
            yield clip._replace(start=now, end=until, seconds=until - now)
        now = max(now, end)


def label_recordings(
    clips: Corpus, teacher: Callable[[], Recognizer], config: TrainConfig, key: str, folder: RunFolder
) -> list[Clip]:
    """Rows with text, whose `columns` say how sure the teacher is. `teacher` loads it, if there is work left."""
    longest = min(config.max_seconds or LONGEST_WHOLE_CLIP, LONGEST_WHOLE_CLIP)
    # Clips of like length go together, but only from nearby rows, so that a shard is still read roughly in order.
    order = np.lexsort((clips.seconds, np.arange(len(clips)) // SORTED_TOGETHER))
    short = order[clips.seconds[order] <= longest].tolist()
    groups = [short[first : first + CLIPS_IN_A_PART] for first in range(0, len(short), CLIPS_IN_A_PART)]
    groups += [[index] for index in np.flatnonzero(clips.seconds > longest).tolist()]

    options = cache(lambda: replace(teacher_options(teacher(), config), words=True))

    def label(group: list[int]) -> list[list[Row]]:
        some = [clips[index] for index in group]
        is_short = clips.seconds[group[0]] <= longest
        found = (
            _label_short_clips(some, teacher(), options())
            if is_short
            else [_label_long_recording(some[0], teacher(), options(), longest)]
        )
        if config.trust == "consistent":
            _measure_disagreement(some, found, teacher(), options())
        return found

    parts = []
    for group in groups:
        versions = [_file_version(clips[index]) for index in group]
        parts.append(Part(digest((key, versions)), clips.seconds[group].sum(), partial(label, group)))
    results = folder.work_through(parts, "Labelling")
    by_clip = dict(zip(chain.from_iterable(groups), chain.from_iterable(results), strict=True))
    return [_as_clip(clips[index], row) for index in range(len(clips)) for row in by_clip[index]]


def teacher_options(teacher: Recognizer, config: TrainConfig) -> DecodeOptions:
    language = config.language if teacher.checkpoint.takes_language else None
    task = config.task if config.task == "translate" else None  # which any teacher but Whisper refuses
    return teacher.options(lm=config.lm, hotwords=config.hotwords, language=language, task=task)


def _file_version(clip: Clip) -> tuple:
    status = os.stat(clip.audio)
    return identity(clip), status.st_size, status.st_mtime_ns


def _label_short_clips(clips: list[Clip], asr: Recognizer, options: DecodeOptions) -> list[list[Row]]:
    found: list[list[Row]] = [[] for _ in clips]
    for at, result in asr.decode(list(map(recording_of, clips)), options, None):
        if result.words and not result.warnings and not is_runaway(result.text, clips[at].seconds or 0):
            score = round(fmean(word.confidence for word in result.words), 3)
            found[at] = [{"start": clips[at].start, "end": clips[at].end, "text": result.text, "score": score}]
    return found


def _label_long_recording(clip: Clip, asr: Recognizer, options: DecodeOptions, longest: float) -> list[Row]:
    phrases, _ = asr.phrases(recording_of(clip), options)
    speech = longest - 2 * long_rows.MARGIN
    passages = long_rows.model_labelled(phrases, min_confidence=0.0, longest=speech)
    rows = long_rows.rows_of(passages, clip.seconds or 0.0, by_model=True, longest=speech)
    moved = (row._replace(start=round(clip.start + row.start, 3), end=round(clip.start + row.end, 3)) for row in rows)
    return [row._asdict() for row in moved]


def _measure_disagreement(clips: list[Clip], found: list[list[Row]], asr: Recognizer, options: DecodeOptions) -> None:
    """A label that the teacher would not give again to the same speech a little faster is likely to be wrong."""

    def faster(clip: Clip) -> Iterator[np.ndarray]:
        return audio.resample(audio.stream(clip), round(1.1 * SAMPLE_RATE))

    rows = [(_as_clip(clip, row), row) for clip, own in zip(clips, found, strict=True) for row in own]
    recordings = [Recording(partial(faster, clip), clip.seconds or 0.0, clip.language) for clip, _ in rows]
    for at, result in asr.decode(recordings, replace(options, words=False), None):
        clip, row = rows[at]
        row["disagreement"] = round(count_errors(basic(clip.text), basic(result.text)).rate, 3)


def _as_clip(source: Clip, row: Row) -> Clip:
    seconds = source.seconds if row["end"] is None else row["end"] - row["start"]
    columns: dict[str, Any] = {name: row[name] for name in ("score", "disagreement") if name in row}
    return source._replace(text=row["text"], seconds=seconds, start=row["start"], end=row["end"], columns=columns)


def trusted(rows: list[Clip], trust: str) -> list[Clip]:
    def figure(clip: Clip, name: str) -> float:
        return float((clip.columns or {})[name])

    if trust == "confident" and rows:
        least = np.quantile([figure(clip, "score") for clip in rows], 1 - CONFIDENT_SHARE)
        return [clip for clip in rows if figure(clip, "score") >= least]
    if trust == "consistent" and rows:  # half of them at least, however weak the teacher
        most = max(MOST_DISAGREEMENT, np.median([figure(clip, "disagreement") for clip in rows]))
        return [clip for clip in rows if figure(clip, "disagreement") <= most]
    return rows
