"""`minasr transcribe`: text, JSON, subtitles or files to correct, for recordings and folders of them."""

import json
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from minasr.align import editable
from minasr.align.passages import between_spaces
from minasr.align.retiming import SubtitleFile
from minasr.align.subtitles import LINE_WIDTH, MAX_CPS, MAX_SECONDS, cues, cues_of_lines, srt, vtt
from minasr.align.transcripts import read_lines
from minasr.cli.eval import load_recognizer
from minasr.cli.flags import DECODING, picked
from minasr.cli.outputs import check_writable, path_from
from minasr.cli.text import say, short_path
from minasr.core.types import UserError
from minasr.decoding.recognizer import Recognizer
from minasr.decoding.recordings import as_recording, audio_files
from minasr.decoding.transcript import Transcript
from minasr.files import write_atomically
from minasr.records import Recording
from minasr.text.normalizers import join_texts
from minasr.utils import log, plural, printable, require, warn_no_effect

SUBTITLES = {"srt": srt, "vtt": vtt}
ALIGNING = ("language", "vad")  # the options of decoding that count with --align and --retime


def run(options: Namespace) -> int:
    kinds, from_stdin = _checked_formats(options), options.audio == ["-"]
    files = [Path("stdin")] if from_stdin else audio_files(options.audio)
    files = list({os.path.abspath(file): file for file in files}.values()) if options.out else files
    if len(files) > 1 and (options.align or options.retime):
        raise UserError("--align and --retime take one recording, the one that the text belongs to.")
    if len(files) == 1 and not from_stdin and not files[0].is_file():
        raise UserError(f"{files[0]} does not exist. Check the path.")
    if not options.out and (len(kinds) > 1 or (len(files) > 1 and kinds[0] not in ("txt", "json", "csv"))):
        options.out = Path("subtitles" if set(kinds) <= set(SUBTITLES) else "transcripts")
        log.info("That takes several files, so they go to %s/. --out chooses the folder.", options.out)
    wanted = _outputs_to_write(files, kinds, options.out)
    if not (files := [file for file in files if wanted[file]]):
        return 0
    _warn_of_idle_flags(options, kinds)
    subtitles = SubtitleFile(options.retime, options.encoding) if options.retime else None
    script = list(read_lines(options.align, options.encoding, options.tier)) if options.align else []

    asr = load_recognizer(options)
    sources = [sys.stdin.buffer] if from_stdin else files
    recordings = [as_recording(source, None, options.channel, options.track) for source in sources]
    if subtitles:
        aligning = asr.options(**picked(options, ALIGNING))
        _write(
            subtitles.retimed(lambda lines: asr.align_lines(recordings[0], lines, aligning, explain=False)),
            wanted[files[0]][kinds[0]],
        )
        return 0

    # Files are written as they finish, so an interruption loses little. Printing keeps the order given.
    waiting, next_to_print, failures, written = dict[int, str](), 0, 0, 0
    for index, result in (
        _aligned(asr, recordings[0], script, options) if options.align else _decoded(asr, recordings, kinds, options)
    ):
        file, waiting[index] = files[index], ""
        for warning in result.warnings:
            log.warning("%s: %s", file, warning)
        if result.error:
            failures += 1
            print(f"error: {printable(result.error)}", file=sys.stderr)
        for kind, target in {} if result.error else wanted[file].items():
            output = formatted(result, kind, file, recordings[index].seconds, target, options)
            if target:
                written += _write(output.encode(errors="backslashreplace"), target)
            else:
                waiting[index] = f"{short_path(file)}\t{output}" if len(files) > 1 and kind == "txt" else output
        while next_to_print in waiting:
            if next_to_print == 0 and kinds == ["csv"] and not options.out:
                say(editable.as_csv([], "", True, picked(options, ("channel", "track"))).rstrip("\n"))
            if ready := waiting.pop(next_to_print):
                say(ready.removesuffix("\n"))
            next_to_print += 1
    if options.out:
        log.info("Wrote %s to %s.", plural(written, "file"), options.out)
    return 2 if failures else 0


def _checked_formats(options: Namespace) -> list[str]:
    if options.line_width < 10 or not options.cue_seconds >= 1 or not (options.max_cps is None or options.max_cps > 0):
        raise UserError("--line-width must be 10 or more, --cue-seconds 1 or more, and --max-cps above 0.")
    if options.retime:
        own = "vtt" if options.retime.suffix.lower() == ".vtt" else "srt"
        if options.align or options.format not in (None, [own]):
            raise UserError("--retime keeps a file's own text and format. Leave out --align and --format.")
        return [own]
    kinds = options.format or ["txt"]
    for kind, package in (("textgrid", "praatio"), ("eaf", "pympi")):
        if kind in kinds:
            require(package, "annotations")  # now, and not when the work is done
    if options.audio == ["-"] and {"csv", "eaf"} & set(kinds):
        raise UserError("CSV and ELAN files point to their recording, which standard input is not. Give a file.")
    return kinds


