"""Readers for recordings whose transcripts are in files beside them.

First comes how such a file is found; then a plain folder, LibriSpeech, Kaldi, and a WebDataset tar.
"""

import json
import os
import re
import tarfile
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path, PurePosixPath

from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats import annotations
from minasr.data.formats.rows import chosen_channels, parse_seconds, resolve_audio, role_of, row_to_clip, scalars
from minasr.data.formats.textfile import encoding_of, numbered_lines, without_timestamps
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import log, plural


def walk(folder: Path, skip: Container[str] = ()) -> list[Path]:
    """Every file below a folder, once and in a fixed order, without hidden ones such as macOS's `._a.wav`."""

    def unreadable(error: OSError) -> None:
        log.warning("%s cannot be read (%s), so what it holds is left out.", error.filename, error.strerror)

    found: dict[tuple[str, str], Path] = {}  # by (the file that a link leads to, the link's own suffix)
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


def transcript_of(recording: Path, suffixes: tuple[str, ...]) -> Path | None:
    """The file of the same name with the first of these endings that there is."""
    beside = files_named_as(recording) if recording.parent.is_dir() else []
    for suffix in suffixes:
        if (exact := recording.with_name(recording.stem + suffix)).is_file():
            return exact
        wanted = {folded_name(name + suffix) for name in (recording.stem, recording.name)}
        if found := next((file for file, _ in beside if folded_name(file.name) in wanted), None):
            return found
    return None


def files_named_as(path: Path, exactly: bool = False) -> list[tuple[Path, str]]:
    """For talk.mp4: each other file beside it whose name starts with "talk.", and what stands before its ending.

    That is "" for talk.srt and talk.mp4.srt, and "en.sdh" for talk.en.sdh.srt. `exactly` leaves only those with "".
    """
    stem, own_ending, status = folded_name(path.stem), folded_name(path.suffix), os.stat(path.parent)
    listing, found = _listing(path.parent.absolute(), (status.st_mtime_ns, status.st_size)), []
    for name in listing.get(stem, ()):
        middle = os.path.splitext(folded_name(name))[0][len(stem) :]
        if name != path.name:
            found.append((path.with_name(name), f"{middle}.".removeprefix(f"{own_ending}.").strip(".")))
    # Where two recordings differ only in case, each takes its own.
    found.sort(key=lambda pair: not pair[0].name.startswith(path.stem))
    return [(file, middle) for file, middle in found if not (exactly and middle)]


@lru_cache(maxsize=8)
def _listing(folder: Path, version: tuple[int, int]) -> dict[str, list[str]]:
    """An index of a folder's names: talk.en.srt is under "talk" and "talk.en". A new `version` renews the cache."""
    names: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):
        plain = folded_name(name)
        for dot in re.finditer(r"(?<=.)\.", plain):
            names.setdefault(plain[: dot.start()], []).append(name)
    return names


def folded_name(name: str) -> str:
    """Case and Unicode form change when files move between systems, so neither tells two names apart."""
    return unicodedata.normalize("NFC", name).casefold()


def with_dot(suffix: str) -> str:
    """--text-suffix may be given as "mb" or ".mb"."""
    return suffix if suffix.startswith((".", "_", "-")) else f".{suffix}"


def read_transcript(path: Path, options: ReadOptions) -> str:
    lines = [line for _, line in numbered_lines(path, options.encoding) if line.strip()]
    spoken, times = without_timestamps(lines)
    if times and any(map(str.strip, spoken)):  # a transcript that is only "10:30" is speech
        log.info("%s: leaving out %s, such as %r.", path, plural(len(times), "timestamp"), times[0])
        lines = spoken
    return " ".join(" ".join(lines).split())


