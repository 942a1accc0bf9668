"""Word and character error rates: of a clip, of a corpus, and how far they would move on another sample of speech.

One speaker's clips tend to be wrong together, so the intervals treat them as one observation. They are t-intervals with
a cluster jackknife: MacKinnon, Nielsen and Webb, 2023, "Fast and Reliable Jackknife and Bootstrap Methods for
Cluster-Robust Inference".
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from minasr.core.types import UserError
from minasr.core.wer import Errors, count_errors, total
from minasr.data.checks import is_model_labelled, warn_of_model_labels
from minasr.data.formats.rows import NO_AUDIO
from minasr.records import Clip
from minasr.text.labels import count_tags
from minasr.text.normalizers import Orthography, characters_of, normalized, written_without_spaces
from minasr.text.repetition import is_loop
from minasr.utils import log, plural, warn_no_effect

# Degrees of freedom -> the standard errors on either side of a 95% interval, from Student's t distribution.
STUDENT_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 15: 2.13, 30: 2.04, 100: 1.98, 999: 1.96}
MAX_ALIGNED_CHARACTERS = 500_000  # about 9 hours of speech. Aligning two texts takes the product of their lengths.
USUAL = Orthography()  # with no --letters or --keep-case


@dataclass
class ClipScore:
    """One clip's result."""

    clip: Clip  # with the length that was decoded
    hypothesis: str
    normalized: tuple[str, str]  # the reference and the hypothesis, as they were compared
    words: Errors
    characters: Errors
    alternatives: list[Any]  # the rest of the n-best list

    @property
    def looped(self) -> bool:
        return is_loop(self.hypothesis, self.clip.text)

    def as_dict(self) -> dict[str, Any]:
        """Its line in the file of `eval --hypotheses`."""
        line: dict[str, Any] = {"audio": self.clip.audio, "reference": self.clip.text, "hypothesis": self.hypothesis}
        if self.clip.start or self.clip.end:
            line |= {"start": self.clip.start, "end": self.clip.end}
        if self.clip.channels:
            line["channel"] = self.clip.channels
        if self.clip.embedded:
            line["embedded"] = self.clip.embedded
        # With these, `minasr score` gives the file the same normaliser, intervals and wording.
        line |= {name: value for name in ("speaker", "language") if (value := getattr(self.clip, name))}
        if is_model_labelled(self.clip):
            line["labelled_by"] = "model"
        return line | ({"alternatives": self.alternatives} if self.alternatives else {})


def score_clip(
    clip: Clip, hypothesis: str, normalizer: str, alternatives: Sequence[Any] = (), orthography: Orthography = USUAL
) -> ClipScore:
    if min(len(clip.text), len(hypothesis)) > MAX_ALIGNED_CHARACTERS:
        raise UserError(f"{clip.where} has over {MAX_ALIGNED_CHARACTERS:,} characters to align. Split it into rows.")
    expected, written = (normalized(text, normalizer, orthography) for text in (clip.text, hypothesis))
    words = count_errors(expected.split(), written.split())
    characters = count_errors(characters_of(expected), characters_of(written))
    return ClipScore(clip, hypothesis, (expected, written), words, characters, list(alternatives))


def aligned_words(reference: str, hypothesis: str) -> list[tuple[str, str]]:
    """(reference word, hypothesis word) in order. The side with no word has "" there."""
    expected, written = reference.split(), hypothesis.split()
    pairs: list[tuple[str, str]] = []
    for edit in Levenshtein.opcodes(expected, written):
        left, right = expected[edit.src_start : edit.src_end], written[edit.dest_start : edit.dest_end]
        pairs += zip_longest(left, right, fillvalue="")
    return pairs


