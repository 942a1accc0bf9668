"""`minasr train`, which prints a run's reports, and `minasr tune`, which prints a search's trials."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import minasr
from minasr.cli import say, short_path, suggest, table
from minasr.cli.flags import TuneFlags, parsed, train_config
from minasr.config import TrainConfig
from minasr.core.types import UserError
from minasr.files import claimed, read_json
from minasr.options import CorpusOptions
from minasr.records import TrainingError
from minasr.scoring.summary import loops, percent, span
from minasr.training.request import completed
from minasr.training.state import Report
from minasr.training.stopping import caller_always_continues
from minasr.tuning import with_optuna, with_ray
from minasr.tuning.search import MARKER, Search
from minasr.utils import human_time, log, plural, progress_bar

Figures = dict[str, Any]  # of a validation, or a run's summary, as in metrics.jsonl and summary.json


def run_train(arguments: Namespace) -> int:
    config, _ = train_config(arguments)
    with printer(config) as show:
        for report in minasr.train(config):
            show(report)
    return 0


@contextmanager
def printer(config: TrainConfig) -> Iterator[Callable[[Report], None]]:
    """Gives a function that prints a run's reports: the plan, a progress bar, validations, and the summary."""
    start: Any = None
    bar: Any = None
    audio_seconds = 0.0

    def show(report: Report) -> None:
        nonlocal start, bar, audio_seconds
        if report.kind == "start":
            if bar is not None:  # pseudo-labelling trains twice
                bar.close()
            audio_seconds = 0.0
            announce(start := report)
            bar = progress_bar("Training", report.total_steps, "steps", initial=report.step, smoothing=0.05)
        elif report.kind == "step":
            audio_seconds += report.metrics["audio_seconds"]
            speed = audio_seconds / max(bar.format_dict["elapsed"], 1e-3)
            loss = "skipped" if report.loss is None else f"loss {report.loss:.3f}"
            bar.set_postfix_str(f"{loss}, {speed:.1f}x real time", refresh=False)
            bar.update()
        elif report.kind == "validation":
            log.info("step %d: %s", report.step, describe(report.metrics))
        else:
            bar.close()
            conclude(report, start.metrics["settings"], given_corpus=bool(config.train or config.unlabelled))

    token = caller_always_continues.set(True)
    try:
        yield show
    finally:
        caller_always_continues.reset(token)
        if bar is not None:
            bar.close()


def announce(report: Report) -> None:
    facts, settings = report.metrics, report.metrics["settings"]
    if report.finished:
        log.info("This run is finished. To train it further, raise --epochs or --max-steps.")
        return
    weights = f"{facts['parameters'] / 1e6:.1f} M weights, {facts['trained_parameters'] / 1e6:.1f} M of them trained"
    ranks = f", {facts['ranks']} ranks" if facts["ranks"] > 1 else ""
    differs = facts["frozen_precision"] not in (None, facts["precision"])
    frozen = f", with the frozen layers in {facts['frozen_precision']}" if differs else ""
    training, valid = (
        f"{plural(facts[f'{use}_clips'], 'clip')}, {human_time(facts[f'{use}_seconds'])}" for use in ("train", "valid")
    )
    batches = f"batches of {settings['batch_seconds']:g} s, {facts['padding_share']:.0%} of it padding"
    disk = f"up to {facts['disk_bytes'] / 1e6:,.0f} MB of disk in {short_path(report.out)}"
    rows = [
        ["Model", f"{settings['model']} from {facts['init']}: {weights}"],
        ["Device", f"{facts['device']}, {facts['precision']}{frozen}{ranks}"],
        ["Training", training],
        ["Validation", f"{valid}, every {plural(settings['eval_every'], 'step')}"],
        ["Steps", f"{report.total_steps:,}, at a peak learning rate of {settings['lr']:g}; {batches}"],
        ["Expected", f"roughly {human_time(facts['expected_seconds'])}, and {disk}"],
    ]
    log.info("%s", table(rows))
    if report.step:
        log.info("Resuming from step %d.", report.step)


def describe(line: Figures) -> str:
    loss = "n/a" if line["loss"] is None else f"{line['loss']:.3f}"
    if "agreement" in line:
        return f"agreement with the teacher {percent(line['agreement'])}; loss {loss}"
    if "wer" in line:
        rates = f"WER {percent(line['wer'])}, CER {percent(line['cer'])} ({line['normalizer']} normaliser)"
        metric, parts = line["metric"], [rates, f"loss {loss}"]
        parts += [f"{short_path(each['corpus'])} {percent(each[metric])}" for each in line.get("corpora", [])]
        return "; ".join(parts + ([loops(line, metric)] if line.get("looped") else []))
    return f"loss {loss}, accuracy {percent(line.get('accuracy'))}, perplexity {line.get('perplexity') or 0:.1f}"


def conclude(report: Report, settings: dict[str, Any], given_corpus: bool) -> None:
    summary, run = report.metrics, short_path(report.out)
    ending = "Stopped early" if summary["stopped_early"] else "Finished"
    say(f"\n{ending} at step {report.step}. The best model, from step {summary['best']['step']}, is in {run}/best.")
    if summary["metric"] == "loss":  # pre-training, which has no error rates
        say(table([["at the start", describe(summary["first"])], ["best", describe(summary["best"])]]))
        suggest("train", "--model", "ctc", "--init", f"{run}/last", "--train", "CORPUS", heading="Next, fine-tune it")
        return
    _print_scores(summary)
    _print_caveats(summary, settings, run)
    _print_outcome(summary)
    data = settings["test"] or settings["valid"]
    if given_corpus and not data:
        suggest("transcribe", "--checkpoint", run, "AUDIO")
    else:
        corpus = ["--data", *map(short_path, data)] if given_corpus else []
        reading = TrainConfig(**{each.name: settings[each.name] for each in fields(CorpusOptions)}).as_flags()
        suggest("eval", "--checkpoint", run, *corpus, *reading, "--report", "report.html")


