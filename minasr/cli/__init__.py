"""The command line: flags in, text out. Start at main.py. This file has the ways in which every command prints."""

import sys
from collections.abc import Sequence
from pathlib import Path

from minasr.models.registry import plugin_flags
from minasr.utils import printable, shell_command


def short_path(path: str | Path) -> str:
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def say(text: str = "") -> None:
    """Print a result."""
    print(printable(text), flush=True)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[" ".join(str(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join("  " + line.rstrip() for line in lines)


def suggest(name: str, *flags: object, heading: str = "Next") -> None:
    """Print a command, started the way that this one was, so that it works without an activated environment."""
    program = [short_path(sys.executable), "-m", "minasr"] if sys.argv[0].endswith(".py") else ["minasr"]
    say(f"\n{heading}:\n  " + shell_command(*program, name, *flags, *plugin_flags()))
