"""An encoder-decoder's guards against loops and skipped speech."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.decoding.guards import skipped_speech, with_skipped_speech, with_temperature_fallback
from minasr.decoding.recordings import Piece
from minasr.decoding.whisper import closed_segments
from minasr.decoding.word_times import TracedHypothesis
from minasr.records import Decoded, Word
from minasr.text.repetition import is_loop

from helpers import SPEECH, read_jsonl, sung, tone, write_jsonl


def test_a_stray_word_does_not_hide_a_skipped_sentence():
    assert skipped_speech([(2.0, 4.0)], [Word("the", 2.8, 3.2, 1.0)], 6.0) == [(0.0, 6.0)]
    assert skipped_speech([(2.0, 4.0)], [Word("something", 2.3, 3.7, 1.0)], 6.0) == []


def test_a_numeral_may_take_longer_to_say_than_a_word_of_its_length():
    assert skipped_speech([(0, 2)], [Word("1717", 0, 2, 1)], 2) == []
    assert skipped_speech([(0, 2)], [Word("mode", 0, 2, 1)], 2) == [(0, 2)]


def test_a_loop_is_retried_and_then_cut_short(folders, monkeypatch):
    asr = minasr.load(folders["whisper-448"])
    script, steps = asr.checkpoint.tokenizer.encode("do re " * 300), []

    def dictate(log_probs, histories):
        steps.append(len(histories))
        log_probs[:] = -torch.inf
        log_probs[:, script[len(histories[0])]] = 0

    monkeypatch.setattr("minasr.decoding.seq2seq.suppression", lambda model: dictate)
    monkeypatch.setattr("minasr.decoding.guards.TEMPERATURES", (0.2, 1.0))
    result, _ = asr.transcribe([SPEECH] * 2, 16000, language="en")
    assert set(steps) == {2} and len(steps) < 3 * 100  # three searches of both clips, none near the limit of 448
    assert result.text == "do re" == " ".join(word.text for word in result.words) and "loop" in result.warnings[0]
    assert not is_loop("मैं मोहन के साथ गेंद खेलने जा रहा हूँ। क्या पहनने वाली हो? मुझे नहीं पता कि वह कहाँ है।")


@given(st.lists(st.integers(95, 110), max_size=12))
def test_timestamp_seeking_always_advances(tokens):
    kept, advance = closed_segments(tokens, 100, 3000)
    assert 0 < advance <= 3000 and kept == tokens[: len(kept)]


def test_speech_that_a_transcript_skipped_is_decoded_again():
    gap = np.zeros(8000, np.float32)
    wave = np.concatenate([tone(300, 2), gap, tone(700, 2), gap, tone(1500, 2)])

    calls = []

    def decode(parts):
        waves = [part.wave for part in parts]
        calls.append([part.language for part in parts])
        names = [
            {300: "first", 700: "second", 1500: "third"}[round(np.abs(np.fft.rfft(each, 16000)).argmax(), -2)]
            for each in waves
        ]
        return [
            Decoded(f"{name} of three words", [Word("x" * 20, 0, len(each) / 16000, 1)])
            for name, each in zip(names, waves, strict=True)
        ]

    skipped = Decoded("first third", [Word("x" * 20, 0, 2, 1), Word("x" * 20, 5, 7, 1)])
    speech = [(0, 2), (2.5, 4.5), (5, 7)]
    complete = replace(skipped, words=[*skipped.words[:1], Word("x" * 20, 2.5, 4.5, 1), *skipped.words[1:]])
    first_tries = [replace(skipped, language="de"), complete, replace(skipped, language="es")]
    first, second, third = with_skipped_speech([Piece(0, wave, speech=speech)] * 3, first_tries, decode)
    assert first.text.split()[::4] == third.text.split()[::4] == ["first", "second", "third"]
    assert [word.start for word in third.words] == pytest.approx([0, 2.25, 4.75], abs=0.25)
    assert second is complete
    assert [call for call in calls if call] == [["de"] * 3 + ["es"] * 3]


@pytest.mark.parametrize(
    ("middle", "last", "is_taken"), [("slowly", "mi fa", True), ("slowly", "me far", False), ("so " * 8, "me", True)]
)
def test_a_few_more_words_from_the_cuts_count_only_if_the_others_stay(middle, last, is_taken):
    first = Decoded("do re mi fa", [Word("do re", 1.2, 2, 0.9), Word("mi fa", 5, 5.8, 0.9)])

    def decode(pieces):
        return [Decoded(text) for _, text in zip(pieces, ("do re", middle, last), strict=True)]

    piece = Piece(0, np.ones(7 * 16000, np.float32), speech=[(1.2, 5.8)])
    assert (with_skipped_speech([piece], [first], decode, rounds=1) != [first]) == is_taken


class Spelling:
    def decode(self, tokens):
        return "".join(map(chr, tokens))


def attempt(text, mean_log_prob):
    tokens = list(map(ord, text))
    return [TracedHypothesis(tokens, log_prob=mean_log_prob * (len(tokens) + 1), score=mean_log_prob)]


def after_fallback(first, retry, speech_seconds):
    return with_temperature_fallback([first], lambda *_: [retry], Spelling(), -1.0, [speech_seconds])[0]


def test_a_sentence_that_really_is_said_six_times_is_kept():
    first = attempt("he could wait no longer. " * 6, -0.2)
    assert is_loop("he could wait no longer. " * 6)
    assert after_fallback(first, attempt("Sorry?", -0.1), speech_seconds=12) == (first, [])


@pytest.mark.parametrize(
    "loop",
    [
        "he could wait no longer, and so he went out into the street to look for her. " * 4,
        "".join(f"and number {number}, " for number in range(40)),
        "ha" * 50,
    ],
    ids=["long", "counting", "short"],
)
def test_no_loop_is_left_when_every_retry_loops_too(loop):
    first = attempt(f"Well, {loop}", -0.1)
    (kept,), warnings = after_fallback(first, first, speech_seconds=1)
    text = Spelling().decode(kept.tokens)
    assert text.startswith(f"Well, {loop[:2]}") and len(text) < len(loop) / 3 and not is_loop(text) and warnings


@pytest.mark.parametrize(
    ("retry", "wins"),
    [
        (attempt("Sorry?", -0.1), False),
        (attempt("a sentence of like size", -2), False),
        (attempt("a sentence of like size", -0.5), True),
    ],
)
def test_a_retry_must_be_likelier_and_cover_as_much(retry, wins):
    first = attempt("one sentence of this size", -1.5)
    assert after_fallback(first, retry, speech_seconds=2)[0] == (retry if wins else first)


def test_eval_and_transcribe_give_one_text_in_any_batch(folders, monkeypatch, cli, tmp_path):
    monkeypatch.setattr("minasr.decoding.guards.TEMPERATURES", (5.0,))
    rising = count(-1000)  # so that every first attempt is unlikely, and every retry likelier
    monkeypatch.setattr("minasr.decoding.guards.mean_log_prob", lambda hypothesis: next(rising))
    asr, names = minasr.load(folders["whisper"]), ["a.wav", "b.wav", "silence.wav"]
    for name, wave in zip(names, (sung("do re"), sung("mi fa do"), np.zeros(8000)), strict=True):
        soundfile.write(name, wave, 16000)
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"audio": name, "text": "do"} for name in names])
    alone = [asr.transcribe(name).text for name in names]
    assert minasr.evaluate(asr, corpus).hypotheses == alone and alone[0] and not alone[2]

    cli("eval", "--checkpoint", folders["whisper"], "--data", corpus, "--no-guards", "--hypotheses", "h.jsonl")
    plain = [row["hypothesis"] for row in read_jsonl("h.jsonl")]
    assert plain == [each.text for each in asr.transcribe(names, guards=False)] and plain[0] != alone[0] and plain[2]
