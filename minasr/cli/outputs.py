"""Check, before any work is done, that each output can be written and that nothing of the user's is in its place."""

import gzip
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from minasr.core.types import UserError
from minasr.files import is_stream, write_atomically
from minasr.records import Clip

# How each kind of output begins. Only an earlier one of the same kind may be replaced.
OPENINGS = {
    "unusable": rb'{"format": \d+, "where": ',
    "hypotheses": rb'{"audio": [^\n]*", "reference": [^\n]*", "hypothesis": ',
    "out": rb"# minasr ",  # a language model
    "report": rb"<!doctype html>[^\n]*<title>minasr report</title>",
}


def is_replaceable(path: Path, kind: str) -> bool:
    if not path.is_file() or is_stream(path):
        return not path.is_dir()
    with suppress(OSError, EOFError), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        opening = file.readline()
        return not opening or bool(re.match(OPENINGS[kind], opening))
    return False


def check_outputs(inputs: Iterable[Clip] = (), **outputs: Path | None) -> None:
    """Each keyword is a flag's name, and one of `OPENINGS`."""
    files = {kind: path for kind, path in outputs.items() if path and not is_stream(path)}
    names = {name for clip in inputs for name in (clip.source, clip.audio)} if files else ()
    taken = {Path(name).resolve() for name in names}
    for kind, path in files.items():
        if path.resolve() in taken:
            raise UserError(f"{path} is an input or another output, and would be overwritten. Choose another --{kind}.")
        taken.add(path.resolve())
        check_writable(path)
        if not is_replaceable(path, kind):
            raise UserError(f"{path} exists, and --{kind} did not write it. Move it, or choose another name.")


def check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Choose another path.") from None


def write_output(path: Path, kind: str, content: str | bytes) -> None:
    """The check before the work is made again, since a file may have been saved there in the meantime."""
    if not write_atomically(path, content, lambda found: is_replaceable(found, kind)):
        raise UserError(f"{path} was saved by something else while this ran, and is kept. Choose another --{kind}.")


def path_from(output: Path, audio: str) -> str:
    """How an output names a recording: relative where the two lie close together, so that they can be moved as one."""
    folder = output.resolve().parent
    close = Path(audio).is_relative_to(folder.parent) and folder.parent != Path(folder.anchor)
    return Path(os.path.relpath(audio, folder)).as_posix() if close else audio
