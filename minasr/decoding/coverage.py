"""Notice speech that a model skipped, and decode it again.

Given 30 s of several sentences, a model sometimes stops early or jumps over one. Word times show where.
"""

from collections.abc import Callable
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from minasr.core.types import SAMPLE_RATE
from minasr.decoding.segmentation import quietest_moment
from minasr.decoding.words import shifted
from minasr.records import Decoded, Spans, Word
from minasr.text.normalizers import join_texts

MIN_SKIPPED_SECONDS = 0.8
MIN_PART_SECONDS = 1.0
SLACK = 0.2  # seconds on either side of a word, whose times are rough


class Part(NamedTuple):
    """Audio that is decoded in one pass."""

    wave: np.ndarray
    speech: Spans
    language: str | None


def spans_within(speech: Spans, start: float, seconds: float) -> Spans:
    """The speech in one part of a recording, in that part's own times."""
    clipped = ((max(first - start, 0.0), min(last - start, seconds)) for first, last in speech)
    return [(first, last) for first, last in clipped if first < last]


def _longest_seconds(word: str) -> float:
    """How long it can take to say. Each digit of a numeral may be a word of its own."""
    return 0.8 + 0.12 * len(word.encode()) + 0.4 * sum(map(str.isdigit, word))


def skipped_speech(speech: Spans, words: list[Word], duration: float) -> Spans:
    """The stretches between words that hold speech."""
    # Attention gives skipped speech to the word beside it, so a word that lasts too long counts for nothing.
    plausible = [word for word in words if word.end - word.start < _longest_seconds(word.text)]
    edges = [0.0, *(time for word in plausible for time in (word.start - SLACK, word.end + SLACK)), duration]
    stretches: list[tuple[float, float, float]] = []  # with their seconds of speech
    last_gap = -2
    for gap, (start, end) in enumerate(zip(np.maximum(edges[::2], 0).tolist(), edges[1::2], strict=True)):
        seconds = sum(last - first for first, last in spans_within(speech, start, end - start))
        if seconds < MIN_SKIPPED_SECONDS / 3:
            continue
        if gap == last_gap + 1:  # attention also drops a lone word into the middle of skipped speech
            start, _, earlier = stretches.pop()
            seconds += earlier
        stretches.append((start, end, seconds))
        last_gap = gap
    return [(start, end) for start, end, seconds in stretches if seconds >= MIN_SKIPPED_SECONDS]


def covering(
    parts: list[Part], first_tries: list[Decoded], decode: Callable[[list[Part]], list[Decoded]], rounds: int = 3
) -> list[Decoded]:
    """Cut each part around the speech that it skipped, decode all the cuts together, and keep what has more text."""
    spans = [_spans_to_retry(part, first_try.words) for part, first_try in zip(parts, first_tries, strict=True)]
    if not rounds or not any(spans):
        return first_tries
    shorter = [
        Part(wave[start:end], spans_within(speech, start / SAMPLE_RATE, (end - start) / SAMPLE_RATE), language)
        for (wave, speech, language), own_spans in zip(parts, spans, strict=True)
        for start, end in own_spans
    ]
    retried = iter(covering(shorter, decode(shorter), decode, rounds - 1))
    # Each part takes back as many transcripts as it had spans.
    return [
        _fuller(first_try, own_spans, list(islice(retried, len(own_spans))))
        for first_try, own_spans in zip(first_tries, spans, strict=True)
    ]


def _spans_to_retry(part: Part, words: list[Word]) -> list[tuple[int, int]]:
    """In samples: the whole part, cut at a pause on either side of each skipped stretch. Empty if there is no cut."""
    wave, shortest, cuts = part.wave, int(MIN_PART_SECONDS * SAMPLE_RATE), [0]
    times = [time for stretch in skipped_speech(part.speech, words, len(wave) / SAMPLE_RATE) for time in stretch]
    if times and not words:  # all of it was skipped, so it is halved
        times = [len(wave) / SAMPLE_RATE / 2]
    for cut in (quietest_moment(wave, time - 1, time + 1) for time in times):
        if cuts[-1] + shortest <= cut <= len(wave) - shortest:
            cuts.append(cut)
    return list(pairwise([*cuts, len(wave)])) if len(cuts) > 1 else []


def _fuller(first_try: Decoded, spans: list[tuple[int, int]], retried: list[Decoded]) -> Decoded:
    """The spans' transcripts joined, if they have clearly more text than the first try."""
    second_try = Decoded(join_texts(each.text for each in retried), language=first_try.language)
    for (start, _), each in zip(spans, retried, strict=True):
        second_try.words += shifted(each.words, start / SAMPLE_RATE)
        second_try.warnings += each.warnings
    return second_try if len(second_try.text) > len(first_try.text) + 5 else first_try
