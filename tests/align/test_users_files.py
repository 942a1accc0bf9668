"""A file beside a recording is used or named, and nothing of the user's is lost."""

import errno
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import soundfile

from minasr import files, prepare, transcribe
from minasr.align.transcripts import joined, key_of, transcript_beside, written_words
from minasr.core.types import UserError
from minasr.data.formats.folders import read_transcript
from minasr.options import ReadOptions

from helpers import read_jsonl, sung


@pytest.fixture
def prepare_in(tone_model, cli):
    for folder in ("in", "other"):
        Path(folder).mkdir()
        soundfile.write(f"{folder}/talk.wav", np.pad(sung("do re mi fa"), 8000), 16000)
    return lambda source="in", *flags: cli("prepare", source, "--checkpoint", tone_model, "--out", "p.jsonl", *flags)


@pytest.mark.parametrize(
    "name", ["Tälk.srt", "tälk.EN.srt", "tälk.English.srt", "tälk.en_US.srt", "tälk.en.sdh.srt", "ta\u0308lk.srt"]
)
def test_a_transcript_is_found_however_it_is_named(tmp_path, name):
    Path(name).touch()
    assert unicodedata.normalize("NFC", transcript_beside(tmp_path / "tälk.mp4").name) == unicodedata.normalize(
        "NFC", name
    )


def test_a_language_may_be_named_and_another_one_is_refused(tmp_path):
    Path("talk.en.srt").touch(), Path("film.eng.srt").touch()
    with pytest.raises(UserError, match="not in de.*--text-suffix .en.srt"):
        transcript_beside(tmp_path / "talk.mp4", "de")
    assert transcript_beside(tmp_path / "talk.mp4", "de", ".en.srt").name == "talk.en.srt"
    assert transcript_beside(tmp_path / "film.mp4", "en").name == "film.eng.srt"
    Path("talk.de.srt").touch()
    assert transcript_beside(tmp_path / "talk.mp4", "german").name == "talk.de.srt"


def test_a_folder_is_listed_once_for_all_its_recordings(tmp_path, monkeypatch):
    for number in range(20):
        Path(f"{number}.en.srt").touch()
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    assert all(transcript_beside(tmp_path / f"{number}.mp4") for number in range(20)) and len(listed) == 1


def test_times_on_lines_of_their_own_are_not_words_and_a_numeral_matches_its_name():
    assert joined(written_words(["0:06", "do re", "1:02:11", "mi"])[0]) == "do re mi" and key_of("1") == key_of("One")


@pytest.mark.parametrize("name", ["talk (transcript).txt", "talk.notes.txt", "talk.docx", "talk.lab", "transcript.txt"])
def test_a_text_file_that_is_nearly_a_match_stops_the_model_from_labelling(prepare_in, name):
    Path("in", name).write_text("do re mi fa")
    status, _, err = prepare_in()
    assert status == 2 and name in err and not Path("p.jsonl").exists()


def test_other_recordings_transcripts_pictures_and_earlier_outputs_are_no_near_match(prepare_in):
    shutil.copy("in/talk.wav", "in/talk.2.wav"), shutil.copy("in/talk.wav", "in/talk2.wav")
    Path("in/talk.2.txt").write_text("do"), Path("in/talk2.en.srt").touch(), Path("in/talk.png").write_bytes(bytes(9))
    assert [prepare_in("in/talk.wav", "--out", "in/talk.jsonl", "--min-confidence", 0)[0] for _ in range(2)] == [0, 0]


def test_zooms_transcript_is_used_and_no_output_holds_an_absolute_path(prepare_in):
    Path("in/talk.transcript.vtt").write_text("WEBVTT\n\n1\n00:00:00.500 --> 00:00:02.000\nDo re mi fa.\n")
    assert prepare_in()[0] == 0 and [row["text"] for row in read_jsonl("p.jsonl")] == ["Do re mi fa."]
    assert not any(str(Path.cwd()) in path.read_text() for path in Path().glob("p.*"))


@pytest.mark.parametrize(("name", "advice"), [("clips.csv", "--train"), ("talk.srt", "Name its recording")])
def test_a_table_or_a_transcript_in_place_of_a_recording_is_called_what_it_is(prepare_in, name, advice):
    Path(name).write_text("audio,text\nin/talk.wav,do re mi fa\n")
    status, _, err = prepare_in(name)
    assert status == 2 and advice in err


def test_with_no_confident_row_no_transcript_is_blamed(prepare_in):
    status, out, _ = prepare_in("in", "--min-confidence", 1)
    assert status == 2 and "--min-confidence" in out and "transcripts" not in out


