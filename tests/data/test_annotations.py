"""ELAN and TextGrid files: as corpora, as `prepare`'s transcripts, and as `transcribe`'s output. CSV to correct too."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile

from minasr.align.editable import Row, as_csv, as_eaf, as_textgrid, rows_of
from minasr.core.types import UserError
from minasr.data.formats.sources import open_corpus
from minasr.options import ReadOptions
from minasr.records import Segment, Word

from helpers import noise, read_jsonl, sung

praatio, pympi = pytest.importorskip("praatio.textgrid"), pytest.importorskip("pympi")
INTERVALS = [(0.5, 1.25, 'ŋgá "do" <re>'), (2.0, 3.5, "mi & fa")]


def read(source, **options):
    return [(clip.start, clip.end, clip.text) for clip in open_corpus(source, "train", ReadOptions(**options))]


def save_textgrid(tiers, form="long_textgrid"):
    grid = praatio.Textgrid()
    for name, intervals in tiers.items():
        grid.addTier(praatio.IntervalTier(name, intervals, 0, 4))
    grid.save("notes/story.TextGrid", form, includeBlankSpaces=True)
    return Path("notes/story.TextGrid")


def save_elan(tiers):
    document = pympi.Eaf()
    for name, intervals in tiers.items():
        document.add_tier(name)
        for start, end, text in intervals:
            document.add_annotation(name, round(1000 * start), round(1000 * end), text)
    document.to_file("notes/story.eaf")
    return Path("notes/story.eaf")


@pytest.fixture(autouse=True)
def recording():
    Path("notes").mkdir()
    soundfile.write("notes/story.wav", np.resize(sung("do re mi"), 4 * 16000), 16000)


@pytest.mark.parametrize("save", [save_textgrid, save_elan])
def test_intervals_are_rows_as_a_file_a_folder_and_through_prepare(save, tone_model, cli):
    assert read(save({"tx@A": INTERVALS[1:], "tx@B": INTERVALS[:1]})) == read("notes") == INTERVALS
    assert cli("prepare", "notes", "--checkpoint", tone_model, "--out", "p.jsonl")[0] == 0
    assert read("p.jsonl") == INTERVALS and {row["labelled_by"] for row in read_jsonl("p.jsonl")} == {"transcript"}


@pytest.mark.parametrize("save", [save_textgrid, save_elan])
def test_among_several_tiers_one_must_be_named(save):
    path = save({"speech": INTERVALS, "gloss": [(0.5, 1.25, "a dog")]})
    with pytest.raises(UserError, match="--tier: speech, gloss"):
        read(path)
    assert read(path, tier="speech") == INTERVALS


def test_corrected_output_is_read_beside_files_with_another_tier():
    assert read(save_elan({"transcript": INTERVALS, "words": INTERVALS[:1]}), tier="tx") == INTERVALS


def test_as_unlabelled_audio_a_file_stands_for_its_whole_recording():
    assert read(save_elan({"tx": INTERVALS}), needs_text=False) == [(0, None, "")]


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_textgrids_as_praat_saves_them(form, encoding):
    path = save_textgrid({"A": INTERVALS}, form)
    path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    assert read(path) == INTERVALS


@pytest.mark.parametrize("save", [save_textgrid, save_elan])
def test_a_cut_file_is_named(save):
    path = save({"A": INTERVALS})
    path.write_bytes(path.read_bytes().partition(b"mi &")[0])
    with pytest.raises(UserError, match="cannot be read"):
        read(path)


def test_transcripts_beside_recordings_may_have_any_ending():
    Path("notes/story.mb").write_text("do re"), Path("notes/story.txt").write_text("a translation")
    assert [text for *_, text in read("notes", text_suffix=".mb")] == ["do re"]


@pytest.mark.parametrize("text", ["=1+1", "'=quoted", "-5 below", "@home", '+ "a", b', "<b>&amp;"])
def test_any_text_stays_text_and_comes_back_unchanged(text):
    rows = [Row(0.5, 1.25, text, 0.9)]
    Path("a.csv").write_text(as_csv(rows, "notes/story.wav", {}), encoding="utf-8")
    Path("a.eaf").write_text(as_eaf(rows, [], Path("notes/story.wav"), "notes/story.wav"), encoding="utf-8")
    Path("notes/story.TextGrid").write_text(as_textgrid(rows, [], 4), encoding="utf-8")
    assert read("a.csv") == read("a.eaf") == read("notes/story.TextGrid") == [(0.5, 1.25, text)]
    assert list(csv.reader(Path("a.csv").read_text().splitlines()))[1][3][0] not in "=+-@"


def test_several_formats_come_from_one_decode_and_read_back(tone_model, cli):
    soundfile.write("talk.wav", np.concatenate([sung("do re " * 8), 0.01 * noise(28_000), sung("mi fa " * 8)]), 16000)
    assert (
        cli("transcribe", "--checkpoint", tone_model, "talk.wav", "--format", "json,csv,eaf,textgrid", "--out", ".")[0]
        == 0
    )
    rows, words = read("talk.csv"), json.loads(Path("talk.json").read_text())["words"]
    assert rows == read("talk.eaf") == read("talk.TextGrid") and len(rows) == 2
    assert " ".join(text for *_, text in rows).split() == [word["text"] for word in words]
    timed = [
        (pytest.approx(word["start"], abs=1e-3), pytest.approx(word["end"], abs=1e-3), word["text"]) for word in words
    ]
    assert read("talk.eaf", tier="words") == read("talk.TextGrid", tier="words") == timed


@pytest.mark.parametrize("form", ["{}", "{}\t", '"{}"'])
def test_elans_tab_delimited_export(form):
    line = form.format("tx\tA\t00:00:00.500\t0.5\t00:00:01.250\t1.25\t00:00:00.750\t0.75\tdo re")
    Path("notes/story.txt").write_text(line.replace("\t", '"\t"') if '"' in form else line)
    assert read("notes") == [(0.5, 1.25, "do re")]


@pytest.mark.parametrize(
    "lines",
    [
        ["tx\tA\t0.5\t1.25\t0.75\t12", "tx\tA\t2\t3.5\t1.5\tdo"],
        ["tx\t\t0.5\t1.25\t12", "tx\t\t2.0\t3.5\tdo"],
        ["tx\t1\t0.5\t500\t1.25\t1250\t12", "tx\t1\t2.0\t2000\t3.5\t3500\tdo"],
        ["tx\tA\t500\t1250\t750\t12", "tx\tA\t2000\t3500\t1500\tdo"],
        ['"#file:///story.wav -- offset: 0"', "", "tx\tA\t0.5\t1.25\t12", "tx\tA\t2.0\t3.5\tdo"],
        ["Tier\tBegin Time\tEnd Time\tAnnotation", "tx\t0.5\t1.25\t12", "tx\t2.0\t3.5\tdo"],
        ["Begin Time - ss.msec\tEnd Time - ss.msec\tgloss\ttx", "0.5\t1.25\ttwelve\t12", "2.0\t3.5\t\tdo"],
        ["tx;A;0.5;1.25;12", 'tx;A;2.0;3.5;"do"'],
    ],
    ids=["seconds", "no duration", "two forms", "ms", "media line", "header", "a column for each tier", "semicolons"],
)
def test_the_exports_other_layouts(lines):
    Path("notes/story.txt").write_text("\n".join(lines))
    assert read("notes", tier="tx") == read("notes/story.txt", tier="tx") == [(0.5, 1.25, "12"), (2.0, 3.5, "do")]


def test_a_text_that_a_spreadsheet_put_in_quotes_comes_back():
    Path("notes/story.txt").write_text('tx\tA\t0.5\t1.25\t"she said ""do"""\ntx\tA\t2.0\t3.5\t"re" she said')
    assert [text for *_, text in read("notes")] == ['she said "do"', '"re" she said']