def _outputs_to_write(files: list[Path], kinds: list[str], folder: Path | None) -> dict[Path, dict[str, Path | None]]:
    """For each recording, its formats and their paths. None is standard output."""
    if not folder:
        return {file: dict.fromkeys(kinds) for file in files}
    paths = {kind: output_paths(files, folder, "TextGrid" if kind == "textgrid" else kind) for kind in kinds}
    if done := [path for own in paths.values() for path in own if path.exists()]:
        # They are from a run that was interrupted, or are transcripts that someone wrote or corrected.
        log.warning(
            "Keeping %s that --out has already, such as %s. To redo one, remove it.", plural(len(done), "file"), done[0]
        )
    return {
        file: {kind: own[at] for kind, own in paths.items() if not own[at].exists()} for at, file in enumerate(files)
    }


def _write(data: bytes, target: Path | None) -> bool:
    if target is None:
        sys.stdout.flush()
        return bool(sys.stdout.buffer.write(data))
    if not (written := write_atomically(target, data, may_replace=lambda path: False)):
        log.warning("%s was saved by something else while this ran, and is kept.", target)
    return written


def _decoded(
    asr: Recognizer, recordings: list[Recording], kinds: list[str], options: Namespace
) -> Iterator[tuple[int, Transcript]]:
    decoding = asr.options(**picked(options, DECODING), words=kinds != ["txt"], guards=options.guards)
    for index, result in asr.decode(recordings, decoding, "Transcribing"):
        segments = cues(result.words, options.line_width, options.cue_seconds, result.text)
        yield index, Transcript(**vars(result), segments=segments)


def _aligned(
    asr: Recognizer, recording: Recording, script: list[str], options: Namespace
) -> Iterator[tuple[int, Transcript]]:
    lines = asr.align_lines(recording, script, asr.options(**picked(options, ALIGNING))).values()
    text = join_texts("".join(word.text for word in line).strip() for line in lines)
    segments = cues_of_lines(lines, options.line_width, options.cue_seconds)
    yield 0, Transcript(text, between_spaces(lines), segments=segments)


def _warn_of_idle_flags(options: Namespace, kinds: list[str]) -> None:
    if options.align or options.retime:
        warn_no_effect(
            [name for name in picked(options, DECODING) if name not in ALIGNING],
            "with --align" if options.align else "with --retime",
        )
    else:
        warn_no_effect(picked(options, ["encoding", "tier"]), "without --align")
        if "json" not in kinds:
            warn_no_effect(picked(options, ["nbest"]), "without --format json")
    defaults = {"line_width": LINE_WIDTH, "cue_seconds": MAX_SECONDS, "max_cps": None}
    changed = [name for name in defaults if vars(options)[name] != defaults[name]]
    if options.retime or kinds == ["txt"]:
        warn_no_effect(changed, "with --retime" if options.retime else "without --format srt or vtt")
    elif not set(kinds) & set(SUBTITLES):
        warn_no_effect(picked(options, ["max_cps"]), "without --format srt or vtt")


def formatted(
    result: Transcript, kind: str, audio: Path, seconds: float, target: Path | None, options: Namespace
) -> str:
    if kind == "json":
        fields = {name: value for name, value in asdict(result).items() if name != "error"}
        return json.dumps({"audio": str(audio), **fields}, ensure_ascii=False) + "\n"
    if kind == "txt" and options.align:
        return "".join(f"{word.start:.2f}\t{word.end:.2f}\t{word.text}\n" for word in result.words)
    if kind == "txt":
        return result.text + "\n"
    if kind in SUBTITLES:
        return SUBTITLES[kind](result.segments, options.line_width, options.cue_seconds, options.max_cps or MAX_CPS)
    rows, path = editable.rows_of(result.segments, result.words, seconds), os.path.abspath(audio)
    path = path_from(target, path) if target else path
    if kind == "csv":
        return editable.as_csv(rows, path, bool(target), picked(options, ("channel", "track")))
    if kind == "eaf":
        return editable.as_eaf(rows, result.words, audio, path)
    return editable.as_textgrid(rows, result.words, seconds)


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
