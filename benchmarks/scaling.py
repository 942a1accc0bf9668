"""How time and memory grow with the size of the input.

python benchmarks/scaling.py rows MANIFEST          launch to the first training step, up to a million rows
python benchmarks/scaling.py long MANIFEST          transcribing its clips joined into 6 and 60 minutes
python benchmarks/scaling.py prepare MANIFEST       the same, beside preparing them with their text
python benchmarks/scaling.py mp3 MANIFEST           reading all the 5 s rows of those two as MP3 files
python benchmarks/scaling.py pretrain MANIFEST      pre-training on 1x and 10x its audio, and on one 2 h file
python benchmarks/scaling.py lora MANIFEST          fine-tuning whisper-small whole, and in ways that save memory
python benchmarks/scaling.py shards MANIFEST        loading an epoch from files, tar and Parquet, at 1x and 10x
python benchmarks/scaling.py teacher MANIFEST       --unlabelled with the first of --models, on 1x and 10x the audio
"""

import argparse
import io
import json
import shutil
import tarfile
import tempfile
import time
from contextlib import redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from unittest import mock

from harness import finish, in_own_process, join_clips, print_table, read_manifest, since_launch, write_manifest

WAYS_TO_FINE_TUNE = {
    "all weights": {"freeze": "none"},
    "LoRA": {"freeze": "none", "lora": 16},
    "LoRA, checkpointing": {"freeze": "none", "lora": 16, "checkpointing": True},
    "LoRA, frozen encoder": {"freeze": "encoder", "lora": 16},
}


def write_shards(rows: list[dict], folder: Path, kind: str, count: int) -> Path:
    """Each holds all the rows. Parquet has groups of 100."""
    import pyarrow.parquet

    folder.mkdir()
    table = [{"audio": {"bytes": Path(row["audio"]).read_bytes()}, "text": row["text"]} for row in rows]
    for path in (folder / f"{number}.{kind}" for number in range(count)):
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), path, row_group_size=100)
            continue
        with tarfile.open(path, "w") as tar:
            for number, row in enumerate(rows):
                tar.add(row["audio"], f"{number}{Path(row['audio']).suffix}")
                member = tarfile.TarInfo(f"{number}.txt")
                member.size = len(row["text"].encode())
                tar.addfile(member, io.BytesIO(row["text"].encode()))
    return folder


def loading_seconds(settings: dict) -> float:
    """For each clip of the run's own first epoch, with no training."""
    import minasr
    from minasr.data.sampler import Position

    with mock.patch("minasr.training.memory.split_batches_to_fit") as given_trainer:  # only to get hold of the trainer
        reports = minasr.train(minasr.TrainConfig(**settings, init="scratch", device="cpu"))
        next(reports)
    loaders, began = given_trainer.call_args.args[0].loaders, time.perf_counter()
    plans = islice(loaders.sampler.steps(Position()), loaders.sampler.steps_left_in_epoch(Position()))
    clips = sum(len(step.clips) for step in loaders.train.steps(plans))
    return (time.perf_counter() - began) / clips


