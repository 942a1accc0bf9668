"""The run folder: who may write to it, and checkpoints that are complete at every moment. See docs/runs.md."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from minasr.core.types import UserError, cause_of
from minasr.records import TrainingError
from minasr.run.state import RunState
from minasr.utils import FORMAT_VERSION, check_format, json_lines, read_json, rename, write_atomically, write_json

STATE, TENSORS = "training_state.json", "training_state.pt"
LOCK = ".minasr.lock"


@contextmanager
def claimed(folder: Path, marker: str) -> Iterator[None]:
    """Hold a folder that is new, or that has our `marker` file. The system frees the lock if we are killed."""
    try:
        names = {entry.name for entry in folder.iterdir()} - {".DS_Store"} if folder.exists() else set()
        ours = marker in names and b'"minasr"' in (folder / marker).read_bytes()[:200]
        if not ours and (foreign := sorted(names - {LOCK, f"{marker}.tmp", f".{marker}.tmp"})):
            raise UserError(
                f"{folder} holds other files, such as {foreign[0]}, and no sound {marker} of minasr's. "
                "Choose a new or empty --out."
            )
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK, timeout=0, thread_local=False)
        lock.acquire()
    except Timeout:
        raise UserError(f"Another run is using {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise UserError(f"{folder} cannot be used as a folder: {error.strerror}. Choose another --out.") from None
    try:
        if not ours:
            write_json(folder / marker, {"program": "minasr", "format": FORMAT_VERSION})
        yield
    finally:
        lock.release()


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
        for path in partial.iterdir():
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
    if not new.exists() and not target.exists():
        new = target.with_name(f"{target.name}.new")  # its name in release f6c5dc1
    if new.exists():
        if target.exists():
            shutil.rmtree(old, ignore_errors=True)
            rename(target, old)
        rename(new, target)
    shutil.rmtree(old, ignore_errors=True)


def copy_model(source: Path, target: Path) -> None:
    """A model folder without its training state. The weights are linked where that works, to save the space."""

    def fill(folder: Path) -> None:
        for path in source.iterdir():
            if path.suffix == ".safetensors":
                with suppress(OSError):
                    os.link(path, folder / path.name)
            if path.name not in (STATE, TENSORS) and not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)

    replace_folder(target, fill)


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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.last, self.best = path, path / "last", path / "best"

    def stored(self) -> dict[str, Any] | None:
        """What last/ records: the settings, the corpus's fingerprint and the state. None before step 1."""
        if not (self.last / STATE).exists():
            for model in (self.last, self.best):
                if any(model.glob("*")) and read_json(model / "minasr.json").get("step"):
                    raise UserError(
                        f"{self.path} has a trained {model.name}/ but no last/{STATE} to resume from. "
                        f"To train it further, use --init {model} with a new --out."
                    )
            return None
        stored = check_format(read_json(self.last / STATE), self.last / STATE)
        if not {"settings", "given", "corpus", "state"} <= stored.keys():
            raise UserError(f"{self.last / STATE} is damaged. Restore it, or use --init {self.last} with a new --out.")
        return stored if stored["state"]["step"] else None

    def recover(self) -> dict[str, Any] | None:
        """Finish whatever a killed run was doing, and return what is stored."""
        with writing_to(self.path):
            finish_swap(self.last)
            finish_swap(self.best)
            stored = self.stored()
            state = RunState(**stored["state"]) if stored else RunState()
            if stored:
                self._follow_last(state, stored["settings"]["keep"])
            if (steps := self.path / "steps.jsonl").exists():
                os.truncate(steps, min(state.steps_file_size, steps.stat().st_size))
        return stored

    def write(self, name: str, values: dict[str, Any]) -> None:
        with writing_to(self.path):
            write_json(self.path / name, {"program": "minasr", "format": FORMAT_VERSION, **values})

    def log_step(self, state: RunState, metrics: dict[str, Any]) -> None:
        with writing_to(self.path), open(self.path / "steps.jsonl", "ab") as file:
            file.write(json_lines([{"format": FORMAT_VERSION, "step": state.step, **metrics}]).encode(errors="replace"))
            state.steps_file_size = file.tell()

    def logged_losses(self) -> list[tuple[int, float]]:
        losses = []
        for line in (self.path / "steps.jsonl").read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # a damaged line, or a skipped step
                row = json.loads(line)
                losses.append((row["step"], float(row["loss"])))
        return losses

    def save(self, state: RunState, record: dict[str, Any], write_model: Callable[[Path], None]) -> None:
        """last/ is the one source of truth. All else is derived from it, and can be again after a kill."""

        def fill(folder: Path) -> None:
            write_model(folder)
            write_json(folder / STATE, {"format": FORMAT_VERSION, **record, "state": asdict(state)})

        with writing_to(self.path):
            replace_folder(self.last, fill)
            self._follow_last(state, record["settings"]["keep"])

    def _follow_last(self, state: RunState, keep: int) -> None:
        write_atomically(self.path / "metrics.jsonl", json_lines(state.history))
        if not state.validated:
            return
        if state.best["step"] == state.step:
            copy_model(self.last, self.best)
        if keep:
            copy_model(self.last, self.path / "checkpoints" / f"step-{state.step:08}")
            for old in sorted((self.path / "checkpoints").glob("step-" + "[0-9]" * 8))[:-keep]:
                shutil.rmtree(old)


def newest_run(runs: Path = Path("runs")) -> Path:
    found = [path.parent for path in runs.glob("*/metrics.jsonl") if (path.parent / "best").is_dir()]
    if not found:
        raise UserError(f"There is no run in {runs.absolute()}. Name a model with --checkpoint, or train one.")
    return max(found, key=lambda run: (run / "metrics.jsonl").stat().st_mtime)
