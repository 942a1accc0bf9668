"""From a model's timed words and a loose transcript to passages whose text is what is said.

`phrases_of` splits the speech at its pauses. `passages_of` aligns the transcript with those phrases, and marks each
passage where the two disagree. `timed_lines` then gives each written word its time.
"""

import statistics
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, groupby, pairwise
from pathlib import Path

from rapidfuzz.distance import Indel

from minasr.align.matching import Link, WordSequence, match
from minasr.align.transcripts import WrittenWord, joined, key_of, split_word
from minasr.core.types import UserError
from minasr.records import Word
from minasr.text.normalizers import written_without_spaces

NO_TEXT, NO_SPEECH, MISMATCH = "speech with no text", "text with no speech", "the text differs from the speech"
MIN_SCORE = 0.5  # a passage with a lower `score` is a mismatch
SIMILAR = 0.5  # two words that are this alike count as one word, misrecognised
WORD_GAP = 0.2  # seconds between words that count as a pause, even if the voice detector found none
BREATH = 0.4  # seconds: a shorter sound with no words in it is part of the pause
# A run of words that differ is a mismatch, and not a misrecognition, if the two sides' lengths are this far apart:
LENGTH_GAP_LETTERS, LENGTH_GAP_SHARE = 9, 0.5  # whichever is more
NUMERAL_LETTERS = 10  # and this many more with a numeral, which may be said in many ways
# Or if both sides are longer than this, and have less than this share of their letters in common:
LONG_RUN_LETTERS, LONG_RUN_MIN_SCORE = 25, 0.45
# A passage holds speech that its text lacks if it lasts over this many times as long as the text should, and this more:
SLOWEST_PACE, SPARE_SECONDS = 1.8, 1.5
# Of a transcript, this much must be recognised in runs, or else this much in all, as in a list of words with pauses.
# Any other text has single words in common with the speech, but few runs.
LEAST_IN_RUNS, LEAST_IN_ALL = 0.25, 0.8
RUN_LETTERS, RUN_PAUSE = 12, 1.0  # a run has at least this many letters, and no pause of more seconds than this


@dataclass
class Phrase:
    """Speech from one pause to the next."""

    start: float
    end: float
    words: list[Word] = field(default_factory=list)


@dataclass
class Passage:
    """Phrases and the text for them. Either may be missing."""

    phrases: list[Phrase]
    pairs: list[tuple[Word | None, WrittenWord | None, float]]  # aligned, with their similarity
    fault: str | None = None  # why it cannot be trained on

    @property
    def written(self) -> list[WrittenWord]:
        return [written for _, written, _ in self.pairs if written]

    @property
    def recognised(self) -> list[Word]:
        return [word for word, _, _ in self.pairs if word]

    @property
    def score(self) -> float:
        """From 0 to 1: the share of their letters that the recognised and the written words have in common."""
        recognised = "".join(key_of(word.text) for word in self.recognised)
        return Indel.normalized_similarity(recognised, "".join(word.key for word in self.written))

    @property
    def speech_seconds(self) -> float:
        return sum(phrase.end - phrase.start for phrase in self.phrases)


def phrases_of(words: Sequence[Word], speech: Sequence[tuple[float, float]] | None) -> list[Phrase]:
    """Give each recognised word to a stretch of speech. Word times are rough, so the pauses come from `speech`."""
    runs = _speech_from_words(words) if speech is None else [Phrase(start, end) for start, end in speech]
    pauses = [(before.end + after.start) / 2 for before, after in pairwise(runs)]
    for word in _spoken_parts(words) if runs else ():
        runs[bisect(pauses, (word.start + word.end) / 2)].words.append(word)

    phrases = []
    for run in runs:
        phrases.append(Phrase(run.start, run.end, run.words[:1]))
        for before, word in pairwise(run.words):
            if WORD_GAP <= word.start - before.end < 1 and run.start < before.end and word.start < run.end:
                middle = phrases[-1].end = (before.end + word.start) / 2
                phrases.append(Phrase(middle, run.end))
            phrases[-1].words.append(word)
    return [phrase for phrase in phrases if phrase.words or phrase.end - phrase.start > BREATH]


def _speech_from_words(words: Sequence[Word]) -> list[Phrase]:
    """With no voice detector, speech is wherever the words are."""
    runs: list[Phrase] = []
    for word in words:
        if not runs or word.start - runs[-1].end >= WORD_GAP:
            runs.append(Phrase(word.start, word.end))
        runs[-1].end = word.end
    return runs


