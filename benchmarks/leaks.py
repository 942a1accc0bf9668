"""How the search for held-out audio grows with the corpus: python benchmarks/leaks.py FOLDER [CLIPS ...]

The clips are a tenth of a second or so of synthetic noise, at 8 lengths. So every one is as long as some held-out clip
and has to be decoded, which is the worst case. One in a thousand is a FLAC copy of a held-out WAV.
"""

import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile

from minasr.data import audio, leaks
from minasr.data.corpus import Corpus
from minasr.records import Clip

HELD_OUT = 1000


def written(path: Path, seed: int) -> Clip:
    if not path.exists():
        soundfile.write(path, np.random.default_rng(seed).integers(-9000, 9000, 1600 + seed % 8 * 80, np.int16), 16000)
    return Clip(str(path), "text")


def main(folder: Path, sizes: list[int]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    held_out = Corpus(written(folder / f"held-{number}.wav", number) for number in range(HELD_OUT))
    for size in sizes:
        copies = [written(folder / f"copy-{number}.flac", number) for number in range(size // 1000)]
        others = [written(folder / f"{number}.wav", HELD_OUT + number) for number in range(size - len(copies))]
        clips, decoded, stream = Corpus([*copies, *others]), [], audio.stream
        with mock.patch.object(audio, "stream", lambda clip: decoded.append(clip.audio) or stream(clip)):  # noqa: B023
            began = time.perf_counter()
            found = leaks.overlaps(clips, held_out, {})
        seconds, most = time.perf_counter() - began, max(Counter(decoded).values())
        print(f"{size:,} clips: {seconds:.1f} s, {len(found)} of {len(copies)} copies, most decodes of a file: {most}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), [int(size) for size in sys.argv[2:]] or [10_000, 100_000])