@pytest.mark.parametrize("source", ["missing.ogg", "other"])
def test_a_finished_manifest_is_left_alone(prepare_in, source):
    assert prepare_in()[0] == 0 and (finished := Path("p.jsonl").read_text())
    assert prepare_in(source)[0] == 2 and Path("p.jsonl").read_text() == finished


def test_a_manifest_that_is_saved_while_prepare_runs_is_kept(prepare_in, monkeypatch):
    work = prepare.prepare
    monkeypatch.setattr(prepare, "prepare", lambda *given: Path("p.jsonl").write_text("mine") and work(*given))
    assert prepare_in()[0] == 2 and Path("p.jsonl").read_text() == "mine"


def test_a_transcript_that_is_saved_while_transcribe_runs_is_kept(prepare_in, tone_model, cli, monkeypatch):
    work = transcribe.formatted
    monkeypatch.setattr(transcribe, "formatted", lambda *given: Path("talk.txt").write_text("mine") and work(*given))
    status, _, err = cli("transcribe", "--checkpoint", tone_model, "in", "--out", ".")
    assert status == 2 and Path("talk.txt").read_text() == "mine" and "is kept" in err


def test_two_recordings_share_a_transcript_only_if_they_are_copies(prepare_in):
    Path("in/talk.txt").write_text("do re mi fa")
    soundfile.write("in/talk.flac", np.pad(sung("do re mi fa"), 32000), 16000)
    status, _, err = prepare_in()
    assert status == 2 and "talk.wav or of talk.flac" in err

    soundfile.write("in/talk.flac", *soundfile.read("in/talk.wav"))
    status, _, err = prepare_in()
    assert status == 0 and "Leaving out" in err
    assert [row["audio"] for row in read_jsonl(Path("p.jsonl"))] == ["in/talk.wav"]


def test_a_second_prepare_with_the_same_out_is_refused(prepare_in):
    with files.locked(Path(".p.jsonl.lock"), Path("p.jsonl")):
        status, _, err = prepare_in()
    assert status == 2 and "Another" in err


@pytest.mark.parametrize("text", ["my notes\n", '{"wrote": 5}'])
def test_a_progress_file_of_the_users_is_left_alone(prepare_in, text):
    Path("p.progress").write_text(text)
    assert prepare_in()[0] == 2 and Path("p.progress").read_text() == text


def test_average_on_a_full_disk_gives_one_message_and_the_rerun_works(folders, cli, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = "average", folders["layer"], folders["layer"], "--out", "mixed"
    with monkeypatch.context() as patch:
        patch.setattr("minasr.core.hf.write_weights", full)
        status, _, err = cli(*command)
    assert status == 2 and "No space" in err and cli(*command)[0] == 0


@pytest.mark.parametrize("flags", [["--channel", "0"], ["--min-confidence", "1"]])
def test_a_rerun_that_would_lose_a_recordings_rows_is_refused(prepare_in, flags):
    assert prepare_in("in", "--min-confidence", "0")[0] == 0
    before = Path("p.jsonl").read_text()
    status, _, err = prepare_in("in", *flags)
    assert status == 2 and "would lose" in err and Path("p.jsonl").read_text() == before != ""


@pytest.mark.parametrize(
    "text",
    [
        "0:06 good day\n0:09 to you",
        "0.000000\t1.500000\tgood day\n1.600000\t2.900000\tto you",
        "[00:00.000 --> 00:03.000]  good day to you",
        "Anna Lee  0:03\ngood day\n\nSpeaker 2  1:07\nto you",
        "1\n00:00:01,000 --> 00:00:02,000\ngood day\n\n2\n00:00:02,000 --> 00:00:03,000\nto you",
    ],
)
def test_timestamps_are_no_words_for_prepare_or_in_a_folder(text):
    Path("a.txt").write_text(text)
    assert joined(written_words(text.split("\n"))[0]) == "good day to you"
    assert read_transcript(Path("a.txt"), ReadOptions()) == "good day to you"


@pytest.mark.parametrize("text", ["3:15 is when we met", "We met at 3:15", "3:15"])
def test_a_time_that_is_said_stays_in_a_label(text):
    Path("a.txt").write_text(text)
    assert read_transcript(Path("a.txt"), ReadOptions()) == text


@pytest.mark.parametrize("name", ["张三：", "أحمد: ", "john smith: ", "Anna van Dijk: ", "Anna (Host): "])
def test_in_a_dialogue_any_name_that_comes_again_is_taken_out(name):
    assert joined(written_words([f"{name}good day", f"{name}to you"])[0]) == "good day to you"


def test_prose_keeps_words_before_a_colon_and_loses_a_wrapped_tag():
    lines = ["he said: go", "and so", "[door\nslams] we went", "he said: stop", "and so"]
    assert joined(written_words(lines)[0]) == "he said: go and so we went he said: stop and so"
