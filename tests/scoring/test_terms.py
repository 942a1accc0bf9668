"""--terms, the line on figures, --per-clip, and the same from Python."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.data.formats.sources import open_corpus
from minasr.options import ReadOptions
from minasr.scoring.terms import score_numbers, score_terms

from helpers import read_jsonl, write_jsonl

AWKWARD = ["=1+1", "'=quoted", '@do, "re"', "-5", "-do", "+mi", "'tis", "<img src=x onerror=alert(1)> do"]


def lists_of(units, most):
    return st.lists(st.sampled_from(units), min_size=1, max_size=most)


@pytest.mark.parametrize(
    ("units", "space"), [(["a", "b", "ab"], " "), (["北", "京", "コ", "ー"], ""), (["ก", "ก่", "ม"], "")]
)
@given(data=st.data())
def test_term_counts_equal_an_enumeration(units, space, data):
    clips = data.draw(st.lists(st.tuples(lists_of(units, 8), lists_of(units, 8) | st.just([])), min_size=1, max_size=4))
    terms = data.draw(st.lists(lists_of(units, 3), min_size=1, max_size=4, unique_by=tuple))
    result = minasr.score(*([space.join(clip[side]) for clip in clips] for side in (0, 1)))
    found = score_terms(result, [space.join(term).upper() for term in terms])

    totals = []
    for term, figures in zip(terms, found["terms"], strict=True):
        counts = [[sum(text[at : at + len(term)] == term for at in range(8)) for text in clip] for clip in clips]
        said, written, right = *map(sum, zip(*counts, strict=True)), sum(map(min, counts))
        assert (figures["said"], figures["written"], figures["right"]) == (said, written, right)
        assert sum(figures["instead"].values()) == said - right or len(figures["instead"]) == 5
        totals.append((said, written, right))
    said, written, right = map(sum, zip(*totals, strict=True))
    assert found["term_recall"] == (right / said if said else None)
    assert found["term_precision"] == (right / written if written else None)


@pytest.mark.parametrize(
    ("term", "reference", "hypothesis", "instead"),
    [
        ("Metformin", "take metformin daily", "take met forming daily", {"met forming": 1}),
        ("Echo Dot", "The Echo Dot, or an Echo Dot", "the eco dot or an echo dot", {"eco dot": 1}),
        ("Echo", "an echo here", "an here", {"": 1}),
        ("iPhone", "买iPhone吧", "买 爱疯吧", {"爱疯": 1}),
        ("北京", "我在北京工作", "我在 背景 工作", {"背景": 1}),
    ],
)
def test_what_was_written_instead(term, reference, hypothesis, instead):
    assert score_terms(minasr.score(reference, hypothesis), [term])["terms"][0]["instead"] == instead


def test_terms_go_through_the_normaliser(caplog):
    result = minasr.score("Mr. Smith owes $20.", "mister smith owes twenty dollars", "whisper-english")
    found = score_terms(result, ["Mr. Smith", "MISTER SMITH", "hmm"])
    assert [term["term"] for term in found["terms"]] == ["Mr. Smith"] and found["term_recall"] == 1
    assert "leaves nothing of the term 'hmm'" in caplog.text and score_numbers(result)["recall"] == 1


@pytest.fixture
def systems():
    Path("said.txt").write_text("u0 the Echo Dot rose 3.5%\nu1 <b>Alexa fell 12 points\nu2 nothing here\n")
    Path("new.txt").write_text("u0 the echo dot rose 35%\nu1 a lexus fell 12 points\nu2 nothing here\n")
    Path("old.txt").write_text("u0 a the eco dog rose 3.5%\nu1 <b>alexa fell 12 points\nu2 nothing here\n")
    Path("terms.txt").write_text("\ufeffEcho Dot\r\n\r\n<b>Alexa\r\nKindle\r\n", encoding="utf-8", newline="")
    return "score", "said.txt", "new.txt", "--normalizer", "basic"


def test_figures_get_a_line_with_no_list(systems, cli):
    assert "\nFigures: recall 50.00% (1 of 2), precision 50.00% (1 of 2).\n" in cli(*systems)[1]
    assert "term_recall" not in json.loads(cli(*systems, "--json")[1])


def test_a_comparison_says_which_terms_and_clips_got_better_or_worse(systems, cli):
    command = *systems, "--compare", "old.txt", "--terms", "terms.txt", "--report", "r.html", "--per-clip", "clips.csv"
    out = cli(*command)[1]
    assert "better at 1 term: Echo Dot\n" in out and "worse at 1 term: <b>Alexa\n" in out and "a lexus (1)" in out
    figures = json.loads(cli(*command, "--json")[1])  # which replaces its own files
    assert (figures["term_recall"], figures["term_precision"], figures["comparison"]["term_recall"]) == (0.5, 1, 0.5)

    page = Path("r.html").read_text(encoding="utf-8")
    _, better, worse, _ = page.split("<h2>The clips")
    assert ("<b>u0<" in better, "<b>u1<" in better, "<b>u0<" in worse, "<b>u1<" in worse) == (True, False, False, True)
    assert "<b>Alexa" not in page and "&lt;b&gt;Alexa" in page
    with open("clips.csv", encoding="utf-8-sig", newline="") as file:
        cells = [(row["audio"], row["errors"], row["compared_errors"]) for row in csv.DictReader(file)]
    assert cells == [("u0", "1", "3"), ("u1", "2", "0"), ("u2", "0", "0")]


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [("--terms", "lost.txt", "cannot be read"), ("--terms", "x.csv", "empty"), ("--per-clip", "old.txt", "--per-clip")],
)
def test_bad_files_get_a_message(systems, cli, flag, name, message):
    Path("x.csv").write_text("\n")
    status, _, err = cli(*systems, flag, name)
    assert status == 2 and message in err


def test_the_per_clip_table_keeps_text_as_text_and_is_a_corpus(folders, tones):
    audio = str(tones["valid"].with_name("valid0.wav"))
    rows = [{"audio": audio, "text": text, "speaker": text, "=note": text, "WER": "own"} for text in AWKWARD]
    result = minasr.evaluate(minasr.load(folders["layer"]), rows, per_clip="out/clips.csv")
    with open("out/clips.csv", encoding="utf-8-sig", newline="") as file:
        assert {cell for row in csv.reader(file) for cell in row if cell.startswith(tuple("=+-@"))} == {"-5"}
    for clip, text in zip(open_corpus("out/clips.csv", "train", ReadOptions()), AWKWARD, strict=True):
        assert (clip.text, clip.speaker, clip.columns["=note"], clip.columns["corpus_WER"]) == (text, text, text, "own")
        assert Path(clip.audio).samefile(audio)
    assert [
        clip.columns["hypothesis"] for clip in open_corpus("out/clips.csv", "test", ReadOptions())
    ] == result.hypotheses


def test_python_gives_what_the_command_does(folders, tones, cli):
    pandas = pytest.importorskip("pandas")
    rows = read_jsonl(tones["valid"])
    rows = [row | {"audio": str(tones["valid"].parent / row["audio"]), "room": at % 2} for at, row in enumerate(rows)]
    Path("terms.txt").write_text("do re\nmi\n")
    flags = "--compare", folders["group"], "--by", "room", "--terms", "terms.txt", "--confusions", 3, "--json"
    printed = cli("eval", "--checkpoint", folders["layer"], "--data", write_jsonl(Path("c.jsonl"), rows), *flags)[1]

    def without_times(figures):
        return figures | {"decode_seconds": 0, "comparison": figures["comparison"] | {"decode_seconds": 0}}

    asr, asked = minasr.load(folders["layer"]), {"by": "room", "terms": ["do re", "mi"], "confusions": 3}
    for other in (minasr.load(folders["group"]), folders["group"]):
        result = minasr.evaluate(asr, pandas.DataFrame(rows), compare=other, report="r.html", **asked)
        assert without_times(json.loads(json.dumps(result.as_dict()))) == without_times(json.loads(printed))
    assert "By room" in Path("r.html").read_text(encoding="utf-8") and len(result.by["room"]) == 2