@dataclass
class Evaluation:
    """A corpus's result. Error rates are fractions."""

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
    tags: int  # such as [noise], which were left out of the references and the hypotheses
    model_labelled: int  # clips whose reference a model wrote. With any, the rates measure agreement and not errors.
    rows: list[ClipScore] = field(repr=False)
    trained_on: int = 0  # clips that were left out, since the model had been trained on them
    orthography: Orthography = USUAL  # the spelling that the basic normaliser keeps
    # `explained` in report.py fills these in. Those that stay None are not in the JSON.
    numbers: dict[str, Any] | None = None  # recall and precision of the words that hold a digit
    terms: list[dict[str, Any]] | None = None
    term_recall: float | None = None
    term_precision: float | None = None
    by: dict[str, list[dict[str, Any]]] | None = None
    confusions: list[dict[str, Any]] | None = None
    comparison: dict[str, Any] | None = None

    @property
    def references(self) -> list[str]:
        """Not normalised, and in the corpus's order. So are `hypotheses`."""
        return [row.clip.text for row in self.rows]

    @property
    def hypotheses(self) -> list[str]:
        return [row.hypothesis for row in self.rows]

    @cached_property
    def sampling(self) -> "Sampling":
        return sampling_of([row.clip for row in self.rows])

    @cached_property
    def wer_interval(self) -> tuple[float, float] | None:
        return interval([row.words for row in self.rows], self.sampling.groups)

    @cached_property
    def cer_interval(self) -> tuple[float, float] | None:
        return interval([row.characters for row in self.rows], self.sampling.groups)

    @property
    def intervals(self) -> dict[str, Any]:
        """What the intervals vary, how many of those there are, and what they may hold for alone."""
        return {"unit": self.sampling.unit, "count": len(set(self.sampling.groups)), "only": self.sampling.only}

    @property
    def agreement(self) -> float | None:
        """With references that a model wrote; None if people wrote them all."""
        return 1 - getattr(self, f"capped_{self.main_metric}") if self.model_labelled else None

    @property
    def main_metric(self) -> str:
        """ "cer" for languages written without spaces, where a word means little. Otherwise "wer"."""
        return "cer" if written_without_spaces("".join(self.references[:200])) else "wer"

    def rescored(self, normalizer: str) -> "Evaluation":
        """The same transcripts under another normaliser, with no decoding."""
        rows = [
            score_clip(row.clip, row.hypothesis, normalizer, row.alternatives, self.orthography) for row in self.rows
        ]
        result = totalled(rows, normalizer, self.orthography, self.skipped, self.decode_seconds)
        return replace(result, trained_on=self.trained_on)

    def as_dict(self) -> dict[str, Any]:
        left_out = ["rows", "orthography"]
        left_out += [name for name in ("numbers", "terms", "by", "confusions", "comparison") if not getattr(self, name)]
        left_out += [] if self.terms else ["term_recall", "term_precision"]
        names = [name for name in self.__dataclass_fields__ if name not in left_out]
        names += ["wer_interval", "cer_interval", "intervals", "main_metric"]
        names += ["agreement"] if self.model_labelled else []
        figures = {name: getattr(self, name) for name in names}
        return figures | (asdict(self.orthography) if self.orthography else {})


def totalled(
    rows: list[ClipScore],
    normalizer: str,
    orthography: Orthography = USUAL,
    skipped: int = 0,
    decode_seconds: float = 0.0,
) -> Evaluation:
    """A corpus's rate is all its errors over all its words, and not the mean of its clips' rates."""
    words = total(row.words for row in rows)
    characters = total(row.characters for row in rows)
    if not words.length:
        raise UserError("The references hold no words, so there is nothing to score. Check the text column.")
    others = [row for row in rows if not row.looped]
    other_words = total(row.words for row in others)
    other_characters = total(row.characters for row in others)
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
        capped_wer=capped_rate([row.words for row in rows]),
        capped_cer=capped_rate([row.characters for row in rows]),
        looped=len(rows) - len(others),
        wer_without_loops=other_words.rate if other_words.length else None,
        cer_without_loops=other_characters.rate if other_words.length else None,
        tags=0 if normalizer == "none" else sum(count_tags(row.clip.text) + count_tags(row.hypothesis) for row in rows),
        model_labelled=sum(is_model_labelled(row.clip) for row in rows),
        rows=rows,
        orthography=orthography,
    )


def scored(clips: Iterable[Clip], hypotheses: Iterable[str], normalizer: str, orthography: Orthography) -> Evaluation:
    pairs = zip(clips, hypotheses, strict=True)
    rows = [score_clip(clip, hypothesis, normalizer, (), orthography) for clip, hypothesis in pairs]
    return totalled(rows, normalizer, orthography)


def capped_count(errors: Errors) -> int:
    """A clip's errors, but no more than its reference has words or characters."""
    return min(errors.count, max(errors.length, 1))


def capped_rate(clips: Sequence[Errors]) -> float:
    """The error rate if no clip can be more than wholly wrong. One loop can add hundreds of errors otherwise."""
    return sum(map(capped_count, clips)) / max(total(clips).length, 1)


def score(
    references: Sequence[str],
    hypotheses: Sequence[str],
    normalizer: str = "basic",
    *,
    letters: str = "",
    keep_case: bool = False,
) -> Evaluation:
    """The error rates of any system's transcripts, given as two lists of text in the same order."""
    if isinstance(references, str) and isinstance(hypotheses, str):
        references, hypotheses = [references], [hypotheses]
    if isinstance(references, str) or isinstance(hypotheses, str) or len(references) != len(hypotheses):
        raise UserError("score needs a list of references, and a list with one hypothesis for each.")
    if not all(isinstance(text, str) for text in (*references, *hypotheses)):
        raise UserError('Every reference and hypothesis must be text. Write "" for an empty one.')
    clips = [Clip(f"reference {number}", text) for number, text in enumerate(references)]
    (result,) = score_systems(clips, [hypotheses], normalizer, Orthography(letters, keep_case))
    return result


