"""Any file to 16 kHz mono."""

import os

import av
import numpy as np
import pytest
import soundfile
import torch
import torchaudio

import minasr
from minasr.core.types import UserError
from minasr.data import audio
from minasr.records import Clip

from helpers import noise, tone


def read(path, **span):
    return audio.read(Clip(os.path.abspath(path), **span))


def assert_is_the_tone(wave, seconds=1.0, slack=0):
    assert wave.dtype == np.float32 and abs(len(wave) - 16000 * seconds) <= slack
    assert np.abs(np.fft.rfft(wave[:16000], 16000)).argmax() == 440
    assert wave[3000:13000].std() == pytest.approx(0.3 / 2**0.5, rel=0.05)


def encode(path, codec, wave, rate=48000, video=False, **options):
    with av.open(path, "w", options=options) as container:
        pictures = container.add_stream("mpeg4", rate=1, width=16, height=16) if video else None
        track = container.add_stream(codec, rate=rate, layout="stereo")
        if pictures:
            container.mux([*pictures.encode(av.VideoFrame(16, 16, "yuv420p")), *pictures.encode()])
        frame = av.AudioFrame.from_ndarray(np.stack([wave, wave]), format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*track.encode(frame), *track.encode()])


@pytest.mark.parametrize("rate", [44100, 8000, 48000, 22050, 16000, 44101])
@pytest.mark.parametrize(("channels", "subtype"), [(1, "PCM_16"), (2, "FLOAT"), (6, "PCM_24"), (2, "PCM_U8")])
def test_any_rate_layout_and_type(rate, channels, subtype):
    soundfile.write("a.wav", np.tile(tone(440, 1, rate)[:, None], channels), rate, subtype)
    assert_is_the_tone(read("a.wav"), slack=rate % 2)


def test_arrays(folders):
    wave = tone(440, 1, 44100)
    for array in (
        wave,
        (wave * 32768).astype(np.int16),
        np.stack([wave, wave]),
        np.stack([wave, wave], 1),
        torch.tensor(wave),
    ):
        assert_is_the_tone(audio.read(audio.as_clip(array, 44100)))
    with pytest.raises(UserError, match="sample rate"):
        minasr.load(folders["group"]).transcribe(wave)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_resampling_in_blocks_equals_resampling_whole(rate):
    wave = noise(rate * 25 + 17)
    whole = torchaudio.functional.resample(torch.tensor(wave).double(), rate, 16000).numpy()
    np.testing.assert_allclose(np.concatenate(list(audio.resample(np.array_split(wave, 9), rate))), whole, atol=1e-5)


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 4000])
def test_a_wav_header_with_the_wrong_length(size, tmp_path):
    soundfile.write("a.wav", tone(440, 1), 16000, "PCM_16")
    data = bytearray((tmp_path / "a.wav").read_bytes())
    data[4:8], data[40:44] = min(size + 36, 0xFFFFFFFF).to_bytes(4, "little"), size.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(data)
    assert_is_the_tone(read("a.wav"))


def test_an_mp3_whose_length_is_only_an_estimate(tmp_path):
    parts = []
    for bit_rate, seconds in ((320_000, 1), (32_000, 5)):  # an estimate from the first frames falls far short
        with av.open("part.mp3", "w", options={"write_xing": "0", "id3v2_version": "0"}) as container:
            track = container.add_stream("mp3", rate=44100, layout="mono", bit_rate=bit_rate)
            frame = av.AudioFrame.from_ndarray(tone(440, seconds, 44100)[None], format="fltp", layout="mono")
            frame.sample_rate = 44100
            container.mux([*track.encode(frame), *track.encode()])
        parts.append((tmp_path / "part.mp3").read_bytes())
    (tmp_path / "a.mp3").write_bytes(b"".join(parts))
    assert len(read("a.mp3")) / 16000 == pytest.approx(6, abs=0.2)


CODECS = {"a.flac": "flac", "a.mp3": "mp3", "a.opus": "libopus", "a.m4a": "aac", "a.webm": "libopus", "a.mp4": "aac"}


@pytest.mark.parametrize("name", [*CODECS, "a.ogg"])
def test_formats_load_with_no_system_ffmpeg(name, monkeypatch):
    monkeypatch.setenv("PATH", "")
    wave = np.concatenate([tone(440, 1.5, 48000), np.zeros(48000 * 2, np.float32), tone(440, 1.5, 48000)])
    if name in CODECS:
        encode(name, CODECS[name], wave, video=name == "a.mp4")
    else:
        soundfile.write(name, wave, 48000)
    assert_is_the_tone(read(name), 5, slack=800)
    assert audio.header_seconds(Clip(name)) == pytest.approx(5, abs=0.1)
    part = read(name, start=3.0, end=4.0)  # half silence, half tone
    assert len(part) == 16000 and np.flatnonzero(np.abs(part) > 0.15)[0] == pytest.approx(8000, abs=80)


@pytest.mark.parametrize(
    "content", [b"", b"not audio" * 99, b"RIFF\0\0\0\0WAVE", b"ffconcat version 1.0\nfile good.wav\n"]
)
def test_files_that_are_not_audio_are_named(tmp_path, content):
    soundfile.write("good.wav", tone(440, 1), 16000)
    (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(UserError, match=r"list.csv, line 7 .*bad.wav.*cannot be decoded"):
        read("bad.wav", source="list.csv", line=7)


def test_nan_samples_and_a_start_past_the_end_are_named():
    soundfile.write("nan.wav", np.full(100, np.nan), 16000, "FLOAT")
    soundfile.write("a.wav", tone(440, 1), 16000)
    with pytest.raises(UserError, match="NaN"):
        read("nan.wav")
    with pytest.raises(UserError, match="times are in seconds"):
        read("a.wav", start=500.0, end=900.0)
