"""Corpora as other tools write them: read, or named for what they are."""

import gzip
import json
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

from minasr.core.types import UserError
from minasr.data import audio
from minasr.data.formats.sources import open_corpus
from minasr.options import ReadOptions
from minasr.records import Clip

from helpers import noise, sung, tone

RECORDING = {"sources": [{"type": "file", "channels": [0], "source": "talk.wav"}]}
CUT = {"start": 0.5, "duration": 1, "recording": RECORDING, "supervisions": [{"start": 0, "duration": 1, "text": "do"}]}
RESULT = {"type": "textarea", "value": {"text": ["do"], "start": 0.5, "end": 1.5}}
WORD_97 = bytes.fromhex("d0cf11e0a1b11ae1")
ROW = {"audio": "talk.wav", "text": "do", "start": 0.5, "end": 1.5}


def read(source):
    return [
        (Path(clip.audio).name, clip.start, clip.end, clip.text) for clip in open_corpus(source, "test", ReadOptions())
    ]


@pytest.fixture(autouse=True)
def talk():
    soundfile.write("talk.wav", np.stack([tone(300, 2), tone(700, 2)], axis=1), 16000)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cuts.jsonl", json.dumps(CUT)),
        ("tasks.json", json.dumps([{"data": {"audio": "talk.wav"}, "annotations": [{"result": [RESULT]}]}])),
        ("rows.json", json.dumps([ROW], indent=2)),
        ("row.json", json.dumps(ROW, indent=2)),
        ("rows.csv", "audio,start,end,text\ntalk.wav,0.5,1.5,do\n"),
        ("talk.stm", ";; a comment\ntalk 1 anna 0.5 1.5 <o,f0,female> do\n"),
    ],
)
def test_an_export_gives_its_rows_gzipped_or_not(name, text, packed):
    path = Path(name + ".gz" * packed)
    path.write_bytes(gzip.compress(text.encode()) if packed else text.encode())
    assert read(path) == [("talk.wav", 0.5, 1.5, "do")]


def test_gaps_that_are_marked_to_be_ignored_are_left_out_and_named(caplog):
    Path("talk.stm").write_text(
        "talk 1 anna 0.5 1.5 do\ntalk 1 gap 1.5 2 <o,,unknown> ignore_time_segment_in_scoring\n"
    )
    assert read("talk.stm") == [("talk.wav", 0.5, 1.5, "do")] and "talk.stm, line 2" in caplog.text


@pytest.mark.parametrize("label", ["", "<NA>", "<O>", "<o,f0,male>", "<speech>", "<>"])
@pytest.mark.parametrize(
    ("written", "text"),
    [("'s avonds en 's nachts", "'s avonds en 's nachts"), ("it 's <unk> we 're", "it's <unk> we're")],
)
def test_an_stm_label_is_no_word_and_only_english_is_joined_at_apostrophes(label, written, text):
    Path("talk.stm").write_text(f"talk 1 anna 0.5 1.5 {label} {written}\n")
    assert read("talk.stm") == [("talk.wav", 0.5, 1.5, text)]


def test_an_stm_alternation_gives_its_first_choice():
    Path("talk.stm").write_text("talk 1 anna 0.5 1.5 <o> { @ / uh } do { re { mi / fa } / so } {NOISE} and/or\n")
    assert read("talk.stm") == [("talk.wav", 0.5, 1.5, "do re mi {NOISE} and/or")]


def test_lhotses_paths_start_from_the_working_folder_too_and_a_wrong_channel_is_named():
    Path("manifests").mkdir(), Path("manifests/cuts.jsonl").write_text(json.dumps(CUT))
    assert open_corpus("manifests/cuts.jsonl", "test", ReadOptions())[0].audio == os.path.abspath("talk.wav")
    Path("cuts.jsonl").write_text(json.dumps(CUT | {"channel": 3}))
    with pytest.raises(UserError, match="line 1: this cut's recording has no channel 3"):
        read("cuts.jsonl")


@pytest.mark.parametrize("data", [rb"{\rtf1\ansi do}", "\n<!DOCTYPE html>do".encode("utf-16"), b"PK\3\4", WORD_97])
def test_a_document_that_is_called_txt_is_refused(data):
    Path("talk.txt").write_bytes(data)
    with pytest.raises(UserError, match="talk.txt is an RTF, HTML, PDF, Office"):
        read(".")


def test_fleurs_text_is_never_its_spelt_out_column():
    Path("audio/test").mkdir(parents=True), Path("talk.wav").rename("audio/test/1.wav")
    Path("test.tsv").write_text('7\t1.wav\t"Do," re mi fa.\tdo re mi fa\td o | r e | m i | f a |\t32000\tMALE\n')
    assert read("test.tsv")[0][3] in ('"Do," re mi fa.', "do re mi fa")


def test_a_list_never_becomes_a_label():
    Path("regions.csv").write_text('audio,transcription\ntalk.wav,"[""do"", ""re""]"\n')
    with pytest.raises(UserError, match="list"):
        read("regions.csv")
    Path("regions.csv").write_text('audio,transcription\ntalk.wav,"[""do""]"\n')
    assert read("regions.csv")[0][3] == '["do"]'


def test_kaldi_segments_with_a_channel_and_an_open_end():
    Path("kaldi").mkdir()
    for name, text in {"wav.scp": "talk talk.wav", "text": "u do", "segments": "u talk 0.5 -1.0 1"}.items():
        Path("kaldi", name).write_text(text + "\n")
    (clip,) = open_corpus("kaldi", "test", ReadOptions())
    np.testing.assert_allclose(audio.read(clip), tone(700, 2)[8000:], atol=1e-3)


def test_a_file_that_is_no_table_is_refused():
    Path("rows.xml").write_text('<?xml version="1.0"?>\n<rows><row audio="talk.wav"/></rows>')
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.write("talk.wav")
    for name, cause in (("rows.xml", "no audio column"), ("rows.zip", "zip file")):
        with pytest.raises(UserError, match=f"{name}.*{cause}"):
            read(name)


def test_unscaled_floats_have_one_scale_through_a_quiet_stretch():
    wave = np.concatenate([tone(300, 1), 1e-4 * noise(25 * 16000), tone(300, 1)])
    soundfile.write("floats.wav", 32768 * wave, 16000, subtype="FLOAT")
    np.testing.assert_allclose(audio.read(Clip("floats.wav")), wave, atol=1e-6)
    np.testing.assert_allclose(audio.read(Clip("floats.wav", start=5, end=6)), wave[80_000:96_000], atol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_latin_1_file_name_survives_prepare(tone_model, cli):
    Path("in").mkdir(), Path("talk.wav").rename(name := os.fsdecode(b"in/caf\xe9.wav"))
    Path(name).with_suffix(".txt").write_text("do re mi fa")
    with open(name, "wb") as file:
        soundfile.write(file, sung("do re mi fa"), 16000, format="WAV")
    assert cli("prepare", "in", "--checkpoint", tone_model, "--out", "p.jsonl")[0] == 0
    assert len(audio.read(next(iter(open_corpus("p.jsonl", "test", ReadOptions()))))) > 2000
