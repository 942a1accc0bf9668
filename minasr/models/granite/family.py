"""`--model ctc` for Granite: its folders and its recipe."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from minasr.config import TrainConfig
from minasr.core.features import HOP, WINDOW
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights, build_model
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.ctc import CTCFamily
from minasr.models.family import UNKNOWN_LANGUAGE, Recipe, scaled_batch_seconds
from minasr.models.frozen import EncoderParts
from minasr.models.granite.model import FFT_SIZE, EncoderConfig, GraniteConfig, GraniteForCTC
from minasr.models.subwords import SubwordFamily, read_subwords
from minasr.text.labels import survey_markup


class GraniteFamily(SubwordFamily, CTCFamily):
    """Its subwords fall back to bytes, so they spell any label, and the vocabulary stays as it is."""

    model_types = ("granite_speech5_ctc",)
    freezable = {"front-end": r"encoder\.input_linear\."}
    heads = ()  # its head is large, and the lower layers depend on it

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        config = files.config(GraniteConfig)
        nested = ModelFiles(files.source, {})  # so that the encoder's settings are checked as any others are
        nested.set("config.json", config.encoder_config)
        sizes = nested.config(EncoderConfig)
        nested.require("config.json", num_key_value_heads=sizes.num_attention_heads)
        files.require("config.json", tie_word_embeddings=True)
        files.update("config.json", architectures=["GraniteSpeech5ForCTC"])

        settings = {"num_mel_bins": sizes.num_mel_bins, "n_fft": FFT_SIZE, "win_length": WINDOW, "hop_length": HOP}
        files.require("preprocessor_config.json", **settings, delta_win_length=3, logmel_floor_db=8)
        files.update(
            "preprocessor_config.json", (), **settings, feature_extractor_type="GraniteSpeech5FeatureExtractor"
        )
        tokenizer = read_subwords(files, config.pad_token_id, config.vocab_size)

        if weights is not None:  # the head has two names, and a file holds only one of them
            head = {name: each for name, each in weights.items() if name.startswith("encoder.out.")}
            weights = weights | {name.replace("encoder.out", "ctc_head"): each for name, each in head.items()}
        return build_model(lambda: GraniteForCTC(config), files, weights), tokenizer

    def encoder_parts(self, model: Any) -> EncoderParts:
        """The middle layer calls the head, so it stays in the lower part, and the upper part needs no such call."""
        middle = model.config.encoder.num_hidden_layers // 2
        return EncoderParts("encoder", lambda x, feature_counts: (feature_counts, None), fewest_lower_layers=middle)

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        survey_markup(clip.text for clip in corpus)
        return self.build(files, weights)

    def check(self, checkpoint: Checkpoint, train: Corpus, valid: Corpus, config: TrainConfig) -> None:
        super().check(checkpoint, train, valid, config)
        if config.layerdrop:
            raise UserError("Granite cannot skip layers, since some of them halve the frames. Leave --layerdrop out.")

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        chosen = super().recipe(checkpoint, corpus, config, error_rate)
        if not chosen.train_layers:
            return chosen
        if error_rate() >= UNKNOWN_LANGUAGE:
            return replace(chosen, epochs=5, min_steps=400, train_layers=2 * chosen.train_layers)
        return replace(chosen, batch_seconds=scaled_batch_seconds(corpus.seconds, 64, min_clips=4), start_share=0.5)