def test_an_export_that_is_cut_among_its_times_is_named():
    Path("notes/story.txt").write_text("tx\tA\t0.5\t1.25\t0.75\tdo\ntx\tA\t2.0\t3.5\t")
    with pytest.raises(UserError, match="story.txt, line 2"):
        read("notes")


def test_a_tier_of_points_is_named(caplog):
    tiers = '"TextTier" "tones" 0 4 1 0.7 "H*"\n"IntervalTier" "tx" 0 4 1 0.5 1.25 "do"'
    Path("notes/story.TextGrid").write_text(f'"ooTextFile" "TextGrid" 0 4 <exists> 2\n{tiers}')
    assert read("notes") == [(0.5, 1.25, "do")] and "tier 'tones'" in caplog.text


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
def test_a_textgrids_numbers_and_texts_may_be_any(form):
    text = 'item [2]: "IntervalTier" ! size = 3'
    path = save_textgrid({"A": [(0, 0.25, "do"), (0.25, 1, text)]}, form)
    saved = path.read_text().replace("0.25", "5e-05")
    path.write_text(re.sub(r"(?m)(xmin = |^)0 ?$", r"\1-0.5", saved))
    assert "-0.5" in path.read_text() and read(path) == [(0, 5e-05, "do"), (5e-05, 1, text)]


