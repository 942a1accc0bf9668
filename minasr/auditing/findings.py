"""Judge labels by a model's transcripts: how wrong each is, in what way, and whether it is a nearby row's.

A transcript may differ because the model is wrong, as it often is with a strong accent. But then the model is also
unsure of its words, whatever the label says. So a difference counts only as far as the model is trusted.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean, mode
from typing import NamedTuple

import numpy as np
from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from minasr.decoding.recognizer import Recognizer
from minasr.decoding.recordings import recording_of
from minasr.records import Clip
from minasr.scoring.error_rates import aligned_words, numbered, sampling_of
from minasr.scoring.terms import words_of
from minasr.text.labels import looks_english
from minasr.text.normalizers import characters_of, scripts_of_letters

FINDINGS = {
    "shifted": "The text belongs to a row nearby.",
    "mismatch": "The text has little to do with the audio.",
    "language": "The text is in another language or script than the speech.",
    "missing-text": "The audio has speech that the text lacks.",
    "extra-text": "The text has words that the audio lacks.",
    "duplicate": "Another row has the same audio, with another text.",
    "unusable": "The audio cannot be read, or is silent.",
}
SURE = 0.95  # the mean confidence of a strong model's words in clear speech is above this
SHARPNESS = 20  # below that, trust halves with every 3 points of confidence
PRIOR_WORDS = 10  # a few words say little, so each speaker's mean takes in this many at the corpus's mean
GUESSING = 0.7  # a transcript with less confidence than this may have nothing to do with the speech
CONFIDENT = 0.85  # and one with less than this may have dropped some words
LEAST_GAP = 12  # bytes that only one side has in one place: about 3 English words, or 4 Chinese characters
LANGUAGE_WORDS = 8  # fewer do not show whether a text is English

MAX_OFFSET = 10  # rows by which a text may have slipped
OFFSETS = range(-MAX_OFFSET, MAX_OFFSET + 1)
UNRELATED = 0.6  # texts that differ in this share of their characters are no more alike than chance makes them
MARGIN = 0.15  # another row's label must be closer than the row's own by this much
# Costs are in bytes of UTF-8 that differ, so that a Chinese character counts for more than a letter.
SWITCH_COST, MOST_BYTES = 5, 40


class Hypothesis(NamedTuple):
    text: str = ""
    words: int = 0
    confidence: float = 1.0  # the mean of its words'
    error: str | None = None  # why the audio could not be read


def transcribe(
    asr: Recognizer, clips: Sequence[Clip], label: str | None, language: str | None, batch_seconds: float | None = None
) -> Iterator[tuple[int, Hypothesis]]:
    """Each clip's index and hypothesis, decoded as `eval` does it."""
    options = asr.options(words=True, language=language, batch_seconds=batch_seconds)
    for index, result in asr.decode(list(map(recording_of, clips)), options, label):
        confidence = fmean([word.confidence for word in result.words] or [1.0])
        yield index, Hypothesis(result.text, len(result.words), confidence, result.error)


def trust_in(hypotheses: Sequence[Hypothesis], clips: Sequence[Clip]) -> list[float]:
    """For each clip, from 0 to 1. An accent is a speaker's, so confidence is averaged over all that each one said."""
    speakers = numbered([clip.speaker or group for clip, group in zip(clips, sampling_of(clips).groups, strict=True)])
    words = np.bincount(speakers, [each.words for each in hypotheses])
    sums = np.bincount(speakers, [each.words * each.confidence for each in hypotheses])
    overall = sums.sum() / words.sum() if words.any() else 1.0
    means = (sums + PRIOR_WORDS * overall) / (words + PRIOR_WORDS)
    return (np.minimum(means[speakers] / SURE, 1) ** SHARPNESS).tolist()


def distance(label: str, hypothesis: str) -> float:
    """The share of their characters that differ, from 0 to 1. The start of a long text is enough to tell."""
    return Levenshtein.normalized_distance(characters_of(label[:1000]), characters_of(hypothesis[:1000]))


def word_distance(label: str, hypothesis: str) -> float:
    """The share of their words that differ, from 0 to 1."""
    return Levenshtein.normalized_distance(words_of(label), words_of(hypothesis))


