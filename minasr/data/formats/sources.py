"""From what the user typed to a corpus: recognise the format, and find the split."""

import gzip
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

from minasr.core.text import basic
from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.corpus import Corpus
from minasr.data.formats import annotations, arrow, folders, tables, webdataset
from minasr.data.formats.folders import transcript_of
from minasr.data.formats.rows import are_rows, read_rows, with_right_times
from minasr.data.formats.textfile import NotTextError, format_suffix, numbered_lines
from minasr.files import is_stream
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import log, plural, quiet

Sources = str | os.PathLike | Sequence[str | os.PathLike]

FILE_READERS: dict[str, Callable[[Path, ReadOptions], Iterable[Clip]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), tables.read_json_lines),
    **dict.fromkeys((".csv", ".tsv", ".tab"), tables.read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), tables.read_workbook),
    **dict.fromkeys((".parquet", ".arrow"), arrow.read_table_file),
    **dict.fromkeys(annotations.SUFFIXES, annotations.read_annotated),
    ".stm": annotations.read_stm,
    ".tar": webdataset.read_tar,
}
READ = "JSON Lines, a JSON array, CSV, TSV, a workbook, Parquet, a WebDataset .tar, ELAN, TextGrid, STM or a folder"
UNSCORED = "ignore_time_segment_in_scoring"  # NIST's text for a stretch that has no reference
VALID_SPLITS = ("valid", "validation", "dev", "val")
# The splits that each use of a corpus takes, in order of preference, when none is named.
DEFAULT_SPLITS = {"train": ("train", "validated"), "valid": VALID_SPLITS, "test": ("test", *VALID_SPLITS)}
_SPLIT_NAME = re.compile(r"(train|test|valid|validation|validated|dev|val)([-_.].*)?", re.IGNORECASE)


def sample_folder() -> Path:
    """The bundled sample: inside the package in a wheel, and in data/ in a checkout."""
    package = Path(__file__).parents[2]
    return package / "sample" if (package / "sample").is_dir() else package.parent / "data" / "sample"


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


def absolute_source(source: str) -> str:
    location, split = parse_source(source)
    is_local = os.path.exists(location) or os.path.exists(webdataset.expand_braces(location)[0])
    return (os.path.abspath(location) if is_local else location) + (f":{split}" if split else "")


def open_corpus(sources: Sources | Any, use: str, options: ReadOptions) -> Corpus:
    """One corpus from one or more sources, or from rows in memory. `use` is "train", "valid" or "test"."""
    if isinstance(sources, Sized) and not len(sources):
        raise UserError(f"The {use} data is empty. Give a corpus, or rows.")
    if isinstance(sources, Corpus):
        return sources
    if are_rows(sources):
        name = f"the {use} data"
        return Corpus(with_right_times(scored_only(read_rows(sources, name, options), name), name, options.precut))

    def clips(number: int, source: str) -> Iterator[Clip]:
        rows = with_right_times(scored_only(_read_source(source, use, options), source), source, options.precut)
        if (first := next(rows, None)) is None:
            raise UserError(f"{source} has no clips in it. docs/data.md shows what a corpus looks like.")
        return (clip._replace(corpus=number) if number else clip for clip in chain([first], rows))

    return Corpus(chain.from_iterable(starmap(clips, enumerate(as_list(sources)))))


def scored_only(clips: Iterable[Clip], source: str) -> Iterator[Clip]:
    gaps = 0
    for clip in clips:
        if clip.text.lower() == UNSCORED:
            gaps += 1
        else:
            yield clip
    if gaps:
        log.warning("Leaving out %s of %s whose text is %s.", plural(gaps, "row"), source, UNSCORED)


def own_validation_split(source: str) -> str | None:
    """The validation split that comes with a folder, if it was given whole and has one."""
    splits = find_splits(Path(source)) if os.path.isdir(source) else {}
    return next((f"{source}:{name}" for name in VALID_SPLITS if name in splits and "train" in splits), None)


