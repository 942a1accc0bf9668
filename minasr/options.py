"""The one way to declare a flag, and the options that more than the command line needs.

A flag is a dataclass field that `setting` makes. cli/flags.py turns those fields into argparse's flags.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args, get_origin

from minasr.core.languages import TASKS
from minasr.core.types import UserError

BOUNDS = {"least": operator.ge, "most": operator.le, "above": operator.gt, "below": operator.lt}
BOUND_WORDS = {"least": "at least", "most": "at most", "above": "above", "below": "below"}
FORMATS = ("txt", "json", "srt", "vtt", "csv", "textgrid", "eaf")


def setting(help: str, default: Any = None, *, may_change: bool = False, **details: Any) -> Any:
    """A default of MISSING makes it required. `may_change` marks what a run can be continued with.

    `details` are the limits `choices`, `least`, `most`, `above` and `below`. For --help, `auto` says what the default
    comes to, `metavar` names the value, and `group` starts a section. A `positional` one is given with no flag, and a
    `repeated` one takes one value each time that its flag is given.
    """
    return field(default=default, metadata={"help": help, "may_change": may_change, **details})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_type(declared: Field) -> type:
    """Such as float, for `list[float] | None`."""
    annotation: Any = declared.type
    while get_args(annotation):
        annotation = get_args(annotation)[0]
    return annotation


def takes_list(declared: Field) -> bool:
    return list in map(get_origin, (declared.type, *get_args(declared.type)))


def refuse_flags(names: Iterable[str], what: str) -> None:
    """For flags that cannot be ignored without giving another result than was asked for. See also `warn_no_effect`."""
    for name in names:
        raise UserError(f"{flag(name)} does not apply to {what}. Leave it out.")


def _check_limits(declared: Field, value: Any) -> None:
    limits = declared.metadata
    bounds = {key: limits[key] for key in BOUNDS if key in limits}
    if "choices" in limits and value not in limits["choices"]:
        wanted = f"one of {', '.join(limits['choices'])}"
    elif not all(BOUNDS[key](value, bound) for key, bound in bounds.items()):
        wanted = " and ".join(f"{BOUND_WORDS[key]} {bound:g}" for key, bound in bounds.items())
    elif isinstance(value, float) and not math.isfinite(value):
        wanted = "a finite number"
    else:
        return
    raise UserError(f"{flag(declared.name)} must be {wanted}, not {value!r}.")


@dataclass(frozen=True)
class Options:
    """Settings that are checked against their limits when they are made."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            if (value := getattr(self, declared.name)) is not None:
                for each in value if isinstance(value, list) else [value]:
                    _check_limits(declared, each)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class CorpusOptions(Options):
    """What a user may say about how a corpus is written."""

    audio_column: str | None = setting("The column that holds the audio", auto="found by its name", group="reading")
    text_column: str | None = setting("The column that holds the transcript", auto="found by its name")
    encoding: str | None = setting("The encoding of text files, such as cp1251", auto="Unicode")
    precut: bool | None = setting(
        "Ignore rows' start and end times, since their clips are cut already", auto="if the files' lengths say so"
    )
    text_suffix: str | None = setting("The ending of the transcripts beside recordings", auto=".txt", metavar=".EXT")
    tier: str | None = setting("The tier of ELAN and TextGrid files that holds the transcript", auto="the only one")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(CorpusOptions):
    """Those options, and which columns the command needs."""

    needs_text: bool = True
    needs_audio: bool = True  # if not, an id may stand in its place, or nothing
    text_names: tuple[str, ...] = ()  # more names of text columns; `score` gives these, and picks among them itself


@dataclass(frozen=True, kw_only=True)
class HardwareOptions(Options):
    device: str = setting("Run on auto, cpu, mps, cuda or cuda:N", "auto", may_change=True, group="hardware")
    precision: str = setting(
        "Compute in this number format", "auto", auto="fp32", choices=("auto", "fp32", "tf32", "bf16", "fp16", "int8")
    )
    fast: bool = setting("Use the faster CPU kernels", True, may_change=True)
    compile: bool = setting("Compile the model's layers with torch.compile", False, may_change=True)


