"""Voice activity detection with Silero VAD's published weights (Silero Team, MIT licence).

A recogniser that is given music or noise invents words for it, so only what this finds to be speech is decoded.
The network is written out here so that a whole recording goes through it in one pass, and not frame by frame.
Shapes: S samples, T frames of 32 ms.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from importlib.metadata import distribution

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from minasr.core.types import SAMPLE_RATE, UserError
from minasr.decoding.recordings import StreamReader, overlapping_windows
from minasr.records import AudioStream, Decoded, Recording, Results, Spans, TimedWarning, Word

FRAME, CONTEXT = 512, 64  # samples: each frame also sees the end of the one before
FRAME_SECONDS = FRAME / SAMPLE_RATE
WINDOW_FRAMES, MARGIN_FRAMES = 500, 30  # of a long recording; each window gets its own gain
ONSET, OFFSET = 0.5, 0.3  # a run of speech reaches the first probability, and lasts while above the second
# Barks and cries also reach the onset. So a run needs a few confident frames, or a close neighbour that has them.
CONFIDENT, MIN_CONFIDENT_FRAMES, CLOSE_SECONDS = 0.8, 3, 1.0
PEAK, MIN_GAIN, MAX_GAIN = 0.15, 0.3, 300.0  # audio is scaled to this peak, within these limits


class Silero(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, kernel_size=256, stride=128, bias=False)  # 129 cosines, then 129 sines
        self.conv1 = nn.Conv1d(129, 128, kernel_size=3, padding=1)
        self.conv2 = nn.Conv1d(128, 64, kernel_size=3, stride=2, padding=1)
        self.conv3 = nn.Conv1d(64, 64, kernel_size=3, stride=2, padding=1)
        self.conv4 = nn.Conv1d(64, 128, kernel_size=3, padding=1)
        self.lstm = nn.LSTM(128, 128)
        self.final_conv = nn.Conv1d(128, 1, kernel_size=1)

    def forward(self, wave: Tensor) -> Tensor:
        """(S,) -> (T,) probabilities of speech."""
        frames = F.pad(wave, (CONTEXT, -len(wave) % FRAME)).unfold(0, CONTEXT + FRAME, FRAME)
        windows = F.pad(frames, (0, CONTEXT), mode="reflect").unfold(1, 256, 128)  # (T, 4, 256)
        real, imaginary = F.linear(windows.contiguous(), self.stft_conv.weight[:, 0]).chunk(2, dim=2)
        x = torch.hypot(real, imaginary)  # (T, 4, 129)
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            # Over so few positions, a matmul is faster than torch's convolution.
            windows = F.pad(x, (0, 0, 1, 1)).unfold(1, 3, conv.stride[0]).flatten(2)
            x = F.linear(windows, conv.weight.flatten(1), conv.bias).relu()
        x, _ = self.lstm(x[:, 0])  # (T, 128)
        return self.final_conv(x.relu().T)[0].sigmoid()


@cache
def _model() -> Silero:
    # Importing the package would set torch to one thread, so only its file is used.
    stored = load_file(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")))
    weights = {f"lstm.{name[10:]}_l0" if name.startswith("lstm_cell.") else name: each for name, each in stored.items()}
    with torch.device("meta"):  # which draws no random numbers
        model = Silero()
    model.load_state_dict(weights, assign=True)
    return model.eval()


@torch.inference_mode()
def speech_probs(wave: np.ndarray) -> np.ndarray:
    """(S,) -> (T,). The level is evened out first, so that quiet speech is found as well as loud."""
    if not len(wave):
        return np.zeros(0, np.float32)
    centred = wave - wave.mean()
    gain = np.clip(PEAK / max(float(np.abs(centred).max()), 1e-9), MIN_GAIN, MAX_GAIN)
    return _model()(torch.from_numpy(centred * gain).float()).numpy()


def speech_runs(probs: np.ndarray) -> Spans:
    """The start and end of each stretch of speech, in seconds."""
    edges = np.flatnonzero(np.diff(probs > OFFSET, prepend=False, append=False)).reshape(-1, 2).tolist()
    groups: list[list[tuple[int, int]]] = []  # of runs that are close together
    for first, last in (edge for edge in edges if probs[edge[0] : edge[1]].max() > ONSET):
        if not groups or (first - groups[-1][-1][1]) * FRAME_SECONDS > CLOSE_SECONDS:
            groups.append([])
        groups[-1].append((first, last))
    sure = (group for group in groups if (probs[group[0][0] : group[-1][1]] > CONFIDENT).sum() >= MIN_CONFIDENT_FRAMES)
    return [(first * FRAME_SECONDS, last * FRAME_SECONDS) for group in sure for first, last in group]


def speech_in_clip(wave: np.ndarray) -> Spans:
    padding = 8 * FRAME_SECONDS  # a tightly cut word needs silence around it
    found = find_speech(lambda: iter([np.pad(wave, 8 * FRAME)]))
    return [(max(start - padding, 0.0), max(end - padding, 0.0)) for start, end in found]


def find_speech(stream: AudioStream) -> Spans:
    """The same as `speech_runs`, for a recording of any length."""
    windows = overlapping_windows(stream(), WINDOW_FRAMES * FRAME, MARGIN_FRAMES * FRAME)
    probs = [speech_probs(window)[start // FRAME : -(-end // FRAME)] for window, start, end in windows]
    return speech_runs(np.concatenate(probs))


class SpeechOnly:
    """A recording with its long stretches of music, noise and silence cut out, and the way back to its own times."""

    MARGIN = 0.3  # seconds kept on either side of speech
    LONGEST_KEPT_GAP = 1.2
    SPLICE = SAMPLE_RATE // 5  # samples of silence in place of each cut, which segmentation then takes for a pause

    def __init__(self, source: AudioStream, runs: Spans) -> None:
        self.source = source
        self.parts: list[list[int]] = []  # [start, end] in the source, in samples
        part_of_run = []
        for start, end in runs:
            first, last = round(max(start - self.MARGIN, 0) * SAMPLE_RATE), round((end + self.MARGIN) * SAMPLE_RATE)
            if self.parts and first - self.parts[-1][1] < (self.LONGEST_KEPT_GAP - 2 * self.MARGIN) * SAMPLE_RATE:
                self.parts[-1][1] = last
            else:
                self.parts.append([first, last])
            part_of_run.append(len(self.parts) - 1)
        self.offsets = np.cumsum([0, *(last - first + self.SPLICE for first, last in self.parts)]) / SAMPLE_RATE
        shifts = (float(self.offsets[part]) - self.parts[part][0] / SAMPLE_RATE for part in part_of_run)
        self.speech = [(start + shift, end + shift) for (start, end), shift in zip(runs, shifts, strict=True)]

    def stream(self) -> Iterator[np.ndarray]:
        reader = StreamReader(self.source())
        for number, (first, last) in enumerate(self.parts):
            if number:
                yield np.zeros(self.SPLICE, np.float32)
            for start in range(first, last, 10 * SAMPLE_RATE):
                yield reader.read(start, min(last - start, 10 * SAMPLE_RATE))

    def source_times(self, start: float, end: float) -> tuple[float, float]:
        """A span of `stream` -> the same in the source. One that crosses a cut stays in the part with its middle."""
        part = min(int(np.searchsorted(self.offsets, (start + end) / 2, side="right")), len(self.parts)) - 1
        first, last = (samples / SAMPLE_RATE for samples in self.parts[part])
        start, end = (round(float(np.clip(time - self.offsets[part] + first, first, last)), 3) for time in (start, end))
        return start, end

    def with_source_times(self, result: Decoded) -> Decoded:
        words = [Word(word.text, *self.source_times(word.start, word.end), word.confidence) for word in result.words]
        warnings = list(result.warnings)
        for at, warning in enumerate(warnings):
            if isinstance(warning, TimedWarning):
                warnings[at] = TimedWarning(self.source_times(warning.seconds, warning.seconds + 1)[0], warning.text)
        return replace(result, words=words, warnings=warnings)


def longest_gap(speech: Spans, seconds: float) -> float:
    """The longest stretch without speech, at either end too."""
    edges = [0.0, *(time for span in speech for time in span), seconds]
    return max(end - start for start, end in zip(edges[::2], edges[1::2], strict=True))


def decode_speech_only(recordings: dict[int, Recording], decode: Callable[[dict[int, Recording]], Results]) -> Results:
    """Give `decode` only the speech of long recordings, and move the times in its results back to where they were."""
    shortened = {}
    for index, recording in recordings.items():
        try:
            runs = find_speech(recording.stream) if recording.speech is None else recording.speech
        except UserError as error:
            yield index, Decoded("", error=str(error))
            continue
        if runs:
            shortened[index] = SpeechOnly(recording.stream, runs)
        else:
            yield index, Decoded("")
    speech = {at: replace(recordings[at], stream=each.stream, speech=each.speech) for at, each in shortened.items()}
    for index, result in decode(speech):
        yield index, shortened[index].with_source_times(result)
