"""What bf16 and int8 do to the WER: python benchmarks/precision.py MANIFEST MODEL

On a CPU without their instructions, the arithmetic of one with VNNI and bf16 is emulated. That gives its WER, give
or take the order of a sum, and says nothing of its speed.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import minasr
from minasr.fast import inference, kernels

from harness import print_table


def emulate() -> None:
    """bf16 instructions round their inputs and output, and add up in float32. Integer products are exact."""
    linear, packed = kernels.onednn_linear, kernels._packed

    def widened(x: Tensor, weight: Tensor, *rest: object) -> Tensor:
        return linear(x.float(), weight if weight.is_mkldnn else weight.float(), *rest).to(x.dtype)

    features = kernels.cpu_features() | dict.fromkeys(("avx512_f", "avx512_vnni", "avx512_bf16"), True)
    kernels.cpu_features = lambda: features
    kernels.onednn_linear = inference.onednn_linear = widened
    kernels._packed = lambda weight: packed(weight.float())
    torch._int_mm = lambda x, weight: x.float() @ weight.float()  # exact up to a width of 1,040


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("model")
    parser.add_argument("--precisions", nargs="+", choices=("bf16", "int8"), default=["int8"])
    options = parser.parse_args()
    emulated, table = not all(map(kernels.cpu_supports, options.precisions)), []
    for precision in ("fp32", *options.precisions):
        asr = minasr.load(options.model, device="cpu", precision=precision)
        result = minasr.evaluate(asr, options.manifest, language="en")
        speed = f"{result.audio_seconds / result.decode_seconds:.1f}"
        table.append([precision, f"{result.wer:.2%}", "emulated" if emulated and precision != "fp32" else speed])
        if emulated and precision == "fp32":
            emulate()
    print_table([options.model, "WER", "audio s/s"], table)


if __name__ == "__main__":
    main()
