"""Bring what an earlier release stored up to today's format, on opening. No other module knows of an earlier one."""

from pathlib import Path
from typing import Any

from minasr.core.types import UserError
from minasr.files import FORMAT_VERSION, rename


def check_format(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    if stored.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer minasr (format {stored['format']}). Upgrade minasr.")
    return stored


def model_folders(run: Path) -> None:
    """The first release named a folder best.new while it took the place of best/, and a kill could leave it so."""
    for name in ("best", "last"):
        if (run / f"{name}.new").is_dir() and not (run / name).exists():
            rename(run / f"{name}.new", run / name)
