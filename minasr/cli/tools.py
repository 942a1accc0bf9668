"""The commands that come before and after training: `check`, `audit`, `lm`, `average` and `export`."""

import unicodedata
from argparse import Namespace
from collections import Counter
from itertools import chain, count, pairwise
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from minasr.auditing.audit import audit
from minasr.cli import say, suggest, table
from minasr.cli.flags import AuditFlags, AverageFlags, ExportFlags, LmFlags, given, parsed
from minasr.cli.scores import checkpoint_name, load_recognizer
from minasr.config import TrainConfig
from minasr.core.types import UserError, cause_of
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import open_corpus
from minasr.exporting.export import export
from minasr.files import check_outputs, is_replaceable, refuse_if_taken, replace_folder
from minasr.lm import build
from minasr.models.averaging import average
from minasr.models.checkpoint import Checkpoint
from minasr.models.loading import load_trained, starting_checkpoint
from minasr.options import CorpusOptions, DecodeOptions, HardwareOptions, LanguageOptions, ReadOptions
from minasr.records import Clip
from minasr.scoring.summary import percent
from minasr.text.labels import count_characters
from minasr.training.corpora import Checker, read_test_set, untagged, validation_sources
from minasr.training.request import check_options, with_model
from minasr.utils import human_time, plural, shell_command

MOST_LISTED = 120  # characters of an alphabet
HISTOGRAM_EDGES = (0, 1, 2, 5, 10, 15, 20, 30, 60, np.inf)


def run_check(arguments: Namespace) -> int:
    """Reads a corpus as training does, but decodes all of its audio."""
    config = with_model(TrainConfig(train=arguments.corpus, **given(arguments, TrainConfig)))
    check_options(config)
    names = (Path("unusable.jsonl" if number == 1 else f"unusable-{number}.jsonl") for number in count(1))
    listing = arguments.unusable or next(path for path in names if is_replaceable(path, "unusable"))
    check_outputs(unusable=listing)
    checker, valid = Checker(config, listing, decode="all"), Corpus(())
    if sources := validation_sources(config):
        valid = checker.read(sources, "valid")
        _describe_corpus("Validation", valid, checker.rows_read)
        checker.enforce_limit("validation", len(valid))

    train = checker.read(arguments.corpus, "train")
    _describe_corpus("Corpus", train, checker.rows_read)
    if len(train):
        listed, test = checker.within_limits(train), read_test_set(config, checker)
        held_out = Corpus(chain(valid, test.clips if test else ()))
        train = checker.without_held_out(listed, held_out, "the corpus")
        if shared := len(listed) - len(train):
            say(f"Training leaves out {plural(shared, 'clip')} whose audio is held out for validation or the test.")
        train = untagged(train, config.keep_empty)
        checkpoint = starting_checkpoint(config, train)
        checkpoint.family.check(checkpoint, train, valid, config)
        if checker.needs_text:
            _describe_alphabet(train, checkpoint)
        train = checker.trainable(train, checkpoint)
    lost = len(checker.unusable.rows) - checker.unusable_before
    say(f"{plural(len(train), 'clip')} can be used to train --model {config.model}; {lost:,} cannot.")
    checker.enforce_limit("training", len(train))
    return 0


def _describe_corpus(title: str, corpus: Corpus, listed: int) -> None:
    length = f"{corpus.seconds.sum() / 3600:.2f} hours ({human_time(corpus.seconds.sum())})"
    speakers = len({clip.speaker for clip in corpus} - {None})
    voices = f", {plural(speakers, 'speaker')}" if speakers else ""
    say(f"{title}: {plural(listed, 'clip')}, {len(corpus):,} with audio and text: {length}{voices}")
    if len(corpus):
        counts, _ = np.histogram(corpus.seconds, HISTOGRAM_EDGES)
        bins = [f"{low} to {high} s" if high < np.inf else f"over {low} s" for low, high in pairwise(HISTOGRAM_EDGES)]
        bars = ["#" * int(np.ceil(40 * each / counts.max())) for each in counts]
        used = np.flatnonzero(counts)
        say(table([[bins[at], f"{counts[at]:,}", bars[at]] for at in range(used[0], used[-1] + 1)]))


