"""What the benchmarks share: each measurement gets a process of its own."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path
from typing import Any

import soundfile

# What `minasr` sets for its own process, as variables that any program obeys.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 28)}
ROOT = Path(__file__).parent.parent


def in_own_process(script: str | Path, *arguments: object, **environment: str) -> dict[str, Any]:
    """Run a script whose last line of output is one JSON object."""
    variables = os.environ | {"LAUNCHED_AT": str(time.time()), "PYTHONPATH": str(ROOT)} | environment
    done = subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True, env=variables)
    if done.returncode:
        sys.exit(f"{script} {arguments} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def since_launch() -> float:
    return time.time() - float(os.environ["LAUNCHED_AT"])


def finish(**figures: Any) -> None:
    """Hand a measurement back, with this process's peak memory."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if (status := Path("/proc/self/status")).exists():  # on Linux, that figure includes the parent's
        peak = 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    print(json.dumps({**figures, "peak_mb": peak / 1e6}))


def spread(values: list[float], digits: int = 1) -> str:
    """The median, and the range if there are several."""
    median = f"{statistics.median(values):.{digits}f}"
    return median if len(values) == 1 else f"{median} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def read_manifest(path: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [row | {"audio": str(path.absolute().parent / row["audio"])} for row in rows]


def write_manifest(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def join_clips(rows: list[dict], seconds: float, path: Path) -> Path:
    """The text goes beside the recording."""
    with soundfile.SoundFile(path, "w", 16000, 1) as joined, open(path.with_suffix(".txt"), "w") as text:
        for row in cycle(rows):
            print(row["text"].capitalize() + ".", file=text)
            joined.write(soundfile.read(row["audio"])[0][: round(seconds * 16000) - joined.frames])
            if joined.frames >= seconds * 16000:
                break
    return path
