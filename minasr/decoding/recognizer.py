"""`minasr.load`, and the recogniser that it returns: recordings of any length in, transcripts out."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minasr import devices
from minasr.align import subtitles
from minasr.align.passages import Phrase, between_spaces, faults, passages_of, phrases_of, timed_lines
from minasr.align.subtitles import LINE_WIDTH, MAX_CPS, MAX_SECONDS
from minasr.align.transcripts import written_words
from minasr.core.loop import autocast
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data.formats.textfile import numbered_lines
from minasr.decoding import vad
from minasr.decoding.ctc import CTCDecoder, SubwordCTCDecoder
from minasr.decoding.decoder import Decoder
from minasr.decoding.recordings import Piece, StreamReader, as_recording, audio_files
from minasr.decoding.scripts import script_for
from minasr.decoding.seq2seq import Seq2SeqDecoder
from minasr.decoding.transducer import TransducerDecoder
from minasr.decoding.vad import SpeechOnly, decode_speech_only, longest_gap
from minasr.decoding.whisper import WhisperDecoder
from minasr.fast.inference import for_inference
from minasr.models.checkpoint import Checkpoint
from minasr.models.ctc import CTCFamily
from minasr.models.family import Family, Seq2SeqFamily
from minasr.models.loading import load_trained
from minasr.models.parakeet.family import TransducerFamily
from minasr.models.subwords import UNKNOWN_MARK, SubwordTokenizer
from minasr.models.whisper import WhisperFamily
from minasr.options import DecodeOptions
from minasr.records import Decoded, Progress, Recording, Results, Segment, Word
from minasr.utils import log, prefetch, progress_bar, return_freed_memory, warn_no_effect

LONG_GAP = 3.0  # seconds without speech, which are cut out even of a short clip
SORTED_TOGETHER = 400  # recordings are sorted by length in groups of this many, so a shard is read nearly in order
FILE_NAME = r"(?i)(\.{0,2}|~|[a-z]:)[/\\].*|.*\.(txt|csv|tsv|lst|list|json|md|xlsx|docx)"  # but not AC/DC or Node.js

# Each kind of family and its decoder. The first that fits is used.
DECODERS: dict[type[Family], type[Decoder]] = {
    WhisperFamily: WhisperDecoder,
    Seq2SeqFamily: Seq2SeqDecoder,
    TransducerFamily: TransducerDecoder,
    CTCFamily: CTCDecoder,
    Family: Decoder,
}


def decoder_for(checkpoint: Checkpoint) -> Decoder:
    if type(checkpoint.family).decode_batch is not Family.decode_batch:  # a plug-in that does its own decoding
        return Decoder(checkpoint)
    if isinstance(checkpoint.family, CTCFamily) and isinstance(checkpoint.tokenizer, SubwordTokenizer):
        return SubwordCTCDecoder(checkpoint)
    return next(decoder for kind, decoder in DECODERS.items() if isinstance(checkpoint.family, kind))(checkpoint)


@dataclass
class Transcript(Decoded):
    """What was decoded, with segments and subtitles."""

    segments: list[Segment] = field(default_factory=list)  # made from `words`

    def __post_init__(self) -> None:
        self.segments = self.segments or subtitles.cues(self.words, text=self.text)

    def srt(self, line_width: int = LINE_WIDTH, cue_seconds: float = MAX_SECONDS, max_cps: float = MAX_CPS) -> str:
        return subtitles.srt(self._cues(line_width, cue_seconds), line_width, cue_seconds, max_cps)

    def vtt(self, line_width: int = LINE_WIDTH, cue_seconds: float = MAX_SECONDS, max_cps: float = MAX_CPS) -> str:
        return subtitles.vtt(self._cues(line_width, cue_seconds), line_width, cue_seconds, max_cps)

    def _cues(self, line_width: int, cue_seconds: float) -> list[Segment]:
        if self.text and not self.words:
            raise UserError("Subtitles need word times. Transcribe with words=True.")
        return subtitles.cues(self.words, line_width, cue_seconds, self.text)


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
    loaded = load_trained(checkpoint, language=language, lazy=chosen.type == "cpu" and precision != "fp32")
    return Recognizer(loaded, chosen, precision, fast, compile, in_place=True)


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
        try:
            model = for_inference(checkpoint.model, device, precision, fast, compile, in_place)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            cure = "--precision fp16, which halves it, or " if precision in ("fp32", "tf32") else ""
            raise UserError(f"{checkpoint.files.source} does not fit on {device}. Use {cure}--device cpu.") from None
        self.checkpoint = replace(checkpoint, model=model)
        self.decoder = decoder_for(self.checkpoint)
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
        """The timed words of each line that has any, by the line's number. `explain` logs what does not match."""
        phrases, _ = self.phrases(recording, options)
        if (
            self._uses_vad(options) and not phrases
        ):  # the transcript says that there is speech, such as a song or one cut word
            phrases, _ = self.phrases(recording, replace(options, vad=False))
        words, tags = written_words(lines)
        passages = passages_of(phrases, words)
        if tags and explain:
            listed = ", ".join(map(repr, dict.fromkeys(tag.strip() for tag in tags)))
            log.warning("Leaving out tags and speakers' names (%d in all), as not spoken: %s", len(tags), listed[:1000])
        for reason, start, end, text in faults(passages) if explain else ():
            times = "" if start is None else f", from {start:.1f} to {end:.1f} s"
            log.warning("%s%s%s", reason.capitalize(), times, f": {text[:200]!r}" if text else ".")
        return timed_lines(passages)

    def phrases(self, recording: Recording, options: DecodeOptions) -> tuple[list[Phrase], str | None]:
        """The recognised words from pause to pause, and their language."""
        speech = vad.find_speech(recording.stream) if self._uses_vad(options) else None
        options = replace(options, words=True)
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
        if isinstance(given.get("hotwords"), str | os.PathLike):
            given["hotwords"] = read_hotwords(given["hotwords"])
        if "lm" in given:
            given["lm"] = os.fspath(given["lm"])
        if given.get("lm") or given.get("hotwords"):
            given.setdefault("beam", self.decoder.fusion_beam)
        if given.get("hotwords"):
            given.setdefault("hotword_weight", self.decoder.hotword_weight)
        options = DecodeOptions(**given)
        if not (self.checkpoint.takes_language or script_for(self.checkpoint, options)):
            warn_no_effect(options.given("language"), "on this model")
        return options

    def decode(self, recordings: Sequence[Recording], options: DecodeOptions, label: str | None) -> Results:
        """A bad file sets `error`. When memory runs out, the recordings that are left go on in smaller batches."""
        decoder = self._for_language(options.language).decoder
        decoder.check(options)
        options = replace(options, vad=self._uses_vad(options))
        language_for = partial(decoder.language_for, asked=options.language)
        left = {at: replace(each, language=language_for(each.language)) for at, each in enumerate(recordings)}
        total = sum(recording.seconds for recording in recordings)
        with progress_bar(label, total, "s of audio") as bar:
            while left:
                results = _decode(decoder, dict(left), options, lambda done: bar.update(min(done, total - bar.n)))
                try:
                    for index, result in iter(partial(self._next_in_inference_mode, results), None):
                        recording = left.pop(index)
                        language = result.language or decoder.known_language(recording.language)
                        warnings = [*recording.warnings, *map(str, result.warnings)]
                        yield index, _as_asked(replace(result, language=language, warnings=warnings), options)
                    return
                except (RuntimeError, MemoryError) as error:
                    if advice := devices.advice_for_mps(error):
                        raise UserError(advice) from None
                    if not devices.is_out_of_memory(error):
                        raise
                    options = _halve_batch_seconds(decoder, options)

    def _uses_vad(self, options: DecodeOptions) -> bool:
        """Never for a model that has learnt from audio which the VAD would skip, such as song."""
        return options.vad and self.checkpoint.meta.vad is not False

    def _for_language(self, language: str | None) -> "Recognizer":
        """This recogniser; or for MMS, one with that language's adapter."""
        if not language or self.checkpoint.adapter_language in (None, language):
            return self
        other = self._other_adapter
        if other is None or other.checkpoint.adapter_language != language:
            checkpoint = load_trained(self.checkpoint.files.source, language=language)
            other = self._other_adapter = Recognizer(checkpoint, self.device, self.precision, self.fast, self.compile)
        return other

    def _next_in_inference_mode(self, results: Results) -> tuple[int, Decoded] | None:
        """Inference mode and autocast are set for one result at a time, so that they are off in the caller's code."""
        precision = "fp32" if self.device.type == "cpu" else self.precision  # on a CPU, the fast layers cast
        with (
            torch.inference_mode(),
            autocast(self.device, precision),
            devices.cuda_settings(self.device, precision == "tf32"),
        ):
            return next(results, None)


