"""`--model whisper`: Whisper's labels, recipe and decoding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from minasr.config import TrainConfig
from minasr.core.hf import load_whisper
from minasr.core.hf_files import META, ModelFiles
from minasr.core.hf_weights import Weights
from minasr.core.languages import language_code
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.data.loader import check_duration
from minasr.decoding.long_form import first_language
from minasr.decoding.whisper import decode_sequentially
from minasr.models.checkpoint import Checkpoint, Meta
from minasr.models.family import UNKNOWN_LANGUAGE, Examples, Recipe, free_memory, seconds_to_fill
from minasr.models.seq2seq import Seq2SeqFamily
from minasr.models.whisper.packing import Windows
from minasr.models.whisper.prompts import choose_languages, detect_language, prompt_for, set_prompt
from minasr.options import DecodeOptions
from minasr.records import Clip, Decoded, Progress, Recording
from minasr.utils import log

NO_SPEECH_THRESHOLD = 0.6
MAX_GPU_CLIPS = 256
# Off CUDA, a batch for decoding has this many clips, or fewer if their cross-attention keys and values would be larger.
MAX_BATCH_CLIPS, MAX_CACHE_BYTES = 25, 1.5e9


class WhisperFamily(Seq2SeqFamily):
    name = "whisper"
    model_types = ("whisper",)
    default_init = "openai/whisper-tiny"
    options = (*Seq2SeqFamily.options, "task", "packing")
    space = {"augment": [False, True]}
    refused = ()
    logprob_threshold = -1.0

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        return load_whisper(files, weights)

    def build(self, files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
        checkpoint = replace(super().build(files, weights), takes_language=True, has_own_style=True)
        checkpoint.meta = files.record(Meta, META, padding=True, timestamps=True)
        if language or not checkpoint.tokenizer.multilingual:
            checkpoint.meta.label_language = checkpoint.tokenizer.resolve_language(language or "en")
            set_prompt(checkpoint, checkpoint.meta.label_language, checkpoint.model.generation.task)
        return checkpoint

    def token_bytes(self, checkpoint: Checkpoint) -> Sequence[bytes]:
        """A token can be part of a character. The vocabulary spells each byte as a character that can be printed."""
        tokenizer, printable = checkpoint.tokenizer, [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        byte_of = {256 + number: byte for number, byte in enumerate(others)}
        pieces = [
            tokenizer.bpe.id_to_token(token).translate(byte_of).encode("latin-1") for token in range(tokenizer.end)
        ]
        later = range(tokenizer.end, checkpoint.model.config.vocab_size)
        return pieces + [tokenizer.added.get(token, "").encode() for token in later]

    # Languages

    def known_language(self, checkpoint: Checkpoint, asked: str | None) -> str | None:
        language = asked or checkpoint.model.generation.language
        return language and checkpoint.tokenizer.resolve_language(language)

    def detect_languages(
        self, checkpoint: Checkpoint, memory: Tensor, frames: Tensor, expected: Sequence[str | None]
    ) -> Sequence[str | None]:
        return detect_language(checkpoint, memory, frames, expected)[0]

    def stand_in_languages(self, checkpoint: Checkpoint, clips: list[Clip], asked: str | None) -> dict[str, str]:
        stand_in = asked or checkpoint.model.generation.language
        lacking = filter(checkpoint.tokenizer.lacks, {clip.language or "" for clip in clips})
        return dict.fromkeys(lacking, stand_in) if stand_in else {}

    def default_normalizer(self, checkpoint: Checkpoint, languages: list[str | None], task: str | None = None) -> str:
        """Whisper's own only for English text, since it deletes other scripts' marks."""
        known = [language for each in languages if (language := each or checkpoint.meta.label_language)]
        english = sum(language_code(language) == "en" for language in known)
        translating = (task or checkpoint.model.generation.task) == "translate"
        return "whisper-english" if translating or english > 0.9 * len(known) else "basic"

    # Training

    def new_files(self, corpus: Corpus, config: TrainConfig) -> ModelFiles:
        raise UserError(
            "Whisper's vocabulary comes with its checkpoint, so it cannot start from scratch. "
            "To train an encoder-decoder with no download, use --model s2t."
        )

    def adapt(self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> None:
        super().adapt(checkpoint, corpus, config)
        if config.dropout and not checkpoint.model.config.dropout:
            log.warning(
                "Whisper was pre-trained with no dropout, and even 0.05 ruins whisper-tiny. Leave --dropout out."
            )
        choose_languages(checkpoint, corpus, config.language, config.task)

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        """The further the starting model is from the data, the higher the learning rate and the longer the run."""
        can_pack = bool(checkpoint.meta.padding) and not config.ctc_weight
        packing, hours = can_pack if config.packing is None else config.packing, corpus.seconds.sum() / 3600
        # Two windows a step up to two hours, and then more: many small steps suit a small corpus.
        batch_seconds = int(np.clip(2 * np.sqrt(hours / 2), 2, 16)) * checkpoint.model.window_seconds
        if checkpoint.random_weights == "all":
            chosen = Recipe(5e-4, batch_seconds, epochs=25, min_steps=1200)
        elif not packing:
            # A few hours cannot teach the encoder much, and freezing it more than halves the work. Doing without the
            # padding is the exception: that is the encoder's to learn.
            freeze = "encoder" if hours < 5 and checkpoint.meta.padding else "none"
            batch_seconds = round((8 if hours < 20 else 16) * float(Windows(checkpoint).cost(corpus.seconds).mean()))
            chosen = Recipe(2e-5, batch_seconds, epochs=2 if hours < 1 else 3, min_steps=40, freeze=freeze)
        # The token embeddings are also the output layer, where each step pushes down every word that the corpus lacks.
        elif error_rate() < 0.15:  # there is little to gain, and much to lose
            chosen = Recipe(5e-6, batch_seconds, epochs=1, min_steps=40, freeze="embeddings")
        elif (
            error_rate() < UNKNOWN_LANGUAGE or checkpoint.meta.label_language == "en"
        ):  # an accent, a domain, or a poor recording
            chosen = Recipe(2e-5, batch_seconds, epochs=2, min_steps=40, freeze="embeddings", start_share=0.25)
        else:  # a language that it barely knows
            chosen = Recipe(9e-5, batch_seconds, epochs=4, min_steps=40, start_share=0.1)
        chosen.lr *= 384 / checkpoint.model.config.d_model  # the rates above are whisper-tiny's
        return replace(chosen, packing=packing)

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        tokenizer = checkpoint.tokenizer
        check_duration(clip, checkpoint.model.window_seconds)
        prompt = tokenizer.prompt(Windows(checkpoint).language(clip), checkpoint.model.generation.task)
        return checkpoint.model.check_length([*prompt, *tokenizer.encode(clip.text), tokenizer.end])

    def examples(self, checkpoint: Checkpoint) -> Examples:
        return Windows(checkpoint)

    def record_training(self, checkpoint: Checkpoint, config: TrainConfig, seconds: np.ndarray) -> None:
        super().record_training(checkpoint, config, seconds)
        meta = checkpoint.meta
        if meta.step:
            meta.timestamps = bool(meta.timestamps and config.packing)

    def model_card_notes(self, checkpoint: Checkpoint, config: TrainConfig, trained: bool) -> list[str]:
        if checkpoint.meta.timestamps and (config.packing or not trained):
            notes = ["It keeps Whisper's timestamps, which long-form decoding in other runtimes depends on."]
        else:
            notes = ["It was trained without timestamps, so cut long recordings at pauses before decoding them."]
        if trained and checkpoint.meta.padding is False:
            notes.append(
                "It was trained without Whisper's 30 s padding. minasr follows that; other runtimes still pad."
            )
        return notes

    # Decoding

    def window_seconds(self, checkpoint: Checkpoint) -> float:
        return checkpoint.model.window_seconds

    def prompt(self, checkpoint: Checkpoint, language: str | None, options: DecodeOptions) -> list[int]:
        return prompt_for(checkpoint, language, options)

    def hears_no_speech(self, checkpoint: Checkpoint, memory: Tensor, frames: Tensor) -> bool:
        return detect_language(checkpoint, memory, frames)[1][0] > NO_SPEECH_THRESHOLD

    def check_options(self, checkpoint: Checkpoint, options: DecodeOptions) -> None:
        super().check_options(checkpoint, options)
        if options.long_form == "timestamps" and checkpoint.tokenizer.added:
            raise UserError("This model's added tokens cannot be told from timestamps. Use --long-form pauses.")

    def decoding_cost(self, checkpoint: Checkpoint, seconds: float) -> float:
        return checkpoint.model.window_seconds if checkpoint.model.padded else seconds + 5  # 5 bounds the rows

    def default_batch_seconds(self, checkpoint: Checkpoint) -> float:
        config, window = checkpoint.model.config, checkpoint.model.window_seconds
        cache_bytes = 2 * config.decoder_layers * config.max_source_positions * config.d_model * 4  # of one clip
        if checkpoint.device.type != "cuda":
            return window * min(max(MAX_CACHE_BYTES // cache_bytes, 4), MAX_BATCH_CLIPS)
        own_tokens = cache_bytes * config.max_target_positions / config.max_source_positions
        temporaries = 4 * config.max_source_positions * config.encoder_ffn_dim * 4
        clip_bytes = cache_bytes + own_tokens + temporaries
        return seconds_to_fill(free_memory(checkpoint.device), clip_bytes / window, window, MAX_GPU_CLIPS * window)

    def decode_long(
        self, checkpoint: Checkpoint, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress
    ) -> Iterator[tuple[int, Decoded]]:
        if options.long_form != "timestamps":
            yield from super().decode_long(checkpoint, recordings, options, progress)
            return
        options = replace(options, guards=True)
        for index, recording in recordings.items():
            language = first_language(self, checkpoint, recording, options)
            try:
                yield index, decode_sequentially(self, checkpoint, recording.stream, language, options, progress)
            except UserError as error:
                yield index, Decoded("", error=str(error))
