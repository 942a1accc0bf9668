"""minasr against its peers, in turn, on the same clips and cores: python benchmarks/compare.py MANIFEST

The manifest is JSON Lines with `audio` (16 kHz mono), `text` and `duration`. Needs the `bench` extra.
"""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from minasr.core.wer import total
from minasr.fast.kernels import cpu_features
from minasr.records import Clip
from minasr.scoring.error_rates import score_clip

from contenders import GRANITE, PARAKEET
from harness import ALLOCATOR, in_own_process, join_clips, print_table, read_manifest, spread, write_manifest

CONTENDERS, PEERS = Path(__file__).with_name("contenders.py"), Path(__file__).with_name("peers.py")
WAV2VEC2, TINY = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"
_OPENVINO = [("openvino", "default"), ("openvino", "int8")]
_EXPORTED = ("fp32", "int8", "dynamic-int8")
_SHERPA_ONNX, _ONNX = ([(runtime, precision) for precision in _EXPORTED] for runtime in ("sherpa-onnx", "onnx"))
_WHISPER = (
    [4, 16],
    [("faster-whisper", "float32"), ("faster-whisper", "int8"), *_OPENVINO, ("openvino", "int8-weights")],
)
# job -> model, beam, the batch sizes to try for Transformers, and the other peers as (runtime, precision)
INFERENCE = {
    "ctc": (WAV2VEC2, 1, [1, 4], [("onnxruntime", "float32"), ("onnxruntime", "int8"), *_OPENVINO]),
    "parakeet": (PARAKEET, 1, [1, 4], [("transformers", "4 in bfloat16"), *_SHERPA_ONNX, *_OPENVINO]),
    "granite": (GRANITE, 1, [1, 4], _ONNX),
    "tiny": (TINY, 1, *_WHISPER),
    "tiny-beam5": (TINY, 5, *_WHISPER),
    "tiny-long": (TINY, 1, [], [("faster-whisper-batched", "int8")]),
    "tiny-clip": (TINY, 1, [], [("faster-whisper", "int8")]),
    "small": ("openai/whisper-small", 1, *_WHISPER),
}
# The jobs and the peers of docs/performance.md, which are the default. Naming --runtimes gives the others.
USUAL_PEERS = {
    "granite": [("onnx", "fp32"), ("onnx", "dynamic-int8")],
    "parakeet": [("sherpa-onnx", "dynamic-int8")],
    "ctc": [("onnxruntime", "float32"), ("onnxruntime", "int8")],
    "tiny": [("faster-whisper", "int8"), ("transformers", "16")],
    "tiny-clip": [("faster-whisper", "int8")],
    "tiny-long": [("faster-whisper-batched", "int8")],
}
# job -> model, and the longest clip
TRAINING = {"train-ctc": (WAV2VEC2, float("inf")), "train-whisper": (TINY, 12)}
TRAINING |= {"train-parakeet": (PARAKEET, 12), "train-granite": (GRANITE, 12)}


def rows_for(job: str, rows: list[dict], folder: Path) -> list[dict]:
    """The manifest's; or its clips joined into 10 minutes; or ten times its clip that is nearest to 5 s."""
    if job.endswith("-clip"):
        return [min(rows, key=lambda row: abs(row["duration"] - 5))] * 10
    if not job.endswith("-long"):
        return rows
    joined = join_clips(rows, 600, folder / "joined.flac")
    return [{"audio": str(joined), "duration": 600, "text": joined.with_suffix(".txt").read_text()}]


def minasr_versions(options: argparse.Namespace, round_number: int) -> list[tuple[str, dict[str, str]]]:
    """This checkout and any baseline, each as a note for its name and its environment. They take turns to go first.

    Both get the allocator's settings that minasr's command line makes.
    """
    versions = [("", ALLOCATOR)]
    if options.baseline:
        versions.append((", baseline", ALLOCATOR | {"PYTHONPATH": str(options.baseline.absolute())}))
    return versions[::-1] if round_number % 2 else versions


