"""From what the user typed to a corpus: find the split, the files that list its clips, and the reader of each."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from minasr.core.text import basic
from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES, AudioError, header_seconds
from minasr.data.corpus import Corpus
from minasr.data.formats import Findings, Unused, annotations, folders, tables
from minasr.data.formats.rows import are_rows, read_rows
from minasr.data.formats.textfile import ascii_head, file_bytes, format_suffix, looks_like_json, read_text
from minasr.files import is_stream
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.text.normalizers import join_texts
from minasr.utils import log, quiet

Sources = str | os.PathLike | Sequence[str | os.PathLike]
Reader = Callable[[Path, ReadOptions], Iterable[Clip | Unused]]

# A file's name, or its ending -> its reader. A folder is read through such files: see `_manifests_in`.
FILE_READERS: dict[str, Reader] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), tables.read_json_lines),
    **dict.fromkeys((".csv", ".tsv", ".tab"), tables.read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), tables.read_workbook),
    **dict.fromkeys((".parquet", ".arrow"), tables.read_arrow),
    **dict.fromkeys((".eaf", ".textgrid"), folders.read_annotated),
    ".stm": annotations.read_stm,
    ".tar": folders.read_webdataset,
    ".trans.txt": folders.read_librispeech,
    "wav.scp": folders.read_kaldi,
    "state.json": tables.read_saved_dataset,
}
MAX_SHARDS = 1_000_000  # that a brace pattern may stand for
SHARD_SUFFIXES = (".tar", ".parquet", ".arrow")
WHOLE_FOLDER = ("wav.scp", "state.json", "metadata.csv", "metadata.jsonl")  # each lists all of its folder's clips
UNSCORED = "ignore_time_segment_in_scoring"  # NIST's text for a stretch that has no reference
VALID_SPLITS = ("valid", "validation", "dev", "val")
# The splits that each use of a corpus takes, in order of preference, when none is named.
DEFAULT_SPLITS = {"train": ("train", "validated"), "valid": VALID_SPLITS, "test": ("test", *VALID_SPLITS)}
_SPLIT_NAME = re.compile(r"(train|test|valid|validation|validated|dev|val)([-_.].*)?", re.IGNORECASE)


def open_corpus(sources: Sources | Any, use: str, options: ReadOptions) -> Corpus:
    """One corpus from one or more sources, or from rows in memory. `use` is "train", "valid" or "test"."""
    if isinstance(sources, Sized) and not len(sources):
        raise UserError(f"The {use} data is empty. Give a corpus, or rows.")
    if isinstance(sources, Corpus):
        return sources
    if are_rows(sources):
        return Corpus(_cleaned(read_rows(sources, f"the {use} data", options), f"the {use} data", options))
    return Corpus(
        clip._replace(corpus=number) if number else clip
        for number, source in enumerate(as_list(sources))
        for clip in _cleaned(_read_source(source, use, options), source, options)
    )


def as_list(sources: Sources | None) -> list[str]:
    if isinstance(sources, str | os.PathLike):
        return [os.fspath(sources)]
    return [os.fspath(source) for source in sources or ()]


def parse_source(source: str) -> tuple[str, str | None]:
    """ "corpus:dev" -> ("corpus", "dev"). A path that exists is never split, so colons in names are safe."""
    source = os.path.expanduser(source)
    location, _, split = source.rpartition(":")
    is_drive = os.path.splitdrive(source)[0] == f"{location}:"
    if os.path.exists(source) or not location or is_drive or re.search(r"[/\\]", split):
        return source, None
    return location, split


def is_local(source: str) -> bool:
    """Whether it names something on this machine. If not, it may be a name on the hub."""
    location, _ = parse_source(source)
    return os.path.exists(location) or os.path.exists(expand_braces(location)[0])


def absolute_source(source: str) -> str:
    location, split = parse_source(source)
    return (os.path.abspath(location) if is_local(source) else location) + (f":{split}" if split else "")


def expand_braces(pattern: str) -> list[str]:
    """ "a-{08..10}.tar" -> a-08.tar, a-09.tar and a-10.tar; and "{a,b}.tar" -> a.tar and b.tar."""
    # Split at the braces: each second part was inside a pair of them.
    parts = re.split(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*,[^{}]*)}", pattern)
    choices, count = [], 1
    for at, part in enumerate(parts):
        if at % 2 == 0 or "," in part:
            choices.append(part.split(",") if at % 2 else [part])
        else:
            first, last = part.split("..")
            numbers = range(int(first), int(last) + 1)[: MAX_SHARDS + 1]
            choices.append([str(number).zfill(len(first)) for number in numbers])
        if not 0 < (count := count * len(choices[-1])) <= MAX_SHARDS:
            raise UserError(f"{pattern} must stand for 1 to {MAX_SHARDS:,} files. Check its ranges.")
    return list(map("".join, product(*choices)))


def _read_source(source: str, use: str, options: ReadOptions) -> Findings:
    for path in _locate(source, use):
        yield from _read_folder(path, options) if path.is_dir() else _reader_of(path, options)(path, options)


def _locate(source: str, use: str) -> list[Path]:
    """The files or folders that a path, a brace pattern or a dataset's name on the hub stands for."""
    if not source:  # as from a shell variable that is not set. It would mean the current folder.
        raise UserError("A path is empty. Name a corpus.")
    location, split = parse_source(source)
    path, choose_split = Path(location), partial(_choose_split, location, split, use)
    if path.exists():
        splits = find_splits(path) if path.is_dir() and (split or _has_splits(path)) else {}
        return splits[choose_split(sorted(splits))] if splits or split else [path]
    if (shards := expand_braces(location)) != [location]:
        return [path for shard in shards for path in _locate(shard, use)]
    is_path = format_suffix(path) in FILE_READERS or os.path.isdir(location.partition("/")[0])
    if location.startswith("hf:") or (re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", location) and not is_path):
        return tables.download_dataset(*parse_source(location.removeprefix("hf:")), choose_split)
    raise UserError(f"{location} does not exist (looked from {Path.cwd()}). Check the path.")


def _choose_split(location: str, asked: str | None, use: str, names: list[str]) -> str:
    for name in [asked] if asked else [*DEFAULT_SPLITS[use], *(names if len(names) == 1 else ())]:
        if name in names:
            log.info("Using the %r split of %s.", name, location)
            return name
    cure = f"It has: {', '.join(names)}. Name one, as in {location}:{names[0]}" if names else f"Leave out ':{asked}'."
    raise UserError(f"{location} has no split named {asked or use!r}. {cure}")


def own_validation_split(source: str) -> str | None:
    """The validation split that comes with a folder, if it was given whole and has one."""
    splits = find_splits(Path(source)) if os.path.isdir(source) and _has_splits(Path(source)) else {}
    return next((f"{source}:{name}" for name in VALID_SPLITS if name in splits and "train" in splits), None)


def find_splits(folder: Path) -> dict[str, list[Path]]:
    """Split name -> the table, shards or subfolder of that name."""
    if any((folder / name).exists() for name in WHOLE_FOLDER):
        return {}
    splits = defaultdict(list)
    for table in _tables_in(folder):
        numbering = r"[-_.]?\d+$" if table.suffix in (".tar", ".parquet") else "$"
        splits[re.sub(rf"-\d+-of-\d+.*|{numbering}", "", _stem(table))].append(table)
    for name, paths in splits.items():
        if len({path.suffix for path in paths}) > 1:
            raise UserError(f"{folder} has {name} as {' and '.join(path.name for path in paths)}. Name the file.")
    any_name = (folder / "dataset_dict.json").exists()
    named = (child for child in folder.iterdir() if any_name or _SPLIT_NAME.fullmatch(child.name))
    return {child.name: [child] for child in named if child.is_dir()} | splits


def _has_splits(folder: Path) -> bool:
    """A lone table such as calls.csv is not a split, nor is a subfolder "test" that has other recordings beside it."""
    splits = find_splits(folder)
    if table_names := [name for name, paths in splits.items() if paths[0].is_file()]:
        return len(table_names) > 1 or bool(_SPLIT_NAME.fullmatch(table_names[0]))
    return bool(splits) and not any(file.suffix.lower() in AUDIO_SUFFIXES for file in _files_in(folder, splits))


def _files_in(folder: Path, skip: Container[str] = ()) -> list[Path]:
    with quiet():  # the reader that is chosen says what it leaves out
        return folders.walk(folder, skip)


def _stem(table: Path) -> str:
    return Path(table.name.removesuffix(".gz")).stem


def _has_standard_name(table: Path) -> bool:
    return bool(_SPLIT_NAME.fullmatch(_stem(table))) or _stem(table) == "metadata"


def _lists_clips(path: Path) -> bool:
    """Folders also hold lists of speakers and settings. A table of clips has a standard name, or names recordings."""
    if path.name.startswith((".", "~$")) or path.name == "unusable.jsonl" or not path.is_file():
        return False
    if FILE_READERS.get(format_suffix(path)) not in (tables.read_json_lines, tables.read_delimited):
        return format_suffix(path) in SHARD_SUFFIXES
    return _has_standard_name(path) or bool(tables.AUDIO_NAME.search(ascii_head(file_bytes(path))))


def _is_from_transcribe(table: Path) -> bool:
    """Whether it is one recording's CSV file, or the JSON beside a transcript that may have been corrected."""
    has_intervals = any(file.suffix.lower() in annotations.SUFFIXES for file, _ in folders.files_named_as(table, True))
    return tables.is_transcript(table.with_suffix(".csv")) or (table.suffix == ".json" and has_intervals)


def _tables_in(folder: Path) -> list[Path]:
    """Its tables of clips. There are none if each is only what `transcribe --out` wrote of one recording."""
    try:
        found = sorted(filter(_lists_clips, folder.iterdir()))
        if any(_has_standard_name(table) or not _is_from_transcribe(table) for table in found):
            return found
        return sorted(folder.glob("data/*.parquet"))
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from None


def has_manifest(folder: Path, options: ReadOptions) -> bool:
    """Whether a folder's labels are listed in some file, or divided into splits."""
    files = _files_in(folder)
    has_clips = any(file.suffix.lower() in {*AUDIO_SUFFIXES, *FILE_READERS} or file.name == "wav.scp" for file in files)
    is_listed = _has_splits(folder) or _manifests_in(folder, options) or any(map(tables.is_transcript, files))
    return has_clips and bool(is_listed)


def _manifests_in(folder: Path, options: ReadOptions) -> list[Path]:
    """The files that list a folder's clips, of the first kind here that it has."""
    if found := [folder / name for name in ("wav.scp", "state.json") if (folder / name).exists()]:
        return found[:1]
    # --text-suffix and --tier say to read such files in place of a table. They may be meant for another folder.
    endings = (folders.with_dot(options.text_suffix).lower(),) if options.text_suffix else annotations.SUFFIXES
    files = _files_in(folder) if options.text_suffix or options.tier else []
    if not any(file.name.lower().endswith(endings) for file in files) and (found := _tables_in(folder)):
        return [table for table in found if table.stem == "metadata"][:1] or found
    files = files or _files_in(folder)
    for ending in (".trans.txt", ".stm") if options.needs_text else (".trans.txt",):
        if found := [file for file in files if file.name.lower().endswith(ending)]:
            return found
    # A workbook is often someone's copy of the transcripts, so it is used only where there are no others.
    has_transcripts = any(file.suffix.lower() in (".txt", *annotations.SUFFIXES) for file in files)
    workbooks = sorted(folder.glob("[!~.]*.xlsx")) if options.needs_text and not has_transcripts else []
    if len(workbooks) > 1:
        raise UserError(f"{folder} has the workbooks {', '.join(path.name for path in workbooks)}. Name those to read.")
    return workbooks


def _read_folder(folder: Path, options: ReadOptions) -> Findings:
    if not (manifests := _manifests_in(folder, options)):
        transcripts = f", and the {options.text_suffix or 'transcript'} files beside them" if options.needs_text else ""
        log.info("Reading the recordings in %s%s.", folder, transcripts)
        return folders.read_audio_files(folder, options)
    first, reader = manifests[0], _reader_of(manifests[0], options)
    log.info("Reading %s%s.", first, f" and {len(manifests) - 1} more" if len(manifests) > 1 else "")
    if options.needs_text and _lists_clips(first) and not _has_standard_name(first) and len(manifests) == 1:
        return _checked_against_transcripts(first, reader(first, options), options)
    return chain.from_iterable(_reader_of(manifest, options)(manifest, options) for manifest in manifests)


def _checked_against_transcripts(table: Path, findings: Iterable[Clip | Unused], options: ReadOptions) -> Findings:
    """A table that happens to lie in a folder, such as a saved output of `transcribe`, may not be its corpus."""
    recordings = (file for file in _files_in(table.parent) if file.suffix.lower() in AUDIO_SUFFIXES)
    beside = {os.path.realpath(file): text for file in recordings if (text := folders.transcript_of(file, (".txt",)))}
    texts = defaultdict(list)  # a recording's rows may be its segments
    for each in findings:
        if beside and isinstance(each, Clip):
            texts[os.path.realpath(each.audio)].append(each.text)
        yield each
    for audio, transcript in beside.items():
        if audio not in texts:
            yield Unused(str(transcript), f"{table.name} is read in its place, and does not list its recording")
        elif basic(folders.read_transcript(transcript, options)) != basic(join_texts(texts[audio])):
            cure = "To use the table, name it in place of the folder. To use the .txt files, move the table away"
            yield Unused(str(transcript), f"it and {table.name} give different transcripts", cure)


def _reader_of(path: Path, options: ReadOptions) -> Reader:
    if path.suffix.lower() in AUDIO_SUFFIXES:
        return folders.read_recording
    if path.suffix == ".tgz" or (path.suffix == ".gz" and format_suffix(path) in SHARD_SUFFIXES):
        raise UserError(f"{path} is compressed whole, so no clip in it can be reached. Run gunzip on it, or unpack it.")
    for key in (path.name, "".join(path.suffixes[-2:]), format_suffix(path)):
        if key in FILE_READERS:
            return FILE_READERS[key]
    if annotations.has_intervals(path, options.encoding):
        return folders.read_annotated
    # A pipe has no suffix to go by, and a table may be called .txt.
    return tables.read_json_lines if looks_like_json(read_text(path, options.encoding)) else tables.read_delimited


def is_plain_text(path: Path) -> bool:
    """Whether it is a file or a pipe whose suffix is that of no corpus format."""
    return (path.is_file() or is_stream(path)) and format_suffix(path) not in FILE_READERS


def _cleaned(findings: Findings, source: str, options: ReadOptions) -> Iterator[Clip]:
    """The clips, without their times if they are cut already."""
    rest = accounted(findings)
    if not (first := list(islice(rest, 1000))):
        raise UserError(f"{source} has no clips in it. docs/data.md shows what a corpus looks like.")
    if options.precut or (options.precut is None and _is_precut(first, source)):
        return (clip._replace(start=0.0, end=None) for clip in chain(first, rest))
    return chain(first, rest)


def accounted(findings: Iterable[Clip | Unused]) -> Iterator[Clip]:
    """The clips that a reader found. What it did not use is counted and named, and refused if it could be data."""
    unused = defaultdict(list)
    for each in findings:
        if isinstance(each, Unused) and each.cure:
            raise UserError(f"{each.where}: {each.why}. {each.cure}.")
        if isinstance(each, Unused):
            unused[each.why].append(each.where)
        elif each.text.lower() == UNSCORED:
            unused[f"its text is {UNSCORED}"].append(each.where)
        else:
            yield each
    for why, (first, *others) in unused.items():
        log.warning("Leaving out %s%s: %s.", first, f" and {len(others):,} more like it" if others else "", why)


def _is_precut(clips: list[Clip], source: str) -> bool:
    """GigaSpeech, AMI and MLS keep the times at which each clip lay in its source. Cutting again would lose words.

    Such a clip's file is as long as its row, and so too short to hold a row that starts later than 0.
    """
    late = [clip for clip in clips if clip.start > 0.1 and clip.end]
    if len({(clip.audio, clip.embedded) for clip in late}) < 0.9 * len(late):  # rows share their recordings
        return False
    exact = roughly = tried = 0  # of about 32 files: how many are as long as their rows
    for clip in late[:: len(late) // 32 + 1]:
        with suppress(AudioError):  # the checks name it later
            seconds, span = header_seconds(clip._replace(start=0.0, end=None)), (clip.end or 0) - clip.start
            exact += abs(seconds - span) < 0.1
            roughly += abs(seconds - span) < max(1.0, span / 2) and clip.start + span > seconds + 0.5
            tried += 1
    if 2 * exact > tried:
        log.info("The clips of %s are cut already, so their start and end times are not applied.", source)
    elif 2 * roughly > tried:
        raise UserError(
            f"The rows of {source} end after their audio does. If the clips are cut already, and the times refer to "
            "longer recordings, use --precut. To cut by these times all the same, use --no-precut."
        )
    return 2 * exact > tried


def sample_folder() -> Path:
    """The bundled sample: inside the package in a wheel, and in data/ in a checkout."""
    package = Path(__file__).parents[2]
    return package / "sample" if (package / "sample").is_dir() else package.parent / "data" / "sample"
