"""The searches with fixed shapes, which a GPU can replay, find what the plain ones do."""

from dataclasses import replace

import pytest
import torch

import minasr
from minasr.fast import graphs

from helpers import noise, sung

WAVES = [sung("do re mi"), noise(30_000), sung("fa")]


@pytest.mark.parametrize("name", ["whisper-deep", "whisper-en", "tdt", "rnnt"])
def test_the_same_text_scores_and_word_times(folders, name):
    asr = minasr.load(folders[name], device="cpu", fast=False)
    wanted = asr.transcribe(WAVES, 16000, guards=False, words=True)
    search, calls = graphs.fixed_shape_search(asr.checkpoint.model), []
    asr.checkpoint = replace(asr.checkpoint, greedy_search=lambda *given: calls.append(1) or search(*given))
    for found, plain in zip(asr.transcribe(WAVES, 16000, guards=False, words=True), wanted, strict=True):
        assert found.text == plain.text and found.score == pytest.approx(plain.score, abs=1e-3)
        assert [(word.start, word.end) for word in found.words] == [(word.start, word.end) for word in plain.words]
    assert calls and any(each.words for each in wanted)


def test_a_failed_capture_is_said_once_and_the_search_goes_on(monkeypatch, caplog):
    def refuse():
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", refuse)
    replayer = graphs.Replayer()
    assert [replayer._captured(print, torch.device("cuda")) for _ in range(2)] == [print, print]
    assert caplog.text.count("goes on without") == 1
