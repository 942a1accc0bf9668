"""The times that a transcript has when it was copied from a player, a meeting tool or subtitles. Nobody says them."""

import re

_TIME = r"(?:\d\d?:)?\d\d?:\d\d(?:[.,]\d+)?"
_STAMP = rf"[\[(]?{_TIME}(?:\s*-+>\s*{_TIME})?[\])]?"
_ALONE = re.compile(rf"\s*{_STAMP}\s*$")
_FIRST = re.compile(rf"\s*{_STAMP}(?=\s)")  # as in "0:06 text"
_NAME = r"[^\W_a-z][\w.'’-]*"  # which does not start with a small letter
_HEADING = re.compile(rf"\s*{_NAME}(?:,? {_NAME}){{0,2}}\s+{_STAMP}\s*$")  # as in "Anna Lee  0:03"


def without_timestamps(lines: list[str]) -> tuple[list[str], list[str]]:
    """As many lines, some now empty; and what was taken out. A time that may be speech goes only if it is a habit."""
    patterns = [_ALONE]
    openings = [found[0] for line in lines if (found := _FIRST.match(line))]
    are_usual = len(openings) > len(list(filter(str.strip, lines))) / 2
    if are_usual and (len(openings) > 1 or not re.fullmatch(_TIME, openings[0].strip())):
        patterns.append(_FIRST)
    if sum(bool(_HEADING.match(line)) for line in lines) > 1 and _HEADING.match(next(filter(str.strip, lines))):
        patterns.append(_HEADING)

    kept, removed = list(lines), []
    for at, line in enumerate(lines):
        if found := next(filter(None, (pattern.match(line) for pattern in patterns)), None):
            kept[at] = line[found.end() :]
            removed.append(found[0].strip())
            if ">" in found[0] and at and kept[at - 1].strip().isdecimal():  # a cue's number
                kept[at - 1] = ""
    return kept, removed
