"""The corpus readers. Each yields clips, and an `Unused` for whatever else it finds, or raises a UserError."""

from collections.abc import Iterator
from typing import NamedTuple

from minasr.records import Clip


class Unused(NamedTuple):
    """A line, member or file that gave no clip. `accounted`, in sources.py, tells the user."""

    where: str
    why: str
    cure: str | None = None  # given if it could be data, which stops the command


Findings = Iterator[Clip | Unused]
