"""Score a recogniser on a corpus. `eval.py` and validation during training both come here."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data import audio
from minasr.data.checks import Unusable, measure
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import Sources, open_corpus
from minasr.data.leaks import trained_on
from minasr.decoding.recognizer import Recognizer, load
from minasr.distributed import World
from minasr.files import check_outputs, write_output
from minasr.models.checkpoint import Meta
from minasr.options import CorpusOptions, DecodeOptions, ReadOptions
from minasr.records import Clip, Recording
from minasr.scoring.error_rates import Evaluation, score_clip, totalled, warn_of_idle_orthography, warn_of_references
from minasr.scoring.report import Details, column_names, columns_named, compared, evaluation_page, explained, seen_from
from minasr.scoring.table import per_clip_table
from minasr.scoring.terms import read_terms
from minasr.text.labels import looks_english
from minasr.text.normalizers import Orthography, are_english, default_normalizer, get_normalizer, is_written
from minasr.utils import log, plural


def evaluate(
    asr: Recognizer,
    data: Sources | Any,
    *,
    compare: Recognizer | str | os.PathLike | None = None,
    by: str | Sequence[str] = (),
    terms: str | os.PathLike | Iterable[str] | None = None,
    confusions: int = 0,
    confusion_unit: str | None = None,
    per_clip: str | os.PathLike | None = None,
    report: str | os.PathLike | None = None,
    normalizer: str | None = None,
    max_unusable: float = 0.0,
    letters: str | None = None,
    keep_case: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Decode every clip of a corpus, or of rows in memory, and count the errors.

    `options` are `transcribe`'s, and those that say how to read a corpus, such as `text_column`.
    """
    reading = ReadOptions(**{name: options.pop(name, None) for name in CorpusOptions.__dataclass_fields__})
    corpus = open_corpus(data, "test", reading)
    present = column_names(corpus) | {"duration"}  # decoding measures every clip
    columns = columns_named([by] if isinstance(by, str) else by, present, reading)
    details = Details(columns, () if terms is None else read_terms(terms, reading.encoding), confusions, confusion_unit)
    table, page = (Path(path).expanduser() if path else None for path in (per_clip, report))
    check_outputs(corpus, per_clip=table, report=page)

    recognizers = [asr]
    if isinstance(compare, Recognizer):
        recognizers.append(compare)
    elif compare:
        recognizers.append(load(compare, device=str(asr.device), precision=asr.precision, fast=asr.fast))
    orthography = orthography_for(asr, normalizer, letters, keep_case)
    results = score_models(recognizers, corpus, options, normalizer, max_unusable, orthography)
    names = [each.checkpoint.files.source for each in recognizers]
    return explain_and_write(results, names[-1], details, table, page, [f"Model: {seen_from(page, names[0])}"])


def explain_and_write(
    results: list[Evaluation],
    compared_name: str,
    details: Details,
    per_clip: Path | None,
    report: Path | None,
    title: list[str],
) -> Evaluation:
    """The first of one or two results, with its details and its comparison. `title` heads the report."""
    result, other = explained(results[0], details), results[1] if len(results) > 1 else None
    if other:
        result = compared(result, other, compared_name)
    if per_clip:
        write_output(per_clip, "per_clip", per_clip_table(result, other, per_clip))
        log.info("Wrote %s.", per_clip)
    if report:
        write_output(report, "report", evaluation_page(title, result, other, details, report))
        log.info("Wrote %s.", report)
    return result


