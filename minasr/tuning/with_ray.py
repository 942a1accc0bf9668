"""The search on Ray Tune: trials in parallel, on this machine or a cluster that shares its file system."""

import logging
import os
import shutil
import tempfile
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import minasr
from minasr.config import kind_of
from minasr.core.types import UserError
from minasr.models.registry import PLUGINS, load_plugins
from minasr.tuning.search import RUNGS, Search, Trial, run_trial
from minasr.utils import require

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for the machine's outward address
}


def draw(space: dict[str, Any], seed: int, number: int) -> dict[str, Any]:
    """A trial's settings depend only on its number, so a search can be resumed or extended."""
    random, params = np.random.default_rng([seed, number]), {}
    for name, options in space.items():
        if isinstance(options, list):
            params[name] = options[random.integers(len(options))]
            continue
        bounds = np.array([options["low"], options["high"]], float)
        value = np.exp(random.uniform(*np.log(bounds))) if options.get("log") else random.uniform(*bounds)
        params[name] = round(value) if kind_of(name) is int else float(value)
    return params


def trainable(config: dict[str, Any]) -> None:
    """Runs in a Ray worker. It is sent by name, and all that it gets is plain data."""
    from ray import tune

    load_plugins(config["job"]["plugins"])
    trial = Trial(**config["job"]["trial"])
    shutil.rmtree(config["job"]["settings"]["out"], ignore_errors=True)
    with closing(run_trial(config["job"]["settings"], trial)) as validations:  # type: ignore[type-var]
        for rung, value in validations:
            tune.report({"rung": rung, "value": value, "trial": asdict(trial)})
    value = np.inf if trial.capped_value is None else trial.capped_value
    tune.report({"rung": RUNGS, "value": value, "trial": asdict(trial)})


def start(address: str | None) -> Any:
    os.environ.update({"RAY_USAGE_STATS_ENABLED": "0"} if address else _PRIVATE)  # read when Ray is imported
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")
    ray = require("ray", "ray")
    require("ray.tune", "ray")
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if not address:
        # Workers import minasr from where this process did, even if it is not installed.
        path = os.pathsep.join(filter(None, [str(Path(minasr.__file__).parent.parent), os.environ.get("PYTHONPATH")]))
        os.environ["PYTHONPATH"] = path
        options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "object_store_memory": 200 << 20}
    try:
        ray.init(address or "local", **options)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Ray did not start ({str(error).splitlines()[0]}). Check --ray-address.") from None
    return ray


def resources_per_trial(ray: Any, gpus: float | None, cpus: int | None) -> dict[str, float]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    node = max(nodes, key=lambda resources: (resources.get("GPU", 0), resources["CPU"]))
    gpus = min(node.get("GPU", 0), 1) if gpus is None else gpus
    cpus = cpus or max(int(node["CPU"] * gpus / node["GPU"] if gpus and node.get("GPU") else node["CPU"]), 1)
    if not 0 <= gpus <= node.get("GPU", 0) or not 0 < cpus <= node["CPU"]:  # Ray would wait for ever
        raise UserError(f"No node has {gpus:g} GPUs and {cpus} CPUs. Lower --gpus-per-trial or --cpus-per-trial.")
    return {"cpu": cpus, "gpu": gpus}


def run(search: Search, trials: int, address: str | None, gpus: float | None, cpus: int | None) -> None:
    numbers = [number for number in range(trials) if not search.is_recorded(number)]
    todo = [Trial(number, draw(search.space, search.config.seed, number)) for number in numbers]
    if not todo:
        return
    ray = start(address)
    tune = ray.tune

    class Recorder(tune.Callback):  # type: ignore[name-defined]
        """Records each trial as it ends, so that its disk is freed while the others run."""

        def on_trial_complete(self, iteration: int, trials: list, trial: Any, **info: Any) -> None:
            result = Trial(**trial.last_result["trial"])
            result.status = "pruned" if result.status == "running" else result.status
            search.record(result)

        def on_trial_error(self, iteration: int, trials: list, trial: Any, **info: Any) -> None:
            died = {"status": "failed", "error": "its worker died, perhaps for lack of memory"}
            search.record(Trial(**trial.config["job"]["trial"] | died))

    jobs: list[dict[str, Any]] = [
        {"trial": asdict(trial), "settings": search.trial_settings(trial), "plugins": PLUGINS} for trial in todo
    ]
    if gpus == 0:  # Ray leaves the GPUs visible to such a trial
        for job in jobs:
            job["settings"]["device"] = "cpu"
    # A trial's last report is at rung RUNGS, and the scheduler must not take that for a reason to stop it.
    scheduler = tune.schedulers.ASHAScheduler(
        "rung", "value", "min", max_t=RUNGS + 1, grace_period=3, reduction_factor=2
    )
    try:
        with tempfile.TemporaryDirectory(dir=search.path, prefix="ray-", ignore_cleanup_errors=True) as scratch:
            tune.Tuner(
                tune.with_resources(trainable, resources_per_trial(ray, gpus, cpus)),
                param_space={"job": tune.grid_search(jobs)},
                tune_config=tune.TuneConfig(scheduler=scheduler, trial_dirname_creator=lambda trial: trial.trial_id),
                run_config=tune.RunConfig(storage_path=scratch, callbacks=[Recorder()], verbose=0),
            ).fit()
    finally:
        ray.shutdown()
