"""Hotwords: the trie's rewards, and their effect on every family."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.decoding.hotwords import HotwordScorer, OnceEach

from helpers import sung


def reward(hotwords, pieces, wrap=lambda scorer: scorer, letters=""):
    scorer = wrap(HotwordScorer(hotwords, [piece.encode() for piece in pieces], weight=1.0, letters=letters))
    state, total = scorer.start(), 0.0
    for token in range(len(pieces)):
        state, score = scorer.extend(state, token)
        total += score
    return total + scorer.finish(state)


WORDS = st.text("ab", min_size=1, max_size=4)


@given(st.sets(WORDS, min_size=1, max_size=5), st.lists(WORDS, max_size=6), st.integers(1, 4))
def test_only_whole_words_keep_their_reward_however_they_are_tokenised(hotwords, words, size):
    text = " ".join(words)
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert reward(hotwords, pieces) == pytest.approx(sum(len(word) for word in words if word in hotwords))


@pytest.mark.parametrize(
    ("hotwords", "text", "letters"),
    [
        (["ada"], "Ada, adam and ADA.", 6),
        (["new york", "new"], "new yore new york", 11),
        (["new york", "yore"], "new yore", 4),
        (["Émile"], "émile", 5),
        (["北京"], "我在北京住", 2),
        (["iPhone"], "我用iPhone拍照, iPhones", 6),
        (["iPhone", "北京"], "北方iPhone北京iPhone", 14),
        (["삼성", "iPhone"], "삼성은 iPhone을 고삼성", 8),
        (["ada"], "éada жada adaé", 0),
        (["नमस्ते"], "नमस्ते।", 6),
        (["ada"], "¿Ada? Ada’s d'ada", 6),
    ],
)
def test_phrases_case_punctuation_and_scripts_without_spaces(hotwords, text, letters):
    assert reward(hotwords, list(text)) == pytest.approx(letters)


@pytest.mark.parametrize("name", ["layer", "w2v-bert", "parakeet-ctc", "tdt", "rnnt", "s2t", "whisper"])
def test_every_family_writes_a_heavy_hotword(folders, name):
    asr, wave = minasr.load(folders[name], language="en"), sung("do re mi fa")
    options = {"guards": False, "beam": 40, "hotwords": "fox", "hotword_weight": 30}
    assert "fox" not in asr.transcribe(wave, 16000, guards=False).text.lower()
    assert "fox" in asr.transcribe(wave, 16000, **options).text.lower()


@pytest.mark.parametrize(
    ("hotwords", "pieces", "letters"),
    [(["ada", "bob"], [" A", "da", " ada", ",", " bob", " ad", "am", " ada"], 6), (["北京"], list("北京北京北京"), 2)],
)
def test_a_decoder_gains_nothing_by_repeating_a_hotword(hotwords, pieces, letters):
    assert reward(hotwords, pieces, OnceEach) == pytest.approx(letters)


def test_a_mark_that_is_a_letter_does_not_end_a_word():
    assert reward(["kaba"], list("kaba:ni !kaba kaba."), letters=":!") == pytest.approx(4)


def test_hotwords_are_listed_with_any_separator_or_in_a_file(folders, tmp_path):
    asr = minasr.load(folders["layer"])
    listed = asr.options(hotwords="北京，上海、AC/DC; Node.js\r\nJean Valjean,").hotwords
    assert listed == ["北京", "上海", "AC/DC", "Node.js", "Jean Valjean"]
    assert asr.options(hotwords="Node.js").hotwords == ["Node.js"]
    (tmp_path / "terms.txt").write_text("Smith, Jones\n\n Echo Dot\n", encoding="utf-16")
    for name in ("terms.txt", tmp_path / "terms.txt"):
        assert asr.options(hotwords=name).hotwords == ["Smith, Jones", "Echo Dot"]
    for missing in ("term.txt", "lists/names.TXT", "./terms", tmp_path / "other"):
        with pytest.raises(minasr.UserError, match="There is no file"):
            asr.options(hotwords=missing)
    (tmp_path / "blank.txt").write_text(" \n")
    with pytest.raises(minasr.UserError, match="blank.txt is empty"):
        asr.options(hotwords="blank.txt")


def test_hotwords_take_memory_in_proportion_to_their_text():
    phrase = " ".join(f"word{number}" for number in range(2000))
    tracemalloc.start()
    HotwordScorer([phrase], [b"w"], weight=1.0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50 * len(phrase)