def read_audio_files(folder: Path, options: ReadOptions) -> list[Clip]:
    """Every recording below a folder. One without a transcript gets empty text, which data/checks.py reports."""
    files, clips = walk(folder), list[Clip]()
    recordings = [path for path in files if path.suffix.lower() in AUDIO_SUFFIXES]
    if not options.needs_text:
        return [Clip(str(audio)) for audio in recordings]
    # These come first, since an ELAN file may link to a recording of another name.
    annotated = [path for path in files if path.suffix.lower() in annotations.SUFFIXES and not options.text_suffix]
    for path in annotated:
        if path.suffix.lower() == ".textgrid" and transcript_of(path, (".eaf",)):
            log.info("Reading the ELAN file beside %s, and not that.", path)
        else:
            clips += read_annotated(path, options)
    suffixes = (with_dot(options.text_suffix),) if options.text_suffix else (".eaf", ".TextGrid", ".txt")
    transcripts = {audio: transcript_of(audio, suffixes) for audio in recordings}
    used = {*annotated, *(clip.audio for clip in clips)}
    for audio, transcript in transcripts.items():
        if transcript in used or os.path.abspath(audio) in used:
            continue
        if transcript and annotations.has_intervals(transcript, options.encoding):
            clips += read_annotated(transcript, options, audio)
        else:
            clips.append(Clip(str(audio), read_transcript(transcript, options) if transcript else ""))
    if not annotated and not any(transcripts.values()):
        beside = Counter(file.suffix for audio in recordings[:200] for file, _ in files_named_as(audio))
        others = [each for each, _ in beside.most_common() if each.lower() not in (*AUDIO_SUFFIXES, ".srt", ".vtt")]
        cure = f"Add a table with audio and text columns, or a {suffixes[-1]} file beside each recording."
        cure = f"If the {others[0]} files are those, use --text-suffix {others[0]}." if others else cure
        raise UserError(
            f"{folder} has no transcripts. {cure} "
            "For long recordings, subtitles, or no text at all, run `minasr prepare` first."
        )
    return clips


def read_annotated(path: Path, options: ReadOptions, recording: Path | None = None) -> Iterator[Clip]:
    """An ELAN file or a TextGrid: a clip for each interval."""
    intervals = annotations.read_intervals(path, options.tier, options.encoding) if options.needs_text else []
    audio = os.path.abspath(recording or (_recording_of(path) if options.needs_audio else path.with_suffix("")))
    if not options.needs_text:  # the whole recording, since the untranscribed parts are wanted too
        yield Clip(audio, source=str(path), line=1)
    elif not intervals:
        log.warning("%s has no interval with text, so none of its recording is used.", path)
    for number, (start, end, text, speaker) in enumerate(intervals, 1):
        yield Clip(audio, text, end - start, start, end, speaker, None, str(path), number)


def _recording_of(path: Path) -> Path:
    beside = [file for file, _ in files_named_as(path, exactly=True) if file.suffix.lower() in AUDIO_SUFFIXES]
    found = [file for file in (*annotations.linked_recordings(path), *beside, path.with_suffix("")) if file.is_file()]
    if not found:
        raise UserError(f"{path} has no recording. Put it in the same folder, as {path.stem}.wav or the like.")
    return min(found, key=lambda file: file.suffix.lower() != ".wav")  # a video's sound is often saved beside it


def read_recording(path: Path, options: ReadOptions) -> list[Clip]:
    if options.needs_text:
        raise UserError(f"{path} is a recording, not a corpus. List it in a table, or run `minasr prepare` on it.")
    return [Clip(str(path.absolute()))]


def read_librispeech(listing: Path, options: ReadOptions) -> Iterator[Clip]:
    """A .trans.txt, whose lines are "SPEAKER-CHAPTER-UTTERANCE text"."""
    for name, (line, text) in _keyed_lines(listing, options).items():
        choices = [listing.absolute().parent / (name + suffix) for suffix in (".flac", ".wav")]
        audio = next(filter(Path.exists, choices), choices[0])
        yield Clip(str(audio), text, speaker=name.split("-")[0], source=str(listing), line=line)


