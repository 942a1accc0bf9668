"""Small helpers that have nothing to do with speech: messages, progress bars and optional imports."""

import ctypes
import hashlib
import logging
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from minasr.core.types import UserError
from minasr.options import flag

T = TypeVar("T")
log = logging.getLogger("minasr")


def warn_no_effect(names: Iterable[str], why: str) -> None:
    """Warn that these flags change nothing here. Each name is a setting's, or else a description."""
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
    """A short hash of bytes, or of plain data."""
    return hashlib.blake2b(value if isinstance(value, bytes) else repr(value).encode(), digest_size=12).hexdigest()
