"""Readers that need the `datasets` extra: Parquet, `save_to_disk` folders, and hub datasets by name.

Sound that is stored inside a table stays there, and is fetched when it is wanted.
"""

import io
import os
import threading
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from minasr.core.types import UserError, cause_of
from minasr.data.formats.columns import audio_folders, find_columns, row_to_clip
from minasr.files import read_json
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.utils import require

BLOCK_ROWS, BLOCKS_IN_MEMORY = 100, 6  # a shuffle buffer has four blocks, and loading runs a little ahead
_one_reader = threading.Lock()


def _arrow_table(path: str) -> Any:
    pyarrow = require("pyarrow", "datasets")
    return pyarrow.ipc.open_stream(pyarrow.memory_map(path)).read_all()  # mapped, not read


def _parquet(path: str) -> Any:
    return require("pyarrow.parquet", "datasets").ParquetFile(path)


def read_table_file(path: Path, options: ReadOptions) -> Iterator[Clip]:
    folders, location, number = audio_folders(path), str(path.absolute()), 0
    try:
        if path.suffix == ".gz":
            raise UserError(f"{path} is compressed whole, so no clip in it can be reached. Run gunzip on it.")
        parquet = path.suffix.lower() == ".parquet"
        for batch in _parquet(location).iter_batches(64) if parquet else _arrow_table(location).to_batches(64):
            column = find_columns(tuple(batch.schema.names), options)["audio"]
            for row in batch.to_pylist():
                sound, number = row[column], number + 1
                inside = isinstance(sound, bytes) or (
                    isinstance(sound, dict) and bool(sound.get("bytes") or sound.get("array"))
                )
                plain = {name: cell for name, cell in row.items() if not isinstance(cell, bytes | list | dict)}
                clip = row_to_clip(
                    {**plain, column: location if inside else sound}, str(path), number, folders, options
                )
                yield clip._replace(embedded=(column, number - 1)) if inside else clip
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as a table: {error}. If it is cut off, copy it again.") from None


def read_saved_dataset(folder: Path, options: ReadOptions) -> Iterator[Clip]:
    for entry in read_json(folder / "state.json").get("_data_files", []):
        yield from read_table_file(folder / entry["filename"], options)


def read_hub_dataset(
    name: str, subset: str | None, choose_split: Callable[[list[str]], str], options: ReadOptions
) -> Iterator[Clip]:
    datasets = require("datasets", "datasets")
    try:
        files = datasets.load_dataset_builder(name, subset).config.data_files
        split = choose_split(list(map(str, files)))
        # Given only `split`, the library would download and prepare all the others too.
        dataset = datasets.load_dataset(
            name, subset, data_files={split: list(files[split])}, split=split, verification_mode="no_checks"
        )
    except UserError:
        raise
    except Exception as error:  # the library has no common base for its errors
        raise UserError(
            f"{name} is neither a path here nor a dataset that the hub gave ({cause_of(error)}). If it is a folder of "
            f"recordings on the hub, fetch it with `hf download {name} --repo-type dataset --local-dir FOLDER`."
        ) from None
    for entry in dataset.cache_files:
        yield from read_table_file(Path(entry["filename"]), options)


@lru_cache(maxsize=4096)
def _block_starts(path: str, version: int) -> tuple[list[int], list[int]]:
    """Each block's first row and first row group, and then the counts of both."""
    metadata, rows, groups, row = _parquet(path).metadata, [0], [0], 0
    for group in range(1, metadata.num_row_groups + 1):
        row += metadata.row_group(group - 1).num_rows
        if row - rows[-1] >= BLOCK_ROWS or group == metadata.num_row_groups:
            rows.append(row)
            groups.append(group)
    return rows, groups


def block_of(path: str, row: int) -> int:
    """Parquet is read a row group at a time. A block is one of those, or several small ones."""
    return bisect(_block_starts(path, os.stat(path).st_mtime_ns)[0], row) - 1


def _read_block(path: str, version: int, column: str, number: int) -> Any:
    _, groups = _block_starts(path, version)
    return _parquet(path).read_row_groups(range(*groups[number : number + 2]), [column], use_threads=False)[column]


_block = lru_cache(maxsize=BLOCKS_IN_MEMORY)(_read_block)
_mapped_table = lru_cache(maxsize=256)(_arrow_table)


def keep_blocks(count: int) -> None:
    """For threads that load so far ahead that they are in several shuffle buffers at once."""
    global _block
    _block = lru_cache(maxsize=max(count, BLOCKS_IN_MEMORY))(_read_block)


def embedded_audio(path: str, column: str, row: int) -> bytes:
    """One row's sound, as the bytes of an audio file."""
    if path.lower().endswith(".parquet"):
        version, number = os.stat(path).st_mtime_ns, block_of(path, row)
        with _one_reader:  # or every thread that wants a new block would read it
            block = _block(path, version, column, number)
        sound = block[row - _block_starts(path, version)[0][number]].as_py()
    else:
        sound = _mapped_table(path)[column][row].as_py()
    if isinstance(sound, bytes):
        return sound
    if sound.get("bytes"):
        return sound["bytes"]
    from minasr.data.libsndfile import soundfile

    file = io.BytesIO()
    soundfile.write(file, np.array(sound["array"], np.float32), sound["sampling_rate"], "FLOAT", format="WAV")
    return file.getvalue()
