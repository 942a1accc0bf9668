"""Notice speech that an encoder-decoder skipped, and decode it again.

Given 30 s of several sentences, a model sometimes stops early or jumps over one. Word times show where.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from minasr.decoding.segmentation import quietest_moment
from minasr.decoding.word_times import shifted
from minasr.text.normalizers import join_texts
from minasr.types import SAMPLE_RATE, Runs, Transcript, Word

MIN_SKIPPED_SECONDS = 0.8
MIN_PART_SECONDS = 1.0
SLACK = 0.2  # seconds on either side of a word, whose times are rough


def runs_within(speech: Runs, start: float, seconds: float) -> Runs:
    """The speech in one part of a recording, in that part's own times."""
    clipped = ((max(first - start, 0.0), min(last - start, seconds)) for first, last in speech)
    return [(first, last) for first, last in clipped if first < last]


def skipped_speech(speech: Runs, words: list[Word], duration: float) -> Runs:
    """The stretches between words that hold speech."""
    # Attention gives skipped speech to the word beside it, so a word that lasts too long counts for nothing.
    plausible = [word for word in words if word.end - word.start < 0.8 + 0.12 * len(word.text.encode())]
    edges = [0.0, *(time for word in plausible for time in (word.start - SLACK, word.end + SLACK)), duration]
    stretches: list[tuple[float, float, float]] = []  # with their seconds of speech
    last_gap = -2
    for gap, (start, end) in enumerate(zip(np.maximum(edges[::2], 0).tolist(), edges[1::2], strict=True)):
        seconds = sum(last - first for first, last in runs_within(speech, start, end - start))
        if seconds < MIN_SKIPPED_SECONDS / 3:
            continue
        if gap == last_gap + 1:  # attention also drops a lone word into the middle of skipped speech
            start, _, earlier = stretches.pop()
            seconds += earlier
        stretches.append((start, end, seconds))
        last_gap = gap
    return [(start, end) for start, end, seconds in stretches if seconds >= MIN_SKIPPED_SECONDS]


def covering(
    wave: np.ndarray,
    speech: Runs,
    first_try: Transcript,
    decode: Callable[[list[np.ndarray]], list[Transcript]],
    rounds: int = 3,
) -> Transcript:
    """Cut around each skipped stretch, decode the parts alone, and keep the result if it has more text."""
    if not rounds or not (skipped := skipped_speech(speech, first_try.words, len(wave) / SAMPLE_RATE)):
        return first_try
    shortest, cuts = int(MIN_PART_SECONDS * SAMPLE_RATE), [0]
    times = [time for gap in skipped for time in gap] if first_try.words else [len(wave) / SAMPLE_RATE / 2]
    for cut in (quietest_moment(wave, time - 1, time + 1) for time in times):
        if cuts[-1] + shortest <= cut <= len(wave) - shortest:
            cuts.append(cut)
    if len(cuts) == 1:
        return first_try

    waves = [wave[start:end] for start, end in pairwise([*cuts, len(wave)])]
    parts = []
    for cut, part, found in zip(cuts, waves, decode(waves), strict=True):
        own_speech = runs_within(speech, cut / SAMPLE_RATE, len(part) / SAMPLE_RATE)
        parts.append(covering(part, own_speech, found, decode, rounds - 1))
    second_try = Transcript(join_texts(part.text for part in parts), language=first_try.language)
    for cut, each in zip(cuts, parts, strict=True):
        second_try.words += shifted(each.words, cut / SAMPLE_RATE)
        second_try.warnings += each.warnings
    return second_try if len(second_try.text) > len(first_try.text) + 5 else first_try
