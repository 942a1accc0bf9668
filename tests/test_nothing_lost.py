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
from hypothesis import HealthCheck, given, settings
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
    flags = flags_of(**quick | {"max_steps": 100_000, "eval_every": 50_000})
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    run = subprocess.Popen([sys.executable, "-m", "minasr", "train", *flags], env=child_environment(), **pipe)
    next(line for line in run.stdout if line.startswith(b"step 0"))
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
    runs = {}
    for model, name in (("ctc", "layer"), ("s2t", "s2t"), ("whisper", "whisper")):
        out = tmp_path_factory.mktemp("finished") / "run"
        runs[model] = {"model": model, "init": folders[name], **tones, "test": tones["valid"], "out": out, "lr": 1e-3}
        run_training(**runs[model], max_steps=1, language="en" if model == "whisper" else None)
    return runs


def damage(path, how, share):
    data = path.read_bytes()
    path.unlink()  # also because best/ and last/ may share their weights
    if how != "removed":
        path.write_bytes(data[: int(share * len(data))] if how == "cut short" else b"")


def works_or_names(cli, path, *command):
    status, _, err = cli(*command)
    assert status == 0 or (status == 2 and path.name in err), f"{path}: {command[0]} said {err}"
    return status


DAMAGE = pytest.mark.parametrize("how", ["cut short", "emptied", "removed"])
FAMILIES = pytest.mark.parametrize("model", ["ctc", "s2t", "whisper"])
ANYWHERE = settings(max_examples=2, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.slow
@FAMILIES
@DAMAGE
@ANYWHERE
@given(data=st.data())
def test_damage_to_any_file_of_a_run(finished_runs, cli, model, how, data):
    run, share = finished_runs[model], data.draw(st.floats(0.05, 0.95)) if how == "cut short" else 0
    for original in sorted(path for path in run["out"].rglob("*.*") if path.stat().st_size):
        shutil.rmtree("run", ignore_errors=True), shutil.copytree(run["out"], "run")
        damage(path := "run" / original.relative_to(run["out"]), how, share)
        if path.parent.name == "best":
            works_or_names(cli, path, "transcribe", "--checkpoint", "run", run["valid"].with_name("valid0.wav"))
        if works_or_names(cli, path, "train", *flags_of(**run | {"out": "run", "max_steps": 2})) == 0:
            assert [line["step"] for line in read_jsonl("run/metrics.jsonl")] == [0, 1, 2], f"{path}: it began again"
        elif path != Path("run/last/model.safetensors"):
            assert same_weights("run/last", run["out"] / "last")


@pytest.mark.slow
@FAMILIES
@DAMAGE
@ANYWHERE
@given(data=st.data())
def test_damage_to_any_file_of_a_model(finished_runs, cli, model, how, data):
    run, share = finished_runs[model], data.draw(st.floats(0.05, 0.95)) if how == "cut short" else 0
    sound = run["valid"].with_name("valid0.wav")
    for original in sorted(run["init"].iterdir()):
        for folder in ("model", "run", "mean"):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(run["init"], "model")
        damage(path := Path("model", original.name), how, share)
        works_or_names(cli, path, "transcribe", "--checkpoint", "model", sound, "--no-guards")
        works_or_names(cli, path, "eval", "--checkpoint", "model", "--data", run["valid"])
        works_or_names(cli, path, "check", run["valid"], "--model", model, "--init", "model")
        works_or_names(cli, path, "average", "model", run["init"], "--out", "mean")
        works_or_names(
            cli, path, "train", *flags_of(**run | {"init": "model", "out": "run", "test": None, "max_steps": 0})
        )
