"""`minasr train`: print the loop's reports."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from minasr.cli.flags import train_config
from minasr.cli.text import loops, percent, say, short_path, span, table
from minasr.config import TrainConfig
from minasr.models.registry import plugin_flags
from minasr.training.costs import is_finished
from minasr.training.state import Report
from minasr.training.stopping import caller_always_continues
from minasr.training.train import train
from minasr.utils import human_time, log, plural, progress_bar, shell_command


def run(options: Namespace) -> int:
    config, _ = train_config(options)
    with printer(config) as show:
        for report in train(config):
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
            if bar is not None:  # a first round's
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
    if is_finished(report):
        log.info("This run is finished. To train it further, raise --epochs or --max-steps.")
        return
    weights = f"{facts['parameters'] / 1e6:.1f} M weights, {facts['trained_parameters'] / 1e6:.1f} M of them trained"
    ranks = f", {facts['ranks']} ranks" if facts["ranks"] > 1 else ""
    frozen = (
        f", with the frozen layers in {rough}"
        if (rough := facts["frozen_precision"]) not in (None, facts["precision"])
        else ""
    )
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


def describe(line: dict[str, Any]) -> str:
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
    summary, run_folder = report.metrics, short_path(report.out)
    first, best, last, metric = summary["first"], summary["best"], summary["last"], summary["metric"]
    ending = "Stopped early" if summary["stopped_early"] else "Finished"
    say(f"\n{ending} at step {report.step}. The best model, from step {best['step']}, is in {run_folder}/best.")
    if metric == "loss":
        say(table([["at the start", describe(first)], ["best", describe(best)]]))
        say(
            "\nNext, fine-tune it:\n  "
            + command("train", "--model", "ctc", "--init", f"{run_folder}/last", "--train", "CORPUS")
        )
        return

    splits = {"validation": (first, best)}
    if metric == "agreement":
        say(
            table(
                [
                    ["", "before", "after"],
                    ["agreement with the teacher", *(percent(each[metric]) for each in (first, best))],
                ]
            )
        )
        say("  That says how well it copies the teacher, mistakes and all. For its accuracy, give --valid.")
        splits, metric = {}, "wer"
    for before, after in zip(first.get("corpora", []), best.get("corpora", []), strict=False):
        splits[f"validation ({short_path(after['corpus'])})"] = (before, after)
    for name in ("test", "retain"):
        if scores := summary[name]:
            splits[name] = (scores["start"] or {}, scores["best"])
    rows = [["", "before", "after"]]
    for split, (before, after) in splits.items():
        for name in sorted(("wer", "cer"), key=lambda name: name != metric):
            with_interval = percent(after[name]) + span(after.get(f"{name}_interval"))
            rows.append([f"{split} {name.upper()}", percent(before.get(name)), with_interval])
    if splits:
        say(table(rows) + f"\n  Scored with the {best['normalizer']} normaliser.")
    if facts := summary.get("unlabelled"):
        rows_used = f"{plural(facts['rows'], 'model-labelled clip')} ({human_time(facts['rows_seconds'])})"
        before = ' "Before" is the first round, on the labelled clips alone.' if settings["train"] else ""
        say(f"  It had {rows_used}, which {run_folder}/model-labelled.jsonl lists.{before}")
        if facts["held_out"]:
            say(f"  It left out {plural(len(facts['held_out']), 'unlabelled clip')} as validation or test audio.")
    for split, pair in splits.items():
        for when, figures in zip(("before", "after"), pair, strict=True):
            if figures.get("looped"):
                say(f"  In {split} {when} training, {loops(figures, metric)}.")
    if not summary["retain"] and settings["init"] != "scratch":
        say("  Nothing outside this corpus was measured, and fine-tuning can harm other speech: see --retain.")
    if summary["likely_cause"] and facts:
        say(
            "\nThe model-labelled clips did not help, so best/ is the model from before them.\n"
            + summary["likely_cause"]
        )
    elif summary["likely_cause"]:
        say(
            f"\nTraining did not help: no checkpoint beat step 0, so best/ is the starting model. "
            f"last/ has a {metric.upper()} of {percent(last[metric])}"
            + (f" ({loops(last, metric)})." if last.get("looped") else ".")
            + f"\n{summary['likely_cause']}"
        )
    if shared := summary["shared_clips"]:
        say(f"\nWarning: the training set held {plural(shared, 'validation clip')}, so these scores flatter the model.")
    if summary["unusable_clips"]:
        say(f"\nThe run left out {plural(summary['unusable_clips'], 'clip')}; {run_folder}/unusable.jsonl says why.")
    if summary["skipped_steps"]:
        say(f"\nThe run skipped {plural(summary['skipped_steps'], 'step')} as not finite; steps.jsonl names the clips.")
    names, examples = ("reference", "before", "after"), summary["examples"]
    if summary["likely_cause"] and summary["last_examples"]:
        names, examples = ("reference", "last/ wrote"), summary["last_examples"]  # type: ignore[assignment]
    for example in examples:
        say("\n" + table(list(zip(names, example, strict=True))))
    data = settings["test"] or settings["valid"]
    if given_corpus and not data:
        say("\nNext:\n  " + command("transcribe", "--checkpoint", run_folder, "AUDIO"))
    else:
        corpus = ["--data", *map(short_path, data)] if given_corpus else []
        say("\nNext:\n  " + command("eval", "--checkpoint", run_folder, *corpus, "--report", "report.html"))


def command(name: str, *flags: str) -> str:
    """Written the way the user started this one, so that it works without an activated environment."""
    program = [short_path(sys.executable), "-m", "minasr"] if sys.argv[0].endswith(".py") else ["minasr"]
    return shell_command(*program, name, *flags, *plugin_flags())
