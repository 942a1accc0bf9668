"""The run folder, whose checkpoints are complete at every moment. Only rank 0 writes to it. See docs/runs.md."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from minasr import devices, migrate
from minasr.core.hf_files import SMALL_FILES
from minasr.core.types import UserError
from minasr.data import leaks
from minasr.data.corpus import Corpus
from minasr.distributed import World
from minasr.files import (
    FORMAT_VERSION,
    append_json_line,
    finish_swap,
    json_lines,
    read_json,
    read_json_lines,
    replace_folder,
    write_atomically,
    write_json,
    writing_to,
)
from minasr.records import Clip
from minasr.training.state import RunState
from minasr.utils import digest, human_time, log, progress_bar

STATE, TENSORS, RECORDINGS = "training_state.json", "training_state.pt", "recordings.json"
PRIVATE = "resume"  # the folder for the parts of last/'s record that hold the user's paths and transcripts
PRIVATE_STATE = ("history", "examples", "last_examples")
MOST_CHECKSUMS = 50_000  # in a corpus with more rows than this, only the files' sizes are compared


class Part(NamedTuple):
    """One piece of a long pass over a corpus, such as labelling it. Its result is stored as soon as it is done."""

    key: str  # changes when its result would
    seconds: float  # of audio, for the progress bar
    work: Callable[[], Any]  # returns something that JSON can hold


@dataclass
class RunFolder:
    path: Path
    world: World = World()

    @property
    def last(self) -> Path:
        return self.path / "last"

    @property
    def best(self) -> Path:
        return self.path / "best"

    def on_rank_zero(self, write: Callable[[], Any]) -> Any:
        """Every rank must call this. All get the result, or the advice for a write that failed."""
        return self.world.on_rank_zero(writing_to(self.path)(write))

    def listing(self, name: str) -> Path | None:
        """The file in which to list unusable rows. Only rank 0 has one."""
        return self.path / name if self.world.rank == 0 else None

    def write(self, name: str, values: dict[str, Any]) -> None:
        self.on_rank_zero(
            lambda: write_json(self.path / name, {"program": "minasr", "format": FORMAT_VERSION} | values)
        )

    def log_step(self, state: RunState, metrics: dict[str, Any]) -> None:
        if self.world.rank == 0:
            line = json_lines([{"format": FORMAT_VERSION, "step": state.step, **metrics}])
            with writing_to(self.path), open(self.path / "steps.jsonl", "ab") as file:
                file.write(line.encode(errors="replace"))
                state.steps_file_size = file.tell()

    # Checkpoints. best/ and metrics.jsonl are derived from last/, so they can be rebuilt after a kill.

    def stored(self) -> dict[str, Any] | None:
        """What last/ records: the settings, the resume keys and the state. None before step 1."""
        if not (self.last / STATE).exists():
            for model in (self.last, self.best):
                if any(model.glob("*")) and read_json(model / "minasr.json").get("step"):
                    raise UserError(
                        f"{self.path} has a trained {model.name}/ but no last/{STATE} to resume from. "
                        f"To train it further, use --init {model} with a new --out."
                    )
            return None
        stored = read_json(self.last / STATE)
        if "private" in stored:
            private = read_json(self.path / PRIVATE / Path(str(stored["private"])).name)
            stored |= private | {"state": stored.get("state", {}) | private.get("state", {})}
        if not {"settings", "given", "corpus", "state"} <= stored.keys():
            raise UserError(f"{self.last / STATE} is damaged. Restore it, or use --init {self.last} with a new --out.")
        stored = migrate.training_state(stored, self.last / STATE)
        return stored if stored["state"]["step"] else None

    @contextmanager
    def reading_tensors(self) -> Iterator[Path]:
        """Yields the path of last/training_state.pt, and blames that file for an error inside."""
        try:
            yield self.last / TENSORS
        except Exception as error:  # a damaged file fails in many ways
            if devices.is_out_of_memory(error):
                raise
            raise UserError(
                f"{self.last / TENSORS} is missing or damaged ({type(error).__name__}). Restore it, or use "
                f"--init {self.last} with a new --out."
            ) from None

    def recover(self) -> dict[str, Any] | None:
        """Complete any save that a kill cut short, and return `stored()`."""

        def finish() -> dict[str, Any] | None:
            migrate.model_folders(self.path)
            finish_swap(self.last)
            finish_swap(self.best)
            stored = self.stored()
            state = RunState(**stored["state"]) if stored else RunState()
            if stored:
                self._update_from_last(state, stored["settings"]["keep"])
            if (steps := self.path / "steps.jsonl").exists():
                os.truncate(steps, min(state.steps_file_size, steps.stat().st_size))
            return stored

        return self.on_rank_zero(finish)

    def save(self, state: RunState, record: dict[str, Any], write_model: Callable[[Path], None]) -> None:
        """People share last/, so it only names the file with their paths and text. That file is written first."""
        public = asdict(state)
        private = record | {"state": {name: public.pop(name) for name in PRIVATE_STATE}}
        path = self.path / PRIVATE / f"{digest(private)}.json"

        def fill(folder: Path) -> None:
            write_model(folder)
            write_json(folder / STATE, {"format": FORMAT_VERSION, "private": path.name, "state": public})

        def write() -> None:
            path.parent.mkdir(exist_ok=True)
            write_json(path, private)
            replace_folder(self.last, fill)
            for outdated in set(path.parent.glob("*.json")) - {path}:
                outdated.unlink()

        self.on_rank_zero(write)
        self.on_rank_zero(lambda: self._update_from_last(state, record["settings"]["keep"]))

    def _update_from_last(self, state: RunState, keep: int) -> None:
        """Bring metrics.jsonl, best/ and the kept checkpoints up to date."""
        write_atomically(self.path / "metrics.jsonl", json_lines(state.history))
        if not state.validated:
            return
        if state.best_step == state.step:
            copy_model(self.last, self.best)
        if keep:
            copy_model(self.last, self.path / "checkpoints" / f"step-{state.step:08}")
            for old in sorted((self.path / "checkpoints").glob("step-" + "[0-9]" * 8))[:-keep]:
                shutil.rmtree(old)

    def note_trained_before(self, init: str | None) -> None:
        """Keep a copy of what the starting model was trained on, since its own run may be deleted."""

        def copy() -> None:
            (self.path / leaks.TRAINED_BEFORE).unlink(missing_ok=True)
            if init and (record := leaks.record_of(init)).is_file():
                write_atomically(self.path / leaks.TRAINED_BEFORE, record.read_bytes())

        self.on_rank_zero(copy)

    # A corpus's fingerprint covers only its rows, so its recordings get checksums of their own.

    def record_audio(self, corpora: Sequence[Corpus]) -> None:
        self.write(RECORDINGS, {"stamps": audio_checksums(corpora) if self.world.rank == 0 else []})

    def changed_audio(self, corpora: Sequence[Corpus]) -> list[str]:
        """The names of the recordings that the run began with, and that are different or gone."""

        def compare() -> list[str]:
            try:
                gone = set(read_json(self.path / RECORDINGS)["stamps"]) - set(audio_checksums(corpora))
            except (UserError, KeyError):
                log.warning("%s is missing or damaged, so a changed recording would not be noticed.", RECORDINGS)
                return []
            return [entry.partition(" ")[2] for entry in sorted(gone)]

        return self.world.on_rank_zero(compare)

    # Work before step 1 is shared among the ranks, and kept in a journal, so that a kill loses at most one part.

    def work_through(self, parts: Sequence[Part], label: str) -> list[Any]:
        """Each part's result. Call `discard_journal` with the same label once they are stored."""
        journal, rank = self.path / f".{label.lower()}", self.world.rank
        results = self.on_rank_zero(lambda: dict(row for path in journal.glob("*") for row in read_json_lines(path)))
        left = [part for part in parts if part.key not in results]
        if len(left) < len(parts):
            length = human_time(sum(part.seconds for part in left))
            log.info("%s goes on where it stopped, with %s of audio left.", label, length)

        mine, own_results = left[rank :: self.world.size], {}
        with progress_bar(label, sum(part.seconds for part in mine), "s of audio") as bar:
            for part in mine:
                own_results[part.key] = part.work()
                with writing_to(self.path):
                    journal.mkdir(exist_ok=True)
                    append_json_line(journal / f"rank-{rank}.jsonl", [part.key, own_results[part.key]])
                bar.update(min(part.seconds, bar.total - bar.n))
        for share in self.world.gather(own_results):
            results |= share
        return [results[part.key] for part in parts]

    def discard_journal(self, label: str) -> None:
        self.on_rank_zero(lambda: shutil.rmtree(self.path / f".{label.lower()}", ignore_errors=True))


