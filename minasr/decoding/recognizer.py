"""`minasr.load`, and the recogniser that it returns: recordings of any length in, transcripts out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from minasr import devices
from minasr.align.passages import Phrase, between_spaces, faults, passages_of, phrases_of, timed_lines
from minasr.align.transcripts import written_words
from minasr.core.loop import autocast
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.decoding import vad
from minasr.decoding.float32_retry import Float32Retry
from minasr.decoding.recordings import as_recording, audio_files
from minasr.decoding.segmentation import Piece, Reader
from minasr.decoding.transcript import Transcript
from minasr.decoding.vad import SpeechOnly, decode_speech_only, longest_gap
from minasr.fast.graphs import fixed_shape_search
from minasr.fast.inference import for_inference
from minasr.models.checkpoint import Checkpoint
from minasr.models.loading import load_trained
from minasr.models.surgery import weight_checksums
from minasr.options import DecodeOptions
from minasr.records import Decoded, Progress, Recording, Word
from minasr.utils import log, prefetch, progress_bar, warn_no_effect

LONG_GAP = 3.0  # seconds without speech, which are cut out even of a short clip
SORTED_TOGETHER = 400  # recordings: so many are sorted by length, and a shard is still read roughly in order


def load(
    checkpoint: str | os.PathLike,
    *,
    device: str = "auto",
    precision: str = "auto",
    fast: bool = True,
    compile: bool = False,
    language: str | None = None,
) -> "Recognizer":
    """A recogniser from a hub name, a model folder, or a run folder (which means its best/)."""
    chosen = devices.choose_device(str(device))
    precision = devices.inference_precision(precision, chosen)
    if compile and chosen.type == "cpu" and precision != "fp32":
        raise UserError("On a CPU, --compile works only in float32. Leave out one of the two flags.")
    return Recognizer(load_trained(checkpoint, language=language), chosen, precision, fast, compile, in_place=True)


class Recognizer:
    """Made by `minasr.load`. Of its methods, `transcribe` and `align` are public API. Threads may share one."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        precision: str = "fp32",
        fast: bool = True,
        compile: bool = False,
        in_place: bool = False,
    ) -> None:
        if not checkpoint.family.needs_text:
            raise UserError(
                f"{checkpoint.files.source} has no CTC head, so it cannot write text yet. "
                "Give it one by fine-tuning: train --model ctc --init ..."
            )
        self.device, self.precision, self.fast, self.compile = device, precision, fast, compile
        self.family = checkpoint.family
        checksums = weight_checksums(checkpoint.model) if precision == "int8" and self.family.can_loop else None
        try:
            model = for_inference(checkpoint.model, device, precision, fast, compile, in_place)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            cure = "--precision fp16, which halves it, or " if precision in ("fp32", "tf32") else ""
            raise UserError(f"{checkpoint.files.source} does not fit on {device}. Use {cure}--device cpu.") from None
        search = fixed_shape_search(model) if compile and device.type != "cpu" else None
        self.checkpoint = replace(checkpoint, model=model, greedy_search=search)
        self._retry = Float32Retry(self.checkpoint, checksums) if checksums else None
        self._other_adapter: Recognizer | None = None

    def transcribe(
        self,
        audio: Any,
        sample_rate: int | None = None,
        *,
        guards: bool = True,
        channel: int | None = None,
        track: int | None = None,
        **options: Any,
    ) -> Any:
        """A file, its bytes or an array gives a Transcript. A list or a folder gives a list of them.

        An array needs its `sample_rate`. In a list, a file that cannot be read gets a Transcript with `error`
        set, and the rest go on. docs/api.md lists the options.
        """
        many = isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], int | float))
        if isinstance(audio, str | os.PathLike) and os.path.isdir(audio):
            audio, many = audio_files([audio]), True
        recordings = [as_recording(each, sample_rate, channel, track) for each in (audio if many else [audio])]
        decoded = self.decode(recordings, self.options(**{"guards": guards, "words": guards} | options), "Transcribing")
        results = {index: Transcript(**vars(result)) for index, result in decoded}
        if many:
            return [results[index] for index in range(len(results))]
        if results[0].error:
            raise UserError(results[0].error)
        return results[0]

    def align(
        self,
        audio: Any,
        text: str,
        sample_rate: int | None = None,
        *,
        language: str | None = None,
        vad: bool = True,
        channel: int | None = None,
        track: int | None = None,
    ) -> list[Word]:
        """When each word of a known transcript is said. Logs a warning wherever the speech and the text disagree."""
        recording = as_recording(audio, sample_rate, channel, track)
        lines = self.align_lines(recording, text.splitlines(), self.options(language=language, vad=vad))
        return between_spaces(lines.values())

    def align_lines(
        self, recording: Recording, lines: Iterable[str], options: DecodeOptions, explain: bool = True
    ) -> dict[int, list[Word]]:
        """The same as `timed_lines` gives it, by the number of each line that has words."""
        phrases, _ = self.phrases(recording, options)
        if options.vad and not phrases:  # the transcript says that there is speech, such as a song or one cut word
            phrases, _ = self.phrases(recording, replace(options, vad=False))
        words, tags = written_words(lines)
        passages = passages_of(phrases, words)
        if tags and explain:
            listed = ", ".join(map(repr, dict.fromkeys(tag.strip() for tag in tags)))
            log.warning(
                "Leaving out %s, as not spoken: %s",
                f"{len(tags):,} tags or names" if len(tags) > 1 else "a tag or a name",
                listed[:1000],
            )
        for reason, start, end, text in faults(passages) if explain else ():
            times = "" if start is None else f", from {start:.1f} to {end:.1f} s"
            log.warning("%s%s%s", reason.capitalize(), times, f": {text[:200]!r}" if text else ".")
        return timed_lines(passages)

    def phrases(self, recording: Recording, options: DecodeOptions) -> tuple[list[Phrase], str | None]:
        """The recognised words from pause to pause, and their language."""
        speech = vad.find_speech(recording.stream) if options.vad else None
        options = replace(options, words=True, guards=True)
        ((_, result),) = self.decode([replace(recording, speech=speech)], options, "Recognising")
        if result.error:
            raise UserError(result.error)
        for warning in result.warnings:
            log.warning("%s", warning)
        return phrases_of(result.words, speech), result.language

    def options(self, **given: Any) -> DecodeOptions:
        """Keywords as `transcribe` takes them, with this model's defaults for those that are None."""
        given = {name: value for name, value in given.items() if value is not None}
        if unknown := given.keys() - DecodeOptions.__dataclass_fields__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}; docs/api.md lists them")
        if isinstance(given.get("hotwords"), str):
            given["hotwords"] = [word.strip() for word in given["hotwords"].split(",") if word.strip()]
        if "lm" in given:
            given["lm"] = os.fspath(given["lm"])
        if given.get("lm") or given.get("hotwords"):
            given.setdefault("beam", self.family.fusion_beam)
        if given.get("hotwords"):
            given.setdefault("hotword_weight", self.family.hotword_weight)
        options = DecodeOptions(**given)
        if not self.checkpoint.takes_language:
            warn_no_effect(options.given("language"), "on this model")
        return options

    def decode(
        self, recordings: Sequence[Recording], options: DecodeOptions, label: str | None
    ) -> Iterator[tuple[int, Decoded]]:
        """(index, transcript) for every recording, in the order they finish. A bad file sets `error`."""
        checkpoint = self._for_language(options.language).checkpoint
        self.family.check_options(checkpoint, options)
        total = sum(recording.seconds for recording in recordings)
        with progress_bar(label, total, "s of audio") as bar:
            results = self._decode_within_memory(
                checkpoint, recordings, options, lambda done: bar.update(min(done, total - bar.n))
            )
            for index, result in results:
                yield index, replace(result, warnings=[*recordings[index].warnings, *map(str, result.warnings)])

    def _decode_within_memory(
        self, checkpoint: Checkpoint, recordings: Sequence[Recording], options: DecodeOptions, progress: Progress
    ) -> Iterator[tuple[int, Decoded]]:
        """When memory runs out, the recordings that are left start again in smaller batches."""
        left = dict(enumerate(recordings))
        while left:
            results = self._decode(checkpoint, dict(left), options, progress)
            try:
                while finished := self._next_result(results):
                    del left[finished[0]]
                    yield finished
                return
            except (RuntimeError, MemoryError) as error:
                if advice := devices.advice_for_mps(error):
                    raise UserError(advice) from None
                if not devices.is_out_of_memory(error):
                    raise
                options = self._with_half_the_batch(options)

    def _with_half_the_batch(self, options: DecodeOptions) -> DecodeOptions:
        seconds = (options.batch_seconds or self.family.default_batch_seconds(self.checkpoint)) / 2
        if seconds < 1:
            raise UserError("Decoding ran out of memory, even one clip at a time. Use a smaller model or --beam.")
        log.warning("Decoding ran out of memory, and goes on in batches of %.0f s.", seconds)
        return replace(options, batch_seconds=seconds)

    def _decode(
        self, checkpoint: Checkpoint, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress
    ) -> Iterator[tuple[int, Decoded]]:
        """Short recordings first, in batches of similar length; then the long ones."""
        limit = int(self.family.one_pass_seconds(checkpoint, options) * SAMPLE_RATE)
        long: dict[int, Recording] = {}
        without_text: dict[int, Decoded] = {}  # those that cannot be read, or hold no speech
        shortened: dict[int, SpeechOnly] = {}

        def short_recordings() -> Iterator[Piece]:
            for index in sorted(recordings, key=lambda index: (index // SORTED_TOGETHER, -recordings[index].seconds)):
                try:
                    wave = Reader(recordings[index].stream()).read(0, limit + 1)
                except UserError as error:
                    without_text[index] = Decoded("", error=str(error))
                    continue
                if len(wave) > limit:
                    long[index] = recordings[index]
                elif not (options.guards and options.vad):
                    yield Piece(index, wave)
                elif not (speech := vad.speech_in_clip(wave)):
                    without_text[index] = Decoded("", language=recordings[index].language or options.language)
                elif self.family.has_rough_times and longest_gap(speech, len(wave) / SAMPLE_RATE) > LONG_GAP:
                    shortened[index] = SpeechOnly(partial(iter, [wave]), speech)
                    yield Piece(index, np.concatenate(list(shortened[index].stream())))
                else:
                    yield Piece(index, wave)

        for batch in prefetch(self.family.batches(checkpoint, short_recordings(), options)):
            indices, waves = [piece.recording for piece in batch], [piece.wave for piece in batch]
            languages = [recordings[index].language or options.language for index in indices]
            transcripts = self.family.decode_batch(checkpoint, waves, languages, options)
            if self._retry and not options.guards:  # with guards on, temperature fallback has dealt with any loop
                transcripts = self._retry.retry_loops(transcripts, waves, languages, options)
            for index, transcript in zip(indices, transcripts, strict=True):
                yield index, shortened.pop(index).with_source_times(transcript) if index in shortened else transcript
            progress(sum(map(len, waves)) / SAMPLE_RATE)
        yield from without_text.items()
        decode_long = partial(self.family.decode_long, checkpoint, options=options, progress=progress)
        long = dict(sorted(long.items()))
        for index, result in decode_speech_only(long, decode_long) if options.vad else decode_long(long):
            yield index, result if options.words else replace(result, words=[])

    def _for_language(self, language: str | None) -> "Recognizer":
        """This recogniser; or for MMS, one with that language's adapter."""
        if not language or self.checkpoint.adapter_language in (None, language):
            return self
        other = self._other_adapter
        if other is None or other.checkpoint.adapter_language != language:
            checkpoint = load_trained(self.checkpoint.files.source, language=language)
            other = self._other_adapter = Recognizer(checkpoint, self.device, self.precision, self.fast, self.compile)
        return other

    def _next_result(self, results: Iterator[tuple[int, Decoded]]) -> tuple[int, Decoded] | None:
        """These settings hold while decoding, and not while the caller runs."""
        precision = "fp32" if self.device.type == "cpu" else self.precision  # a CPU's is built into its packed layers
        with (
            torch.inference_mode(),
            autocast(self.device, precision),
            devices.cuda_settings(self.device, precision == "tf32"),
        ):
            return next(results, None)
