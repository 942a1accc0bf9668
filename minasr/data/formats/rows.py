"""A reader for rows in memory: any sequence of dicts, such as a list or a `datasets.Dataset`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from minasr.core.types import UserError
from minasr.data import audio
from minasr.data.audio import checked_samples
from minasr.data.formats.columns import chosen_channels, find_columns, row_to_clip
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import log

RATE_KEYS = ("sample_rate", "sampling_rate")


def are_rows(data: Any) -> bool:
    """As opposed to a path, or a list of paths."""
    if data is None or isinstance(data, str | os.PathLike):
        return False
    return not isinstance(data, list | tuple) or not all(isinstance(each, str | os.PathLike) for each in data)


def read_rows(rows: Any, name: str, options: ReadOptions) -> Iterator[Clip]:
    """The audio stays in `rows`, and is fetched from there when it is wanted."""
    if isinstance(rows, Mapping) or not hasattr(rows, "__getitem__"):
        raise UserError(f"{name} must be a sequence of rows, such as a list or one split of a dataset.")
    for column, feature in getattr(rows, "features", {}).items():
        if type(feature).__name__ == "Audio":  # its own decoding needs more packages than minasr's does
            rows = rows.cast_column(column, type(feature)(decode=False))
    for index in range(len(rows)):
        row = rows[index]
        try:
            column = find_columns(tuple(row) if isinstance(row, Mapping) else (), options)["audio"]
            sound = _sound(row, column)
        except (ValueError, UserError) as error:
            raise UserError(f"{name}, row {index}: {str(error).rstrip('.')}.") from None
        in_file = isinstance(sound, str)
        cells = {key: cell.item() if isinstance(cell, np.generic) else cell for key, cell in row.items()}
        cells = {key: cell for key, cell in cells.items() if isinstance(cell, str | int | float | None)}
        clip = row_to_clip(cells | {column: sound if in_file else "-"}, name, index, [os.getcwd()], options)
        yield (
            clip if in_file else clip._replace(audio=f"{name}, row {index}", fetch=partial(_fetch, rows, index, column))
        )


def _sound(row: Mapping[str, Any], column: str) -> Any:
    """A path, the bytes of a file, or (samples, sample rate)."""
    sound = row[column]
    if isinstance(sound, Mapping):  # as `datasets` gives it
        row = {**row, **sound}
        sound = next((sound[key] for key in ("array", "bytes", "path") if sound.get(key) is not None), None)
    if isinstance(sound, str | os.PathLike | bytes):
        return os.fspath(sound)
    rate = next((row[key] for key in RATE_KEYS if row.get(key)), None)
    if rate is None:
        raise ValueError('an array does not say its sample rate. Add it to the row, as in "sample_rate": 16000')
    return checked_samples(sound, rate, has_channels=bool(chosen_channels(row)))


def _fetch(rows: Any, index: int, column: str) -> Any:
    return _sound(rows[index], column)


# Tell rows that point into long recordings from clips that are cut already.
#
# GigaSpeech, AMI and MLS keep the times at which each clip lay in its source. Cutting by them again would lose words.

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