@dataclass(frozen=True, kw_only=True)
class LanguageOptions(Options):
    language: str | None = setting(
        "By code or name: Whisper's language for audio that names none; MMS's adapter; Parakeet's or Granite's script",
        auto="as trained, or detected", group="language",
    )
    task: str | None = setting(
        "Whether Whisper transcribes or translates into English", auto="as trained, or transcribe", choices=TASKS
    )


@dataclass(frozen=True, kw_only=True)
class DecodeOptions(LanguageOptions):
    beam: int = setting(
        "Keep this many hypotheses", 1, auto="1; with an LM or hotwords, 4 to 16", least=1, most=1000, group="search"
    )
    nbest: int = setting("Give this many transcripts with their scores, in JSON", 1, least=1)
    length_penalty: float | None = setting(
        "Divide an encoder-decoder's score by its length to this power", auto="1, or 0 with --lm or --hotwords"
    )
    prompt: str | None = setting("Give Whisper this as the text that came before", metavar="TEXT")
    hotwords: Sequence[str] = setting("Favour these words or phrases, or a file's lines", (), metavar="A,B,...")
    hotword_weight: float = setting(
        "Reward each letter of a hotword this much", 1.0, auto="1; 0.7 for a transducer, 0.5 for an encoder-decoder",
        least=0,
    )
    lm: str | None = setting("Add this n-gram model: from `minasr lm`, or of words from KenLM", metavar="FILE")
    lm_weight: float | None = setting("Multiply the language model's scores by this", auto="its own, or 0.5", least=0)
    lm_bonus: float | None = setting("Add this for each token, or each word of a word model", auto="by the weight")
    long_form: str = setting(
        "Cut audio over 30 s at pauses, or at Whisper's timestamps", "pauses", choices=("pauses", "timestamps")
    )
    vad: bool = setting("Skip music, noise and silence, found by voice activity detection", True)
    guards: bool = setting("Also in short clips, skip what is not speech, and retry loops and lost words", True)
    batch_seconds: float | None = setting(
        "The seconds of audio in a batch, padding included", auto="60 to 750, or by a GPU's free memory", above=0,
        group="hardware",
    )
    words: bool = False  # whether to time each word

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nbest > self.beam:
            raise UserError(f"--nbest must be from 1 to --beam ({self.beam}), not {self.nbest}.")

    def refuse(self, model: str, *names: str) -> None:
        """Raise if one of these options is set."""
        refuse_flags([name for name in names if getattr(self, name)], f"a {model} model")

    def given(self, *names: str) -> list[str]:
        """Those of these options that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(DecodeOptions, name)]


@dataclass(frozen=True, kw_only=True)
class RecordingOptions(CorpusOptions):
    """What `transcribe` and `prepare` work on."""

    audio: list[str] = setting(
        "Audio or video files, or folders of them", MISSING, positional=True, group="input and output"
    )
    channel: int | None = setting("Use only this channel, counted from 0", auto="the mean of all")
    track: int | None = setting("Use this sound track of a video, counted from 0", auto="its default one")

    @property
    def source_columns(self) -> dict[str, int]:
        """For a row of a corpus: the channel and the track, if they were chosen."""
        return {name: getattr(self, name) for name in ("channel", "track") if getattr(self, name) is not None}


@dataclass(frozen=True, kw_only=True)
class TranscribeOptions(RecordingOptions):
    format: str | None = setting(f"Write one or more of {', '.join(FORMATS)}", auto="txt", metavar="A,B,...")
    out: Path | None = setting("Write one file for each recording here, instead of printing", metavar="FOLDER")
    align: Path | None = setting("Time the words of this .txt, .srt or .vtt transcript")
    retime: Path | None = setting("Give the cues of this .srt or .vtt new times, and change nothing else")
    line_width: int = setting("Keep a line of subtitles to this many characters", 42, least=10)
    cue_seconds: float = setting("Keep a subtitle on screen for at most this long", 7.0, least=1)
    max_cps: float = setting("Hold a subtitle into a pause, down to this many characters a second", 17.0, above=0)


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(RecordingOptions):
    out: Path = setting("Write the manifest to this file", MISSING, metavar="FILE.jsonl")
    min_confidence: float = setting(
        "Without a transcript, keep sentences whose mean word probability is this high", 0.8, least=0, most=1
    )
