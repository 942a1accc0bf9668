"""Every command's flags. Training's are made from the fields of `TrainConfig`."""

import difflib
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from minasr.config import FIELDS, PATH_LISTS, TrainConfig, kind_of, read_toml
from minasr.core.languages import TASKS
from minasr.models.registry import model_names
from minasr.options import flag
from minasr.text.normalizers import NORMALIZERS
from minasr.utils import warn_no_effect

READING = ("audio_column", "text_column", "encoding", "precut", "text_suffix", "tier")
DECODING = (
    *("beam", "nbest", "length_penalty", "language", "task", "prompt", "long_form", "vad", "batch_seconds"),
    *("hotwords", "hotword_weight", "lm", "lm_weight", "lm_bonus"),
)
LONG_FORMS = ("auto", "pauses", "timestamps")
PRECISIONS = ("auto", "fp32", "tf32", "bf16", "fp16", "int8")
FORMATS = ("txt", "json", "srt", "vtt", "csv", "textgrid", "eaf")
POSITIONALS = {
    "prepare": "RECORDING... --checkpoint MODEL --out FILE.jsonl ",
    "average": "CHECKPOINT... --out FOLDER ",
    "lm": "TEXT... --checkpoint MODEL --out FILE ",
    "check": "CORPUS... ",
    "score": "REFERENCES [HYPOTHESES] ",
    "transcribe": "AUDIO... ",
}
METAVARS = {"noise": "FOLDER", "weights": "W", "init": "MODEL", "out": "FOLDER", "unlabelled": "AUDIO"}
METAVARS |= {"teacher": "MODEL", "lm": "FILE", "hotwords": "A,B,...", "letters": "CHARS", "text_suffix": ".EXT"}
METAVARS |= dict.fromkeys(("audio_column", "text_column", "encoding", "tier"), "NAME")
SWITCH: dict[str, Any] = {"action": BooleanOptionalAction, "default": True}  # on, unless it is given as --no-NAME


def flag_adder(parser: ArgumentParser, title: str) -> Callable[..., None]:
    """Starts a section of --help. `auto` says what a flag's default of None comes to."""
    group = parser.add_argument_group(title)

    def add(name: str, help: str, auto: object = None, **options: Any) -> None:
        shown = options.get("default") if auto is None else auto
        shown = ("on" if shown else "off") if isinstance(shown, bool) else shown
        text = f"{help}." if shown in (None, []) else f"{help} (default: {shown})."
        group.add_argument(name, help=text.replace("%", "%%"), **options)

    return add


def add_settings(parser: ArgumentParser, names: Collection[str]) -> None:
    """Each flag's own default is None, so that a config file's value shows through."""
    for name, field in FIELDS.items():
        kind, about = kind_of(name), field.metadata
        if "group" in about:
            add = flag_adder(parser, about["group"])
        if kind is bool:
            options: dict[str, Any] = {"action": BooleanOptionalAction}
        elif name in (*PATH_LISTS, "weights"):
            options = {"action": "extend", "nargs": "+", "type": kind, "metavar": METAVARS.get(name, "CORPUS")}
        elif name == "model":
            options = {"choices": model_names()}
        elif "choices" in about:
            options = {"choices": about["choices"]}
        else:
            options = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind) or METAVARS.get(name)}
        if name in names:
            add(flag(name), about["help"], about.get("auto", field.default), **options)


def add_plugin(parser: ArgumentParser) -> None:
    about = "Run this file first, to register a model family of your own."
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help=about)


def add_train(parser: ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="Read settings from this file; flags win.")
    add_settings(parser, FIELDS)


def add_tune(parser: ArgumentParser) -> None:
    add = flag_adder(parser, "search")
    add("--trials", "Try this many settings in all", type=int, default=10, metavar="N")
    add("--backend", "Run the search on this library", choices=("optuna", "ray"), default="optuna")
    add("--ray-address", "Join this Ray cluster instead of starting a local one", metavar="HOST:PORT")
    add("--gpus-per-trial", "Give each Ray trial this many GPUs", "1 if there are any", type=float, metavar="X")
    add("--cpus-per-trial", "Give each Ray trial this many CPUs", "a GPU's share, or all", type=int, metavar="N")
    add_train(parser)


def add_check(parser: ArgumentParser) -> None:
    add = flag_adder(parser, "input and output")
    add("corpus", "The corpora that you mean to train on", nargs="+", metavar="CORPUS")
    add("--unusable", "List the bad rows in this file", "unusable.jsonl", type=Path, metavar="FILE")
    add_settings(
        parser,
        (
            "model",
            "init",
            "valid",
            "language",
            "task",
            "max_seconds",
            "max_unusable",
            "keep_empty",
            "letters",
            "keep_case",
            *READING,
        ),
    )


