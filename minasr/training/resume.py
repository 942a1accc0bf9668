"""Decide whether a command continues the run that its folder already holds."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from minasr.config import CORPORA, FIELDS, PATH_LISTS, TrainConfig
from minasr.core.types import UserError
from minasr.distributed import World
from minasr.models.registry import family_named, plugin_flags
from minasr.options import flag
from minasr.training.checksums import changed_since
from minasr.training.corpora import Data
from minasr.utils import log, plural, shell_command


def continued_config(config: TrainConfig, identity: dict[str, Any], stored: dict[str, Any]) -> TrainConfig:
    """The stored settings, with the changes that a run can take. Any other change is refused."""
    for key, argument in (("own_model", "checkpoint"), ("own_loss", "loss")):
        if identity[key] != stored.get(key, False):
            raise UserError(
                f"{config.out} holds a run that was begun {'without' if identity[key] else 'with'} "
                f"minasr.train({argument}=...). Resume it in the same way, or choose another --out."
            )
    given, before = asdict(config), {name: each.default for name, each in FIELDS.items()} | stored["settings"]
    for name in ("precut", "in_order", *({"packing"} & {*family_named(config.model).options})):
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


def check_same_corpus(config: TrainConfig, data: Data, stored: dict[str, Any], world: World) -> None:
    if changed := world.on_rank_zero(lambda: changed_since(Path(config.out or ""), [data.train, data.valid])):
        count = plural(len(changed), "recording")
        raise another_run(config, f"its corpus has lost or changed {count}: {', '.join(changed[:8])}")
    if data.fingerprint != stored["corpus"]:
        raise another_run(config, f"its corpus was ({stored['corpus']}) and is now ({data.fingerprint})")


def another_run(config: TrainConfig, difference: str) -> UserError:
    assert config.out is not None
    numbers = range(2, 10_000)
    new = next(f"{config.out}-{number}" for number in numbers if not Path(f"{config.out}-{number}").exists())
    meant = replace(config, init=str(Path(config.out, "best")), out=new, size=None, vocab_size=None)
    return UserError(
        f"{config.out} holds a run that differs from this one: {difference}. To start from its best model with "
        f"the new settings, run:\n  {shell_command('minasr', 'train', *meant.as_flags(), *plugin_flags())}\n"
        "To start afresh, only choose another --out."
    )
