"""Corpora as they come, and files as people save them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from minasr.core.types import UserError
from minasr.data import audio
from minasr.data.checks import measure
from minasr.data.formats.sources import open_corpus
from minasr.options import ReadOptions
from minasr.records import Clip

from helpers import noise, write_jsonl

ROWS = [("a.wav", "Grüße, «Welt»; ja"), ("b.wav", "NA")]


def read(source, use="train", **options):
    return [(Path(clip.audio).name, clip.text) for clip in open_corpus(source, use, ReadOptions(**options))]


@pytest.fixture(autouse=True)
def recordings(clean_slate, tmp_path):
    (tmp_path / "c" / "clips").mkdir(parents=True)
    for seed, name in enumerate("ab"):
        soundfile.write(f"c/clips/{name}.wav", noise(16000, seed), 16000)


def write(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode(encoding))
    return path


LAYOUTS = {
    "json lines": {
        "m.jsonl": "".join(json.dumps({"audio": f"clips/{name}", "text": text}) + "\n" for name, text in ROWS)
    },
    "nemo": {
        "manifest.json": "".join(
            json.dumps({"audio_filepath": f"clips/{name}", "text": text, "duration": 1}) + "\n" for name, text in ROWS
        )
    },
    "common voice": {
        "validated.tsv": "client_id\tpath\tsentence\n" + "".join(f"x\t{name}\t{text}\n" for name, text in ROWS),
        "invalidated.tsv": "",
    },
    "audio folder": {
        "metadata.csv": "file_name,transcription\n" + "".join(f'clips/{name},"{text}"\n' for name, text in ROWS)
    },
    "kaldi": {
        "wav.scp": "a clips/a.wav\nb clips/b.wav\n",
        "text": "".join(f"{name[0]} {text}\n" for name, text in ROWS),
    },
    "librispeech": {"clips/1-2.trans.txt": "".join(f"{name[0]} {text}\n" for name, text in ROWS)},
    "text beside": {f"clips/{name[0]}.txt": text + "\r\n" for name, text in ROWS},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format_gives_the_same_rows(layout):
    for name, text in LAYOUTS[layout].items():
        write(f"c/{name}", text)
    assert read("c") == ROWS
    assert measure(open_corpus("c", "train", ReadOptions()), "all")[0] == {}


def test_parquet_saved_datasets_and_hub_names():
    datasets = pytest.importorskip("datasets")
    sounds = [{"bytes": Path("c/clips", name).read_bytes(), "path": name} for name, _ in ROWS]
    dataset = datasets.Dataset.from_dict({"audio": sounds, "sentence": [text for _, text in ROWS]})
    dataset = dataset.cast_column("audio", datasets.Audio(decode=False))
    datasets.DatasetDict(train=dataset, other=dataset.select([1])).save_to_disk("saved")
    dataset.to_parquet("repo/data/train-00000-of-00001.parquet", batch_size=1)
    datasets.config.HF_DATASETS_CACHE, datasets.config.HF_HUB_OFFLINE = Path("cache").absolute(), True
    for source in ("saved", "saved:train", "repo", "repo/data/train-00000-of-00001.parquet", "hf:repo:train"):
        corpus = open_corpus(source, "train", ReadOptions())
        assert [clip.text for clip in corpus] == [text for _, text in ROWS]
        np.testing.assert_array_equal(audio.read(corpus[1]), audio.read(Clip("c/clips/b.wav")))
    for source, names in (("saved:dev", "other, train"), ("hf:repo:dev", "train")):
        with pytest.raises(UserError, match=f"It has: {names}"):
            read(source)


def test_splits_by_name_and_combined_corpora():
    write("c/train.csv", "audio,text\na.wav,one\n"), write("c/dev.csv", "audio,text\nb.wav,two\n")
    assert read("c") == [("a.wav", "one")] and read("c", "valid") == read("c:dev") == [("b.wav", "two")]
    assert read(["c:dev", Path("c/train.csv")]) == [("b.wav", "two"), ("a.wav", "one")]
    with pytest.raises(UserError, match="no split named 'test'. It has: dev, train"):
        read("c:test")


def test_stray_tables_and_folders_do_not_hide_recordings():
    write("c/speakers.csv", "name,age\nann,30\n"), Path("c/test").mkdir()
    soundfile.write("c/test/c.wav", noise(800), 16000)
    assert read("c", needs_text=False) == [("a.wav", ""), ("b.wav", ""), ("c.wav", "")]
    assert read("c:test", needs_text=False) == [("c.wav", "")]


def test_rows_within_a_long_file():
    (write("c/wav.scp", "rec clips/a.wav\n"), write("c/segments", "u rec 0.25 0.75\n"), write("c/text", "u hello\n"))
    write("c/t.csv", "audio;text;start;end\na.wav;hello;0,25;0:00,75\n")
    write_jsonl(Path("c/n.jsonl"), [{"audio_filepath": "a.wav", "text": "hello", "offset": 0.25, "duration": 0.5}])
    for source in ("c", "c/t.csv", "c/n.jsonl"):
        (clip,) = open_corpus(source, "train", ReadOptions())
        np.testing.assert_array_equal(audio.read(clip), audio.read(Clip("c/clips/a.wav"))[4000:12000])


def test_a_piped_command_is_refused_and_not_run():
    write("c/wav.scp", "a touch was-run |\n"), write("c/text", "a hello\n")
    with pytest.raises(UserError, match="wav.scp, line 1: a piped command"):
        read("c")
    assert not Path("was-run").exists()


def test_awkward_transcripts_stay_text():
    texts = ["NA", "null", "007", '"Stop, he said', "1.50", 'go on"', '"Quoted."', "true"]
    write(
        "c/validated.tsv", "client_id\tpath\tsentence\tup_votes\n" + "".join(f"x\ta.wav\t{text}\t2\n" for text in texts)
    )
    assert [text for _, text in read("c/validated.tsv")] == texts
    assert read(write("c/t.tsv", 'path\tsentence\tvotes\na.wav\t"one\ntwo"\t2\n')) == [("a.wav", "one\ntwo")]
    assert read(write("c/n.jsonl", '{"audio": "a.wav", "text": 1.50}\n')) == [("a.wav", "1.50")]


_cell = st.text("ab é€\"',;|\t\n#\\0", min_size=1, max_size=12).map(str.strip).filter(bool)


@given(
    texts=st.lists(_cell, min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    header=st.sampled_from([("audio", "text"), ("File_Name", "Sentence"), (" WAV Filename ", "TRANSCRIPTION")]),
    title=st.sampled_from([[], [["Recordings, March"], []]]),
)
def test_tables_read_back_as_they_were_written(texts, delimiter, encoding, newline, quoting, header, title):
    file = io.StringIO()
    rows = [[f"sub\\{number}.wav", text, "1,5"] for number, text in enumerate(texts)]
    csv.writer(file, delimiter=delimiter, lineterminator=newline, quoting=quoting).writerows(
        [*title, [*header, "Duration"], ["", "", ""], *rows, []]
    )
    with tempfile.TemporaryDirectory() as folder:
        corpus = open_corpus(write(f"{folder}/t.csv", file.getvalue(), encoding), "train", ReadOptions())
        assert [(Path(clip.audio).parts[-2:], clip.text, clip.seconds) for clip in corpus] == [
            (("sub", f"{number}.wav"), text, 1.5) for number, text in enumerate(texts)
        ]


@given(st.lists(st.text().map(str.strip), min_size=1, max_size=40), st.booleans())
def test_json_lines_read_back_as_they_were_written(texts, escaped):
    with tempfile.TemporaryDirectory() as folder:
        lines = "".join(json.dumps({"audio": "a.wav", "text": text}, ensure_ascii=escaped) + "\r\n" for text in texts)
        assert [text for _, text in read(write(f"{folder}/t.jsonl", lines))] == texts


@given(
    st.binary(max_size=200) | st.text('audiotext,;\t"{}:\n\r.wav1').map(str.encode), st.sampled_from(["csv", "jsonl"])
)
def test_any_bytes_give_rows_or_a_message(data, suffix):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"t.{suffix}")).write_bytes(data)
        try:
            assert read(path)
        except UserError as error:
            assert path.name in str(error)


def test_a_workbook_with_a_title_and_numbers():
    import openpyxl

    book = openpyxl.Workbook()
    for row in (["Calls"], [], ["File", "Transcript", "Start", "End"], ["a.wav", ROWS[0][1], 0, 0.5], [], ["b.wav", 7]):
        book.active.append(row)
    book.save("c/t.xlsx")
    assert (
        read("c/t.xlsx") == [ROWS[0], ("b.wav", "7")] and open_corpus("c/t.xlsx", "train", ReadOptions())[0].end == 0.5
    )
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        read(write("c/t.xlsx", "audio,text"))


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1252", "Grüße €"), ("cp1251", "Привет"), ("cp1254", "Işığı aç"), ("gbk", "打开灯")]
)
def test_an_encoding_other_than_unicode_is_asked_for(encoding, text):
    write("c/t.csv", f"audio;text\na.wav;{text}\n", encoding)
    with pytest.raises(UserError, match=f"t.csv is not Unicode text.*--encoding.*{encoding}"):
        read("c/t.csv")
    assert read("c/t.csv", encoding=encoding) == [("a.wav", text)]
    with pytest.raises(UserError, match="no encoding 'windows'"):
        read("c/t.csv", encoding="windows")
    for unicode in ("utf-8", "utf-8-sig", "utf-16"):  # since one command may read files of both kinds
        assert read(write("c/u.csv", f"audio;text\na.wav;{text}\n", unicode), encoding=encoding) == [("a.wav", text)]


def test_a_named_encoding_holds_for_a_short_text_that_is_valid_utf8_by_chance():
    assert "谢谢".encode("gbk").decode() == "лл"
    assert read(write("c/t.csv", "audio;text\na.wav;谢谢\n", "gbk"), encoding="gbk") == [("a.wav", "谢谢")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.jsonl", '{"audio": "a.wav", "text": "a"}\n{"audio": "b.wav", \n', "t.jsonl, line 2: not valid JSON"),
        ("t.jsonl", '{"audio": "a.wav"}\n', "line 1: no text column"),
        ("t.jsonl", '{"audio": "a.wav", "text": "a", "duration": -1}\n', "line 1: -1 is not a time"),
        ("t.jsonl", '{"audio": "a.wav", "text": "a", "text": "b"}\n', "line 1: a key appears twice"),
        ("t.jsonl", '{"audio": "a.wav", "text": "\\ud83d"}\n', "line 1: .*surrogates"),
        ("t.jsonl", '{"start": 0, "supervisions": []}\n', "line 1: the row lacks a part"),
        ("t.jsonl", "\n" + '{"a": ' * 200_000, "line 2: the JSON is nested too deeply"),
        ("t.csv", "a.wav,one\naudio,text\nb.wav,two\n", "line 1: it is above the header"),
        ("t.jsonl", "\n", "has no clips"),
        ("t.csv", "audio,text\na.wav,a\0\n", "t.csv holds a NUL"),
        ("t.jsonl", "x" * 2_000_001, "line 1: over 2,000,000 characters"),
        ("t.csv", "audio,text\na.wav,yes, please\n", "line 2: 3 cells"),
        ("t.csv", 'audio,text\na.wav,"open\nb.wav,closed"\n', "line 2: a quotation mark is opened"),
        ("t.csv", "audio,sentence,transcript\na.wav,a,b\n", "--text-column"),
        ("t.csv", "audio,text,start,end\na.wav,a,,1\n", "an end but no start"),
        ("t.csv", "no-such-file,hello\n", "--audio-column"),
        ("t.csv", "audio,text,start,end\na.wav,a,2,1\n", "line 2: the end"),
        ("t.csv", 'audio,text,start\na.wav,a,"1,234"\n', "thousands or a decimal"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_rows_name_their_file_and_line(name, text, message):
    with pytest.raises(UserError, match=message):
        read(write(f"c/{name}", text))


def test_a_column_flag_settles_doubt():
    write("c/t.csv", "Datei,sentence,transcript\na.wav,a,b\n")
    assert read("c/t.csv", audio_column="datei", text_column="Transcript") == [("a.wav", "b")]
