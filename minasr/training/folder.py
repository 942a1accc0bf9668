"""The run folder: who may write to it, and checkpoints that are complete at every moment. See docs/runs.md."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from minasr import migrate
from minasr.core.types import UserError
from minasr.files import (
    FORMAT_VERSION,
    finish_swap,
    json_lines,
    read_json,
    replace_folder,
    write_atomically,
    write_json,
    writing_to,
)
from minasr.migrate import check_format
from minasr.training.state import RunState

STATE, TENSORS = "training_state.json", "training_state.pt"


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
            migrate.model_folders(self.path)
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
