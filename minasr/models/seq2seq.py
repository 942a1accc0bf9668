"""The base of every encoder-decoder family. Whisper overrides what has to do with its prompt and its languages."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from minasr.config import TrainConfig
from minasr.core import speech2text, whisper
from minasr.core.features import WINDOW
from minasr.core.masking import attention_mask
from minasr.core.seq2seq_decoding import LogitFilter, encode
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.decoding.guards import mean_log_prob, with_fallback
from minasr.decoding.long_form import SegmentingFamily
from minasr.decoding.segmentation import sounding_seconds
from minasr.decoding.seq2seq import TracedHypothesis, search
from minasr.decoding.word_times import from_attention
from minasr.models.checkpoint import Checkpoint
from minasr.models.frozen import EncoderParts
from minasr.options import DecodeOptions
from minasr.records import Decoded
from minasr.text.labels import survey_markup
from minasr.utils import warn_no_effect


class Seq2SeqFamily(SegmentingFamily):
    can_loop = True
    hotword_weight = 0.5  # it is less sure of each token than CTC is, so a full reward would put stray words in
    has_rough_times = True
    options: tuple[str, ...] = ("label_smoothing", "ctc_weight")
    freezable = {
        "front-end": r"model\.encoder\.conv",
        "encoder": r"model\.encoder\.",
        "embeddings": r".*\.embed_tokens\.",
    }
    heads = ("ctc_head",)
    outside_layers = ("encoder_attn.k_proj", "encoder_attn.v_proj")
    refused: tuple[str, ...] = ("prompt", "task")  # options of decoding
    logprob_threshold = -math.inf  # with guards on, a transcript whose tokens are less likely is decoded again

    def encoder_parts(self, model: Any) -> EncoderParts | None:
        if type(model.encoder) not in (speech2text.Encoder, whisper.Encoder):
            return None
        return EncoderParts("model.encoder", lambda x, lengths: (attention_mask(lengths, x),), final_norm="layer_norm")

    def prompt(self, checkpoint: Checkpoint, language: str | None, options: DecodeOptions) -> list[int]:
        """What the decoder reads before its first word."""
        return [checkpoint.tokenizer.start]

    def detect_languages(
        self, checkpoint: Checkpoint, memory: Tensor, frames: Tensor, expected: Sequence[str | None]
    ) -> Sequence[str | None]:
        return expected

    def spoken_language(self, checkpoint: Checkpoint, wave: np.ndarray) -> str | None:
        return self.detect_languages(checkpoint, *encode(checkpoint.model, [wave]), [None])[0]

    def hears_no_speech(self, checkpoint: Checkpoint, memory: Tensor, frames: Tensor) -> bool:
        return False

    def adapt(self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> None:
        survey_markup(clip.text for clip in corpus)

    def configure(self, checkpoint: Checkpoint, config: TrainConfig) -> None:
        checkpoint.model.label_smoothing = config.label_smoothing or 0.0
        if config.ctc_weight:
            checkpoint.model.add_ctc_head(config.ctc_weight)

    def record_training(self, checkpoint: Checkpoint, config: TrainConfig, seconds: np.ndarray) -> None:
        if checkpoint.meta.step:
            checkpoint.meta.trained_seconds = [float(np.median(seconds)), float(seconds.max())]

    def check_options(self, checkpoint: Checkpoint, options: DecodeOptions) -> None:
        options.refuse(type(checkpoint.model).__name__, *self.refused)
        self.prompt(checkpoint, self.known_language(checkpoint, options.language), options)
        if options.long_form == "timestamps" and not checkpoint.meta.timestamps:
            raise UserError("This model was trained without timestamps. Use --long-form pauses.")
        super().check_options(checkpoint, options)
        if options.beam == 1:
            warn_no_effect(options.given("length_penalty"), "without --beam")

    def one_pass_seconds(self, checkpoint: Checkpoint, options: DecodeOptions) -> float:
        """With guards on, a model gets little more than it was trained on."""
        if options.guards and checkpoint.meta.trained_seconds:
            _, longest = checkpoint.meta.trained_seconds
            return min(max(1.5 * longest, 2.0), self.window_seconds(checkpoint))
        return self.window_seconds(checkpoint)

    def default_batch_seconds(self, checkpoint: Checkpoint) -> float:
        return super().default_batch_seconds(checkpoint) if checkpoint.device.type == "cuda" else 240.0

    def decode_batch(
        self,
        checkpoint: Checkpoint,
        waves: list[np.ndarray],
        languages: list[str | None],
        options: DecodeOptions,
        detect: Collection[int] = (),
    ) -> list[Decoded]:
        """A clip that is shorter than one frame gets no text."""
        results = [Decoded("", language=language) for language in languages]
        if not (rows := [row for row, wave in enumerate(waves) if len(wave) >= WINDOW]):
            return results
        memory, frames = encode(checkpoint.model, [waves[row] for row in rows])
        spoken = [self.known_language(checkpoint, languages[row]) for row in rows]
        if unsure := [at for at, row in enumerate(rows) if spoken[at] is None or row in detect]:
            detected = self.detect_languages(checkpoint, memory, frames, expected=spoken)
            spoken = [detected[at] if at in unsure else language for at, language in enumerate(spoken)]
        prompts = [self.prompt(checkpoint, language, options) for language in spoken]

        for at, hypotheses in enumerate(search(checkpoint, memory, frames, prompts, options)):
            encoded = memory[at : at + 1, : frames[at]], frames[at : at + 1]
            hypotheses, warnings = self.guarded(checkpoint, hypotheses, waves[rows[at]], *encoded, prompts[at], options)
            if hypotheses[0].truncated:
                warnings.append(f"the transcript reached the limit of {checkpoint.model.max_length} tokens")
            texts = [(checkpoint.tokenizer.decode(each.tokens), each.score) for each in hypotheses[: options.nbest]]
            words = from_attention(checkpoint, encoded[0], hypotheses[0], waves[rows[at]]) if options.words else []
            results[rows[at]] = replace(Decoded.best_of(texts), words=words, language=spoken[at], warnings=warnings)
        return results

    def guarded(
        self,
        checkpoint: Checkpoint,
        hypotheses: list[TracedHypothesis],
        wave: np.ndarray,
        memory: Tensor,
        frames: Tensor,
        prompt: list[int],
        options: DecodeOptions,
        filters: Sequence[LogitFilter] = (),
    ) -> tuple[list[TracedHypothesis], list[str]]:
        """One clip's hypotheses after the guards, and their warnings. `memory` is its (1, T, D) encoder output."""
        if not options.guards:
            return hypotheses, []
        # A model's own guess that nobody speaks is often wrong for one short word, so the voice detector outranks it.
        unlikely = mean_log_prob(hypotheses[0]) < self.logprob_threshold
        if unlikely and not options.vad and self.hears_no_speech(checkpoint, memory, frames):
            return [replace(hypotheses[0].keeping([]), truncated=False)], []

        def sample(temperature: float) -> list[TracedHypothesis]:
            return search(checkpoint, memory, frames, [prompt], options, filters, temperature)[0]

        return with_fallback(hypotheses, sample, checkpoint.tokenizer, self.logprob_threshold, sounding_seconds(wave))
