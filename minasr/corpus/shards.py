"""Read shards in order, and still train on shuffled clips: shuffle the shards, and then the clips in a buffer.

A block is a run of one shard's clips that is read as a whole. A buffer holds the next block of each of a few shards.
"""

from collections import Counter, deque
from collections.abc import Iterator

import numpy as np

from minasr.corpus.corpus import Corpus
from minasr.corpus.formats import arrow
from minasr.corpus.loader import Random

SHARDS_AT_ONCE = 4
TAR_BLOCK = 500  # clips. A tar's block is never held in memory, so it can be larger than Parquet's.


def is_in_shards(clips: Corpus) -> bool:
    """Whether most of the sound is in tar or Parquet files."""
    sample = clips.sample(200)
    return 2 * sum(bool(clip.embedded) and not clip.audio.endswith(".arrow") for clip in sample) > len(sample)


def shard_blocks(clips: Corpus) -> np.ndarray:
    """(clips, 2): the number of each clip's shard, and of its block there. Loose files count as shards of one block."""
    numbers: dict[object, int] = {}
    counts: Counter[str] = Counter()
    places = np.zeros((len(clips), 2), np.int32)
    for index, clip in enumerate(clips):
        if not clip.embedded:  # neighbours in a manifest are often one speaker's, so they are dealt out
            shard, block = index % (len(clips) // TAR_BLOCK + 1), 0
        elif clip.audio.lower().endswith(".parquet"):
            shard, block = clip.audio, arrow.block_of(clip.audio, clip.embedded[1])  # type: ignore[assignment]
        else:
            shard, block = clip.audio, counts[clip.audio] // TAR_BLOCK  # type: ignore[assignment]
            counts[clip.audio] += 1
        places[index] = numbers.setdefault(shard, len(numbers)), block
    return places


def shuffle_buffers(indices: np.ndarray, blocks: np.ndarray, random: Random) -> Iterator[np.ndarray]:
    """An epoch's clips, buffer by buffer. An index beyond the clips is a repeat, for which its shard is read again."""
    repeats, rows = np.divmod(indices, len(blocks))
    shards, numbers = blocks[rows, 0] + repeats * (blocks[:, 0].max() + 1), blocks[rows, 1]
    order = np.lexsort((indices, shards))
    by_shard = np.split(order, np.flatnonzero(np.diff(shards[order])) + 1)
    waiting = deque(by_shard[at] for at in random.permutation(len(by_shard)))
    reading: deque[deque[np.ndarray]] = deque()  # each open shard's blocks that are left
    while waiting or reading:
        buffer: list[np.ndarray] = []
        while len(buffer) < SHARDS_AT_ONCE and (waiting or reading):
            if waiting and len(reading) < SHARDS_AT_ONCE:
                shard = waiting.popleft()
                reading.appendleft(deque(np.split(shard, np.flatnonzero(np.diff(numbers[shard])) + 1)))
            buffer.append(reading[0].popleft())
            reading.rotate(-1) if reading[0] else reading.popleft()
        yield indices[np.concatenate(buffer)]
