"""Audio is what a player would play: its channels, its track, its clock, and all of it."""

import json
import shutil
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

import minasr
from minasr.core.types import UserError
from minasr.data import audio, decoders
from minasr.data.formats.sources import open_corpus
from minasr.options import ReadOptions
from minasr.records import Clip

from helpers import noise, sung, tone, write_jsonl

A, B = tone(440, 2), tone(1000, 2)


def read(path, **fields):
    return audio.read(Clip(str(Path(path).absolute()), **fields))


def pitch(wave):
    assert wave.std() > 0.1
    return np.abs(np.fft.rfft(wave[4000:12000], 16000)).argmax()


def onset(wave):
    return np.flatnonzero(np.abs(wave) > 0.1)[0] / 16000


def ffmpeg(line):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg to make its input")
    soundfile.write("a.wav", A, 16000), soundfile.write("b.wav", B, 16000)
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-y", *line.split()], check=True)


def cut_in_half(name):
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])


VIDEO = "-f lavfi -i color=s=32x32:r=2:d=9"


@pytest.mark.parametrize("channels", [(A, -A), (A, -0.8 * A), (0 * A, A, -A, A)])
def test_channels_in_opposite_phase_do_not_cancel(channels):
    soundfile.write("x.wav", np.stack(channels, axis=1), 16000)
    assert pitch(read("x.wav")) == 440


def test_unrelated_channels_are_simply_averaged():
    soundfile.write("x.wav", np.stack([A, B], axis=1), 16000, "FLOAT")
    np.testing.assert_allclose(read("x.wav"), (A + B) / 2, atol=1e-7)


@pytest.mark.parametrize(
    ("column", "cells"), [("channel", (0, 1)), ("channel_selector", ([0], [1])), ("Channel", "AB")]
)
def test_each_row_gets_its_channel(column, cells, tmp_path):
    soundfile.write("call.wav", np.stack([A, B], axis=1), 16000)
    rows = write_jsonl(tmp_path / "t.jsonl", [{"audio": "call.wav", "text": "x", column: cell} for cell in cells])
    assert [pitch(audio.read(clip)) for clip in open_corpus(rows, "train", ReadOptions())] == [440, 1000]


def test_a_channel_column_that_means_something_else_changes_nothing(tmp_path):
    soundfile.write("mono.wav", A, 16000), soundfile.write("stereo.wav", np.stack([A, A], axis=1), 16000)
    rows = [{"audio": "mono.wav", "text": "x", "channel": 4}, {"audio": "stereo.wav", "text": "x", "channel": "BBC"}]
    for clip in open_corpus(write_jsonl(tmp_path / "t.jsonl", rows), "train", ReadOptions()):
        assert pitch(audio.read(clip)) == 440 and clip.columns["channel"]


def test_transcribe_picks_a_channel(tone_model, cli):
    soundfile.write("call.wav", np.stack([sung("do re"), sung("mi fa")], axis=1), 16000)
    command = "transcribe", "--checkpoint", tone_model, "call.wav", "--channel"
    assert [cli(*command, channel)[1] for channel in (0, 1)] == ["do re\n", "mi fa\n"]
    status, _, err = cli(*command, 2)
    assert status == 2 and "channels are 0 to 1" in err


def test_the_default_track_is_used_and_the_others_are_mentioned(caplog):
    flags = "-disposition:a:0 comment -disposition:a:1 default"
    ffmpeg(f"{VIDEO} -i b.wav -i a.wav -map 0 -map 1:a -map 2:a -c:v mpeg4 -c:a aac {flags} x.mkv")
    assert pitch(read("x.mkv")) == 440 and "--track" in caplog.text
    assert pitch(read("x.mkv", track=0)) == 1000
    with pytest.raises(UserError, match="tracks are 0 to 1"):
        read("x.mkv", track=2)


@pytest.mark.parametrize("name", ["x.mp4", "x.mkv", "x.ts"])
def test_sound_that_starts_late_keeps_its_time(name):
    ffmpeg(f"{VIDEO} -itsoffset 5 -i a.wav -c:v mpeg4 -c:a aac {name}")
    assert onset(read(name)) == pytest.approx(5, abs=0.08)
    assert onset(read(name, start=3.0, end=6.0)) == pytest.approx(2, abs=0.08)
    assert pitch(read(name, start=5.5, end=6.5)) == 440


def test_a_gap_in_the_clock_is_silence():
    ffmpeg("-i a.wav -i b.wav -filter_complex concat=v=0:a=1,asetpts=PTS+3*gte(T\\,2)/TB -c:a pcm_s16le x.mkv")
    whole, row = read("x.mkv"), read("x.mkv", start=4.0, end=7.0)
    assert len(whole) / 16000 == pytest.approx(7, abs=0.05) and pitch(whole[5 * 16000 :]) == 1000
    assert onset(row) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "output",
    [
        "-c:a libgsm_ms x.wav",
        "-c:a g726 x.wav",
        "-c:a libgsm x.gsm",
        "-f mulaw x.ulaw",
        "-f alaw x.alaw",
        "-f s16le x.sln",
    ],
)
def test_what_telephone_systems_write(output, tmp_path):
    (tmp_path / "calls").mkdir()
    ffmpeg("-i a.wav -ar 8000 " + output.replace(" x.", " calls/x."))
    (clip,) = open_corpus("calls", "train", ReadOptions(needs_text=False))
    assert pitch(audio.read(clip)) == pitch(audio.read(clip._replace(start=1.0, end=2.0))) == 440
    assert audio.header_seconds(clip) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(("subtype", "second_rate"), [("VORBIS", 16000), ("VORBIS", 44100), ("OPUS", 48000)])