def _read_source(source: str, use: str, options: ReadOptions) -> Iterable[Clip]:
    if not source:  # as from a shell variable that is not set. It would mean the current folder.
        raise UserError("A path is empty. Name a corpus.")
    location, split = parse_source(source)

    def choose(names: list[str]) -> str:
        for name in [split] if split else DEFAULT_SPLITS[use]:
            if name in names:
                return name
        if len(names) == 1 and not split:
            return names[0]
        problem = f"has no split named {split or use!r}"
        if not names:
            raise UserError(f"{location} {problem}, nor any other. Leave out ':{split}'.")
        raise UserError(f"{location} {problem}. It has: {', '.join(names)}. Name one, as in {location}:{names[0]}")

    path = Path(location)
    if not path.exists() and (shards := webdataset.expand_braces(location)) != [location]:
        return chain.from_iterable(_read_source(shard, use, options) for shard in shards)
    if location.startswith("hf:") or (not path.exists() and _looks_like_hub_name(location)):
        name, subset = parse_source(location.removeprefix("hf:"))
        return arrow.read_hub_dataset(name, subset, choose, options)
    if not path.exists():
        raise UserError(f"{location} does not exist (looked from {Path.cwd()}). Check the path.")
    splits = find_splits(path, bool(split)) if path.is_dir() else {}
    if not splits and not split:
        return _read_path(path, options)
    chosen = choose(sorted(splits))
    if not split:
        log.info("Using the %r split of %s.", chosen, location)
    return chain.from_iterable(_read_path(part, options) for part in splits[chosen])


def _looks_like_hub_name(location: str) -> bool:
    shaped = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", location)
    local = format_suffix(Path(location)) in FILE_READERS or os.path.isdir(location.partition("/")[0])
    return bool(shaped) and not local


def _has_telling_name(table: Path) -> bool:
    return bool(_SPLIT_NAME.fullmatch(_stem(table))) or _stem(table) == "metadata"


def _stem(table: Path) -> str:
    return Path(table.name.removesuffix(".gz")).stem


def _is_manifest(path: Path) -> bool:
    """Folders also hold lists of speakers and settings. A manifest has a telling name, or names recordings."""
    reader = FILE_READERS.get(format_suffix(path))
    if not reader or path.name.startswith((".", "~$")) or path.name == "unusable.jsonl" or not path.is_file():
        return False
    if reader in (tables.read_workbook, annotations.read_annotated, annotations.read_stm):  # often a copy; one of many
        return False
    if reader in (arrow.read_table_file, webdataset.read_tar) or _has_telling_name(path):
        return True
    with suppress(EOFError, gzip.BadGzipFile), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return bool(tables.AUDIO_NAME.search(file.read(1 << 16).replace(b"\0", b"").decode("latin-1")))
    return True  # so that reading it says what is wrong


def _tables_in(folder: Path) -> list[Path]:
    try:
        return sorted(filter(_is_manifest, folder.iterdir())) or sorted(folder.glob("data/*.parquet"))
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from None


def find_splits(folder: Path, asked: bool = False) -> dict[str, list[Path]]:
    """Split name -> its files or folder. Empty if the folder is one corpus, unless a split was `asked` for."""
    if any((folder / name).exists() for name in ("wav.scp", "state.json", "metadata.csv", "metadata.jsonl")):
        return {}
    splits = defaultdict(list)
    for table in _tables_in(folder):
        numbering = r"[-_.]?\d+$" if table.suffix in (".tar", ".parquet") else "$"
        splits[re.sub(rf"-\d+-of-\d+.*|{numbering}", "", _stem(table))].append(table)
    for name, paths in splits.items():
        if len({path.suffix for path in paths}) > 1:
            raise UserError(f"{folder} has {name} as {' and '.join(path.name for path in paths)}. Name the file.")
    if len(splits) == 1 and not any(map(_SPLIT_NAME.fullmatch, splits)) and not asked:
        return {}
    every_folder = (folder / "dataset_dict.json").exists()
    children = {
        child.name: [child]
        for child in folder.iterdir()
        if child.is_dir() and (every_folder or _SPLIT_NAME.fullmatch(child.name))
    }
    if children and not splits and not asked:
        # A folder named "test" beside other recordings is only a part of the corpus.
        with quiet():
            if any(file.suffix.lower() in AUDIO_SUFFIXES for file in folders.walk(folder, skip=children)):
                return {}
    return children | splits


