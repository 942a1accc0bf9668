"""Putting labels into a model's own style."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.core.text import basic
from minasr.records import Clip
from minasr.text.labels import foreign_style, in_style, restyle, restyle_together
from minasr.training.labels import _in_foreign_style

from helpers import read_jsonl, run_training


@pytest.mark.parametrize(
    ("reference", "transcript", "label"),
    [
        ("HE SAW PARIS AND I SAW ROME", "He saw Paris, and I saw Rome.", "He saw Paris, and I saw Rome."),
        ("ONLY COSETTE KNEW", "Only Cousette, knew?", "Only Cosette, knew?"),
        ("MISTER QUILTER IS HERE", "Mr. Quilter is here.", "Mister Quilter is here."),
        ("three", "3.", "Three."),
        ("three", "Thank you very much.", "Three."),
        ("go home now", "", "Go home now"),
        ("TEXT ME IF YOU CAN NOW", "Text me if you can?", "Text me if you can now?"),
    ],
)
def test_restyling_takes_only_case_and_punctuation(reference, transcript, label):
    assert restyle(reference, transcript) == label


@given(st.text("abIİß' -.,É1", min_size=1).filter(str.strip), st.text("abAB' -.,?\"…É"))
def test_restyling_never_changes_the_words(reference, transcript):
    assert basic(restyle(reference, transcript)) == basic(reference)


def test_foreign_styles_are_told_from_written_text():
    assert foreign_style(["IT'S ME", "NO"]) == "all capitals"
    assert foreign_style(["it's me", "no"]) == "without punctuation"
    assert foreign_style(["It's me.", "No"]) is None and foreign_style(["मैं जा रहा हूँ।"]) is None


def test_restyling_is_paid_once_and_leaves_references_alone(folders, quicker, caplog):
    settings = quicker | {"model": "whisper", "init": folders["whisper"], "language": "en", "max_steps": 1}
    end = run_training(**settings)[-1]
    assert caplog.text.count("Restyling took") == 1 and "For example" in caplog.text
    assert all(row["text"][0].isupper() for row in read_jsonl(quicker["out"] / "labels.jsonl")[1:])
    assert all(reference.islower() for reference, _, _ in end.metrics["examples"])
    run_training(**settings | {"max_steps": 2})
    assert caplog.text.count("Restyling took") == 1


def test_restyling_a_window_gives_each_clip_its_own_sentence():
    references = ["HE SAW PARIS", "AND I SAW ROME", "WHO KNEW", ""]
    labels = ["He saw Paris.", "And I saw Rome!", "Who knew.", ""]
    assert restyle_together(references, "He saw Paris, and I saw Rome!") == labels


@given(st.lists(st.text("abIİß' -.,É1").map(str.strip), max_size=4), st.text("abAB' -.,?…É"))
def test_restyling_a_window_never_changes_the_words(references, transcript):
    assert list(map(basic, restyle_together(references, transcript))) == list(map(basic, references))


def test_a_model_keeps_to_the_style_that_it_has_learnt(quicker, folders):
    settings = quicker | {"language": "en", "max_steps": 1}
    run_training(**settings | {"init": folders["whisper"], "out": "first"}, restyle=False)
    run_training(**settings | {"init": "first/last", "out": "second"})
    assert not Path("second/labels.jsonl").exists()
    assert minasr.load_checkpoint("second/last").meta.label_style == "lower"


def test_text_for_a_language_model_keeps_marks_that_are_letters():
    assert in_style("'A'ole 'o ia, ma'.", "lower", letters="'") == "'a'ole 'o ia ma'"


def test_each_corpus_is_judged_by_its_own_labels():
    clips = [Clip("", "Do re, mi.")] * 6 + [Clip("", "DO RE MI", corpus=1)] * 4
    assert _in_foreign_style(clips, len(clips), None) == [6, 7, 8, 9]


def test_turkish_capitals_keep_their_spelling():
    assert restyle("İYİ BİR KIZ", "İyi bir kız.") == "İyi bir kız."
