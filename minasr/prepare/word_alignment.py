"""`--align`: a time for every word of a transcript."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby

from minasr.prepare.passages import NO_SPEECH, NO_TEXT, SIMILAR, Passage
from minasr.prepare.transcripts import joined
from minasr.records import Word


def timed_lines(passages: list[Passage]) -> dict[int, list[Word]]:
    """Each line's words, or graphemes in a script without spaces. The text of each has any space that comes before it.

    One that the model recognised takes its time, and those between two such share the rest.
    """
    words: list[Word] = []
    for passage in passages:
        now = max(words[-1].end if words else 0.0, passage.phrases[0].start if passage.phrases else 0.0)
        runs = [(similar, list(run)) for similar, run in groupby(passage.pairs, key=lambda pair: pair[2] >= SIMILAR)]
        for number, (similar, pairs) in enumerate(runs):
            if similar:
                words += [
                    Word(text.text, *_rounded(word), word.confidence * similarity)
                    for word, text, similarity in pairs
                    if word and text
                ]
                now = words[-1].end
                continue
            run = Passage([], pairs)
            following = runs[number + 1][1][0][0] if number + 1 < len(runs) else None
            end = following.start if following else passage.phrases[-1].end if passage.phrases else now
            start, end = (run.recognised[0].start, run.recognised[-1].end) if run.recognised else (min(now, end), end)
            # However much speech lies there, a word takes no longer than it could take to say.
            letters = [0, *accumulate(len(word.key) for word in run.written)]
            pace = min((end - start) / max(letters[-1], 1), 0.5)
            for word, before, after in zip(run.written, letters, letters[1:], strict=False):
                words.append(Word(word.text, round(start + pace * before, 3), round(start + pace * after, 3), 0.0))

    lines: dict[int, list[Word]] = {}
    for timed, own in zip(_in_order(words), (word for passage in passages for word in passage.written), strict=True):
        lines.setdefault(own.line, []).append(replace(timed, text=f" {timed.text}") if own.spaced else timed)
    return lines


def _rounded(word: Word) -> tuple[float, float]:
    return round(word.start, 3), round(word.end, 3)


def _in_order(words: list[Word]) -> list[Word]:
    times = list(accumulate((time for word in words for time in (word.start, word.end)), max))
    return [Word(word.text, times[2 * at], times[2 * at + 1], word.confidence) for at, word in enumerate(words)]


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


def faults(passages: list[Passage]) -> Iterator[tuple[str, float | None, float | None, str]]:
    """(reason, start, end, text) for each stretch where the speech and the text disagree."""
    for fault, group in groupby(passages, key=lambda passage: passage.fault):
        members = list(group)
        phrases = [phrase for passage in members for phrase in passage.phrases]
        text = joined(word for passage in members for word in passage.written)
        if fault == NO_TEXT:
            text = " ".join(word.text for phrase in phrases for word in phrase.words)
        if fault == NO_SPEECH:
            yield fault, None, None, text
        elif fault:
            yield fault, phrases[0].start, phrases[-1].end, text
