"""Long recordings with loose transcripts: `minasr prepare`, and the alignment under it."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr import prepare
from minasr.align import matching, rows
from minasr.align.passages import (
    MISMATCH,
    NO_SPEECH,
    NO_TEXT,
    between_spaces,
    faults,
    passages_of,
    phrases_of,
    timed_lines,
)
from minasr.align.transcripts import joined, read_lines, transcript_beside, written_words
from minasr.core.types import UserError
from minasr.records import Word
from minasr.utils import digest

from helpers import WORDS, noise, read_jsonl, sung


def aligned(speech, text):
    """In `speech`, a bar is a pause, and an underscore a word that the model missed."""
    words, runs, now = [], [], 0.0
    for phrase in speech.split("|"):
        start = now
        for word in phrase.split():
            words += [Word(word, now, now + 0.3, 0.9)] * (word != "_")
            now += 0.35
        runs += [(start, now)] * (now > start)
        now += 0.6
    return passages_of(phrases_of(words, runs), written_words(text.splitlines())[0])


def kept_and_lost(speech, text):
    passages = aligned(speech, text)
    kept = [row.text for row in rows.rows_of(passages, 1000, by_model=False)]
    return kept, [(reason, words) for reason, _, _, words in faults(passages)]


ONE, TWO = "The harbour was quiet that night.", "The boats came in before the storm."
SAID_ONE, SAID_TWO = "the harbor was quite that night", "the boats came in before the storm"


@pytest.mark.parametrize(
    ("speech", "text", "kept", "lost"),
    [
        (f"{SAID_ONE} | {SAID_TWO}", f"{ONE} {TWO}", [f"{ONE} {TWO}"], []),
        (
            f"{SAID_ONE} | the gulls had gone | {SAID_TWO}",
            f"{ONE} {TWO}",
            [ONE, TWO],
            [(NO_TEXT, "the gulls had gone")],
        ),
        (f"{SAID_ONE} | _ _ _ _ | {SAID_TWO}", f"{ONE} {TWO}", [ONE, TWO], [(NO_TEXT, "")]),
        (f"{SAID_ONE} | {SAID_TWO}", f"{ONE} The end was near. {TWO}", [ONE, TWO], [(NO_SPEECH, "The end was near.")]),
        (f"{SAID_ONE} | {SAID_TWO}", f"Chapter 12\n\n{ONE} {TWO}", [f"{ONE} {TWO}"], [(NO_SPEECH, "Chapter 12")]),
        (
            f"{SAID_ONE} {SAID_TWO}",
            f"{ONE} Nobody says this at all. {TWO}",
            [],
            [(MISMATCH, f"{ONE} Nobody says this at all. {TWO}")],
        ),
        (
            f"{SAID_ONE} in nineteen eighty four",
            "The harbour was quiet that night in 1984.",
            ["The harbour was quiet that night in 1984."],
            [],
        ),
        (
            "今天天气很好 | 我们去公园散步吧",
            "今天天气很好。我们去公园散步吧！",
            ["今天天气很好。我们去公园散步吧！"],
            [],
        ),
    ],
    ids=[
        "all said",
        "left out",
        "left out and unrecognised",
        "unspoken",
        "heading",
        "no pause to cut at",
        "numeral",
        "no spaces",
    ],
)
def test_rows_hold_only_what_is_both_said_and_written(speech, text, kept, lost):
    assert kept_and_lost(speech, text) == (kept, lost)


def test_a_sentence_that_was_replaced_by_another_is_left_out():
    kept, _ = kept_and_lost(
        f"{SAID_ONE} | purple monkeys juggle six lively ducks | {SAID_TWO}",
        f"{ONE} A letter reached the captain at dawn. {TWO}",
    )
    assert kept == [ONE, TWO]


_words = st.lists(st.sampled_from(["harbour", "boats", "a", "storm.", "the", "9", "|", "_"]), max_size=40).map(" ".join)


@given(_words, _words)
def test_every_written_word_is_timed_once_and_in_order(speech, text):
    passages, written = aligned(speech, text), written_words([text])[0]
    words = between_spaces(timed_lines(passages).values())
    times = [time for word in words for time in (word.start, word.end)]
    assert [word.text for word in words] == [word.text for word in written] and times == sorted(times)
    found = list(rows.rows_of(passages, 1000, by_model=False))
    edges = [time for row in found for time in (row.start, row.end)]
    assert edges == sorted(edges) and all(0 < row.end - row.start <= 30 for row in found)
    assert sum(len(text.split()) for reason, _, _, text in faults(passages) if reason != NO_TEXT) + sum(
        len(row.text.split()) for row in found
    ) == len(joined(written).split())


def test_hours_of_words_align_and_rows_stay_under_30_seconds():
    letters = np.random.default_rng(0).choice(list("abcdefgh"), (2000, 12, 5)).tolist()
    sentences = [" ".join(map("".join, words)) for words in letters]
    passages = aligned(
        " | ".join(sentences), " ".join(f"{sentence}." for at, sentence in enumerate(sentences) if at % 7 != 3)
    )
    found = list(rows.rows_of(passages, 1e6, by_model=False))
    assert sum(len(row.text.split()) for row in found) == 12 * sum(at % 7 != 3 for at in range(2000))
    assert max(row.end - row.start for row in found) <= 30


def test_without_full_stops_a_row_ends_where_a_line_does():
    words = [f"word{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    lines = [" ".join(word + ending for word in words) for ending in "abc"]  # each takes 9 s, with a pause inside
    speech = " | ".join(line.replace(" wordm", " | wordm") for line in lines)
    assert kept_and_lost(speech, "\n".join(lines)) == (lines, [])


@pytest.mark.parametrize("line", ["「你好。」", "« Bonjour ! »", "$ 5 each"])
def test_a_mark_that_opens_a_line_is_kept(line):
    assert joined(written_words([line])[0]) == line


@pytest.mark.parametrize("gap", [0, 30, 500])
def test_anchors_are_found_window_by_window_and_across_a_gap(monkeypatch, gap):
    words = [f"word{number}" for number in np.random.default_rng(0).integers(300, size=2000 + gap)]
    said = [word if at % 9 else "misheard" for at, word in enumerate(words[:1000] + words[1000 + gap :])]
    sides = [matching.WordSequence(side, [True] * (len(side) + 1)) for side in (said, words)]
    whole, sizes, opcodes = matching.match(*sides), [], matching.Indel.opcodes
    monkeypatch.setattr(matching, "WINDOW", 100)
    monkeypatch.setattr(matching.Indel, "opcodes", lambda one, other: sizes.append(len(one)) or opcodes(one, other))
    assert matching.match(*sides) == whole and max(sizes) <= max(100, 4 * gap)


def test_tags_and_speakers_names_are_taken_out_and_listed():
    lines = [
        "[music] ♪",
        "ANNA: Hello (LAUGHS) there.",
        "- Note: it costs $5 (or so).",
        "Ben Li: Yes.",
        ">> Ben Li: No — never.",
    ]
    words, removed = written_words(lines)
    assert joined(words) == "Hello there. Note: it costs $5 (or so). Yes. No — never."
    assert removed == ["[music]", "♪", "(LAUGHS)", "ANNA:", "Ben Li:", "Ben Li:"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.srt",
            "1\r\n00:00:01,000 --> 00:00:02,000\r\n<i>Fish & chips,</i>\r\n\r\n"
            "2\r\n00:00:03,000 --> 00:00:04,000\r\n{\\an8}for\r\n12\r\n",
        ),
        (
            "a.vtt",
            "WEBVTT\n\nNOTE not speech\n\nintro\n00:01.000 --> 00:02.000 align:start\n<v Al>Fish &amp; chips,\n\n"
            "NOTE nor this\n\nnext\n00:03.000 --> 00:04.000\nfor <00:03.500><c>12</c>\n",
        ),
        (
            "rolling.vtt",
            "WEBVTT\n\n00:01.000 --> 00:02.000\n \nFish &amp; chips,\n\n"
            "00:02.000 --> 00:02.010\nFish &amp; chips,\n \n\n"
            "00:02.010 --> 00:04.000\nFish &amp; chips,\nfor 12\n\n00:04.000 --> 00:04.010\nfor 12\n \n",
        ),
        (
            "spaced.srt",
            "1\n\n00:00:01,000 --> 00:00:02,000\n\nFish & chips,\n\n\n"
            "2\n\n00:00:03,000 --> 00:00:04,000\n\nfor\n\n12\n",
        ),
    ],
)
def test_subtitles_give_their_words_without_markup(name, text):
    Path(name).write_bytes(text.encode("utf-8-sig"))
    assert joined(written_words(read_lines(Path(name)))[0]) == "Fish & chips, for 12"


def test_the_transcript_beside_a_recording_is_found_or_asked_about(tmp_path):
    for name in ("a.mp4", "a.en.vtt", "ab.txt"):
        Path(name).touch()
    assert transcript_beside(tmp_path / "a.mp4").name == "a.en.vtt" and transcript_beside(tmp_path / "b.mp4") is None
    Path("a.de.vtt").touch()
    with pytest.raises(UserError, match="could each be"):
        transcript_beside(tmp_path / "a.mp4")
    assert transcript_beside(tmp_path / "a.mp4", "de").name == "a.de.vtt"
    Path("a.srt").touch(), Path("a.old.txt").touch()
    assert transcript_beside(tmp_path / "a.mp4").name == "a.srt"


@pytest.mark.parametrize("text", ["我们在2024年发布了（新的）产品。", "It rose 50 % (1984) ?", "ذهب (أمس) إلى البيت"])
def test_text_comes_back_as_it_was_written_or_recognised(text):
    words = [Word(word, at * 0.35, at * 0.35 + 0.3, 0.9) for at, word in enumerate(text.split())]
    (row,) = rows.rows_of(rows.model_labelled(phrases_of(words, None), 0.5), 1000, by_model=True)
    timed = between_spaces(timed_lines(aligned(text, text)).values())
    assert row.text == text == " ".join(word.text for word in timed)


@pytest.fixture
def recordings():
    """Two of 12 sentences each. The first has a transcript, which lacks the fourth sentence."""
    random, texts = np.random.default_rng(0), {}
    Path("in").mkdir()
    for name in ("a", "b"):
        texts[name] = [" ".join(random.choice(list(WORDS), 20)) for _ in range(12)]
        wave = np.concatenate([part for text in texts[name] for part in (sung(text), 0.01 * noise(16000))])
        soundfile.write(f"in/{name}.wav", wave, 16000)
    Path("in/a.txt").write_text(" ".join(f"{text.capitalize()}." for at, text in enumerate(texts["a"]) if at != 3))
    return texts


def test_prepare_writes_rows_that_point_into_the_recordings(tone_model, recordings, cli):
    status, out, _ = cli(
        "prepare", "in", "--checkpoint", tone_model, "--out", "out/clips.jsonl", "--min-confidence", 0.5
    )
    found = read_jsonl("out/clips.jsonl")
    own, by_model = ([row for row in found if row["labelled_by"] == source] for source in ("transcript", "model"))
    assert status == 0 and " ".join(row["text"] for row in own) == Path("in/a.txt").read_text()
    labels = " ".join(row["text"] for row in by_model)
    assert labels == minasr.load(tone_model).transcribe("in/b.wav").text
    assert minasr.score(" ".join(recordings["b"]), labels).wer <= 1 / 20  # it misspells a word after a pause
    assert "model-labelled" in out
    assert {row["audio"] for row in found} == {"../in/a.wav", "../in/b.wav"} and all(
        row["score"] > 0.5 for row in found
    )
    sentence_seconds = len(sung(recordings["a"][0])) / 16000 + 1  # with its pause
    for row in own:  # its times hold every tone of its sentences, and none of another
        first = recordings["a"].index(row["text"].split(".")[0].lower())
        start, end = first * sentence_seconds + 0.06, (first + row["text"].count(".")) * sentence_seconds - 1.06
        assert start - 1 < row["start"] <= start and end <= row["end"] < end + 1
    assert minasr.evaluate(minasr.load(tone_model), "out/clips.jsonl").wer <= 1 / 20
    assert recordings["a"][3][3:] in Path("out/clips.left-out.txt").read_text() and NO_TEXT in out
    cli("prepare", "in/b.wav", "--checkpoint", tone_model, "--out", "sure.jsonl", "--min-confidence", 1)
    assert read_jsonl("sure.jsonl") == [] and "unsure" in Path("sure.left-out.txt").read_text()


def test_prepare_goes_on_where_it_stopped_and_keeps_a_users_edits(tone_model, recordings, cli, monkeypatch):
    real, done = prepare.prepare, []

    def interrupted_once(asr, file, *others):
        done.append(file.name)
        if done == ["a.wav", "b.wav"]:
            raise KeyboardInterrupt
        return real(asr, file, *others)

    monkeypatch.setattr(prepare, "prepare", interrupted_once)
    command = "prepare", "in", "--checkpoint", tone_model, "--out", "clips.jsonl", "--min-confidence", 0.5
    assert [cli(*command)[0] for _ in range(3)] == [130, 0, 0] and done == ["a.wav", "b.wav", "b.wav"]
    Path("in/a.txt").write_text(recordings["a"][0])
    assert cli(*command)[0] == 0 and done[3:] == ["a.wav"]
    edited = Path("clips.jsonl").read_text().replace("do", "doh")
    Path("clips.jsonl").write_text(edited)
    assert cli(*command)[0] == 2 and Path("clips.jsonl").read_text() == edited


def test_align_warns_of_speech_with_no_text_and_text_with_no_speech(tone_model, recordings, caplog):
    text = Path("in/a.txt").read_text() + " Nobody sings this."
    words = minasr.load(tone_model).align("in/a.wav", text)
    assert [word.text for word in words] == text.split() and max(word.end - word.start for word in words) < 0.5
    assert "Speech with no text, from 16" in caplog.text and "Text with no speech: 'Nobody sings this.'" in caplog.text


def test_align_times_words_that_the_voice_detector_misses(tone_model, monkeypatch):
    monkeypatch.setattr("minasr.decoding.vad.speech_runs", lambda probs: [])
    first, second = minasr.load(tone_model).align(sung("do mi"), "do mi", 16000)
    assert first.start < first.end <= second.start < second.end


def test_a_linked_recording_takes_the_transcript_beside_the_link(tone_model, recordings, cli):
    Path("in/a.wav").rename("stored.wav")
    Path("in/a.wav").symlink_to(Path("stored.wav").resolve())
    cli("prepare", "in/a.wav", "--checkpoint", tone_model, "--out", "clips.jsonl")
    assert {row["labelled_by"] for row in read_jsonl("clips.jsonl")} == {"transcript"}


def test_train_and_check_name_prepare_when_they_meet_long_recordings(folders, recordings, cli):
    assert "minasr prepare" in cli("check", "--init", folders["group"], "in")[2]
    Path("in/a.txt").unlink()
    assert "minasr prepare" in cli("train", "--init", folders["group"], "--train", "in")[2]


def test_ids_at_the_start_of_most_lines_are_not_words():
    words, tags = written_words(["f001|From fairest", "f002|creatures", "LJ01-3\twe"])
    assert [word.text for word in words] == ["From", "fairest", "creatures", "we"] and tags[0] == "f001|"
    assert written_words(["a1|b", "plain", "lines"])[1] == []


def test_a_manifest_is_recognised_though_its_journal_has_other_keys(tone_model, cli):
    soundfile.write("a.wav", np.pad(sung("do re mi fa"), 8000), 16000)
    command = "prepare", "a.wav", "--checkpoint", tone_model, "--out", "p.jsonl", "--min-confidence", 0
    assert cli(*command)[0] == 0 and (manifest := Path("p.jsonl").read_text())
    hashes = [digest(Path(name).read_bytes()) for name in ("p.jsonl", "p.left-out.txt")]
    other = {"key": "other", "audio": "a.wav", "seconds": 1, "rows": [], "left_out": []}
    Path("p.progress").write_text(f'\n{{"ke\n{json.dumps(other)}\n{json.dumps({"wrote": hashes})}')
    assert cli(*command)[0] == 0 and Path("p.jsonl").read_text() == manifest