def inference(job: str, options: argparse.Namespace) -> None:
    model, beam, sizes, peers = INFERENCE[job]
    sizes, runs = options.batch_sizes or sizes, defaultdict(list)
    if options.runtimes:
        peers = [peer for peer in peers if peer[0] in options.runtimes]
        sizes = sizes if "transformers" in options.runtimes else []
    elif job in USUAL_PEERS:
        peers, sizes = USUAL_PEERS[job], []
    peers = [peer for peer in peers if peer[1] in (options.peer_precisions or peer)]
    clips = read_manifest(options.manifest)[: options.clips]
    rows = rows_for(job, clips, options.converted)
    arguments = beam, write_manifest(options.converted / "job.jsonl", rows), clips[0]["audio"], "1" * ("clip" in job)

    def run(runtime: str, variant: str, note: str = "", **variables: str) -> float:
        source = model
        if runtime not in ("minasr", "transformers"):
            source = str(options.converted / f"{runtime.removesuffix('-batched')}-{Path(model).name}")
            if not Path(source).exists():
                in_own_process(PEERS, runtime.removesuffix("-batched"), model, source, options.manifest)
        name = f"{runtime}, {'batch ' * variant[0].isdigit()}{variant}{note}"
        result = in_own_process(CONTENDERS, "infer", runtime, variant, source, *arguments, **variables)
        print(f"{job}: {name}: {result['seconds']:.1f} s", file=sys.stderr)
        runs[name].append(result)
        return result["seconds"]

    for round_number in range(options.repeats):
        for precision in options.precisions:
            for note, variables in minasr_versions(options, round_number):
                run("minasr", precision, note, **variables)
        if not options.peers:
            continue
        for peer in peers:
            run(*peer)
        if sizes:
            sizes = [min(sizes, key=lambda size: run("transformers", str(size)))]  # only the best goes on
        if options.allocator:
            for peer in peers + [("transformers", str(size)) for size in sizes]:
                run(*peer, ", allocator", **ALLOCATOR)
    print_inference(job, runs, rows, "whisper-english" if "whisper" in model else "basic")


def print_inference(job: str, runs: dict[str, list[dict]], rows: list[dict], normalizer: str) -> None:
    audio, ours, table = sum(row["duration"] for row in rows), next(iter(runs.values()))[0]["texts"], []
    for name, results in sorted(runs.items()):
        texts = results[0]["texts"]
        scored = [
            score_clip(Clip("", row["text"]), text, normalizer, []) for row, text in zip(rows, texts, strict=True)
        ]
        speed = spread([audio / result["seconds"] for result in results], 2)
        wer = f"{total(each.words for each in scored).rate:.2%}"
        same = sum(a == b for a, b in zip(ours, texts, strict=True))
        memory = spread([result["peak_mb"] for result in results], 0)
        table.append([name, speed, wer, same, memory, spread([result["first"] for result in results])])
    print_table([job, "audio s/s", "WER", f"same text, of {len(rows)}", "peak MB", "s to first text"], table)


def training(job: str, options: argparse.Namespace) -> None:
    (model, longest), runs = TRAINING[job], defaultdict(list)
    rows = [row for row in read_manifest(options.manifest) if row["duration"] < longest][: options.clips]
    if model != WAV2VEC2:  # capitals would give both sides needlessly long labels
        rows = [row | {"text": row["text"].capitalize()} for row in rows]
    peers: dict[str, dict[str, str]] = {}
    if options.peers:
        peers = {"Trainer": {}} | ({"Trainer, allocator": ALLOCATOR} if options.allocator else {})
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_manifest(Path(folder, "train.jsonl"), rows)
        write_manifest(Path(folder, "one.jsonl"), rows[:1])
        for round_number in range(options.repeats):
            ours = {f"minasr{note}": variables for note, variables in minasr_versions(options, round_number)}
            for name, variables in (ours | peers).items():
                runs[name].append(in_own_process(CONTENDERS, "train", name, model, manifest, **variables))
                print(f"{job}: {name}: {runs[name][-1]['seconds']:.1f} s", file=sys.stderr)
    audio = sum(row["duration"] for row in rows) * (3 if model in (PARAKEET, GRANITE) else 1)  # their epochs
    table = [
        [name, spread([audio / run["seconds"] for run in results], 2), spread([run["peak_mb"] for run in results], 0)]
        for name, results in runs.items()
    ]
    print_table([job, "audio s/s", "peak MB"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=[*INFERENCE, *TRAINING], default=list(USUAL_PEERS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clips", type=int, metavar="N", help="take only the first N clips")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"], help="minasr's")
    parser.add_argument("--peer-precisions", nargs="+", help="only these")
    parser.add_argument("--runtimes", nargs="+", help="these peers, such as transformers or openvino")
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="to try for Transformers")
    parser.add_argument(
        "--allocator",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="also give the peers minasr's settings",
    )
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True, help="run the other programs")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="also run the minasr in this folder")
    parser.add_argument("--converted", type=Path, default=Path("build/peers"), help="where the peers' models are kept")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "minasr").is_dir():  # the installed minasr would run in its place
        parser.error(f"--baseline {options.baseline} has no minasr/ folder.")
    options.converted = options.converted.absolute()
    options.converted.mkdir(parents=True, exist_ok=True)
    extras = [
        name for name in ("avx2", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_tile") if cpu_features().get(name)
    ]
    print(
        f"{cpu_features().get('cpu_name')} ({', '.join(extras)}), {os.cpu_count()} cores, torch {torch.__version__}\n"
    )
    for job in options.jobs:
        (inference if job in INFERENCE else training)(job, options)


if __name__ == "__main__":
    main()
