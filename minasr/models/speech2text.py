"""`--model s2t`: Speech2Text's vocabulary, labels and recipe."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import sentencepiece

from minasr.config import TrainConfig
from minasr.core.features import WINDOW
from minasr.core.hf import GENERATION, load_speech2text
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights
from minasr.core.speech2text import Speech2TextConfig
from minasr.core.speech2text_tokenizer import SPECIAL_TOKENS, tidy
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.family import Recipe, Seq2SeqFamily, preset, scaled_batch_seconds
from minasr.records import Clip
from minasr.utils import log

_SIZES = ("d_model", "encoder_ffn_dim", "decoder_ffn_dim", "encoder_layers", "decoder_layers", "conv_channels")
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": dict(zip(_SIZES, (128, 512, 512, 4, 2, 256), strict=True)),
    "mini": dict(zip(_SIZES, (192, 1024, 1024, 8, 3, 512), strict=True)),
    "small": dict(zip(_SIZES, (256, 2048, 2048, 12, 6, 1024), strict=True)),  # s2t-small
}


class Speech2TextFamily(Seq2SeqFamily):
    name = "s2t"
    model_types = ("speech_to_text",)
    options = (*Seq2SeqFamily.options, "vocab_size")
    space = {"dropout": {"low": 0.0, "high": 0.2}, "ctc_weight": {"low": 0.1, "high": 0.5}}

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        return load_speech2text(files, weights)

    def new_files(self, corpus: Corpus, config: TrainConfig) -> ModelFiles:
        hours = corpus.seconds.sum() / 3600
        size = config.size or ("tiny" if hours < 5 else "mini" if hours < 50 else "small")
        settings = asdict(Speech2TextConfig(**preset(PRESETS, size)))
        settings = {key: value for key, value in settings.items() if not key.startswith(("mask_", "apply_", "do_"))}
        files = ModelFiles(f"the {size} preset", {})
        files.set("config.json", {"model_type": "speech_to_text", **settings})
        return files

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        if weights is None and "vocab.json" not in files.contents:
            _write_new_vocabulary(files, corpus, config.vocab_size)
        return self.build(files, weights)

    def adapt(self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> None:
        super().adapt(checkpoint, corpus, config)
        # Allow transcripts well beyond the longest label. No more, since an untrained model fills all that is allowed.
        model, longest_text = checkpoint.model, max((clip.text for clip in corpus), key=len)
        room = 2 * len(checkpoint.tokenizer.splitter.encode(longest_text)) + 64
        model.max_length = min(max(model.max_length, room), model.config.max_target_positions)
        checkpoint.files.update(GENERATION, max_length=model.max_length)

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        if (clip.seconds or 0) * SAMPLE_RATE < WINDOW:
            raise UserError("the audio is shorter than one frame of 25 ms; remove the row")
        tokenizer = checkpoint.tokenizer
        return checkpoint.model.check_length([tokenizer.start, *tokenizer.encode(clip.text), tokenizer.end])

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        batch_seconds = scaled_batch_seconds(corpus.seconds, 16, min_clips=4)
        if checkpoint.random_weights == "all":
            return Recipe(1.5e-3, batch_seconds, 25, min_steps=1200, augment=True, label_smoothing=0.1, ctc_weight=0.3)
        return Recipe(2e-4, batch_seconds, epochs=5, min_steps=100, augment=True, label_smoothing=0.1)


def _write_new_vocabulary(files: ModelFiles, corpus: Corpus, size: int | None) -> None:
    characters: set[str] = set()
    for clip in corpus:
        characters.update(clip.text)
    splitter, vocabulary = train_subwords([clip.text for clip in corpus.sample(100_000)], characters, size)
    log.info("Trained a sentencepiece vocabulary of %d pieces on the labels.", len(vocabulary))
    config = files.config(Speech2TextConfig)
    ids = {key: value for key, value in asdict(config).items() if key.endswith("_token_id")}
    bins = config.input_feat_per_channel
    features = {"feature_size": bins, "num_mel_bins": bins, "sampling_rate": SAMPLE_RATE}
    files.contents["sentencepiece.bpe.model"] = splitter
    files.set("vocab.json", vocabulary)
    files.update("config.json", vocab_size=len(vocabulary))
    files.set("tokenizer_config.json", {"tokenizer_class": "Speech2TextTokenizer"})
    files.update("preprocessor_config.json", (), feature_extractor_type="Speech2TextFeatureExtractor", **features)
    files.set(GENERATION, {"bos_token_id": 0, **ids, "max_length": 0})


def train_subwords(texts: Sequence[str], characters: set[str], size: int | None) -> tuple[bytes, dict[str, int]]:
    """A sentencepiece model and its vocabulary, covering every one of `characters`.

    A piece must occur many times to be learnt, so by default their number is the root of the text's words.
    """
    texts = [tidy(text) for text in texts]
    alphabet = set(tidy(" ".join(characters))) - {" "}
    smallest = len(alphabet) + len(SPECIAL_TOKENS) + 1
    if size is not None and size < smallest:
        raise UserError(f"The text has {len(alphabet)} characters, so --vocab-size must be {smallest} or more.")
    size = size or smallest + math.isqrt(sum(len(text) for text in texts) // 5)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts + sorted(alphabet)),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        hard_vocab_limit=False,  # fewer pieces, if the text has no more to give
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=1 << 20,
        bos_id=0,
        pad_id=1,
        eos_id=2,
        unk_id=3,
        num_threads=1,
        minloglevel=2,
    )
    splitter = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return model.getvalue(), {splitter.id_to_piece(index): index for index in range(len(splitter))}
