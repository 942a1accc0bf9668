"""The fast path's tricks by name, so that benchmarks/tricks.py can turn each off and show what it is worth."""

import os

# name -> the benchmark's jobs that it applies to
TRICKS = {
    "onednn-matmul": ("ctc", "tiny", "train-ctc", "train-whisper"),
    "fused-gelu": ("ctc", "tiny"),
    "onednn-attention": ("ctc", "tiny"),
    "pieces": ("ctc", "tiny"),
    "tiled-front-end": ("ctc",),
    "winograd": ("ctc",),
    "fourier-conv": ("ctc",),
    "skip-silence": ("tiny",),
    "direct-cross-attention": ("tiny",),
    "shortlist": ("tiny",),
    "short-calls": ("tiny-clip-int8",),
    "merge-silence": ("tiny-int8",),
    "merge-frames": ("tiny-int8", "tiny-long-int8"),
    "int8-convolutions": ("ctc-int8",),
    "smoothed-convolution": ("ctc-int8",),
    "unpadded": ("train-ctc",),
    "channels-last": ("train-ctc", "train-front-end"),
    "dropout": ("train-ctc",),
    "blockwise-attention": ("train-ctc",),
    "frozen-inference": ("train-ctc",),
    "frozen-int8": ("train-decoder",),
}


def enabled(trick: str) -> bool:
    assert trick in TRICKS
    return trick not in os.environ.get("MINASR_WITHOUT", "").split(",")