def copy_model(source: Path, target: Path) -> None:
    """A model folder without its training state. The weights are linked where that works, to save the space."""

    def fill(folder: Path) -> None:
        for path in source.iterdir():
            if path.suffix == ".safetensors":
                with suppress(OSError):
                    os.link(path, folder / path.name)
            if path.name not in (STATE, TENSORS) and not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)
        for path in target.glob("*"):  # what the user has put there stays, such as a language model
            is_ours = path.name in (*SMALL_FILES, "README.md") or path.suffix == ".safetensors"
            if not is_ours and not (folder / path.name).exists():
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)

    replace_folder(target, fill)


def audio_checksums(corpora: Iterable[Corpus]) -> list[str]:
    """Each recording's checksum, a space and its name. They stay the same when a folder is moved or copied."""
    found = set()
    for corpus in corpora:
        for name, clip in {clip.audio: clip for clip in corpus}.items():
            found.add(f"{_checksum(clip, read=len(corpus) <= MOST_CHECKSUMS):08x} {os.path.basename(name)}")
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


def newest_run(runs: Path = Path("runs")) -> Path:
    found = [path.parent for path in runs.glob("*/metrics.jsonl") if (path.parent / "best").is_dir()]
    if not found:
        raise UserError(f"There is no run in {runs.absolute()}. Name a model with --checkpoint, or train one.")
    return max(found, key=lambda run: (run / "metrics.jsonl").stat().st_mtime)