def read_hotwords(value: str | os.PathLike) -> list[str]:
    """A file with one on each line, or a text that lists them."""
    name = os.path.expanduser(value)
    terms = re.split(r"[,;，；、\r\n]", name)
    if os.path.exists(name) and not os.path.isdir(name):
        terms = [line for _, line in numbered_lines(Path(name))]
        if not any(map(str.strip, terms)):
            raise UserError(f"{value} is empty. Give --hotwords a file with a word or a phrase on each line.")
    elif not isinstance(value, str) or (len(terms) == 1 and re.fullmatch(FILE_NAME, name)):
        raise UserError(f"There is no file {value}. Give --hotwords a file with one on each line, or list them.")
    return [term.strip() for term in terms if term.strip()]


def _decode(decoder: Decoder, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress) -> Results:
    """Short recordings first, in batches of similar length, with the next read in the background. Then the rest."""
    order = sorted(recordings, key=lambda index: (index // SORTED_TOGETHER, -recordings[index].seconds))
    clips = (_read_if_short(decoder, index, recordings[index], options) for index in order)
    long = dict(recordings)
    for number, batch in enumerate(prefetch(decoder.batches(filter(None, clips), options))):
        if number:  # not for a lone clip, which would only have to fetch that memory again
            return_freed_memory()
        spoken: list[Piece] = [clip for clip in batch if not clip.result]
        decoded = iter(decoder.decode_clips(spoken, options))
        for clip in batch:
            del long[clip.recording]
            result = clip.result or next(decoded)
            yield clip.recording, clip.speech_only.with_source_times(result) if clip.speech_only else result
        progress(sum(clip.seconds for clip in batch))

    decode_long = partial(decoder.decode_long, options=options, progress=progress)
    yield from decode_speech_only(long, decode_long) if options.vad else decode_long(long)


def _as_asked(result: Decoded, options: DecodeOptions) -> Decoded:
    """With word times only if they are wanted. Without guards, <unk> leaves no mark, as in Transformers."""
    result = replace(result, words=result.words if options.words else [])
    if UNKNOWN_MARK not in result.text:
        return result
    if options.guards:
        warning = f"{UNKNOWN_MARK} marks a character that the model's vocabulary lacks; fine-tuning adds those"
        return replace(result, warnings=[*result.warnings, warning])

    def unmarked(text: str) -> str:
        return text.replace(UNKNOWN_MARK, "").strip()

    words = [replace(word, text=unmarked(word.text)) for word in result.words if unmarked(word.text)]
    alternatives = [(unmarked(text), score) for text, score in result.alternatives]
    return replace(result, text=unmarked(result.text), words=words, alternatives=alternatives)


@dataclass
class _ShortClip(Piece):
    result: Decoded | None = None  # known without the model, if the file cannot be read or holds no speech
    speech_only: SpeechOnly | None = None  # the way back to the recording's times, if gaps were cut out


def _read_if_short(decoder: Decoder, index: int, recording: Recording, options: DecodeOptions) -> _ShortClip | None:
    """None for a recording that is too long for one pass. Only reading tells, since a header may be wrong."""
    limit, language = int(decoder.one_pass_seconds(options) * SAMPLE_RATE), recording.language
    try:
        wave = StreamReader(recording.stream()).read(0, limit + 1)
    except UserError as error:
        return _ShortClip(index, np.zeros(0), result=Decoded("", error=str(error)))
    if len(wave) > limit:
        return None
    if not (options.guards and options.vad):
        return _ShortClip(index, wave, language)
    if not (speech := vad.speech_in_clip(wave)):
        return _ShortClip(index, wave, result=Decoded(""))
    if decoder.times_from_attention and longest_gap(speech, len(wave) / SAMPLE_RATE) > LONG_GAP:
        shortened = SpeechOnly(partial(iter, [wave]), speech)
        wave = np.concatenate(list(shortened.stream()))
        return _ShortClip(index, wave, language, speech=shortened.speech, speech_only=shortened)
    return _ShortClip(index, wave, language, speech=speech)


def _halve_batch_seconds(decoder: Decoder, options: DecodeOptions) -> DecodeOptions:
    seconds = (options.batch_seconds or decoder.default_batch_seconds()) / 2
    if seconds < 1:
        raise UserError("Decoding ran out of memory, even one clip at a time. Use a smaller model or --beam.")
    log.warning("Decoding ran out of memory, and goes on in batches of %.0f s.", seconds)
    return replace(options, batch_seconds=seconds)
