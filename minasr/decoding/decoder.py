"""What the recogniser asks of a model: to decode a batch of short clips, and to decode long recordings."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch

from minasr.core.languages import language_code
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.decoding.guards import spans_within, with_retries, with_skipped_speech
from minasr.decoding.recordings import Piece, cut_at_pauses
from minasr.decoding.scorers import scorers_for
from minasr.decoding.word_times import shifted
from minasr.models.checkpoint import Checkpoint
from minasr.options import DecodeOptions
from minasr.records import Decoded, Progress, Recording, Results, TimedWarning
from minasr.text.normalizers import join_texts
from minasr.utils import return_freed_memory, warn_no_effect

P = TypeVar("P", bound=Piece)
BYTES_A_SECOND = 25e6  # GPU memory for a second of audio in wav2vec2's front end, which needs the most of any model
MIN_WORD_SECONDS = 0.15  # a shorter sound is a click or a breath, and alone it would be given some word


class Decoder:
    """There is a subclass for each kind of model. This class itself serves a family that does its own decoding."""

    window_seconds = 60.0  # the most audio that the model takes at once
    fusion_beam = 5  # the default beam with --lm or --hotwords
    hotword_weight = 1.0  # the default reward for each letter
    times_from_attention = False  # whether word times come from cross-attention, which can stray into music

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.model, self.tokenizer = checkpoint, checkpoint.model, checkpoint.tokenizer

    def check(self, options: DecodeOptions) -> None:
        """Refuse what this model cannot do, before any work is done."""
        if not options.lm:
            warn_no_effect(options.given("lm_weight", "lm_bonus"), "without --lm")
        if not options.hotwords:
            warn_no_effect(options.given("hotword_weight"), "without --hotwords")
        scorers_for(self.checkpoint, options)

    def known_language(self, asked: str | None) -> str | None:
        """A transcript's language, unless decoding detects it."""
        return asked if self.checkpoint.takes_language else asked and language_code(asked)

    def stored_options(self) -> dict[str, str | None]:
        """The options whose defaults a fine-tune stores with this kind of model. None where this one has none."""
        return {}

    def language_for(self, own: str | None, asked: str | None) -> str | None:
        """The language to decode a recording in, given its row's own and --language."""
        return own or asked

    def one_pass_seconds(self, options: DecodeOptions) -> float:
        """A longer recording goes to `decode_long`."""
        return self.window_seconds

    def default_batch_seconds(self) -> float:
        device = self.checkpoint.device
        if device.type == "cuda":
            return seconds_that_fit(device, BYTES_A_SECOND, at_least=30, at_most=2000)
        return 60.0 if device.type == "cpu" else 240.0

    def cost(self, seconds: float) -> float:
        """A clip's seconds -> the seconds that it takes in a batch."""
        return max(seconds, 0.1)

    def batches(self, pieces: Iterable[P], options: DecodeOptions) -> Iterator[list[P]]:
        """Group pieces as they come. Each is padded to the longest of its batch, and so costs as much as that."""
        budget = options.batch_seconds or self.default_batch_seconds()
        batch, max_cost = list[P](), 0.0
        for piece in pieces:
            own_cost = self.cost(piece.seconds)
            if batch and (len(batch) + 1) * max(max_cost, own_cost) > budget:
                yield batch
                batch, max_cost = [], 0.0
            batch.append(piece)
            max_cost = max(max_cost, own_cost)
        if batch:
            yield batch

    def decode_batch(self, batch: Sequence[Piece], options: DecodeOptions) -> list[Decoded]:
        waves, languages = [piece.wave for piece in batch], [piece.language for piece in batch]
        return self.checkpoint.family.decode_batch(self.checkpoint, waves, languages, options)

    def decode_clips(self, clips: list[Piece], options: DecodeOptions) -> list[Decoded]:
        """Short recordings. The guards act where `Piece.speech` says that somebody speaks."""
        return self.decode_with_retries(clips, options)

    def decode_with_retries(self, pieces: list[Piece], options: DecodeOptions) -> list[Decoded]:
        def decode(some: list[Piece], how: DecodeOptions) -> list[Decoded]:
            return [result for batch in self.batches(some, how) for result in self.decode_batch(batch, how)]

        with_word_times = partial(decode, how=replace(options, words=True))
        return with_retries(pieces, decode(pieces, options), with_word_times, self.window_seconds)

    def decode_long(self, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress) -> Results:
        return self.checkpoint.family.decode_long(self.checkpoint, recordings, options, progress)


