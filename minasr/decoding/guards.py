"""Guards against the ways in which a search goes wrong: it loops, it writes nothing, or it skips some speech.

Temperature fallback samples a transcript again while it loops or is unlikely: Radford et al., 2022, "Robust Speech
Recognition via Large-Scale Weak Supervision", section 4.5.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice, pairwise
from statistics import fmean
from typing import Any

import numpy as np
from rapidfuzz.distance import LCSseq

from minasr.core.seq2seq_decoding import Hypothesis
from minasr.core.text import basic
from minasr.core.types import SAMPLE_RATE
from minasr.decoding.recordings import Piece, quietest_moment
from minasr.decoding.word_times import TracedHypothesis, shifted
from minasr.records import Decoded, Spans, Word
from minasr.text.normalizers import join_texts
from minasr.text.repetition import is_loop, is_runaway, outside_repeats

TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
MIN_COVERAGE = 0.8  # a retry must have this share of the first attempt's text, or of the text that is usual
USUAL_CHARACTERS_A_SECOND = 10
MIN_SKIPPED_SECONDS = 0.8  # less speech than this between two words does not count as skipped
WORD_CHARACTERS, SENTENCE_CHARACTERS = 5, 20
MIN_KEPT_WORDS = 0.9  # as a share
MIN_CUT_SECONDS = 1.0  # no shorter piece is decoded again
MIN_HALVED_SECONDS = 8.0  # a shorter piece that has no words even after its retries is probably a noise
WORD_MARGIN = 0.2  # seconds on either side of a word, whose times are not exact
# For each retry of lost speech: the seconds of pause round it, and how many dB below it the added noise is.
PAUSES_AND_NOISE = ((0.5, 30), (0.25, 40), (1.0, 20))
FADE_SAMPLES = SAMPLE_RATE // 10
MIN_RETRY_CONFIDENCE = 0.7  # asked again and again, a model also writes "Uh" for a noise, but is less sure of it

Decode = Callable[[list[Piece]], list[Decoded]]


def with_temperature_fallback(
    first_attempts: list[list[TracedHypothesis]],
    sample: Callable[[list[int], float], list[list[TracedHypothesis]]],
    tokenizer: Any,
    logprob_threshold: float,
    speech_seconds: list[float],
) -> list[tuple[list[TracedHypothesis], list[str]]]:
    """Each clip's hypotheses and warnings. `sample` decodes some of the clips again, together, at a temperature."""

    def text_of(hypothesis: Hypothesis) -> str:
        return tokenizer.decode(hypothesis.tokens)

    def loops(clip: int, hypothesis: Hypothesis) -> bool:
        text = text_of(hypothesis)
        return is_runaway(text, speech_seconds[clip]) or (hypothesis.truncated and is_loop(text))

    best, clips = list(first_attempts), range(len(first_attempts))
    to_beat = [mean_log_prob(hypotheses[0]) for hypotheses in best]
    looping = {clip for clip in clips if loops(clip, best[clip][0])}
    for clip in looping:
        # Each repeat makes the next likelier, so a loop's likelihood means nothing. A retry must beat the threshold.
        best[clip], to_beat[clip] = [_without_loop(best[clip][0], tokenizer)], logprob_threshold
    lengths = [min(len(text_of(best[clip][0])), USUAL_CHARACTERS_A_SECOND * speech_seconds[clip]) for clip in clips]

    for temperature in TEMPERATURES:
        if not (failed := [clip for clip in clips if clip in looping or to_beat[clip] < logprob_threshold]):
            break
        for clip, (retry, *_) in zip(failed, sample(failed, temperature), strict=True):
            covers = len(text_of(retry)) >= MIN_COVERAGE * lengths[clip]
            if covers and mean_log_prob(retry) > to_beat[clip] and not loops(clip, retry):
                best[clip], to_beat[clip] = [retry], mean_log_prob(retry)
                looping.discard(clip)
    return [(best[clip], ["a repetition loop was cut short"] if clip in looping else []) for clip in clips]


def _without_loop(hypothesis: TracedHypothesis, tokenizer: Any) -> TracedHypothesis:
    """Long repeats go first. Shorter ones, which ordinary text has too, go only while it still loops."""
    for size in (8, 4, 2, 1):
        kept = hypothesis.keeping(outside_repeats(hypothesis.tokens, size))
        if not is_loop(tokenizer.decode(kept.tokens)):
            break
    return replace(kept, truncated=False)


def mean_log_prob(hypothesis: Hypothesis) -> float:
    return hypothesis.log_prob / (len(hypothesis.tokens) + 1)


# A model may write nothing for speech that is cut off abruptly, or is beside digital silence. Its training clips were
# never so: they had pauses at their ends, and some noise throughout. A blank penalty would only make it invent words.


def with_retries(pieces: list[Piece], first_tries: list[Decoded], decode: Decode, max_seconds: float) -> list[Decoded]:
    """Decode speech that got no text again, between noisy pauses, or else flag it.

    `decode` must time its words. It takes up to `max_seconds`, so a long piece gets shorter pauses.
    """
    results = list(first_tries)
    empty = [at for at, piece in enumerate(pieces) if piece.speech and not basic(results[at].text)]
    for longest_pause, decibels in PAUSES_AND_NOISE:
        pauses = {at: min(longest_pause, max(max_seconds - pieces[at].seconds, 0) / 2) for at in empty}
        retries = decode([_between_pauses(pieces[at], pauses[at], decibels) for at in empty])
        for at, retry in zip(empty, retries, strict=True):
            if basic(retry.text) and _confidence(retry) >= MIN_RETRY_CONFIDENCE:
                results[at] = replace(retry, words=_within(shifted(retry.words, -pauses[at]), pieces[at].seconds))
        empty = [at for at in empty if not basic(results[at].text)]
    for at in empty:
        results[at].warnings.append("there seems to be speech, but the model writes no words for it")
    return results


