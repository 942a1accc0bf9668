"""`minasr eval`, `minasr score` and the report."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import soundfile

import minasr
from minasr.data.formats.sources import open_corpus
from minasr.data.leaks import record_trained_on
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.scoring import report
from minasr.scoring.error_rates import score_clip

from helpers import read_jsonl, sung, tone, write_jsonl


@pytest.fixture
def corpus(tmp_path):
    rows = [
        ("z.wav", "do re", "Do, re!", "quiet"),
        ("a&b.wav", "mi", "<script defer>alert(1) mi", "<b>loud"),
        ("m.wav", "fa do mi", "fa re mi", "quiet"),
    ]
    for name, seen, _, _ in rows:
        soundfile.write(name, sung(seen), 16000)
    return write_jsonl(
        tmp_path / "c.jsonl", [{"audio": name, "text": text, "Room": room} for name, _, text, room in rows]
    )


def test_eval_prints_one_object_and_writes_hypotheses_in_order(tone_model, folders, corpus, cli):
    status, out, _ = cli(
        "eval",
        "--checkpoint",
        tone_model,
        "--data",
        corpus,
        "--json",
        "--hypotheses",
        "h.jsonl",
        "--by",
        "room",
        "--confusions",
        9,
        "--compare",
        folders["group"],
    )
    figures = json.loads(out)
    assert status == 0 and (figures["wer"], figures["utterances"], figures["normalizer"]) == (5 / 10, 3, "basic")
    assert figures["wer"] == minasr.evaluate(minasr.load(tone_model), corpus).wer
    assert figures["audio_seconds"] == pytest.approx(1.5) and figures["decode_seconds"] > 0
    assert {group["value"]: group["wer"] for group in figures["by"]["room"]} == {"quiet": 0.2, "<b>loud": 0.8}
    assert {"reference": "re", "hypothesis": "do", "count": 1} in figures["confusions"]
    assert figures["comparison"]["difference"]["value"] == pytest.approx(5 / 10 - figures["comparison"]["wer"])
    assert [(Path(row["audio"]).name, row["reference"], row["hypothesis"]) for row in read_jsonl("h.jsonl")][::2] == [
        ("z.wav", "Do, re!", "do re"),
        ("m.wav", "fa re mi", "fa do mi"),
    ]


def test_eval_groups_by_duration_though_the_corpus_lists_none(tone_model, corpus, cli):
    assert all(clip.seconds is None for clip in open_corpus(corpus, "test", ReadOptions()))
    status, out, _ = cli("eval", "--checkpoint", tone_model, "--data", corpus, "--by", "duration", "--json")
    groups = json.loads(out)["by"]["duration"]
    assert status == 0 and [(group["value"], group["utterances"]) for group in groups] == [("under 2 s", 3)]
    assert "no column 'duration'" in cli("score", corpus, corpus, "--by", "duration")[2]


def test_the_report_keeps_text_as_text_and_puts_the_worst_first(tone_model, corpus, cli):
    assert (
        cli(
            "eval",
            "--checkpoint",
            tone_model,
            "--data",
            corpus,
            "--report",
            "r.html",
            "--by",
            "room",
            "--normalizer",
            "none",
        )[0]
        == 0
    )
    page, tags, texts = Path("r.html").read_text(encoding="utf-8"), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append(tag), texts.append
    parser.feed(page)
    assert (
        "script" not in tags
        and tags.count("audio") == 3
        and "http" not in page.replace("http-equiv", "").split("base64")[0]
    )
    assert any("<script defer>alert(1)" in text for text in texts) and "<b>loud" in texts
    assert texts.index("z.wav") < texts.index("a&b.wav") < texts.index("m.wav")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("h.csv", "audio,hypothesis\nm.wav,fa do mi\nz.wav,do re\na&b.wav,\n"),
        ("h.tsv", "id\ttext\nm\tfa do mi\nz\tdo re\na&b\t\nother\tla\n"),
        ("sub/h.csv", "file,prediction,text\nx/m.wav,fa do mi,no\nx/z.wav,do re,no\nx/a&b.wav,,no\n"),
    ],
)
def test_score_matches_another_systems_transcripts_by_audio_or_id(corpus, cli, name, text):
    Path(name).parent.mkdir(exist_ok=True), Path(name).write_text(text)
    status, out, _ = cli("score", corpus, name, "--json", "--by", "room", "--report", "r.html", "--compare", corpus)
    figures = json.loads(out)
    assert status == 0 and (figures["substitutions"], figures["deletions"], figures["words"]) == (1, 5, 10)
    assert {group["value"]: group["wer"] for group in figures["by"]["room"]} == {"quiet": 0.2, "<b>loud": 1}
    assert figures["comparison"]["wer"] == 0 and "<audio" in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("theirs", ["id,said,hypothesis\n1,a b,a c\n", "id,hypothesis\n1,a c\n", "id,said\n1,a c\n"])
def test_text_column_never_makes_score_compare_the_references_with_themselves(cli, theirs):
    Path("refs.csv").write_text("id,said\n1,a b\n"), Path("theirs.csv").write_text(theirs)
    assert json.loads(cli("score", "refs.csv", "theirs.csv", "--text-column", "said", "--json")[1])["wer"] == 0.5


def test_score_repeats_evals_figures_and_refuses_a_missing_transcript(tone_model, corpus, cli):
    scored = cli("eval", "--checkpoint", tone_model, "--data", corpus, "--hypotheses", "h.jsonl")[1]
    assert cli("score", "h.jsonl")[1].splitlines() == [*scored.splitlines()[:2], "3 clips.", *scored.splitlines()[3:]]
    write_jsonl(Path("two.jsonl"), read_jsonl("h.jsonl")[:2])
    status, _, err = cli("score", corpus, "two.jsonl")
    assert status == 2 and "1 of 3 references" in err and "m.wav" in err
    assert "no hypothesis column" in cli("score", corpus)[2]


def test_the_report_names_each_row_the_settings_and_the_better_model(tone_model, folders, cli, tmp_path):
    soundfile.write("a.wav", sung("do re mi fa"), 16000)
    rows = [{"audio": "a.wav", "text": "re fa", "start": 0.25, "end": 0.69}] * 8
    corpus = write_jsonl(tmp_path / "c.jsonl", rows)
    cli(
        "eval",
        "--checkpoint",
        tone_model,
        "--data",
        corpus,
        "--compare",
        folders["group"],
        "--beam",
        2,
        "--report",
        "r.html",
    )
    page = Path("r.html").read_text(encoding="utf-8")
    expected = ["c.jsonl, line 8", "from 0.25 to 0.69 s", "Decoding: beam 2", "Corpus: c.jsonl", "Compared: <bdi>"]
    assert all(text in page for text in [*expected, "<del>fa</del> <ins>mi</ins>", "this model is better"])


def test_the_report_is_bounded(monkeypatch):
    monkeypatch.setattr(report, "_mp3", lambda row: "x" * 200_000)
    rows = [score_clip(Clip("a.wav", "word " * 1000), "", "basic", [])] * 500
    sections = [report.Section("", "", [report.Entry(row) for row in rows])]
    page = report.render("", [], {"groups": [["name"], *[["g"]] * 100_000]}, sections, Path("r.html"))
    assert 6_000_000 < len(page) < 8_000_000


def test_two_channels_of_one_file_are_two_rows_to_score(tone_model, cli, tmp_path):
    soundfile.write("call.wav", np.stack([tone(300, 1), tone(700, 1)], axis=1), 16000)
    table = write_jsonl(tmp_path / "t.jsonl", [{"audio": "call.wav", "text": "do", "channel": at} for at in (0, 1)])
    _, out, _ = cli("eval", "--checkpoint", tone_model, "--data", table, "--hypotheses", "h.jsonl", "--json")
    write_jsonl(tmp_path / "h.jsonl", read_jsonl("h.jsonl")[::-1])
    assert json.loads(cli("score", table, "h.jsonl", "--json")[1])["cer"] == json.loads(out)["cer"]


def test_score_leaves_tags_out_and_names_references_with_no_words(cli):
    Path("said.txt").write_text("u0 [noise] turn it off\nu1 i think <unk> is closed\nu2 [laughter]\nu3 ...\n")
    Path("written.txt").write_text("u0 turn it off\nu1 i think is closed\nu2\nu3\n")
    _, out, err = cli("score", "said.txt", "written.txt")
    assert "WER 0.00%" in out and "leaves out 3 tags" in out and "line 3 (u2)" in err and "line 4 (u3)" in err


def test_score_gives_both_systems_the_normaliser_of_the_references_language(cli):
    for name, text in {"said": "it was twenty dollars", "figures": "It was $20.", "words": "IT WAS TWENTY"}.items():
        Path(f"{name}.txt").write_text(text)
    figures = json.loads(cli("score", "said.txt", "words.txt", "--compare", "figures.txt", "--json")[1])
    assert figures["normalizer"] == figures["comparison"]["normalizer"] == "whisper-english"
    assert figures["comparison"]["wer"] == 0 and "basic" in cli("score", "said.txt", "figures.txt", "--keep-case")[1]


def test_a_score_against_a_models_labels_is_called_agreement(tone_model, corpus, cli):
    rows = [row | {"labelled_by": "model", "speaker": "anna"} for row in read_jsonl(corpus)]
    flags = "--by", "speaker", "--report", "r.html"
    scored = cli(
        "eval", "--checkpoint", tone_model, "--data", write_jsonl(corpus, rows), "--hypotheses", "h.jsonl", *flags
    )
    for _, out, err in (scored, cli("score", "h.jsonl", "--compare", "h.jsonl", *flags)):
        assert out.startswith("Agreement with a model's labels 50.00%") and "WER" not in out + err
        assert "over 3 clips, and hold for this speaker only. Those are too few" in out
    assert "WER" not in Path("r.html").read_text(encoding="utf-8").split("base64")[0]
    figures = json.loads(cli("score", "h.jsonl", "--json")[1])
    assert (figures["model_labelled"], figures["agreement"], figures["wer"]) == (3, 0.5, 0.5)


def test_outputs_hold_no_absolute_path_and_are_read_back(tone_model, corpus, cli, tmp_path):
    out = tmp_path / "far" / "down" / "here"
    flags = "--hypotheses", out / "h.jsonl", "--report", out / "eval.html", "--compare", tone_model
    scored = cli("eval", "--checkpoint", tone_model, "--data", corpus, "--json", *flags)[1]
    again = cli("score", corpus, out / "h.jsonl", "--compare", corpus, "--report", out / "score.html", "--json")[1]
    assert json.loads(again)["wer"] == json.loads(scored)["wer"]
    assert read_jsonl(out / "h.jsonl")[0]["audio"] == "../../../z.wav"
    assert not any(str(tmp_path.parent) in file.read_text(encoding="utf-8") for file in out.iterdir())


def test_a_whisper_that_only_stores_a_language_equals_its_starting_model(folders, corpus, cli, monkeypatch):
    monkeypatch.setattr("minasr.decoding.guards.TEMPERATURES", ())
    checkpoint, start = minasr.load_checkpoint(folders["whisper"], language="de"), folders["whisper"]
    checkpoint.meta.normalizer = "none"
    checkpoint.save("best")
    assert (
        minasr.evaluate(minasr.load("best"), corpus).hypotheses
        != minasr.evaluate(minasr.load(start), corpus).hypotheses
    )
    figures = json.loads(cli("eval", "--checkpoint", start, "--compare", "best", "--data", corpus, "--json")[1])
    assert (figures["cer"], figures["normalizer"]) == (
        figures["comparison"]["cer"],
        figures["comparison"]["normalizer"],
    )


def test_a_runs_english_normaliser_is_not_used_on_another_language(folders, corpus):
    checkpoint = minasr.load_checkpoint(folders["layer"])
    checkpoint.meta.normalizer = "whisper-english"
    checkpoint.save("best")
    for language, wanted in (("en", "whisper-english"), (None, "whisper-english"), ("hi", "basic")):
        rows = [row | {"language": language} for row in read_jsonl(corpus)]
        assert minasr.evaluate(minasr.load("best"), rows).normalizer == wanted


def test_clips_that_a_model_was_trained_on_are_left_out(folders, tones, cli):
    shutil.copytree(folders["layer"], "run/best")
    record_trained_on(Path("run"), open_corpus(tones["train"], "train", ReadOptions()), {})
    out = cli("eval", "--checkpoint", folders["layer"], "--compare", "run", "--data", *tones.values())[1]
    assert "\n7 clips" in out and "leaves out 24 more clips that training had used" in out
    with pytest.raises(minasr.UserError, match="Every clip of this corpus was used in training"):
        minasr.evaluate(minasr.load("run"), tones["train"])
