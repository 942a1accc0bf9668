"""The test of an export: its own script transcribes a corpus in the real runtime, and is compared with minasr."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein

from minasr.config import TrainConfig
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data import audio
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import open_corpus
from minasr.data.leaks import trained_on
from minasr.files import read_json
from minasr.models.loading import locate
from minasr.options import CorpusOptions, ReadOptions
from minasr.records import Clip
from minasr.scoring.error_rates import Difference, Evaluation, paired_difference, scored
from minasr.training.corpora import validation_sources
from minasr.utils import human_time, log, plural, progress_bar, quiet

# An export may lose half a point, or a tenth of the model's error rate if that is more.
TOLERATED_POINTS, TOLERATED_SHARE = 0.005, 0.1
MOST_CHANGED = 0.3  # of the characters. This much shows a broken export even on a few clips, or with no references.
CLIPS_AT_ONCE = 1000  # a command line has room for only so many names


@dataclass
class Proof:
    """The same clips, as minasr and as the export transcribe them."""

    original: Evaluation
    exported: Evaluation
    size: int  # of the folder, in bytes
    on_sample: bool  # the bundled sample is synthetic English, so its error rates would say little about most models

    @property
    def difference(self) -> Difference:
        """The export's error rate minus minasr's, in words, or in characters for a language without spaces."""
        unit = "characters" if self.original.main_metric == "cer" else "words"
        exported, original = ([getattr(row, unit) for row in each.rows] for each in (self.exported, self.original))
        return paired_difference(exported, original)

    @property
    def changed(self) -> float:
        """The share of the characters that differ between the two sets of transcripts."""
        pairs = zip(self.original.hypotheses, self.exported.hypotheses, strict=True)
        edits = [(Levenshtein.distance(ours, theirs), max(len(ours), len(theirs))) for ours, theirs in pairs]
        return sum(count for count, _ in edits) / max(sum(length for _, length in edits), 1)

    @property
    def is_clearly_worse(self) -> bool:
        tolerated = max(TOLERATED_POINTS, TOLERATED_SHARE * getattr(self.original, self.original.main_metric))
        has_more_errors = not self.on_sample and self.difference.real and self.difference.value > tolerated
        return has_more_errors or self.changed > MOST_CHANGED

    def lines(self) -> list[str]:
        original, exported, metric = self.original, self.exported, self.original.main_metric
        same = sum(ours == theirs for ours, theirs in zip(original.hypotheses, exported.hypotheses, strict=True))
        clips = plural(original.utterances, "clip") + (" of the bundled synthetic sample" if self.on_sample else "")
        lines = [f"It writes minasr's text for {same:,} of {clips}, and {self.changed:.2%} of the characters differ."]
        if not self.on_sample:
            name = "disagreement with a model's labels" if original.model_labelled else metric.upper()
            low, high = (100 * end for end in self.difference.interval)
            lines += [
                f"Its {name} is {getattr(exported, metric):.2%}, and minasr's is {getattr(original, metric):.2%}.",
                f"The difference is {100 * self.difference.value:+.2f} points (95% interval {low:.2f} to {high:.2f}).",
            ]
        if original.skipped:
            lines.append(f"The test leaves out {plural(original.skipped, 'more clip')} that could not be read.")
        length, speed = human_time(exported.audio_seconds), exported.audio_seconds / exported.decode_seconds
        lines.append(f"It takes {self.size / 1e6:,.0f} MB, and ran {length} of audio at {speed:.1f}x real time.")
        return lines


def own_validation_set(model: str | os.PathLike) -> Corpus | None:
    """The clips that the model's run validated on, if it has a run and they are still there."""
    settings_file = locate(model, config_only=True).resolve().parent / "settings.json"
    settings = read_json(settings_file) if settings_file.is_file() else {}
    if settings.get("program") != "minasr" or "train" not in settings:
        return None
    reading = ReadOptions(**{name: settings[name] for name in settings.keys() & CorpusOptions.__dataclass_fields__})
    config = TrainConfig(train=settings["train"], valid=settings["valid"], valid_share=settings.get("valid_share"))
    try:
        with quiet():
            sources = validation_sources(config)
            corpus = open_corpus(sources or config.train or [], "valid" if sources else "train", reading)
        if not sources:  # it held out a part of the training corpus
            corpus = corpus.select(np.delete(np.arange(len(corpus)), trained_on(model, corpus)))
    except UserError as error:
        log.warning("The run's validation set cannot be read: %s", error)
        return None
    return corpus if any(os.path.exists(clip.audio) for clip in corpus) else None


def rerun(script: Path, original: Evaluation) -> Evaluation:
    """The clips that minasr has decoded, as an export's script decodes them. The time includes loading the model."""
    clips, hypotheses, seconds = [row.clip for row in original.rows], list[str](), 0.0
    with progress_bar("Testing the export", len(clips)) as bar:
        for first in range(0, len(clips), CLIPS_AT_ONCE):
            with tempfile.TemporaryDirectory() as scratch:
                names = write_waves(clips[first : first + CLIPS_AT_ONCE], Path(scratch))
                began = time.perf_counter()
                hypotheses += run_script(script, names, Path(scratch), bar.update)
                seconds += time.perf_counter() - began
    result = scored(clips, hypotheses, original.normalizer, original.orthography)
    return replace(result, skipped=original.skipped, decode_seconds=seconds)


def write_waves(clips: list[Clip], folder: Path) -> list[str]:
    """A clip may be a part of a recording, or lie inside a shard, so each gets a file of its own."""
    names = [f"{number}.wav" for number in range(len(clips))]
    for clip, name in zip(clips, names, strict=True):
        soundfile.write(folder / name, audio.read(clip), SAMPLE_RATE, subtype="FLOAT")
    return names


def run_script(script: Path, names: list[str], folder: Path, on_line: Callable[[], object]) -> list[str]:
    """In a process of its own, since these runtimes end the whole program when they refuse a file."""
    command, lines = [sys.executable, str(script), *names], []
    with (
        open(folder / "log", "wb") as errors,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8") as process,
    ):
        for line in process.stdout or ():
            lines.append(line.rstrip("\n"))
            on_line()
    if process.returncode or len(lines) != len(names):
        last_words = (folder / "log").read_text(encoding="utf-8", errors="replace").strip()[-500:]
        raise UserError(
            f"The export does not run, so it was not kept. Its script ended with status {process.returncode}:\n"
            f"{last_words}\nUpgrade the runtime, or try another --to."
        )
    return lines
