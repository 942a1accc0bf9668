"""Which flags each command has, and how they become argparse's. Those that only the command line needs are here."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import MISSING, Field, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from minasr import options
from minasr.config import CORPORA, TrainConfig, read_toml
from minasr.models.registry import model_names
from minasr.options import CorpusOptions, DecodeOptions, HardwareOptions, Options, flag, setting
from minasr.utils import warn_no_effect

T = TypeVar("T", bound=Options)
Flags = list[tuple[str, Field]]  # each with its section of --help
SECTIONS = (
    *("input and output", "model and data", "language", "audio without labels", "search", "scores"),
    *("optimisation", "regularisation", "reading", "hardware", "output"),
)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class SharedFlags(Options):
    checkpoint: str | None = setting(
        "Use this hub name, model folder or run folder", auto="the newest run in runs/", metavar="MODEL",
        group="model and data",
    )
    config: Path | None = setting("Read settings from this TOML file; flags win")
    plugin: list[str] | None = setting("Run this first, to register a model family", repeated=True, metavar="FILE.py")


@dataclass(frozen=True, kw_only=True)
class TuneFlags(Options):
    trials: int = setting("Try this many settings in all", 10, least=1, group="search")
    backend: str = setting("Run the search on this library", "optuna", choices=("optuna", "ray"))
    ray_address: str | None = setting("Join this Ray cluster instead of starting a local one", metavar="HOST:PORT")
    gpus_per_trial: float | None = setting("Give each Ray trial this many GPUs", auto="1 if there are any")
    cpus_per_trial: int | None = setting("Give each Ray trial this many CPUs", auto="a GPU's share, or all")


@dataclass(frozen=True, kw_only=True)
class CheckFlags(Options):
    corpus: list[str] = setting("The corpora that you mean to train on", MISSING, positional=True)
    unusable: Path | None = setting("List the bad rows in this file", auto="unusable.jsonl")


@dataclass(frozen=True, kw_only=True)
class ReportFlags(Options):
    json: bool = setting("Print the figures as one JSON object", False, group="scores")
    compare: str | None = setting("Also score this system, and say if the difference is significant", metavar="OTHER")
    by: list[str] | None = setting("Also score by speaker, duration or any column", repeated=True, metavar="COLUMN")
    terms: Path | None = setting("Also score the words and phrases in this file, one on each line")
    confusions: int = setting("List this many of the commonest errors", 0)
    confusion_unit: str | None = setting("Count those errors in these", auto="words", choices=("words", "characters"))
    per_clip: Path | None = setting("Write each clip's errors, texts and columns to this table", metavar="FILE.csv")
    report: Path | None = setting("Write one page with the worst clips and their audio", metavar="FILE.html")


@dataclass(frozen=True, kw_only=True)
class EvalFlags(ReportFlags):
    data: list[str] | None = setting("Score these corpora", auto="the sample's test split", group="input and output")
    hypotheses: Path | None = setting("Write each clip's transcript to this file, as JSON Lines")
    max_unusable: float = setting("Stop if over this share of the rows cannot be read", 0.0, least=0, most=1)


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(ReportFlags):
    references: str = setting(
        "A corpus; or, alone, a file from eval --hypotheses", MISSING, positional=True, group="input and output"
    )
    hypotheses: str | None = setting("The transcripts to score, with the same audio or ids", positional=True)
    hypothesis_column: str | None = setting("The column that holds the transcripts to score", auto="found by its name")


@dataclass(frozen=True, kw_only=True)
class LmFlags(Options):
    text: list[str] = setting("Text files, folders of them, and corpora", MISSING, positional=True)
    out: Path = setting("Write the model to this ARPA file", MISSING)
    valid: list[str] | None = setting("Choose the weight and the bonus on these corpora")
    order: int | None = setting("The longest n-gram", auto="7 characters, or 4 subwords")


@dataclass(frozen=True, kw_only=True)
class AverageFlags(Options):
    checkpoints: list[str] = setting("Hub names, model folders or runs of one architecture", MISSING, positional=True)
    out: Path = setting("Write the model to this new folder", MISSING, metavar="FOLDER")
    weights: list[float] | None = setting("Give each checkpoint this share", auto="equal shares")


@dataclass(frozen=True, kw_only=True)
class AuditFlags(Options):
    corpus: list[str] = setting("The corpora whose labels to check", MISSING, positional=True)
    out: Path = setting("Write the rows to this table, the likeliest to be wrong first", MISSING, metavar="FILE.csv")
    report: Path | None = setting("Write one page with the doubtful rows and their audio", metavar="FILE.html")


@dataclass(frozen=True, kw_only=True)
class ExportFlags(Options):
    checkpoint: str = setting("A hub name, model folder or run folder", MISSING, positional=True)
    to: str = setting(
        "Write the model for this runtime", MISSING, choices=("onnx", "sherpa-onnx", "faster-whisper", "whisper.cpp")
    )
    out: Path = setting("Write the export to this new folder", MISSING, metavar="FOLDER")
    precision: str = setting("Store the weights in this precision", "fp32", choices=("fp32", "int8"))
    data: list[str] | None = setting("Test the export on these corpora", auto="the run's validation set, or the sample")
# fmt: on


def flags_of(group: type[Options], only: str = "", without: str = "") -> Flags:
    """A dataclass's flags: all, `only` these, or all `without` these. Both are names with spaces between them."""
    found, section = [], SECTIONS[0]
    for declared in fields(group):
        section = declared.metadata.get("group", section)
        is_wanted = declared.name in only.split() if only else declared.name not in without.split()
        if is_wanted and "help" in declared.metadata:
            found.append((section, declared))
    return found


