"""Readers for corpora that are folders: Kaldi, LibriSpeech, and audio with or without `.txt` files beside it."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator
from functools import lru_cache
from pathlib import Path

from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats import annotations
from minasr.data.formats.columns import chosen_channels, parse_seconds, resolve_audio
from minasr.data.formats.textfile import numbered_lines, without_timestamps
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import log, plural


def walk(folder: Path, skip: Container[str] = ()) -> list[Path]:
    """Every file below a folder, once and in a fixed order, without hidden ones such as macOS's `._a.wav`."""

    def unreadable(error: OSError) -> None:
        log.warning("%s cannot be read (%s), so what it holds is left out.", error.filename, error.strerror)

    found: dict[tuple[str, str], Path] = {}  # by the file that a link leads to, and the kind that its name gives
    visited, root, repeats = set(), folder.resolve(), 0
    for parent, folders, files in os.walk(folder.absolute(), onerror=unreadable, followlinks=True):
        visited.add(real_parent := os.path.realpath(parent))
        fresh = (name for name in folders if os.path.realpath(os.path.join(parent, name)) not in visited)
        folders[:] = sorted(name for name in fresh if not name.startswith((".", "__MACOSX")) and name not in skip)
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
            real = os.path.realpath(path) if path.is_symlink() else os.path.join(real_parent, path.name)
            repeats += (repeated := (real, path.suffix) in found)
            if not repeated or real == str(root / path.relative_to(folder.absolute())):  # a file outranks its links
                found[real, path.suffix] = path
    if repeats:
        log.info("Leaving out %s in %s to files that are already listed.", plural(repeats, "link"), folder)
    return list(found.values())


def transcript_suffixes(options: ReadOptions) -> tuple[str, ...]:
    """In order of preference. A file with times outranks plain text."""
    return (with_point(options.text_suffix),) if options.text_suffix else (".eaf", ".TextGrid", ".txt")


def read_transcript(path: Path, options: ReadOptions) -> str:
    lines = [line for _, line in numbered_lines(path, options.encoding) if line.strip()]
    spoken, times = without_timestamps(lines)
    if times and any(map(str.strip, spoken)):  # a time with nothing else is what somebody says
        log.info("%s: leaving out %s, such as %r.", path, plural(len(times), "timestamp"), times[0])
        lines = spoken
    return " ".join(" ".join(lines).split())


def _keyed_lines(path: Path, options: ReadOptions) -> dict[str, tuple[int, str]]:
    """Lines of "KEY the rest" -> {key: (line number, the rest)}."""
    entries: dict[str, tuple[int, str]] = {}
    for number, line in numbered_lines(path, options.encoding):
        if fields := line.split(maxsplit=1):
            if fields[0] in entries:
                raise UserError(f"{path}, line {number}: {fields[0]} appears twice. Remove one.")
            entries[fields[0]] = number, "".join(fields[1:]).strip()
    return entries


def read_librispeech(folder: Path, options: ReadOptions) -> Iterator[Clip]:
    for listing in (path for path in walk(folder) if path.name.endswith(".trans.txt")):
        for name, (line, text) in _keyed_lines(listing, options).items():
            choices = [listing.parent / (name + suffix) for suffix in (".flac", ".wav")]
            audio = next(filter(Path.exists, choices), choices[0])
            yield Clip(str(audio), text, speaker=name.split("-")[0], source=str(listing), line=line)


def read_kaldi(folder: Path, options: ReadOptions) -> Iterator[Clip]:
    def optional(name: str) -> dict[str, tuple[int, str]]:
        return _keyed_lines(folder / name, options) if (folder / name).exists() else {}

    recordings, segments, speakers = optional("wav.scp"), optional("segments"), optional("utt2spk")
    for line, entry in recordings.values():
        if entry.endswith("|"):
            raise UserError(
                f"{folder / 'wav.scp'}, line {line}: a piped command, which minasr never runs. "
                "Put the audio file's path there instead."
            )
    texts = _keyed_lines(folder / "text", options) if options.needs_text else {}
    utterances = segments or recordings
    listing = folder / ("segments" if segments else "wav.scp")
    for name, (line, _) in texts.items():
        if name not in utterances:
            raise UserError(f"{folder / 'text'}, line {line}: {name} is not in {listing.name}. Add it there.")
    # Kaldi's paths start from the recipe's folder, which is usually two above data/train.
    roots = [str(root) for root in (folder.absolute(), Path.cwd(), *folder.absolute().parents[:2])]
    for name, (line, entry) in utterances.items():
        recording, start, end, channels = name, 0.0, None, []
        try:
            if segments:
                recording, first, last, *channel = entry.split()
                start, end = (
                    parse_seconds(first) or 0.0,
                    None if re.fullmatch(r"-1(\.0*)?", last) else parse_seconds(last),
                )
                channels = chosen_channels({"channel": channel[0]}) if channel else []
            if recording not in recordings or (end is not None and end <= start):
                raise ValueError
        except ValueError:
            raise UserError(
                f"{listing}, line {line}: expected an utterance, a recording from wav.scp, a start and a later end."
            ) from None
        audio, text = resolve_audio(recordings[recording][1], roots), texts.get(name, (0, ""))[1]
        speaker = speakers[name][1] if name in speakers else None
        yield Clip(
            audio, text, end and end - start, start, end, speaker, source=str(listing), line=line, channels=channels
        )


