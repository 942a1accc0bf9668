"""Voice activity detection."""

import json

import numpy as np
import pytest
import torch

import minasr
from minasr.decoding import vad
from minasr.decoding.vad import SpeechOnly

from helpers import SAMPLE, SPEECH, noise, run_python, tone

NOT_SPEECH = {
    "zeros": np.zeros(160_000, np.float32),
    "faint noise": 0.01 * noise(160_000),
    "loud noise": 3 * noise(160_000),
    "rumble": np.convolve(noise(160_000), np.ones(100, np.float32) / 100),
    "hum": 0.01 * sum(tone(50.1 * harmonic, 40) / harmonic for harmonic in (1, 2, 3, 5)),
    "hum after silence": np.concatenate([np.zeros(200_000, np.float32), 0.01 * tone(60, 5)]),
}


@pytest.mark.real_vad
@pytest.mark.parametrize("name", ["group", "s2t", "whisper"])
def test_no_speech_gives_no_text(folders, name):
    asr = minasr.load(folders[name])
    assert [result.text for result in asr.transcribe(list(NOT_SPEECH.values()), 16000)] == [""] * len(NOT_SPEECH)
    assert asr.transcribe(NOT_SPEECH["loud noise"], 16000, guards=False).text


@pytest.mark.real_vad
def test_quiet_noisy_and_sparse_speech_count_as_speech():
    sparse = np.concatenate([np.zeros(300_000, np.float32), SPEECH[:12000]])
    for wave in (SPEECH * 10**-1.5, SPEECH + noise(len(SPEECH)) * 5 * SPEECH.std(), sparse + 0.01 * noise(len(sparse))):
        assert vad.speech_in_clip(wave.astype(np.float32))


def test_runs_of_speech_follow_their_audio_when_silence_is_cut_out():
    runs = [(0.1, 1.0), (1.5, 2.0), (9.0, 10.5), (20.0, 21.0)]
    clock = np.arange(22 * 16000, dtype=np.float32) / 16000
    shortened = SpeechOnly(lambda: iter([clock]), runs)
    heard = np.concatenate(list(shortened.stream()))
    assert len(heard) < 7 * 16000
    assert heard[(np.array(shortened.speech) * 16000).round().astype(int)] == pytest.approx(np.array(runs), abs=1e-3)


@pytest.mark.real_vad
def test_the_voice_detector_equals_silero_s_own():
    script = (
        "import silero_vad, soundfile, sys, torch; wave = torch.tensor(soundfile.read(sys.argv[1], dtype='float32')[0])"
    )
    script += "; print(silero_vad.load_silero_vad().audio_forward(wave[None], 16000)[0].tolist())"
    wanted = json.loads(run_python("-c", script, SAMPLE / "audio" / "test-000.ogg").stdout)  # it sets torch's threads
    with torch.no_grad():
        assert vad._model()(torch.from_numpy(SPEECH)).tolist() == pytest.approx(wanted, abs=1e-4)
