"""`minasr eval`: decode a corpus with a model, and score it."""

from argparse import Namespace
from typing import Any

from minasr import devices
from minasr.cli import scores
from minasr.cli.flags import DECODING, READING, picked
from minasr.cli.outputs import check_outputs, write_output
from minasr.core.types import UserError
from minasr.data.formats.sources import open_corpus, sample_folder
from minasr.decoding.recognizer import Recognizer, load
from minasr.distributed import join_world
from minasr.files import json_lines
from minasr.options import ReadOptions
from minasr.scoring.error_rates import Scored
from minasr.scoring.evaluation import orthography_for, score_corpus
from minasr.training.folder import newest_run
from minasr.utils import log, warn_no_effect


def load_recognizer(options: Namespace, checkpoint: str | None = None) -> Recognizer:
    if not options.checkpoint:
        options.checkpoint = str(newest_run())
        log.info("With no --checkpoint, using the newest run: %s", options.checkpoint)
    settings = picked(options, ("device", "precision", "fast", "compile", "language"))
    return load(checkpoint or options.checkpoint, **settings)


def run(options: Namespace) -> int:
    if not options.data:
        log.info("With no --data, using the test split of the bundled synthetic sample.")
    corpus = open_corpus(
        options.data or sample_folder() / "test.jsonl", "test", ReadOptions(**picked(options, READING))
    )
    if not options.hypotheses:
        warn_no_effect(picked(options, ["nbest"]), "without --hypotheses")
    columns = scores.group_columns(options, corpus)
    if not 0 <= options.max_unusable <= 1:
        raise UserError(f"--max-unusable is a share from 0 to 1, not {options.max_unusable}.")

    with join_world(devices.choose_device(options.device)) as world:
        options.device = str(world.device)
        world.on_rank_zero(lambda: check_outputs(corpus, hypotheses=options.hypotheses, report=options.report))
        recognizers = [load_recognizer(options)]
        if options.compare:
            recognizers.append(load_recognizer(options, options.compare))
        results = []
        for asr in recognizers:
            decoding = asr.options(**picked(options, DECODING))
            orthography = orthography_for(recognizers[0], options.normalizer, options.letters, options.keep_case)
            limits = options.normalizer, options.max_unusable
            results.append(score_corpus(asr, corpus, decoding, *limits, world, orthography=orthography))
    if world.rank:
        return 0

    if options.compare and results[0].normalizer != results[1].normalizer:
        log.info("The models' own normalisers differ, so the basic one is used for both.")
        results = [result.rescored("basic") for result in results]
    if options.hypotheses:
        write_output(options.hypotheses, "hypotheses", json_lines(map(hypothesis_line, results[0].rows)))
    flags = picked(options, (*DECODING, "precision"))
    given = {name: value for name, value in flags.items() if value != "auto" and value is not True}
    settings = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in given.items()) or "the defaults"
    corpora = ", ".join(options.data or ["the bundled synthetic sample"])
    title = [f"Model: {options.checkpoint}", f"Corpus: {corpora}", f"Decoding: {settings}"]
    scores.show(options, title, columns, *results)
    return 0


def hypothesis_line(row: Scored) -> dict[str, Any]:
    line: dict[str, Any] = {"audio": row.clip.audio, "reference": row.clip.text, "hypothesis": row.hypothesis}
    if row.clip.start or row.clip.end:
        line |= {"start": row.clip.start, "end": row.clip.end}
    if row.clip.channels:
        line["channel"] = row.clip.channels
    return line | ({"alternatives": row.alternatives} if row.alternatives else {})
