"""Notice recordings that have changed since a run began. A corpus's fingerprint covers only its rows."""

import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.files import read_json
from minasr.records import Clip
from minasr.training.folder import RunFolder
from minasr.utils import log

FILE = "recordings.json"
MOST_READ = 50_000  # rows: in a larger corpus, the files' sizes have to do


def checksums_of(corpora: Iterable[Corpus]) -> list[str]:
    """Each recording's checksum, a space and its name. They stay the same when a folder is moved or copied."""
    found = set()
    for corpus in corpora:
        for name, clip in {clip.audio: clip for clip in corpus}.items():
            found.add(f"{_checksum(clip, read=len(corpus) <= MOST_READ):08x} {os.path.basename(name)}")
    return sorted(found)


def _checksum(clip: Clip, read: bool) -> int:
    """Of a file's size, and of some bytes from its middle."""
    if clip.fetch:
        held = clip.fetch() if read else b""
        return zlib.crc32(held if isinstance(held, bytes) else held[0].tobytes())
    with suppress(OSError):
        size = os.path.getsize(clip.audio)
        if not read:
            return size
        with open(clip.audio, "rb") as file:
            file.seek(max(size // 2 - 16384, 0))
            return zlib.crc32(file.read(32768), size % 2**32)
    return 0


def record(folder: RunFolder, corpora: Iterable[Corpus]) -> None:
    folder.write(FILE, {"stamps": checksums_of(corpora)})


def changed_since(folder: Path, corpora: Iterable[Corpus]) -> list[str]:
    """The names of the recordings that a run began with, and that are different or gone."""
    if not (folder / FILE).exists():  # runs from release f6c5dc1 have none
        return []
    try:
        gone = set(read_json(folder / FILE)["stamps"]) - set(checksums_of(corpora))
        return [entry.partition(" ")[2] for entry in sorted(gone)]
    except (UserError, KeyError):
        log.warning("%s is damaged, so a changed recording would not be noticed.", folder / FILE)
        return []
