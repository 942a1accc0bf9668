"""Timed words -> SRT or WebVTT, in cues short enough to read."""

import textwrap
from collections.abc import Iterator, Sequence
from html import escape

from minasr.text.normalizers import join_texts, written_without_spaces
from minasr.types import Word

LINE_WIDTH, MOST_LINES = 42, 2
MOST_SECONDS, LEAST_SECONDS, PAUSE_SECONDS = 7.0, 1.0, 0.8


def _lines(words: Sequence[Word]) -> list[str]:
    text = join_texts(word.text for word in words)
    return textwrap.wrap(text, LINE_WIDTH // 2 if written_without_spaces(text) else LINE_WIDTH, break_on_hyphens=False)


def _groups(words: Sequence[Word]) -> Iterator[list[Word]]:
    group: list[Word] = []
    for word in words:
        if group:
            too_long = len(_lines([*group, word])) > MOST_LINES or word.end - group[0].start > MOST_SECONDS
            sentence_over = group[-1].text.endswith(tuple(".?!。？！।")) and len(group) > 2
            if too_long or sentence_over or word.start - group[-1].end > PAUSE_SECONDS:
                yield group
                group = []
        group.append(word)
    if group:
        yield group


def cues(words: Sequence[Word]) -> Iterator[tuple[float, float, list[str]]]:
    """(start, end, lines). A brief cue lingers so that it can be read, but cues never overlap."""
    groups, previous_end = list(_groups(words)), 0.0
    for group, following in zip(groups, [*groups[1:], None], strict=False):
        start = max(group[0].start, previous_end)
        end = min(max(group[-1].end, start + LEAST_SECONDS), start + MOST_SECONDS)
        previous_end = max(min(end, following[0].start) if following else end, start + 0.01)
        yield start, previous_end, _lines(group)


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"


# SRT has no escapes, and players read <i> and {\an8} as styling. Look-alike characters keep them text.
_NO_MARKUP = str.maketrans("<>{}\\", "‹›｛｝＼")


def srt(words: Sequence[Word]) -> str:
    return "".join(
        f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n" + "\n".join(lines).translate(_NO_MARKUP) + "\n\n"
        for number, (start, end, lines) in enumerate(cues(words), 1)
    )


def vtt(words: Sequence[Word]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_clock(start, '.')} --> {_clock(end, '.')}\n" + escape("\n".join(lines), quote=False) + "\n\n"
        for start, end, lines in cues(words)
    )
