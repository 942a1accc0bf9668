"""The starting model decodes a few training clips. That gives its error rate, and shows any long run of wrong labels.

Only around a clip whose label looks wrong is more decoded. One such clip proves nothing, since the model may be weak.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from minasr.auditing.findings import (
    CONFIDENT,
    MARGIN,
    MAX_OFFSET,
    UNRELATED,
    Hypothesis,
    are_unrelated,
    differ_in_language,
    distance,
    shifted_rows,
    transcribe,
)
from minasr.config import TrainConfig
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.decoding.recognizer import Recognizer
from minasr.distributed import World
from minasr.files import read_json
from minasr.models.checkpoint import Checkpoint
from minasr.scoring.error_rates import scored
from minasr.text.normalizers import normalized
from minasr.training.corpora import Data, labelled_sample
from minasr.training.folder import RunFolder
from minasr.training.validation import normalizer_for
from minasr.utils import log, plural

PROBE_CLIPS = 16
PROBE_CHARACTERS = 200  # clips of one word each say little, so the probe takes more of them
REACH = 2  # rows on either side of a wrong label that are decoded next
SHORTEST_RUN, LONGEST_RUN = 5, 200  # of wrong labels: fewer may be chance, and more are for an audit to find
# A label with no neighbour's transcript to fit is blamed only by a model that is this close to most labels,
# and confident of a transcript that has this many bytes.
CAPABLE, ENOUGH_BYTES = 0.3, 12
WRONG_LABELS = "wrong-labels.json"  # in the run's folder
SHIFTED = "its text belongs to a row nearby; `minasr audit` finds the right one"
FOREIGN = "its text, like its neighbours', is not what is said; `minasr audit` finds all such rows"


class Probed(NamedTuple):
    error_rate: float  # the capped WER, or CER for a script without spaces
    measured: str  # in words: which of those, and on how many clips
    wrong_labels: list[tuple[int, str]]  # each row's index, and what is wrong with it


def probe(config: TrainConfig, checkpoint: Checkpoint, train: Corpus, world: World) -> Probed:
    def decode_and_judge() -> Probed:
        labelled = labelled_sample(train, 2000)
        length = np.mean([len(train[index].text) for index in labelled] or [PROBE_CHARACTERS])
        sample = labelled_sample(train, int(np.clip(PROBE_CHARACTERS / length, PROBE_CLIPS, 3 * PROBE_CLIPS)))
        rows = _DecodedRows(Recognizer(checkpoint, world.device, fast=config.fast), train, config.language)
        rows.decode(sample)
        if not (sample := [index for index in sample if not rows.hypotheses[index].error]):
            return Probed(1.0, "error rate", [])  # training names the clips that cannot be read
        wrong = {} if config.task == "translate" else _wrong_labels(rows, sample)  # translations rightly differ

        right = [index for index in sample if index not in wrong] or sample
        normalizer, orthography = normalizer_for(checkpoint, train, config.task), checkpoint.meta.orthography
        texts = [rows.hypotheses[at].text for at in right]
        result = scored([train[at] for at in right], texts, normalizer, orthography)
        measured = f"{result.main_metric.upper()} on {plural(len(right), 'training clip')}"
        return Probed(getattr(result, f"capped_{result.main_metric}"), measured, sorted(wrong.items()))

    return Probed(*world.on_rank_zero(decode_and_judge))


def starting_error_rate(probed: Callable[[], Probed]) -> float:
    rate, measured, _ = probed()
    log.info("The starting model's %s is %.0f%%, which the defaults follow.", measured, 100 * rate)
    return rate


def without_wrong_labels(data: Data, folder: RunFolder, found: list[tuple[int, str]] | None) -> Data:
    """They count as unusable. For a resumed run `found` is None, and the same rows are left out as at its start."""
    path = folder.path / WRONG_LABELS
    if found is None:
        found = folder.world.on_rank_zero(lambda: read_json(path)["rows"] if path.exists() else [])
    elif found:
        folder.write(WRONG_LABELS, {"rows": found})
    else:
        folder.on_rank_zero(lambda: path.unlink(missing_ok=True))  # an earlier attempt's rows have been mended
    if not found:
        return data

    train = data.checker.unusable.remove_from(data.train, dict(found))
    data.checker.enforce_limit("training", len(train))
    if len(found) >= LONGEST_RUN and data.checker.config.max_unusable < 1:
        raise UserError(
            f"At least {len(found)} rows have another clip's text, and the search for more stopped there. "
            "Run `minasr audit` on the corpus, and train on its table. --max-unusable 1 goes on without those found."
        )
    return replace(data, train=train)


class _DecodedRows:
    """A corpus in which some rows have a hypothesis. `label` and `text` are normalised."""

    def __init__(self, asr: Recognizer, corpus: Corpus, language: str | None) -> None:
        self.asr, self.corpus, self.language = asr, corpus, language
        self.hypotheses: dict[int, Hypothesis] = {}

    def decode(self, indices: Iterable[int]) -> None:
        new = [index for index in indices if index not in self.hypotheses]
        for at, hypothesis in transcribe(self.asr, [self.corpus[index] for index in new], None, self.language):
            self.hypotheses[new[at]] = hypothesis

    def around(self, first: int, last: int, reach: int) -> range:
        return range(max(first - reach, 0), min(last + reach + 1, len(self.corpus)))

    def label(self, index: int) -> str:
        return normalized(self.corpus[index].text, "basic", self.asr.checkpoint.meta.orthography)

    def text(self, index: int) -> str:
        """Empty for a row that has not been decoded."""
        return normalized(self.hypotheses.get(index, Hypothesis()).text, "basic", self.asr.checkpoint.meta.orthography)


def _wrong_labels(rows: _DecodedRows, sample: list[int]) -> dict[int, str]:
    is_capable = median(distance(rows.label(index), rows.text(index)) for index in sample) < CAPABLE
    wrong: dict[int, str] = {}
    for index in sample:
        is_suspect = _fits_a_neighbour(rows, index) or (is_capable and _is_foreign(rows, index))
        if is_suspect and index not in wrong and len(wrong) < LONGEST_RUN:
            wrong |= _run_through(rows, index, is_capable)
    return wrong


def _fits_a_neighbour(rows: _DecodedRows, index: int) -> bool:
    text = rows.text(index)
    closest = min(distance(rows.label(other), text) for other in rows.around(index, index, MAX_OFFSET))
    own = min(distance(rows.label(index), text), UNRELATED)
    return len(text.encode()) >= ENOUGH_BYTES and closest + MARGIN < own


def _is_foreign(rows: _DecodedRows, index: int) -> bool:
    label, text = rows.label(index), rows.text(index)
    has_enough = min(len(label.encode()), len(text.encode())) >= ENOUGH_BYTES
    has_figures = any(map(str.isdecimal, label + text))  # which one side may spell out
    return has_enough and not has_figures and are_unrelated(label, text)


def _run_through(rows: _DecodedRows, index: int, is_capable: bool) -> dict[int, str]:
    """Decode outwards from a row, for as long as the labels are wrong. Empty if that is too short to be sure of."""
    suspects, span = {index}, range(0)
    while (wider := rows.around(min(suspects), max(suspects), REACH)) != span and len(suspects) < LONGEST_RUN:
        span = wider
        rows.decode(span)
        window = rows.around(span[0], span[-1], MAX_OFFSET)
        texts = [rows.text(row) if row in span else "" for row in window]
        shifted = {window[at] for at in shifted_rows(list(map(rows.label, window)), texts)}.intersection(span)
        foreign = [row for row in span if is_capable and row not in shifted and _is_foreign(rows, row)]
        suspects.update(shifted, foreign)

    if len(shifted) >= SHORTEST_RUN:
        return dict.fromkeys(foreign, FOREIGN) | dict.fromkeys(shifted, SHIFTED)
    if len(foreign) < SHORTEST_RUN or fmean(rows.hypotheses[row].confidence for row in foreign) < CONFIDENT:
        return {}
    # Part of a corpus may be in a language that is new to the model, and then only the transcripts are wrong.
    is_new_language = differ_in_language(" ".join(map(rows.label, foreign)), " ".join(map(rows.text, foreign)))
    return {} if is_new_language else dict.fromkeys(foreign, FOREIGN)
