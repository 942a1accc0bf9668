"""Score a recogniser on a corpus. `eval.py` and validation during training both come here."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from minasr.corpus import audio
from minasr.corpus.check import Unusable, measure
from minasr.corpus.columns import ReadOptions
from minasr.corpus.index import Corpus
from minasr.corpus.sources import Sources, open_corpus
from minasr.decoding.base import Recording
from minasr.distributed import World
from minasr.interfaces import SAMPLE_RATE, Clip, DecodeOptions, UserError
from minasr.recognizer import Recognizer
from minasr.scoring import error_rates, intervals
from minasr.scoring.error_rates import Scored, score_clip
from minasr.support import log
from minasr.text.normalizers import get_normalizer, written_without_spaces


@dataclass
class Evaluation:
    """Error rates are fractions."""

    wer: float
    cer: float
    substitutions: int
    deletions: int
    insertions: int
    words: int
    utterances: int
    skipped: int
    audio_seconds: float
    decode_seconds: float  # from reading the audio to the final text
    normalizer: str
    capped_wer: float  # with each clip's errors capped at its reference's length; this chooses a run's best/
    capped_cer: float
    looped: int  # clips whose transcript is a repetition loop
    wer_without_loops: float | None  # of the other clips; None if they hold no words
    cer_without_loops: float | None
    _rows: list[Scored] = field(repr=False)

    @property
    def references(self) -> list[str]:
        """Not normalised, and in the corpus's order. So are `hypotheses`."""
        return [row.clip.text for row in self._rows]

    @property
    def hypotheses(self) -> list[str]:
        return [row.hypothesis for row in self._rows]

    @cached_property
    def wer_interval(self) -> tuple[float, float] | None:
        return intervals.interval([row.words for row in self._rows])

    @cached_property
    def cer_interval(self) -> tuple[float, float] | None:
        return intervals.interval([row.characters for row in self._rows])

    @property
    def main_metric(self) -> str:
        """ "cer" for languages written without spaces, where a word means little. Otherwise "wer"."""
        return "cer" if written_without_spaces("".join(self.references[:200])) else "wer"

    def rescored(self, normalizer: str) -> "Evaluation":
        """The same transcripts under another normaliser, with no decoding."""
        rows = [score_clip(row.clip, row.hypothesis, normalizer, row.alternatives) for row in self._rows]
        return _totalled(rows, self.skipped, self.decode_seconds, normalizer)

    def as_dict(self) -> dict[str, Any]:
        names = [name for name in self.__dataclass_fields__ if not name.startswith("_")]
        return {name: getattr(self, name) for name in (*names, "wer_interval", "cer_interval", "main_metric")}


def evaluate(
    asr: Recognizer,
    data: Sources,
    *,
    normalizer: str | None = None,
    max_unusable: float = 0.0,
    audio_column: str | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    **options: Any,
) -> Evaluation:
    """Decode every clip of a corpus and count the errors. `options` are those of `transcribe`."""
    corpus = open_corpus(data, "test", ReadOptions(audio_column, text_column, encoding))
    return score_corpus(asr, corpus, asr._options(**options), normalizer, max_unusable)


def score_corpus(
    asr: Recognizer,
    corpus: Corpus,
    options: DecodeOptions,
    normalizer: str | None,
    max_unusable: float = 0.0,
    world: World | None = None,
    interrupted: Callable[[], bool] = lambda: False,
    warn: bool = True,
) -> Evaluation:
    """Under torchrun each rank decodes its share, and every rank returns the whole result."""
    world = world or World(asr._device)
    normalizer = normalizer or asr._bundle.notes.get("normalizer")
    get_normalizer(normalizer or "none")  # refuses a wrong name before the work is done
    began, unusable = time.perf_counter(), Unusable()
    clips = list(unusable.remove_from(corpus, measure(corpus, decode="none")[0]))
    if len(unusable.rows) > max_unusable * len(corpus):
        unusable.judge(0, len(corpus), max_unusable, "evaluation", None)

    mine = _decode(asr, clips, range(world.rank, len(clips), world.size), options)
    shares = world.gather(list(takewhile(lambda _: not interrupted(), mine)))
    results = sorted(_Decoded(*result) for share in shares for result in share)
    decode_seconds = time.perf_counter() - began
    if len(results) < len(clips):
        raise InterruptedError

    for result in results:
        if result.fault:
            unusable.add(clips[result.clip], result.fault)
    unusable.judge(0, len(corpus), max_unusable, "evaluation", None)
    results = [result for result in results if not result.fault]
    if warn and (flagged := [result for result in results if result.warnings]):
        first = flagged[0]
        log.warning(
            "%d transcripts were flagged. The first is %s: %s.",
            len(flagged),
            clips[first.clip].where,
            first.warnings[0],
        )

    if warn and (blank := [clip for clip in clips if not clip.text]):
        log.warning(
            "%d clips have no reference text, so any word in them is an error. The first is %s.",
            len(blank),
            blank[0].where,
        )

    normalizer = normalizer or asr._bundle.default_normalizer([each.language for each in results], options.task)
    rows = [
        score_clip(clips[each.clip]._replace(seconds=each.seconds), each.text, normalizer, each.runners_up)
        for each in results
    ]
    return _totalled(rows, len(unusable.rows), decode_seconds, normalizer)


class _Decoded(NamedTuple):
    """One clip's outcome, as plain data that can travel between ranks."""

    clip: int
    fault: str | None  # why its audio could not be read
    seconds: float
    text: str
    language: str | None
    warnings: list[str]
    runners_up: list[Any]


def _decode(asr: Recognizer, clips: list[Clip], indices: range, options: DecodeOptions) -> Iterator[_Decoded]:
    seconds, faults = dict[int, float](), dict[int, str]()

    def stream(index: int) -> Iterator[np.ndarray]:
        samples = 0
        try:
            for block in audio.stream(clips[index]):
                samples += len(block)
                yield block
        except audio.AudioError as error:
            faults[index] = error.reason
            raise
        seconds[index] = samples / SAMPLE_RATE

    recordings = [Recording(partial(stream, at), clips[at].seconds or 0.0, clips[at].language) for at in indices]
    for place, found in asr._run(recordings, options, "Decoding"):
        index = indices[place]
        if found.error and index not in faults:
            raise UserError(found.error)
        details = found.language, found.warnings, found.alternatives[1:]
        yield _Decoded(index, faults.get(index), seconds.get(index, 0.0), found.text, *details)


def _totalled(rows: list[Scored], skipped: int, decode_seconds: float, normalizer: str) -> Evaluation:
    words = error_rates.total(row.words for row in rows)
    characters = error_rates.total(row.characters for row in rows)
    if not words.length:
        raise UserError("The references hold no words, so there is nothing to score. Check the text column.")
    others = [row for row in rows if not row.looped]
    other_words = error_rates.total(row.words for row in others)
    other_characters = error_rates.total(row.characters for row in others)
    return Evaluation(
        wer=words.rate,
        cer=characters.rate,
        substitutions=words.substitutions,
        deletions=words.deletions,
        insertions=words.insertions,
        words=words.length,
        utterances=len(rows),
        skipped=skipped,
        audio_seconds=sum(row.clip.seconds or 0 for row in rows),
        decode_seconds=decode_seconds,
        normalizer=normalizer,
        capped_wer=error_rates.capped_rate([row.words for row in rows]),
        capped_cer=error_rates.capped_rate([row.characters for row in rows]),
        looped=len(rows) - len(others),
        wer_without_loops=other_words.rate if other_words.length else None,
        cer_without_loops=other_characters.rate if other_words.length else None,
        _rows=rows,
    )
