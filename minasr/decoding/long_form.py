"""Long recordings are cut at pauses. The segments are independent, so they are batched across recordings."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from minasr.core.types import SAMPLE_RATE, UserError
from minasr.decoding.coverage import Part, covering, spans_within
from minasr.decoding.segmentation import Piece, cut_at_pauses
from minasr.decoding.words import shifted
from minasr.models.checkpoint import Checkpoint
from minasr.models.family import Family
from minasr.options import DecodeOptions
from minasr.records import Decoded, Progress, Recording, TimedWarning
from minasr.text.normalizers import join_texts
from minasr.utils import return_freed_memory

MIN_DETECTION_SAMPLES = 4 * SAMPLE_RATE  # a shorter segment of a recording takes the language of its first


class SegmentingFamily(Family):
    """The base of families whose search runs over a whole segment: encoder-decoders and transducers."""

    def window_seconds(self, checkpoint: Checkpoint) -> float:
        """The most audio that one pass decodes."""
        return 30.0

    def one_pass_seconds(self, checkpoint: Checkpoint, options: DecodeOptions) -> float:
        return self.window_seconds(checkpoint)

    def known_language(self, checkpoint: Checkpoint, asked: str | None) -> str | None:
        """The language to decode in. None leaves it to be detected."""
        return asked

    def spoken_language(self, checkpoint: Checkpoint, wave: np.ndarray) -> str | None:
        return None

    def decode_batch(
        self,
        checkpoint: Checkpoint,
        waves: list[np.ndarray],
        languages: list[str | None],
        options: DecodeOptions,
        detect: Collection[int] = (),
    ) -> list[Decoded]:
        """For the rows in `detect`, a language is only expected."""
        raise NotImplementedError

    def decode_long(
        self, checkpoint: Checkpoint, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress
    ) -> Iterator[tuple[int, Decoded]]:
        options = replace(options, guards=True, words=options.words or options.vad)  # word times show skipped speech
        return decode_segments(self, checkpoint, recordings, options, progress)


def decode_segments(
    family: SegmentingFamily,
    checkpoint: Checkpoint,
    recordings: dict[int, Recording],
    options: DecodeOptions,
    progress: Progress,
) -> Iterator[tuple[int, Decoded]]:
    results = {index: Decoded("") for index in recordings}
    so_far: dict[int, list[tuple[float, Decoded]]] = {index: [] for index in recordings}  # each with its start
    first_languages: dict[int, str | None] = {}

    def all_segments() -> Iterator[Piece]:
        for index, recording in recordings.items():
            try:
                yield from (Piece(index, wave, start) for start, wave in _segments(family, checkpoint, recording))
            except UserError as error:
                results[index].error = str(error)

    def finished(index: int) -> tuple[int, Decoded]:
        return index, replace(_joined(so_far.pop(index)), error=results.pop(index).error)

    for batch in family.batches(checkpoint, all_segments(), options):  # not prefetched: that would hold 12 minutes more
        return_freed_memory()
        for index in {piece.recording for piece in batch} - first_languages.keys():
            first_languages[index] = first_language(family, checkpoint, recordings[index], options)
        given = [
            family.known_language(checkpoint, recordings[piece.recording].language or options.language)
            for piece in batch
        ]
        detect = [row for row, piece in enumerate(batch) if not given[row] and len(piece.wave) > MIN_DETECTION_SAMPLES]
        languages = [first_languages[piece.recording] for piece in batch]
        decoded = family.decode_batch(checkpoint, [piece.wave for piece in batch], languages, options, detect)
        parts = [
            Part(wave, spans_within(recordings[index].speech or [], start, len(wave) / SAMPLE_RATE), first_try.language)
            for (index, wave, start), first_try in zip(batch, decoded, strict=True)
        ]
        decoded = covering(parts, decoded, partial(_decode_again, checkpoint, options))
        for (index, wave, start), transcript in zip(batch, decoded, strict=True):
            so_far[index].append((start, transcript))
            progress(len(wave) / SAMPLE_RATE)
        yield from map(finished, [index for index in results if index < batch[-1].recording])
    yield from map(finished, list(results))


def _decode_again(checkpoint: Checkpoint, options: DecodeOptions, parts: list[Part]) -> list[Decoded]:
    """Each part is batched as a recording of its own."""
    transcripts = []
    for batch in checkpoint.family.batches(
        checkpoint, (Piece(at, part.wave) for at, part in enumerate(parts)), options
    ):
        waves, languages = [piece.wave for piece in batch], [parts[piece.recording].language for piece in batch]
        transcripts += checkpoint.family.decode_batch(checkpoint, waves, languages, options)
    return transcripts


def _joined(parts: list[tuple[float, Decoded]]) -> Decoded:
    """One transcript from those of a recording's segments. Its language is the one with the most text."""
    whole, letters, previous = Decoded(join_texts(part.text for _, part in parts)), Counter[str | None](), None
    for start, part in parts:
        whole.words += shifted(part.words, start)
        if previous not in (None, part.language):
            whole.warnings.append(TimedWarning(start, f"the language changes from {previous} to {part.language}"))
        whole.warnings += [TimedWarning(start, warning) for warning in part.warnings]
        letters[part.language] += len(part.text)
        previous = part.language
    whole.language = max(letters, key=letters.__getitem__, default=None)
    return whole


def _segments(
    family: SegmentingFamily, checkpoint: Checkpoint, recording: Recording
) -> Iterator[tuple[float, np.ndarray]]:
    median, longest = checkpoint.meta.trained_seconds or (math.inf, math.inf)
    limit = min(max(2 * longest, 10.0), family.window_seconds(checkpoint))
    return cut_at_pauses(recording.stream(), limit, min_seconds=median / 2 if longest < 20 else None)


def first_language(
    family: SegmentingFamily, checkpoint: Checkpoint, recording: Recording, options: DecodeOptions
) -> str | None:
    """The language that was given, or else that of the first segment."""
    language = family.known_language(checkpoint, recording.language or options.language)
    if language or not checkpoint.takes_language:
        return language
    try:
        _, wave = next(_segments(family, checkpoint, recording), (0, None))
    except UserError:  # decoding meets the same fault, and reports it
        return None
    return None if wave is None else family.spoken_language(checkpoint, wave)
