"""How an option is declared, and the options that several commands share: for reading corpora, and for decoding."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from minasr.core.types import UserError


def setting(help: str, default: Any = None, *, may_change: bool = False, **details: Any) -> Any:
    """`may_change` marks what a run can be continued with.

    `details` are the limits `choices`, `least`, `most`, `above` and `below`; `auto`, which says what a default of None
    comes to; and `group`, which starts a new section of --help.
    """
    return field(default=default, metadata={"help": help, "may_change": may_change, **details})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_flags(names: Iterable[str], what: str) -> None:
    """For settings without which the result would be another than the user asked for. See also `warn_no_effect`."""
    for name in names:
        raise UserError(f"{flag(name)} does not apply to {what}. Leave it out.")


@dataclass(frozen=True)
class ReadOptions:
    audio_column: str | None = None
    text_column: str | None = None
    encoding: str | None = None
    precut: bool | None = None  # whether rows' times refer to recordings that their clips were cut from
    text_suffix: str | None = None  # of transcripts beside recordings
    tier: str | None = None  # of ELAN and TextGrid files
    needs_text: bool = True
    needs_audio: bool = True  # if not, an id may stand in its place, or nothing
    text_names: tuple[str, ...] = ()  # for `score`, which picks among all the text columns itself: more names of those


@dataclass(frozen=True)
class DecodeOptions:
    beam: int = 1
    nbest: int = 1
    length_penalty: float | None = None  # 1, or 0 with a language model or hotwords
    language: str | None = None
    task: str | None = None
    prompt: str | None = None
    hotwords: Sequence[str] = ()
    hotword_weight: float = 1.0
    lm: str | None = None
    lm_weight: float | None = None  # these two default to the language model's own
    lm_bonus: float | None = None
    long_form: str = "pauses"
    batch_seconds: float | None = None
    words: bool = False
    guards: bool = False  # for short clips too: voice activity detection, and temperature fallback
    vad: bool = True  # off, even a long recording is decoded whole

    def __post_init__(self) -> None:
        if not 1 <= self.beam <= 1000:
            raise UserError(f"--beam must be from 1 to 1000, not {self.beam}.")
        if not 1 <= self.nbest <= self.beam:
            raise UserError(f"--nbest must be from 1 to --beam ({self.beam}), not {self.nbest}.")
        if self.batch_seconds is not None and not self.batch_seconds > 0:
            raise UserError(f"--batch-seconds must be above 0, not {self.batch_seconds}.")
        if not (0 <= (self.lm_weight or 0) < math.inf and 0 <= self.hotword_weight < math.inf):
            raise UserError("--lm-weight and --hotword-weight must be 0 or more.")
        if not math.isfinite(self.lm_bonus or 0):
            raise UserError(f"--lm-bonus must be a number, not {self.lm_bonus}.")
        if self.long_form not in ("pauses", "timestamps"):
            raise UserError(f"--long-form must be pauses or timestamps, not {self.long_form!r}.")

    def refuse(self, model: str, *names: str) -> None:
        """Raise if one of these options is set."""
        refuse_flags([name for name in names if getattr(self, name)], f"a {model} model")

    def given(self, *names: str) -> list[str]:
        """Those of these options that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(DecodeOptions, name)]
