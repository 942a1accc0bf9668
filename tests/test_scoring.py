"""Error rates, intervals and the report."""

import json
import re
import shutil
import subprocess
import unicodedata
from html.parser import HTMLParser
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.scoring import report
from minasr.scoring.error_rates import Errors, aligned_words, count_errors, score_clip, total
from minasr.scoring.intervals import interval, paired_difference
from minasr.text.normalizers import basic, get_normalizer, written_without_spaces
from minasr.types import Clip

from helpers import read_jsonl, sung, write_jsonl


def word_errors(reference, hypothesis):
    return count_errors(reference.split(), hypothesis.split())


def errors(reference, hypothesis, normalizer="basic"):
    return score_clip(Clip("", reference), hypothesis, normalizer, []).words


def test_marks_count_and_unicode_forms_do_not():
    assert errors("किताब", "कुतुब").rate == 1
    assert errors("Café Ἀθῆναι", unicodedata.normalize("NFD", "café ἀθῆναι!")).rate == 0
    assert errors("café", "cafe").rate == 1


def test_the_rate_is_total_errors_over_total_words():
    assert total([errors("a b", "a b"), errors("", "x")]) == Errors(0, 0, 1, 2)
    assert total([errors("a b", "a b"), errors("", "x")]).rate == 0.5
    assert errors("a b c d e", "x a b d z") == Errors(1, 1, 1, 5)


def test_the_three_normalisers():
    text = "Mr. Smith’s  one two three"
    assert [get_normalizer(name)(text) for name in ("basic", "whisper-english", "none")] == [
        "mr smiths one two three",
        "mister smith is 123",
        "Mr. Smith’s one two three",
    ]
    assert (
        written_without_spaces("你好，世界")
        and written_without_spaces("สวัสดี")
        and not written_without_spaces("안녕 hello")
    )


@given(st.text())
def test_the_basic_normaliser_is_stable(text):
    assert basic(basic(text)) == basic(text) == basic(unicodedata.normalize("NFD", text))


@given(*[st.lists(st.sampled_from("abc"), max_size=8).map(" ".join)] * 2)
def test_the_alignment_holds_both_texts_and_the_counted_errors(reference, hypothesis):
    pairs = aligned_words(reference, hypothesis)
    assert [" ".join(filter(None, (pair[side] for pair in pairs))) for side in (0, 1)] == [reference, hypothesis]
    assert sum(said != seen for said, seen in pairs) == word_errors(reference, hypothesis).count


@given(st.lists(st.tuples(*[st.lists(st.sampled_from(["a", "bb", "c"]), min_size=1).map(" ".join)] * 2), min_size=1))
def test_score_counts_as_jiwer_does(pairs):
    references, hypotheses = map(list, zip(*pairs, strict=True))
    ours, theirs = minasr.score(references, hypotheses), jiwer.process_words(references, hypotheses)
    assert (ours.substitutions, ours.deletions, ours.insertions) == (
        theirs.substitutions,
        theirs.deletions,
        theirs.insertions,
    )
    assert (ours.wer, ours.cer) == pytest.approx((theirs.wer, jiwer.cer(references, hypotheses)))


def test_the_interval_covers_the_true_rate_about_95_times_in_100():
    random = np.random.default_rng(0)
    spans = [interval([Errors(int(count), 0, 0, 10) for count in random.binomial(10, 0.2, 100)]) for _ in range(200)]
    assert 180 <= sum(low <= 0.2 <= high for low, high in spans) <= 198


def test_pairing_finds_a_small_steady_difference_but_not_noise():
    counts = np.random.default_rng(0).integers(0, 15, 100).tolist()
    first = [Errors(count, 0, 0, 20) for count in counts]
    slightly_worse = [Errors(count + (at % 5 == 0), 0, 0, 20) for at, count in enumerate(counts)]
    assert interval(first)[1] > interval(slightly_worse)[0]
    assert paired_difference(first, slightly_worse).real and paired_difference(first, slightly_worse).value == -0.01
    assert not paired_difference(first, first[::-1]).real and not paired_difference(first, first).real


@pytest.fixture
def corpus(tmp_path):
    rows = [
        ("z.wav", "do re", "Do, re!", "quiet"),
        ("a&b.wav", "mi", "<script>alert(1)</script> mi", "<b>loud"),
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
    assert "<script>alert(1)</script>" in texts and "<b>loud" in texts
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
    assert cli("score", "h.jsonl")[1].splitlines() == [*scored.splitlines()[:2], "3 clips."]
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
    expected = ["c.jsonl, line 8", "from 0.25 to 0.69 s", "Decoding: beam 2", f"Corpus: {corpus}", "Compared: <bdi>"]
    assert all(text in page for text in [*expected, "<del>fa</del> <ins>mi</ins>", "this model is better"])


def test_the_report_is_bounded(monkeypatch):
    monkeypatch.setattr(report, "_mp3", lambda row: "x" * 200_000)
    rows = [score_clip(Clip("a.wav", "word " * 1000), "", "basic", [])] * 500
    assert len(report.render([], {"groups": [["name"], *[["g"]] * 100_000]}, rows, False)) < 8_000_000


@pytest.mark.skipif(not shutil.which("sctk"), reason="NIST's sctk is not installed")
def test_error_counts_agree_with_sclite():
    pairs = [("the cat sat on the mat", "the cat sat mat"), ("hello world", "oh hello big word"), ("a b c", "a b c")]
    for side, name in enumerate(("ref.trn", "hyp.trn")):
        Path(name).write_text("".join(f"{pair[side]} (s_{at})\n" for at, pair in enumerate(pairs)))
    output = subprocess.run(
        ["sctk", "sclite", "-r", "ref.trn", "-h", "hyp.trn", "-i", "spu_id", "-o", "pralign", "stdout"],
        capture_output=True,
        text=True,
    ).stdout
    theirs = [tuple(map(int, counts)) for counts in re.findall(r"#I\) \d+ (\d+) (\d+) (\d+)", output)]
    assert theirs == [word_errors(*pair)[:3] for pair in pairs]
