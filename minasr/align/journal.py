"""`prepare`'s record of finished recordings, and of the files that it wrote. It lets a second command go on safely."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from minasr.core.types import UserError
from minasr.utils import digest


class Journal:
    def __init__(self, path: Path) -> None:
        self.path, self.results, self.written = path, dict[str, dict[str, Any]](), set[str]()
        data = path.read_bytes() if path.exists() else b""
        for line in data.splitlines():
            with suppress(ValueError, TypeError, LookupError):  # cut short by a kill, so that recording is done again
                self._take(json.loads(line))
        is_cut_short = data.lstrip().startswith(b'{"key"') or b'{"key"'.startswith(data.strip())
        if not (self.results or self.written or is_cut_short):
            raise UserError(f"{path} exists, and `minasr prepare` did not write it. Move it, or choose another --out.")

    def _take(self, entry: dict[str, Any]) -> None:
        if "wrote" in entry:
            self.written.update(entry["wrote"])
        elif {"audio", "seconds", "rows", "left_out"} <= set(entry):
            self.results[entry["key"]] = entry

    def record(self, entry: dict[str, Any]) -> None:
        self._take(entry)
        with open(self.path, "a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(entry))  # the line before may have been cut short

    def wrote(self, path: Path) -> bool:
        """Whether a file is as this command left it."""
        return digest(path.read_bytes()) in self.written


@contextmanager
def only_writer(manifest: Path) -> Iterator[None]:
    lock = FileLock(manifest.with_name(f".{manifest.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"Another `minasr prepare` is writing {manifest}. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()
