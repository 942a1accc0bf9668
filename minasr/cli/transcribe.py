"""`minasr transcribe`: text, JSON or subtitles for files and folders."""

import json
import os
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from minasr.cli.eval import load_recognizer
from minasr.cli.flags import DECODING, check_writable, picked
from minasr.cli.text import say, short_path
from minasr.data.formats.textfile import numbered_lines
from minasr.decoding import subtitles
from minasr.recognizer import as_recording, audio_files
from minasr.types import Transcript, UserError
from minasr.utils import log, plural, printable, write_atomically


def run(options: Namespace) -> int:
    files = audio_files(options.audio)
    if len(files) > 1 and options.format in ("srt", "vtt") and not options.out:
        options.out = Path("subtitles")
        log.info("Subtitles need a file for each recording, so they go to %s/. --out chooses the folder.", options.out)
    if len(files) > 1 and options.align:
        raise UserError("--align takes one recording, the one that its transcript belongs to.")
    targets = output_paths(files, options.out, options.format) if options.out else None
    if len(files) == 1 and not files[0].is_file():
        raise UserError(f"{files[0]} does not exist. Check the path.")

    asr = load_recognizer(options)
    if options.align:
        text = " ".join(" ".join(line for _, line in numbered_lines(options.align)).split())
        results = iter([(0, Transcript(text, asr.align(files[0], text)))])
    else:
        decoding = asr.options(**picked(options, DECODING), words=options.format != "txt", guards=options.guards)
        results = asr.decode([as_recording(file, None) for file in files], decoding, "Transcribing")

    # Files are written as they finish, so an interruption loses little. Printing keeps the order given.
    waiting, next_to_print, failures = dict[int, str | None](), 0, 0
    for index, result in results:
        output = None if result.error else formatted(result, files[index], options.format)
        for warning in result.warnings:
            log.warning("%s: %s", files[index], warning)
        if output is None:
            failures += 1
            print(f"error: {printable(result.error or '')}", file=sys.stderr)
        elif targets:
            write_atomically(targets[index], output)
        elif len(files) > 1 and options.format == "txt":
            output = f"{short_path(files[index])}\t{output}"
        waiting[index] = None if targets else output
        while next_to_print in waiting:
            if (ready := waiting.pop(next_to_print)) is not None:
                say(ready.removesuffix("\n"))
            next_to_print += 1
    if targets:
        log.info("Wrote %s to %s.", plural(len(files) - failures, "file"), options.out)
    return 2 if failures else 0


def formatted(result: Transcript, audio: Path, kind: str) -> str:
    if kind == "json":
        fields = {name: value for name, value in asdict(result).items() if name != "error"}
        return json.dumps({"audio": str(audio), **fields}, ensure_ascii=False) + "\n"
    if kind == "txt":
        return result.text + "\n"
    return subtitles.srt(result.words) if kind == "srt" else subtitles.vtt(result.words)


def output_paths(files: list[Path], folder: Path, kind: str) -> list[Path]:
    """The recordings' own layout, below `folder`. a.wav and a.mp3 keep their endings, so they do not collide."""
    files = [Path(os.path.abspath(file)) for file in files]
    root = os.path.commonpath([file.parent for file in files])
    stems = Counter(file.with_suffix("") for file in set(files))
    names = [file if stems[file.with_suffix("")] > 1 else file.with_suffix("") for file in files]
    targets = [folder / f"{name.relative_to(root)}.{kind}" for name in names]
    for target in targets:
        if target.exists():  # it may be a transcript that someone wrote or corrected
            raise UserError(f"{target} exists already. Remove it, or choose another --out.")
        check_writable(target)
    return targets
