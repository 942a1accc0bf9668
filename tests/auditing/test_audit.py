"""`minasr audit` and `minasr.audit`, with scripted transcripts; and once with real ones."""

import csv
import shutil
from pathlib import Path

import pytest

import minasr
from minasr.auditing.findings import FINDINGS, Hypothesis, differ_in_language, distance, trust_in
from minasr.data.formats.sources import open_corpus
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.scoring.table import corpus_row

from helpers import ROOT, read_jsonl, write_jsonl


@pytest.fixture
def audited(folders):
    """Rows -> the table's rows, in the corpus's order."""

    def run(rows):
        result = minasr.audit(minasr.load(folders["layer"]), [row | {"n": at} for at, row in enumerate(rows)])
        scores = [row["score"] for row in result.rows]
        assert scores == sorted(scores, reverse=True)
        return sorted(result.rows, key=lambda row: int(row["n"]))

    return run


@pytest.mark.parametrize("by", [1, -1, 4])
def test_shifted_rows_get_their_text_back(spoken, audited, by):
    rows = spoken(40)
    right, run = [row["text"] for row in rows], range(10, 25)
    for at in run:
        rows[at]["text"] = right[at + by]
    table = audited(rows)
    assert [row["finding"] for row in table] == ["shifted" if at in run else "" for at in range(40)]
    for at, row in enumerate(table):
        is_lost = at in run and at - by not in run
        assert row["text"] == (rows[at]["text"] if is_lost else right[at])
        assert row.get("replaced_text") == (rows[at]["text"] if at in run and not is_lost else None)


def test_one_word_that_the_model_gets_wrong_is_no_shift(spoken, audited):
    rows = spoken(12)
    for at, row in enumerate(rows):
        row["text"] = row["said"] = ("yes", "no", "stop")[at % 3]
    rows[4]["said"] = "stop"
    assert [(row["text"], row["finding"] == "shifted") for row in audited(rows)] == [(r["text"], False) for r in rows]


SAID = "we will meet at the station when the last train has left"


@pytest.mark.parametrize(
    ("label", "finding"),
    [
        ("We will meet at the station, when the last train has left.", ""),
        ("we will meat at a station when the last train has left", ""),
        ("nobody knows how much of it you could buy for a dollar", "mismatch"),
        ("мы встретимся на вокзале", "language"),
        ("wir sehen uns am bahnhof sobald kein zug mehr kommt", "language"),
        ("we will meet", "missing-text"),
        ("", "missing-text"),
        (f"{SAID} and not a minute before", "extra-text"),
    ],
)
def test_findings(spoken, audited, label, finding):
    rows = spoken(5)
    rows[2] |= {"said": SAID, "text": label}
    assert [row["finding"] for row in audited(rows)] == ["", "", finding, "", ""]


def test_a_figure_may_be_spelt_out(spoken, audited):
    rows = spoken(3)
    rows[1] |= {"said": "It rose by twenty-five percent.", "text": "it rose by 25%"}
    assert audited(rows)[1]["score"] == 0


def test_copies_with_two_labels_and_unreadable_audio_are_named_and_kept(spoken, audited):
    rows = spoken(3)
    copy = rows[0] | {"audio": shutil.copy(rows[0]["audio"], "copy.wav"), "text": rows[0]["text"] + " too"}
    table = audited([*rows, copy, rows[1], rows[2] | {"audio": "lost.wav"}])
    assert [row["finding"] for row in table] == ["duplicate", "", "", "duplicate", "", "unusable"]


def test_an_accent_ranks_below_a_smaller_difference_in_clear_speech(spoken, audited):
    rows = spoken(20)
    for row in rows[:10]:
        row |= {"speaker": "accented", "confidence": 0.8, "said": row["said"].replace("r", "l")}
    rows[15]["text"] = rows[15]["text"] + "s"
    scores = [row["score"] for row in audited(rows)]
    assert scores[15] > max(scores[:10]) > 0


def test_the_table_and_the_page_keep_text_as_text(spoken, folders, cli):
    labels = ["=HYPERLINK(1)", "'=a", '@b, "c"', "-d", "<img src=x onerror=alert(1)>"]
    rows = [row | {"text": label, "score": "9"} for row, label in zip(spoken(5), labels, strict=True)]
    corpus = write_jsonl(Path("c.jsonl"), rows)
    command = "audit", corpus, "--checkpoint", folders["layer"], "--out", "out/a.csv", "--report", "r.html"
    status, out, _ = cli(*command)
    assert status == 0 and "An estimated 5 of 5 labels" in out and read_jsonl(corpus) == rows

    with open("out/a.csv", encoding="utf-8-sig", newline="") as file:
        header, *body = csv.reader(file)
    assert header[:2] + header[-4:] == ["audio", "text", "corpus_score", "hypothesis", "score", "finding"]
    assert not any(cell.startswith(tuple("=+-@")) for row in body for cell in row)
    read_back = open_corpus("out/a.csv", "train", ReadOptions())
    assert {(clip.audio, clip.text) for clip in read_back} == {(row["audio"], row["text"]) for row in rows}
    page = Path("r.html").read_text(encoding="utf-8")
    assert page.count("<audio") == 5 and "<img" not in page and "&lt;img src=x" in page

    status, _, err = cli(*command)
    assert status == 2 and "may hold corrections" in err


def test_the_table_points_into_a_shard(spoken, folders):
    pandas, rows = pytest.importorskip("pandas"), spoken(3)
    pytest.importorskip("pyarrow")
    shard = [{"audio": Path(row["audio"]).read_bytes(), "text": row["text"]} for row in rows]
    pandas.DataFrame(shard).to_parquet("train.parquet")
    asr = minasr.load(folders["layer"])
    minasr.audit(asr, "train.parquet", out="a.csv")
    assert minasr.evaluate(asr, "a.csv").hypotheses == [row["text"] for row in rows]


@pytest.mark.parametrize("name", ["layer", "whisper", "tdt"])
def test_every_kind_of_model_can_audit(folders, tones, name, caplog):
    rows = [row | {"audio": str(tones["valid"].parent / row["audio"])} for row in read_jsonl(tones["valid"])[:2]]
    asr = minasr.load(folders[name])
    hypotheses = [row["hypothesis"] for row in minasr.audit(asr, rows).rows]
    assert sorted(hypotheses) == sorted(minasr.evaluate(asr, rows).hypotheses)
    assert "far from their labels" in caplog.text


def test_every_finding_is_documented():
    page = (ROOT / "docs" / "auditing.md").read_text(encoding="utf-8")
    assert [name for name in FINDINGS if f"| `{name}` |" not in page] == []


def test_one_speakers_clips_share_their_trust():
    clips = [Clip(f"{number}.wav", speaker="Ada") for number in range(2)]
    sure, unsure = trust_in([Hypothesis("a", 20, 0.99), Hypothesis("b", 20, 0.8)], clips)
    assert sure == unsure < 1


def test_a_row_keeps_a_sound_track_that_no_column_named():
    assert corpus_row(Clip("film.mkv", "text", track=1), {})["track"] == 1


def test_spaces_and_kana_say_nothing_of_a_label():
    assert distance("今 天 天 气 很 好", "今天天气很好") == 0
    assert not differ_in_language("東京都内交通情報", "ありがとうございます")