def finding_for(label: str, hypothesis: str, confidence: float) -> str:
    """A key of FINDINGS, or "". Both texts are normalised."""
    if confidence < GUESSING or label == hypothesis:
        return ""
    if label and hypothesis and are_unrelated(label, hypothesis):
        return "language" if differ_in_language(label, hypothesis) else "mismatch"
    surpluses = _surpluses(label, hypothesis)
    if not label or max(surpluses, default=0) >= LEAST_GAP:
        return "missing-text"
    if not hypothesis or (-min(surpluses, default=0) >= LEAST_GAP and confidence >= CONFIDENT):
        return "extra-text"
    return ""


def are_unrelated(label: str, hypothesis: str) -> bool:
    """They are far apart, and not because one is only a part of the other."""
    label, hypothesis = characters_of(label[:1000]), characters_of(hypothesis[:1000])
    return distance(label, hypothesis) >= UNRELATED and fuzz.partial_ratio(label, hypothesis) < 70


def differ_in_language(label: str, hypothesis: str) -> bool:
    """As far as text alone shows it: their scripts differ, or only one of them is English."""
    if len({mode(scripts) for text in (label, hypothesis) if (scripts := scripts_of_letters(text[:200]))}) > 1:
        return True
    are_long = min(len(label.split()), len(hypothesis.split())) >= LANGUAGE_WORDS
    return are_long and looks_english([label]) != looks_english([hypothesis])


def _surpluses(label: str, hypothesis: str) -> list[int]:
    """For each stretch in which they differ, how many more bytes the hypothesis has there than the label."""
    pairs = aligned_words(" ".join(words_of(label)), " ".join(words_of(hypothesis)))
    stretches = (stretch for agree, stretch in groupby(pairs, lambda pair: pair[0] == pair[1]) if not agree)
    return [sum(len(written.encode()) - len(said.encode()) for said, written in stretch) for stretch in stretches]


# Text slips when a transcript loses a line, and every later clip gets the next one's. A row's offset says how many rows
# away its own text is. Offsets stay the same over a run of rows, so they are found together by the Viterbi algorithm,
# and a clip that the model got wrong is carried along by those around it. Shapes: N rows, K offsets.


def shifted_rows(labels: Sequence[str], hypotheses: Sequence[str]) -> dict[int, int | None]:
    """Each row that has another's text -> the row that has its own, or None if that is lost. Texts are normalised."""
    distances = np.ones((len(labels), len(OFFSETS)), np.float32)  # (N, K)
    for row, hypothesis in enumerate(hypotheses):
        for column, offset in enumerate(OFFSETS):
            if hypothesis and 0 <= row + offset < len(labels):
                distances[row, column] = distance(labels[row + offset], hypothesis)
    own = distances[:, MAX_OFFSET]

    costs = np.minimum(distances + MARGIN * (np.array(OFFSETS) != 0), UNRELATED)
    # A short hypothesis could match any label by chance, so it weighs less.
    evidence = np.array([min(len(hypothesis.encode()), MOST_BYTES) for hypothesis in hypotheses])

    sources = {}
    for row, column in enumerate(_cheapest_path(costs * evidence[:, None])):
        source = row + OFFSETS[column]
        if 0 <= source < len(labels) and distances[row, column] < min(own[row], own[source]):
            sources[row] = source
    # At one end of a run is a row whose text has gone to a neighbour, and whose own was never there.
    return {row: None for row in sources.values() if own[row] > 2 * MARGIN} | sources


def _cheapest_path(costs: np.ndarray) -> list[int]:
    """(N, K) -> each row's column. The path starts and ends at offset 0, and pays for each change."""
    columns = np.arange(len(OFFSETS))
    switch_from_zero = SWITCH_COST * (columns != MAX_OFFSET)
    totals, came_from = switch_from_zero, np.zeros(costs.shape, np.int8)
    for row, row_costs in enumerate(costs):
        switched = totals.min() + SWITCH_COST
        came_from[row] = np.where(switched < totals, totals.argmin(), columns)
        totals = np.minimum(totals, switched) + row_costs
    path = [int((totals + switch_from_zero).argmin())]
    for previous in came_from[:0:-1]:
        path.append(int(previous[path[-1]]))
    return path[::-1]
