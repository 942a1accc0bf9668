"""Tell rows that point into long recordings from clips that are cut already.

GigaSpeech, AMI and MLS keep the times at which each clip lay in its source. Cutting by them again would lose words.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from minasr.core.types import UserError
from minasr.corpus import audio
from minasr.records import Clip
from minasr.utils import log

ROWS_TO_TRY = 32


def with_right_times(clips: Iterator[Clip], source: str, precut: bool | None) -> Iterator[Clip]:
    first = list(islice(clips, 1000))
    if precut or (precut is None and _is_precut(first, source)):
        return (clip._replace(start=0.0, end=None) for clip in chain(first, clips))
    return chain(first, clips)


def _is_precut(clips: list[Clip], source: str) -> bool:
    """A clip's file is as long as its row, and so too short to hold a row that starts later than 0."""
    late = [clip for clip in clips if clip.start > 0.1 and clip.end]
    if len({(clip.audio, clip.embedded) for clip in late}) < 0.9 * len(late):  # rows share their recordings
        return False
    exact = roughly = tried = 0
    for clip in late[:: len(late) // ROWS_TO_TRY + 1]:
        with suppress(audio.AudioError):  # the checks name it later
            seconds, span = audio.header_seconds(clip._replace(start=0.0, end=None)), (clip.end or 0) - clip.start
            exact += abs(seconds - span) < 0.1
            roughly += abs(seconds - span) < max(1.0, span / 2) and clip.start + span > seconds + 0.5
            tried += 1
    if 2 * exact > tried:
        log.info("The clips of %s are cut already, so their start and end times are not applied.", source)
        return True
    if 2 * roughly > tried:
        raise UserError(
            f"The rows of {source} end after their audio does. If the clips are cut already, and the times refer to "
            "longer recordings, use --precut. To cut by these times all the same, use --no-precut."
        )
    return False
