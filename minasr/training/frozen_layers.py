"""Moved."""

from typing import Any


def frozen_layers(*arguments: Any) -> Any:
    return None
