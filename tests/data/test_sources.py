"""Which rows, times and texts a corpus's files are taken to mean."""

import os
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import soundfile

import minasr
from minasr.core.types import UserError
from minasr.data import audio
from minasr.data.formats.sources import open_corpus
from minasr.models.loading import starting_checkpoint
from minasr.options import ReadOptions

from helpers import tone, write_jsonl

TEXTS = {"a": 'He said "one', "b": "Two, and three"}


def clips(source, **options):
    return list(open_corpus(source, "train", ReadOptions(**options)))


def texts(source):
    return {Path(clip.audio).stem: clip.text for clip in clips(source) if os.path.exists(clip.audio)}


def recordings(folder, seconds=3.0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in TEXTS:
        soundfile.write(f"{folder}/{name}.wav", tone(440, seconds), 16000)
    return Path(folder)


def precut_rows(span=3.0):
    times = zip(TEXTS, (1.0, 900.0), strict=True)
    return [{"audio": f"{name}.wav", "text": "x", "begin_time": at, "end_time": at + span} for name, at in times]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "memory", "kaldi"])
def test_clips_that_are_cut_already_are_read_whole(kind):
    folder, rows = recordings("c"), precut_rows()
    if kind == "jsonl":
        source = write_jsonl(folder / "t.jsonl", rows)
    elif kind == "memory":
        source = [row | {"audio": tone(440, 3), "sample_rate": 16000} for row in rows]
    elif kind == "kaldi":
        (folder / "wav.scp").write_text("a a.wav\nb b.wav\n"), (folder / "text").write_text("a x\nb x\n")
        (folder / "segments").write_text("a a 1 4\nb b 900 903\n")
        source = folder
    else:
        rows = [row | {"audio": {"bytes": (folder / row["audio"]).read_bytes()}} for row in rows]
        pytest.importorskip("datasets").Dataset.from_list(rows).to_parquet(source := "t.parquet")
    assert [len(audio.read(clip)) for clip in clips(source)] == [48000, 48000]


def test_a_flag_settles_whether_clips_are_cut_already():
    table = write_jsonl(recordings("c") / "t.jsonl", precut_rows(span=2.6))
    with pytest.raises(UserError, match="--precut"):
        clips(table)
    assert [clip.start for clip in clips(table, precut=True)] == [0, 0]
    assert [clip.start for clip in clips(table, precut=False)] == [1, 900]
    inside = write_jsonl(table, [{"audio": f"{name}.wav", "text": "x", "start": 0.5, "end": 3.0} for name in TEXTS])
    assert [clip.start for clip in clips(inside)] == [0.5, 0.5]


def test_a_stray_table_does_not_displace_the_transcripts(caplog):
    folder = recordings("c")
    for name, text in TEXTS.items():
        (folder / f"{name}.txt").write_text(text)
    assert texts(folder) == TEXTS and "transcript files beside" in caplog.text
    stray = write_jsonl(folder / "output.jsonl", [{"audio": "a.wav", "text": "Thank you.", "words": []}])
    with pytest.raises(UserError, match="a.txt: it and output.jsonl give different"):
        clips(folder)
    write_jsonl(stray, [{"audio": "a.wav", "text": "he said one"}])
    assert len(clips(folder)) == 1 and "b.txt: output.jsonl is read in its place" in caplog.text
    stray.unlink()
    (folder / "out.csv").write_text("audio,start,end,text,confidence\na.wav,0,1,He said,1\na.wav,1,2,two,1\n")
    with pytest.raises(UserError, match="out.csv give different"):
        clips(folder)


