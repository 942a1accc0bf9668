"""Holding out clips, and cropping recordings."""

import numpy as np
import pytest

from minasr.data.corpus import Corpus, hold_out, into_regions, random_crop
from minasr.records import Clip


def test_holding_out_keeps_speakers_apart_where_it_can():
    train, valid, _ = hold_out(Corpus(Clip(f"{n}", speaker=f"s{n % 20}") for n in range(200)), None, 0)
    assert len(valid) == 20 and len(train) == 180
    assert not {clip.speaker for clip in train} & {clip.speaker for clip in valid}
    train, valid, how = hold_out(Corpus(Clip(f"{n}", speaker="one") for n in range(50)), None, 0)
    assert len(valid) == 5 and "both sides" in how


def test_crops_cover_a_long_recording():
    regions = into_regions(Corpus([Clip("long", seconds=7205.0), Clip("short", seconds=3.0)]), 10)
    crops = [random_crop(region, 10, np.random.default_rng(number)) for number, region in enumerate(regions)]
    assert len(crops) == 721 and crops[-1].start == 0
    assert all(crop.end - crop.start == pytest.approx(10) and crop.end <= 7205 for crop in crops)
    assert all(before.end <= after.start for before, after in zip(crops[:719], crops[1:720], strict=True))
