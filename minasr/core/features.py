"""Acoustic features. Each function takes padded 16 kHz audio and gives the same result as clip by clip."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from minasr.core.masking import to_device, zero_padding
from minasr.core.types import SAMPLE_RATE, import_torchaudio

WINDOW, HOP = 400, 160  # 25 ms of audio every 10 ms
LOG_MEL_FLOOR = -10.0  # the value of digital silence


def standardize(x: Tensor, lengths: Tensor, epsilon: float) -> Tensor:
    """(B, T, C) -> zero mean and unit variance over each clip's own frames. Padding comes out as zero."""
    count = to_device(lengths, x.device).clamp(min=1)[:, None, None]
    x = zero_padding(x.float(), lengths)
    centred = zero_padding(x - x.sum(dim=1, keepdim=True) / count, lengths)
    variance = centred.square().sum(dim=1, keepdim=True) / count
    return centred * torch.rsqrt(variance + epsilon)


def filterbank_lengths(samples: Tensor) -> Tensor:
    return ((samples - WINDOW) // HOP + 1).clamp(min=0)


def kaldi_filterbank(audio: Tensor, lengths: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Speech2Text's log-mel energies: (B, S) -> (B, T, bins) and (B,) frame counts."""
    kaldi = import_torchaudio().compliance.kaldi
    # Kaldi's frames do not look at each other, so rows padded to whole hops can go through as one recording.
    samples = max(audio.shape[1], WINDOW)
    width = (samples + HOP - 1) // HOP * HOP
    joined = F.pad(F.pad(audio, (0, width - audio.shape[1])).flatten(), (0, WINDOW - HOP))
    with torch.autocast(audio.device.type, enabled=False):
        energies = kaldi.fbank(joined[None] * 32768, num_mel_bins=bins, sample_frequency=SAMPLE_RATE)
    frames = filterbank_lengths(lengths)
    energies = energies.view(len(audio), -1, bins)[:, : (samples - WINDOW) // HOP + 1]
    return zero_padding(energies, frames), frames


@cache
@torch.inference_mode(False)
def slaney_filters(bins: int, device: torch.device, fft_size: int = WINDOW) -> Tensor:
    """(frequencies, bins) triangles of equal area, evenly spaced below 1 kHz and logarithmically above."""
    log_step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(8) / log_step, bins + 2, dtype=torch.float64)
    corners = torch.where(mels < 15, mels * 200 / 3, 1000 * torch.exp((mels - 15) * log_step))
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    hertz = torch.linspace(0, SAMPLE_RATE / 2, fft_size // 2 + 1, dtype=torch.float64)[:, None]
    rising, falling = (hertz - left) / (centre - left), (right - hertz) / (right - centre)
    triangles = torch.minimum(rising, falling).clamp(min=0)
    return (triangles * 2 / (right - left)).float().to(device)


def log_mel(audio: Tensor, bins: int) -> Tensor:
    """(B, S) -> (B, T, bins) log10 of the mel power, one frame for each window that fits."""
    with torch.autocast(audio.device.type, enabled=False):
        window = torch.hann_window(WINDOW, device=audio.device)
        spectrum = torch.fft.rfft(audio.unfold(1, WINDOW, HOP) * window)
        power = spectrum.real.square() + spectrum.imag.square()
        return (power @ slaney_filters(bins, audio.device)).clamp(min=10**LOG_MEL_FLOOR).log10()


def whisper_scale(mel: Tensor, peak: Tensor) -> Tensor:
    """Keep the 80 dB below the peak, and bring them to about -1 to 1."""
    return torch.maximum(mel, peak - 8).add_(4).div_(4)


def whisper_features(audio: Tensor, lengths: Tensor, bins: int, frames: int) -> Tensor:
    """(B, S) -> (B, frames, bins), as if silence had been added to each waveform to fill the frames."""
    if int(lengths.max()) > frames * HOP:
        raise ValueError(f"{int(lengths.max())} samples do not fit {frames} frames, and audio is never cut")
    mel = torch.full((len(audio), frames, bins), LOG_MEL_FLOOR, device=audio.device)
    for row, length in enumerate(lengths.tolist()):  # most frames are silence, and need no transform
        computed = min((length + WINDOW) // HOP + 1, frames)
        wave = F.pad(audio[row : row + 1, :length], (0, computed * HOP - length))
        wave = F.pad(wave, (WINDOW // 2, WINDOW // 2), mode="reflect")  # centres each window on its frame
        mel[row, :computed] = log_mel(wave, bins)[0, :computed]
    return whisper_scale(mel, mel.amax(dim=(1, 2), keepdim=True))
