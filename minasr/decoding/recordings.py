"""From what the user names, be it a file, a folder or an array, to recordings."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from minasr.core.types import UserError
from minasr.data import audio
from minasr.data.formats.folders import walk
from minasr.records import Recording


def audio_files(paths: Iterable[str | os.PathLike]) -> list[Path]:
    """The files named, with each folder replaced by the recordings below it."""
    files = []
    for name in paths:
        if not os.fspath(name):  # as from a shell variable that is not set. It would mean the current folder.
            raise UserError("A path is empty. Name a recording or a folder.")
        path = Path(name)
        if not path.is_dir():
            files.append(path)
        elif found := [file for file in walk(path) if file.suffix.lower() in audio.AUDIO_SUFFIXES]:
            files += found
        else:
            raise UserError(f"{path} has no audio files in it. Check the path.")
    return files


def as_recording(
    source: Any, sample_rate: int | None, channel: int | None = None, track: int | None = None
) -> Recording:
    clip = audio.as_clip(source, sample_rate, channel, track)

    def stream() -> Iterator[np.ndarray]:
        try:
            yield from audio.stream(clip)
        except audio.CutShortError as error:  # a part is better than nothing, unless it is trained on or scored
            recording.warnings.add(error.reason)

    recording = Recording(stream, 0.0)
    with suppress(UserError):  # decoding meets the same fault, and reports it
        recording.seconds = audio.header_seconds(clip)
    return recording