def _spoken_parts(words: Sequence[Word]) -> list[Word]:
    """Recognised words, split as written ones are. A mark with no sound stays with the part before it."""
    found: list[Word] = []
    for word in words:
        parts = split_word(word.text)
        step = (word.end - word.start) / len(parts)
        for at, part in enumerate(parts):
            if key_of(part):
                found.append(Word(part, word.start + at * step, word.start + (at + 1) * step, word.confidence))
            elif found:
                space = " " if at == 0 and not written_without_spaces(found[-1].text) else ""
                found[-1] = replace(found[-1], text=found[-1].text + space + part)
    return found


def passages_of(phrases: list[Phrase], written: list[WrittenWord]) -> list[Passage]:
    """Every phrase and every written word is in exactly one passage, in order."""
    words = [word for phrase in phrases for word in phrase.words]
    pauses = [at == 0 for phrase in phrases for at in range(len(phrase.words))] + [True]
    marks = [True] + [word.ends_phrase for word in written]
    links = match(
        WordSequence([key_of(word.text) for word in words], pauses), WordSequence([word.key for word in written], marks)
    )

    passages, remaining = [], iter(phrases)
    phrase = next(remaining, None)
    for part in _cut_at_pauses(links, pauses, marks):
        pairs = [(None if i is None else words[i], None if j is None else written[j], alike) for i, j, alike in part]
        passage = Passage([], pairs)
        words_left = len(passage.recognised)
        while phrase and words_left:
            if phrase.words or passage.phrases:
                passage.phrases.append(phrase)
            else:  # speech between two passages, in which the model found no words
                passages.append(Passage([phrase], []))
            words_left -= len(phrase.words)
            phrase = next(remaining, None)
        passages.append(passage)
    passages += [Passage([each], []) for each in ([phrase, *remaining] if phrase else [])]

    paces = [each.speech_seconds / _spoken_length(each.written) for each in passages if each.phrases and each.written]
    usual_pace = statistics.median(paces or [0.07])  # seconds a letter
    for passage in passages:
        passage.fault = _fault(passage, usual_pace)
    return passages


def _cut_at_pauses(links: list[Link], pauses: list[bool], marks: list[bool]) -> Iterator[list[Link]]:
    """Cut at each pause whose place in the text is sure."""

    def sure(side: list[Link]) -> bool:
        """`side` is the links next to a pause, nearest first. It must start with a matched word or a long gap."""
        long_gap = len(side) == 3 and all(link.written is None for link in side)
        return long_gap or side[0].similarity >= SIMILAR

    first = i = j = 0
    for at, link in enumerate(links):
        if at and pauses[i]:
            before, after = links[max(at - 3, 0) : at][::-1], links[at : at + 3]
            # A line may end in mid-sentence, where a word that the model missed could lie on either side.
            if marks[j] or (sure(before) and sure(after)):
                yield links[first:at]
                first = at
        i, j = i + (link.recognised is not None), j + (link.written is not None)
    if links:
        yield links[first:]


def _fault(passage: Passage, usual_pace: float) -> str | None:
    if not passage.written:
        return NO_TEXT
    if not passage.phrases:
        return NO_SPEECH
    for similar, pairs in groupby(passage.pairs, key=lambda pair: pair[2] >= SIMILAR):
        if similar:
            continue
        # A misrecognition is about as long as the true words, and sounds like them. A missing sentence does neither.
        differing = Passage([], list(pairs))
        said, written = _spoken_length(differing.recognised), _spoken_length(differing.written)
        texts = [word.text for word in differing.recognised] + [word.text for word in differing.written]
        has_numerals = any(character.isdigit() for character in "".join(texts))
        allowed_gap = max(LENGTH_GAP_LETTERS, LENGTH_GAP_SHARE * max(said, written))
        if abs(said - written) > allowed_gap + (NUMERAL_LETTERS if has_numerals else 0):
            return MISMATCH
        if min(said, written) > LONG_RUN_LETTERS and differing.score < LONG_RUN_MIN_SCORE and not has_numerals:
            return MISMATCH
    # Speech that both the model and the text left out shows only in the time that it takes.
    too_slow = passage.speech_seconds > SPARE_SECONDS + SLOWEST_PACE * usual_pace * _spoken_length(passage.written)
    return MISMATCH if too_slow or passage.score < MIN_SCORE else None


