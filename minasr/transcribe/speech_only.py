"""Decode only the speech of long recordings. A model that is given music or noise invents words for it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from minasr.core.types import SAMPLE_RATE, UserError
from minasr.corpus.segmentation import Reader
from minasr.records import AudioStream, Decoded, Recording, Spans, Word
from minasr.transcribe import vad

Results = Iterator[tuple[int, Decoded]]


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
        reader = Reader(self.source())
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
        warnings = [
            each
            if isinstance(each, str)
            else each._replace(seconds=self.source_times(each.seconds, each.seconds + 1)[0])
            for each in result.warnings
        ]
        return replace(result, words=words, warnings=warnings)


def longest_gap(speech: Spans, seconds: float) -> float:
    """The longest stretch without speech, at either end too."""
    edges = [0.0, *(time for span in speech for time in span), seconds]
    return max(end - start for start, end in zip(edges[::2], edges[1::2], strict=True))


def decode_speech_only(recordings: dict[int, Recording], decode: Callable[[dict[int, Recording]], Results]) -> Results:
    shortened = {}
    for index, recording in recordings.items():
        try:
            runs = vad.find_speech(recording.stream) if recording.speech is None else recording.speech
        except UserError as error:
            yield index, Decoded("", error=str(error))
            continue
        if runs:
            shortened[index] = SpeechOnly(recording.stream, runs)
        else:
            yield index, Decoded("", language=recording.language)
    for index, result in decode(
        {index: replace(recordings[index], stream=each.stream, speech=each.speech) for index, each in shortened.items()}
    ):
        yield index, shortened[index].with_source_times(result)