def seconds_that_fit(gpu: torch.device, bytes_a_second: float, at_least: float, at_most: float) -> float:
    """The audio that fits in half of the free memory: only half, since `bytes_a_second` is an estimate."""
    unused_reserve = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    free_bytes = torch.cuda.mem_get_info(gpu)[0] + unused_reserve
    return min(max(free_bytes / 2 / bytes_a_second, at_least), at_most)


class SegmentDecoder(Decoder):
    """For a model that has learnt whole utterances, and may skip a part of longer audio. That is cut at pauses."""

    window_seconds = 30.0
    # A pause this long ends a segment. Another speaker may follow, and features are normalised over a whole segment.
    turn_pause_seconds = 0.75

    def segments(self, index: int, recording: Recording) -> Iterator[Piece]:
        """A model that was trained on short clips gets segments of about their length."""
        median, longest = self.checkpoint.meta.trained_seconds or (math.inf, math.inf)
        limit = min(max(2 * longest, 10.0), self.window_seconds)
        spoken = [(start, end) for start, end in recording.speech or [] if end - start >= MIN_WORD_SECONDS]
        pauses = ((end, start) for (_, end), (start, _) in pairwise(spoken))
        turns = [(start + end) / 2 for start, end in pauses if end - start >= self.turn_pause_seconds]
        for start, wave in cut_at_pauses(recording.stream(), limit, median / 2 if longest < 20 else None, turns):
            # Digital silence, as at a splice, is far below any real pause, and would skew the normalisation.
            start += int((wave != 0).argmax()) / SAMPLE_RATE
            wave = np.trim_zeros(wave) if wave.any() else wave
            speech = spans_within(recording.speech or [], start, len(wave) / SAMPLE_RATE)
            yield Piece(index, wave, recording.language, start=start, speech=speech)

    def decode_clips(self, clips: list[Piece], options: DecodeOptions) -> list[Decoded]:
        """Where word times are exact and cost next to nothing, even a short clip is checked for skipped speech."""
        if self.times_from_attention or not options.guards:
            return super().decode_clips(clips, options)
        return self.decode_segments(clips, replace(options, words=True))

    def decode_segments(self, segments: list[Piece], options: DecodeOptions) -> list[Decoded]:
        """Speech that the words do not cover is decoded again."""
        decode = partial(self.decode_with_retries, options=options)
        return with_skipped_speech(segments, decode(segments), decode)

    def decode_long(self, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress) -> Results:
        """Segments are independent, so they are batched across recordings."""
        options = replace(options, guards=True, words=options.words or options.vad)  # word times show skipped speech
        so_far: dict[int, list[tuple[float, Decoded]]] = {index: [] for index in recordings}  # each with its start
        errors: dict[int, str] = {}

        def all_segments() -> Iterator[Piece]:
            for index, recording in recordings.items():
                try:
                    yield from self.segments(index, recording)
                except UserError as error:
                    errors[index] = str(error)

        def finished(index: int) -> tuple[int, Decoded]:
            return index, replace(_joined(so_far.pop(index)), error=errors.get(index))

        for batch in self.batches(all_segments(), options):  # no prefetching, to hold less audio in memory
            return_freed_memory()
            for piece, result in zip(batch, self.decode_segments(batch, options), strict=True):
                so_far[piece.recording].append((piece.start, result))
                progress(piece.seconds)
            yield from map(finished, [index for index in so_far if index < batch[-1].recording])
        yield from map(finished, list(so_far))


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
