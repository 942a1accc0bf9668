"""What int8 and bf16 do to the WER: python benchmarks/precision.py MANIFEST MODEL

Set ONEDNN_MAX_CPU_ISA=AVX2 to get the arithmetic of a CPU without VNNI, where weights keep to 7 bits.
"""

import argparse
from pathlib import Path

import minasr
from minasr.scoring.summary import percent

from harness import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("model")
    parser.add_argument("--precisions", nargs="+", choices=("fp32", "bf16", "int8"), default=["fp32", "int8"])
    options = parser.parse_args()
    table = []
    for precision in options.precisions:
        asr = minasr.load(options.model, device="cpu", precision=precision)
        language = "en" if "whisper" in options.model else None
        result = minasr.evaluate(asr, options.manifest, language=language, guards=False)  # guards would hide its loops
        table.append([asr.precision, percent(result.wer), result.looped, percent(result.wer_without_loops)])
    print_table([options.model, "WER", "clips that loop", "WER without them"], table)


if __name__ == "__main__":
    main()