def add_decoding(parser: ArgumentParser) -> None:
    add = flag_adder(parser, "model")
    add("--checkpoint", "Use this hub name, model folder or run folder", "the newest run in runs/", metavar="MODEL")
    add("--language", "Whisper's language, by code or name; or which MMS adapter to use", "as trained, or detected")
    add("--task", "Whether Whisper transcribes or translates into English", "as trained", choices=TASKS)

    add = flag_adder(parser, "search")
    add_fusion(add)
    add("--nbest", "Give this many transcripts with their scores, in JSON", 1, type=int, metavar="N")
    add("--length-penalty", "Divide an encoder-decoder's score by its length to this power", 1, type=float, metavar="X")
    add("--prompt", "Give Whisper this as the text that came before", metavar="TEXT")
    add("--long-form", "Cut audio over 30 s at pauses, or at Whisper's timestamps", "pauses", choices=LONG_FORMS)

    add("--vad", "Skip music, noise and silence, found by voice activity detection", **SWITCH)
    add_hardware(parser)


def add_audio_choice(add: Callable[..., None]) -> None:
    add("--channel", "Use only this channel, counted from 0", "the mean of all", type=int, metavar="N")
    add("--track", "Use this sound track of a video, counted from 0", "its default one", type=int, metavar="N")


def add_hardware(parser: ArgumentParser) -> None:
    add = flag_adder(parser, "hardware")
    add(
        "--batch-seconds",
        "The seconds of audio in a batch, padding included",
        "60 to 750, or by a GPU's free memory",
        type=float,
        metavar="X",
    )
    add("--device", "Run on this device: auto, cpu, mps, cuda or cuda:N", default="auto")
    add("--precision", "Compute in this number format", "fp32", default="auto", choices=PRECISIONS)
    add("--fast", "Use the faster CPU kernels", **SWITCH)
    add("--compile", "Compile the encoder's layers with torch.compile", action="store_true")


def add_scoring(parser: ArgumentParser, default_normalizer: str) -> None:
    add = flag_adder(parser, "scores")
    add(
        "--normalizer", "Normalise both texts like this before counting errors", default_normalizer, choices=NORMALIZERS
    )
    add("--json", "Print the figures as one JSON object", action="store_true")
    add(
        "--by", "Also score by speaker, duration, language or any column", action="append", default=[], metavar="COLUMN"
    )
    add("--confusions", "List this many of the commonest errors", type=int, default=0, metavar="N")
    add("--confusion-unit", "Count those errors in words or in characters", "words", choices=("words", "characters"))
    add("--report", "Write one page with the worst clips and their audio", type=Path, metavar="FILE.html")
    add_settings(parser, ("letters", "keep_case", *READING))


def add_eval(parser: ArgumentParser) -> None:
    add = flag_adder(parser, "input and output")
    add("--data", "Score these corpora", "the sample's test split", action="extend", nargs="+", metavar="CORPUS")
    add("--compare", "Also score this model, and say whether the difference is significant", metavar="MODEL")
    add("--hypotheses", "Write each clip's transcript to this file, as JSON Lines", type=Path, metavar="FILE")
    add("--max-unusable", "Stop if over this share of the rows cannot be read", type=float, default=0.0, metavar="X")
    add_scoring(parser, "the one that the run used")
    add_decoding(parser)


def add_score(parser: ArgumentParser) -> None:
    add = flag_adder(parser, "input")
    add("references", "A corpus; or, alone, a file from eval --hypotheses", metavar="REFERENCES")
    add("hypotheses", "The transcripts to score, with the same audio or ids", nargs="?", metavar="HYPOTHESES")
    add(
        "--compare", "Also score these transcripts, and say whether the difference is significant", metavar="HYPOTHESES"
    )
    add("--hypothesis-column", "The column that holds the transcripts to score", "found by its name", metavar="NAME")
    add_scoring(parser, "basic")


def add_prepare(parser: ArgumentParser) -> None:
    add = flag_adder(parser, "input and output")
    add(
        "audio",
        "Recordings, and folders of them; each may have a .txt, .srt, .vtt, .eaf or .TextGrid beside it",
        nargs="+",
        metavar="RECORDING",
    )
    add("--out", "Write the manifest to this file", type=Path, required=True, metavar="FILE.jsonl")
    add("--encoding", "The encoding of the transcripts, such as cp1251", "Unicode or Windows-1252", metavar="NAME")
    add_audio_choice(add)
    add = flag_adder(parser, "model")
    add(
        "--checkpoint",
        "Recognise the speech with this hub name, model folder or run folder",
        required=True,
        metavar="MODEL",
    )
    add("--language", "Whisper's language, by code or name; or which MMS adapter to use", "as trained, or detected")
    add(
        "--min-confidence",
        "Without a transcript, keep sentences whose mean word probability is this high",
        type=float,
        default=0.8,
        metavar="X",
    )
    add_fusion(flag_adder(parser, "search"))
    add_settings(parser, ("text_suffix", "tier"))
    add_hardware(parser)


