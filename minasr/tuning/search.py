"""What the two backends share: the space, the search folder, and running one trial."""

import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from minasr import migrate
from minasr.config import CORPORA, TrainConfig, kind_of, known_setting
from minasr.core.types import UserError
from minasr.data.leaks import TRAINED_ON
from minasr.distributed import World
from minasr.files import FORMAT_VERSION, finish_swap, read_json, write_json, writing_to
from minasr.models.loading import starting_checkpoint
from minasr.options import flag
from minasr.training.corpora import for_training, read_corpora, usable_by
from minasr.training.folder import copy_model
from minasr.training.plan import with_defaults
from minasr.training.probe import probe, starting_error_rate
from minasr.training.request import make_request
from minasr.training.train import train
from minasr.utils import log

MARKER = "search.json"  # marks a folder as a search's, and holds its settings
# Trials must start from the same weights and be scored on the same clips, so these cannot vary.
FIXED = (
    *(*CORPORA, "retain", "valid_share", "normalizer", "letters", "keep_case", "metric"),
    *("model", "init", "size", "vocab_size", "keep_layers", "seed", "out"),
)
RUNGS = 10  # trials are compared at each tenth of their length, whatever their number of steps


@dataclass
class Trial:
    number: int
    params: dict[str, Any]
    status: str = "running"  # then "complete", "pruned" or "failed"
    value: float | None = None  # the validation figure of the best checkpoint after step 0
    metric: str | None = None
    start_value: float | None = None
    step: int = 0
    error: str | None = None
    capped_value: float | None = None  # the same two figures with each clip's errors capped, which rank the trials
    capped_start_value: float | None = None
    looped: int = 0  # validation clips, at the best checkpoint


def best_of(trials: list[Trial]) -> Trial | None:
    """The earliest of the best."""
    scored = [trial for trial in trials if trial.value is not None and trial.status != "failed"]
    return min(scored, key=lambda trial: (trial.capped_value, trial.value), default=None)


def checked_space(space: dict[str, Any]) -> dict[str, Any]:
    """Each entry is a list of choices, or {low, high} with an optional log = true."""
    for name, options in space.items():
        try:
            if known_setting(name) in FIXED:
                raise UserError("it must be the same in every trial.")
            is_range = isinstance(options, dict) and {"low", "high"} <= options.keys() <= {"low", "high", "log"}
            if not (is_range and kind_of(name) in (int, float)) and not (isinstance(options, list) and options):
                raise UserError("write a list of choices, or {low = 1e-5, high = 1e-3, log = true}.")
            for value in (options["low"], options["high"]) if is_range else options:
                TrainConfig(**{name: value})
            if is_range and not (options["low"] < options["high"] and (options["low"] > 0 or not options.get("log"))):
                raise UserError("low must be below high, and above 0 on a log scale.")
        except UserError as error:
            raise UserError(f"{name} in [space]: {error}") from None
    return space


