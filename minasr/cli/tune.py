"""`minasr tune`: run a search, and print its table."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from minasr.cli.flags import train_config
from minasr.cli.text import percent, say, short_path, table
from minasr.core.types import UserError
from minasr.files import claimed, read_json
from minasr.models.registry import plugin_flags
from minasr.records import TrainingError
from minasr.training.settings import completed
from minasr.utils import shell_command


def run(options: Namespace) -> int:
    given, space = train_config(options)
    if options.trials < 1:
        raise UserError(f"--trials must be at least 1, not {options.trials}.")
    if options.backend != "ray" and (options.ray_address or options.gpus_per_trial or options.cpus_per_trial):
        raise UserError("--ray-address, --gpus-per-trial and --cpus-per-trial need --backend ray.")
    if given.unlabelled:
        raise UserError(
            "A search does not label audio. Run `minasr train --unlabelled` once, "
            "and give its model-labelled.jsonl to --train."
        )
    config = completed(given)
    config = replace(config, out=config.out if given.out else f"{config.out}-search")
    from minasr.tuning import with_optuna, with_ray
    from minasr.tuning.search import MARKER, Search

    with claimed(Path(config.out or ""), MARKER):
        search = Search(config, space, options.backend)
        if options.backend == "ray":
            with_ray.run(search, options.trials, options.ray_address, options.gpus_per_trial, options.cpus_per_trial)
        else:
            with_optuna.run(search, options.trials)
        trials, best = search.trials(), search.best()

    metric = next((trial.metric for trial in trials if trial.metric), "score")

    def shown(value: float | None) -> str:
        return f"{value:.4f}" if value is not None and metric == "loss" else percent(value)

    rows: list[list[object]] = [["trial", "status", metric, "steps", *search.space, ""]]
    for trial in trials:
        params = [f"{value:.3g}" if isinstance(value, float) else value for value in trial.params.values()]
        note = "best" if trial == best else (trial.error or "")[:100]
        if trial.looped:
            note += f" ({trial.looped} looped; capped, {shown(trial.capped_value)})"
        rows.append([trial.number, trial.status, shown(trial.value), trial.step, *params, note])
    say(table(rows))
    if best is None:
        raise TrainingError(f"No trial gave a score. {search.path / 'trials'} has each one's error.")
    say(f"\nThe best model, from trial {best.number}, is in {short_path(search.path / 'best')}.")
    if read_json(search.path / "best" / "minasr.json")["step"] == 0:
        say(f"No trial beat the starting model's {shown(best.start_value)}, so best/ is the starting model.")
    again = replace(config, out=f"{config.out}-best", **best.params)
    if given.test:
        say("The search left the test set alone. Repeating the best trial scores it, once.")
    say("To repeat that trial:\n  " + shell_command("minasr", "train", *again.as_flags(), *plugin_flags()))
    return 0
