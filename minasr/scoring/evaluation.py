"""Score a recogniser on a corpus. `eval.py` and validation during training both come here."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data import audio
from minasr.data.checks import Unusable, measure, warn_of_model_labels
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import Sources, open_corpus
from minasr.decoding.recognizer import Recognizer
from minasr.distributed import World
from minasr.options import DecodeOptions, ReadOptions
from minasr.records import Clip, Recording
from minasr.scoring.error_rates import Evaluation, score_clip, totalled, warn_of_idle_orthography
from minasr.text.normalizers import Orthography, get_normalizer
from minasr.utils import log, plural


def evaluate(
    asr: Recognizer,
    data: Sources | Any,
    *,
    normalizer: str | None = None,
    max_unusable: float = 0.0,
    audio_column: str | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    precut: bool | None = None,
    text_suffix: str | None = None,
    tier: str | None = None,
    letters: str | None = None,
    keep_case: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Decode every clip of a corpus, or of rows in memory, and count the errors. `options` are `transcribe`'s."""
    reading = ReadOptions(
        audio_column=audio_column,
        text_column=text_column,
        encoding=encoding,
        precut=precut,
        text_suffix=text_suffix,
        tier=tier,
    )
    corpus = open_corpus(data, "test", reading)
    orthography = orthography_for(asr, normalizer, letters, keep_case)
    return score_corpus(asr, corpus, asr.options(**options), normalizer, max_unusable, orthography=orthography)


def orthography_for(
    asr: Recognizer, normalizer: str | None, letters: str | None, keep_case: bool | None
) -> Orthography:
    """--letters and --keep-case as they were given, or else as the model was trained."""
    warn_of_idle_orthography(normalizer, Orthography(letters or "", bool(keep_case)))
    own = asr.checkpoint.meta.orthography
    return Orthography(own.letters if letters is None else letters, own.keep_case if keep_case is None else keep_case)


def score_corpus(
    asr: Recognizer,
    corpus: Corpus,
    options: DecodeOptions,
    normalizer: str | None,
    max_unusable: float = 0.0,
    world: World | None = None,
    interrupted: Callable[[], bool] = lambda: False,
    warn: bool = True,
    orthography: Orthography | None = None,
) -> Evaluation:
    """Under torchrun each rank decodes its share, and every rank returns the whole result."""
    world = world or World(asr.device)
    orthography = asr.checkpoint.meta.orthography if orthography is None else orthography
    normalizer = normalizer or ("basic" if orthography else asr.checkpoint.meta.normalizer)
    get_normalizer(normalizer or "none")  # refuses a wrong name before the work is done
    began, unusable = time.perf_counter(), Unusable()
    problems, _ = measure(corpus, decode="none")
    clips = list(unusable.remove_from(corpus, problems))
    if len(unusable.rows) > max_unusable * len(corpus):  # stop now, and not after decoding the rest
        unusable.enforce_limit(0, len(corpus), max_unusable, "evaluation", None)

    fallbacks = asr.decoder.stand_in_languages(clips, options.language)
    mine = _decode(asr, clips, fallbacks, _indices_for_rank(clips, world), options)
    shares = world.gather(list(takewhile(lambda _: not interrupted(), mine)))
    results = sorted(_ClipResult(*result) for share in shares for result in share)
    decode_seconds = time.perf_counter() - began
    if len(results) < len(clips):
        raise InterruptedError

    for result in results:
        if result.audio_error:
            unusable.add(clips[result.number], result.audio_error)
    unusable.enforce_limit(0, len(corpus), max_unusable, "evaluation", None)
    results = [result for result in results if not result.audio_error]
    if warn:
        _warn_of_suspect_rows(clips, results)
        for language, fallback in fallbacks.items():
            log.warning("The model has no language %r, so those rows are decoded as %r.", language, fallback)

    languages = [each.language for each in results]
    normalizer = normalizer or asr.family.default_normalizer(asr.checkpoint, languages, options.task)
    rows = []
    for result in results:
        clip = clips[result.number]._replace(seconds=result.seconds)
        rows.append(score_clip(clip, result.text, normalizer, result.alternatives, orthography))
    return totalled(rows, normalizer, orthography, len(unusable.rows), decode_seconds)


def _indices_for_rank(clips: list[Clip], world: World) -> list[int]:
    """The clips that this rank decodes: every nth; or from shards every nth chunk, since a chunk is read whole."""
    chunk = min(audio.CHUNK_ROWS, math.ceil(len(clips) / world.size)) if clips and clips[0].embedded else 1
    return [index for index in range(len(clips)) if index // chunk % world.size == world.rank]


class _ClipResult(NamedTuple):
    """One decoded clip, as plain data that can travel between ranks."""

    number: int  # the clip's index
    audio_error: str | None  # why its audio could not be read
    seconds: float
    text: str
    language: str | None
    warnings: list[str]
    alternatives: list[Any]


def _decode(
    asr: Recognizer, clips: list[Clip], fallbacks: dict[str, str], indices: list[int], options: DecodeOptions
) -> Iterator[_ClipResult]:
    seconds, audio_errors = dict[int, float](), dict[int, str]()

    def stream(index: int) -> Iterator[np.ndarray]:
        samples = 0
        try:
            for block in audio.stream(clips[index]):
                samples += len(block)
                yield block
        except audio.AudioError as error:
            audio_errors[index] = error.reason
            raise
        seconds[index] = samples / SAMPLE_RATE

    languages = [fallbacks.get(clip.language or "", clip.language) for clip in clips]
    recordings = [Recording(partial(stream, at), clips[at].seconds or 0.0, languages[at]) for at in indices]
    for place, found in asr.decode(recordings, options, "Decoding"):
        index = indices[place]
        if found.error and index not in audio_errors:
            raise UserError(found.error)
        details = found.language, found.warnings, found.alternatives[1:]
        yield _ClipResult(index, audio_errors.get(index), seconds.get(index, 0.0), found.text, *details)


def _warn_of_suspect_rows(clips: list[Clip], results: list[_ClipResult]) -> None:
    if flagged := [result for result in results if result.warnings]:
        where, warning = clips[flagged[0].number].where, flagged[0].warnings[0]
        log.warning("Decoding flagged %s. The first is %s: %s.", plural(len(flagged), "transcript"), where, warning)
    warn_of_model_labels(clips)
    if blank := [clip for clip in clips if not clip.text]:
        count = plural(len(blank), "clip")
        log.warning(
            "The reference is empty for %s, so any word there is an error. The first is %s.", count, blank[0].where
        )
