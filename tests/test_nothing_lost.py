"""Nothing of the user's is overwritten, and no work is lost."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import soundfile
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import minasr
from minasr import utils
from minasr.types import TrainingError, UserError

from helpers import child_environment, flags_of, read_jsonl, run_training, same_weights, sung, write_jsonl


@pytest.fixture
def commands(folders, tones):
    shutil.copytree(tones["valid"].parent, "c")
    rows = read_jsonl("c/valid.jsonl")
    write_jsonl(Path("c/bad.jsonl"), [*rows, {"audio": "missing.wav", "text": "do"}])
    evaluate = "eval", "--checkpoint", folders["group"], "--data", "c/valid.jsonl"
    check = "check", "c/bad.jsonl", "--init", folders["group"], "--max-unusable", 1
    return {"--hypotheses": evaluate, "--report": evaluate, "--unusable": check}


@pytest.mark.parametrize("flag", ["--hypotheses", "--report", "--unusable"])
def test_an_output_replaces_only_its_own_kind(commands, cli, flag):
    Path("notes.txt").write_text("mine")
    for path in map(Path, ("c/valid.jsonl", "c/valid0.wav", "c/train.jsonl", "notes.txt")):
        before = path.read_bytes()
        status, out, err = cli(*commands[flag], flag, path)
        assert status == 2 and str(path) in err and not out and path.read_bytes() == before
    assert [cli(*commands[flag], flag, "out")[0] for _ in range(2)] == [0, 0] and Path("out").stat().st_size
    other = "--report" if flag != "--report" else "--hypotheses"
    assert cli(*commands[other], other, "out")[0] == 2


def test_two_outputs_cannot_be_one_file(commands, cli):
    assert cli(*commands["--report"], "--report", "out", "--hypotheses", "./out")[0] == 2 and not Path("out").exists()


def test_links_pipes_and_devices_are_written_through(commands, cli):
    command = *commands["--hypotheses"], "--hypotheses"
    os.symlink("target.jsonl", "link.jsonl"), os.mkfifo("pipe")
    assert cli(*command, "link.jsonl")[0] == 0 and os.path.islink("link.jsonl") and len(read_jsonl("target.jsonl")) == 7
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    assert cli(*command, "pipe")[0] == 0
    reader.join(10)
    assert received == [Path("target.jsonl").read_text()]


def test_a_full_disk_names_the_file_and_leaves_the_old_one(commands, cli, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cli(*commands["--report"], "--report", "r.html")
    before = Path("r.html").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    status, _, err = cli(*commands["--report"], "--report", "r.html")
    assert status == 2 and "r.html: No space left" in err and Path("r.html").read_bytes() == before
    assert not list(Path().glob("*.tmp"))


def test_a_failed_save_blames_the_disk_only_if_it_is_full(quick, monkeypatch):
    def forbidden(*_):
        raise PermissionError(13, "Permission denied", "training_state.pt")

    monkeypatch.setattr("torch.save", forbidden)
    with pytest.raises(TrainingError, match="Permission denied") as raised:
        run_training(**quick)
    assert "Make room" not in str(raised.value)


def test_a_rename_that_a_scanner_blocks_is_tried_again(monkeypatch):
    failures, replace = [PermissionError(), PermissionError()], os.replace

    def blocked(old, new):
        if failures:
            raise failures.pop()
        replace(old, new)

    monkeypatch.setattr(os, "replace", blocked)
    utils.write_atomically(Path("a"), "text")
    assert Path("a").read_text() == "text"


def test_backups_in_a_run_folder_are_kept(quick):
    run_training(**quick | {"max_steps": 3}, keep=1)
    names = ["best.old", "best.new", "last.old", "last.tmp", "checkpoints/step-00000000-good"]
    for name in names:
        shutil.copytree(quick["out"] / "best", quick["out"] / name)
    assert run_training(**quick, keep=1)[-1].step == 6
    assert all((quick["out"] / name / "model.safetensors").exists() for name in names)


def test_a_run_that_the_first_release_left_in_mid_swap_resumes(quick):
    run_training(**quick | {"max_steps": 3})
    (quick["out"] / "last").rename(quick["out"] / "last.new")
    assert run_training(**quick)[0].step == 3


def test_trained_weights_with_no_state_are_not_started_over(quick):
    settings = quick | {"lr": 1e-12}
    assert run_training(**settings)[-1].metrics["best"]["step"] == 0
    for path in quick["out"].glob("last/training_state.*"):
        path.unlink()
    shutil.copytree(quick["out"] / "last", "before")
    with pytest.raises(UserError, match="trained last/"):
        run_training(**settings)
    assert same_weights("before", quick["out"] / "last")


def test_transcribe_writes_a_file_for_each_recording_and_goes_on(tone_model, cli):
    for name, text in {"talk.wav": "do", "talk.flac": "re", "talk.wav.mp3": "mi"}.items():
        soundfile.write(name, sung(text, 0.1), 16000)
    command = "transcribe", "--checkpoint", tone_model, "talk.wav", "talk.flac", "talk.wav.mp3", "--out", "out"
    assert cli(*command)[0] == 0 and len(list(Path("out").iterdir())) == 3
    Path("out/talk.flac.txt").unlink(), Path("out/talk.wav.txt").write_text("corrected")
    status, _, err = cli(*command)
    assert status == 0 and "Keeping 2 files" in err
    assert (Path("out/talk.flac.txt").read_text(), Path("out/talk.wav.txt").read_text()) == ("re\n", "corrected")


@pytest.mark.parametrize("fault", ["no text", "bad audio"])
def test_a_bad_test_corpus_is_named_before_step_1(quick, tmp_path, fault):
    soundfile.write("a.flac", sung("do re mi fa " * 5), 16000)
    if fault == "bad audio":
        os.truncate("a.flac", os.path.getsize("a.flac") // 2)
    test = write_jsonl(tmp_path / "test.jsonl", [{"audio": "a.flac", "text": "" if fault == "no text" else "do"}])
    with pytest.raises(UserError, match="test"):
        next(minasr.train(minasr.TrainConfig(**quick, test=test)))


@pytest.mark.slow
def test_ctrl_c_saves_though_the_reader_of_its_log_has_gone(quick):
    flags = flags_of(**quick | {"max_steps": 5000, "eval_every": 5000})
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    run = subprocess.Popen([sys.executable, "-m", "minasr", "train", *flags], env=child_environment(), **pipe)
    next(line for line in run.stdout if b"step 0" in line)
    run.stdout.close()
    run.send_signal(signal.SIGINT)
    assert run.wait(120) == 130
    assert json.loads((quick["out"] / "last/training_state.json").read_text())["state"]["step"] > 0


@pytest.mark.slow
def test_the_report_is_written_though_nobody_reads_the_scores(commands):
    command = [sys.executable, "-m", "minasr", *map(str, commands["--report"]), "--report", "r.html"]
    run = subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    run.stdout.close()
    run.wait(120)
    assert Path("r.html").stat().st_size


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


FAMILIES = pytest.mark.parametrize("model", ["ctc", "s2t", "whisper"])
ONCE = settings(max_examples=1, suppress_health_check=[HealthCheck.function_scoped_fixture], phases=[Phase.generate])


@pytest.mark.slow
@FAMILIES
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
@FAMILIES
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
