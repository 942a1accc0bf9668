"""What an encoder-decoder adds to seq2seq.py in use: language detection, fallback, word times and long recordings.

ctc_pipeline.py has the same public functions, and the recogniser calls those of one of the two.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from minasr.decoding import seq2seq, word_times
from minasr.decoding.coverage import Part, covering, runs_within
from minasr.decoding.fallback import decode_with_fallback
from minasr.decoding.prompts import detect_language, filters_for, known_language, prompt_for
from minasr.decoding.recordings import Piece, Progress, Recording, in_batches
from minasr.decoding.segmentation import cut_at_pauses
from minasr.decoding.sequential import decode_sequentially
from minasr.families.checkpoint import Checkpoint
from minasr.models.features import WINDOW
from minasr.models.whisper import Whisper
from minasr.text.normalizers import join_texts
from minasr.types import SAMPLE_RATE, DecodeOptions, Transcript, UserError
from minasr.utils import return_freed_memory

# Whisper's default batch has this many clips, or fewer if their cross-attention keys and values would be larger.
MAX_BATCH_CLIPS, MAX_CACHE_BYTES = 25, 1.5e9
MIN_DETECTION_SAMPLES = 4 * SAMPLE_RATE  # a shorter segment of a recording takes the language of its first


def check_options(checkpoint: Checkpoint, options: DecodeOptions) -> None:
    """Refuse what this model cannot do, before any work is done."""
    if isinstance(checkpoint.model, Whisper):
        options.refuse("Whisper", "lm")
        prompt_for(checkpoint, known_language(checkpoint, options.language), options)
    else:
        options.refuse("Speech2Text", "lm", "hotwords", "prompt", "task")
    if options.long_form == "timestamps" and not checkpoint.meta.timestamps:
        raise UserError("This model was trained without timestamps. Use --long-form pauses.")
    if options.long_form == "timestamps" and checkpoint.tokenizer.added:
        raise UserError("This model's added tokens cannot be told from timestamps. Use --long-form pauses.")
    options.warn_unused("on an encoder-decoder", "lm_weight", "hotword_weight")
    if options.beam == 1:
        options.warn_unused("without --beam", "length_penalty")


def one_pass_seconds(checkpoint: Checkpoint, options: DecodeOptions) -> float:
    """A longer recording goes to `decode_long`. With guards on, a model gets little more than it was trained on."""
    if options.guards and checkpoint.meta.trained_seconds:
        _, longest = checkpoint.meta.trained_seconds
        return min(max(1.5 * longest, 2.0), _window_seconds(checkpoint))
    return _window_seconds(checkpoint)


def batches(checkpoint: Checkpoint, pieces: Iterator[Piece], options: DecodeOptions) -> Iterator[list[Piece]]:
    model = checkpoint.model

    def cost(seconds: float) -> float:
        if not isinstance(model, Whisper):
            return seconds
        return model.window_seconds if model.padded else seconds + 5  # also bounds the number of rows

    return in_batches(pieces, cost, options.batch_seconds or default_batch_seconds(checkpoint))


def decode_batch(
    checkpoint: Checkpoint,
    waves: list[np.ndarray],
    languages: list[str | None],
    options: DecodeOptions,
    detect: Collection[int] = (),
) -> list[Transcript]:
    """A clip that is shorter than one frame gets no text. For the rows in `detect`, a language is only expected."""
    transcripts = [Transcript("", language=language) for language in languages]
    if rows := [row for row, wave in enumerate(waves) if len(wave) >= WINDOW]:
        known = [known_language(checkpoint, languages[row]) for row in rows]
        unsure = [language is None or row in detect for row, language in zip(rows, known, strict=True)]
        decoded = _decode(checkpoint, [waves[row] for row in rows], known, unsure, options)
        for row, transcript in zip(rows, decoded, strict=True):
            transcripts[row] = transcript
    return transcripts


def _decode(
    checkpoint: Checkpoint,
    waves: list[np.ndarray],
    languages: list[str | None],
    unsure: list[bool],
    options: DecodeOptions,
) -> list[Transcript]:
    model, tokenizer, filters = checkpoint.model, checkpoint.tokenizer, filters_for(checkpoint)
    must_detect = isinstance(model, Whisper) and any(unsure)
    if not (must_detect or options.guards or options.words):
        prompts = [prompt_for(checkpoint, language, options) for language in languages]
        plain = seq2seq.decode(model, tokenizer, waves, prompts, filters, options)
        return [replace(transcript, language=language) for transcript, language in zip(plain, languages, strict=True)]

    # The same three steps, with those between them that also need the encoder's output.
    memory, frames = seq2seq.encode(model, waves)
    if must_detect:
        detected, _ = detect_language(checkpoint, memory, frames, expected=languages)
        languages = [found if doubt else given for given, found, doubt in zip(languages, detected, unsure, strict=True)]
    prompts = [prompt_for(checkpoint, language, options) for language in languages]
    transcripts = []
    for row, hypotheses in enumerate(seq2seq.search(model, tokenizer, memory, frames, prompts, filters, options)):
        encoded = memory[row : row + 1, : frames[row]], frames[row : row + 1]
        warnings: list[str] = []
        if options.guards:
            hypotheses, warnings = decode_with_fallback(
                checkpoint, hypotheses, *encoded, prompts[row], filters, options
            )
        transcript = seq2seq.to_transcript(model, tokenizer, hypotheses, options.nbest)
        if options.words:
            transcript.words = word_times.from_attention(checkpoint, encoded[0], hypotheses[0], waves[row])
        transcripts.append(replace(transcript, language=languages[row], warnings=warnings + transcript.warnings))
    return transcripts


def decode_long(
    checkpoint: Checkpoint, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress
) -> Iterator[tuple[int, Transcript]]:
    options = replace(options, guards=True)
    if options.long_form != "timestamps":
        options = replace(options, words=options.words or options.vad)  # their times show speech that was skipped
        yield from _decode_segments(checkpoint, recordings, options, progress)
        return
    for index, recording in recordings.items():
        language = _language_of(checkpoint, recording, options)
        try:
            yield index, decode_sequentially(checkpoint, recording.stream, language, options, progress)
        except UserError as error:
            yield index, Transcript("", error=str(error))


def _decode_segments(
    checkpoint: Checkpoint, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress
) -> Iterator[tuple[int, Transcript]]:
    """Cut at pauses. The segments are independent, so they are batched across recordings."""
    results = {index: Transcript("") for index in recordings}
    so_far: dict[int, list[tuple[float, Transcript]]] = {index: [] for index in recordings}  # each with its start
    first_languages: dict[int, str | None] = {}

    def all_segments() -> Iterator[Piece]:
        for index, recording in recordings.items():
            try:
                yield from (Piece(index, wave, start) for start, wave in _segments(checkpoint, recording))
            except UserError as error:
                results[index].error = str(error)

    def finished(index: int) -> tuple[int, Transcript]:
        return index, replace(_joined(so_far.pop(index)), error=results.pop(index).error)

    for batch in batches(checkpoint, all_segments(), options):  # not prefetched: that would hold 12 minutes more
        return_freed_memory()
        for index in {piece.recording for piece in batch} - first_languages.keys():
            first_languages[index] = _language_of(checkpoint, recordings[index], options)
        given = [
            known_language(checkpoint, recordings[piece.recording].language or options.language) for piece in batch
        ]
        detect = [row for row, piece in enumerate(batch) if not given[row] and len(piece.wave) > MIN_DETECTION_SAMPLES]
        languages = [first_languages[piece.recording] for piece in batch]
        decoded = decode_batch(checkpoint, [piece.wave for piece in batch], languages, options, detect)
        parts = [
            Part(wave, runs_within(recordings[index].speech or [], start, len(wave) / SAMPLE_RATE), first_try.language)
            for (index, wave, start), first_try in zip(batch, decoded, strict=True)
        ]
        decoded = covering(parts, decoded, partial(_decode_again, checkpoint, options))
        for (index, wave, start), transcript in zip(batch, decoded, strict=True):
            so_far[index].append((start, transcript))
            progress(len(wave) / SAMPLE_RATE)
        yield from map(finished, [index for index in results if index < batch[-1].recording])
    yield from map(finished, list(results))


def _decode_again(checkpoint: Checkpoint, options: DecodeOptions, parts: list[Part]) -> list[Transcript]:
    """Each part is batched as a recording of its own."""
    transcripts = []
    for batch in batches(checkpoint, (Piece(at, part.wave) for at, part in enumerate(parts)), options):
        waves, languages = [piece.wave for piece in batch], [parts[piece.recording].language for piece in batch]
        transcripts += decode_batch(checkpoint, waves, languages, options)
    return transcripts


def _joined(parts: list[tuple[float, Transcript]]) -> Transcript:
    """One transcript from those of a recording's segments. Its language is the one with the most text."""
    whole, letters, previous = Transcript(join_texts(part.text for _, part in parts)), Counter[str | None](), None
    for start, part in parts:
        whole.words += word_times.shifted(part.words, start)
        changed = [f"the language changes from {previous} to {part.language}"] * (previous not in (None, part.language))
        whole.warnings += [f"at {start:.0f} s, {warning}" for warning in changed + part.warnings]
        letters[part.language] += len(part.text)
        previous = part.language
    whole.language = max(letters, key=letters.__getitem__, default=None)
    return whole


