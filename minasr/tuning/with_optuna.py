"""The search on Optuna: one trial at a time in this process, with the study in SQLite."""

import shutil
from contextlib import closing
from typing import Any

from minasr.config import kind_of
from minasr.tuning.search import Search, Trial, run_trial
from minasr.utils import quiet, require


def suggest(handle: Any, name: str, options: Any) -> Any:
    if isinstance(options, list):
        return handle.suggest_categorical(name, options)
    draw = handle.suggest_int if kind_of(name) is int else handle.suggest_float
    return draw(name, options["low"], options["high"], log=options.get("log", False))


def run(search: Search, trials: int) -> None:
    optuna = require("optuna", "optuna")
    from sqlalchemy import URL

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    states = optuna.trial.TrialState
    storage = URL.create("sqlite", database=str(search.path / "study.db")).render_as_string()
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=3)
    study = optuna.create_study(storage=storage, study_name="minasr", pruner=pruner, load_if_exists=True)
    for killed in study.get_trials(states=[states.RUNNING]):  # its settings are tried again
        study.tell(killed.number, state=states.FAIL)
        if "number" in killed.user_attrs and not search.is_recorded(killed.user_attrs["number"]):
            study.enqueue_trial(killed.params)

    for number in range(trials):
        if search.is_recorded(number):
            continue
        # Seeded by the trial, or a resumed search would draw its first settings again.
        study.sampler = optuna.samplers.TPESampler(seed=(search.config.seed + number) % 2**32, n_startup_trials=5)
        handle = study.ask()
        trial = Trial(number, {name: suggest(handle, name, options) for name, options in search.space.items()})
        handle.set_user_attr("number", number)
        shutil.rmtree(search.trial_folder(number), ignore_errors=True)
        reported = 0
        with quiet(), closing(run_trial(search.trial_settings(trial), trial)) as validations:  # type: ignore[type-var]
            for rung, value in validations:
                if rung > reported:
                    handle.report(value, reported := rung)
                if handle.should_prune():
                    break
        search.record(trial)
        if trial.status == "complete" and trial.value is not None:
            study.tell(handle, trial.capped_value)
        else:
            study.tell(handle, state=states.PRUNED if trial.status == "pruned" else states.FAIL)
