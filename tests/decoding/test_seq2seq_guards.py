"""An encoder-decoder's guards against loops and skipped speech."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.decoding.guards import skipped_speech, with_skipped_speech, with_temperature_fallback
from minasr.decoding.recordings import Piece
from minasr.decoding.whisper import closed_segments
from minasr.records import Decoded, Word
from minasr.text.repetition import is_loop

from helpers import SPEECH, tone


def test_a_stray_word_does_not_hide_a_skipped_sentence():
    assert skipped_speech([(2.0, 4.0)], [Word("the", 2.8, 3.2, 1.0)], 6.0) == [(0.0, 6.0)]
    assert skipped_speech([(2.0, 4.0)], [Word("something", 2.3, 3.7, 1.0)], 6.0) == []


def test_a_numeral_may_take_longer_to_say_than_a_word_of_its_length():
    assert skipped_speech([(0, 2)], [Word("1717", 0, 2, 1)], 2) == []
    assert skipped_speech([(0, 2)], [Word("mode", 0, 2, 1)], 2) == [(0, 2)]


def test_a_loop_is_retried_and_then_cut_short(folders, monkeypatch):
    asr = minasr.load(folders["whisper-448"])
    asr.checkpoint.model.max_length = 100  # a loop runs up to the limit, in each of three searches
    script = asr.checkpoint.tokenizer.encode("do re " * 300)

    def dictate(log_probs, histories):
        log_probs[:] = -torch.inf
        log_probs[:, script[len(histories[0])]] = 0

    monkeypatch.setattr("minasr.decoding.seq2seq.suppression", lambda model: dictate)
    monkeypatch.setattr("minasr.decoding.guards.TEMPERATURES", (0.2, 1.0))
    result = asr.transcribe(SPEECH, 16000, language="en")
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


class Spelling:
    def decode(self, tokens):
        return "".join(map(chr, tokens))


def attempt(text, mean_log_prob):
    tokens = list(map(ord, text))
    return [SimpleNamespace(tokens=tokens, log_prob=mean_log_prob * (len(tokens) + 1), truncated=False)]


def test_a_sentence_that_really_is_said_six_times_is_kept():
    first = attempt("he could wait no longer. " * 6, -0.2)
    assert is_loop("he could wait no longer. " * 6)
    assert with_temperature_fallback(first, lambda _: attempt("Sorry?", -0.1), Spelling(), -1.0, speech_seconds=12) == (
        first,
        [],
    )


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
    assert with_temperature_fallback(first, lambda _: retry, Spelling(), -1.0, speech_seconds=2)[0] is (
        retry if wins else first
    )
