"""Decide whether a command continues the run that its folder already holds."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from minasr.config import CORPORA, FIELDS, PATH_LISTS, TrainConfig, flag
from minasr.types import UserError
from minasr.utils import log, shell_command


def continued_config(config: TrainConfig, stored: dict[str, Any]) -> TrainConfig:
    """The stored settings, with the changes that a run can take. Any other change is refused."""
    given, before = asdict(config), {name: each.default for name, each in FIELDS.items()} | stored["settings"]
    for name in ("precut", "packing") if before["model"] == "whisper" else ("precut",):
        before[name] = stored["settings"].get(name, False)  # a run stored without a setting goes on with it off
    if config.epochs is not None or config.max_steps is not None:  # one limit replaces the other
        limits = {"epochs": config.epochs, "max_steps": config.max_steps}
    else:
        limits = {}
    # Corpora are compared by their rows, later, so that a folder may move.
    chosen = {name: value for name, value in given.items() if value is not None or name in CORPORA} | limits
    as_first_given = stored["given"]  # "English" was stored as "en", and is no change
    changed = [
        name
        for name, value in chosen.items()
        if value != before[name]
        and name not in (*PATH_LISTS, "out")
        and (FIELDS[name].metadata["may_change"] or value != as_first_given.get(name))
    ]
    described = {name: f"{flag(name)} {before[name]} -> {chosen[name]}" for name in changed}
    if fixed := [name for name in changed if not FIELDS[name].metadata["may_change"]]:
        raise another_run(config, "; ".join(described[name] for name in fixed))
    if changed:
        log.info("Continuing the run with %s.", "; ".join(described.values()))
    taken = {name: chosen[name] for name in (*changed, *PATH_LISTS, "out") if name in chosen}
    return TrainConfig(**before | taken)


def another_run(config: TrainConfig, difference: str) -> UserError:
    assert config.out is not None
    numbers = range(2, 10_000)
    new = next(f"{config.out}-{number}" for number in numbers if not Path(f"{config.out}-{number}").exists())
    meant = replace(config, init=str(Path(config.out, "best")), out=new, size=None, vocab_size=None)
    return UserError(
        f"{config.out} holds a run that differs from this one: {difference}. To start from its best model with "
        f"the new settings, run:\n  {shell_command('minasr', 'train', *meant.as_flags())}\n"
        "To start afresh, only choose another --out."
    )
