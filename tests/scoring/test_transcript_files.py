"""`minasr score` scores what the user meant, or asks."""

import json
import unicodedata
from pathlib import Path

import pytest

REFERENCES = "id,text\nu1,do re\nu2,mi fa\n"
KALDI = {"k/wav.scp": "r r.wav", "k/segments": "u1 r 0 1\nu2 r 1 2", "k/text": "u1 do re\nu2 mi fa"}


@pytest.fixture
def score(cli):
    """Writes the files, and gives the WER or the message."""

    def run(files, *flags):
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text, encoding="utf-8")
        status, out, err = cli("score", *dict.fromkeys(name.partition("/")[0] for name in files), "--json", *flags)
        return json.loads(out)["wer"] if status == 0 else err

    return run


@pytest.mark.parametrize("column", ["predicted", "pred", "transcription", "whisper_large"])
def test_the_references_are_never_scored_against_themselves(score, column):
    files = {"r.csv": REFERENCES, "h.csv": f"id,text,{column}\nu1,do re,do re\nu2,mi fa,mi do\n"}
    result = score(files)
    assert result == 0.25 or "--hypothesis-column" in result
    assert score(files, "--hypothesis-column", column) == 0.25


def test_the_columns_that_were_used_are_named(cli):
    Path("both.csv").write_text("reference,hypothesis\ndo re,do\n")
    assert all(f"column {name}" in cli("score", "both.csv")[2] for name in ("reference", "hypothesis"))


@pytest.mark.parametrize(
    "files",
    [
        {"r": "u1 do re\nu2 mi fa\n", "h": "u2 mi do\nu1 do re\n"},
        {"r.trn": "do re (u1)\nmi fa (u2)\n", "h.trn": "mi do (u2)\ndo re (u1)\n"},
        {"r.txt": "do re\nmi fa\n\n", "h.txt": "do re\nmi do\n"},
        {"both.csv": "reference,hypothesis\ndo re,do re\nmi fa,mi do\n"},
        {"r.csv": "audio,text\nu1.wav,do re\nu2.wav,mi fa\n", "out/u1.txt": "do re\n", "out/u2.txt": "mi do\n"},
        {"r.csv": "id,text\n101,do re\n102,mi fa\n", "h.csv": "id,text\n102.0,mi do\n101.0,do re\n"},
        {"r.csv": "id,text\né,do re\nu,mi fa\n", "h.csv": unicodedata.normalize("NFD", "id,text\nu,mi do\né,do re\n")},
        {
            "r.csv": "id,audio,text\n0,a.wav,do re\n1,b.wav,mi fa\n",
            "h.csv": "id,audio,text\n0,/elsewhere/b.wav,mi do\n1,/elsewhere/a.wav,do re\n",
        },
    ],
    ids=["kaldi", "sclite", "lines", "one table", "folder", "spreadsheet ids", "unicode forms", "row numbers"],
)
def test_every_usual_layout_gives_the_same_wer(score, files):
    assert score(files) == 0.25


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"h.jsonl": '{"id": "a", "text": "do", "hypothesis": "re"}\n{"id": "b", "text": "do"}\n'}, "line 2"),
        ({"r.csv": "audio,start,end,text\na.wav,0,5,do\n", "h.csv": "audio,start,end,text\na.wav,100,105,re\n"}, "No "),
        ({"r.csv": REFERENCES, "h.csv": "id,text\nu1,do\nu2,re\nu1,mi\n"}, "u1 twice"),
        ({"r.txt": "do re\nmi fa\n", "h.txt": "do re\n"}, "2 references and 1"),
        ({"r.txt": "u1 do\nre mi\nu3 fa\n", "h.txt": "u1 do\nu2 re mi\nu3 fa\n"}, "r.txt, line 2: it has no id"),
    ],
)
def test_rows_that_do_not_pair_up_are_named(score, files, message):
    assert message in score(files)


@pytest.mark.parametrize(
    ("references", "results"),
    [
        (REFERENCES, "id,text,whisper\nu1,do re,do re\nu2,mi fa,mi do\nu3,so,so\n"),
        ("id,text\nu1,今天天气很好\n", "id,text,whisper\nu1,今天天气很好,今天天汽很好\n"),
    ],
)
def test_a_copy_of_the_references_is_noticed_in_a_longer_file_or_without_spaces(score, references, results):
    assert "--hypothesis-column whisper" in score({"r.csv": references, "h.csv": results})


@pytest.mark.parametrize(
    ("files", "wer"),
    [
        ({"r.csv": "segment_id,text\na,do re\nb,mi fa\n", "h.csv": "segment_id,pred\nb,mi do\na,do re\n"}, 0.25),
        ({"r.csv": "audio,text\nmy a.wav,do re\nb.wav,mi fa\n", "h.txt": "b.wav\tmi do\nmy a.wav\tdo re\n"}, 0.25),
        ({f"{word}.srt": f"1\n00:00:01,000 --> 00:00:02,000\ndo {word}\n" for word in ("re", "mi")}, 0.5),
        ({"r.txt": "u1 do re\nu2 ignore_time_segment_in_scoring\n", "h.txt": "u1 do mi\nu2 fa fa\n"}, 0.5),
    ],
)
def test_ids_and_markup_are_not_scored(score, files, wer):
    assert score(files) == wer


@pytest.mark.parametrize("words", [[], [{"text": "mi", "start": 0.1, "end": 0.4}]])
def test_transcribes_json_is_scored_by_its_text(score, words):
    rows = [{"audio": f"u{at}.wav", "text": text, "words": words} for at, text in ((1, "do re"), (2, "mi do"))]
    assert score({"r.csv": REFERENCES, "h.json": "\n".join(map(json.dumps, rows))}) == 0.25


@pytest.mark.parametrize(("encoding", "text"), [("cp1254", "Günaydın, nasılsınız?"), ("gbk", "谢谢你的帮助")])
def test_references_in_a_code_page_against_transcripts_in_unicode(cli, encoding, text):
    Path("r.txt").write_text(text, encoding), Path("h.txt").write_text(text, "utf-8")
    status, _, err = cli("score", "r.txt", "h.txt")
    assert status == 2 and "--encoding" in err
    assert json.loads(cli("score", "r.txt", "h.txt", "--encoding", encoding, "--json")[1])["cer"] == 0


@pytest.mark.parametrize(
    ("files", "wer"),
    [
        ({"r.txt": "thirty do re mi", "h.txt": "30 do re mi fa"}, 0.5),
        ({"r.txt": "会議は3時です\n雨が5日続く\n", "h.txt": "会議は3時です\n雨が6日続く\n"}, 0.5),
        ({"r.txt": "Stop, stop\ndo re\n", "h.txt": "Stop, stop\ndo mi\n"}, 0.25),
        (
            {"r.csv": "audio,text\na.wav,do re mi fa", "h.csv": "audio,start,end,text\na.wav,0,1,do re\na.wav,1,2,mi"},
            0.25,
        ),
        (KALDI | {"h": "u2 mi\nu1 do re"}, 0.25),
    ],
    ids=["a figure first", "no spaces", "no header", "segments", "kaldi's segments"],
)
def test_speech_is_no_id_and_segments_find_their_references(score, files, wer):
    assert score(files) == wer


def test_a_column_to_group_by_may_be_spelt_loosely(score):
    files = {"r.csv": "id,text,Age Group\nu1,do re,young\nu2,mi fa,old\n", "h.csv": REFERENCES}
    assert score(files, "--by", "age_group") == 0