def add_lm(parser: ArgumentParser) -> None:
    add = flag_adder(parser, "input and output")
    add("text", "Text files, folders of them, and corpora, whose labels are read", nargs="+", metavar="TEXT")
    add("--out", "Write the model to this ARPA file", type=Path, required=True, metavar="FILE")
    add("--valid", "Choose the weight and the bonus on these corpora", action="extend", nargs="+", metavar="CORPUS")
    add = flag_adder(parser, "model")
    add("--checkpoint", "Make it for this hub name, model folder or run folder", required=True, metavar="MODEL")
    add("--language", "Whisper's language, by code or name; or which MMS adapter to use", "as trained, or detected")
    add("--order", "The longest n-gram", "7 characters, or 4 subwords", type=int, metavar="N")
    add("--beam", "With --valid, keep this many hypotheses", "as with --lm", type=int, metavar="N")
    add("--device", "Run on this device: auto, cpu, mps, cuda or cuda:N", default="auto")
    add("--fast", "Use the faster CPU kernels", **SWITCH)
    add_settings(parser, READING)


def add_fusion(add: Callable[..., None]) -> None:
    add("--beam", "Keep this many hypotheses", "1; with --lm or --hotwords, 4 to 16", type=int, metavar="N")
    add("--hotwords", "Favour these words or phrases", metavar="A,B,...")
    add(
        "--hotword-weight",
        "Reward each letter of a hotword this much",
        "1; 0.7 for a transducer, 0.5 for an encoder-decoder",
        type=float,
        metavar="X",
    )
    add("--lm", "Add this n-gram model to the search: from `minasr lm`, or of words from KenLM", metavar="FILE")
    add("--lm-weight", "Multiply the language model's scores by this", "its own, or 0.5", type=float, metavar="X")
    add("--lm-bonus", "Add this for each token, or each word of a word model", "by the weight", type=float, metavar="X")


def add_average(parser: ArgumentParser) -> None:
    add = flag_adder(parser, "input and output")
    add("checkpoints", "Hub names, model folders or run folders of one architecture", nargs="+", metavar="CHECKPOINT")
    add("--out", "Write the model to this new folder", type=Path, required=True, metavar="FOLDER")
    add("--weights", "Give each checkpoint this share", "equal shares", type=float, nargs="+", metavar="W")


def formats(listed: str) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in listed.split(",")))
    if unknown := [name for name in names if name not in FORMATS]:
        raise ArgumentTypeError(f"invalid choice: {unknown[0]!r} (choose from {', '.join(FORMATS)})")
    return names


def add_transcribe(parser: ArgumentParser) -> None:
    add = flag_adder(parser, "input and output")
    add("audio", "Audio or video files, folders of them, or - for standard input", nargs="+", metavar="AUDIO")
    add("--format", f"Write one or more of {', '.join(FORMATS)}", "txt", type=formats, metavar="A,B,...")
    add("--out", "Write one file for each recording here, instead of printing", type=Path, metavar="FOLDER")
    add_audio_choice(add)
    add("--align", "Time the words of this .txt, .srt or .vtt transcript", type=Path, metavar="FILE")
    add("--retime", "Give the cues of this .srt or .vtt new times, and change nothing else", type=Path, metavar="FILE")
    add("--encoding", "The encoding of that transcript, such as cp1251", "Unicode or Windows-1252", metavar="NAME")
    add("--tier", "Its tier, if it is an ELAN file or a TextGrid", "the only one", metavar="NAME")
    add("--line-width", "Keep a line of subtitles to this many characters", type=int, default=42, metavar="N")
    add("--cue-seconds", "Keep a subtitle on screen for at most this long", type=float, default=7.0, metavar="X")
    add(
        "--max-cps",
        "Hold a subtitle into the pause after it, down to this many characters a second",
        17,
        type=float,
        metavar="X",
    )
    add("--guards", "Also in short clips, skip what is not speech and retry loops", **SWITCH)
    add_decoding(parser)


def unknown_flag(word: str, options: Namespace) -> str:
    close = difflib.get_close_matches(word.partition("=")[0], [flag(name) for name in vars(options)], n=1)
    hint = f"Did you mean {close[0]}?" if close else f"See `minasr {options.command} --help`."
    return f"{word} is not a flag of `minasr {options.command}`. {hint}"


def picked(options: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The flags among these that were given."""
    return {name: getattr(options, name) for name in names if getattr(options, name, None) is not None}


def train_config(options: Namespace) -> tuple[TrainConfig, dict[str, Any]]:
    """The settings from the config file and the flags, and the file's search space."""
    settings = read_toml(options.config) if options.config else {}
    space = settings.pop("space", {})
    if space and options.command == "train":
        warn_no_effect([f"The [space] in {options.config}"], "outside `minasr tune`")
    return TrainConfig(**settings | picked(options, FIELDS)), space