def _read_path(path: Path, options: ReadOptions) -> Iterable[Clip]:
    if path.is_file() or is_stream(path):
        if path.suffix.lower() in AUDIO_SUFFIXES:
            if options.needs_text:
                raise UserError(
                    f"{path} is a recording, not a corpus. List it in a table, or run `minasr prepare` on it."
                )
            return [Clip(str(path.absolute()))]
        return _read_file(path, options)
    if (path / "wav.scp").exists():
        log.info("Reading %s as a Kaldi data folder.", path)
        return folders.read_kaldi(path, options)
    if (path / "state.json").exists():
        return arrow.read_saved_dataset(path, options)
    found = [] if options.text_suffix or options.tier else _tables_in(path)
    found = [table for table in found if table.stem == "metadata"][:1] or found
    if not found:
        with quiet():
            names = [file.name.lower() for file in folders.walk(path)]
        if any(name.endswith(".trans.txt") for name in names):
            log.info("Reading %s as LibriSpeech's layout.", path)
            return folders.read_librispeech(path, options)
        if options.needs_text and any(name.endswith(".stm") for name in names):
            log.info("Reading the STM files in %s.", path)
            listings = (file for file in folders.walk(path) if file.suffix.lower() == ".stm")
            return chain.from_iterable(annotations.read_stm(listing, options) for listing in listings)
        if options.needs_text and not any(name.endswith((".txt", *annotations.SUFFIXES)) for name in names):
            found = sorted(path.glob("[!~.]*.xlsx"))[:1]
    if not found:
        transcripts = f", and the {options.text_suffix or 'transcript'} files beside them" if options.needs_text else ""
        log.info("Reading the recordings in %s%s.", path, transcripts)
        return folders.read_audio_files(path, options)
    log.info("Reading %s%s.", found[0], f" and {len(found) - 1} more" if len(found) > 1 else "")
    if options.needs_text and not _has_telling_name(found[0]):
        _refuse_rival_transcripts(found[0], options)
    return chain.from_iterable(_read_path(table, options) for table in found)


def _read_file(path: Path, options: ReadOptions) -> Iterator[Clip]:
    """Its ending says what it is. With an unknown one, it is JSON if it begins so, and else a delimited table."""
    try:
        reader = FILE_READERS.get(format_suffix(path))
        if reader is webdataset.read_tar and path.suffix == ".gz" or path.suffix == ".tgz":
            raise UserError(
                f"{path} is a compressed archive, in which no clip can be reached. Run gunzip on it, or unpack it."
            )
        if reader is None:
            first = next((line for _, line in numbered_lines(path, options.encoding) if line.strip()), "")
            reader = (
                tables.read_json_lines if re.match(r'\s*(\[\s*)?({\s*"|$)', first or "-") else tables.read_delimited
            )
            reader = annotations.read_annotated if annotations.has_intervals(path, options.encoding) else reader
        yield from reader(path, options)
    except NotTextError as error:
        raise UserError(f"{error} A corpus is {READ}: see docs/data.md.") from None


def _refuse_rival_transcripts(table: Path, options: ReadOptions) -> None:
    """A table that happens to lie in a folder, such as a saved output of `transcribe`, may not be its corpus."""
    for clip in islice(_read_path(table, options), 200):
        rival = None if clip.embedded or clip.end else transcript_of(Path(clip.audio), (".txt",))
        if rival and basic(folders.read_transcript(rival, options)) != basic(clip.text):
            raise UserError(
                f"{table} and {rival} give different transcripts. To use the table, name it in place of the folder. "
                "To use the .txt files, move the table out of the folder."
            )
