"""What `eval` and `score` share: print an evaluation, explain it, and write its report."""

import json
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from minasr.cli.flags import READING, picked
from minasr.cli.outputs import write_output
from minasr.cli.text import loops, percent, say, span, table
from minasr.data.formats.columns import role_of
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.scoring import report
from minasr.scoring.error_rates import paired_difference
from minasr.scoring.result import Evaluation
from minasr.utils import human_time, log, plural, warn_no_effect


def group_columns(options: Namespace, clips: Iterable[Clip]) -> list[str]:
    """The columns that --by names. Called before the work is done, since a name may be wrong."""
    reading = ReadOptions(**picked(options, READING))
    return [report.resolve_column(clips, name, role_of(name, reading)) for name in options.by]


def show(
    options: Namespace, title: list[str], columns: list[str], result: Evaluation, other: Evaluation | None = None
) -> None:
    figures = result.as_dict()
    if other:
        unit = "characters" if result.main_metric == "cer" else "words"
        ours, theirs = ([getattr(row, unit) for row in each.rows] for each in (result, other))
        difference = asdict(paired_difference(ours, theirs))
        figures["comparison"] = {"checkpoint": options.compare, **other.as_dict(), "difference": difference}
    if columns:
        figures["by"] = {column: report.by_column(result.rows, column) for column in columns}
    if options.confusions:
        figures["confusions"] = report.confusions(result.rows, options.confusions, options.confusion_unit)

    elif not options.report:
        warn_no_effect(picked(options, ["confusion_unit"]), "without --confusions")

    if options.report:  # before printing, which fails if a pipe has been closed
        write_report(options, title, result, other, figures)
    if options.json:
        print(json.dumps(figures))
        return
    say("\n".join(headline(figures)))
    for name, rows in tables(figures).items():
        say(f"\n{name}\n{table(rows)}")


def headline(figures: dict[str, Any]) -> list[str]:
    metric = figures["main_metric"]
    names = sorted(("wer", "cer"), key=lambda name: name != metric)
    counts = [plural(figures[f"{noun}s"], noun) for noun in ("substitution", "deletion", "insertion", "word")]
    size = plural(figures["utterances"], "clip")
    if figures["decode_seconds"]:
        speed = figures["audio_seconds"] / figures["decode_seconds"]
        size += f", {human_time(figures['audio_seconds'])} of audio, at {speed:.1f}x real time"
    spelling = f", counting {figures['letters']} as letters" if figures.get("letters") else ""
    spelling += ", keeping case" if figures.get("keep_case") else ""
    lines = [
        ", ".join(f"{name.upper()} {percent(figures[name])}{span(figures[f'{name}_interval'])}" for name in names),
        "{}, {} and {} in {}, with the {} normaliser{}.".format(*counts, figures["normalizer"], spelling),
        f"{size}.",
    ]
    if figures["looped"]:
        lines.append(f"{loops(figures, metric)}.")
    if figures["skipped"]:
        lines.append(f"The score leaves out {plural(figures['skipped'], 'more clip')} that could not be read.")
    if other := figures.get("comparison"):
        difference = other["difference"]
        verdict = "Neither is clearly better: the difference could be chance."
        if difference["real"]:
            verdict = f"The difference is real: this model is {'better' if difference['value'] < 0 else 'worse'}."
        theirs = percent(other[metric]) + span(other[f"{metric}_interval"])
        gap = f"{100 * difference['value']:+.2f} points{span(difference['interval'])}"
        lines.append(f"{other['checkpoint']} has a {metric.upper()} of {theirs}.")
        if other["looped"]:
            lines.append(f"For that model, {loops(other, metric)}.")
        lines.append(f"This model minus that one: {gap}. {verdict}")
    return lines


def tables(figures: dict[str, Any]) -> dict[str, list[list[Any]]]:
    found = {}
    for column, groups in figures.get("by", {}).items():
        rows = [
            [each["value"], each["utterances"], percent(each["wer"]) + span(each["wer_interval"]), percent(each["cer"])]
            for each in groups
        ]
        found[f"By {column}"] = [[column, "clips", "WER", "CER"], *rows]
    if errors := figures.get("confusions"):
        rows = [
            [each["reference"] or "(inserted)", each["hypothesis"] or "(deleted)", each["count"]] for each in errors
        ]
        found["The commonest errors"] = [["said", "written", "times"], *rows]
    return found


def write_report(
    options: Namespace, title: list[str], result: Evaluation, other: Evaluation | None, figures: dict[str, Any]
) -> None:
    rows = result.rows
    usual = [name for name in ("speaker", "duration") if name in report.column_names(row.clip for row in rows)]
    figures = figures | {
        "by": {column: report.by_column(rows, column) for column in usual} | figures.get("by", {}),
        "confusions": report.confusions(rows, options.confusions or 10, options.confusion_unit),
    }
    page = report.render(
        [*title, *headline(figures)], tables(figures), rows, result.main_metric == "cer", other.rows if other else ()
    )
    write_output(options.report, "report", page)
    log.info("Wrote %s.", options.report)
