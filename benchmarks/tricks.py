"""What each trick of the fast path is worth: python benchmarks/tricks.py MANIFEST

Each job runs with every trick, and with each one patched out. The two take turns in one process for many short rounds,
so that a change in the machine's speed falls on both. Peak memory takes a process each (--memory).
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import minasr
from minasr.cli.main import keep_freed_memory
from minasr.core.layers import Attention
from minasr.core.loop import make_optimizer, make_scaler, train_step
from minasr.core.seq2seq import TextDecoder
from minasr.core.whisper import Encoder
from minasr.fast import inference, kernels, wav2vec2, whisper
from minasr.fast.training import for_training
from minasr.models.surgery import replace_modules

from harness import finish, in_own_process, print_table, read_manifest

WAV2VEC2, TINY = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"
PARAKEET, GRANITE = "nvidia/parakeet-tdt-0.6b-v3", "ibm-granite/granite-speech-5.0-470m-turboctc"

JOBS = {"ctc": WAV2VEC2, "tiny": TINY, "ctc-int8": WAV2VEC2, "tiny-int8": TINY, "tiny-clip-int8": TINY}
JOBS |= {"parakeet-clip-int8": PARAKEET, "granite-int8": GRANITE}
JOBS |= {"train-ctc": WAV2VEC2, "train-decoder": TINY}


def unchanged(module: object, *_: object) -> object:
    return module


def plain_linear(weight: object, bias: object, precision: str, activation: object = None) -> object:
    return kernels.PackedLinear(weight, bias, "unpacked" if precision == "fp32" else precision, activation)


def padded_layer(layer: torch.nn.Module, precision: str) -> torch.nn.Module:
    replace_modules(layer, lambda part: inference.conformer_part(part, precision))
    return layer


# name -> the jobs that it applies to, and the patches that take it out
TRICKS = {
    "onednn-matmul": (["ctc", "tiny"], {"int8.PackedLinear": plain_linear, "wav2vec2.PackedLinear": plain_linear}),
    "onednn-attention": (["ctc", "tiny-int8"], {"inference.mkl_is_slow": lambda: False}),
    "fused-gelu": (["ctc", "tiny"], {"kernels.is_plain_gelu": lambda activation: False}),
    "micro-batches": (["ctc", "tiny"], {"inference.MicroBatched": unchanged}),
    "tiled-front-end": (["ctc"], {"inference.TiledFrontEnd": unchanged}),
    "positional-conv": (["ctc", "ctc-int8"], {"inference.FrozenPositionalConv": unchanged}),
    "int8-convolutions": (
        ["ctc-int8"],
        {"inference.TiledFrontEnd": lambda plain, _: wav2vec2.TiledFrontEnd(plain, "bf16")},
    ),
    "smoothed-convolution": (
        ["ctc-int8"],
        {"wav2vec2.SmoothedSecondLayer": lambda _, layer: wav2vec2._packed_layer(layer, "unpacked")},
    ),
    "skip-silence": (["tiny", "tiny-int8"], {"whisper.SilenceSkippingEncoder.convolve": Encoder.convolve}),
    "merge-silence": (["tiny-int8"], {"inference.SilenceMergingEncoder": whisper.SilenceSkippingEncoder}),
    "merge-frames": (["tiny-int8"], {"whisper.merge_similar_frames": lambda memory, most: (memory, None)}),
    "direct-cross-attention": (["tiny", "tiny-int8"], {"whisper.DirectDecoder.new_cache": TextDecoder.new_cache}),
    "shortlist": (["tiny-clip-int8"], {"inference.LARGE_VOCABULARY": 10**9}),
    "unpadded-conformer": (["granite-int8"], {"inference.UnpaddedLayer": padded_layer}),
    "likeliest-tokens": (["granite-int8"], {"inference.LikeliestTokensLinear": unchanged}),
    "short-distances": (["parakeet-clip-int8"], {"conformer.SHORT_CLIP": 1}),
    "onednn-training": (["train-ctc"], {"training.OneDnnLinear": unchanged}),
    "unpadded": (["train-ctc"], {"training.UnpaddedStack": unchanged}),
    "channels-last": (
        ["train-ctc"],
        {"training.ChannelsLastConv": unchanged, "training.ChannelsLastPositionalConv": unchanged},
    ),
    "dropout": (["train-ctc"], {"training.FastDropout": torch.nn.Dropout}),
    "blockwise-attention": (["train-ctc"], {"training.BlockwiseAttention.attend_by_heads": Attention.attend}),
    "frozen-inference": (["train-ctc"], {"training._needs_only_inference": lambda module: False}),
    "frozen-int8": (["train-decoder"], {"training.NARROWEST_ROUNDED": 10**9}),
}


@contextmanager
def without(trick: str | None) -> Iterator[None]:
    with ExitStack() as patches:
        for name, replacement in TRICKS[trick][1].items() if trick else ():
            patches.enter_context(mock.patch(f"minasr.fast.{name}", replacement))
        yield


def prepare(job: str, rows: list[dict]) -> Callable[[], object]:
    """The job's work, with the tricks that are in place now."""
    paths, cpu = [row["audio"] for row in rows], torch.device("cpu")
    if not job.startswith("train"):
        asr = minasr.load(JOBS[job], device="cpu", precision="int8" if "int8" in job else "fp32")
        transcribe = partial(asr.transcribe, language="en" if JOBS[job] == TINY else None, guards=False)
        return lambda: [transcribe(path) for path in paths] if "clip" in job else transcribe(paths)

    checkpoint = minasr.load_checkpoint(JOBS[job], language="en")
    if job == "train-ctc":
        checkpoint.model.wav2vec2.feature_extractor.requires_grad_(False)
        checkpoint.model.wav2vec2.encoder.layers.layerdrop = 0
    else:
        checkpoint.model.encoder.requires_grad_(False)
    model = for_training(checkpoint.model, cpu, "fp32", fast=True, compiled=False, exact=False).train()
    batch = checkpoint.collate(paths[:2], [row["text"].capitalize() for row in rows[:2]])
    optimizer, scaler = make_optimizer(checkpoint.model, 0.0), make_scaler(cpu, "fp32")
    return lambda: train_step(model, [batch], optimizer, scaler, 0.0, 1.0)


