"""`minasr transcribe`: which file each recording's transcript goes to, and its text in each format."""

import json
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from minasr.align import editable
from minasr.align.passages import between_spaces
from minasr.align.subtitles import cues, cues_of_lines, srt, vtt
from minasr.core.types import UserError
from minasr.decoding.recognizer import Transcript
from minasr.decoding.recordings import audio_files
from minasr.files import check_writable, path_from
from minasr.options import FORMATS, TranscribeOptions
from minasr.records import Decoded, Word
from minasr.text.normalizers import join_texts
from minasr.utils import log, plural, require

SUBTITLES = {"srt": srt, "vtt": vtt}
Targets = dict[str, Path | None]  # one recording's formats, and where each goes. None is standard output.


def formats_of(options: TranscribeOptions) -> list[str]:
    formats = list(dict.fromkeys(name.strip().lower() for name in (options.format or "txt").split(",")))
    if unknown := [name for name in formats if name not in FORMATS]:
        raise UserError(f"--format must be one or more of {', '.join(FORMATS)}, not {unknown[0]!r}.")
    if options.retime:
        own = ["vtt" if options.retime.suffix.lower() == ".vtt" else "srt"]
        if options.align or (options.format and formats != own):
            raise UserError("--retime keeps a file's own text and format. Leave out --align and --format.")
        return own
    for name, package in (("textgrid", "praatio"), ("eaf", "pympi")):
        if name in formats:
            require(package, "annotations")  # now, and not when the work is done
    if options.audio == ["-"] and {"csv", "eaf"} & set(formats):
        raise UserError("CSV and ELAN files point to their recording, which standard input is not. Give a file.")
    return formats


def plan_outputs(options: TranscribeOptions, formats: list[str]) -> tuple[Path | None, list[tuple[Path, Targets]]]:
    """The folder to write to, if any; and each recording that is to be done, with where its formats go."""
    paths = [Path("stdin")] if options.audio == ["-"] else audio_files(options.audio)
    if len(paths) > 1 and (options.align or options.retime):
        raise UserError("--align and --retime take one recording, the one that the text belongs to.")
    if len(paths) == 1 and options.audio != ["-"] and not paths[0].is_file():
        raise UserError(f"{paths[0]} does not exist. Check the path.")
    out = options.out
    if not out and (len(formats) > 1 or (len(paths) > 1 and formats[0] not in ("txt", "json", "csv"))):
        out = Path("subtitles" if set(formats) <= set(SUBTITLES) else "transcripts")
        log.info("That takes several files, so they go to %s/. --out chooses the folder.", out)
    return out, _targets_in(paths, formats, out) if out else [(path, {formats[0]: None}) for path in paths]


def _targets_in(recordings: list[Path], formats: list[str], folder: Path) -> list[tuple[Path, Targets]]:
    """The files that are yet to be written. One that exists is kept, since someone may have corrected it."""
    wanted, kept = [], []
    for recording, stem in _stems(recordings).items():
        paths = {name: folder / f"{stem}.{'TextGrid' if name == 'textgrid' else name}" for name in formats}
        kept += [path for path in paths.values() if path.exists()]
        if missing := {name: path for name, path in paths.items() if not path.is_file()}:
            wanted.append((recording, Targets(missing)))
        for path in missing.values():
            check_writable(path)
    if kept:
        count = plural(len(kept), "file")
        log.warning("Keeping %s that --out has already, such as %s. To redo one, remove it.", count, kept[0])
    return wanted


def _stems(recordings: list[Path]) -> dict[Path, Path]:
    """Each one's path below their common folder, less its ending. a.wav and a.mp3 keep theirs, so as not to collide."""
    given_as = {Path(os.path.abspath(path)): path for path in recordings}
    stems = {path: path.with_suffix("") for path in given_as}
    while True:  # since a.wav may then collide with a.wav.mp3
        counts = Counter(stems.values())
        if not (colliding := {path: path for path, stem in stems.items() if counts[stem] > 1 and stem != path}):
            break
        stems |= colliding
    root = os.path.commonpath([path.parent for path in stems])
    return {given_as[path]: stem.relative_to(root) for path, stem in stems.items()}


def from_decoded(result: Decoded, options: TranscribeOptions) -> Transcript:
    return Transcript(**vars(result), segments=cues(result.words, options.line_width, options.cue_seconds, result.text))


def from_aligned(lines: list[list[Word]], options: TranscribeOptions) -> Transcript:
    """`lines` are a known transcript's, as `timed_lines` gives them."""
    text = join_texts("".join(word.text for word in line).strip() for line in lines)
    segments = cues_of_lines(lines, options.line_width, options.cue_seconds)
    return Transcript(text, between_spaces(lines), segments=segments)


def formatted(
    result: Transcript, format: str, audio: Path, seconds: float, target: Path | None, options: TranscribeOptions
) -> str:
    if format == "json":
        fields = {name: value for name, value in asdict(result).items() if name != "error"}
        return json.dumps({"audio": str(audio), **fields}, ensure_ascii=False) + "\n"
    if format == "txt" and options.align:
        return "".join(f"{word.start:.2f}\t{word.end:.2f}\t{word.text}\n" for word in result.words)
    if format == "txt":
        return result.text + "\n"
    if format in SUBTITLES:
        return SUBTITLES[format](result.segments, options.line_width, options.cue_seconds, options.max_cps)
    rows, path = editable.rows_of(result.segments, result.words, seconds), os.path.abspath(audio)
    path = path_from(target, path) if target else path
    if format == "csv":
        return editable.as_csv(rows, path, options.source_columns)
    if format == "eaf":
        return editable.as_eaf(rows, result.words, audio, path)
    return editable.as_textgrid(rows, result.words, seconds)
