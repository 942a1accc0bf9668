"""Timed words -> cues that end at sentences, clauses and pauses -> SRT or WebVTT."""

import math
import unicodedata
from collections.abc import Sequence
from html import escape

import regex

from minasr.corpus.normalizers import join_texts, written_without_spaces
from minasr.records import Segment, Word

LINE_WIDTH, MAX_SECONDS = 42, 7.0  # the defaults; a cue has up to two lines
MIN_SECONDS = 1.0
LONG_PAUSE = 1.5  # no cue stays on screen across one


def width_of(text: str) -> int:
    """In grapheme clusters, of which the wide ones of Chinese and Japanese count twice."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(cluster[0]) in "WF") for cluster in regex.findall(r"\X", text))


def _break_cost(text: str) -> float:
    """How much it hurts reading to break after this text."""
    if regex.search(r"[\p{Sentence_Terminal}…]\p{P}*$", text) and not regex.search(r"\b\p{Lu}\p{Ll}?s?\.$", text):
        return 0.0  # but not after "Mr." or an initial
    return 1.0 if regex.search(r"[\p{Terminal_Punctuation}—–]\p{P}*$", text) else 3.0


def lines_of(text: str, width: int) -> list[str] | None:
    """One line, or two of similar length that break at punctuation if they can. None if two are not enough."""
    if width_of(text) <= width:
        return [text]
    if width_of(text) > 2 * width + 1:
        return None
    # Never before a mark or inside a cluster, nor after a Thai vowel that is written before its consonant.
    between = r"\X(?<![เ-ไ])(?!\p{P})" if written_without_spaces(text) else " "
    splits = [(text[: found.end()].strip(), text[found.end() :].strip()) for found in regex.finditer(between, text)]
    fitting = [split for split in splits if all(0 < width_of(line) <= width for line in split)]
    best = min(
        fitting,
        key=lambda split: abs(width_of(split[0]) - width_of(split[1])) + 8 * _break_cost(split[0]),
        default=None,
    )
    return list(best) if best else None


def cues(words: Sequence[Word], width: int = LINE_WIDTH, max_seconds: float = MAX_SECONDS) -> list[Segment]:
    """Words in groups that each fit the screen, with the lowest total cost, by dynamic programming."""
    if not words:
        return []
    words = _whole_clusters(words)
    pauses = [after.start - before.end for before, after in zip(words, words[1:], strict=False)] + [math.inf]
    break_costs = [
        _break_cost(word.text) * max(1 - max(pause, 0) / 0.8, 0.1) for word, pause in zip(words, pauses, strict=True)
    ]

    best: list[tuple[float, int]] = [
        (0.0, 0)
    ]  # for the first n words: the lowest cost, and where their last cue starts
    for end in range(1, len(words) + 1):
        options, inside = [], 0.0
        for start in range(end - 1, -1, -1):
            text = join_texts(word.text for word in words[start:end])
            if start < end - 1:
                too_long = words[end - 1].end - words[start].start > max_seconds
                if too_long or pauses[start] > LONG_PAUSE or not lines_of(text, width):
                    break
                inside += 2.5 * (break_costs[start] == 0) + max(pauses[start] - 0.5, 0)  # a better place, passed over
            stranded = 4 * max(1 - width_of(text) / (0.4 * width), 0)
            options.append((best[start][0] + 1 + break_costs[end - 1] + inside + stranded, start))
        best.append(min(options))

    found, end = [], len(words)
    while end:
        start = best[end][1]
        found.append(
            Segment(join_texts(word.text for word in words[start:end]), words[start].start, words[end - 1].end)
        )
        end = start
    return found[::-1]


def _whole_clusters(words: Sequence[Word]) -> list[Word]:
    """A token can be a bare tone mark or a comma, which must stay with the letter before it."""
    whole: list[Word] = []
    for word in words:
        if whole and (regex.match(r"[\p{M}ำ]|[、。，！？]", word.text) or regex.search(r"[เ-ไ]$", whole[-1].text)):
            whole[-1] = Word(whole[-1].text + word.text, whole[-1].start, word.end, whole[-1].confidence)
        else:
            whole.append(word)
    return whole


def timed_lines(words: Sequence[Word], width: int, max_seconds: float) -> list[tuple[float, float, list[str]]]:
    """(start, end, lines). A brief cue lingers so that it can be read, but cues never overlap."""
    found, timed, previous_end = cues(words, width, max_seconds), [], 0.0
    for cue, following in zip(found, [*found[1:], None], strict=False):
        start = max(cue.start, previous_end)
        end = min(max(cue.end, start + MIN_SECONDS), start + max_seconds)
        previous_end = max(min(end, following.start) if following else end, start + 0.01)
        timed.append((start, previous_end, lines_of(cue.text, width) or [cue.text]))
    return timed


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"


# SRT has no escapes, and players read <i> and {\an8} as styling. Look-alike characters keep them text.
_NO_MARKUP = str.maketrans("<>{}\\", "‹›｛｝＼")


def srt(words: Sequence[Word], width: int = LINE_WIDTH, max_seconds: float = MAX_SECONDS) -> str:
    return "".join(
        f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n" + "\n".join(lines).translate(_NO_MARKUP) + "\n\n"
        for number, (start, end, lines) in enumerate(timed_lines(words, width, max_seconds), 1)
    )


def vtt(words: Sequence[Word], width: int = LINE_WIDTH, max_seconds: float = MAX_SECONDS) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_clock(start, '.')} --> {_clock(end, '.')}\n" + escape("\n".join(lines), quote=False) + "\n\n"
        for start, end, lines in timed_lines(words, width, max_seconds)
    )