def timer(job: str, rows: list[dict], trick: str | None) -> Callable[[], float]:
    with without(trick):
        work = prepare(job, rows)

    def seconds() -> float:
        with without(trick):
            began = time.perf_counter()
            work()
            return time.perf_counter() - began

    seconds()  # a warm-up
    return seconds


def median_with_interval(ratios: list[float]) -> str:
    """The median, and its 90% bootstrap interval."""
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    low, high = np.percentile(medians, [5, 95]) - 1
    return f"{np.median(ratios) - 1:+.0%} ({low:+.0%} to {high:+.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--tricks", nargs="*", choices=TRICKS, default=list(TRICKS))
    parser.add_argument("--clips", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    rows = [row for row in read_manifest(options.manifest) if 3 < row["duration"] < 8][: options.clips]
    keep_freed_memory()
    if options.once:
        timer(options.jobs[0], rows, next(iter(options.tricks), None))
        return finish()

    def peak(job: str, *tricks: str) -> float:
        flags = "--once", "--jobs", job, "--clips", options.clips, "--tricks", *tricks
        return in_own_process(__file__, options.manifest, *flags)["peak_mb"]

    for job in options.jobs:
        if not (tricks := [trick for trick in options.tricks if job in TRICKS[trick][0]]):
            continue
        with_all, table = timer(job, rows, None), []
        for trick in tricks:
            without_it = timer(job, rows, trick)
            ratios = [without_it() / with_all() for _ in range(options.rounds)]
            memory = f"{peak(job, trick) / peak(job) - 1:+.0%}" if options.memory else ""
            table.append([trick, median_with_interval(ratios), memory])
        print_table([f"{job}, without", "time", "peak memory"], table)
    return None


if __name__ == "__main__":
    main()
