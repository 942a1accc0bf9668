"""Work on a whole corpus before step 1, such as labelling: in parts, shared among the ranks, and never done twice."""

import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from minasr.distributed import World
from minasr.files import writing_to
from minasr.utils import human_time, log, progress_bar


class Part(NamedTuple):
    key: str  # changes when its result would
    seconds: float  # of audio, for the progress bar
    work: Callable[[], Any]  # gives plain data


def work_through(parts: Sequence[Part], folder: Path, world: World, label: str) -> list[Any]:
    """Each part's result. Results are kept in `folder` as they come, and `discard` removes it once they are safe."""
    done = set(world.on_rank_zero(lambda: list(_read(folder))))
    left = [part for part in parts if part.key not in done]
    if len(left) < len(parts):
        log.info(
            "%s goes on where it stopped, with %s of audio left.", label, human_time(sum(part.seconds for part in left))
        )
    mine, results = left[world.rank :: world.size], {}
    with progress_bar(label, sum(part.seconds for part in mine), "s of audio") as bar:
        for part in mine:
            results[part.key] = part.work()
            with writing_to(folder.parent):
                folder.mkdir(exist_ok=True)
                with open(folder / f"rank-{world.rank}.jsonl", "a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps([part.key, results[part.key]]))  # the line before may be cut short
            bar.update(min(part.seconds, bar.total - bar.n))
    shares = world.gather(results | (_read(folder) if world.rank == 0 else {}))
    results = {key: result for share in shares for key, result in share.items()}
    return [results[part.key] for part in parts]


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _read(folder: Path) -> dict[str, Any]:
    results = {}
    for path in sorted(folder.glob("rank-*.jsonl")):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # cut short by a kill, so that part is done again
                key, result = json.loads(line)
                results[key] = result
    return results
