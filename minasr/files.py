"""The one way to write: a file or a folder is whole or absent, wherever a kill or a full disk cuts the work short."""

import errno
import gzip
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from minasr.core.types import UserError, cause_of
from minasr.options import flag
from minasr.records import Clip, TrainingError
from minasr.utils import digest

FORMAT_VERSION = 2  # of everything that minasr stores for itself; see docs/runs.md
LOCK = ".minasr.lock"
LONGEST_NAME = 255  # bytes, of which a Chinese character takes three
# How the file that each of these flags names begins. It may replace only an earlier one of the same kind.
OPENINGS = {
    "unusable": rb'{"format": \d+, "where": ',
    "hypotheses": rb'{"audio": [^\n]*", "reference": [^\n]*", "hypothesis": ',
    "out": rb"# minasr ",  # a language model
    "per_clip": rb"\xef\xbb\xbfaudio,text,[^\n]*reference_words,hypothesis,errors,",
    "report": rb"<!doctype html>[^\n]*<title>minasr report</title>",
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as JSON ({error}). Restore or fetch it again.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Restore or fetch it again.")
    return value


def write_atomically(path: Path, content: str | bytes, may_replace: Callable[[Path], bool] = lambda path: True) -> None:
    """Readers see the old file or the new, never a part. A device or a pipe is simply written to.

    `may_replace` is asked at the last moment about a file that is in the way.
    """
    data = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    target = path.resolve()  # a link stays a link
    partial = with_ending(target.with_name(f".{target.name}"), ".tmp")
    try:
        if is_stream(path):
            with open(path, "ab") as file:
                file.write(data)
            return
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            if not may_replace(target):
                raise UserError(f"{path} was saved by something else while this ran, and is kept. Move it, and rerun.")
            shutil.copymode(target, partial)
        rename(partial, target)
    except OSError as error:
        error.filename = str(path)  # a failed write does not name its file
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def with_ending(stem: Path, ending: str) -> Path:
    """A name that would be too long is cut, and a hash keeps it apart from others that begin alike."""
    name = os.fsencode(stem.name)
    if len(name) + len(ending) <= LONGEST_NAME:
        return stem.with_name(stem.name + ending)
    ending = f"~{digest(name)[:8]}{ending}"
    return stem.with_name(name[: LONGEST_NAME - len(ending)].decode(errors="ignore") + ending)


def is_stream(path: Path) -> bool:
    """A device or a pipe; or standard output, wherever the shell has sent it."""
    return path.is_fifo() or path.is_char_device() or str(path).startswith(("/dev/std", "/dev/fd/"))


def rename(old: Path, new: Path) -> None:
    """On Windows this fails for as long as a virus scanner or an indexer has a file open, so it is tried again."""
    for pause in (0.1, 0.3, 1, 3):
        with suppress(PermissionError):
            return os.replace(old, new)
        time.sleep(pause)
    return os.replace(old, new)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def json_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def append_json_line(path: Path, value: Any) -> None:
    """Add to a journal. The line break comes first, since a kill may have cut the line before short."""
    with open(path, "a", encoding="utf-8") as file:
        file.write("\n" + json.dumps(value))


def read_json_lines(path: Path) -> list[Any]:
    """A journal's entries, without any that a kill cut short. A missing file has none."""
    values = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            values.append(json.loads(line))
    return values


class Journal:
    """What a command has finished, so that it can go on; and what it wrote, so that it replaces nothing else."""

    def __init__(self, path: Path) -> None:
        self.path, self.entries = path, read_json_lines(path)
        self.versions = {(entry.get("file"), each): entry for entry in self.entries for each in entry.get("wrote", ())}

    def wrote(self, path: Path, file: str | None = None) -> dict[str, Any] | None:
        """The entry of a file that is still as an earlier command left it. `file` is as it was given to `write`."""
        return self.versions.get((file, digest(path.read_bytes())))

    def write(self, path: Path, content: str | bytes, file: str | None = None, **facts: Any) -> None:
        """The entry comes first, so that a kill cannot leave a file that the journal does not know."""
        data = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
        append_json_line(self.path, {"wrote": [digest(data)], "file": file, **facts})
        write_atomically(path, data, may_replace=lambda found: bool(self.wrote(found, file)))


def checksum(path: Path) -> str:
    """Of all of a file's bytes, so that it is the same for a copy and differs after any change."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def locked(lock_file: Path, guarded: Path) -> AbstractContextManager:
    """Be the only writer of `guarded`. The system frees the lock if we are killed."""
    try:
        return FileLock(lock_file, thread_local=False).acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another run is using {guarded}. Wait for it, or choose another --out.") from None


@contextmanager
def claimed(folder: Path, marker: str) -> Iterator[None]:
    """Lock a folder that is new, or that has our `marker` file."""
    try:
        names = {entry.name for entry in folder.iterdir()} - {".DS_Store"} if folder.exists() else set()
        ours = marker in names and b'"minasr"' in (folder / marker).read_bytes()[:200]
        if not ours and (foreign := sorted(names - {LOCK, f".{marker}.tmp"})):
            raise UserError(
                f"{folder} holds other files, such as {foreign[0]}, and no valid {marker} of minasr's. "
                "Choose a new or empty --out."
            )
        folder.mkdir(parents=True, exist_ok=True)
        lock = locked(folder / LOCK, folder)
    except OSError as error:
        raise UserError(f"{folder} cannot be used as a folder: {error.strerror}. Choose another --out.") from None
    with lock:
        if not ours:
            write_json(folder / marker, {"program": "minasr", "format": FORMAT_VERSION})
        yield


def refuse_if_taken(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Choose a new or empty --out.")


def _beside(target: Path, stage: str) -> Path:
    """A hidden name, since a user's own backup may well be called best.old."""
    return target.with_name(f".{target.name}.{stage}")


def replace_folder(target: Path, fill: Callable[[Path], object]) -> None:
    """Write beside the target, and swap only once the new one is complete. A name ending in .new is always complete."""
    partial = _beside(target, "tmp")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        fill(partial)
        for path in filter(Path.is_file, partial.iterdir()):
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    shutil.rmtree(_beside(target, "new"), ignore_errors=True)  # from a command that was killed, and is now outdated
    rename(partial, _beside(target, "new"))
    finish_swap(target)


def finish_swap(target: Path) -> None:
    """Take a swap to its end, from wherever a kill left it."""
    new, old = _beside(target, "new"), _beside(target, "old")
    if new.exists():
        if target.exists():
            shutil.rmtree(old, ignore_errors=True)
            rename(target, old)
        rename(new, target)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failed write into advice. torch and safetensors each report one with an error of their own."""
    try:
        yield
    except (UserError, TrainingError):
        raise
    except Exception as error:
        free = shutil.disk_usage(folder).free
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or free < 1e9
        cure = f"Make room ({free / 1e6:,.0f} MB are free)" if is_full else "Mend that"
        raise TrainingError(
            f"Writing to {folder} failed ({cause_of(error)}). The last checkpoint is intact. "
            f"{cure}, and run the same command to go on."
        ) from error


def is_replaceable(path: Path, kind: str) -> bool:
    if not path.is_file() or is_stream(path):
        return not path.is_dir()
    with suppress(OSError, EOFError), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        opening = file.readline()
        return not opening or bool(re.match(OPENINGS[kind], opening))
    return False


def check_outputs(inputs: Iterable[Clip] = (), **outputs: Path | None) -> None:
    """Before any work: can each be written, with nothing of the user's in its place? The keywords are `OPENINGS`'."""
    files = {kind: path for kind, path in outputs.items() if path and not is_stream(path)}
    names = {name for clip in inputs for name in (clip.source, clip.audio)} if files else ()
    taken = {Path(name).resolve() for name in names}
    for kind, path in files.items():
        if path.resolve() in taken:
            raise UserError(f"{path} is an input or another output, and would be overwritten. Change {flag(kind)}.")
        taken.add(path.resolve())
        check_writable(path)
        if not is_replaceable(path, kind):
            raise UserError(f"{path} exists, and {flag(kind)} did not write it. Move it, or choose another name.")


def check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A new file is tried under no name, since a kill would leave it behind, empty.
        with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.resolve().parent):
            pass
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Choose another path.") from None


def write_output(path: Path, kind: str, content: str | bytes) -> None:
    """The check before the work is made again, since a file may have been saved there in the meantime."""
    write_atomically(path, content, lambda found: is_replaceable(found, kind))


def path_from(output: Path, audio: str | Path) -> str:
    """How an output names a recording: from its own folder, so that the two can be moved and shared as one."""
    folder = Path.cwd() if is_stream(output) else output.resolve().parent
    recording = Path(audio).parent.resolve() / Path(audio).name  # a link keeps its own name
    try:
        return Path(os.path.relpath(recording, folder)).as_posix()
    except ValueError:  # on Windows, no relative path leads to another drive
        return recording.as_posix()
