"""Voice activity detection: whether audio holds any speech, judged from its spectrum."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minasr.models.features import WINDOW, log_mel

SPEECH_BINS = slice(4, 60)  # of 80: about 150 to 3,700 Hz, above mains hum and inside a telephone's band
SILENCE = -8.0  # log-mel in the loudest bin; 16-bit rounding noise is about this loud


def spectrogram(wave: np.ndarray) -> Tensor:
    """(S,) samples -> (100 frames a second, 80) log-mel."""
    return log_mel(F.pad(torch.from_numpy(wave), (0, max(WINDOW - len(wave), 0)))[None], 80)[0]


def has_speech(wave: np.ndarray) -> bool:
    """Hum and hiss are steady. Speech, however quiet, rises well above its own median for a syllable."""
    mel = spectrogram(wave)
    mel = mel[mel.amax(dim=1) > SILENCE]
    if len(mel) < 100:  # under a second, which one steady vowel could fill
        return len(mel) > 0
    band = mel[:, SPEECH_BINS].clamp(min=float(mel.median(dim=0).values.max()) - 4.5)
    rise = (band - band.median(dim=0).values).clamp(0, 2).mean(dim=1)  # noise averages 0.13
    return bool(rise.unfold(0, 6, 1).amin(dim=1).max() > 0.25)  # for 60 ms on end, so a click is not enough
