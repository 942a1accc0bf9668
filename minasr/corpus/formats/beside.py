"""Find the files that belong to a recording by their names, as people and programs really name them."""

import os
import re
import unicodedata
from functools import lru_cache
from pathlib import Path


def plain_name(name: str) -> str:
    """Case and Unicode form change when files move between systems, so neither tells two names apart."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=8)
def _listing(folder: Path, version: tuple[int, int]) -> dict[str, list[str]]:
    """Each name under every part of it that ends at a point. A folder is listed once, and not for each recording."""
    names: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):
        plain = plain_name(name)
        for point in re.finditer(r"(?<=.)\.", plain):
            names.setdefault(plain[: point.start()], []).append(name)
    return names


def files_named_as(path: Path, exactly: bool = False) -> list[tuple[Path, str]]:
    """For talk.mp4: each other file beside it whose name starts with "talk.", and what stands before its ending.

    That is "" for talk.srt and talk.mp4.srt, and "en.sdh" for talk.en.sdh.srt. `exactly` leaves only those with "".
    """
    stem, own_ending, status = plain_name(path.stem), plain_name(path.suffix), os.stat(path.parent)
    listing, found = _listing(path.parent.absolute(), (status.st_mtime_ns, status.st_size)), []
    for name in listing.get(stem, ()):
        middle = os.path.splitext(plain_name(name))[0][len(stem) :]
        if name != path.name:
            found.append((path.with_name(name), f"{middle}.".removeprefix(f"{own_ending}.").strip(".")))
    # Where two recordings differ only in case, each takes its own.
    found.sort(key=lambda pair: not pair[0].name.startswith(path.stem))
    return [(file, middle) for file, middle in found if not (exactly and middle)]


def transcript_of(recording: Path, suffixes: tuple[str, ...]) -> Path | None:
    """The file of the same name with the first of these endings that there is."""
    beside = files_named_as(recording) if recording.parent.is_dir() else []
    for suffix in suffixes:
        if (exact := recording.with_name(recording.stem + suffix)).is_file():
            return exact
        wanted = {plain_name(name + suffix) for name in (recording.stem, recording.name)}
        if found := next((file for file, _ in beside if plain_name(file.name) in wanted), None):
            return found
    return None


def with_point(suffix: str) -> str:
    """--text-suffix may be given as "mb" or ".mb"."""
    return suffix if suffix.startswith((".", "_", "-")) else f".{suffix}"
