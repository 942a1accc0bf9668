"""How well `minasr prepare` did: python benchmarks/preparation.py ROWS.jsonl TRUTH.jsonl [--model MODEL]

TRUTH has a row for each sentence that is said, with `audio`, `start`, `end`, `text`, and whether it was `given` in the
transcript. With a model, its WER on the prepared rows is set beside its WER on the true ones.
"""

import argparse
from pathlib import Path

import minasr
from minasr.core.text import basic
from minasr.scoring.error_rates import aligned_words

from harness import print_table, read_manifest

EDGE = 0.5  # seconds at either end of a true clip, which are silence


def overlap(row: dict, clip: dict) -> float:
    same_file = Path(row["audio"]).name == Path(clip["audio"]).name
    return min(row["end"], clip["end"] - EDGE) - max(row["start"], clip["start"] + EDGE) if same_file else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("truth", type=Path)
    parser.add_argument("--model")
    options = parser.parse_args()
    rows, truth = read_manifest(options.rows), read_manifest(options.truth)
    given = [clip for clip in truth if clip["given"]]

    kept = unspoken = untranscribed = 0
    for row in rows:
        near = [
            clip for clip in given if overlap(row, clip) > -EDGE and Path(clip["audio"]).name == Path(row["audio"]).name
        ]
        pairs = aligned_words(basic(" ".join(clip["text"] for clip in near)), basic(row["text"]))
        right = sum(said == written for said, written in pairs)
        kept += right
        unspoken += right < len(basic(row["text"]).split())
        untranscribed += any(overlap(row, clip) > 0 for clip in truth if not clip["given"])
    words = sum(len(basic(clip["text"]).split()) for clip in given)
    header = ["rows", "words kept", "rows with unspoken text", "rows with untranscribed speech"]
    figures = [len(rows), f"{kept / words:.1%}", unspoken, untranscribed]
    if options.model:
        asr = minasr.load(options.model)
        header += ["WER on the rows", "on the true clips"]
        figures += [f"{minasr.evaluate(asr, each).wer:.2%}" for each in (rows, given)]
    print_table(header, [figures])


if __name__ == "__main__":
    main()
