"""Every family on a GPU, through the real loop and the real decoder: python benchmarks/gpu.py

It needs no network: the audio is noise, and the weights are random, at the published models' sizes. Random weights
never stop writing, so Whisper's and Speech2Text's transcripts are cut at TOKENS. With several GPUs, it also trains on
all of them, plain and with --shard, from tar shards. It prints a table of speeds and memory.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import soundfile
import torch

import minasr
from minasr import devices

from harness import ROOT, print_table

sys.path.append(str(ROOT / "tests"))
import helpers  # noqa: E402  # which writes model folders with no network

SECONDS, TOKENS, STEPS, WARM_STEPS = 10, 32, 12, 4
_CONFORMER = {"hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 4096}
_PARAKEET = _CONFORMER | {"num_attention_heads": 8, "subsampling_conv_channels": 256, "conv_kernel_size": 9}
_GRANITE = _CONFORMER | {"num_hidden_layers": 16, "num_attention_heads": 8, "subsample_layers": [0, 1]}
_GRANITE |= {"context_size": 128, "max_position_embeddings": 512}
_WAV2VEC2 = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}


def stacks(width: int, heads: int, inner: int, encoder_layers: int, decoder_layers: int) -> dict[str, int]:
    sizes = {"d_model": width, "encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_attention_heads": heads, f"{side}_ffn_dim": inner}
    return sizes


# name -> what writes its folder, the settings of its real size, and others
MODELS = {
    "wav2vec2-base": (helpers.save_wav2vec2, _WAV2VEC2 | {"conv_dim": [512] * 7}, {}),
    "s2t-small": (helpers.save_s2t, stacks(256, 4, 2048, 12, 6), {"max_target_positions": TOKENS}),
    "whisper-small": (helpers.save_whisper, stacks(768, 12, 3072, 12, 12), {"max_target_positions": TOKENS}),
    "parakeet-tdt": (helpers.save_parakeet, _PARAKEET, {}),
    "parakeet-ctc": (helpers.save_parakeet, _PARAKEET, {"kind": "ctc"}),
    "granite": (helpers.save_granite, _GRANITE, {}),
    "w2v-bert": (helpers.save_w2v_bert, _CONFORMER | {"num_attention_heads": 16}, {}),
}


def write_shard(path: Path, clips: int) -> str:
    with tarfile.open(path, "w") as tar:
        for number in range(clips):
            sound = io.BytesIO()
            soundfile.write(
                sound, helpers.noise(SECONDS * 16000, hash((path.name, number)) % 2**32), 16000, format="WAV"
            )
            for suffix, data in ((".wav", sound.getvalue()), (".txt", b"do re mi fa")):
                member = tarfile.TarInfo(f"{number}{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return str(path)


def peak_memory() -> str:
    """The GPU's, since it was last asked."""
    if not torch.cuda.is_initialized():
        return "no GPU memory"
    peak = torch.cuda.max_memory_allocated() / 1e9
    torch.cuda.reset_peak_memory_stats()
    return f"{peak:.1f} GB"


def decoding_speed(folder: Path, clips: int, device: str, **settings: object) -> str:
    asr, waves = minasr.load(folder, device=device, **settings), [helpers.noise(SECONDS * 16000)] * clips
    for _ in range(2):  # the first is a warm-up
        began = time.perf_counter()
        asr.transcribe(waves, 16000, guards=False)
    return f"{clips * SECONDS / (time.perf_counter() - began):.0f}"


def training_speed(settings: dict) -> str:
    """It stops before the last step, which would validate and save."""
    peak_memory()
    with tempfile.TemporaryDirectory() as scratch:
        config, times, seconds = minasr.TrainConfig(**{"out": f"{scratch}/run"} | settings), [], []
        with closing(minasr.train(config)) as reports:
            for report in (report for report in reports if report.kind == "step"):
                times.append(time.perf_counter()), seconds.append(report.metrics["audio_seconds"])
                if report.step == STEPS:
                    break
    return f"{np.sum(seconds[WARM_STEPS:]) / (times[-1] - times[WARM_STEPS - 1]):.0f}, in {peak_memory()}"


def on_ranks(ranks: int, settings: dict) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), __file__, "--rank-of"]
        command = [*launch, json.dumps(settings | {"out": f"{scratch}/run"})]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count())
    parser.add_argument("--clips", type=int, default=8, help="in a training batch; decoding takes four times as many")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try this script")
    parser.add_argument("--compile", nargs="*", choices=MODELS, default=["whisper-small", "parakeet-tdt"])
    parser.add_argument("--rank-of", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        speed = training_speed(options.rank_of)
        return print(speed) if os.environ["RANK"] == "0" else None

    device, table = devices.choose_device(options.device), []
    half = devices.training_precision("auto", device)
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            save, sizes, others = MODELS[name]
            folder = save(Path(scratch, "model"), **others, **{} if options.tiny else sizes)
            settings = {"init": str(folder), "device": options.device, "max_steps": STEPS + 1, "eval_every": STEPS + 1}
            settings |= {"batch_seconds": options.clips * SECONDS, "restyle": False, "freeze": "none", "lr": 1e-6}
            settings |= {"valid": write_shard(Path(scratch, "valid.tar"), 1)}
            settings |= {"train": [write_shard(Path(scratch, f"{at}.tar"), 2 * options.clips) for at in range(4)]}
            if "num_hidden_layers" in sizes and "conv_dim" not in sizes:  # a Conformer, all of which is to be trained
                settings |= {"train_layers": 2 if options.tiny else sizes["num_hidden_layers"], "lora": 0}
            settings |= {"language": "en"} if "whisper" in name else {}
            ways = [{"precision": "fp32"}, {"precision": half}, {"precision": half, "compile": True}]
            row = [
                decoding_speed(folder, 4 * options.clips, options.device, **way)
                for way in ways[: 2 + (name in options.compile)]
            ]
            row = [name, *row, *[""] * (3 - len(row)), training_speed(settings)]
            row += [
                on_ranks(options.ranks, settings | {"shard": shard}) for shard in (False, True) if options.ranks > 1
            ]
            table.append(row)
            print(*row, sep=" | ", file=sys.stderr)
    header = [f"audio s/s on {devices.describe(device)}", "decoding, fp32", half, "--compile", f"training, {half}"]
    return print_table(header + [f"{options.ranks} ranks", "--shard"] * (options.ranks > 1), table)


if __name__ == "__main__":
    main()
