"""The cues of an SRT or WebVTT file, each with the place of its times in the file, to change those alone."""

import html
import re
from itertools import pairwise
from typing import NamedTuple

_TIME = r"(?:\d+:)?\d\d?:\d\d?(?:[.,:]\d{1,3})?"
_TIMING = re.compile(rf"(?m)^[\ufeff \t]*({_TIME})[ \t]*-+>[ \t]*({_TIME})[^\r\n]*")
# <i>, </font>, <v Anna>, a word's own time as in <00:00:01.500>, and {\an8}
_MARKUP = re.compile(r"<rt>.*?</rt>|</?[a-zA-Z][^<>]*>|<\d[\d:.]*>|{\\[^{}]*}")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]  # without their markup
    start_at: tuple[int, int]  # where each time stands in the file's text
    end_at: tuple[int, int]


def cues_in(text: str) -> list[Cue]:
    timings = list(_TIMING.finditer(text.replace("\r", "\n")))  # which leaves every character in its place
    cues = []
    for timing, following in pairwise([*timings, None]):
        assert timing is not None
        body = text[timing.end() : following.start() if following else None]
        lines = _spoken_lines(re.split(r"\r\n|\r|\n", body)[1:], is_last=following is None)
        cues.append(Cue(_seconds(timing[1]), _seconds(timing[2]), lines, timing.span(1), timing.span(2)))
    return cues


def _spoken_lines(lines: list[str], is_last: bool) -> list[str]:
    """Of all between two lines of times: without the next cue's number or name, or WebVTT's notes and styles."""
    body = "\n".join(line.rstrip("\x1a") for line in lines)
    if not is_last:  # a name follows a blank line, and a number may follow the text at once
        body, names = re.subn(r"(\A|\n)[ \t]*\n[^\n]*\S[^\n]*\n\Z|\n[ \t]*\n\d+\s*\Z", "", body)
        body = body if names else re.sub(r"(?<=\S)[ \t]*\n\d+[ \t]*\n\Z", "", body)
    blocks = re.split(r"\n\s*\n", body)
    kept = [blocks[0], *(block for block in blocks[1:] if not re.match(r"\s*(NOTE|STYLE|REGION)\b", block))]
    plain = html.unescape(_MARKUP.sub("", "\n".join(kept))).replace("\\N", "\n").replace("\\h", " ")
    return [line.strip() for line in plain.split("\n") if line.strip()]


def _seconds(written: str) -> float:
    parts = re.split("[.,:]", written)
    has_fraction = len(parts) == 4 or not written.replace(":", "").isdigit()
    fraction = float(f"0.{parts.pop()}") if has_fraction else 0.0
    return fraction + sum(int(part) * 60**place for place, part in enumerate(reversed(parts)))


def without_rolling(cues: list[Cue]) -> list[list[str]]:
    """Each cue's new lines. Automatic captions roll: a cue begins with the last lines of the one before."""
    texts, previous = [], list[str]()
    for cue in cues:
        repeated = next((count for count in range(len(previous), 0, -1) if previous[-count:] == cue.lines[:count]), 0)
        texts.append(cue.lines[repeated:])
        previous = cue.lines or previous
    shorter = sum(len(new) < len(cue.lines) for new, cue in zip(texts, cues, strict=True))
    rolls = shorter > max(len(cues) / 2, 2) and any(
        0 < len(new) < len(cue.lines) for new, cue in zip(texts, cues, strict=True)
    )
    return texts if rolls else [cue.lines for cue in cues]
