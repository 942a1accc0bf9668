"""`minasr score`: score transcripts that are already written, by minasr or by any other system."""

from argparse import Namespace
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import chain
from pathlib import PurePath

from minasr.cli import scores
from minasr.cli.flags import READING, picked
from minasr.cli.outputs import check_outputs
from minasr.core.types import UserError
from minasr.corpus.audio import AUDIO_SUFFIXES
from minasr.corpus.formats.columns import ID_NAMES, ReadOptions, simplified
from minasr.corpus.formats.sources import open_corpus
from minasr.records import Clip
from minasr.scoring.error_rates import score_clip
from minasr.scoring.result import totalled
from minasr.utils import log, plural

REFERENCE_NAMES = ("reference", "ref")
HYPOTHESIS_NAMES = ("hypothesis", "hyp", "prediction", "predtext")


def run(options: Namespace) -> int:
    reading = ReadOptions(**picked(options, READING), needs_audio=False, text_names=REFERENCE_NAMES)
    references = list(open_corpus(options.references, "test", reading))
    columns = scores.group_columns(options, references)
    if options.hypotheses:
        systems = [read_hypotheses(options.hypotheses, reading)]
    elif all(_cell(clip, HYPOTHESIS_NAMES) is not None for clip in references):
        systems = [[clip._replace(text=_cell(clip, HYPOTHESIS_NAMES) or "") for clip in references]]
    else:
        raise UserError(f"{options.references} has no hypothesis column. Name the transcripts to score after it.")
    if options.compare:
        systems.append(read_hypotheses(options.compare, reading))
    check_outputs(chain(references, *systems), report=options.report)

    normalizer, results = options.normalizer or "basic", []
    for hypotheses in systems:
        pairs = zip(references, matched(references, hypotheses), strict=True)
        results.append(totalled([score_clip(clip, theirs.text, normalizer) for clip, theirs in pairs], normalizer))
    scores.show(
        options,
        [f"Transcripts: {options.hypotheses or options.references}", f"Corpus: {options.references}"],
        columns,
        *results,
    )
    return 0


def read_hypotheses(source: str, reading: ReadOptions) -> list[Clip]:
    """A hypothesis column wins over --text-column, since the file may hold the references too."""
    reading = replace(reading, text_names=HYPOTHESIS_NAMES)
    try:
        clips = list(open_corpus(source, "test", reading))
    except UserError:  # only the references need have that column
        clips = list(open_corpus(source, "test", replace(reading, text_column=None)))
    return [clip if (text := _cell(clip, HYPOTHESIS_NAMES)) is None else clip._replace(text=text) for clip in clips]


def _cell(clip: Clip, names: tuple[str, ...]) -> str | None:
    return next((value for name, value in (clip.columns or {}).items() if simplified(name) in names), None)


def _times(clip: Clip) -> tuple[float, ...]:
    return round(clip.start, 2), round(clip.end or 0, 2), *clip.channels


# Ways to tell which rows belong together, the surest first. A table with no audio column has its id as `audio`.
KEYS: list[Callable[[Clip], Hashable]] = [
    lambda clip: (clip.audio, clip.embedded and clip.embedded[1], _times(clip)),
    lambda clip: _cell(clip, ID_NAMES) or PurePath(clip.audio).name,
    lambda clip: (PurePath(clip.audio).parts[-2:], _times(clip)),
    lambda clip: (PurePath(clip.audio).name, _times(clip)),
    lambda clip: _without_audio_suffix(clip.audio),
]


def _without_audio_suffix(path: str) -> str:
    return PurePath(path).stem if PurePath(path).suffix.lower() in AUDIO_SUFFIXES else PurePath(path).name


def matched(references: list[Clip], hypotheses: list[Clip]) -> list[Clip]:
    """Each reference's hypothesis. A missing one is an error, since leaving its clip out would flatter the system."""
    if list(map(KEYS[0], references)) == list(map(KEYS[0], hypotheses)):
        return hypotheses
    missing = references
    for key in KEYS:
        by_key = {key(clip): clip for clip in hypotheses}
        if len(by_key) < len(hypotheses) or len(set(map(key, references))) < len(references):
            continue  # it does not tell the rows apart
        unmatched = [clip for clip in references if key(clip) not in by_key]
        if not unmatched:
            if extra := len(hypotheses) - len(references):
                log.warning("Leaving out %s with no reference.", plural(extra, "transcript"))
            return [by_key[key(clip)] for clip in references]
        missing = min(missing, unmatched, key=len)
    raise UserError(
        f"No single hypothesis matches {len(missing)} of {plural(len(references), 'reference')}; the first is "
        f"{missing[0].where}. Give each the same audio or id in both files, once. Its text may be empty."
    )