def test_a_chained_ogg_is_read_whole(subtype, second_rate):
    (
        soundfile.write("a.ogg", A, 16000, subtype),
        soundfile.write("b.ogg", tone(1000, 2, second_rate), second_rate, subtype),
    )
    Path("x.ogg").write_bytes(Path("a.ogg").read_bytes() + Path("b.ogg").read_bytes())
    assert [pitch(part) for part in np.split(read("x.ogg"), [32000])] == [440, 1000]
    assert pitch(read("x.ogg", start=2.5, end=3.5)) == 1000 and audio.header_seconds(Clip("x.ogg")) == pytest.approx(4)


@pytest.mark.parametrize("name", ["x.mp3", "x.wav", "x.flac", "x.ogg", "x.aiff", "x.m4a", "x.mka"])
def test_half_a_file_is_cut_short(name):
    soundfile.write("noise.wav", noise(16000 * 8), 16000)
    ffmpeg(f"-i noise.wav {'-movflags faststart' * (name == 'x.m4a')} {name}")
    assert len(read(name)) >= 16000 * 8
    cut_in_half(name)
    seconds = 0
    with pytest.raises(audio.CutShortError, match="cut short"):
        for block in audio.stream(Clip(name)):
            seconds += len(block) / 16000
    assert 2 < seconds < 5  # what there is comes before the error
    assert len(read(name, start=0.5, end=1.5)) == 16000  # a row that it still holds


def test_half_a_file_is_unusable_but_can_be_transcribed(folders, tmp_path, cli):
    soundfile.write(name := "x.flac", noise(16000 * 8), 16000)
    cut_in_half(name)
    rows = write_jsonl(tmp_path / "t.jsonl", [{"audio": name, "text": "do"}])
    for command in (("check", rows, "--init"), ("eval", "--data", rows, "--checkpoint")):
        status, _, err = cli(*command, folders["group"])
        assert status == 2 and "cut short" in err
    status, out, err = cli("transcribe", name, "--checkpoint", folders["group"], "--format", "json")
    assert status == 0 and "cut short" in err and json.loads(out)["text"]


def test_a_shortened_mu_law_sphere_file_is_named_for_what_it_is():
    fields = "channel_count -i 1\nsample_rate -i 8000\nsample_n_bytes -i 1\nsample_count -i 4000\n"
    header = f"NIST_1A\n   1024\n{fields}sample_coding -s27 ulaw,embedded-shorten-v2.00\nend_head\n"
    Path("x.sph").write_bytes(header.encode().ljust(1024) + b"ajkg\2" + bytes(4000))
    with pytest.raises(UserError, match="ulaw,embedded-shorten.*sph2pipe"):
        read("x.sph")


@pytest.mark.parametrize("scale", [2**15, 2**31])
def test_floats_at_the_scale_of_integers(scale):
    soundfile.write("x.wav", A * scale, 16000, "FLOAT")
    np.testing.assert_allclose(read("x.wav"), A, atol=1e-6)


def test_a_batch_is_not_taken_for_channels(folders):
    asr, batch = minasr.load(folders["group"]), np.stack([noise(8000, seed) for seed in range(8)])
    with pytest.raises(UserError, match="batch of clips"):
        asr.transcribe(batch, 16000)
    assert asr.transcribe(batch, 16000, channel=3).text == asr.transcribe(batch[3], 16000).text
    assert asr.transcribe(batch.T, 16000).text == asr.transcribe(batch.mean(axis=0), 16000).text


@pytest.mark.parametrize("output", ["-q:a 4 x.mp3", "-write_xing 0 x.mp3", "x.aac"])
def test_a_late_row_of_a_file_with_no_index_is_exact_and_reads_little(output, monkeypatch):
    soundfile.write("noise.wav", noise(16000 * 90), 16000)
    ffmpeg(f"-i noise.wav {output}")
    name, opened = output.split()[-1], []
    whole, real_open = read(name), av.open
    if name == "x.mp3":  # AAC fills some bands with noise of its decoder's own
        np.testing.assert_allclose(read(name, start=80.0, end=83.0), whole[80 * 16000 : 83 * 16000], atol=1e-4)
    assert np.corrcoef(read(name, start=88.0)[:16000], whole[88 * 16000 : 89 * 16000])[0, 1] > 0.9
    monkeypatch.setattr(
        av, "open", lambda file, *args, **kwargs: opened.append(file) or real_open(file, *args, **kwargs)
    )
    indexed = decoders._packet_index.cache_info().misses
    read(name, start=70.0, end=71.0)
    assert len(opened[-1].getvalue()) < Path(name).stat().st_size / 5
    assert decoders._packet_index.cache_info().misses == indexed
