"""A corpus in memory, with its audio left on disk; a validation split of it; and crops of it for pre-training."""

import copy
import io
import json
import math
import os
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from minasr.core.types import UserError
from minasr.records import Clip

ROWS_PER_BLOCK = 64
MOST_HELD_OUT = 2000  # clips: more would only make validation slower


class Corpus(Sequence[Clip]):
    """A list of clips. As Python objects a million rows take 500 MB; compressed in blocks, a fifth of that."""

    def __init__(self, clips: Iterable[Clip]) -> None:
        self._blocks: list[bytes] = []
        self._unpacked: tuple[int, list] = (-1, [])
        self._fetchers: dict[int, Callable] = {}  # of rows in memory: the last field, which JSON cannot hold
        hints, checksums, clips = array("d"), array("I"), iter(clips)
        while block := list(islice(clips, ROWS_PER_BLOCK)):
            self._fetchers |= {row: clip.fetch for row, clip in enumerate(block, len(hints)) if clip.fetch}
            text = json.dumps([clip[:-1] for clip in block], separators=(",", ":"))
            self._blocks.append(zlib.compress(text.encode(), 2))
            hints.extend(np.nan if clip.seconds is None else clip.seconds for clip in block)
            checksums.extend(map(_checksum, block))
        self.seconds = np.frombuffer(hints)  # NaN until a clip is measured
        self._checksums = np.frombuffer(checksums, np.uint32)
        self._rows = np.arange(len(self.seconds), dtype=np.int32)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Clip:  # type: ignore[override]
        number, offset = divmod(self._rows.item(index), ROWS_PER_BLOCK)
        unpacked = self._unpacked  # read once, since another thread may replace it
        if unpacked[0] != number:
            unpacked = self._unpacked = number, json.loads(zlib.decompress(self._blocks[number]))
        row, seconds = unpacked[1][offset], self.seconds.item(index)
        row[2] = None if math.isnan(seconds) else seconds  # `Clip.seconds`, which may have been measured since
        return Clip._make([*row, self._fetchers.get(self._rows.item(index))])

    def __iter__(self) -> Iterator[Clip]:
        return map(self.__getitem__, range(len(self)))

    @property
    def is_in_memory(self) -> bool:
        return bool(self._fetchers)

    def select(self, indices: np.ndarray) -> "Corpus":
        """The rows at these indices, or where this mask is true."""
        if indices.dtype == bool and indices.all():
            return self
        chosen = copy.copy(self)
        chosen._rows, chosen.seconds = self._rows[indices], self.seconds[indices]
        return chosen

    def sample(self, count: int) -> "Corpus":
        """Up to `count` rows, evenly spread."""
        return self.select(np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int))

    def to_bytes(self) -> bytes:
        """For sending to another rank. Rows in memory cannot be sent."""
        file, ends = io.BytesIO(), np.cumsum([len(block) for block in self._blocks], dtype=int)
        blocks = np.frombuffer(b"".join(self._blocks), np.uint8)
        np.savez(file, blocks, ends, self.seconds, self._checksums, self._rows)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Corpus":
        corpus = cls(())
        blocks, ends, corpus.seconds, corpus._checksums, corpus._rows = np.load(io.BytesIO(data)).values()
        corpus._blocks = [block.tobytes() for block in np.split(blocks, ends[:-1])]
        return corpus

    def fingerprint(self) -> str:
        """Changes when the rows do, but not when their folder moves."""
        return f"{len(self)} rows, checksum {zlib.crc32(self._checksums[self._rows].astype('<u4').data):08x}"


def _checksum(clip: Clip) -> int:
    row = f"{clip.audio.rpartition(os.sep)[2]} {clip.start} {clip.end} {clip.language} {clip.text}"
    return zlib.crc32(row.encode(errors="replace"))


def hold_out(
    corpus: Corpus, share: float | None, seed: int, eligible: np.ndarray | None = None, firsts: list[int] | None = None
) -> tuple[Corpus, Corpus, str]:
    """Split a corpus: the training clips, the validation clips, and how they were told apart.

    Only clips in the `eligible` mask are held out. In a random split, clip i goes to the side of clip `firsts[i]`.
    """
    if len(corpus) < 2:
        raise UserError("One usable clip is too few to train and validate on. Add more, or give --valid.")
    eligible = np.ones(len(corpus), bool) if eligible is None else eligible
    pool, held = corpus.select(eligible), np.zeros(len(corpus), bool)
    wanted = share * len(corpus) if share else min(0.1 * len(corpus), MOST_HELD_OUT)
    wanted = max(min(round(wanted), len(pool) - 1 if eligible.all() else len(pool) // 2), 1)
    random = np.random.default_rng(seed)
    numbers: dict[str | None, int] = {}
    speakers = np.fromiter((numbers.setdefault(clip.speaker, len(numbers)) for clip in pool), int)
    sizes = np.bincount(speakers)

    chosen, total = [], 0
    for speaker in random.permutation(len(sizes)):
        fits = total + sizes[speaker] <= min(2 * wanted, len(pool) // 2)
        if total < wanted and fits and speaker != numbers.get(None):
            chosen.append(speaker)
            total += sizes[speaker]
    if 2 * total >= wanted:
        held[eligible], how = np.isin(speakers, chosen), f"all the clips of {len(chosen)} of {len(sizes)} speakers"
    else:
        held[eligible] = random.permutation(len(pool)) < wanted
        how = "at random, so the same speakers may be on both sides"
        # Where overlapping cuts chain most of the corpus together, no split can keep the groups whole.
        if firsts and 0 < (together := held[firsts] & eligible).sum() <= max(wanted, len(corpus) // 2):
            held = together
    return corpus.select(~held), corpus.select(held), how


def into_regions(corpus: Corpus, crop: float) -> Corpus:
    """One row for each crop that a recording can give, so that an epoch covers about all of it."""

    def regions() -> Iterator[Clip]:
        for clip in corpus:
            assert clip.seconds is not None
            if clip.seconds <= crop:
                yield clip._replace(end=clip.end or clip.start + crop)  # in case the length given is too low
                continue
            edges = np.linspace(clip.start, clip.start + clip.seconds, int(clip.seconds // crop) + 1).tolist()
            for start, end in pairwise(edges):
                yield clip._replace(start=start, end=end, seconds=crop)

    return Corpus(regions())


def random_crop(region: Clip, crop: float, random: np.random.Generator) -> Clip:
    assert region.end is not None
    start = region.start + random.uniform(0, max(region.end - region.start - crop, 0))
    return region._replace(text="", start=start, end=min(start + crop, region.end))
