"""Error rates, normalisers and intervals."""

import re
import shutil
import subprocess
import unicodedata
from pathlib import Path

import jiwer
import numpy as np
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.core.text import INVISIBLE, basic
from minasr.core.wer import Errors, count_errors, total
from minasr.records import Clip
from minasr.scoring.error_rates import aligned_words, interval, paired_difference, sampling_of, score_clip
from minasr.text.normalizers import get_normalizer, written_without_spaces


def test_score_takes_two_lists():
    result = minasr.score(["Do, re!", "mi fa"], ["do re", "mi"])
    assert (result.wer, result.deletions, result.words) == (0.25, 1, 4)
    assert result.wer_interval == pytest.approx((0, 0.25 + 12.71 * 0.25))  # Student's t, with one degree of freedom
    with pytest.raises(minasr.UserError, match="one hypothesis for each"):
        minasr.score(["do"], ["do", "re"])


def test_spaces_do_not_count_where_a_script_needs_none():
    assert minasr.score(["今日は晴れです"], ["今日 は 晴れ です"]).cer == 0
    assert minasr.score(["今日 は 晴れ"], ["今日は雨れ"]).cer == pytest.approx(1 / 5)
    assert minasr.score(["a b"], ["ab"]).cer > 0 and minasr.score(["한 국"], ["한국"]).cer > 0


@pytest.mark.parametrize(
    "pair", [("İyi günler", "iyi günler"), ("می\u200cخواهم", "میخواهم"), ("\u202bone\u202c two\ufe0f", "one two")]
)
def test_differences_that_nobody_can_see_or_hear_are_no_errors(pair):
    assert minasr.score([pair[0]], [pair[1]]).wer == 0


def test_whispers_normaliser_is_the_published_one(folders):
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    text = "The cause of it is kinda odd, I dunno, sorta, but Mr. Smith won't pay twenty dollars"
    assert get_normalizer("whisper-english")(text) == EnglishTextNormalizer({})(text)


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


def times_called_real(speakers, ratio):
    """Of 200 corpora. Speakers differ in their number of clips, and in how well each of two models suits them."""
    random, count = np.random.default_rng(speakers), 0
    for _ in range(200):
        groups = np.repeat(np.arange(speakers), random.integers(2, 20, speakers))
        rates = np.array([[0.15], [0.15 * ratio]]) * random.lognormal(0, 0.3, (2, speakers))
        first, second = ([Errors(each, 0, 0, 30) for each in side] for side in random.binomial(30, rates[:, groups]))
        count += paired_difference(first, second, groups.tolist()).real
    return count


def test_speakers_who_differ_do_not_make_a_difference_between_models():
    assert max(times_called_real(speakers, ratio=1) for speakers in (2, 5, 20)) <= 16
    assert times_called_real(20, ratio=0.6) >= 180


@pytest.mark.parametrize(
    ("files", "speakers", "wanted"),
    [
        ("aabb", "xyxx", ("speaker", 2, None)),
        ("abcc", "xx  ", ("speaker", 2, None)),
        ("aabc", "    ", ("recording", 3, None)),
        ("aabc", "xxxx", ("recording", 3, "speaker")),
        ("abcd", "xxxx", ("clip", 4, "speaker")),
        ("aaaa", "    ", ("clip", 4, "recording")),
        ("abcd", "    ", ("clip", 4, None)),
    ],
)
def test_intervals_are_over_speakers_or_else_recordings_or_else_clips(files, speakers, wanted):
    sampling = sampling_of([Clip(file, speaker=name.strip()) for file, name in zip(files, speakers, strict=True)])
    assert (sampling.unit, len(set(sampling.groups)), sampling.only) == wanted


def test_two_texts_that_would_take_minutes_to_align_are_refused():
    with pytest.raises(minasr.UserError, match="reference 0 has over 500,000 characters"):
        minasr.score(["a b " * 130_000], ["c d " * 130_000])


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


def test_the_lists_of_invisible_and_unspaced_characters_are_unicodes():
    everything = "".join(map(chr, range(0x110000)))
    assert INVISIBLE.findall(everything) == regex.findall(r"\p{Default_Ignorable_Code_Point}", everything)
    scripts = "".join(
        rf"\p{{{name}}}" for name in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
    )
    letters = "".join(filter(str.isalpha, everything[:0x10000]))
    assert all(map(written_without_spaces, regex.findall(f"[{scripts}]", letters)))
    assert not any(
        map(written_without_spaces, regex.findall(r"[\p{Latin}\p{Hangul}\p{Devanagari}\p{Georgian}]", letters))
    )
