"""`--model transducer`: Parakeet's labels, recipe and decoding."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from minasr.config import TrainConfig
from minasr.core.features import HOP, WINDOW
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights, build_model
from minasr.core.seq2seq_decoding import encode
from minasr.core.types import SAMPLE_RATE, Batch, UserError
from minasr.data.corpus import Corpus
from minasr.decoding.long_form import SegmentingFamily
from minasr.decoding.scorers import scorers_for
from minasr.decoding.transducer import Hypothesis, beam_search, greedy_search
from minasr.decoding.words import words_of
from minasr.models.checkpoint import Checkpoint
from minasr.models.ctc import CTCFamily
from minasr.models.family import UNKNOWN_LANGUAGE, Recipe, scaled_batch_seconds
from minasr.models.frozen import EncoderParts
from minasr.models.parakeet.encoder import (
    FFT_SIZE,
    PREEMPHASIS,
    EncoderConfig,
    ParakeetConfig,
    ParakeetForCTC,
    layer_inputs,
)
from minasr.models.parakeet.tokenizer import PieceTokenizer
from minasr.models.parakeet.transducer import Transducer, TransducerConfig
from minasr.options import DecodeOptions
from minasr.records import Clip, Decoded, Word
from minasr.text.labels import survey_folding, survey_labels, survey_markup
from minasr.utils import warn_no_effect

ENCODER_PARTS = EncoderParts("encoder", layer_inputs)
FREEZABLE = {"front-end": r"encoder\.subsampling\.", "encoder": r"encoder\."}


def load_parakeet(
    make: Callable[[Any], Any], config: ParakeetConfig, blank: int, files: ModelFiles, weights: Weights | None
) -> tuple[Any, PieceTokenizer]:
    nested = ModelFiles(files.source, {})  # so that the encoder's settings are checked as any others are
    nested.set("config.json", config.encoder_config)
    nested.require(
        "config.json", subsampling_conv_kernel_size=3, subsampling_conv_stride=2, subsampler_hidden_act="relu"
    )
    bins = nested.config(EncoderConfig).num_mel_bins
    settings = {"feature_size": bins, "n_fft": FFT_SIZE, "win_length": WINDOW, "hop_length": HOP}
    files.require("preprocessor_config.json", **settings, preemphasis=PREEMPHASIS)
    files.update("preprocessor_config.json", (), **settings, feature_extractor_type="ParakeetFeatureExtractor")
    with files.reading("tokenizer.json", Exception):  # the tokenizers package has no narrower type
        tokenizer = PieceTokenizer(files.json("tokenizer.json", required=True), blank)
    files.check_vocabulary("tokenizer.json", tokenizer.vocabulary.values(), config.vocab_size)
    return build_model(lambda: make(config), files, weights), tokenizer


def parakeet_recipe(checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> Recipe:
    """A few hours can teach only the top layers, and the others' outputs need then be computed only once."""
    sizes, hours = checkpoint.model.config.encoder, float(corpus.seconds.sum()) / 3600
    batch_seconds = scaled_batch_seconds(corpus.seconds, 32, min_clips=4)
    if checkpoint.random_weights == "all":
        return Recipe(min(0.3 / sizes.hidden_size, 2e-3), batch_seconds, epochs=25, min_steps=1500, augment=hours >= 1)
    if hours >= 20:
        return Recipe(3e-5, batch_seconds, epochs=5, min_steps=100, augment=True)
    top_quarter = max(sizes.num_hidden_layers // 4, 1)
    return Recipe(1e-4, batch_seconds, epochs=3, min_steps=60, layerdrop=0.0, train_layers=top_quarter)


# `--model transducer`: Parakeet's labels, recipe and decoding.

# config.json's model_type -> Transformers' class for it, and what its processor calls that kind
ARCHITECTURES = {"parakeet_tdt": ("ParakeetForTDT", "tdt"), "parakeet_rnnt": ("ParakeetForRNNT", "rnnt")}


class TransducerFamily(SegmentingFamily):
    name = "transducer"
    model_types = tuple(ARCHITECTURES)
    default_init = "nvidia/parakeet-tdt-0.6b-v3"
    fusion_beam = 4
    hotword_weight = 0.7  # a full reward puts more stray words in than it mends
    freezable = FREEZABLE | {"decoder": r"decoder\.|joint\."}
    heads = ("encoder_projector",)
    space = {"dropout": {"low": 0.0, "high": 0.2}}

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        config = files.config(TransducerConfig)
        architecture, decoder_type = ARCHITECTURES[config.model_type]
        files.update("config.json", architectures=[architecture])
        files.update("processor_config.json", decoder_type=decoder_type, processor_class="ParakeetProcessor")
        return load_parakeet(Transducer, config, config.blank_token_id, files, weights)

    def build(self, files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
        checkpoint = super().build(files, weights)
        return replace(checkpoint, has_own_style=checkpoint.tokenizer.has_capitals and weights is not None)

    def encoder_parts(self, model: Any) -> EncoderParts:
        return ENCODER_PARTS

    # Training

    def adapt(self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> None:
        survey_markup(clip.text for clip in corpus)
        survey_folding((clip.text for clip in corpus), checkpoint.tokenizer.fold)

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        chosen = parakeet_recipe(checkpoint, corpus, config)
        if chosen.train_layers and config.train_layers != 0 and error_rate() < UNKNOWN_LANGUAGE:
            chosen.freeze = "decoder"  # which would learn a small corpus's sentences by heart
        return chosen

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        model, label = checkpoint.model, checkpoint.tokenizer.encode(clip.text)
        if clip.text and not label:
            raise UserError("the transcript has no letters; write one")
        frames = model.frame_count(round((clip.seconds or 0) * SAMPLE_RATE))
        room = frames * model.config.max_symbols_per_step if 0 in model.durations else frames - 1
        if not frames or len(label) > room:
            raise UserError(
                f"the label has {len(label)} tokens and the audio {frames} frames; check that they belong together"
            )
        return label

    def teacher_logits(self, teacher: Any, batch: Batch, output: Any) -> Tensor:
        encoded, _ = teacher.encode(batch.audio, batch.audio_lengths)
        return teacher.logits_at(encoded, teacher.predict(batch.targets), output.positions)  # of the student's cells

    # Decoding

    def check_options(self, checkpoint: Checkpoint, options: DecodeOptions) -> None:
        options.refuse("transducer", "prompt", "task")
        if options.long_form == "timestamps":
            raise UserError("--long-form timestamps is Whisper's. A transducer's recordings are cut at pauses.")
        warn_no_effect(options.given("length_penalty"), "on a transducer")
        super().check_options(checkpoint, options)

    def default_batch_seconds(self, checkpoint: Checkpoint) -> float:
        return 2 * super().default_batch_seconds(checkpoint)  # it has so few frames

    def decode_batch(
        self,
        checkpoint: Checkpoint,
        waves: list[np.ndarray],
        languages: list[str | None],
        options: DecodeOptions,
        detect: Collection[int] = (),
    ) -> list[Decoded]:
        model, tokenizer, scorers = checkpoint.model, checkpoint.tokenizer, scorers_for(checkpoint, options)
        encoded, frames = encode(model, waves)
        if options.beam == 1 and not scorers:
            found = [[best] for best in (checkpoint.greedy_search or greedy_search)(model, encoded, frames)]
        else:
            clips = zip(encoded, frames.tolist(), strict=True)
            found = [beam_search(model, clip[:count], options.beam, scorers) for clip, count in clips]
        results = []
        for hypotheses, wave in zip(found, waves, strict=True):
            texts = [(tokenizer.decode(each.tokens), each.score) for each in hypotheses[: options.nbest]]
            words = self._words(checkpoint, hypotheses[0], len(wave) / SAMPLE_RATE) if options.words else []
            results.append(replace(Decoded.best_of(texts), words=words))
        return results

    def _words(self, checkpoint: Checkpoint, hypothesis: Hypothesis, seconds: float) -> list[Word]:
        """A token starts at the frame where it is written, and lasts for its duration or until the next."""
        step, tokens = checkpoint.frame_seconds, []
        for emission, following in pairwise([*hypothesis.emissions, None]):
            assert emission is not None
            end = min(emission.frame + max(emission.duration, 1), following.frame if following else math.inf)
            text = checkpoint.tokenizer.pieces.get(emission.token, "")
            tokens.append(Word(text, emission.frame * step, min(end * step, seconds), math.exp(emission.log_prob)))
        return words_of(tokens)


# `--model ctc` for Parakeet, whose tokens are pieces of words. Its vocabulary comes with it, and stays as it is.


class ParakeetCTCFamily(CTCFamily):
    model_types = ("parakeet_ctc",)
    freezable = FREEZABLE
    heads = ("ctc_head",)
    space = {"dropout": {"low": 0.0, "high": 0.2}}

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        config = files.config(ParakeetConfig)
        files.update("config.json", architectures=["ParakeetForCTC"])
        return load_parakeet(ParakeetForCTC, config, config.pad_token_id, files, weights)

    def build(self, files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
        checkpoint = super().build(files, weights)
        return replace(checkpoint, has_own_style=checkpoint.tokenizer.has_capitals)

    def encoder_parts(self, model: Any) -> EncoderParts:
        return ENCODER_PARTS

    def start(
        self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig, keep_head: bool = True
    ) -> Checkpoint:
        checkpoint = self.build(files, weights)
        survey_labels((clip.text for clip in corpus), checkpoint.tokenizer)
        return checkpoint

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        return parakeet_recipe(checkpoint, corpus, config)

    def default_batch_seconds(self, checkpoint: Checkpoint) -> float:
        return 2 * super().default_batch_seconds(checkpoint)  # it has so few frames
