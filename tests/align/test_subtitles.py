"""Subtitles."""

import shutil
import subprocess
import unicodedata
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minasr.align import subtitles
from minasr.records import Word


def shown(words, width=42, max_cps=17):
    return subtitles.on_screen(subtitles.cues(words, width), width, 7.0, max_cps)


def written(kind, words):
    return getattr(subtitles, kind)(subtitles.cues(words), 42, 7.0, 17)


@given(st.lists(st.tuples(st.text("abc.", min_size=1, max_size=15), st.floats(0, 2), st.floats(0.02, 1)), max_size=60))
def test_cues_are_readable_ordered_and_complete(parts):
    words, now = [], 0.0
    for text, gap, length in parts:
        words.append(Word(text, now + gap, now := now + gap + length, 1.0))
    cues = shown(words)
    assert " ".join(line for _, _, lines in cues for line in lines).split() == [word.text for word in words]
    assert all(
        len(lines) <= 2 and max(map(len, lines)) <= 42 and 0 < end - start <= 7.001 for start, end, lines in cues
    )
    assert all(before[1] <= after[0] for before, after in pairwise(cues))


def spoken(text, pauses=()):
    words, now = [], 0.0
    for word in text.split():
        words.append(Word(word, now, now + 0.3, 1.0))
        now += 0.3 + (0.9 if word in pauses else 0.02)
    return words


def test_cues_end_at_sentences_clauses_and_pauses_with_no_stranded_word():
    first = "When the last of the boats had come in from the bay,"
    second = "Mr. Hale went down to the harbour to count them all again."
    assert [cue.text for cue in subtitles.cues(spoken(f"{first} {second} It was late."))] == [
        first,
        second,
        "It was late.",
    ]
    run_on = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
    assert [cue.text.split()[-1] for cue in subtitles.cues(spoken(run_on, ["nine"]))] == ["nine", "fifteen"]
    assert min(len(cue.text.split()) for cue in subtitles.cues(spoken(run_on))) > 1


def test_lines_never_break_inside_a_grapheme_cluster():
    text = "น้ำที่นี่ไม่ใช่น้ำที่ฉันต้องการเลยแม้แต่นิดเดียว" * 2
    words = [Word(letter, at / 20, (at + 1) / 20, 1.0) for at, letter in enumerate(text)]
    for width in range(10, 30):
        lines = [line for _, _, cue in shown(words, width) for line in cue]
        assert "".join(lines) == text and all(
            unicodedata.category(line[0]) == "Lo" and line[0] != "ำ" for line in lines
        )
        assert max(map(subtitles.width_of, lines)) <= width


HOSTILE = [Word(text, 3661 + at, 3661.5 + at, 1.0) for at, text in enumerate(["<script>", "a-->b", "{\\an8}", "R&D"])]


def test_markup_stays_text_in_subtitles():
    assert (
        written("vtt", HOSTILE)
        == "WEBVTT\n\n01:01:01.000 --> 01:01:04.500\n&lt;script&gt; a--&gt;b {\\an8} R&amp;D\n\n"
    )
    assert written("srt", HOSTILE) == "1\n01:01:01,000 --> 01:01:04,500\n‹script› a--›b ｛＼an8｝ R&D\n\n"


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="FFmpeg is not installed")
@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_ffmpeg_reads_the_subtitles(kind):
    Path(f"a.{kind}").write_text(written(kind, HOSTILE), encoding="utf-8")
    converted = subprocess.run(
        ["ffmpeg", "-v", "error", "-i", f"a.{kind}", "-f", "ass", "-"],
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    assert "1:01:01.00,1:01:04.50" in converted.stdout and "script" in converted.stdout and not converted.stderr


def test_a_fast_cue_is_held_into_the_pause_after_it_but_leaves_a_gap():
    text = "Extraordinarily quickly enunciated sentences follow."
    words = spoken(text)
    for following, max_cps, end in ((9, 17, len(text) / 17), (9, 12, len(text) / 12), (3.2, 10, 3.2 - subtitles.GAP)):
        first, second = shown([*words, Word("Yes.", following, following + 0.2, 1.0)], max_cps=max_cps)
        assert first[:2] == pytest.approx((0, end)) and second[:2] == pytest.approx((following, following + 1))


def test_a_line_does_not_end_on_a_short_function_word():
    lines = subtitles.lines_of("She walked slowly to the end of the long and winding road", 42)
    assert lines[0].split()[-1] not in ("to", "the", "of", "and")


def test_chinese_breaks_after_its_comma_and_arabic_keeps_its_full_stop_at_its_end():
    words = [
        Word(each, at / 9, (at + 1) / 9, 1.0)
        for at, each in enumerate("我们今天下午去了图书馆，然后在公园里散步聊天到很晚。")
    ]
    assert [lines for *_, lines in shown(words)] == [["我们今天下午去了图书馆，", "然后在公园里散步聊天到很晚。"]]
    assert "البيت.\N{RIGHT-TO-LEFT MARK}\n" in written("srt", spoken("ذهب إلى البيت."))


def test_thai_keeps_its_spaces():
    text, words = "สวัสดีครับ วันนี้อากาศดี", spoken("สวัสดี ครับ วันนี้ อากาศ ดี")
    assert [cue.text for cue in subtitles.cues(words, text=text)] == [text]


def test_no_line_ends_in_a_title_or_inside_a_number():
    assert not subtitles.lines_of("Later that day we met Mr. Smith near the old mill", 42)[0].endswith("Mr.")
    assert not subtitles.lines_of("今年全国的经济总量增长了3.5个百分点比去年更高一些", 42)[0].endswith("3.")
