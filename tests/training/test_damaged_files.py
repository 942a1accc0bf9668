"""A damaged file is passed over or named."""

import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from helpers import flags_of, read_jsonl, run_training, same_weights, write_jsonl


@pytest.fixture(scope="module")
def finished_runs(folders, tones, tmp_path_factory):
    few = write_jsonl(tones["train"].with_name("few.jsonl"), read_jsonl(tones["train"])[:2])
    one = write_jsonl(tones["train"].with_name("one.jsonl"), read_jsonl(tones["valid"])[:1])
    runs = {}
    for model, name in (("ctc", "layer"), ("s2t", "s2t"), ("whisper", "whisper")):
        out = tmp_path_factory.mktemp("finished") / "run"
        runs[model] = {"model": model, "init": folders[name], "train": few, "valid": one, "test": one, "out": out}
        run_training(**runs[model], max_steps=1, language="en" if model == "whisper" else None)
    return runs


def works_or_names(cli, path, *command):
    status, _, err = cli(*command)
    assert status == 0 or (status == 2 and path.name in err), f"{path}: {command[0]} said {err}"
    return status


def damaged_copies(folder, copy, random, besides=None):
    """Yields each file in turn as it is cut short, emptied and removed. Those in `besides` are passed over."""
    for original in sorted(path for path in folder.rglob("*.*") if path.stat().st_size):
        name, data = original.relative_to(folder), original.read_bytes()
        for content in (
            () if besides and (besides / name).exists() else (data[: random.randrange(len(data))], b"", None)
        ):
            for stale in ("model", "run", "mean"):
                shutil.rmtree(stale, ignore_errors=True)
            path = Path(shutil.copytree(folder, copy), name)
            path.unlink() if content is None else path.write_bytes(content)
            yield path


every_family = pytest.mark.parametrize("model", ["ctc", "s2t", "whisper"])
ONCE = settings(max_examples=1, suppress_health_check=[HealthCheck.function_scoped_fixture], phases=[Phase.generate])


@pytest.mark.slow
@every_family
@ONCE
@given(random=st.randoms(use_true_random=True))
def test_damage_to_any_file_of_a_run(finished_runs, cli, model, random):
    run, covered = finished_runs[model], None if model == "ctc" else finished_runs["ctc"]["out"]
    for path in damaged_copies(run["out"], "run", random, besides=covered):
        if path.parent.name == "best":
            works_or_names(cli, path, "eval", "--checkpoint", "run", "--data", run["valid"])
        if works_or_names(cli, path, "train", *flags_of(**run | {"out": "run", "max_steps": 2})) == 0:
            assert [line["step"] for line in read_jsonl("run/metrics.jsonl")] == [0, 1, 2], f"{path}: it began again"
        elif path.name != "model.safetensors" and path.parent.name != "best":
            assert same_weights("run/last", run["out"] / "last")


@pytest.mark.slow
@every_family
@ONCE
@given(random=st.randoms(use_true_random=True))
def test_damage_to_any_file_of_a_model(finished_runs, cli, model, random):
    run = finished_runs[model]
    training = flags_of(**run | {"init": "model", "out": "run", "test": None, "max_steps": 0})
    for path in damaged_copies(run["init"], "model", random):
        sound = run["valid"].with_name("valid0.wav")
        works_or_names(cli, path, "transcribe", "--checkpoint", "model", sound, "--no-guards")
        works_or_names(cli, path, "eval", "--checkpoint", "model", "--data", run["valid"])
        works_or_names(cli, path, "check", run["valid"], "--model", model, "--init", "model")
        works_or_names(cli, path, "average", "model", run["init"], "--out", "mean")
        works_or_names(cli, path, "train", *training)