class Search:
    """A search folder. Each trial's result is a small file in trials/, and only the best model is kept."""

    def __init__(self, config: TrainConfig, space: dict[str, Any], backend: str) -> None:
        """`config` has absolute paths, and its `out` is the search's folder, which the caller holds."""
        assert config.out is not None
        self.path = Path(config.out)
        stored = migrate.search(read_json(self.path / MARKER), self.path / MARKER)
        self.config = config
        asked = {"backend": backend, "space": checked_space(space)} | {
            flag(name): value for name, value in asdict(config).items() if name not in ("out", "device", "workers")
        }
        if self.trials() and (changed := [key for key in stored["asked"] if stored["asked"][key] != asked.get(key)]):
            raise UserError(f"{self.path} holds a search with another {changed[0]}. Choose a new --out.")
        # Bad data is the user's to mend, and would fail every trial, so it is found now.
        default = _default_space(config, self.path / "unusable.jsonl")
        default = stored["space"] if self.trials() else default  # a search keeps the space that it began with
        self.space = space or {name: options for name, options in default.items() if getattr(config, name) is None}
        if not self.space:
            raise UserError("The flags fix every setting that the search would vary. Give a [space] in --config.")
        write_json(
            self.path / MARKER, {"program": "minasr", "format": FORMAT_VERSION, "asked": asked, "space": self.space}
        )
        finish_swap(self.path / "best")

    def trials(self) -> list[Trial]:
        stored = (migrate.trial(read_json(path), path) for path in sorted(self.path.glob("trials/*.json")))
        return [Trial(**{key: value for key, value in each.items() if key != "format"}) for each in stored]

    def best(self) -> Trial | None:
        return best_of(self.trials())

    def is_recorded(self, number: int) -> bool:
        return self.trial_folder(number).with_suffix(".json").exists()

    def trial_folder(self, number: int) -> Path:
        return self.path / "trials" / f"{number:04}"

    def trial_settings(self, trial: Trial) -> dict[str, Any]:
        """Plain data with absolute paths, so that it can go to any process or machine."""
        return asdict(replace(self.config, keep=0, out=str(self.trial_folder(trial.number)))) | trial.params

    def record(self, trial: Trial) -> None:
        """Keep a finished trial's model if it is the best so far, and free the rest of its disk."""
        folder = self.trial_folder(trial.number)
        with writing_to(self.path):
            if best_of(sorted([*self.trials(), trial], key=lambda each: each.number)) is trial:
                copy_model(folder / "best", self.path / "best")
                shutil.copyfile(folder / TRAINED_ON, self.path / TRAINED_ON)
            folder.parent.mkdir(exist_ok=True)
            write_json(folder.with_suffix(".json"), {"format": FORMAT_VERSION, **asdict(trial)})
            for model in [*folder.glob("best*"), *folder.glob("last*")]:
                shutil.rmtree(model)
        outcome = trial.error or (f"{trial.metric} {trial.value:.4f}" if trial.value is not None else "no score")
        log.info("Trial %d, %s: %s, %s", trial.number, trial.params, trial.status, outcome)


def _default_space(config: TrainConfig, listing: Path) -> dict[str, Any]:
    data = for_training(read_corpora(config, {}, listing))
    checkpoint = starting_checkpoint(config, data.train)
    checkpoint.family.check(checkpoint, data.train, data.valid, config)
    data = usable_by(checkpoint, data, config)
    error_rate = cache(partial(starting_error_rate, partial(probe, config, checkpoint, data.train, World())))
    recipe = checkpoint.family.recipe(checkpoint, data.train, config, error_rate)
    lr = with_defaults(config, recipe, checkpoint, data, World(), error_rate).lr or 0.0
    return {"lr": {"low": lr / 5, "high": lr * 5, "log": True}} | checkpoint.family.space


def run_trial(settings: dict[str, Any], trial: Trial) -> Iterator[tuple[int, float]]:
    """Train, keeping `trial` up to date, and yield (rung, capped value) at each validation. Closing it prunes."""
    beat_the_start = False
    try:
        with closing(train(replace(make_request(TrainConfig(**settings)), scores_test=False))) as reports:
            for report in reports:
                if report.kind != "validation":
                    continue
                metrics = report.metrics
                trial.metric, trial.step = metrics["metric"], report.step
                value = metrics[trial.metric or ""]
                capped = metrics.get(f"capped_{trial.metric}", value)
                if trial.metric == "agreement":  # trials are ranked by the lowest, so turn it back into an error rate
                    capped = 1 - value
                if report.step == 0:
                    trial.start_value, trial.capped_start_value = value, capped
                elif value is not None and not metrics.get("fault"):
                    # The figures are those of its best/; or while that is still step 0, of its lowest checkpoint.
                    is_lowest = trial.value is None or (capped, value) < (trial.capped_value, trial.value)
                    if metrics["chosen"] or (is_lowest and not beat_the_start):
                        trial.value, trial.capped_value, trial.looped = value, capped, metrics.get("looped", 0)
                    beat_the_start |= metrics["chosen"]
                    if report.step < report.total_steps:
                        yield round(RUNGS * report.step / report.total_steps), capped
        trial.status = "complete"
    except GeneratorExit:
        trial.status = "pruned"
        raise
    except Exception as error:  # whatever one trial dies of, the search goes on
        trial.status, trial.error = "failed", f"{type(error).__name__}: {error}"
