"""`transcribe --out`: no file is stale, none of the user's is lost, and none holds an absolute path."""

import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile

from minasr import files

from helpers import read_jsonl, sung


def record(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, sung(text, 0.1), 16000)


def transcripts():
    return {path.relative_to("out").as_posix(): path.read_text().strip() for path in Path("out").rglob("*.txt")}


@pytest.fixture
def transcribe(tone_model, cli):
    record("mon/call.wav", "do"), record("tue/call.wav", "re")
    return lambda *words: cli("transcribe", "--checkpoint", tone_model, "--out", "out", *words)


def test_a_second_recording_with_the_first_ones_name_is_refused_and_the_others_go_on(transcribe):
    record("tue/other.wav", "mi")
    assert transcribe("mon")[0] == 0
    status, _, err = transcribe("tue")
    assert status == 2 and "mon/call.wav" in err and transcripts() == {"call.txt": "do", "other.txt": "mi"}


def test_a_recording_that_changed_is_noticed_though_its_size_and_date_did_not(transcribe):
    assert transcribe("mon")[0] == 0
    before = os.stat("mon/call.wav")
    record("mon/call.wav", "re")
    os.utime("mon/call.wav", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat("mon/call.wav").st_size == before.st_size
    assert transcribe("mon")[0] == 2 and transcripts() == {"call.txt": "do"}
    Path("out/call.txt").unlink()
    assert transcribe("mon")[0] == 0 and transcripts() == {"call.txt": "re"}


def test_finished_work_is_skipped_with_no_model_even_after_a_move(transcribe, monkeypatch):
    assert transcribe("mon")[0] == 0
    Path("out/call.txt").write_text("corrected")
    monkeypatch.setattr("minasr.cli.recordings.load_recognizer", None)
    assert transcribe("mon", "--batch-seconds", 9)[0] == 0
    Path("mon").rename("monday")
    assert transcribe("monday")[0] == 0 and transcripts() == {"call.txt": "corrected"}


@pytest.mark.parametrize("change", ["flags", "model", "hotwords"])
def test_other_settings_replace_a_file_unless_it_was_edited(transcribe, tone_model, change):
    shutil.copytree(tone_model / "best", "model")
    Path("fa").write_text("do")
    command = ["mon", "tue", "--checkpoint", "model", "--hotwords", "fa"]
    assert transcribe(*command)[0] == 0
    Path("out/tue/call.txt").write_text("do")  # which is what minasr wrote for the other recording
    if change == "flags":
        command += ["--beam", 2]
    else:
        os.utime("model/model.safetensors" if change == "model" else "fa", (1, 1))
    status, _, err = transcribe(*command)
    assert status == 2 and "Wrote 1 file" in err and "edited" in err and transcripts()["tue/call.txt"] == "do"


def test_a_file_from_elsewhere_is_neither_trusted_nor_replaced_unless_it_is_empty(transcribe):
    Path("out").mkdir(), Path("out/call.txt").write_text("mine")
    assert transcribe("mon")[0] == 2 and transcripts() == {"call.txt": "mine"}
    Path("out/call.txt").write_text("")
    assert transcribe("mon")[0] == 0 and transcripts() == {"call.txt": "do"}


def test_the_file_to_align_is_not_replaced(transcribe):
    assert transcribe("mon")[0] == 0
    assert transcribe("mon", "--align", "out/call.txt")[0] == 2 and transcripts() == {"call.txt": "do"}


@pytest.mark.parametrize("step", ["os.unlink", "minasr.files.append_json_line", "minasr.files.rename"])
def test_the_next_run_finishes_one_that_was_stopped(transcribe, monkeypatch, step):
    def stop(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(step, stop), patch.setattr(Path, "unlink", stop)  # a kill leaves no time to clean up
        assert transcribe("mon", "tue")[0] == 130 and all(transcripts().values())
    assert transcribe("mon", "tue")[0] == 0 and transcripts() == {"mon/call.txt": "do", "tue/call.txt": "re"}


def test_a_recording_keeps_its_outputs_name_when_others_join_it(transcribe):
    assert transcribe("mon")[0] == transcribe("mon", "tue")[0] == transcribe("tue")[0] == 0
    assert transcripts() == {"call.txt": "do", "tue/call.txt": "re"}
    record("call.wav", "mi")
    assert transcribe(".")[0] == 0 and transcripts() == {"call.txt": "do", "tue/call.txt": "re", "call.wav.txt": "mi"}


def test_long_names_in_chinese_are_written(transcribe):
    stem = "会" * 83  # 249 bytes
    record(f"long/{stem}ab.wav", "do"), record(f"long/{stem}ac.wav", "re")
    assert transcribe("long", "--format", "txt,json")[0] == 0
    assert transcripts() == {f"{stem}ab.txt": "do", f"{stem}ac.txt": "re"}
    assert sorted(json.loads(path.read_text())["text"] for path in Path("out").glob("*.json")) == ["do", "re"]


def test_outputs_name_their_recording_from_their_own_folder(transcribe, tone_model, cli):
    pytest.importorskip("pympi")
    record("my calls/é.wav", "do")
    assert transcribe(Path("my calls").absolute(), "--format", "json,csv,eaf", "--out", "a/b/c")[0] == 0
    for path in Path("a/b/c").iterdir():
        assert "../../../my calls/" in path.read_text() and str(Path.cwd()) not in path.read_text()
    for format in ("json", "csv"):
        out = cli("transcribe", "--checkpoint", tone_model, "my calls", "--format", format)[1]
        assert "my calls/é.wav" in out and str(Path.cwd()) not in out


def test_a_path_on_another_drive_stays_absolute(monkeypatch):
    def across_drives(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    monkeypatch.setattr(os.path, "relpath", across_drives)
    assert files.path_from(Path("out.csv"), "a.wav") == Path("a.wav").resolve().as_posix()


@pytest.mark.parametrize(("name", "kind"), [("my é.wav", "audio/x-wav"), ("my é.flac", "audio/*")])
def test_elan_gets_the_address_and_the_media_type_that_it_expects(transcribe, name, kind):
    pytest.importorskip("pympi")
    record(f"out/in/{name}", "do")
    assert transcribe("out/in", "--format", "eaf")[0] == 0
    media = ElementTree.parse("out/my é.eaf").find("HEADER/MEDIA_DESCRIPTOR")
    assert (media.get("RELATIVE_MEDIA_URL"), media.get("MIME_TYPE")) == (f"./in/{name}", kind)


def test_tiers_are_named_after_their_channel_which_prepare_follows(transcribe, tone_model, cli):
    pytest.importorskip("pympi"), pytest.importorskip("praatio")
    soundfile.write("call.wav", np.stack([sung("do", 0.1), sung("re", 0.1)], axis=1), 16000)
    assert transcribe("call.wav", "--channel", 1, "--format", "eaf,textgrid")[0] == 0
    assert transcribe("call.wav", "--channel", 0, "--format", "eaf,textgrid")[0] == 2
    for text in (Path("out/call.eaf").read_text(), Path("out/call.TextGrid").read_text()):
        assert '"transcript@channel-1"' in text and '"words@channel-1"' in text
    shutil.copy("out/call.eaf", "call.eaf")
    assert [cli("prepare", "call.wav", "--checkpoint", tone_model, "--out", "p.jsonl")[0] for _ in range(2)] == [0, 0]
    assert [(row["text"], row["channel"], row.get("speaker")) for row in read_jsonl("p.jsonl")] == [("re", 1, None)]
