"""Output files never replace a user's own."""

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

from minasr import files

from helpers import child_environment, flags_of, read_jsonl, sung, write_jsonl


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


def test_a_rename_that_a_scanner_blocks_is_tried_again(monkeypatch):
    failures, replace = [PermissionError(), PermissionError()], os.replace

    def blocked(old, new):
        if failures:
            raise failures.pop()
        replace(old, new)

    monkeypatch.setattr(os, "replace", blocked)
    files.write_atomically(Path("a"), "text")
    assert Path("a").read_text() == "text"


def test_a_journal_passes_over_a_line_that_was_cut_short():
    journal = Path("journal")
    assert files.read_json_lines(journal) == []
    files.append_json_line(journal, {"a": 1}), files.append_json_line(journal, {"b": 2})
    journal.write_bytes(journal.read_bytes()[:-2])
    files.append_json_line(journal, ["c"])
    assert files.read_json_lines(journal) == [{"a": 1}, ["c"]]


def test_printed_transcripts_keep_their_order_and_make_one_table(tone_model, cli):
    soundfile.write("short.wav", sung("do", 0.1), 16000), soundfile.write("long.wav", sung("re mi fa", 0.1), 16000)
    command = "transcribe", "--checkpoint", tone_model, "gone.wav", "short.wav", "long.wav"
    assert cli(*command)[:2] == (2, "short.wav\tdo\nlong.wav\tre mi fa\n")
    rows = cli(*command, "--format", "csv")[1].splitlines()
    assert [row.split(",")[3] for row in rows] == ["text", "do", "re mi fa"]


def test_transcribe_writes_a_file_for_each_recording_and_goes_on(tone_model, cli):
    for name, text in {"talk.wav": "do", "talk.flac": "re", "talk.wav.mp3": "mi"}.items():
        soundfile.write(name, sung(text, 0.1), 16000)
    command = "transcribe", "--checkpoint", tone_model, "talk.wav", "talk.flac", "talk.wav.mp3", "--out", "out"
    assert cli(*command)[0] == 0 and len(list(Path("out").glob("[!.]*"))) == 3
    Path("out/talk.flac.txt").unlink(), Path("out/talk.wav.txt").write_text("corrected")
    status, _, err = cli(*command)
    assert status == 0 and "Keeping 2 files" in err
    assert (Path("out/talk.flac.txt").read_text(), Path("out/talk.wav.txt").read_text()) == ("re\n", "corrected")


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