def read_kaldi(wav_scp: Path, options: ReadOptions) -> Iterator[Clip]:
    """A wav.scp with `text` beside it, and perhaps `segments` and `utt2spk`."""
    folder, recordings = wav_scp.parent, _keyed_lines(wav_scp, options)
    for line, entry in recordings.values():
        if entry.endswith("|"):
            raise UserError(f"{wav_scp}, line {line}: a piped command, which minasr never runs. Give the file's path.")
    segments = _keyed_lines(folder / "segments", options) if (folder / "segments").exists() else {}
    speakers = _keyed_lines(folder / "utt2spk", options) if (folder / "utt2spk").exists() else {}
    texts = _keyed_lines(folder / "text", options) if options.needs_text else {}
    utterances, listing = (segments, folder / "segments") if segments else (recordings, wav_scp)
    for name, (line, _) in texts.items():
        if name not in utterances:
            raise UserError(f"{folder / 'text'}, line {line}: {name} is not in {listing.name}. Add it there.")
    # Kaldi's paths start from the recipe's folder, which is usually two above data/train.
    roots = [str(root) for root in (folder.absolute(), Path.cwd(), *folder.absolute().parents[:2])]
    for name, (line, entry) in utterances.items():
        try:
            recording, first, last, *channel = entry.split() if segments else (name, "0", "-1")
            end = None if re.fullmatch(r"-1(\.0*)?", last) else parse_seconds(last)  # -1 is the recording's end
            start, audio = parse_seconds(first) or 0.0, resolve_audio(recordings[recording][1], roots)
            if end is not None and end <= start:
                raise ValueError
        except (ValueError, KeyError):
            raise UserError(
                f"{listing}, line {line}: expected an utterance, a recording from wav.scp, a start and a later end."
            ) from None
        text, speaker = texts.get(name, (0, ""))[1], speakers.get(name, (0, None))[1]
        clip = Clip(audio, text, end and end - start, start, end, speaker, source=str(listing), line=line)
        yield clip._replace(channels=chosen_channels({"channel": channel[0]})) if channel else clip


def _keyed_lines(path: Path, options: ReadOptions) -> dict[str, tuple[int, str]]:
    """Lines of "KEY the rest" -> {key: (line number, the rest)}."""
    entries: dict[str, tuple[int, str]] = {}
    for number, line in numbered_lines(path, options.encoding):
        if fields := line.split(maxsplit=1):
            if fields[0] in entries:
                raise UserError(f"{path}, line {number}: {fields[0]} appears twice. Remove one.")
            entries[fields[0]] = number, "".join(fields[1:]).strip()
    return entries


def read_webdataset(path: Path, options: ReadOptions) -> Iterator[Clip]:
    """A tar of `KEY.flac`, each next to its `KEY.txt` or `KEY.json`. Nothing is unpacked."""
    try:
        with open(path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            members = (each for each in tar if each.isfile() and not PurePosixPath(each.name).name.startswith("."))
            by_key = groupby(members, lambda member: re.sub(r"\.[^/]*$", "", member.name))  # up to the first dot
            for number, (key, own) in enumerate(by_key, 1):
                by_suffix = {member.name[len(key) :].lower(): member for member in own}
                yield from _read_sample(path, tar, by_suffix, number, options)
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a cut for the end
                raise tarfile.ReadError("its end is missing")
    except (tarfile.TarError, OSError) as error:
        raise UserError(f"The shard {path} cannot be read ({error}). If it is cut off, copy it again.") from None


def _read_sample(
    path: Path, tar: tarfile.TarFile, by_suffix: dict[str, tarfile.TarInfo], number: int, options: ReadOptions
) -> Iterator[Clip]:
    """The clip that one key's files make. A README or the like makes none."""

    def text_of(suffix: str) -> str:
        data = file.read() if (file := tar.extractfile(by_suffix[suffix])) else b""
        return data.decode(encoding_of(data, options.encoding))

    text_suffix = with_dot(options.text_suffix or ".txt").lower()
    sounds = [member for suffix, member in by_suffix.items() if "." + suffix.rpartition(".")[2] in AUDIO_SUFFIXES]
    if not sounds and text_suffix not in by_suffix:
        return
    name = next(iter(by_suffix.values())).name
    if len(sounds) != 1:
        raise UserError(
            f"{path} has {plural(len(sounds), 'recording')} beside {name}. A clip's files must follow one another, "
            "and have one name before their endings: make the shard with `tar --sort=name`."
        )
    try:
        row = scalars(dict(json.loads(text_of(".json")))) if ".json" in by_suffix else {}
        text = " ".join(text_of(text_suffix).split()) if text_suffix in by_suffix else None
    except (ValueError, TypeError, LookupError) as error:
        raise UserError(f"{path}: the text beside {name} cannot be read ({error}). Check --encoding.") from None
    row = {key: cell for key, cell in row.items() if role_of(key, options) != "audio"}
    if not any(role_of(key, options) == "text" for key in row) or (text is not None and not options.text_column):
        row[options.text_column or "text"] = text  # an empty one is named by the checks
    clip = row_to_clip(row | {options.audio_column or "audio": str(path.absolute())}, str(path), number, [""], options)
    yield clip._replace(embedded=(sounds[0].name, sounds[0].offset_data, sounds[0].size))