@pytest.mark.parametrize("save", [save_textgrid, save_elan])
@pytest.mark.parametrize("tier", [None, "tx", "*"])
@pytest.mark.parametrize(
    ("ending", "channels", "track"), [("channel-1", [1], None), ("track-2", [], 2), ("channel-0-track-0", [0], 0)]
)
def test_a_tiers_name_may_hold_the_channel_and_the_track(save, tier, ending, channels, track):
    save({f"transcript@{ending}": INTERVALS[:1], f"words@{ending}": INTERVALS})
    (clip,) = open_corpus("notes", "train", ReadOptions(tier=tier))
    assert (clip.channels, clip.track, clip.speaker) == (channels, track, None)


def test_one_channels_transcript_is_scored_on_that_channel(tone_model, cli):
    soundfile.write("call.wav", np.stack([sung("do re"), sung("mi fa")], axis=1), 16000)
    cli("transcribe", "--checkpoint", tone_model, "call.wav", "--channel", 1, "--format", "eaf,textgrid", "--out", ".")
    for name in ("call.eaf", "call.TextGrid"):
        assert json.loads(cli("eval", "--checkpoint", tone_model, "--data", name, "--json")[1])["wer"] == 0


@pytest.mark.parametrize("offset", ["500", "soon"])
def test_an_offset_to_the_recording_is_named(offset, tone_model, cli):
    path = save_elan({"tx": INTERVALS})
    document = pympi.Eaf(path)
    document.add_linked_file("story.wav", mimetype="audio/x-wav", time_origin=offset)
    document.to_file(str(path))
    with pytest.raises(UserError, match=f"TIME_ORIGIN. of {offset}"):
        read(path)
    assert "TIME_ORIGIN" in cli("prepare", "notes", "--checkpoint", tone_model, "--out", "p.jsonl")[2]


def test_a_folder_of_transcribes_tables_is_one_corpus(tone_model, cli):
    Path("notes/more").mkdir()
    for name in ("notes/é.wav", "notes/more/song.wav"):
        soundfile.write(name, sung("mi fa"), 16000)
    assert cli("transcribe", "--checkpoint", tone_model, "notes", "--format", "csv,json,eaf", "--out", "out")[0] == 0
    rows = sorted(row for name in ("story", "é", "more/song") for row in read(f"out/{name}.csv"))
    assert sorted(read("out")) == rows and len(rows) >= 3
    Path("out/é.csv").write_text(Path("out/é.csv").read_text("utf-8").replace("mi fa", "mi do"), "utf-8")
    with pytest.raises(UserError, match="é.csv: é.eaf is another transcript"):
        read("out")
    for path in Path("out").rglob("*.eaf"):
        path.unlink()
    assert "mi do" in [text for *_, text in read("out")] and len(read("out")) == len(rows)


def test_a_tier_takes_its_speakers_tiers_with_it():
    assert read(save_elan({"tx": INTERVALS[:1], "tx@B": INTERVALS[1:]}), tier="tx") == INTERVALS


def test_transcribes_json_does_not_displace_the_corrected_file():
    save_elan({"transcript": INTERVALS})
    Path("notes/story.json").write_text(json.dumps({"audio": "story.wav", "text": "the model's", "words": []}))
    assert read("notes") == INTERVALS


def test_prepare_takes_a_video_and_its_sound_once_and_passes_over_a_long_tag(tone_model, cli):
    save_elan({"tx": [*INTERVALS, (4.0, 35.0, "[music]")]})
    for name in ("story.wav", "story.flac"):
        soundfile.write(f"notes/{name}", np.pad(sung("do re mi"), (0, 35 * 16000)), 16000)
    status, _, err = cli("prepare", "notes", "--checkpoint", tone_model, "--out", "p.jsonl")
    assert status == 0 and read("p.jsonl") == INTERVALS and "Leaving out" in err and "story.flac" in err


def test_segments_inside_one_long_word_become_rows():
    segments = [Segment("今天天气很好", 0.0, 2.0), Segment("我们去公园", 2.0, 4.0)]
    assert [row.score for row in rows_of(segments, [Word("今天天气很好我们去公园", 0.0, 4.0, 0.5)], 4)] == [0.5, 0.5]
