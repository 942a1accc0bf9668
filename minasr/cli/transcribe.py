"""`minasr transcribe`: text, JSON or subtitles for files and folders."""

import json
import os
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from minasr.cli.eval import load_recognizer
from minasr.cli.flags import DECODING, picked
from minasr.cli.outputs import check_writable
from minasr.cli.text import say, short_path
from minasr.core.types import UserError
from minasr.corpus.normalizers import join_texts
from minasr.prepare.transcripts import read_lines
from minasr.records import Decoded
from minasr.transcribe.recordings import as_recording, audio_files
from minasr.transcribe.subtitles import LINE_WIDTH, MAX_SECONDS
from minasr.transcribe.transcript import Transcript
from minasr.utils import log, plural, printable, warn_no_effect, write_atomically


def run(options: Namespace) -> int:
    if options.line_width < 10 or not options.cue_seconds >= 1:
        raise UserError("--line-width must be 10 or more, and --cue-seconds 1 or more.")
    from_stdin = options.audio == ["-"]
    files = [Path("stdin")] if from_stdin else audio_files(options.audio)
    files = list({os.path.abspath(file): file for file in files}.values()) if options.out else files
    if len(files) > 1 and options.format in ("srt", "vtt") and not options.out:
        options.out = Path("subtitles")
        log.info("Subtitles need a file for each recording, so they go to %s/. --out chooses the folder.", options.out)
    if len(files) > 1 and options.align:
        raise UserError("--align takes one recording, the one that its transcript belongs to.")
    targets = output_paths(files, options.out, options.format) if options.out else None
    if len(files) == 1 and not from_stdin and not files[0].is_file():
        raise UserError(f"{files[0]} does not exist. Check the path.")
    if targets and (done := [target for target in targets if target.exists()]):
        # They are from a run that was interrupted, or are transcripts that someone wrote or corrected.
        log.warning(
            "Keeping %s that --out has already, such as %s. To redo one, remove it.", plural(len(done), "file"), done[0]
        )
        files = [file for file, target in zip(files, targets, strict=True) if not target.exists()]
        targets = [target for target in targets if not target.exists()]
    if not files:
        return 0
    _warn_of_idle_flags(options)
    sources = [sys.stdin.buffer] if from_stdin else files

    asr = load_recognizer(options)
    if options.align:
        text = "\n".join(read_lines(options.align, options.encoding))
        words = asr.align(sources[0], text, **picked(options, ("language", "vad", "channel", "track")))
        results = iter([(0, Decoded(join_texts(word.text for word in words), words))])
    else:
        decoding = asr.options(**picked(options, DECODING), words=options.format != "txt", guards=options.guards)
        recordings = [as_recording(source, None, options.channel, options.track) for source in sources]
        results = asr.decode(recordings, decoding, "Transcribing")

    # Files are written as they finish, so an interruption loses little. Printing keeps the order given.
    waiting, next_to_print, failures = dict[int, str | None](), 0, 0
    for index, result in results:
        output = None if result.error else formatted(Transcript(**vars(result)), files[index], options)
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


def _warn_of_idle_flags(options: Namespace) -> None:
    if options.align:
        warn_no_effect([name for name in picked(options, DECODING) if name not in ("language", "vad")], "with --align")
    else:
        warn_no_effect(picked(options, ["encoding"]), "without --align")
        if options.format != "json":
            warn_no_effect(picked(options, ["nbest"]), "without --format json")
    if options.format not in ("srt", "vtt"):
        defaults = {"line_width": LINE_WIDTH, "cue_seconds": MAX_SECONDS}
        warn_no_effect(
            [name for name in defaults if vars(options)[name] != defaults[name]], "without --format srt or vtt"
        )


def formatted(result: Transcript, audio: Path, options: Namespace) -> str:
    if options.format == "json":
        fields = {name: value for name, value in asdict(result).items() if name != "error"}
        return json.dumps({"audio": str(audio), **fields}, ensure_ascii=False) + "\n"
    if options.format == "txt" and options.align:
        return "".join(f"{word.start:.2f}\t{word.end:.2f}\t{word.text}\n" for word in result.words)
    if options.format == "txt":
        return result.text + "\n"
    write = result.srt if options.format == "srt" else result.vtt
    return write(options.line_width, options.cue_seconds)


def output_paths(files: list[Path], folder: Path, kind: str) -> list[Path]:
    """The recordings' own layout, below `folder`. a.wav and a.mp3 keep their endings, so they do not collide."""
    files = [Path(os.path.abspath(file)) for file in files]
    root = os.path.commonpath([file.parent for file in files])
    names = {file: file.with_suffix("") for file in files}
    while True:  # since a.wav may then collide with a.wav.mp3
        counts = Counter(names.values())
        if not (clashing := {file: file for file, name in names.items() if counts[name] > 1 and name != file}):
            break
        names |= clashing
    targets = [folder / f"{names[file].relative_to(root)}.{kind}" for file in files]
    for target in targets:
        if not target.is_file():
            check_writable(target)
    return targets
