"""Exports against minasr: on a manifest's clips, and on those clips joined into one recording.

    python benchmarks/elsewhere.py MANIFEST MODEL --to faster-whisper whisper.cpp [--precision int8] [--language en]

Needs the `export` extra.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import soundfile

import minasr
from minasr.data import audio
from minasr.exporting.export import export
from minasr.exporting.proof import rerun
from minasr.records import Clip

from harness import print_table, read_manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("model", help="a hub name, model folder or run folder")
    parser.add_argument("--to", nargs="+", required=True)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--language")
    options = parser.parse_args()
    rows, table = read_manifest(options.manifest), []
    with tempfile.TemporaryDirectory() as scratch:
        recording = Path(scratch) / "joined.wav"
        wave = np.concatenate([audio.read(Clip(row["audio"])) for row in rows])
        soundfile.write(recording, wave, 16000, subtype="FLOAT")
        one_row = {"audio": str(recording), "text": " ".join(row["text"] for row in rows)}
        joined = minasr.evaluate(minasr.load(options.model, language=options.language), [one_row])
        for to in options.to:
            folder, settings = Path(scratch) / to, {"precision": options.precision, "language": options.language}
            proof = export(options.model, to=to, out=folder, data=rows, **settings)
            results = proof.original, proof.exported, joined, rerun(folder / "transcribe.py", joined)
            table.append([to, *(f"{result.wer:.2%}" for result in results), f"{proof.size / 1e6:,.0f}"])
    print_table(["WER", "clips, minasr", "clips, export", "joined, minasr", "joined, export", "MB"], table)


if __name__ == "__main__":
    main()
