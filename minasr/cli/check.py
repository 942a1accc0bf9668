"""`minasr check`: decode a whole corpus, and say what training would make of it."""

import unicodedata
from argparse import Namespace
from collections import Counter
from pathlib import Path

import numpy as np

from minasr.cli.flags import picked
from minasr.cli.outputs import check_outputs, is_replaceable
from minasr.cli.text import say, table
from minasr.config import FIELDS, TrainConfig
from minasr.data.checks import shared_audio
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.loading import starting_checkpoint
from minasr.training.corpora import Checker, validation_sources
from minasr.training.settings import check_options, with_model
from minasr.utils import human_time, plural

MOST_LISTED = 120  # characters of an alphabet
HISTOGRAM_EDGES = (0, 1, 2, 5, 10, 15, 20, 30, 60, np.inf)


def run(options: Namespace) -> int:
    config = with_model(TrainConfig(train=options.corpus, **picked(options, FIELDS)))
    check_options(config)
    listing = options.unusable or next(path for path in _default_listings() if is_replaceable(path, "unusable"))
    check_outputs(unusable=listing)
    checker = Checker(config, listing, decode="all")
    valid = None
    if sources := validation_sources(config):
        valid = checker.read(sources, "valid")
        describe("Validation", valid, checker.rows_read)
        checker.enforce_limit("validation", len(valid))

    train = checker.read(options.corpus, "train")
    describe("Corpus", train, checker.rows_read)
    if len(train):
        train = checker.within_limits(train)
        checkpoint = starting_checkpoint(config, train)
        if checker.needs_text:
            describe_alphabet(train, checkpoint)
        train = checker.trainable(train, checkpoint)
    if valid is not None and (shared := shared_audio(train, valid, checker.digests)):
        say(
            f"Warning: the training set holds {plural(len(shared), 'validation clip')}. The first is {shared[0].where}."
        )
    lost = len(checker.unusable.rows) - checker.unusable_before
    say(f"{plural(len(train), 'clip')} can be used to train --model {config.model}; {lost:,} cannot.")
    checker.enforce_limit("training", len(train))
    return 0


def _default_listings() -> list[Path]:
    return [Path("unusable.jsonl"), *(Path(f"unusable-{number}.jsonl") for number in range(2, 1000))]


def describe(title: str, corpus: Corpus, listed: int) -> None:
    seconds = corpus.seconds
    speakers = len({clip.speaker for clip in corpus} - {None})
    length = f"{seconds.sum() / 3600:.2f} hours ({human_time(seconds.sum())})"
    voices = f", {plural(speakers, 'speaker')}" if speakers else ""
    say(f"{title}: {plural(listed, 'clip')}, {len(corpus):,} with audio and text: {length}{voices}")
    if not len(corpus):
        return
    counts, _ = np.histogram(seconds, HISTOGRAM_EDGES)
    names = [
        f"{low} to {high} s" if high < np.inf else f"over {low} s"
        for low, high in zip(HISTOGRAM_EDGES, HISTOGRAM_EDGES[1:], strict=False)
    ]
    rows = [
        [name, f"{count:,}", "#" * int(np.ceil(40 * count / counts.max()))]
        for name, count in zip(names, counts, strict=True)
    ]
    used = np.flatnonzero(counts)
    say(table(rows[used[0] : used[-1] + 1]))


def describe_alphabet(corpus: Corpus, checkpoint: Checkpoint) -> None:
    """The labels' characters as the model would learn them, and those that folding takes out on the way."""
    fold = getattr(checkpoint.tokenizer, "fold", checkpoint.meta.orthography.normalize)
    written, kept = Counter[str](), Counter[str]()
    for clip in corpus:
        written.update("".join(unicodedata.normalize("NFC", clip.text).split()))
        kept.update("".join(fold(clip.text).split()))

    def listed(counts: Counter[str]) -> str:
        shown = {
            each: f"◌{each}" if unicodedata.combining(each) else each if each.isprintable() else ascii(each)
            for each in counts
        }
        more = f", and {len(counts) - MOST_LISTED:,} more" if len(counts) > MOST_LISTED else ""
        return ", ".join(f"{shown[each]} {count:,}" for each, count in counts.most_common(MOST_LISTED)) + more

    say(f"Alphabet, {plural(len(kept), 'character')}: {listed(kept)}")
    where = "labels and scores" if hasattr(checkpoint.tokenizer, "fold") else "scores"
    lost = {each: count - kept[each] for each, count in written.items() if count > kept[each] and not each.isalpha()}
    if lost:
        say(f"Folding removes from {where}: {listed(Counter(lost))}. If some are letters, name them with --letters.")
    if any(each.isupper() and each.lower() in written for each in written) and not checkpoint.meta.keep_case:
        say("Scores ignore case. If a capital is another letter in this orthography, use --keep-case.")