def _confidence(result: Decoded) -> float:
    return fmean(word.confidence for word in result.words) if result.words else 0.0


def _between_pauses(piece: Piece, seconds: float, decibels: float) -> Piece:
    """The sound fades in and out. The noise is the same each time, so that the text is too."""
    sounding = np.flatnonzero(piece.wave)
    first, last = sounding[[0, -1]] if len(sounding) else (0, 0)
    samples = np.arange(last + 1)
    fade = np.minimum(samples - first, last - samples).clip(0, FADE_SAMPLES) / FADE_SAMPLES
    wave = np.pad(piece.wave[: last + 1] * fade, int(seconds * SAMPLE_RATE))
    noise = np.random.default_rng(0).standard_normal(len(wave)) * wave.std() * 10 ** (-decibels / 20)
    return replace(piece, wave=(wave + noise).astype(np.float32))


def _within(words: list[Word], seconds: float) -> list[Word]:
    """The same words, with no time before 0 or after `seconds`."""
    return [replace(word, start=min(max(word.start, 0), seconds), end=min(max(word.end, 0), seconds)) for word in words]


# Given 30 s of several sentences, a model sometimes stops early or jumps over one. Word times show where.


def spans_within(speech: Spans, start: float, seconds: float) -> Spans:
    """The speech in one part of a recording, in that part's own times."""
    clipped = ((max(first - start, 0.0), min(last - start, seconds)) for first, last in speech)
    return [(first, last) for first, last in clipped if first < last]


def _max_word_seconds(word: str) -> float:
    """How long it can take to say. Each digit of a numeral may be a word of its own."""
    return 0.8 + 0.12 * len(word.encode()) + 0.4 * sum(map(str.isdigit, word))


def skipped_speech(speech: Spans, words: list[Word], duration: float) -> Spans:
    """The stretches between words that hold speech."""
    # Attention gives skipped speech to the word beside it, so a word that lasts too long counts for nothing.
    plausible = [word for word in words if word.end - word.start < _max_word_seconds(word.text)]
    word_edges = (time for word in plausible for time in (word.start - WORD_MARGIN, word.end + WORD_MARGIN))
    edges = [0.0, *word_edges, duration]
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


def with_skipped_speech(
    pieces: list[Piece], first_tries: list[Decoded], decode: Decode, rounds: int = 3
) -> list[Decoded]:
    """Cut each piece around the speech that it skipped, decode all the cuts together, and keep what has more text."""
    cuts = [_cut_around_skips(piece, first_try) for piece, first_try in zip(pieces, first_tries, strict=True)]
    if not rounds or not any(cuts):
        return first_tries
    shorter = [cut for own in cuts for cut in own]
    retried = iter(with_skipped_speech(shorter, decode(shorter), decode, rounds - 1))
    # Each piece takes back as many transcripts as it had cuts.
    pairs = zip(first_tries, cuts, strict=True)
    return [_longer_text(first, own, list(islice(retried, len(own)))) for first, own in pairs]


def _cut_around_skips(piece: Piece, first_try: Decoded) -> list[Piece]:
    """The whole piece, cut at a pause on either side of each skipped stretch. Empty if there is no cut."""
    wave, shortest, edges = piece.wave, int(MIN_CUT_SECONDS * SAMPLE_RATE), [0]
    times = [time for stretch in skipped_speech(piece.speech, first_try.words, piece.seconds) for time in stretch]
    if times and not first_try.words:  # all of it was skipped, so it is halved
        times = [piece.seconds / 2] if piece.seconds >= MIN_HALVED_SECONDS else []
    for edge in (quietest_moment(wave, time - 1, time + 1) for time in times):
        if edges[-1] + shortest <= edge <= len(wave) - shortest:
            edges.append(edge)
    cuts = []
    for first, last in pairwise([*edges, len(wave)]):
        start = first / SAMPLE_RATE
        speech = spans_within(piece.speech, start, (last - first) / SAMPLE_RATE)
        cuts.append(Piece(piece.recording, wave[first:last], first_try.language, start=start, speech=speech))
    return cuts if len(cuts) > 1 else []


def _longer_text(first_try: Decoded, cuts: list[Piece], retried: list[Decoded]) -> Decoded:
    """The cuts' transcripts joined, if they add a sentence; or a word or two, and keep nearly all the others.

    Slow speech has gaps between its words too. Cut up, it loses its context, and the model writes more but worse.
    """
    second_try = Decoded(join_texts(each.text for each in retried), language=first_try.language)
    for cut, each in zip(cuts, retried, strict=True):
        second_try.words += shifted(each.words, cut.start)
        second_try.warnings += each.warnings
    before, after = basic(first_try.text).split(), basic(second_try.text).split()
    keeps_words = LCSseq.similarity(before, after) >= MIN_KEPT_WORDS * len(before)
    needed = WORD_CHARACTERS if keeps_words else SENTENCE_CHARACTERS
    return second_try if len(second_try.text) > len(first_try.text) + needed else first_try
