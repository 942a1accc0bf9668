"""The `minasr` command. Nothing here imports torch, so `--help` answers at once."""

import argparse
import ctypes
import difflib
import io
import logging
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from typing import Any, NoReturn, TextIO

import minasr
from minasr.cli import flags
from minasr.core.types import UserError
from minasr.models.registry import load_plugins
from minasr.options import flag
from minasr.records import TrainingError
from minasr.utils import log, printable

# Each command's module in this folder, which has its `run_` function; its summary; and examples for --help.
COMMANDS = {
    "train": ("train", "Train or fine-tune a model", [
        "minasr train --model ctc",
        "minasr train --model whisper --language de --train calls.csv --valid dev.csv",
    ]),
    "eval": ("scores", "Decode a corpus with a model, and score it", [
        "minasr eval --checkpoint runs/whisper-calls --data test.csv --report report.html",
        "minasr eval --checkpoint runs/whisper-calls --data test.csv --compare openai/whisper-tiny",
    ]),
    "score": ("scores", "Score transcripts that any system wrote", [
        "minasr score test.csv their-output.csv --by speaker",
        "minasr score hypotheses.jsonl --normalizer whisper-english",
    ]),
    "transcribe": ("recordings", "Write transcripts or subtitles of recordings, or of - for standard input", [
        "minasr transcribe --checkpoint openai/whisper-tiny talk.mp3",
        "minasr transcribe --checkpoint runs/ctc-calls videos/ --format srt --out subtitles",
    ]),
    "prepare": ("recordings", "Cut long recordings, with loose transcripts beside them or none, into a corpus", [
        "minasr prepare videos/ --checkpoint openai/whisper-small --language de --out clips.jsonl",
    ]),
    "lm": ("tools", "Make a language model for a checkpoint, from plain text", [
        "minasr lm news.txt train.jsonl --checkpoint runs/ctc-swahili --valid valid.jsonl --out swahili.arpa",
    ]),
    "check": ("tools", "Find what is wrong with a corpus before training on it", [
        "minasr check --model whisper calls.csv",
    ]),
    "audit": ("tools", "Rank a corpus's rows by how likely the label is to be wrong", [
        "minasr audit calls.csv --checkpoint ibm-granite/granite-speech-5.0-470m-turboctc --out audit.csv",
    ]),
    "export": ("tools", "Write a model for another runtime, and test it there", [
        "minasr export runs/ctc-calls --to onnx --precision int8 --out served",
    ]),
    "average": ("tools", "Average the weights of checkpoints", [
        "minasr average runs/ctc-calls facebook/wav2vec2-base-960h --weights 0.7 0.3 --out mixed",
    ]),
    "tune": ("train", "Search for good training settings", [
        "minasr tune --model ctc --train calls.csv --trials 20 --out search",
    ]),
}  # fmt: skip


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


class Console(logging.Handler):
    """Logs go to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


class PipeSafeStream:
    """A stream that survives a broken pipe. Ctrl-C ends `tee` first, and the run must live on to save."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            _discard(self.stream)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def build_parser(help_all: bool = True) -> Parser:
    parser = Parser(prog="minasr", description="Speech recognition in plain PyTorch.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"minasr {minasr.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary, examples) in COMMANDS.items():
        inputs = [each.name.upper() for _, each in flags.FLAGS[name] if "positional" in each.metadata]
        command = commands.add_parser(
            name,
            help=summary,
            usage=" ".join(["minasr", name, *inputs, "[flags]"]),
            description=f"{summary}.",
            epilog="examples:\n  " + "\n  ".join(examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if has_many := name in ("train", "tune", "check"):
            command.add_argument("--help-all", action="help", help="Show every flag, and not only a first run's.")
        flags.add_flags(command, flags.FLAGS[name], brief=has_many and not help_all)
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    plugins = Parser(prog="minasr", add_help=False, allow_abbrev=False)
    flags.add_flags(plugins, flags.PLUGIN)
    load_plugins(plugins.parse_known_args(words)[0].plugin or ())  # first, since they add choices to --model
    arguments, unknown = build_parser("--help-all" in words).parse_known_args(words)
    if unknown and not unknown[0].startswith("-"):
        raise UserError(f"{unknown[0]} is out of place. Name the inputs together, or after the flag that they are for.")
    if unknown:
        close = difflib.get_close_matches(unknown[0].partition("=")[0], map(flag, vars(arguments)), n=1)
        hint = f"Did you mean {close[0]}?" if close else f"See `minasr {arguments.command} --help`."
        raise UserError(f"{unknown[0]} is not a flag of `minasr {arguments.command}`. {hint}")
    return arguments


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system at once, and each reuse then pays for page faults.

    This affects the whole process, so only the command line does it, and never if the user has chosen.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_threshold = -1, -3
        for option, size in ((trim_threshold, 1 << 30), (mmap_threshold, 1 << 28)):
            ctypes.CDLL(None).mallopt(option, size)


@contextmanager
def command_line(arguments: list[str] | None) -> Iterator[argparse.Namespace]:
    """Gives the parsed flags. Inside it, logs go to stderr, and an error becomes one message and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a redirected Windows console cannot write most scripts
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    log.handlers, log.propagate = [Console()], False
    log.setLevel(logging.INFO)
    with redirect_stderr(PipeSafeStream(sys.stderr)), ExitStack() as stack:  # type: ignore[type-var]
        try:
            options = parse(sys.argv[1:] if arguments is None else arguments)
            is_rank_zero = os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"
            if options.command in ("train", "eval") and not is_rank_zero:  # only rank 0 prints
                log.setLevel(logging.ERROR)
                stack.enter_context(redirect_stdout(io.StringIO()))
            if getattr(options, "fast", None) is not False:
                keep_freed_memory()
            yield options
        except (UserError, TrainingError) as error:
            log.error("%s", error)
            sys.exit(2 if isinstance(error, UserError) else 1)
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError:  # as when piped into `head`
            _discard(sys.stdout)
            sys.exit(141)
        except OSError as error:  # such as a full disk
            log.error("%s: %s.", error.filename or "output", error.strerror or error)
            sys.exit(2)


def main(arguments: list[str] | None = None) -> NoReturn:
    with command_line(arguments) as options:
        module = import_module(f"minasr.cli.{COMMANDS[options.command][0]}")  # which imports torch
        sys.exit(getattr(module, f"run_{options.command}")(options))
