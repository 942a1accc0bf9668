"""`minasr eval`: score a model, and explain the score."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from minasr import devices
from minasr.cli.flags import DECODING, READING, check_writable, picked
from minasr.cli.text import loops, percent, say, span, table
from minasr.corpus.columns import ReadOptions, role_of
from minasr.corpus.sources import open_corpus, sample_folder
from minasr.distributed import join_world
from minasr.evaluation import Evaluation, score_corpus
from minasr.interfaces import UserError
from minasr.recognizer import Recognizer, load
from minasr.scoring import breakdown, report
from minasr.scoring.error_rates import Scored
from minasr.scoring.intervals import paired_difference
from minasr.support import human_time, json_lines, log, write_atomically
from minasr.training.run_folder import newest_run


def load_checkpoint(options: Namespace, checkpoint: str | None = None) -> Recognizer:
    if not options.checkpoint:
        options.checkpoint = str(newest_run())
        log.info("With no --checkpoint, using the newest run: %s", options.checkpoint)
    return load(checkpoint or options.checkpoint, **picked(options, ("device", "precision", "fast", "compile")))


def run(options: Namespace) -> int:
    if not options.data:
        log.info("With no --data, using the test split of the bundled synthetic sample.")
    sources, reading = (options.data or [str(sample_folder() / "test.jsonl")], ReadOptions(**picked(options, READING)))
    corpus = open_corpus(sources, "test", reading)
    columns = [breakdown.resolve_column(corpus, name, role_of(name, reading)) for name in options.by]
    if not 0 <= options.max_unusable <= 1:
        raise UserError(f"--max-unusable is a share from 0 to 1, not {options.max_unusable}.")

    with join_world(devices.choose_device(options.device)) as world:
        options.device = str(world.device)
        for path in (options.hypotheses, options.report) if world.rank == 0 else ():
            check_writable(path, {clip.source for clip in corpus} | {clip.audio for clip in corpus})
        models = [load_checkpoint(options), *([load_checkpoint(options, options.compare)] if options.compare else [])]
        results = [
            score_corpus(
                asr, corpus, asr._options(**picked(options, DECODING)), options.normalizer, options.max_unusable, world
            )
            for asr in models
        ]
    if world.rank:
        return 0

    if options.compare and results[0].normalizer != results[1].normalizer:
        log.info("The models' own normalisers differ, so the basic one is used for both.")
        results = [result.rescored("basic") for result in results]
    result, figures = results[0], results[0].as_dict()
    if options.compare:
        figures["comparison"] = compare(result, results[1], options.compare)
    if columns:
        figures["by"] = {column: breakdown.by_column(result._rows, column) for column in columns}
    if options.confusions:
        figures["confusions"] = breakdown.confusions(result._rows, options.confusions)

    if options.json:
        print(json.dumps(figures))
    else:
        say("\n".join(headline(figures)))
        for title, rows in tables(figures).items():
            say(f"\n{title}\n{table(rows)}")
    if options.hypotheses:
        write_atomically(options.hypotheses, json_lines(map(hypothesis_line, result._rows)))
    if options.report:
        write_report(options, result, figures, columns)
    return 0


def hypothesis_line(row: Scored) -> dict[str, Any]:
    line: dict[str, Any] = {"audio": row.clip.audio, "reference": row.clip.text, "hypothesis": row.hypothesis}
    if row.clip.start or row.clip.end:
        line |= {"start": row.clip.start, "end": row.clip.end}
    return line | ({"alternatives": row.alternatives} if row.alternatives else {})


def compare(first: Evaluation, second: Evaluation, name: str) -> dict[str, Any]:
    unit = "characters" if first.main_metric == "cer" else "words"
    difference = paired_difference(*([getattr(row, unit) for row in result._rows] for result in (first, second)))
    return {"checkpoint": name, **second.as_dict(), "difference": asdict(difference)}


def headline(figures: dict[str, Any]) -> list[str]:
    metric = figures["main_metric"]
    names = sorted(("wer", "cer"), key=lambda name: name != metric)
    speed = figures["audio_seconds"] / figures["decode_seconds"]
    lines = [
        ", ".join(f"{name.upper()} {percent(figures[name])}{span(figures[f'{name}_interval'])}" for name in names),
        "{substitutions} substitutions, {deletions} deletions and {insertions} insertions in {words} words, "
        "with the {normalizer} normaliser.".format(**figures),
        f"{figures['utterances']} clips, {human_time(figures['audio_seconds'])} of audio, at {speed:.1f}x real time.",
    ]
    if figures["looped"]:
        lines.append(f"{loops(figures, metric)}. `minasr transcribe` decodes such clips again.")
    if figures["skipped"]:
        lines.append(f"{figures['skipped']} more clips could not be read, and are not in the score.")
    if other := figures.get("comparison"):
        difference = other["difference"]
        verdict = "The difference could be chance."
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


def write_report(options: Namespace, result: Evaluation, figures: dict[str, Any], columns: list[str]) -> None:
    rows = result._rows
    usual = [name for name in ("speaker", "duration") if name in breakdown.column_names(row.clip for row in rows)]
    figures = figures | {
        "by": {column: breakdown.by_column(rows, column) for column in [*usual, *columns]},
        "confusions": breakdown.confusions(rows, options.confusions or 10),
    }
    lines = [f"Model: {options.checkpoint}", *headline(figures)]
    write_atomically(options.report, report.render(lines, tables(figures), rows, result.main_metric == "cer"))
    log.info("Wrote %s.", options.report)