PLUGIN = flags_of(SharedFlags, "plugin")
MODEL = flags_of(SharedFlags, "checkpoint plugin")
RECOGNIZER = MODEL + flags_of(HardwareOptions)
READING = flags_of(CorpusOptions)
TRAINING = flags_of(TrainConfig) + flags_of(SharedFlags, "config plugin")
SCORING = flags_of(TrainConfig, "normalizer letters keep_case") + READING
CHECKING = flags_of(TrainConfig, "model init valid language task letters keep_case max_seconds max_unusable keep_empty")
DECODING = flags_of(DecodeOptions)
FUSION = flags_of(DecodeOptions, "language beam hotwords hotword_weight lm lm_weight lm_bonus batch_seconds")
LM_TUNING = flags_of(DecodeOptions, "language beam") + flags_of(HardwareOptions, "device fast")
TABLE_ONLY = "audio_column text_column precut"
FLAGS = {
    "train": TRAINING,
    "tune": flags_of(TuneFlags) + TRAINING,
    "check": flags_of(CheckFlags) + CHECKING + READING + PLUGIN,
    "eval": flags_of(EvalFlags) + RECOGNIZER + SCORING + DECODING,
    "score": flags_of(ScoreFlags) + SCORING,
    "transcribe": flags_of(options.TranscribeOptions, without=f"{TABLE_ONLY} text_suffix") + RECOGNIZER + DECODING,
    "prepare": flags_of(options.PrepareOptions, without=TABLE_ONLY) + RECOGNIZER + FUSION,
    "lm": flags_of(LmFlags) + MODEL + READING + LM_TUNING,
    "average": flags_of(AverageFlags) + PLUGIN,
    "audit": flags_of(AuditFlags) + RECOGNIZER + SCORING + flags_of(DecodeOptions, "language batch_seconds"),
    "export": flags_of(ExportFlags) + flags_of(DecodeOptions, "language") + READING + PLUGIN,
}
# All that --help shows of the commands that have --help-all.
FIRST_RUN = {"model", "init", *CORPORA, "out", "language", "epochs", "lr", "device", "corpus", "unusable", "trials"}


def add_flags(parser: ArgumentParser, flags: Flags, brief: bool = False) -> None:
    """argparse's own defaults are all None, so that we can tell what was given, and a config file can set the rest."""
    sections = {title: parser.add_argument_group(title) for title in SECTIONS}
    for section, declared in flags:
        name = declared.name if "positional" in declared.metadata else flag(declared.name)
        sentence = SUPPRESS if brief and declared.name not in FIRST_RUN else _help(declared)
        sections[section].add_argument(name, help=sentence, **_argparse_keywords(declared))


def _help(declared: Field) -> str:
    default = declared.metadata.get("auto", declared.default)
    if isinstance(default, bool):
        default = "on" if default else "off"
    ending = "." if default in (None, MISSING, ()) else f" (default: {default})."
    return (declared.metadata["help"] + ending).replace("%", "%%")


def _argparse_keywords(declared: Field) -> dict[str, Any]:
    """What argparse needs to read one flag's value."""
    kind, details, is_list = options.value_type(declared), declared.metadata, options.takes_list(declared)
    if kind is bool:
        return {"action": BooleanOptionalAction}
    if "choices" in details or declared.name == "model":  # a plugin may add to the models
        return {"choices": details.get("choices") or model_names(), "required": declared.default is MISSING}
    if "positional" in details:
        count = "+" if is_list else None if declared.default is MISSING else "?"
        return {"nargs": count, "metavar": declared.name.upper()}
    usual_metavar = {int: "N", float: "X", Path: "FILE", str: "CORPUS" if is_list else "NAME"}[kind]
    parsing = {"type": kind, "metavar": details.get("metavar", usual_metavar), "required": declared.default is MISSING}
    if is_list:
        parsing |= {"action": "extend", "nargs": 1 if "repeated" in details else "+"}
    return parsing


def given(arguments: Namespace, *groups: type[Options]) -> dict[str, Any]:
    """Those of these groups' flags that the user gave."""
    names = (each.name for group in groups for each in fields(group))
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def parsed(arguments: Namespace, group: type[T]) -> T:
    """A group's flags, checked, and with its defaults for those that were not given."""
    return group(**given(arguments, group))


def train_config(arguments: Namespace) -> tuple[TrainConfig, dict[str, Any]]:
    """The settings from the config file and the flags, and the file's search space."""
    settings = read_toml(arguments.config) if arguments.config else {}
    space = settings.pop("space", {})
    if space and arguments.command == "train":
        warn_no_effect([f"The [space] in {arguments.config}"], "outside `minasr tune`")
    return TrainConfig(**settings | given(arguments, TrainConfig)), space
