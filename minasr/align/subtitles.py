"""Timed words -> cues that end at sentences, clauses and pauses -> SRT or WebVTT."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from html import escape
from itertools import pairwise

import regex

from minasr.options import TranscribeOptions
from minasr.records import Segment, Word
from minasr.text.normalizers import join_texts, written_without_spaces

LINE_WIDTH, MAX_SECONDS = TranscribeOptions.line_width, TranscribeOptions.cue_seconds  # a cue has up to two lines
MAX_CPS = TranscribeOptions.max_cps  # characters a second, which most adults can read
MIN_SECONDS, GAP = 1.0, 0.08  # a cue's shortest time, and the time between two, which shows that the text has changed
LEAD_IN = 0.2  # seconds by which a cue that is still too fast may come before its speech
MOST_WORDS = 120  # in a cue, however wide the lines
LONG_PAUSE = 1.5  # no cue stays on screen across one

# Articles, prepositions and conjunctions belong with the word after them. Any word of one or two letters counts too.
_FUNCTION_WORDS = """
the and but for nor with from into onto upon than that his her its our your their this very was were are had has have
der die das den dem des ein eine einen einem einer und oder aber mit von für auf aus bei nach zum zur
les une aux dans pour par sur avec que qui los las del una con por para dos uma com gli della che per het een van met
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())
TITLES = ("mr.", "mrs.", "ms.", "dr.", "prof.", "st.", "sr.", "sra.")
# SRT has no escapes, and players read <i> and {\an8} as styling. Look-alike characters keep them text.
_NO_MARKUP = str.maketrans("<>{}\\", "‹›｛｝＼")


