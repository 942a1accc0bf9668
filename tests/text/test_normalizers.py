"""What a score leaves out, what it keeps, and which normaliser it takes by default."""

import pytest

import minasr
from minasr.records import Clip
from minasr.text.labels import without_tags
from minasr.text.normalizers import default_normalizer

TAGS = "[noise] <unk> <UNK> [laughter] [vocalized-noise] {breath} (inaudible) (Laughs) [spk] [Musik] [BLANK_AUDIO]"


@pytest.mark.parametrize("tag", [*TAGS.split(), "[background noise]", "[inaudible 00:12]", "<no-speech>"])
def test_a_tag_is_left_out(tag):
    assert without_tags(f"{tag} I think {tag} it{tag}is closed {tag}.") == "I think it is closed."


@pytest.mark.parametrize(
    "words", ["(quite loudly)", "(really)", "[the]", "[Paris]", "[the music stopped]", "<very slowly>", "(3)", "[ŋaba]"]
)
def test_brackets_that_hold_words_stay(words):
    text = f"he said {words} today"
    assert without_tags(text) == text
    for normalizer in ("basic", "whisper-english"):
        assert minasr.score([text], [f"he said {words[1:-1]} today"], normalizer).wer == 0
        assert minasr.score([text], ["he said today"], normalizer).deletions == len(words.split())


@pytest.mark.parametrize(
    ("reference", "hypothesis", "same"),
    [
        ("-3.7%", "3 7", False),
        ("-3", "3", False),
        ("3.7", "37", False),
        ("3,7", "3 7", False),
        (".5", "5", False),
        ("50%", "50", False),
        ("−3,7 %", "(-3.7%).", True),
        ("1,000,000", "1000000", True),
        ("in 1990. Then, 20,", "in 1990 then 20", True),
        ("pages 3-7 of covid-19 - 2 copies", "pages 3 7 of covid 19 2 copies", True),
    ],
)
def test_a_sign_a_decimal_point_and_a_percent_are_part_of_a_figure(reference, hypothesis, same):
    for letters in ("", ":"):
        assert (minasr.score([reference], [hypothesis], letters=letters).wer == 0) == same


def test_whispers_normaliser_keeps_a_sign_too():
    said = ["fell... to minus three point seven percent", "fell to 3.7%", "fell to -3.7", "fell to -37%"]
    assert [minasr.score(["fell to -3.7%."], [text], "whisper-english").wer > 0 for text in said] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("rows", "written", "wanted"),
    [
        ([("it was 20 dollars", None)], False, "whisper-english"),
        ([("it was twenty dollars", None)], True, "whisper-english"),
        ([("one two three", "en")], False, "basic"),
        ([("Warfarin 5 mg", "en-GB")], False, "whisper-english"),
        ([("Het is in de kast.", "nl")], True, "basic"),
        ([("Das kostet 20 Euro.", None)], True, "basic"),
        ([("मैं to the office जा रहा हूँ", None)], True, "basic"),
        ([("It is here.", "en"), ("Es ist hier.", "de")], True, "basic"),
    ],
)
def test_the_default_follows_the_references_language(rows, written, wanted):
    assert default_normalizer([Clip("", text, language=language) for text, language in rows], written) == wanted


@pytest.mark.parametrize("letters", ["", "'"])
def test_turkish_capitals_fold_to_their_own_small_letters(letters):
    assert minasr.score(["İstanbul'da Işık YANDI"], ["istanbul'da ışık yandı"], letters=letters).wer == 0
    assert minasr.score(["ışık"], ["işik"], letters=letters).wer == 1


@pytest.mark.parametrize("text", ["そうですね（笑）", "【音楽】そうですね"])
def test_a_tag_may_be_in_wide_brackets(text):
    assert without_tags(text) == "そうですね"


def test_each_corpus_has_its_own_language():
    clips = [Clip("", "It is the one that we want to see."), Clip("", "Das kostet zwanzig Euro.", corpus=1)]
    assert default_normalizer(clips, written=True) == "basic"
