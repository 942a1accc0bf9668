"""`minasr.load`, and the object that it returns."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minasr import devices
from minasr.corpus import audio
from minasr.corpus.folders import walk
from minasr.decoding.base import Recording
from minasr.hf.bundle import Bundle
from minasr.hf.families import load_bundle
from minasr.interfaces import SAMPLE_RATE, Clip, DecodeOptions, Transcript, UserError, Word
from minasr.speed.inference import for_inference
from minasr.support import progress_bar

BIASED_BEAM = 16  # the default with a language model or hotwords, which need alternatives to choose from


def load(
    checkpoint: str | os.PathLike,
    *,
    device: str = "auto",
    precision: str = "auto",
    fast: bool = True,
    compile: bool = False,
) -> "Recognizer":
    """A recogniser from a hub name, a model folder, or a run folder (which means its best/)."""
    chosen = devices.choose_device(str(device))
    precision = devices.inference_precision(precision, chosen)
    if compile and chosen.type == "cpu" and precision != "fp32":
        raise UserError("On a CPU, --compile works only in float32. Leave out one of the two flags.")
    return Recognizer(load_bundle(checkpoint), chosen, precision, fast, compile)


class Recognizer:
    """Made by `minasr.load`. Names with an underscore are for the rest of the package, and are not public."""

    def __init__(
        self, bundle: Bundle, device: torch.device, precision: str = "fp32", fast: bool = True, compile: bool = False
    ):
        self._bundle, self._device, self._precision = bundle, device, precision
        # The bundle lets go of the plain model, so that its weights are not in memory twice.
        bundle.model = for_inference(bundle.model.to(device), device, precision, fast, compile)
        decoder = bundle.decoder(bundle.model)
        assert decoder is not None
        self._decoder = decoder

    def transcribe(self, audio: Any, sample_rate: int | None = None, *, guards: bool = True, **options: Any) -> Any:
        """A file or an array gives a Transcript. A list or a folder gives a list of them.

        An array needs its `sample_rate`. In a list, a file that cannot be read gets a Transcript with `error`
        set, and the rest go on. docs/api.md lists the options.
        """
        many = isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], int | float))
        if not many and _is_path(audio) and os.path.isdir(audio):
            audio, many = audio_files([audio]), True
        recordings = [as_recording(each, sample_rate) for each in (audio if many else [audio])]
        results = dict(self._run(recordings, self._options(guards=guards, **options), "Transcribing"))
        if not many and results[0].error:
            raise UserError(results[0].error)
        return [results[index] for index in range(len(results))] if many else results[0]

    def align(self, audio: Any, text: str, sample_rate: int | None = None) -> list[Word]:
        """When each word of a known transcript is said. Needs a CTC model."""
        with self._arithmetic():
            return self._decoder.align(as_recording(audio, sample_rate), text)

    def _options(self, **given: Any) -> DecodeOptions:
        given = {name: value for name, value in given.items() if value is not None}
        if unknown := given.keys() - DecodeOptions.__dataclass_fields__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}; docs/api.md lists them")
        if isinstance(given.get("hotwords"), str):
            given["hotwords"] = [word.strip() for word in given["hotwords"].split(",")]
        if "lm" in given:
            given["lm"] = os.fspath(given["lm"])
        if self._decoder.searches_by_frame and (given.get("lm") or given.get("hotwords")):
            given.setdefault("beam", BIASED_BEAM)
        return DecodeOptions(**given)

    def _arithmetic(self) -> Any:
        on_gpu = self._device.type != "cpu"  # on a CPU the packed layers see to the precision
        return devices.autocast(self._device, self._precision if on_gpu else "fp32")

    def _run(
        self, recordings: Sequence[Recording], options: DecodeOptions, label: str
    ) -> Iterator[tuple[int, Transcript]]:
        """(index, transcript) in the order they finish."""
        total = round(sum(recording.seconds for recording in recordings))
        with progress_bar(label, total, "audio s", unit_scale=True) as bar:
            self._decoder.on_progress = lambda seconds: bar.update(min(seconds, max(total - getattr(bar, "n", 0), 0)))
            results = self._decoder.run(recordings, options)
            while True:
                try:  # the precision holds while decoding, and not while the caller runs
                    with self._arithmetic(), devices.tensor_float32(self._precision == "tf32"):
                        result = next(results, None)
                except (RuntimeError, MemoryError) as error:
                    if devices.is_out_of_memory(error):
                        raise UserError("Decoding ran out of memory. Lower --batch-seconds or --beam.") from error
                    raise
                if result is None:
                    return
                yield result


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def audio_files(paths: Iterable[str | os.PathLike]) -> list[Path]:
    """The files named, with each folder replaced by the recordings below it."""
    files = []
    for path in map(Path, paths):
        found = (
            [file for file in walk(path) if file.suffix.lower() in audio.AUDIO_SUFFIXES] if path.is_dir() else [path]
        )
        if not found:
            raise UserError(f"{path} has no audio files in it. Check the path.")
        files += found
    return files


def as_recording(source: Any, sample_rate: int | None) -> Recording:
    if _is_path(source):
        clip, seconds = Clip(os.path.abspath(os.path.expanduser(source))), 0.0
        with suppress(UserError):  # decoding meets the same fault, and reports it
            seconds = audio.header_seconds(clip)
        return Recording(partial(audio.stream, clip), seconds)
    if sample_rate is None:
        raise UserError(f"An array does not say its sample rate. Pass it, as in sample_rate={SAMPLE_RATE}.")
    audio.stream_array(source, sample_rate)  # refuses a bad array at once
    return Recording(partial(audio.stream_array, source, sample_rate), max(np.shape(source)) / sample_rate)
