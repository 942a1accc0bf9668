"""Make work for `minasr prepare` from neat clips: python benchmarks/loosen.py MANIFEST FOLDER [--minutes 5]

The clips are joined into long recordings. Each gets a transcript with a heading, which lacks every seventh sentence and
holds some that nobody says. FOLDER/truth.jsonl is for preparation.py.
"""

import argparse
from pathlib import Path

import numpy as np
import soundfile

from minasr.core.types import SAMPLE_RATE
from minasr.data import audio
from minasr.records import Clip

from harness import read_manifest, write_manifest


def write_recording(path: Path, rows: list[dict], others: list[dict], random: np.random.Generator) -> list[dict]:
    parts, truth, sentences = [], [], []
    for number, row in enumerate(rows):
        wave, start, given = audio.read(Clip(row["audio"])), sum(map(len, parts)) / SAMPLE_RATE, number % 7 != 3
        parts += [wave, random.normal(0, 1e-3, int(random.uniform(0.1, 1.5) * SAMPLE_RATE))]
        times = {"start": start, "end": start + len(wave) / SAMPLE_RATE}
        truth.append({"audio": path.name, **times, "text": row["text"], "given": given})
        sentences += [row["text"]] * given
        if number % 9 == 5:
            sentences.append(others[random.integers(len(others))]["text"])
    soundfile.write(path, np.concatenate(parts), SAMPLE_RATE)
    prose = " ".join(f"{sentence.capitalize()}." for sentence in sentences)
    path.with_suffix(".txt").write_text(f"Lesson {path.stem}\n\n[music]\n\n{prose}\n", encoding="utf-8")
    return truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    options = parser.parse_args()
    rows, random, truth = read_manifest(options.manifest), np.random.default_rng(0), []
    places = np.cumsum([row["duration"] + 0.8 for row in rows]) // (60 * options.minutes)  # each clip's recording
    if places[0] == places[-1]:
        parser.error("The unspoken sentences come from another recording, so two are needed. Lower --minutes.")
    options.folder.mkdir(parents=True)
    for place in np.unique(places):
        own = [row for row, at in zip(rows, places, strict=True) if at == place]
        others = [row for row, at in zip(rows, places, strict=True) if at != place]
        truth += write_recording(options.folder / f"{int(place) + 1}.flac", own, others, random)
    write_manifest(options.folder / "truth.jsonl", truth)


if __name__ == "__main__":
    main()
