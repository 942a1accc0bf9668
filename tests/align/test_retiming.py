"""`--retime`, and `--align` of a script with a cue on each line."""

import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from minasr.align.passages import passages_of, phrases_of, timed_lines
from minasr.align.retiming import SubtitleFile
from minasr.align.subtitles import clock, cues_of_lines
from minasr.align.transcripts import cues_in, written_words
from minasr.core.types import UserError
from minasr.records import Word

from helpers import sung

SAID = ["do re mi fa", "fa fa mi re do", "mi do mi do", "re fa re mi"]
SHOWN = ["<i>Do re\r\nmi fa.</i>", "ANNA: Fa, fa, mi, re, do!", "[müsic]", "- Mi do.\r\n- Mi do?", "{\\an8}Re fa re mi"]
STARTS = [1, 4, 6, 8, 11]  # of those cues; the third has no speech


@pytest.fixture
def transcribe(tone_model, cli):
    wave = np.zeros(13 * 16000, np.float32)
    for text, start in zip(SAID, STARTS[:2] + STARTS[3:], strict=True):
        wave[start * 16000 :][: len(sung(text))] = sung(text)
    soundfile.write("talk.wav", wave, 16000)
    return lambda *flags: cli("transcribe", "--checkpoint", tone_model, "talk.wav", *flags)


def late_and_slow(texts):
    times = ((clock(3 + 1.04 * start, ","), clock(4.5 + 1.04 * start, ",")) for start in STARTS)
    cues = enumerate(zip(times, texts, strict=True), 1)
    return "".join(f"{number}\r\n{start} --> {end}\r\n{text}\r\n\r\n" for number, ((start, end), text) in cues)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_only_the_times_change(transcribe, encoding):
    Path("old.srt").write_bytes(late_and_slow(SHOWN).encode(encoding))
    command = ["--retime", "old.srt", "--out", "new"]
    if encoding == "cp1252":
        status, _, err = transcribe(*command)
        assert status == 2 and "--encoding" in err
        command += ["--encoding", encoding]
    assert transcribe(*command)[0] == 0
    new = Path("new/talk.srt").read_bytes()
    assert len(new) == Path("old.srt").stat().st_size
    assert re.sub(r"\d", "0", new.decode(encoding)) == re.sub(r"\d", "0", late_and_slow(SHOWN))
    assert [cue.start for cue in cues_in(new.decode(encoding))] == pytest.approx(STARTS, abs=0.3)


def test_a_cue_that_was_not_found_is_named(transcribe):
    Path("old.srt").write_text(late_and_slow([*SHOWN[:2], "Nobody says this.", *SHOWN[3:]]), newline="")
    status, out, err = transcribe("--retime", "old.srt")
    assert status == 0 and "Cue 3" in err and cues_in(out)[2].start == pytest.approx(6, abs=0.3)


def test_align_keeps_a_scripts_lines_and_says_what_it_leaves_out(transcribe):
    lines = ["Do re", "mi fa", "Fa fa mi re do", "Mi do mi do", "Re fa re mi"]
    Path("script.txt").write_text("\n".join([*lines[:3], "[music]", *lines[3:]]))
    _, out, err = transcribe("--align", "script.txt", "--format", "srt")
    assert [" ".join(cue.lines) for cue in cues_in(out)] == lines and "[music]" in err


@pytest.mark.parametrize("text", ["The king rode to the castle, and nobody saw him do it.", ""])
def test_align_refuses_a_text_that_is_not_the_recordings(transcribe, text):
    Path("script.txt").write_text(text)
    status, out, err = transcribe("--align", "script.txt")
    assert status == 2 and not out and "belongs to this recording" in err


def aligner(*heard):
    """In place of a model, which hears these (start, words) and takes 0.3 s for each word."""
    words = [
        Word(word, start + 0.3 * at, start + 0.3 * (at + 1), 0.9)
        for start, said in heard
        for at, word in enumerate(said)
    ]
    return lambda lines: timed_lines(passages_of(phrases_of(words, None), written_words(lines)[0]))


def retimed(cues, align):
    blocks = (f"1\n{clock(start, ',')} --> {clock(end, ',')}\n{text}\n\n" for start, end, text in cues)
    Path("old.srt").write_text("".join(blocks), encoding="utf-8")
    return cues_in(SubtitleFile(Path("old.srt"), None).retimed(align).decode())


def test_one_misheard_character_does_not_lose_a_chinese_cue():
    cues = [(4, 8, "今天天气很好我们去公园吧"), (9, 13, "明天可能下雨记得带上雨伞")]
    found = retimed(cues, aligner((1, "今天天汽很好我们去公园吧"), (7, "明天可能下雨记得戴上雨伞")))
    assert [cue.start for cue in found] == pytest.approx([1, 7])


def test_a_chinese_paragraph_is_aligned_into_cues_that_fit():
    text = "今天天气很好我们去公园吧。明天可能下雨记得带上雨伞。后天学校放假大家在家休息。周末我们一起去看一场电影。"
    cues = cues_of_lines(aligner((0, text.replace("。", "")))([text]).values(), 42, 7.0)
    assert "".join(cue.text for cue in cues) == text and all(cue.text.endswith("。") for cue in cues)
    assert all(cue.end - cue.start <= 7 for cue in cues)