def measure(request: dict) -> None:
    import minasr
    from minasr.cli.main import keep_freed_memory
    from minasr.cli.main import main as command_line
    from minasr.data import audio
    from minasr.records import Clip

    keep_freed_memory()
    began = time.perf_counter()
    if "mp3" in request:
        rows = (Clip(request["mp3"], start=start, end=start + 5) for start in range(0, request["seconds"], 5))
        samples = sum(len(audio.read(row)) for row in rows)
        return finish(seconds=time.perf_counter() - began, note=f"{samples / 16000:.0f} s read")
    if request.pop("loading", False):
        each = loading_seconds(request)
        return finish(seconds=time.perf_counter() - began, note=f"{1000 * each:.1f} ms a clip")
    if "command" in request:
        try:
            with redirect_stdout(io.StringIO()):
                command_line(request["command"])
        except SystemExit as ended:
            if ended.code:
                raise
        return finish(
            seconds=time.perf_counter() - began, note=f"{len(Path(request['out']).read_bytes()):,} bytes written"
        )
    steps = request.pop("steps", None)  # to stop after, without the validation that ends a run
    settings = {"init": "scratch", "max_steps": 10_000, "eval_every": 10_000} | request
    for report in minasr.train(minasr.TrainConfig(**settings)):
        if report.step == steps:
            break
    other_files = sum(path.stat().st_size for path in Path(request["out"]).iterdir() if path.is_file())
    return finish(seconds=since_launch(), note=f"{other_files / 1e6:.2f} MB besides checkpoints")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "what", choices=("rows", "long", "prepare", "mp3", "pretrain", "lora", "shards", "teacher", "measure")
    )
    parser.add_argument("manifest")
    parser.add_argument("--models", nargs="+", default=["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
    options = parser.parse_args()
    if options.what == "measure":
        return measure(json.loads(options.manifest))
    rows, table = read_manifest(Path(options.manifest)), []

    def record(name: str, **request: object) -> None:
        result = in_own_process(__file__, "measure", json.dumps(request, default=str))
        table.append(
            [
                name,
                f"{result['seconds']:.1f}",
                f"{result['peak_mb']:.0f}",
                result["note"],
            ]
        )

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        valid = write_manifest(folder / "valid.jsonl", rows[:4])
        if options.what == "rows":
            for count in (10**5, 10**6):
                train = write_manifest(folder / "train.jsonl", list(islice(cycle(rows[4:]), count)))
                record(
                    f"{count:,} rows",
                    train=train,
                    valid=valid,
                    out=folder / str(count),
                    steps=1,
                    size="small",
                    batch_seconds=16,
                )
        elif options.what == "mp3":
            files = {minutes: join_clips(rows, 60 * minutes, folder / f"{minutes}.mp3") for minutes in (6, 60)}
            for minutes in (6, 60) * 3:
                record(f"{minutes} min", mp3=files[minutes], seconds=60 * minutes)
        elif options.what in ("long", "prepare"):
            for minutes in (6, 60):
                joined = join_clips(rows, 60 * minutes, folder / "joined.flac")
                for model in options.models:
                    out, flags = Path(tempfile.mkdtemp(dir=folder)), [joined, "--checkpoint", model, "--out"]
                    command = ["transcribe", *flags, out, "--format", "json"]
                    record(f"transcribe, {model}, {minutes} min", command=command, out=out / "joined.json")
                    if options.what == "prepare":
                        made = out / "rows.jsonl"
                        record(f"prepare, {model}, {minutes} min", command=["prepare", *flags, made], out=made)
        elif options.what == "shards":
            corpora = {"files": write_manifest(folder / "files.jsonl", rows[4:])}
            for kind, count in (("tar", 4), ("tar", 40), ("parquet", 4), ("parquet", 40)):
                corpora[f"{count} {kind}"] = write_shards(rows[4:], folder / f"{kind}{count}", kind, count)
            for name, train in corpora.items():
                record(name, loading=True, train=train, valid=valid, out=folder / name)
        elif options.what == "teacher":
            for name, count in (("1x", (len(rows) - 4) // 10), ("10x", (len(rows) - 4) // 10 * 10)):
                raw = write_manifest(folder / "raw.jsonl", rows[4 :: 10 if name == "1x" else 1][:count])
                record(name, unlabelled=raw, teacher=options.models[0], valid=valid, out=folder / name, steps=1)
        elif options.what == "lora":
            short = [row for row in rows if row["duration"] < 30]
            corpora = {"train": short[:8], "valid": short[-1:]}
            run = {name: write_manifest(folder / f"{name}.jsonl", some) for name, some in corpora.items()}
            run |= {"model": "whisper", "init": "openai/whisper-small", "language": "en", "restyle": False}
            for name, settings in WAYS_TO_FINE_TUNE.items():
                record(name, **run, **settings, out=folder / name, max_steps=2, batch_seconds=60)
                shutil.rmtree(folder / name)
        else:
            corpora = {
                "1x": [options.manifest],
                "10x": [options.manifest] * 10,
                "one 2 h file": [join_clips(rows, 7200, folder / "long.flac")],
            }
            for name, train in corpora.items():
                record(name, model="pretrain", train=train, valid=valid, out=folder / name, steps=40, batch_seconds=40)
    return print_table([options.what, "seconds", "peak MB", ""], table)


if __name__ == "__main__":
    main()
