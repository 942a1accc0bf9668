"""What Parakeet's two families share: their folders, and their recipe."""

from collections.abc import Callable
from typing import Any

from minasr.config import TrainConfig
from minasr.core.features import HOP, WINDOW
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights, build_model
from minasr.corpus.corpus import Corpus
from minasr.families.base import Recipe, scaled_batch_seconds
from minasr.families.checkpoint import Checkpoint
from minasr.families.frozen import Anatomy
from minasr.families.parakeet.encoder import FFT_SIZE, PREEMPHASIS, EncoderConfig, ParakeetConfig, layer_inputs
from minasr.families.parakeet.tokenizer import PieceTokenizer

ANATOMY = Anatomy("encoder", layer_inputs)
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
