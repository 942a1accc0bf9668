"""`minasr eval` and `minasr score`: print an evaluation, explain it, and write its report."""

import json
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from minasr import devices
from minasr.cli.flags import EvalFlags, ReportFlags, ScoreFlags, given, parsed
from minasr.cli.text import loops, percent, rate_name, say, span, table
from minasr.data.formats.sources import open_corpus, sample_folder
from minasr.decoding.recognizer import Recognizer, load
from minasr.distributed import join_world
from minasr.files import check_outputs, json_lines, write_output
from minasr.options import DecodeOptions, HardwareOptions, ReadOptions
from minasr.scoring import report
from minasr.scoring.error_rates import Evaluation, paired_difference, score_systems
from minasr.scoring.evaluation import orthography_for, score_models
from minasr.scoring.transcript_files import Texts, paired, read_hypotheses, read_references
from minasr.text.normalizers import Orthography, default_normalizer, is_written
from minasr.training.folder import newest_run
from minasr.utils import human_time, log, plural, warn_no_effect

ENOUGH_GROUPS = 10  # with fewer speakers, recordings or clips, an interval is too wide to show a small difference


def checkpoint_name(arguments: Namespace) -> str:
    if not arguments.checkpoint:
        arguments.checkpoint = str(newest_run())
        log.info("With no --checkpoint, using the newest run: %s", arguments.checkpoint)
    return arguments.checkpoint


def load_recognizer(arguments: Namespace, name: str | None = None) -> Recognizer:
    return load(name or checkpoint_name(arguments), language=arguments.language, **given(arguments, HardwareOptions))


def run_eval(arguments: Namespace) -> int:
    flags, reading = parsed(arguments, EvalFlags), parsed(arguments, ReadOptions)
    decoding, normalizer = given(arguments, DecodeOptions), arguments.normalizer
    if not flags.data:
        log.info("With no --data, using the test split of the bundled synthetic sample.")
    if arguments.nbest and not flags.hypotheses:
        warn_no_effect(["nbest"], "without --hypotheses")
    corpus = open_corpus(flags.data or sample_folder() / "test.jsonl", "test", reading)
    present = report.column_names(corpus) | {"duration"}  # decoding measures every clip
    columns = report.columns_named(flags.by or (), present, reading)

    with join_world(devices.choose_device(arguments.device or "auto")) as world:
        arguments.device = str(world.device)
        world.on_rank_zero(lambda: check_outputs(corpus, hypotheses=flags.hypotheses, report=flags.report))
        recognizers = [load_recognizer(arguments, name) for name in (checkpoint_name(arguments), flags.compare) if name]
        orthography = orthography_for(recognizers[0], normalizer, arguments.letters, arguments.keep_case)
        results = score_models(recognizers, corpus, decoding, normalizer, flags.max_unusable, orthography, world)
    if world.rank:
        return 0

    if flags.hypotheses:
        lines = (
            row.as_dict() | {"audio": report.seen_from(flags.hypotheses, row.clip.audio)} for row in results[0].rows
        )
        write_output(flags.hypotheses, "hypotheses", json_lines(lines))
    named = partial(report.seen_from, flags.report)
    chosen = decoding | {"precision": arguments.precision}
    chosen |= {name: named(decoding[name]) for name in ("lm", "hotwords") if name in decoding}
    search = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in chosen.items() if value is not None)
    corpora = ", ".join(map(named, flags.data or ["the bundled synthetic sample"]))
    title = [f"Model: {named(arguments.checkpoint)}", f"Corpus: {corpora}", f"Decoding: {search or 'the defaults'}"]
    show(flags, title, columns, *results)
    return 0


def run_score(arguments: Namespace) -> int:
    flags, reading = parsed(arguments, ScoreFlags), parsed(arguments, ReadOptions)
    references = read_references(flags.references, reading)
    columns = report.columns_named(flags.by or (), report.column_names(references.clips), reading)
    sources = [flags.hypotheses, flags.compare] if flags.compare else [flags.hypotheses]
    systems = [read_hypotheses(source, references, reading, flags.hypothesis_column) for source in sources]
    check_outputs(chain(references.clips, *(system.clips for system in systems)), report=flags.report)
    log.info("%s", "\n".join(_origins(references, systems)))

    hypotheses = [
        [clip.text for clip in (paired(references.clips, system.clips) if source else system.clips)]
        for source, system in zip(sources, systems, strict=True)
    ]
    orthography = Orthography(arguments.letters or "", bool(arguments.keep_case))
    usual = "basic" if orthography else default_normalizer(references.clips, is_written(chain(*hypotheses)))
    results = score_systems(references.clips, hypotheses, arguments.normalizer or usual, orthography)
    show(flags, _origins(references, systems, flags.report), columns, *results)
    return 0


def _origins(references: Texts, systems: list[Texts], output: Path | None = None) -> list[str]:
    def origin(texts: Texts) -> str:
        return texts.origin.replace(texts.source, report.seen_from(output, texts.source), 1)

    return [f"Transcripts: {' and '.join(map(origin, systems))}", f"References: {origin(references)}"]


