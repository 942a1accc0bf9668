"""Bring what an earlier release stored up to today's format, on opening. No other module knows of an earlier one.

Releases f6c5dc1, 410c177 and f01b6a7 wrote format 1, each with more keys than the one before. Files are converted in
memory, and a run stores the new form when it next saves.
"""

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


def training_state(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """A run's last/training_state.json."""
    if check_format(stored, path).get("format") == FORMAT_VERSION:
        return stored
    # What a release did not have yet stays off. --no-padding has gone, and the model's own folder records it.
    switched_off = dict.fromkeys(("precut", "in_order", "mask_frozen"), False) | {"start_share": 0.0}
    if stored["settings"]["model"] == "whisper":
        switched_off["packing"] = False
    settings = switched_off | {name: value for name, value in stored["settings"].items() if name != "padding"}

    state = {name: value for name, value in stored["state"].items() if name != "shares_layerdrop"}
    cer_may_lead = state.pop("doubts_small_gaps", False) and state["metric"] == "wer"
    state["ranks"] = [_rank(line, state["metric"], cer_may_lead) for line in state["history"]]
    if state["history"]:
        lowest = state["history"][state["ranks"].index(min(state["ranks"]))]
        state["best_step"] = next((line for line in reversed(state["history"]) if line.get("chosen")), lowest)["step"]
    state |= {"best_errors": state.get("lowest_errors", []), "split_by_row": True}
    return {"own_model": False, "own_loss": False} | stored | {"settings": settings, "state": state}


def _rank(line: dict[str, Any], metric: str, cer_may_lead: bool) -> list[float]:
    """The figures by which format 1 ordered its validations, which it did not store."""
    if line.get(metric) is None or line.get("fault"):
        return [1e30]
    if metric == "agreement":
        return [-line[metric]]
    if f"capped_{metric}" not in line:
        return [line[metric]]
    rates = [line[f"capped_{metric}"], line[metric]]
    if cer_may_lead:
        rates = [min(line["capped_wer"], 0.9), line["capped_cer"], line["wer"]]
    return [*rates, 1e30 if line["loss"] is None else line["loss"]] if line["step"] else rates


def search(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """A search's search.json."""
    check_format(stored, path).get("asked", {}).pop("--padding", None)
    return stored


def trial(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """One of a search's trials/N.json. The first release had no capped figures, so the plain ones rank its trials."""
    return {"capped_value": stored.get("value")} | check_format(stored, path)