def test_a_cue_with_no_speech_stays_by_its_neighbour_across_an_added_scene():
    first, second = "the boats came into the harbour", "nobody counted them until morning"
    cues = [(1, 3, first), (3.2, 4, "[door slams]"), (9, 11, second)]
    found = retimed(cues, aligner((1, first.split()), (69, second.split())))
    assert [cue.start for cue in found] == pytest.approx([1, 3.2, 69])


FIRST, SECOND = "the boats came into the harbour", "nobody counted them until morning"


def retimed_text(text):
    Path("old.srt").write_text(text, encoding="utf-8")
    return SubtitleFile(Path("old.srt"), None).retimed(aligner((1, FIRST.split()), (5, SECOND.split()))).decode()


@pytest.mark.parametrize(
    "times",
    [
        "00:00:14,000\u00a0-->\u00a000:00:16,000",
        "00:00:14,000 –> 00:00:16,000",
        "00:00:14,000→00:00:16,000",
        "00：00：14，000 --> 00：00：16，000",
        "00: 00: 14,000 -> 00: 00: 16,000",
        "\u200f٠٠:٠٠:١٤,٠٠٠ --> ٠٠:٠٠:١٦,٠٠٠",
        "00:00:14,0000 --> 00:00:16,0000",
        "0:00:14 --> 0:00:16 X1:40 X2:600",
    ],
)
def test_times_are_read_however_an_editor_has_changed_them(times):
    cues = cues_in(retimed_text(f"1\n00:00:10,000 --> 00:00:12,000\n{FIRST}\n\n2\n{times}\n{SECOND}\n"))
    assert [(cue.start, cue.end, *cue.lines) for cue in cues] == [(1, 3, FIRST), (5, 7, SECOND)]


@pytest.mark.parametrize("times", ["00:00:14,000 => 00:00:16,000", "00:00:14,000 --> 00:00:16,000 Hello", "14 to 16"])
def test_times_that_cannot_be_read_are_named(times):
    with pytest.raises(UserError, match=f"old.srt, line 6: '{times}'"):
        retimed_text(f"1\n00:00:10,000 --> 00:00:12,000\n{FIRST}\n\n2\n{times}\n{SECOND}\n")


@pytest.mark.parametrize("line", ["10:30 -> 11:00 lunch", "10:30 --> 11:00", "1:23.456", "NOTE this", "2"])
def test_text_that_looks_like_a_part_of_the_format_stays_text(line):
    text = f"1\n00:00:10,000 --> 00:00:12,000\n{FIRST}\n{line}\n\n2\n00:00:14,000 --> 00:00:16,000\n{line}\n{SECOND}\n"
    assert [cue.lines for cue in cues_in(retimed_text(text))] == [[FIRST, line], [line, SECOND]]


def test_a_number_is_text_in_youtubes_layout():
    text = "WEBVTT\n\n00:01.000 --> 00:02.000\n \n1984\n\n00:02.000 --> 00:03.000\n \nwas cold\n"
    assert [cue.lines for cue in cues_in(text)] == [["1984"], ["was cold"]]


def test_the_times_inside_a_cue_move_with_it():
    cue = "WEBVTT\n\n00:00:{:02}.000 --> 00:00:{:02}.000\nthe boats <00:00:{:02}.600><c>came into the harbour</c>\n"
    assert retimed_text(cue.format(10, 12, 10)) == cue.format(1, 3, 1)


def test_another_texts_cues_are_refused_though_some_words_are_the_same():
    cues = [(1, 3, "The king rode to the castle"), (4, 6, "Somebody saw them at sunrise")]
    with pytest.raises(UserError, match="belongs to this recording"):
        retimed(cues, aligner((1, FIRST.split()), (5, SECOND.split())))


@settings(derandomize=True, max_examples=500)
@given(
    st.booleans(),
    st.integers(0, 2),
    st.integers(0, 29),
    st.integers(0, 3),
    st.text(" \t\u00a0:：,.->→=x0٣", max_size=2),
)
def test_damage_to_a_cues_times_changes_no_text_or_is_named(is_vtt, cue, at, removed, added):
    texts, mark = [["One, two,", "three."], ["12"], ["At 10:30 -> lunch"]], "." if is_vtt else ","
    times = [f"{clock(2 * number, mark)} --> {clock(2 * number + 1, mark)}" for number in range(3)]
    times[cue] = times[cue][:at] + added + times[cue][at + removed :]
    blocks = [[times[n], *texts[n]] if is_vtt else [str(n + 1), times[n], *texts[n]] for n in range(3)]
    text = "WEBVTT\n\n" * is_vtt + "\n\n".join(map("\n".join, blocks))
    try:
        found = [each.lines for each in cues_in(text)]
    except UserError as error:
        found = str(error)
    assert found == texts or f"line {text.splitlines().index(times[cue]) + 1}:" in found
