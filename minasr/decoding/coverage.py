"""Notice speech that an encoder-decoder skipped, and decode it again.

Given 30 s of several sentences, a model sometimes stops early or jumps over one. Word times show where.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from minasr.decoding import vad
from minasr.decoding.segmentation import quietest_moment
from minasr.decoding.vad import FRAME_SECONDS
from minasr.decoding.word_times import shifted
from minasr.text.normalizers import join_texts
from minasr.types import SAMPLE_RATE, Transcript, Word

MIN_SKIPPED_SECONDS = 0.8
MIN_PART_SECONDS = 1.0
SLACK = 0.2  # seconds on either side of a word, whose times are rough


def skipped_speech(wave: np.ndarray, words: list[Word]) -> list[tuple[float, float]]:
    """The stretches between words that hold speech, as (start, end) in seconds."""
    speech = vad.speech_probs(wave) > vad.ONSET
    # Attention gives skipped speech to the word beside it, so a word that lasts too long counts for nothing.
    plausible = [word for word in words if word.end - word.start < 0.8 + 0.12 * len(word.text.encode())]
    edges = [
        0.0,
        *(time for word in plausible for time in (word.start - SLACK, word.end + SLACK)),
        len(wave) / SAMPLE_RATE,
    ]
    stretches: list[tuple[float, float, float]] = []  # with their seconds of speech
    last_gap = -2
    for gap, (start, end) in enumerate(zip(np.maximum(edges[::2], 0).tolist(), edges[1::2], strict=True)):
        seconds = speech[int(start / FRAME_SECONDS) : int(max(end, 0) / FRAME_SECONDS)].sum() * FRAME_SECONDS
        if seconds < MIN_SKIPPED_SECONDS / 3:
            continue
        if gap == last_gap + 1:  # attention also drops a lone word into the middle of skipped speech
            start, _, earlier = stretches.pop()
            seconds += earlier
        stretches.append((start, end, seconds))
        last_gap = gap
    return [(start, end) for start, end, seconds in stretches if seconds >= MIN_SKIPPED_SECONDS]


def covering(
    wave: np.ndarray, first_try: Transcript, decode: Callable[[list[np.ndarray]], list[Transcript]], rounds: int = 2
) -> Transcript:
    """Cut around each skipped stretch, decode the parts alone, and keep the result if it has more text."""
    if not rounds or not (skipped := skipped_speech(wave, first_try.words)):
        return first_try
    shortest, cuts = int(MIN_PART_SECONDS * SAMPLE_RATE), [0]
    times = [time for gap in skipped for time in gap] if first_try.words else [len(wave) / SAMPLE_RATE / 2]
    for cut in (quietest_moment(wave, time - 1, time + 1) for time in times):
        if cuts[-1] + shortest <= cut <= len(wave) - shortest:
            cuts.append(cut)
    if len(cuts) == 1:
        return first_try

    waves = [wave[start:end] for start, end in pairwise([*cuts, len(wave)])]
    parts = [covering(part, found, decode, rounds - 1) for part, found in zip(waves, decode(waves), strict=True)]
    second_try = Transcript(join_texts(part.text for part in parts), language=first_try.language)
    for start, part in zip(cuts, parts, strict=True):
        second_try.words += shifted(part.words, start / SAMPLE_RATE)
        second_try.warnings += part.warnings
    return second_try if len(second_try.text) > len(first_try.text) + 5 else first_try