def read_audio_files(folder: Path, options: ReadOptions) -> Iterator[Clip]:
    """Every recording below a folder. One without a transcript gets empty text, and the check names it."""
    files, suffixes, used = walk(folder), transcript_suffixes(options), set()
    recordings = [path for path in files if path.suffix.lower() in AUDIO_SUFFIXES]
    found = {audio: transcript_of(audio, suffixes) if options.needs_text else None for audio in recordings}
    # An ELAN file may link to a recording of another name, and a video may have its sound beside it.
    is_wanted = options.needs_text and not options.text_suffix
    annotated = dict.fromkeys(path for path in files if is_wanted and path.suffix.lower() in annotations.SUFFIXES)
    for path in annotated:
        if path.suffix.lower() == ".textgrid" and transcript_of(path, (".eaf",)):
            log.info("Reading the ELAN file beside %s, and not that.", path)
            continue
        for clip in annotations.read_annotated(path, options):
            used.add(clip.audio)
            yield clip
    for audio, transcript in found.items():
        if transcript in annotated or os.path.abspath(audio) in used:
            continue
        if transcript and annotations.has_intervals(transcript, options.encoding):
            yield from annotations.read_annotated(transcript, options, audio)
        else:
            yield Clip(str(audio), read_transcript(transcript, options) if transcript else "")
    if options.needs_text and not annotated and not any(found.values()):
        others = Counter(file.suffix for audio in recordings[:200] for file, _ in files_named_as(audio))
        endings = [
            ending for ending, _ in others.most_common() if ending.lower() not in (*AUDIO_SUFFIXES, ".srt", ".vtt")
        ]
        cure = f"Add a table with audio and text columns, or a {suffixes[-1]} file beside each recording."
        cure = f"If the {endings[0]} files are those, use --text-suffix {endings[0]}." if endings else cure
        raise UserError(
            f"{folder} has no transcripts. {cure} "
            "For long recordings, subtitles, or no text at all, run `minasr prepare` first."
        )


# Find the files that belong to a recording by their names, as people and programs really name them.


def plain_name(name: str) -> str:
    """Case and Unicode form change when files move between systems, so neither tells two names apart."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=8)
def _listing(folder: Path, version: tuple[int, int]) -> dict[str, list[str]]:
    """Each name under every part of it that ends at a point. A folder is listed once, and not for each recording."""
    names: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):
        plain = plain_name(name)
        for point in re.finditer(r"(?<=.)\.", plain):
            names.setdefault(plain[: point.start()], []).append(name)
    return names


def files_named_as(path: Path, exactly: bool = False) -> list[tuple[Path, str]]:
    """For talk.mp4: each other file beside it whose name starts with "talk.", and what stands before its ending.

    That is "" for talk.srt and talk.mp4.srt, and "en.sdh" for talk.en.sdh.srt. `exactly` leaves only those with "".
    """
    stem, own_ending, status = plain_name(path.stem), plain_name(path.suffix), os.stat(path.parent)
    listing, found = _listing(path.parent.absolute(), (status.st_mtime_ns, status.st_size)), []
    for name in listing.get(stem, ()):
        middle = os.path.splitext(plain_name(name))[0][len(stem) :]
        if name != path.name:
            found.append((path.with_name(name), f"{middle}.".removeprefix(f"{own_ending}.").strip(".")))
    # Where two recordings differ only in case, each takes its own.
    found.sort(key=lambda pair: not pair[0].name.startswith(path.stem))
    return [(file, middle) for file, middle in found if not (exactly and middle)]


def transcript_of(recording: Path, suffixes: tuple[str, ...]) -> Path | None:
    """The file of the same name with the first of these endings that there is."""
    beside = files_named_as(recording) if recording.parent.is_dir() else []
    for suffix in suffixes:
        if (exact := recording.with_name(recording.stem + suffix)).is_file():
            return exact
        wanted = {plain_name(name + suffix) for name in (recording.stem, recording.name)}
        if found := next((file for file, _ in beside if plain_name(file.name) in wanted), None):
            return found
    return None


def with_point(suffix: str) -> str:
    """--text-suffix may be given as "mb" or ".mb"."""
    return suffix if suffix.startswith((".", "_", "-")) else f".{suffix}"