def score_models(
    recognizers: list[Recognizer],
    corpus: Corpus,
    decoding: dict[str, Any],
    normalizer: str | None,
    max_unusable: float,
    orthography: Orthography,
    world: World | None = None,
) -> list[Evaluation]:
    """Score them alike: on the clips that none was trained on, with the same decoding and the same normaliser."""
    seen = sorted({index for asr in recognizers for index in trained_on(asr.checkpoint.files.source, corpus)})
    if seen and len(seen) == len(corpus):
        raise UserError("Every clip of this corpus was used in training, so a score means nothing. Use other clips.")
    held_out, results = corpus.select(np.delete(np.arange(len(corpus)), seen)), []
    if any(asr.checkpoint.meta.vad is False for asr in recognizers):
        decoding = decoding | {"vad": False}
    for asr in recognizers:
        given = {name: value for name, value in decoding.items() if value is not None}
        options = asr.options(**_borrowed_options(asr, recognizers) | given)
        results.append(score_corpus(asr, held_out, options, normalizer, max_unusable, world, orthography=orthography))
    if len({result.normalizer for result in results}) > 1:
        hypotheses = [text for result in results for text in result.hypotheses]
        normalizer = default_normalizer(held_out, is_written(hypotheses))
        results = [result.rescored(normalizer) for result in results]
    return [replace(result, trained_on=len(seen)) for result in results]


def _borrowed_options(asr: Recognizer, others: list[Recognizer]) -> dict[str, str]:
    """A fine-tuned Whisper stores its language. Its starting model must be told it too, or it has to guess."""
    lacking = [name for name, value in asr.decoder.stored_options().items() if not value]
    return {name: value for other in others for name in lacking if (value := other.decoder.stored_options().get(name))}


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
    normalizer = normalizer or ("basic" if orthography else _stored_normalizer(asr.checkpoint.meta, corpus))
    get_normalizer(normalizer or "none")  # refuses a wrong name before the work is done
    began, unusable = time.perf_counter(), Unusable()
    problems, _ = measure(corpus, decode="none")
    clips = list(unusable.remove_from(corpus, problems))
    if len(unusable.rows) > max_unusable * len(corpus):  # stop now, and not after decoding the rest
        unusable.enforce_limit(0, len(corpus), max_unusable, "evaluation", None)

    mine = _decode(asr, clips, _indices_for_rank(clips, world), options)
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

    normalizer = normalizer or default_normalizer(clips, is_written(result.text for result in results))
    rows = []
    for result in results:
        clip = clips[result.number]._replace(seconds=result.seconds)
        rows.append(score_clip(clip, result.text, normalizer, result.alternatives, orthography))
    evaluation = totalled(rows, normalizer, orthography, len(unusable.rows), decode_seconds)
    if warn:
        _warn_of_decoding(asr, clips, results, options)
        warn_of_references(evaluation)
    return evaluation


def _stored_normalizer(meta: Meta, corpus: Corpus) -> str | None:
    """The one that the model's run scored with, unless this corpus is plainly in another language than the run's."""
    if are_english(corpus):
        return None if meta.normalizer == "basic" and meta.label_language not in (None, "en") else meta.normalizer
    clips = list(corpus.sample(200))
    is_translation = looks_english(clip.text for clip in clips)
    may_be_english = all(clip.text.isascii() and not clip.language for clip in clips)  # as a list of names may
    return meta.normalizer if meta.normalizer != "whisper-english" or is_translation or may_be_english else None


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
    warnings: list[str]
    alternatives: list[Any]


def _decode(asr: Recognizer, clips: list[Clip], indices: list[int], options: DecodeOptions) -> Iterator[_ClipResult]:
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

    recordings = [Recording(partial(stream, at), clips[at].seconds or 0.0, clips[at].language) for at in indices]
    for place, found in asr.decode(recordings, options, "Decoding"):
        index = indices[place]
        if found.error and index not in audio_errors:
            raise UserError(found.error)
        details = found.warnings, found.alternatives[1:]
        yield _ClipResult(index, audio_errors.get(index), seconds.get(index, 0.0), found.text, *details)


def _warn_of_decoding(asr: Recognizer, clips: list[Clip], results: list[_ClipResult], options: DecodeOptions) -> None:
    if flagged := [result for result in results if result.warnings]:
        where, warning = clips[flagged[0].number].where, flagged[0].warnings[0]
        log.warning("Decoding flagged %s. The first is %s: %s.", plural(len(flagged), "transcript"), where, warning)
    for own in sorted({clip.language for clip in clips if clip.language}):
        if (used := asr.decoder.language_for(own, options.language)) != own:
            log.warning("The model has no language %r, so those rows are decoded as %r.", own, used)