def _spoken_length(words: Sequence[WrittenWord | Word]) -> int:
    """Their length in letters, as a measure of how long they take to say. A digit counts as a five-letter word."""
    keys = "".join(key_of(word.text) for word in words)
    return len(keys) + 4 * sum(map(str.isdigit, keys))


def faults(passages: list[Passage], offset: float = 0.0) -> Iterator[tuple[str, float | None, float | None, str]]:
    """(reason, start, end, text) for each stretch where the speech and the text disagree. `offset` shifts the times."""
    for fault, group in groupby(passages, key=lambda passage: passage.fault):
        members = list(group)
        phrases = [phrase for passage in members for phrase in passage.phrases]
        text = joined(word for passage in members for word in passage.written)
        if fault == NO_TEXT:
            text = " ".join(word.text for phrase in phrases for word in phrase.words)
        if fault == NO_SPEECH:
            yield fault, None, None, text
        elif fault:
            yield fault, offset + phrases[0].start, offset + phrases[-1].end, text


def timed_lines(passages: list[Passage]) -> dict[int, list[Word]]:
    """Each line's words, or graphemes in a script without spaces. The text of each has any space that comes before it.

    A word that the model recognised takes the model's times. Any others share the time between two such words.
    """
    words: list[Word] = []
    for passage in passages:
        now = max(words[-1].end if words else 0.0, passage.phrases[0].start if passage.phrases else 0.0)
        runs = [(similar, list(run)) for similar, run in groupby(passage.pairs, key=lambda pair: pair[2] >= SIMILAR)]
        for number, (similar, pairs) in enumerate(runs):
            if similar:
                for word, text, similarity in pairs:
                    assert word and text  # or they could not be similar
                    confidence = word.confidence * similarity
                    words.append(Word(text.text, round(word.start, 3), round(word.end, 3), confidence))
                now = words[-1].end
                continue
            run = Passage([], pairs)
            following = runs[number + 1][1][0][0] if number + 1 < len(runs) else None
            end = following.start if following else passage.phrases[-1].end if passage.phrases else now
            start, end = (run.recognised[0].start, run.recognised[-1].end) if run.recognised else (min(now, end), end)
            # However much speech lies there, a word takes no longer than it could take to say.
            letters = [0, *accumulate(len(word.key) for word in run.written)]
            pace = min((end - start) / max(letters[-1], 1), 0.5)
            for own, before, after in zip(run.written, letters, letters[1:], strict=False):
                words.append(Word(own.text, round(start + pace * before, 3), round(start + pace * after, 3), 0.0))

    lines: dict[int, list[Word]] = {}
    for timed, own in zip(_monotonic(words), (word for passage in passages for word in passage.written), strict=True):
        lines.setdefault(own.line, []).append(replace(timed, text=f" {timed.text}") if own.spaced else timed)
    return lines


def _monotonic(words: list[Word]) -> list[Word]:
    """With no time earlier than the one before it."""
    times = list(accumulate((time for word in words for time in (word.start, word.end)), max))
    return [Word(word.text, times[2 * at], times[2 * at + 1], word.confidence) for at, word in enumerate(words)]


def refuse_other_text(lines: Iterable[list[Word]], source: Path) -> None:
    """From `timed_lines`. A run is recognised words that follow one another in the speech too."""
    runs, total, previous_end = [0], 0, 0.0
    for word in chain.from_iterable(lines):
        size = len(word.text.strip().encode())  # in bytes, so a Chinese character counts as three
        if not word.confidence or word.start - previous_end > RUN_PAUSE:
            runs.append(0)
        runs[-1] += size if word.confidence else 0
        total, previous_end = total + size, word.end
    in_runs = sum(run for run in runs if run >= RUN_LETTERS)
    if in_runs <= LEAST_IN_RUNS * total and sum(runs) <= LEAST_IN_ALL * total:
        raise UserError(
            f"Too little of {source} was found in the speech. Check that all of it belongs to this recording, "
            "and that the model knows its language."
        )


def between_spaces(lines: Iterable[list[Word]]) -> list[Word]:
    """From `timed_lines`, the words as the transcript has them: a run of graphemes is one again."""
    words: list[Word] = []
    for line in lines:
        for at, part in enumerate(line):
            if at and not part.text.startswith(" "):
                before = words.pop()
                part = Word(before.text + part.text, before.start, part.end, min(before.confidence, part.confidence))
            words.append(replace(part, text=part.text.lstrip()))
    return words
