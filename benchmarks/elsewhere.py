"""Whispers in faster-whisper, on a manifest's clips joined into one recording and decoded with timestamps.

    python benchmarks/elsewhere.py MANIFEST MODEL... [--language en]

Needs the `bench` extra. faster-whisper is at its defaults: beam 5, fallback, and earlier text as a prompt.
"""

import argparse
import tempfile
from pathlib import Path

import ctranslate2
import numpy as np
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel

import minasr
from minasr.data import audio
from minasr.records import Clip

from harness import print_table, read_manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("models", nargs="+", help="hub names or model folders, such as RUN/best")
    parser.add_argument("--language", default="en")
    options = parser.parse_args()
    rows, table = read_manifest(options.manifest), []
    wave = np.concatenate([audio.read(Clip(row["audio"])) for row in rows])
    reference = " ".join(row["text"] for row in rows)
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            converter = TransformersConverter(name, copy_files=["tokenizer.json", "preprocessor_config.json"])
            model = WhisperModel(converter.convert(f"{scratch}/model"), device="cpu")
            ctranslate2.set_random_seed(0)
            segments = list(model.transcribe(wave, language=options.language)[0])
        text = " ".join(segment.text for segment in segments)
        result = minasr.score([reference], [text], "whisper-english" if options.language == "en" else "basic")
        table.append([name, f"{result.wer:.2%}", result.deletions, result.insertions, len(segments)])
    print_table([f"{len(rows)} clips joined", "WER", "deletions", "insertions", "segments"], table)


if __name__ == "__main__":
    main()
