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
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats import Findings, Unused, annotations, tables
from minasr.data.formats.rows import chosen_channels, parse_seconds, resolve_audio, role_of, row_to_clip, scalars
from minasr.data.formats.textfile import as_text, numbered_lines, unpacked, without_timestamps
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import log, plural

_SYSTEM_FOLDERS = (".", "__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN")  # how their names start


def walk(folder: Path, skip: Container[str] = ()) -> list[Path]:
    """Every file below a folder, once and in a fixed order, without hidden ones such as macOS's `._a.wav`."""

    def unreadable(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions, or move it away.")

    found: dict[tuple[str, str], Path] = {}  # by (the file that a link leads to, the link's own suffix)
    visited, root, repeats = set(), folder.resolve(), 0
    for parent, folders, files in os.walk(folder.absolute(), onerror=unreadable, followlinks=True):
        visited.add(real_parent := os.path.realpath(parent))
        fresh = (name for name in folders if os.path.realpath(os.path.join(parent, name)) not in visited)
        folders[:] = sorted(name for name in fresh if not name.startswith(_SYSTEM_FOLDERS) and name not in skip)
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


def read_audio_files(folder: Path, options: ReadOptions) -> Findings:
    """Every recording below a folder. One without a transcript gets empty text, which data/checks.py reports."""
    files = walk(folder)
    recordings = [path for path in files if path.suffix.lower() in AUDIO_SUFFIXES]
    if not options.needs_text:
        yield from (Clip(str(audio)) for audio in recordings)
        return
    suffix = with_dot(options.text_suffix or ".txt")
    # These come first, since they may name a recording of another name, or in another folder.
    timed = [path for path in files if not options.text_suffix and _is_timed(path)]
    found = list(_read_timed(timed, options))
    yield from found
    used = {os.path.realpath(audio) for audio in {each.audio for each in found if isinstance(each, Clip)}}
    stems = {path.with_suffix("") for path in timed}
    others = [audio for audio in recordings if not timed or os.path.realpath(audio) not in used]
    transcripts = {audio: transcript_of(audio, (suffix,)) for audio in others if audio.with_suffix("") not in stems}
    taken = set(transcripts.values())
    strays = [path for path in files if path.name.lower().endswith(suffix.lower()) and path not in taken]
    if not timed and not any(taken):
        raise UserError(f"{folder} has no transcripts. {_advice(recordings, strays, suffix)}")
    for audio, transcript in transcripts.items():
        if transcript and annotations.has_intervals(transcript, options.encoding):
            yield from read_annotated(transcript, options, audio)
        else:
            yield Clip(str(audio), read_transcript(transcript, options) if transcript else "")
    if options.needs_audio:
        yield from (Unused(str(path), "no recording takes its text from it") for path in strays)


def _advice(recordings: list[Path], texts: list[Path], suffix: str) -> str:
    """What to do about a folder in which no recording has a transcript of its own name."""
    beside = Counter(file.suffix for audio in recordings[:200] for file, _ in files_named_as(audio))
    cure = f"Add a table with audio and text columns, or a {suffix} file beside each recording."
    if others := [each for each, _ in beside.most_common() if each.lower() not in (*AUDIO_SUFFIXES, ".srt", ".vtt")]:
        cure = f"If the {others[0]} files are those, use --text-suffix {others[0]}."
    elif 0 < len(texts) < len(recordings):
        return (
            f"{max(texts, key=os.path.getsize)} seems to hold the text of them all. Give that file in place of the "
            "folder, once each of its lines is a recording's path, a tab, and its text."
        )
    return f"{cure} For long recordings, subtitles, or no text at all, run `minasr prepare` first."


def _is_timed(path: Path) -> bool:
    return path.suffix.lower() in annotations.SUFFIXES or tables.is_transcript(path)


def _read_timed(paths: list[Path], options: ReadOptions) -> Findings:
    """`transcribe` can write a transcript in several formats. If they differ, the corrected one cannot be told."""
    first_of: dict[Path, tuple[Path, list[str]]] = {}  # by the path less its ending: the file that was used, its texts
    for path in sorted(paths, key=lambda path: (path.with_suffix(""), path.suffix.lower() != ".eaf")):
        found = list((tables.read_delimited if tables.is_transcript(path) else read_annotated)(path, options))
        texts = [each.text for each in found if isinstance(each, Clip)]
        first, first_texts = first_of.setdefault(path.with_suffix(""), (path, texts))
        if first == path:
            yield from found or [Unused(str(path), "it has no text")]
        elif texts != first_texts:
            yield Unused(str(path), f"{first.name} is another transcript of its recording", "Move one of them away")


def read_annotated(path: Path, options: ReadOptions, recording: Path | None = None) -> Findings:
    """An ELAN file or a TextGrid: a clip for each interval."""
    tiers = annotations.read_tiers(path, options.tier, options.encoding) if options.needs_text else {}
    audio = os.path.abspath(recording or (_recording_of(path) if options.needs_audio else path.with_suffix("")))
    intervals = [(each, annotations.source_columns(name)) for name, own in tiers.items() for each in own]
    if not options.needs_text:  # the whole recording, since the untranscribed parts are wanted too
        yield Clip(audio, source=str(path), line=1)
    for number, ((start, end, text, speaker), source) in enumerate(sorted(intervals, key=lambda pair: pair[0][:2]), 1):
        clip = Clip(audio, text, end - start, start, end, speaker, None, str(path), number)
        yield clip._replace(channels=chosen_channels(source), track=source.get("track"))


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


def read_kaldi(wav_scp: Path, options: ReadOptions) -> Findings:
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
            yield Unused(f"{folder / 'text'}, line {line}", f"{name} is not in {listing.name}", "Add it there")
    segmented = {word for _, entry in segments.values() for word in entry.split()[:1]}
    for name, (line, _) in recordings.items():
        if segments and name not in segmented:
            yield Unused(f"{wav_scp}, line {line}", "it has no segments")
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
        clip = clip._replace(columns={"id": name})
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


def read_webdataset(path: Path, options: ReadOptions) -> Findings:
    """A tar in which each `KEY.flac` has a `KEY.txt` or a `KEY.json`. Nothing is unpacked."""
    try:
        with open(path, "rb") as file:
            clips_before = 0
            for tar in _archives_in(file):
                for each in _read_samples(path, tar, clips_before, options):
                    clips_before += isinstance(each, Clip)
                    yield each
    except (tarfile.TarError, OSError) as error:
        raise UserError(f"The shard {path} cannot be read ({error}). If it is cut off, copy it again.") from None


def _archives_in(file: BinaryIO) -> Iterator[tarfile.TarFile]:
    """One, or several that `cat` has joined. Each ends with blocks of zeros."""
    zeros = bytes(tarfile.BLOCKSIZE)
    while True:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            tar.getmembers()
            file.seek(tar.offset)
            if file.read(len(zeros)) != zeros:  # tarfile takes a cut or a damaged header for the end
                raise tarfile.ReadError("its end is missing")
            yield tar
            file.seek(tar.offset)
        while (block := file.read(len(zeros))) == zeros:
            pass
        if not block.strip(b"\0"):
            return
        file.seek(-len(block), os.SEEK_CUR)


def _read_samples(path: Path, tar: tarfile.TarFile, clips_before: int, options: ReadOptions) -> Findings:
    """WebDataset's key ends at a name's first dot. Many keys have dots even so, and longer ones are tried first."""
    members: dict[str, tarfile.TarInfo] = {}
    for member in (each for each in tar if not each.isdir() and not PurePosixPath(each.name).name.startswith(".")):
        stem, suffix = os.path.splitext(member.name.removesuffix(".gz"))
        if not member.isfile() or members.setdefault(stem + suffix.lower(), member) is not member:
            again = "Make the shard again, with `tar --dereference --hard-dereference`"
            yield Unused(f"{path}, {member.name}", "it is a link, or its name comes twice", again)
    sounds = [name for name in members if os.path.splitext(name)[1] in AUDIO_SUFFIXES]
    sharing, used = Counter(map(_key_of, sounds)), set(sounds)

    def text_beside(sound: str, suffix: str) -> str | None:
        keys = sound, os.path.splitext(sound)[0], *([_key_of(sound)] if sharing[_key_of(sound)] == 1 else [])
        if not (name := next((key + suffix for key in keys if key + suffix in members), None)):
            return None
        used.add(name)
        data = file.read() if (file := tar.extractfile(members[name])) else b""
        return as_text(unpacked(data, f"{path}, {name}"), f"{path}, {name}", options.encoding)

    text_suffix = with_dot(options.text_suffix or ".txt").lower()
    for number, sound in enumerate(sounds, clips_before + 1):
        try:
            row = scalars(dict(json.loads(text_beside(sound, ".json") or "{}")))
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{path}: the JSON of {sound} cannot be read ({error}). Make the shard again.") from None
        text = text_beside(sound, text_suffix)
        row = {key: cell for key, cell in row.items() if role_of(key, options) != "audio"}
        if not any(role_of(key, options) == "text" for key in row) or (text is not None and not options.text_column):
            row[options.text_column or "text"] = " ".join((text or "").split())  # an empty one is named by the checks
        row[options.audio_column or "audio"] = str(path.absolute())
        member = members[sound]
        clip = row_to_clip(row, str(path), number, [""], options)
        yield clip._replace(embedded=(member.name, member.offset_data, member.size))
    for name in (name for name in members if name not in used):
        is_label = name.endswith(text_suffix) and not re.search(r"(?i)readme|licen[cs]e", name)
        cure = "Give it and its recording one name before their endings" if is_label else None
        yield Unused(f"{path}, {name}", "it is no recording's text or JSON", cure)


def _key_of(name: str) -> str:
    return re.sub(r"\.[^/]*$", "", name)
