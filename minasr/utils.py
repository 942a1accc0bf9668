"""Small helpers that have nothing to do with speech: messages, progress, optional imports and careful writing."""

import ctypes
import hashlib
import json
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from minasr.core.types import UserError
from minasr.records import flag

T = TypeVar("T")
log = logging.getLogger("minasr")

FORMAT_VERSION = 1  # of everything that minasr stores for itself; see docs/runs.md


def warn_no_effect(names: Iterable[str], why: str) -> None:
    """The one way to say that something was given in vain. Each name is a setting's, or else a description."""
    for name in names:
        log.warning("%s has no effect %s.", flag(name) if name.isidentifier() else name, why)


def progress_bar(label: str | None, total: float, unit: str = "clips", **style: Any) -> Any:
    """Shown when the logger is at INFO, as on the command line, if the work has a label and takes a while."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 20  # a log file does not want five lines a second
    hidden = not label or not log.isEnabledFor(logging.INFO)
    if not sys.stderr.isatty():
        style["position"] = 0  # or a bar inside another writes cursor movements
    layout = "{l_bar}{bar}| {n:,.0f} of {total:,.0f} {unit} [{elapsed}, {remaining} left{postfix}]"
    style |= {"leave": False, "delay": 2, "mininterval": interval, "maxinterval": 60, "bar_format": layout}
    return tqdm(desc=label, total=max(total, 1), unit=unit, disable=hidden, dynamic_ncols=True, **style)


@contextmanager
def quiet() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """Make each item on another thread while the caller works on the one before."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item


def return_freed_memory() -> None:
    """glibc keeps the holes in its heap, and over hours of audio they add up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f'This needs the {extra} extra ({error}). In the minasr folder, run: pip install ".[{extra}]"'
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON ({error}). Restore or fetch it again.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Restore or fetch it again.")
    return value


def check_format(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    if stored.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer minasr (format {stored['format']}). Upgrade minasr.")
    return stored


def write_atomically(path: Path, content: str | bytes, may_replace: Callable[[Path], bool] = lambda path: True) -> bool:
    """The one way to write a file: readers see the old one or the new, never a part. A device or a pipe is written to.

    `may_replace` is asked at the last moment about a file that is in the way. Returns whether it was written.
    """
    data = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    target = path.resolve()  # a link stays a link
    partial = target.with_name(f".{target.name[:100]}.tmp")
    try:
        if is_stream(path):
            with open(path, "ab") as file:
                return file.write(data) >= 0
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            if not may_replace(target):
                return False
            shutil.copymode(target, partial)
        rename(partial, target)
        return True
    except OSError as error:
        error.filename = str(path)  # a failed write does not name its file
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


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


def printable(text: str) -> str:
    """Users' text with control characters spelt out as in JSON, so that it cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text)


def shell_command(*words: object) -> str:
    """A command that is safe to paste, whatever the paths in it hold."""
    parts = [str(word) for word in words]
    return subprocess.list2cmdline(parts) if os.name == "nt" else shlex.join(parts)


def plural(count: int, noun: str) -> str:
    """Such as "1 clip" and "1,200 clips"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def human_time(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def digest(value: object) -> str:
    """Of bytes, or of plain data."""
    return hashlib.blake2b(value if isinstance(value, bytes) else repr(value).encode(), digest_size=12).hexdigest()
