"""Score a recogniser on a corpus. `eval.py` and validation during training both come here."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from minasr.data import audio
from minasr.data.checks import Unusable, measure
from minasr.data.corpus import Corpus
from minasr.data.formats.columns import ReadOptions
from minasr.data.formats.sources import Sources, open_corpus
from minasr.decoding.recordings import Recording
from minasr.distributed import World
from minasr.families.checkpoint import Checkpoint
from minasr.models.whisper import Whisper
from minasr.recognizer import Recognizer
from minasr.scoring.error_rates import score_clip
from minasr.scoring.result import Evaluation, totalled
from minasr.text.languages import language_code
from minasr.text.normalizers import get_normalizer
from minasr.types import SAMPLE_RATE, Clip, DecodeOptions, UserError
from minasr.utils import log, plural


def evaluate(
    asr: Recognizer,
    data: Sources | Any,
    *,
    normalizer: str | None = None,
    max_unusable: float = 0.0,
    audio_column: str | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    precut: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Decode every clip of a corpus, or of rows in memory, and count the errors. `options` are `transcribe`'s."""
    corpus = open_corpus(data, "test", ReadOptions(audio_column, text_column, encoding, precut))
    return score_corpus(asr, corpus, asr.options(**options), normalizer, max_unusable)


def default_normalizer(checkpoint: Checkpoint, languages: list[str | None], task: str | None = None) -> str:
    """Whisper's own normaliser only for English text, since it deletes other scripts' marks."""
    if not isinstance(checkpoint.model, Whisper):
        return "basic"
    known = [language for each in languages if (language := each or checkpoint.meta.label_language)]
    english = sum(language_code(language) == "en" for language in known)
    translating = (task or checkpoint.generation.task) == "translate"
    return "whisper-english" if translating or english > 0.9 * len(known) else "basic"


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
    world = world or World(asr.device)
    normalizer = normalizer or asr.checkpoint.meta.normalizer
    get_normalizer(normalizer or "none")  # refuses a wrong name before the work is done
    began, unusable = time.perf_counter(), Unusable()
    problems, _ = measure(corpus, decode="none")
    clips = list(unusable.remove_from(corpus, problems))
    if len(unusable.rows) > max_unusable * len(corpus):
        unusable.enforce_limit(0, len(corpus), max_unusable, "evaluation", None)

    mine = _decode(asr, clips, range(world.rank, len(clips), world.size), options)
    shares = world.gather(list(takewhile(lambda _: not interrupted(), mine)))
    results = sorted(_Decoded(*result) for share in shares for result in share)
    decode_seconds = time.perf_counter() - began
    if len(results) < len(clips):
        raise InterruptedError

    for result in results:
        if result.fault:
            unusable.add(clips[result.clip], result.fault)
    unusable.enforce_limit(0, len(corpus), max_unusable, "evaluation", None)
    results = [result for result in results if not result.fault]
    if warn:
        _warn_of_oddities(clips, results)
        for language in _languages_to_replace(asr.checkpoint, clips, options):
            taken = options.language or asr.checkpoint.generation.language
            log.warning("Whisper has no language %r, so those rows are decoded as %r.", language, taken)

    normalizer = normalizer or default_normalizer(asr.checkpoint, [each.language for each in results], options.task)
    rows = [
        score_clip(clips[each.clip]._replace(seconds=each.seconds), each.text, normalizer, each.runners_up)
        for each in results
    ]
    return totalled(rows, normalizer, len(unusable.rows), decode_seconds)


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

    lacking = _languages_to_replace(asr.checkpoint, clips, options)
    languages = [None if clip.language in lacking else clip.language for clip in clips]
    recordings = [Recording(partial(stream, at), clips[at].seconds or 0.0, languages[at]) for at in indices]
    for place, found in asr.decode(recordings, options, "Decoding"):
        index = indices[place]
        if found.error and index not in faults:
            raise UserError(found.error)
        details = found.language, found.warnings, found.alternatives[1:]
        yield _Decoded(index, faults.get(index), seconds.get(index, 0.0), found.text, *details)


def _languages_to_replace(checkpoint: Checkpoint, clips: list[Clip], options: DecodeOptions) -> set[str | None]:
    """The rows' languages that Whisper lacks, if --language or its fine-tuning has named one to take their place."""
    if not isinstance(checkpoint.model, Whisper) or not (options.language or checkpoint.generation.language):
        return set()
    return set(filter(checkpoint.tokenizer.lacks, {clip.language for clip in clips}))


def _warn_of_oddities(clips: list[Clip], results: list[_Decoded]) -> None:
    if flagged := [result for result in results if result.warnings]:
        where, warning = clips[flagged[0].clip].where, flagged[0].warnings[0]
        log.warning("Decoding flagged %s. The first is %s: %s.", plural(len(flagged), "transcript"), where, warning)
    if blank := [clip for clip in clips if not clip.text]:
        count = plural(len(blank), "clip")
        log.warning(
            "The reference is empty for %s, so any word there is an error. The first is %s.", count, blank[0].where
        )
