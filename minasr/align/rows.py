"""Join the passages that have no fault into rows of a corpus."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from minasr.align.passages import MISMATCH, Passage, Phrase
from minasr.align.transcripts import WrittenWord, joined, key_of
from minasr.records import Segment
from minasr.text.normalizers import written_without_spaces
from minasr.text.repetition import is_runaway

MAX_SECONDS = 29.0  # of speech; with its margins, a row fits Whisper's 30 s
ENOUGH_SECONDS = 8.0  # a row this long ends with its sentence
LONGEST_PAUSE = 2.0  # seconds inside a row
MARGIN = 0.25  # seconds kept on either side
TOO_LONG, UNSURE = "over 30 s with no pause to cut at", "the model is unsure"


class Row(NamedTuple):
    start: float
    end: float
    text: str
    score: float  # the match with the transcript; or, for the model's own text, its confidence


def rows_of(passages: list[Passage], duration: float, by_model: bool, longest: float = MAX_SECONDS) -> Iterator[Row]:
    """Rows of up to `longest` seconds of speech. A passage that cannot be in any has its `fault` set."""
    for at, passage in enumerate(passages):
        beside = passages[max(at - 1, 0) : at] + passages[at + 1 : at + 2]
        if passage.fault:
            continue
        if passage.phrases[-1].end - passage.phrases[0].start > longest:
            passage.fault = TOO_LONG
        elif not by_model and beside and all(each.fault for each in beside) and len(joined(passage.written)) < 10:
            passage.fault = MISMATCH  # a word or two among mismatches may match by chance

    phrases = [phrase for passage in passages for phrase in passage.phrases]
    padded = dict(zip(map(id, phrases), with_margins(phrases, duration), strict=True))
    for row in _grouped(passages, longest):
        (start, _), (_, end) = padded[id(row.phrases[0])], padded[id(row.phrases[-1])]
        score = confidence(row) if by_model else row.score
        yield Row(round(start, 2), round(end, 2), joined(row.written), round(score, 3))


def with_margins(speech: Sequence[Phrase | Segment], duration: float) -> Iterator[tuple[float, float]]:
    """Each one's start and end, with a margin that reaches at most halfway to the speech beside it."""
    limits = [0.0, *((before.end + after.start) / 2 for before, after in pairwise(speech)), duration]
    for each, (earliest, latest) in zip(speech, pairwise(limits), strict=False):
        yield max(each.start - MARGIN, earliest), min(each.end + MARGIN, latest)


def _grouped(passages: list[Passage], longest: float) -> Iterator[Passage]:
    words = [word for passage in passages for word in passage.written]
    # A transcript with hardly any full stops has a sentence on each line.
    by_lines = sum(word.ends_sentence for word in words) < sum(word.ends_line for word in words) / 10
    row = Passage([], [])
    for passage in passages:
        if row.phrases and (passage.fault or _is_complete(row, passage, longest, by_lines)):
            yield row
            row = Passage([], [])
        if not passage.fault:
            row.phrases += passage.phrases
            row.pairs += passage.pairs
    if row.phrases:
        yield row


def _is_complete(row: Passage, following: Passage, longest: float, by_lines: bool) -> bool:
    start, end = row.phrases[0].start, row.phrases[-1].end
    pause = following.phrases[0].start - end
    if following.phrases[-1].end - start > longest or pause > LONGEST_PAUSE:
        return True
    if row.written[-1].ends_sentence or (by_lines and row.written[-1].ends_line):
        return end - start > ENOUGH_SECONDS
    return end - start > 2 * ENOUGH_SECONDS and pause > 0.3


def model_labelled(phrases: list[Phrase], min_confidence: float, longest: float = MAX_SECONDS) -> list[Passage]:
    """Passages whose text is the model's own. Each is a sentence, or as much of one as lies between long pauses."""
    passages: list[Passage] = []
    previous = ""
    for phrase in phrases:
        if not passages or _ends_before(passages[-1], phrase, longest):
            passages.append(Passage([], []))
        passages[-1].phrases.append(phrase)
        for word in phrase.words:
            spaced = not (written_without_spaces(previous) or written_without_spaces(word.text))
            passages[-1].pairs.append((word, WrittenWord(word.text, key_of(word.text), spaced), 1.0))
            previous = word.text
    for passage in passages:
        has_wordless_speech = not all(phrase.words for phrase in passage.phrases)
        loops = is_runaway(joined(passage.written), passage.speech_seconds)
        if has_wordless_speech or loops or confidence(passage) < min_confidence:
            passage.fault = UNSURE
    return passages


def _ends_before(passage: Passage, following: Phrase, longest: float) -> bool:
    is_finished = not passage.written or passage.written[-1].ends_sentence
    is_full = following.end - passage.phrases[0].start > min(15, longest)
    return is_finished or is_full or following.start - passage.phrases[-1].end > 0.4


def confidence(passage: Passage) -> float:
    return fmean(word.confidence for word in passage.recognised)
