"""`minasr transcribe`: which file each recording's transcript goes to, and its text in each format."""

import json
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from minasr.align import editable
from minasr.align.passages import between_spaces
from minasr.align.subtitles import cues, cues_of_lines, srt, vtt
from minasr.core.types import UserError
from minasr.decoding.recognizer import Transcript
from minasr.decoding.recordings import audio_files
from minasr.files import Journal, check_writable, checksum, path_from, with_ending
from minasr.options import FORMATS, TranscribeOptions
from minasr.records import Decoded, Word
from minasr.text.normalizers import join_texts
from minasr.utils import digest, log, plural, require

SUBTITLES = {"srt": srt, "vtt": vtt}
NAME_THEIR_RECORDING = ("json", "csv", "eaf")
JOURNAL = ".transcribe.progress"  # in the output folder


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


def recordings_of(options: TranscribeOptions) -> list[Path]:
    """Their paths begin as the user's do, so that a relative one stays relative."""
    if options.audio == ["-"]:
        return [Path("stdin")]
    paths = [
        Path(given, file.absolute().relative_to(Path(given).absolute()))
        for given in options.audio
        for file in audio_files([given])
    ]
    if len(paths) > 1 and (options.align or options.retime):
        raise UserError("--align and --retime take one recording, the one that the text belongs to.")
    if len(paths) == 1 and not paths[0].is_file():
        raise UserError(f"{paths[0]} does not exist. Check the path.")
    return paths


def folder_for(options: TranscribeOptions, formats: list[str], recordings: list[Path]) -> Path | None:
    """None is standard output."""
    if options.out or (len(formats) == 1 and (len(recordings) == 1 or formats[0] in ("txt", "json", "csv"))):
        return options.out
    out = Path("subtitles" if set(formats) <= set(SUBTITLES) else "transcripts")
    log.info("That takes several files, so they go to %s/. --out chooses the folder.", out)
    return out


class Output(NamedTuple):
    """A file in the output folder, as the journal records it."""

    file: str  # its path below the folder
    stem: str  # that path without its ending, which all of a recording's formats share
    audio: str  # the recording's path from the folder
    sound: str | None  # a hash of the recording's bytes, channel and track; None for standard input
    settings: str  # a hash of all else that the content depends on


class OutputFolder:
    """Its journal says what each file was made from, so that none is stale and nobody's work is overwritten."""

    def __init__(self, path: Path, options: TranscribeOptions, settings: str) -> None:
        self.path, self.options, self.settings = path, options, settings
        self.journal = Journal(path / JOURNAL)
        self.latest = {entry["file"]: entry for entry in self.journal.entries}
        self.kept = self.written = self.refused = 0

    def plan(self, recordings: list[Path], formats: list[str]) -> dict[Path, dict[str, Output]]:
        """Each recording's formats that are yet to be written. A file that is in the way is logged as an error."""
        wanted: dict[Path, dict[str, Output]] = {}
        for recording, stem in self._stems(recordings).items():
            audio, sound = path_from(self.journal.path, recording), None
            if self.options.audio != ["-"] and recording.is_file() and os.access(recording, os.R_OK):
                sound = digest((checksum(recording), self.options.source_columns))
            for format in formats:
                file = with_ending(stem, ".TextGrid" if format == "textgrid" else f".{format}")
                settings = digest((self.settings, audio)) if format in NAME_THEIR_RECORDING else self.settings
                output = Output(file.as_posix(), stem.as_posix(), audio, sound, settings)
                try:
                    if self._is_finished(output):
                        self.kept += 1
                        continue
                except UserError as error:
                    self._refuse(error)
                    continue
                check_writable(self.path / file)
                wanted.setdefault(recording, {})[format] = output
        if self.kept:
            log.info("Keeping %s in %s, made earlier in the same way.", plural(self.kept, "file"), self.path)
        return wanted

    def _stems(self, recordings: list[Path]) -> dict[Path, Path]:
        """The name that each had before, or else its path below their common folder, less its ending."""
        owners = {entry["stem"]: entry["audio"] for entry in self.journal.entries}
        earlier = {audio: Path(stem) for stem, audio in owners.items()}
        by_audio = {path_from(self.journal.path, path): path for path in recordings}  # which lists each one once
        root = os.path.commonpath([os.path.abspath(path.parent) for path in recordings])
        new = {path: Path(os.path.relpath(path, root)) for audio, path in by_audio.items() if audio not in earlier}
        stems = {path: earlier.get(audio) or new[path].with_suffix("") for audio, path in by_audio.items()}
        while True:  # a.wav and a.mp3 keep their endings, and a.wav may then collide with a.wav.mp3
            counts = Counter(stems.values())
            colliding = {path: whole for path, whole in new.items() if counts[stems[path]] > 1 and stems[path] != whole}
            if not colliding:
                return stems
            stems |= colliding

    def _is_finished(self, output: Output) -> bool:
        """False if it may be written. Raises if the file that is there can be neither kept nor replaced."""
        path, cure = self.path / output.file, "Move it, or choose another --out."
        if path.is_file() and not path.stat().st_size and output.file not in self.latest:
            path.unlink()  # nobody's work is in it
        if not path.is_file():
            return False
        unedited = self.journal.wrote(path, output.file)
        if not (entry := unedited or self.latest.get(output.file)):
            raise UserError(f"{path} exists, and nothing records what it was made from. {cure}")
        if not output.sound or entry["sound"] != output.sound:
            earlier = os.path.normpath(self.path / entry["audio"])
            raise UserError(f"{path} is the transcript of other audio: {earlier}, as it was then. {cure}")
        if entry["settings"] == output.settings:
            return True
        if not unedited:
            raise UserError(f"{path} was made with another model, flags or path, and has been edited since. {cure}")
        if any(text and text.resolve() == path.resolve() for text in (self.options.align, self.options.retime)):
            raise UserError(f"{path} is an input, and would be overwritten. Choose another --out.")
        return False

    def write(self, output: Output, content: str | bytes) -> None:
        try:
            self.journal.write(self.path / output.file, content, **output._asdict())
            self.written += 1
        except UserError as error:  # something was saved there in the meantime
            self._refuse(error)

    def _refuse(self, error: UserError) -> None:
        log.error("%s", error)
        self.refused += 1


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
    """`target` is the file that it goes to. What is printed has no folder, so names its recording as the user did."""
    path = path_from(target, audio) if target and options.audio != ["-"] else audio.as_posix()
    if format == "json":
        fields = {name: value for name, value in asdict(result).items() if name != "error"}
        return json.dumps({"audio": path, **fields}, ensure_ascii=False) + "\n"
    if format == "txt" and options.align:
        return "".join(f"{word.start:.2f}\t{word.end:.2f}\t{word.text}\n" for word in result.words)
    if format == "txt":
        return result.text + "\n"
    if format in SUBTITLES:
        return SUBTITLES[format](result.segments, options.line_width, options.cue_seconds, options.max_cps)
    rows = editable.rows_of(result.segments, result.words, seconds)
    if format == "csv":
        return editable.as_csv(rows, path, options.source_columns)
    if format == "eaf":
        return editable.as_eaf(rows, result.words, audio, path, options.source_columns)
    return editable.as_textgrid(rows, result.words, seconds, options.source_columns)
