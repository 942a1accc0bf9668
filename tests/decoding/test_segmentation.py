"""Cutting long recordings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minasr.decoding.recordings import cut_at_pauses, overlapping_windows

from helpers import noise


@given(st.integers(0, 5000), st.integers(1, 9))
def test_windows_tile_the_recording(length, blocks):
    wave = np.arange(length, dtype=np.float32)
    windows = list(overlapping_windows(iter(np.array_split(wave, blocks)), 1000, 100))
    assert np.array_equal(np.concatenate([window[start:end] for window, start, end in windows]), wave)
    assert max(len(window) for window, _, _ in windows) <= 1000


@pytest.mark.parametrize("eager_from", [None, 1.0])
def test_cuts_fall_in_pauses_and_lose_nothing(eager_from):
    wave = np.concatenate(
        [np.concatenate([noise(16000 * seconds), np.zeros(8000, np.float32)]) for seconds in [3, 7, 2, 11] * 5]
    )
    pieces = list(cut_at_pauses(iter(np.array_split(wave, 11)), 30, eager_from))
    assert np.array_equal(np.concatenate([piece for _, piece in pieces]), wave)
    assert len(pieces) == 20 if eager_from else 4 < len(pieces) < 9
    for start, piece in pieces[1:]:
        assert len(piece) <= 480_000 and not wave[round(start * 16000) - 800 :][:1600].any()


def test_a_late_pause_fills_the_window_even_if_an_earlier_one_is_a_little_quieter():
    wave = noise(40 * 16000)
    wave[16 * 16000 : 17 * 16000] *= 0.01
    wave[28 * 16000 : 29 * 16000] *= 0.02
    _, (start, _) = cut_at_pauses(iter([wave]), 30, None)
    assert 28 < start < 29
