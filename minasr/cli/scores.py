"""`minasr eval` and `minasr score`: print an evaluation, explain it, and write its report."""

import json
from argparse import Namespace
from functools import partial
from itertools import chain
from pathlib import Path

from minasr import devices
from minasr.cli import say, table
from minasr.cli.flags import EvalFlags, ReportFlags, ScoreFlags, given, parsed
from minasr.data.formats.sources import open_corpus, sample_folder
from minasr.decoding.recognizer import Recognizer, load
from minasr.distributed import join_world
from minasr.files import check_outputs, json_lines, write_output
from minasr.options import DecodeOptions, HardwareOptions, ReadOptions
from minasr.scoring import report
from minasr.scoring.error_rates import Evaluation, score_systems
from minasr.scoring.evaluation import explain_and_write, orthography_for, score_models
from minasr.scoring.summary import headline, tables
from minasr.scoring.terms import read_terms
from minasr.scoring.transcript_files import Texts, paired, read_hypotheses, read_references
from minasr.text.normalizers import Orthography, default_normalizer, is_written
from minasr.training.folder import newest_run
from minasr.utils import log, warn_no_effect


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
    details = _details(flags, report.column_names(corpus) | {"duration"}, reading)  # decoding measures every clip
    outputs = {"hypotheses": flags.hypotheses, "per_clip": flags.per_clip, "report": flags.report}

    with join_world(devices.choose_device(arguments.device or "auto")) as world:
        arguments.device = str(world.device)
        world.on_rank_zero(lambda: check_outputs(corpus, **outputs))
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
    show(flags, title, details, results)
    return 0


def run_score(arguments: Namespace) -> int:
    flags, reading = parsed(arguments, ScoreFlags), parsed(arguments, ReadOptions)
    references = read_references(flags.references, reading)
    details = _details(flags, report.column_names(references.clips), reading)
    sources = [flags.hypotheses, flags.compare] if flags.compare else [flags.hypotheses]
    systems = [read_hypotheses(source, references, reading, flags.hypothesis_column) for source in sources]
    inputs = chain(references.clips, *(system.clips for system in systems))
    check_outputs(inputs, per_clip=flags.per_clip, report=flags.report)
    log.info("%s", "\n".join(_origins(references, systems)))

    hypotheses = [
        [clip.text for clip in (paired(references.clips, system.clips) if source else system.clips)]
        for source, system in zip(sources, systems, strict=True)
    ]
    orthography = Orthography(arguments.letters or "", bool(arguments.keep_case))
    usual = "basic" if orthography else default_normalizer(references.clips, is_written(chain(*hypotheses)))
    results = score_systems(references.clips, hypotheses, arguments.normalizer or usual, orthography)
    show(flags, _origins(references, systems, flags.report), details, results)
    return 0


def _origins(references: Texts, systems: list[Texts], output: Path | None = None) -> list[str]:
    def origin(texts: Texts) -> str:
        return texts.origin.replace(texts.source, report.seen_from(output, texts.source), 1)

    return [f"Transcripts: {' and '.join(map(origin, systems))}", f"References: {origin(references)}"]


def _details(flags: ReportFlags, present_columns: set[str], reading: ReadOptions) -> report.Details:
    """Checked before any work is done."""
    if flags.confusion_unit and not (flags.confusions or flags.report):
        warn_no_effect(["confusion_unit"], "without --confusions")
    columns = report.columns_named(flags.by or (), present_columns, reading)
    terms = read_terms(flags.terms, reading.encoding) if flags.terms else ()
    return report.Details(columns, terms, flags.confusions, flags.confusion_unit)


def show(flags: ReportFlags, title: list[str], details: report.Details, results: list[Evaluation]) -> None:
    # The files come before the printing, which fails if a pipe has been closed.
    figures = explain_and_write(results, flags.compare or "", details, flags.per_clip, flags.report, title).as_dict()
    if flags.json:
        print(json.dumps(figures))
        return
    say("\n".join(headline(figures, flags.compare)))
    for name, rows in tables(figures).items():
        say(f"\n{name}\n{table(rows)}")