@lru_cache(maxsize=4096)
def width_of(text: str) -> int:
    """In grapheme clusters, of which the wide ones of Chinese and Japanese count twice."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(cluster[0]) in "WF") for cluster in regex.findall(r"\X", text))


@lru_cache(maxsize=4096)
def _break_cost(text: str) -> float:
    """How much it hurts reading to break after this text, which has any space that follows it."""
    at_space, text = text.endswith(" "), text.strip()
    word = text.rpartition(" ")[2].lower()
    if word in TITLES:
        return 8.0
    if regex.search(r"[\p{Sentence_Terminal}…]\p{P}*$", text) and not regex.search(r"\b\p{Lu}\.$", text):
        return 0.0  # but not after an initial
    if regex.search(r"[\p{Terminal_Punctuation}—–]\p{P}*$", text):
        return 1.0
    if at_space and written_without_spaces(word):  # where a space ends a clause, as in Thai
        return 1.0
    is_function_word = word in FUNCTION_WORDS or regex.fullmatch(r"[\p{Cased}\p{Arabic}\p{Hebrew}]{1,2}", word)
    return 8.0 if is_function_word else 3.0


def lines_of(text: str, width: int) -> list[str] | None:
    """One line, or two of similar length that break at punctuation if they can. None if two are not enough."""
    if width_of(text) <= width:
        return [text]
    if width_of(text) > 2 * width + 1:
        return None
    # Never before a mark or inside a cluster, nor after a Thai vowel that is written before its consonant.
    # Nor inside a Latin word or a number, or after a mark that opens something.
    between = (
        r"\X(?<![เ-ไ\p{Ps}\p{Pi}])(?![\p{Po}\p{Pe}\p{Pf}\p{Pd}ー])(?!(?<=[\p{Latin}0-9]|\d[.,:])[\p{Latin}0-9])"
        if written_without_spaces(text)
        else " "
    )
    options = []
    for at in (found.end() for found in regex.finditer(between, text)):
        lines = [text[:at].strip(), text[at:].strip()]
        first, second = map(width_of, lines)
        if 0 < first <= width and 0 < second <= width:
            options.append((abs(first - second) + 8 * _break_cost(text[:at]), at, lines))
    return min(options)[2] if options else None


def cues(
    words: Sequence[Word], width: int = LINE_WIDTH, max_seconds: float = MAX_SECONDS, text: str = ""
) -> list[Segment]:
    """`text` is the whole transcript. It says where the spaces are, in a script that has few."""
    spaced, previous, at = [], "", 0
    for word in _whole_clusters(words):
        start = text.find(word.text, at)
        if start >= 0 and not text[at:start].strip():
            has_space, at = start > at, start + len(word.text)
        else:
            has_space = join_texts([previous, word.text]) != previous + word.text
        spaced.append(replace(word, text=f" {word.text}") if has_space else word)
        previous = word.text
    return _best_cues(spaced, width, max_seconds)


def _text_of(words: Iterable[Word]) -> str:
    return "".join(word.text for word in words).strip()


def _best_cues(words: Sequence[Word], width: int, max_seconds: float) -> list[Segment]:
    """Groups that each fit the screen, with the lowest total cost, by dynamic programming.

    Each word's text has any space that comes before it.
    """
    if not words:
        return []
    words = _whole_clusters(words)
    pauses = [after.start - before.end for before, after in pairwise(words)] + [math.inf]
    spaces_after = [" " if word.text.startswith(" ") else "" for word in words[1:]] + [""]
    break_costs = [
        _break_cost(word.text + space) * max(1 - max(pause, 0) / 0.8, 0.1)
        for word, space, pause in zip(words, spaces_after, pauses, strict=True)
    ]

    best = [(0.0, 0)]  # for the first n words: the lowest cost, and where their last cue starts
    for end in range(1, len(words) + 1):
        options, inside, spaced = [], 0.0, ""
        for start in range(end - 1, max(end - 1 - MOST_WORDS, -1), -1):
            spaced = words[start].text + spaced
            text = spaced.strip()
            lines = lines_of(text, width)
            if start < end - 1:
                too_long = words[end - 1].end - words[start].start > max_seconds
                if too_long or pauses[start] > LONG_PAUSE or not lines:
                    break
                inside += 2.5 * (break_costs[start] == 0) + max(pauses[start] - 0.5, 0)  # a better place, passed over
            too_short = 4 * max(1 - width_of(text) / (0.4 * width), 0)
            inside_line = _break_cost(lines[0]) / 4 if lines and len(lines) > 1 else 0.0
            # A fast stretch is better joined to words that have a pause after them.
            room = min(words[end - 1].end + pauses[end - 1] - GAP - words[start].start, max_seconds)
            too_fast = min(max(len(text) / max(room, 0.1) - MAX_CPS - 1, 0), 4)
            cost = best[start][0] + 1 + break_costs[end - 1] + inside + too_short + inside_line + too_fast
            options.append((cost, start))
        best.append(min(options))

    found, end = [], len(words)
    while end:
        start = best[end][1]
        found.append(Segment(_text_of(words[start:end]), words[start].start, words[end - 1].end))
        end = start
    return found[::-1]


def _whole_clusters(words: Sequence[Word]) -> list[Word]:
    """A token can be a bare tone mark or a comma, which must stay with the letter before it."""
    whole: list[Word] = []
    for word in words:
        text = word.text.lstrip()
        if whole and (regex.match(r"[\p{M}ำ]|[、。，！？]", text) or regex.search(r"[เ-ไ]$", whole[-1].text)):
            whole[-1] = Word(whole[-1].text + text, whole[-1].start, word.end, whole[-1].confidence)
        else:
            whole.append(word)
    return whole


def cues_of_lines(lines: Iterable[Sequence[Word]], width: int, max_seconds: float) -> list[Segment]:
    """From `timed_lines`. A script whose lines fit the screen keeps them as its cues, and any other is one text."""
    lines = list(lines)
    whole = [Segment(_text_of(line), line[0].start, line[-1].end) for line in lines]
    fits = [lines_of(each.text, width) is not None for each in whole]
    if len(lines) < 2 or sum(fits) < len(lines) / 2:
        words = [replace(word, text=word.text.lstrip()) for line in lines for word in line]
        return cues(words, width, max_seconds, join_texts(each.text for each in whole))
    found = []
    for line, cue, fit in zip(lines, whole, fits, strict=True):
        found += [cue] if fit else _best_cues(line, width, max_seconds)
    return found


def on_screen(
    found: Sequence[Segment], width: int, max_seconds: float, max_cps: float
) -> list[tuple[float, float, list[str]]]:
    """(start, end, lines). A cue is held into the pause after it until it can be read, but cues never overlap."""
    timed, previous_end = [], -GAP
    for cue, following in zip(found, [*found[1:], None], strict=False):
        needed = min(max(len(cue.text) / max_cps, MIN_SECONDS), max_seconds)
        start = max(cue.start, previous_end, 0.0)
        end = max(cue.end, start + needed)
        if following:
            end = min(end, max(following.start - GAP, (start + following.start) / 2))
        if len(cue.text) / max_cps > end - start:
            start = min(start, max(end - needed, start - LEAD_IN, previous_end + GAP, 0.0))
        previous_end = max(min(end, start + max_seconds), start + 0.01)
        timed.append((start, previous_end, lines_of(cue.text, width) or [cue.text]))
    return timed


def _with_direction_marks(lines: list[str]) -> str:
    """Players lay a line out from the left unless told otherwise, which puts a right-to-left one's full stop first."""
    directions = [unicodedata.bidirectional(each) for each in "".join(lines) if each.isalpha()]
    if 2 * sum(each in ("R", "AL") for each in directions) <= len(directions):
        return "\n".join(lines)

    def mark(edge: str) -> str:
        return "" if unicodedata.bidirectional(edge) in ("R", "AL", "NSM") else "\N{RIGHT-TO-LEFT MARK}"

    return "\n".join(mark(line[0]) + line + mark(line[-1]) for line in lines)


def clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"


def srt(found: Sequence[Segment], width: int, max_seconds: float, max_cps: float) -> str:
    return "".join(
        f"{number}\n{clock(start, ',')} --> {clock(end, ',')}\n"
        + _with_direction_marks(lines).translate(_NO_MARKUP)
        + "\n\n"
        for number, (start, end, lines) in enumerate(on_screen(found, width, max_seconds, max_cps), 1)
    )


def vtt(found: Sequence[Segment], width: int, max_seconds: float, max_cps: float) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{clock(start, '.')} --> {clock(end, '.')}\n" + escape(_with_direction_marks(lines), quote=False) + "\n\n"
        for start, end, lines in on_screen(found, width, max_seconds, max_cps)
    )