def show(
    flags: ReportFlags, title: list[str], columns: list[str], result: Evaluation, other: Evaluation | None = None
) -> None:
    figures = result.as_dict()
    if other:
        unit = "characters" if result.main_metric == "cer" else "words"
        ours, theirs = ([getattr(row, unit) for row in each.rows] for each in (result, other))
        difference = asdict(paired_difference(ours, theirs, result.sampling.groups))
        figures["comparison"] = {"checkpoint": flags.compare, **other.as_dict(), "difference": difference}
    if flags.confusion_unit and not (flags.confusions or flags.report):
        warn_no_effect(["confusion_unit"], "without --confusions")

    if flags.report:  # before printing, which fails if a pipe has been closed
        present = report.column_names(row.clip for row in result.rows)
        usual = [name for name in ("speaker", "duration") if name in present]
        explained = report.breakdown(result.rows, usual + columns, flags.confusions or 10, flags.confusion_unit)
        lines = [*title, *headline(figures, report.seen_from(flags.report, flags.compare or ""))]
        by_characters, compared = result.main_metric == "cer", other.rows if other else ()
        page = report.render(lines, tables(figures | explained), result.rows, by_characters, compared, flags.report)
        write_output(flags.report, "report", page)
        log.info("Wrote %s.", flags.report)
    figures |= report.breakdown(result.rows, columns, flags.confusions, flags.confusion_unit)
    if flags.json:
        print(json.dumps(figures))
        return
    say("\n".join(headline(figures, flags.compare)))
    for name, rows in tables(figures).items():
        say(f"\n{name}\n{table(rows)}")


def headline(figures: dict[str, Any], compared: str | None) -> list[str]:
    metric = figures["main_metric"]
    names = sorted(("wer", "cer"), key=lambda name: name != metric)
    counts = [plural(figures[f"{noun}s"], noun) for noun in ("substitution", "deletion", "insertion", "word")]
    size = plural(figures["utterances"], "clip")
    if figures["decode_seconds"]:
        speed = figures["audio_seconds"] / figures["decode_seconds"]
        size += f", {human_time(figures['audio_seconds'])} of audio, at {speed:.1f}x real time"
    spelling = f", counting {figures['letters']} as letters" if figures.get("letters") else ""
    spelling += ", keeping case" if figures.get("keep_case") else ""
    rates = (
        f"{rate_name(figures, name)} {percent(figures[name])}{span(figures[f'{name}_interval'])}" for name in names
    )
    agreement = (
        f"Agreement with a model's labels {percent(figures['agreement'])}: " if figures["model_labelled"] else ""
    )
    lines = [
        agreement + ", ".join(rates),
        "{}, {} and {} in {}, with the {} normaliser{}.".format(*counts, figures["normalizer"], spelling),
        f"{size}.",
    ]
    if figures["wer_interval"]:
        lines.append(_basis_of_intervals(**figures["intervals"]))
    if figures["looped"]:
        lines.append(f"{loops(figures, metric)}.")
    if figures["skipped"]:
        lines.append(f"The score leaves out {plural(figures['skipped'], 'more clip')} that could not be read.")
    if figures["trained_on"]:
        lines.append(f"The score leaves out {plural(figures['trained_on'], 'more clip')} that training had used.")
    if figures["tags"]:
        lines.append(f"The score leaves out {plural(figures['tags'], 'tag')}, such as [noise].")
    if other := figures.get("comparison"):
        difference = other["difference"]
        better, worse = ("agrees more", "agrees less") if agreement else ("is better", "is worse")
        verdict = "Neither is clearly better: the difference could be chance."
        if difference["real"]:
            verdict = f"The difference is real: this model {better if difference['value'] < 0 else worse}."
        theirs = percent(other[metric]) + span(other[f"{metric}_interval"])
        gap = f"{100 * difference['value']:+.2f} points{span(difference['interval'])}"
        lines.append(f"{compared} has a {rate_name(figures, metric)} of {theirs}.")
        if other["looped"]:
            lines.append(f"For that model, {loops(other, metric)}.")
        lines.append(f"This model minus that one: {gap}. {verdict}")
    return lines


def _basis_of_intervals(unit: str, count: int, only: str | None) -> str:
    scope = f", and hold for this {only} only" if only else ""
    too_few = " Those are too few to show a small difference." if count < ENOUGH_GROUPS else ""
    return f"The intervals are over {plural(count, unit)}{scope}.{too_few}"


def tables(figures: dict[str, Any]) -> dict[str, list[list[Any]]]:
    found = {}
    for column, groups in figures.get("by", {}).items():
        rows = [
            [
                each["value"],
                each["utterances"],
                percent(each["wer"]) + span(each["wer_interval"]),
                percent(each["cer"]),
            ]
            for each in groups
        ]
        found[f"By {column}"] = [[column, "clips", rate_name(figures, "wer"), rate_name(figures, "cer")], *rows]
    if errors := figures.get("confusions"):
        rows = [
            [each["reference"] or "(inserted)", each["hypothesis"] or "(deleted)", each["count"]] for each in errors
        ]
        found["The commonest errors"] = [["reference", "hypothesis", "times"], *rows]
    return found