def _segments(checkpoint: Checkpoint, recording: Recording) -> Iterator[tuple[float, np.ndarray]]:
    median, longest = checkpoint.meta.trained_seconds or (math.inf, math.inf)
    limit = min(max(2 * longest, 10.0), _window_seconds(checkpoint))
    return cut_at_pauses(recording.stream(), limit, min_seconds=median / 2 if longest < 20 else None)


def _language_of(checkpoint: Checkpoint, recording: Recording, options: DecodeOptions) -> str | None:
    """The language that was given, or else that of the first segment."""
    language = known_language(checkpoint, recording.language or options.language)
    if language or not isinstance(checkpoint.model, Whisper):
        return language
    try:
        _, wave = next(_segments(checkpoint, recording), (0, None))
    except UserError:  # decoding meets the same fault, and reports it
        return None
    return None if wave is None else detect_language(checkpoint, *seq2seq.encode(checkpoint.model, [wave]))[0][0]


def _window_seconds(checkpoint: Checkpoint) -> float:
    return checkpoint.model.window_seconds if isinstance(checkpoint.model, Whisper) else 30.0


def default_batch_seconds(checkpoint: Checkpoint) -> float:
    if not isinstance(checkpoint.model, Whisper):
        return 240.0
    config = checkpoint.model.config
    cache_bytes = 2 * config.decoder_layers * config.max_source_positions * config.d_model * 4  # of one clip
    return _window_seconds(checkpoint) * min(max(MAX_CACHE_BYTES // cache_bytes, 4), MAX_BATCH_CLIPS)
