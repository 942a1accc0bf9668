"""Figures, tables and suggested commands as plain text."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minasr.models.registry import plugin_flags
from minasr.utils import plural, printable, shell_command


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.2f}%"


def span(interval: Sequence[float] | None) -> str:
    return f" (95% interval {100 * interval[0]:.2f} to {100 * interval[1]:.2f})" if interval else ""


def rate_name(figures: dict[str, Any], metric: str) -> str:
    """A difference from a model's labels need not be an error."""
    disagreement = "word disagreement" if metric == "wer" else "character disagreement"
    return disagreement if figures.get("model_labelled") else metric.upper()


def loops(figures: dict[str, Any], metric: str) -> str:
    """Such as "1 of 20 clips looped; without it the WER is 35.10%"."""
    count, rest = figures["looped"], percent(figures[f"{metric}_without_loops"])
    them, name = "it" if count == 1 else "them", rate_name(figures, metric)
    return f"{count} of {plural(figures['utterances'], 'clip')} looped; without {them} the {name} is {rest}"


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