def test_links_count_once_and_an_unreadable_folder_stops_the_command(monkeypatch):
    recordings("c/real")
    os.symlink("real", "c/alias"), os.symlink("real/a.wav", "c/a-link.wav")
    scandir = os.scandir

    def locked(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", locked)
    assert [os.path.relpath(clip.audio) for clip in clips("c", needs_text=False)] == ["c/real/a.wav", "c/real/b.wav"]
    recordings("c/locked")
    with pytest.raises(UserError, match="locked cannot be read"):
        clips("c", needs_text=False)


def test_one_text_file_for_all_the_clips_is_recognised_and_the_advice_works():
    (recordings("c") / "all.txt").write_text("".join(f"{name}.wav\t{text}\n" for name, text in TEXTS.items()))
    with pytest.raises(UserError, match="all.txt seems to hold the text of them all. Give that file"):
        clips("c")
    assert texts("c/all.txt") == TEXTS


def test_a_transcript_with_no_recording_is_named(caplog):
    for name, text in (TEXTS | {"lost": "three"}).items():
        (recordings("c") / f"{name}.txt").write_text(text)
    assert texts("c") == TEXTS and "lost.txt" in caplog.text


def test_an_empty_list_is_not_the_sample():
    with pytest.raises(UserError, match="empty"):
        minasr.TrainConfig(train=[])
    with pytest.raises(UserError, match="empty"):
        next(minasr.train(minasr.TrainConfig(), train=[]))


@pytest.mark.parametrize("line", ["{0}|raw {1}|{1}", "{0}|{1}", "{0}|anna|{1}", "wavs/{0}.wav|{1}|7", "{0}\t{1}"])
def test_a_table_with_no_header(line):
    recordings("c/wavs")
    lines = (line.replace("raw {1}", "{1}.").format(*row) + "\n" for row in TEXTS.items())
    Path("c/metadata.csv").write_text("".join(lines))
    assert texts("c") == TEXTS


def test_common_voices_spontaneous_layout_and_a_workbook_alone(caplog):
    recordings("c/audios")
    rows = [["client_id", "audio_id", "audio_file", "duration_ms", "prompt", "transcription"]]
    rows += [["s", "1", f"{name}.wav", "3000", "Why?", text] for name, text in TEXTS.items()]
    Path("c/ss-corpus-xx.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    assert texts("c") == TEXTS
    Path("c/ss-corpus-xx.tsv").unlink()
    workbook = openpyxl.Workbook()
    for row in rows:
        (workbook["clips"] if "clips" in workbook else workbook.create_sheet("clips")).append(row)  # the second sheet
    workbook.create_sheet("more").append(rows[0])
    workbook.save("c/labels.xlsx")
    assert texts("c") == TEXTS and "sheet 'more'" in caplog.text


@pytest.mark.parametrize(
    ("model", "cell", "language"), [("whisper", "gn", "es"), ("whisper", 3, "es"), ("whisper-en", 3, "en")]
)
def test_the_flag_cures_a_language_that_whisper_lacks(folders, model, cell, language, cli, caplog):
    table = write_jsonl(recordings("c") / "t.jsonl", [{"audio": "a.wav", "text": "do", "locale": cell}])
    status, _, err = cli("check", table, "--model", "whisper", "--init", folders[model], "--language", language)
    assert status == 0 and f"take the token of --language, {language!r}" in err
    assert cli("eval", "--data", table, "--checkpoint", folders[model], "--language", language)[0] == 0


def test_numbers_at_the_start_of_whispers_labels_are_shown(folders, cli):
    table = write_jsonl(recordings("c") / "t.jsonl", [{"audio": "a.wav", "text": "0 46797 do"}])
    _, _, err = cli("check", table, "--model", "whisper", "--init", folders["whisper"], "--language", "en")
    assert "numbers at the start" in err


def test_frames_are_not_seconds_and_nan_is_not_a_word():
    table = recordings("c") / "t.jsonl"
    with pytest.raises(UserError, match="counts frames"):
        clips(write_jsonl(table, [{"audio": "a.wav", "text": "x", "start": "00:00:01:12"}]))
    (clip,) = clips(write_jsonl(table, [{"audio": "a.wav", "text": np.nan, "speaker": np.nan}]))
    assert (clip.text, clip.speaker) == ("", None)


def test_only_the_split_that_is_asked_for_is_prepared(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    sound = {"bytes": (recordings("c") / "a.wav").read_bytes()}
    datasets.Dataset.from_list([{"audio": sound, "text": "one"}]).to_parquet("repo/data/test-00000-of-00001.parquet")
    Path("repo/data/train-00000-of-00001.parquet").write_text("reading this would fail")
    assert [clip.text for clip in clips(f"hf:{tmp_path / 'repo'}:default:test")] == ["one"]
    with pytest.raises(UserError, match="(?i)parquet"):
        clips(f"hf:{tmp_path / 'repo'}:default:train")


@pytest.mark.parametrize("init", ["group", "scratch"])
def test_turkish_keeps_its_two_letters_apart(folders, init):
    table = write_jsonl(recordings("c") / "t.jsonl", [{"audio": "a.wav", "text": "Ilık İlik ılık ilik do re mi"}])
    corpus = open_corpus(table, "train", ReadOptions())
    corpus.seconds[:] = 3
    config = minasr.TrainConfig(model="ctc", init=init if init == "scratch" else folders[init])
    tokenizer = starting_checkpoint(config, corpus).tokenizer
    assert tokenizer.encode("Ilık") == tokenizer.encode("ılık") != tokenizer.encode("ilik") == tokenizer.encode("İlik")


def test_of_two_workbooks_neither_is_taken_unasked():
    for name in ("train", "test"):
        openpyxl.Workbook().save(recordings("c") / f"{name}.xlsx")
    with pytest.raises(UserError, match="test.xlsx, train.xlsx"):
        clips("c")


@pytest.mark.parametrize("option", [{"tier": "tx"}, {"text_suffix": ".mb"}])
def test_a_flag_for_another_folders_files_leaves_a_table_alone(option):
    (recordings("c") / "metadata.csv").write_text("file_name,text\na.wav,do\n")
    assert [clip.text for clip in clips("c", **option)] == ["do"]


@pytest.mark.parametrize(
    ("names", "times"),
    [
        ("onset,offset", "1,2"),
        ("Start time (s),End time (s)", "1,2"),
        ("start_sec,end_seconds", "1,2"),
        ("start_ms,end_ms", "1000,2000"),
        ("Begin Time - msec,End Time - msec", "1000,2000"),
        ("onset_ms,offset_ms", "1000,2000"),
        ("Onset (s),Offset (s)", "1,2"),
        ("start,end", "1000 ms,2 s"),
        ("start_ms,end_ms", "0:01,2 s"),
        ("offset_ms,duration", "1000,1"),
        ("start,duration[ms]", "1,1000"),
    ],
)
def test_other_names_and_units_of_the_times(names, times):
    (recordings("c") / "t.csv").write_text(f"audio,{names},text\na.wav,{times},do\n")
    assert [(clip.start, clip.end) for clip in clips("c/t.csv")] == [(1, 2)]


def test_a_bad_time_is_asked_for_in_its_columns_unit():
    (recordings("c") / "t.csv").write_text("audio,start_ms,end_ms,text\na.wav,soon,2000,do\n")
    with pytest.raises(UserError, match="line 2: 'soon' is not a time. Write milliseconds"):
        clips("c/t.csv")


def test_a_time_that_could_be_thousands_is_offered_both_spellings():
    (recordings("c") / "t.csv").write_text('audio,start_ms,end_ms,text\na.wav,0,"1,200",do\n')
    with pytest.raises(UserError, match=r"write 1200 or 1\.200"):
        clips("c/t.csv")


def test_a_comma_in_a_table_with_no_header_cuts_no_text_unseen():
    (recordings("c") / "t.csv").write_text("a.wav,This is the pharmacy speaking, hello\nb.wav,Good morning\n")
    with pytest.raises(UserError, match="double quotes"):
        clips("c/t.csv")