def score_systems(
    clips: list[Clip], systems: Sequence[Sequence[str]], normalizer: str, orthography: Orthography
) -> list[Evaluation]:
    """Each system has one hypothesis for each clip."""
    warn_of_idle_orthography(normalizer, orthography)
    results = [scored(clips, hypotheses, normalizer, orthography) for hypotheses in systems]
    warn_of_references(results[0])
    return results


def warn_of_references(result: Evaluation) -> None:
    if blank := [row.clip.where for row in result.rows if not row.words.length]:
        count, names = plural(len(blank), "clip"), "\n  ".join(blank[:5])
        log.warning("The reference has no words for %s, so any word there is an insertion:\n  %s", count, names)
    warn_of_model_labels(row.clip for row in result.rows)


def warn_of_idle_orthography(normalizer: str | None, orthography: Orthography) -> None:
    if normalizer not in (None, "basic"):
        warn_no_effect([name for name, value in asdict(orthography).items() if value], f"on {normalizer} scores")


@dataclass(frozen=True)
class Sampling:
    """Which of a corpus's clips count as one observation."""

    unit: str  # "speaker", "recording" or "clip"
    groups: Sequence[Hashable]  # for each clip, the one that it belongs to
    only: str | None = None  # "speaker" or "recording" if there is just one, so that nothing is known of others


def sampling_of(clips: Sequence[Clip]) -> Sampling:
    """Speakers, where the corpus names several; or else recordings, where rows share a file; or else clips."""
    recordings = [at if clip.audio == NO_AUDIO else (clip.audio, str(clip.embedded)) for at, clip in enumerate(clips)]
    speakers = [clip.speaker or recording for clip, recording in zip(clips, recordings, strict=True)]
    are_named = any(clip.speaker for clip in clips)
    if are_named and len(set(speakers)) > 1:
        return Sampling("speaker", speakers)
    only = "speaker" if are_named else "recording" if len(set(recordings)) == 1 else None
    if 1 < len(set(recordings)) < len(clips):
        return Sampling("recording", recordings, only)
    return Sampling("clip", range(len(clips)), only)


def numbered(groups: Sequence[Hashable]) -> list[int]:
    """Each clip's group as a number from 0, for `np.bincount`."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(group, len(numbers)) for group in groups]


def interval(clips: Sequence[Errors], groups: Sequence[Hashable] = ()) -> tuple[float, float] | None:
    """The 95% interval of the error rate. One clip is too few to give one."""
    if len(clips) < 2:
        return None
    errors, lengths = np.array([(clip.count, clip.length) for clip in clips]).T
    rate, margin = total(clips).rate, _margin(errors, lengths, groups)
    return max(rate - margin, 0.0), rate + margin


@dataclass(frozen=True)
class Difference:
    value: float  # the first system's rate minus the second's
    interval: tuple[float, float]
    real: bool  # whether the interval leaves out zero


def paired_difference(first: Sequence[Errors], second: Sequence[Errors], groups: Sequence[Hashable] = ()) -> Difference:
    """Both systems have the same clips, so a hard clip counts against neither."""
    gaps, lengths = np.array([(a.count - b.count, a.length) for a, b in zip(first, second, strict=True)]).T
    value, margin = float(gaps.sum() / max(lengths.sum(), 1)), _margin(gaps, lengths, groups)
    # With under six clips that differ, even a clean sweep happens by chance more than one time in twenty.
    real = abs(value) > margin and np.count_nonzero(gaps) >= 6
    return Difference(value, (value - margin, value + margin), bool(real))


def _margin(errors: np.ndarray, lengths: np.ndarray, groups: Sequence[Hashable] = ()) -> float:
    """Half the width of a rate's 95% interval. `groups` has each clip's; with none, the clips are independent."""
    if groups:
        index = numbered(groups)
        # A few speakers may agree by luck, so their interval is never narrower than that of their clips.
        return max(_margin(np.bincount(index, errors), np.bincount(index, lengths)), _margin(errors, lengths))
    rate = errors.sum() / max(lengths.sum(), 1)
    without_each = (errors.sum() - errors) / np.maximum(lengths.sum() - lengths, 1)
    standard_error = np.sqrt((len(errors) - 1) * np.mean((without_each - rate) ** 2))
    effective_count = lengths.sum() ** 2 / max(np.sum(lengths**2), 1)  # fewer than there are, if their sizes differ
    return float(np.interp(effective_count - 1, list(STUDENT_T), list(STUDENT_T.values())) * standard_error)
