"""Waveform augmentation. Each function draws only from the generator that it is given, and nothing is cached.

Speed perturbation: Ko et al., 2015, "Audio Augmentation for Speech Recognition".
"""

import numpy as np

from minasr.core.types import SAMPLE_RATE
from minasr.data import audio
from minasr.data.corpus import Corpus
from minasr.data.sampler import Random
from minasr.utils import log

SPEEDS = (0.9, 1.0, 1.1)
NOISY_SHARE = 0.6  # of the examples; the rest stay clean
SNR_RANGE = (0.0, 20.0)  # in dB
MOST_NOISES = 64  # recordings in one example's noise


def perturb_speed(wave: np.ndarray, random: Random, max_seconds: float) -> np.ndarray:
    """Play it slower or faster, which also shifts its pitch. It never grows beyond `max_seconds`."""
    speed = SPEEDS[random.integers(len(SPEEDS))]
    if not len(wave) or len(wave) / speed + 1 > max_seconds * SAMPLE_RATE:
        return wave
    return np.concatenate(list(audio.resample([wave], round(SAMPLE_RATE * speed))))


def add_noise(wave: np.ndarray, random: Random, noises: Corpus) -> np.ndarray:
    if not len(wave) or random.random() >= NOISY_SHARE:
        return wave
    try:
        noise = draw_noise(noises, len(wave), random)
    except audio.AudioError as error:  # of a large folder, only a sample was checked
        log.warning("An example gets no noise: %s", error)
        return wave
    return mix(wave, noise, snr=random.uniform(*SNR_RANGE))


def draw_noise(noises: Corpus, samples: int, random: Random) -> np.ndarray:
    """A random stretch of a random recording, followed by others if that one is too short. At last they repeat."""
    parts, missing = list[np.ndarray](), samples
    while missing > 0 and len(parts) < MOST_NOISES:
        clip, seconds = noises[int(random.integers(len(noises)))], missing / SAMPLE_RATE + 0.01
        start = clip.start + random.uniform(0, max((clip.seconds or 0) - seconds, 0))
        parts.append(audio.read(clip._replace(text="", start=start, end=min(start + seconds, clip.end or np.inf))))
        missing -= len(parts[-1])
    return np.resize(np.concatenate(parts), samples)


def mix(speech: np.ndarray, noise: np.ndarray, snr: float) -> np.ndarray:
    """The sum of two waves of one length, with the noise's power `snr` dB below the speech's."""
    noise_power = float(noise.var())
    if noise_power < 1e-10:  # digital silence, which no gain makes noise of
        return speech
    gain = (float(speech.var()) / noise_power / 10 ** (snr / 10)) ** 0.5
    return speech + gain * noise