def _print_scores(summary: Figures) -> None:
    """Each split's error rates, before training and after."""
    first, best, metric = summary["first"], summary["best"], summary["metric"]
    splits, metric = {"validation": (first, best)}, "wer" if metric == "agreement" else metric
    for before, after in zip(first.get("corpora", []), best.get("corpora", []), strict=False):
        splits[f"validation ({short_path(after['corpus'])})"] = (before, after)
    for name in ("test", "retain"):
        if scores := summary[name]:
            splits[name] = (scores["start"] or {}, scores["best"])

    rows, notes = [["", "before", "after"]], []
    for split, (before, after) in splits.items():
        if "agreement" in after:
            rows.append([f"{split} agreement", percent(before.get("agreement")), percent(after["agreement"])])
            notes.append(f"  In {split}, a model wrote labels: agreement with it is no measure of accuracy.")
            continue
        for name in sorted(("wer", "cer"), key=lambda name: name != metric):
            with_interval = percent(after[name]) + span(after.get(f"{name}_interval"))
            rows.append([f"{split} {name.upper()}", percent(before.get(name)), with_interval])
        for when, figures in (("before", before), ("after", after)):
            if figures.get("looped"):
                notes.append(f"  In {split} {when} training, {loops(figures, metric)}.")
    if best.get("clear_gain") is False:
        notes.append("  On validation, the difference is within noise. It takes more clips to show a gain.")
    say("\n".join([table(rows), f"  Scored with the {best['normalizer']} normaliser.", *notes]))


def _print_caveats(summary: Figures, settings: dict[str, Any], run: str) -> None:
    if facts := summary.get("unlabelled"):
        used = f"{plural(facts['rows'], 'model-labelled clip')} ({human_time(facts['rows_seconds'])})"
        before = ' "Before" is the first round, on the labelled clips alone.' if settings["train"] else ""
        say(f"  It had {used}, which {run}/model-labelled.jsonl lists.{before}")
        if facts["held_out"]:
            say(f"  It left out {plural(len(facts['held_out']), 'unlabelled clip')} as validation or test audio.")
    if share := settings["start_share"]:
        say(f"  It keeps {share:.0%} of the starting weights, so as not to forget other speech: see --start-share.")
    elif not summary["retain"] and settings["init"] != "scratch":
        say("  It was trained for this corpus alone. To stay good at other speech as well, see --retain.")
    if shared := summary["shared_clips"]:
        say(f"\nThe run left out {plural(shared, 'training clip')} whose audio is held out for validation or the test.")
    if summary["unusable_clips"]:
        say(f"\nThe run left out {plural(summary['unusable_clips'], 'clip')}; {run}/unusable.jsonl says why.")
    if summary["skipped_steps"]:
        say(f"\nThe run skipped {plural(summary['skipped_steps'], 'step')} as not finite; steps.jsonl names the clips.")


def _print_outcome(summary: Figures) -> None:
    """Some transcripts; and if training did not help, why that may be."""
    names, examples = ["reference", "before", "after"], summary["examples"]
    if cause := summary["likely_cause"]:
        if summary.get("unlabelled"):
            say(f"\nThe model-labelled clips did not help, so best/ is the model from before them.\n{cause}")
        else:
            last, metric = summary["last"], summary["metric"]
            score = percent(last[metric]) + (f" ({loops(last, metric)})" if last.get("looped") else "")
            say("\nTraining did not help: no checkpoint beat step 0, so best/ is the starting model.")
            say(f"last/ has {'an agreement' if metric == 'agreement' else f'a {metric.upper()}'} of {score}.\n{cause}")
        if summary["last_examples"]:
            names, examples = ["reference", "last/ wrote"], summary["last_examples"]
    for example in examples:
        say("\n" + table(list(zip(names, example, strict=True))))


def run_tune(arguments: Namespace) -> int:
    flags, (asked, space) = parsed(arguments, TuneFlags), train_config(arguments)
    if flags.backend != "ray" and (flags.ray_address or flags.gpus_per_trial or flags.cpus_per_trial):
        raise UserError("--ray-address, --gpus-per-trial and --cpus-per-trial need --backend ray.")
    if asked.unlabelled:
        cure = "Run `minasr train --unlabelled` once, and give its model-labelled.jsonl to --train."
        raise UserError(f"A search does not label audio. {cure}")
    config = completed(asked)
    config = replace(config, out=config.out if asked.out else f"{config.out}-search")
    with claimed(Path(config.out or ""), MARKER):
        search = Search(config, space, flags.backend)
        if flags.backend == "ray":
            with_ray.run(search, flags.trials, flags.ray_address, flags.gpus_per_trial, flags.cpus_per_trial)
        else:
            with_optuna.run(search, flags.trials)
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
    if asked.test:
        say("The search left the test set alone. Repeating the best trial scores it, once.")
    suggest("train", *again.as_flags(), heading="To repeat that trial")
    return 0
