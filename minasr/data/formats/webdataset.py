"""WebDataset shards: tar files of `KEY.flac`, each next to its `KEY.txt` or `KEY.json`. Nothing is unpacked."""

import json
import re
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats.columns import role_of, row_to_clip
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import plural


def expand_braces(pattern: str) -> list[str]:
    """ "a-{08..10}.tar" -> a-08.tar, a-09.tar and a-10.tar; and "{a,b}.tar" -> a.tar and b.tar."""
    if not (found := re.search(r"\{(?:(\d{1,7})\.\.(\d{1,7})|([^{}]*,[^{}]*))}", pattern)):
        return [pattern]
    first, last, listed = found.groups()
    choices = (
        listed.split(",") if listed else [f"{number:0{len(first)}}" for number in range(int(first), int(last) + 1)]
    )
    endings = expand_braces(pattern[found.end() :])
    return [pattern[: found.start()] + choice + ending for choice in choices for ending in endings]


def read_tar(path: Path, options: ReadOptions) -> Iterator[Clip]:
    try:
        with open(path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            members = (each for each in tar if each.isfile() and not PurePosixPath(each.name).name.startswith("."))
            for number, (key, own) in enumerate(groupby(members, _key_of), 1):
                by_suffix = {member.name[len(key) :].lower(): member for member in own}
                if clip := _clip(path, tar, by_suffix, number, options):
                    yield clip
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a cut for the end
                raise tarfile.ReadError("its end is missing")
    except tarfile.TarError as error:
        raise UserError(f"The shard {path} is cut off or damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _key_of(member: tarfile.TarInfo) -> str:
    """Its path, up to the first point in its name."""
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _clip(
    path: Path, tar: tarfile.TarFile, by_suffix: dict[str, tarfile.TarInfo], number: int, options: ReadOptions
) -> Clip | None:
    def text_of(suffix: str) -> str:
        file = tar.extractfile(by_suffix[suffix])
        return file.read().decode(options.encoding or "utf-8-sig") if file else ""

    text_suffix = "." + (options.text_suffix or ".txt").lower().lstrip(".")
    sounds = [member for suffix, member in by_suffix.items() if "." + suffix.rpartition(".")[2] in AUDIO_SUFFIXES]
    if not sounds and text_suffix not in by_suffix:  # such as a README
        return None
    name = next(iter(by_suffix.values())).name
    if len(sounds) != 1:
        raise UserError(
            f"{path} has {plural(len(sounds), 'recording')} beside {name}. A clip's files must follow one another, "
            "and have one name before their endings: make the shard with `tar --sort=name`."
        )
    try:
        row: dict[str, Any] = dict(json.loads(text_of(".json"))) if ".json" in by_suffix else {}
        said = {"text": " ".join(text_of(text_suffix).split())} if text_suffix in by_suffix else {}
    except (ValueError, TypeError, LookupError) as error:
        raise UserError(f"{path}: the text beside {name} cannot be read ({error}). Save it as UTF-8.") from None
    row = {
        key: cell for key, cell in row.items() if role_of(key, options) != "audio" and not isinstance(cell, list | dict)
    }
    if not any(role_of(key, options) == "text" for key in row) or (said and not options.text_column):
        row[options.text_column or "text"] = said.get("text", "")  # an empty one is named by the checks
    location = str(path.absolute())
    clip = row_to_clip(row | {options.audio_column or "audio": location}, str(path), number, [""], options)
    return clip._replace(embedded=(sounds[0].name, sounds[0].offset_data, sounds[0].size))