def _describe_alphabet(corpus: Corpus, checkpoint: Checkpoint) -> None:
    """The labels' characters as the model would learn them, and those that normalising drops."""
    fold = getattr(checkpoint.tokenizer, "fold", checkpoint.meta.orthography.normalize)
    written, kept = count_characters((clip.text for clip in corpus), fold)
    say(f"Alphabet, {plural(len(kept), 'character')}: {_listed(kept)}")
    if lost := Counter({each: times for each, times in (written - kept).items() if not each.isalpha()}):
        where = "labels and scores" if hasattr(checkpoint.tokenizer, "fold") else "scores"
        say(f"These are dropped from {where}: {_listed(lost)}. If some are letters here, name them with --letters.")
    if any(each.isupper() and each.lower() in written for each in written) and not checkpoint.meta.keep_case:
        say("Scores ignore case. If a capital is another letter in this orthography, use --keep-case.")


def _listed(characters: Counter[str]) -> str:
    def visible(each: str) -> str:
        return f"◌{each}" if unicodedata.combining(each) else each if each.isprintable() else ascii(each)

    more = f", and {len(characters) - MOST_LISTED:,} more" if len(characters) > MOST_LISTED else ""
    return ", ".join(f"{visible(each)} {times:,}" for each, times in characters.most_common(MOST_LISTED)) + more


def run_audit(arguments: Namespace) -> int:
    flags = parsed(arguments, AuditFlags)
    options = given(arguments, DecodeOptions, CorpusOptions)
    options |= {name: getattr(arguments, name) for name in ("normalizer", "letters", "keep_case")}
    result = audit(load_recognizer(arguments), flags.corpus, out=flags.out, report=flags.report, **options)
    say("\n".join(result.summary()))
    return 0


def run_lm(arguments: Namespace) -> int:
    flags, reading, name = parsed(arguments, LmFlags), parsed(arguments, ReadOptions), checkpoint_name(arguments)
    check_outputs(map(Clip, [*flags.text, *(flags.valid or ())]), out=flags.out)
    valid = open_corpus(flags.valid, "valid", reading) if flags.valid else None
    checkpoint = load_trained(name, language=arguments.language)
    sentences = build.Sentences(checkpoint, flags.text, reading, valid or ())
    model = build.estimate(checkpoint, sentences, flags.order)
    hardware, decoding = parsed(arguments, HardwareOptions), given(arguments, DecodeOptions)
    scores = None if valid is None else build.tune(model, checkpoint, valid, hardware, **decoding)
    model.save(flags.out)

    size, unit = plural(model.ngrams, "n-gram"), "characters" if model.by_characters else "subwords"
    say(f"Wrote {flags.out}: {size} of up to {model.order} {unit}, from {plural(sentences.lines_read, 'line')}.")
    if scores:
        rows = [[rate.upper(), *(percent(getattr(each, rate)) for each in scores)] for rate in ("wer", "cer")]
        say(f"It has a weight of {model.weight:g} and a bonus of {model.bonus:g}.")
        say(table([["", "before", "after"], *rows]))
        say("  Those were chosen on these clips, so expect a little less gain on others.")
        if build.ranking(scores[1]) >= build.ranking(scores[0]):
            say("It does not help. It needs more text, or text that is more like this speech.")
    else:
        say("Its weight and bonus are only defaults. --valid chooses them, and shows what the model gains.")
    suggest("transcribe", "--checkpoint", name, "--lm", flags.out, "AUDIO")
    return 0


def run_average(arguments: Namespace) -> int:
    flags = parsed(arguments, AverageFlags)

    def fill(folder: Path) -> None:
        checkpoint.save(folder)
        refuse_if_taken(flags.out)  # again, at the last moment

    refuse_if_taken(flags.out)
    checkpoint = average(flags.checkpoints, flags.weights or [1.0] * len(flags.checkpoints))
    try:
        replace_folder(flags.out.resolve(), fill)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or cause_of(error)
        raise UserError(f"{flags.out} cannot be written: {cause}. Make room, or choose another --out.") from None
    say(f"Wrote {flags.out}. It has not been scored: compare it with its parts by `minasr eval --compare`.")
    return 0


def run_export(arguments: Namespace) -> int:
    flags, options = parsed(arguments, ExportFlags), given(arguments, LanguageOptions, CorpusOptions)
    proof = export(flags.checkpoint, to=flags.to, out=flags.out, data=flags.data, precision=flags.precision, **options)
    say("\n".join([f"Wrote {flags.out}, and ran it in {flags.to}.", *proof.lines()]))
    say("\nNext:\n  " + shell_command("python", flags.out / "transcribe.py", "AUDIO"))
    return 0
