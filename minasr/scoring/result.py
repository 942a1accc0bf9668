"""A corpus's error rates, with what is needed to explain them."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from minasr.core.types import UserError
from minasr.records import Clip
from minasr.scoring import error_rates
from minasr.scoring.error_rates import Scored, score_clip
from minasr.text.normalizers import Orthography, written_without_spaces
from minasr.utils import warn_no_effect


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
    rows: list[Scored] = field(repr=False)
    orthography: Orthography = Orthography()  # which the basic normaliser follows

    @property
    def references(self) -> list[str]:
        """Not normalised, and in the corpus's order. So are `hypotheses`."""
        return [row.clip.text for row in self.rows]

    @property
    def hypotheses(self) -> list[str]:
        return [row.hypothesis for row in self.rows]

    @cached_property
    def wer_interval(self) -> tuple[float, float] | None:
        return error_rates.interval([row.words for row in self.rows])

    @cached_property
    def cer_interval(self) -> tuple[float, float] | None:
        return error_rates.interval([row.characters for row in self.rows])

    @property
    def main_metric(self) -> str:
        """ "cer" for languages written without spaces, where a word means little. Otherwise "wer"."""
        return "cer" if written_without_spaces("".join(self.references[:200])) else "wer"

    def rescored(self, normalizer: str, orthography: Orthography | None = None) -> "Evaluation":
        """The same transcripts under another normaliser, with no decoding."""
        orthography = self.orthography if orthography is None else orthography
        rows = [score_clip(row.clip, row.hypothesis, normalizer, row.alternatives, orthography) for row in self.rows]
        return replace(totalled(rows, normalizer, self.skipped, self.decode_seconds), orthography=orthography)

    def as_dict(self) -> dict[str, Any]:
        names = [name for name in self.__dataclass_fields__ if name not in ("rows", "orthography")]
        figures = {name: getattr(self, name) for name in (*names, "wer_interval", "cer_interval", "main_metric")}
        return figures | (asdict(self.orthography) if self.orthography else {})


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
    pairs = zip((Clip("", text) for text in references), hypotheses, strict=True)
    return score_pairs(pairs, normalizer, Orthography(letters, keep_case))


def score_pairs(pairs: Iterable[tuple[Clip, str]], normalizer: str, orthography: Orthography) -> Evaluation:
    warn_of_idle_orthography(normalizer, orthography)
    rows = [score_clip(clip, hypothesis, normalizer, (), orthography) for clip, hypothesis in pairs]
    return replace(totalled(rows, normalizer), orthography=orthography)


def warn_of_idle_orthography(normalizer: str | None, orthography: Orthography) -> None:
    if normalizer not in (None, "basic"):
        warn_no_effect([name for name, value in asdict(orthography).items() if value], f"on {normalizer} scores")


def totalled(rows: list[Scored], normalizer: str, skipped: int = 0, decode_seconds: float = 0.0) -> Evaluation:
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
        rows=rows,
    )
