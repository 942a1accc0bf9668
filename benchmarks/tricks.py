"""What each trick of the fast path is worth: python benchmarks/tricks.py MANIFEST

Each job runs with every trick, and without each one in turn. The two take turns in one process, and the fastest
run of each counts, since other load only ever adds time. Peak memory takes a process each (--memory).
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import minasr
from minasr.cli.main import keep_freed_memory
from minasr.data import audio
from minasr.distributed import World
from minasr.fast.training import for_training
from minasr.fast.tricks import TRICKS
from minasr.training.loop import make_optimizer, train_step
from minasr.types import Clip

from harness import finish, in_own_process, print_table, read_manifest

WAV2VEC2, TINY = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"
JOBS = {"ctc": WAV2VEC2, "tiny": TINY, "ctc-int8": WAV2VEC2, "tiny-int8": TINY}
JOBS |= {"tiny-long-int8": TINY, "tiny-clip-int8": TINY}
JOBS |= {"train-ctc": WAV2VEC2, "train-front-end": WAV2VEC2, "train-whisper": TINY, "train-decoder": TINY}


def prepare(job: str, rows: list[dict], precision: str) -> Callable[[], object]:
    """The job's work, with the tricks that are on now."""
    paths = [row["audio"] for row in rows]
    if not job.startswith("train"):
        asr = minasr.load(JOBS[job], device="cpu", precision="int8" if "int8" in job else precision)
        transcribe = partial(asr.transcribe, language="en" if JOBS[job] == TINY else None, guards=False)
        if "long" in job:  # the clips as one recording, several times over
            return partial(transcribe, np.concatenate([audio.read(Clip(path)) for path in paths] * 5), 16000)
        return lambda: [transcribe(path) for path in paths] if "clip" in job else transcribe(paths)

    checkpoint = minasr.load_checkpoint(JOBS[job], language="en")
    if JOBS[job] == WAV2VEC2:
        checkpoint.model.wav2vec2.feature_extractor.requires_grad_(job == "train-front-end")
        checkpoint.model.wav2vec2.encoder.layers.layerdrop = 0
    if job == "train-decoder":
        checkpoint.model.encoder.requires_grad_(False)
    model = for_training(checkpoint.model, World().device, "fp32", fast=True, compiled=False, exact=False).train()
    batch = checkpoint.collate(paths[:3], [row["text"].capitalize() for row in rows[:3]])
    optimizer, scaler = make_optimizer(checkpoint.model, 0.0), torch.amp.GradScaler("cpu", enabled=False)
    return lambda: train_step(model, [batch], optimizer, scaler, 0.0, 1.0, World())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--tricks", nargs="+", choices=TRICKS, help="default: all that apply to the job")
    parser.add_argument("--clips", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", default="fp32", help="of the decoding jobs")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    rows = read_manifest(options.manifest)[: options.clips]
    keep_freed_memory()
    if options.once:
        prepare(options.jobs[0], rows, options.precision)()
        return finish()

    def seconds(trick: str, work: Callable[[], object]) -> float:
        os.environ["MINASR_WITHOUT"] = trick
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def peak(job: str, trick: str) -> float:
        flags = "--once", "--jobs", job, "--clips", options.clips, "--precision", options.precision
        return in_own_process(__file__, options.manifest, *flags, MINASR_WITHOUT=trick)["peak_mb"]

    for job in options.jobs:
        os.environ["MINASR_WITHOUT"] = ""
        with_all, table = prepare(job, rows, options.precision), []
        seconds("", with_all)  # a warm-up
        full_peak = peak(job, "") if options.memory else None
        for trick in (trick for trick in options.tricks or TRICKS if job in TRICKS[trick]):
            os.environ["MINASR_WITHOUT"] = trick
            without = prepare(job, rows, options.precision)
            seconds(trick, without)
            pairs = [(seconds(trick, without), seconds("", with_all)) for _ in range(options.repeats)]
            slower, faster = map(min, zip(*pairs, strict=True))
            memory = f"{peak(job, trick) / full_peak - 1:+.0%}" if full_peak else ""
            table.append([trick, f"{slower / faster - 1:+.0%}", memory])
        print_table([f"{job}, without", "time", "peak memory"], table)
    return None


if __name__ == "__main__":
    main()
