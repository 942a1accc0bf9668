"""`--retime`: the same subtitle file, with new times. Nothing else in it changes, not even its encoding."""

import codecs
from bisect import bisect_left
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from minasr.align.passages import refuse_other_text
from minasr.align.subtitles import GAP, clock
from minasr.align.transcripts import Cue, cues_in, without_rolling
from minasr.core.types import UserError
from minasr.data.formats.textfile import encoding_of, file_bytes, read_text
from minasr.records import Word
from minasr.utils import log

LEAST_RECOGNISED = 0.3  # of a cue's words, for it to count as found
MOST_DRIFT = 0.25  # seconds in a second; between 24 and 30 frames a second, it is this much
SHORTEST = 0.2  # seconds that a cue lasts at least
_MARKS = {codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class SubtitleFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        data = file_bytes(path)
        # These codecs leave a byte order mark in the text, so that it is written again.
        marked = next((codec for mark, codec in _MARKS.items() if data.startswith(mark)), None)
        self.path, self.encoding = path, marked or encoding_of(data, encoding).removesuffix("-sig")
        self.text = read_text(path, self.encoding)
        self.cues = cues_in(self.text, str(path))
        if not self.cues:
            raise UserError(f"{path} has no cues with times. Give SRT or WebVTT; for plain text, use --align.")

    def retimed(self, align: Callable[[Iterable[str]], dict[int, list[Word]]]) -> bytes:
        """`align` gives the timed words of each of the lines that it is given."""
        spoken = align(map("\n".join, without_rolling(self.cues)))
        found = {at: words for at, words in spoken.items() if _is_found(words)}
        refuse_other_text(spoken.values() if found else (), self.path)
        times = _new_times(self.cues, found)
        for at in sorted(spoken.keys() - found.keys()):
            text = " ".join(self.cues[at].lines)[:80]
            log.warning("Cue %d was not found in the speech, so it moves with its neighbours: %r", at + 1, text)

        parts, copied = [], 0
        for cue, (start, end) in zip(self.cues, times, strict=True):
            # Its words' times move with it, and close up if it has become shorter.
            scale = min((end - start) / max(cue.end - cue.start, 0.001), 1)
            inside = [min(start + scale * max(time.seconds - cue.start, 0), end) for time in cue.times[2:]]
            for (_, (first, last)), seconds in zip(cue.times, [start, end, *inside], strict=True):
                parts += [self.text[copied:first], clock(seconds, "." if "." in self.text[first:last] else ",")]
                copied = last
        return "".join([*parts, self.text[copied:]]).encode(self.encoding)


def _is_found(words: list[Word]) -> bool:
    return sum(word.confidence > 0 for word in words) >= LEAST_RECOGNISED * len(words)


def _distance(one: Cue, other: Cue) -> float:
    return max(one.start - other.end, other.start - one.end)


def _new_times(cues: list[Cue], found: dict[int, list[Word]]) -> list[tuple[float, float]]:
    """A cue that was found starts with its first word. Any other moves as far as the found ones around it do."""
    anchors = sorted(found)
    old, new = np.array([cues[at].start for at in anchors]), np.array([found[at][0].start for at in anchors])
    starts = []
    for at, cue in enumerate(cues):
        after = bisect_left(anchors, at)
        near = slice(max(after - 1, 0), after + 1)
        shifts = new[near] - old[near]
        start = cue.start + float(np.interp(cue.start, old[near], shifts))
        if np.ptp(shifts) > max(1, MOST_DRIFT * np.ptp(old[near])):  # a scene was cut or added between the two
            start = cue.start + float(shifts[np.argmin([_distance(cue, cues[other]) for other in anchors[near]])])
        starts.append(found[at][0].start if at in found else max(start, 0.0))

    times = []
    for at, (cue, start) in enumerate(zip(cues, starts, strict=True)):
        recognised = [word.end for word in found.get(at, ()) if word.confidence > 0]
        end = max([start + cue.end - cue.start, *recognised])  # it stays as long as it did
        if at + 1 < len(cues) and cues[at + 1].start >= cue.end - 0.001:  # those that overlapped may go on doing so
            end = max(min(end, starts[at + 1] - GAP), min(start + SHORTEST, starts[at + 1]))
        times.append((start, max(end, start + 0.001)))
    return times
