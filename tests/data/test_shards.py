"""WebDataset tar files and Parquet, read in order and shuffled by shard and in a buffer."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.core.types import UserError
from minasr.data import sampler
from minasr.data.formats.sources import expand_braces, open_corpus
from minasr.options import ReadOptions
from minasr.training.trainer import Trainer

from helpers import read_jsonl, run_training, same_weights


def write_shards(manifest, kind, size=6):
    rows = [row | {"bytes": (manifest.parent / row["audio"]).read_bytes()} for row in read_jsonl(manifest)]
    Path("shards").mkdir()
    for number, first in enumerate(range(0, len(rows), size)):
        path, own = f"shards/part-{number:03}.{kind}", rows[first : first + size]
        if kind == "parquet":
            arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
            table = [{"audio": {"bytes": row["bytes"], "path": row["audio"]}, "text": row["text"]} for row in own]
            parquet.write_table(arrow.Table.from_pylist(table), path, row_group_size=2)
            continue
        with tarfile.open(path, "w") as tar:
            for row in own:
                label = (".json", json.dumps({"text": row["text"]})) if number % 2 else (".txt", row["text"] + "\n")
                for suffix, data in ((".wav", row["bytes"]), (label[0], label[1].encode())):
                    member = tarfile.TarInfo(Path(row["audio"]).stem + suffix)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def test_brace_patterns():
    assert expand_braces("{a,b}-{09..10}.tar") == ["a-09.tar", "a-10.tar", "b-09.tar", "b-10.tar"]


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_eval_and_check_read_a_folder_or_a_pattern(tone_model, tones, cli, kind):
    write_shards(tones["train"], kind)
    asr = minasr.load(shutil.copytree(Path(tone_model) / "best", "model"))  # which knows nothing of the run's clips
    wanted = minasr.evaluate(asr, tones["train"])
    for source in ("shards", f"shards/part-{{000..003}}.{kind}"):
        found = minasr.evaluate(asr, source)
        assert (found.hypotheses, found.wer) == (wanted.hypotheses, wanted.wer)
    status, out, _ = cli("check", "--init", tone_model, "shards")
    assert status == 0 and "24" in out


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_each_clip_is_seen_once_an_epoch_and_resuming_is_exact(quick, monkeypatch, kind):
    write_shards(quick["train"], kind)
    settings = quick | {"train": "shards", "max_steps": None, "epochs": 2, "device": "cpu"}
    seen, record = [], Trainer.record_step
    monkeypatch.setattr(Trainer, "record_step", lambda *given: seen.extend(given[1].clips) or record(*given))
    assert run_training(**settings | {"out": "whole"})[0].metrics["settings"]["in_order"]
    first, second = ([clip.where for clip in epoch] for epoch in (seen[:24], seen[24:]))
    assert len(set(first)) == 24 and sorted(first) == sorted(second) and first != second
    for report in (reports := minasr.train(minasr.TrainConfig(**settings))):
        if report.kind == "step" and report.step == 5:
            reports.close()
    assert run_training(**settings)[0].step == 3 and same_weights("whole/last", quick["out"] / "last")
    assert len(list(Path("shards").iterdir())) == 4


@pytest.mark.parametrize(("kind", "kept"), [("tar", "half"), ("tar", "whole members"), ("parquet", "half")])
def test_a_cut_off_shard_is_named(tones, kind, kept):
    write_shards(tones["train"], kind)
    shard = Path(f"shards/part-002.{kind}")
    length = shard.stat().st_size // 2
    if kept == "whole members":
        with tarfile.open(shard) as tar:
            length = tar.getmembers()[4].offset
    shard.write_bytes(shard.read_bytes()[:length])
    with pytest.raises(UserError, match=shard.name):
        open_corpus("shards", "test", ReadOptions())


@given(st.lists(st.integers(1, 5), min_size=1, max_size=9), st.integers(0, 99))
def test_every_shard_is_read_from_its_start_to_its_end_a_few_at_a_time(sizes, seed):
    blocks = np.array([(shard, block) for shard, size in enumerate(sizes) for block in range(size) for _ in range(2)])
    buffers = list(sampler.shuffle_buffers(np.arange(len(blocks)), blocks, np.random.default_rng(seed)))
    order = np.concatenate(buffers)
    assert sorted(order) == list(range(len(blocks))) and max(map(len, buffers)) <= 2 * sampler.SHARDS_AT_ONCE
    assert all((np.diff(order[blocks[order, 0] == shard]) > 0).all() for shard in range(len(sizes)))
