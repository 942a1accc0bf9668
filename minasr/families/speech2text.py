"""`--model s2t`: Speech2Text's folders, labels and recipe."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from minasr.config import TrainConfig
from minasr.data.corpus import Corpus
from minasr.families import seq2seq
from minasr.families.checkpoint import Checkpoint, Family, Meta, Recipe, preset, scaled_batch_seconds
from minasr.families.files import META, ModelFiles
from minasr.families.weights import Weights
from minasr.models.features import WINDOW
from minasr.models.speech2text import Speech2Text, Speech2TextConfig
from minasr.text.label_survey import survey_markup
from minasr.text.subwords import SubwordTokenizer, train_subwords
from minasr.types import SAMPLE_RATE, Clip, UserError
from minasr.utils import log

_SIZES = ("d_model", "encoder_ffn_dim", "decoder_ffn_dim", "encoder_layers", "decoder_layers", "conv_channels")
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": dict(zip(_SIZES, (128, 512, 512, 4, 2, 256), strict=True)),
    "mini": dict(zip(_SIZES, (192, 1024, 1024, 8, 3, 512), strict=True)),
    "small": dict(zip(_SIZES, (256, 2048, 2048, 12, 6, 1024), strict=True)),  # s2t-small
}


def build(files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
    files.require("config.json", input_channels=1)
    files.require("preprocessor_config.json", normalize_means=True, normalize_vars=True, dither=0.0)
    files.require("tokenizer_config.json", lang_codes=None)
    files.require("generation_config.json", forced_bos_token_id=None, forced_eos_token_id=None)
    files.update("config.json", architectures=["Speech2TextForConditionalGeneration"])
    config = files.config(Speech2TextConfig)
    vocabulary = files.json("vocab.json", required=True)
    files.check_vocabulary("vocab.json", vocabulary.values(), config.vocab_size)
    with files.reading("sentencepiece.bpe.model"):
        tokenizer = SubwordTokenizer(
            files.bytes("sentencepiece.bpe.model"),
            vocabulary,
            start=config.decoder_start_token_id,
            end=config.eos_token_id,
            upper=bool(files.json("tokenizer_config.json").get("do_upper_case")),
        )
        if 2 * len(tokenizer.splitter) <= len(vocabulary):
            raise ValueError("most of its pieces are missing")
    old_position_table = "*.embed_positions.weights"
    model = seq2seq.load_model(Speech2Text, config, files, weights, ignore=(old_position_table,))
    max_length = (files.json("config.json") | files.json("generation_config.json")).get("max_length")
    if max_length is not None:
        model.max_length = min(max_length, config.max_target_positions)
    random_weights = "all" if weights is None else "none"
    return Checkpoint(model, tokenizer, files, files.record(Meta, META), FAMILY, random_weights=random_weights)


def start(stored: tuple[ModelFiles, Weights] | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
    checkpoint = build(*stored) if stored else build(_new_files(corpus, config), None)
    survey_markup(clip.text for clip in corpus)
    # Allow transcripts well beyond the longest label. No more, since an untrained model fills whatever it is allowed.
    model, longest_text = checkpoint.model, max((clip.text for clip in corpus), key=len)
    room = 2 * len(checkpoint.tokenizer.splitter.encode(longest_text)) + 64
    model.max_length = min(max(model.max_length, room), model.config.max_target_positions)
    checkpoint.files.update("generation_config.json", max_length=model.max_length)
    return checkpoint


def _new_files(corpus: Corpus, config: TrainConfig) -> ModelFiles:
    """The folder of a new model, with a vocabulary learnt from the labels."""
    hours = corpus.seconds.sum() / 3600
    size = config.size or ("tiny" if hours < 5 else "mini" if hours < 50 else "small")
    characters: set[str] = set()
    for clip in corpus:
        characters.update(clip.text)
    texts = [clip.text for clip in corpus.sample(100_000)]
    splitter, vocabulary = train_subwords(texts, characters, config.vocab_size)
    log.info("Trained a sentencepiece vocabulary of %d pieces on the labels.", len(vocabulary))

    settings = asdict(Speech2TextConfig(vocab_size=len(vocabulary), **preset(PRESETS, size)))
    settings = {key: value for key, value in settings.items() if not key.startswith(("mask_", "apply_", "do_"))}
    features = {"feature_size": 80, "num_mel_bins": 80, "sampling_rate": SAMPLE_RATE}
    ids = {key: value for key, value in settings.items() if key.endswith("_token_id")}
    files = ModelFiles(f"the {size} preset", {"sentencepiece.bpe.model": splitter})
    files.set("config.json", {"model_type": "speech_to_text", **settings})
    files.set("vocab.json", vocabulary)
    files.set("tokenizer_config.json", {"tokenizer_class": "Speech2TextTokenizer"})
    files.set("preprocessor_config.json", {"feature_extractor_type": "Speech2TextFeatureExtractor", **features})
    files.set("generation_config.json", {"bos_token_id": 0, **ids, "max_length": 0})
    return files


def targets(checkpoint: Checkpoint, clip: Clip) -> list[int]:
    if (clip.seconds or 0) * SAMPLE_RATE < WINDOW:
        raise UserError("the audio is shorter than one frame of 25 ms; remove the row")
    tokenizer = checkpoint.tokenizer
    return checkpoint.model.check_length([tokenizer.start, *tokenizer.encode(clip.text), tokenizer.end])


def recipe(checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]) -> Recipe:
    batch_seconds = scaled_batch_seconds(corpus.seconds, 16, min_clips=4)
    if checkpoint.random_weights == "all":
        return Recipe(1.5e-3, batch_seconds, 25, min_steps=1200, augment=True, label_smoothing=0.1, ctc_weight=0.3)
    return Recipe(2e-4, batch_seconds, epochs=5, min_steps=100, augment=True, label_smoothing=0.1)


FAMILY = Family(
    model_types=("speech_to_text",),
    default_init="scratch",
    build=build,
    start=start,
    targets=targets,
    recipe=recipe,
    export=seq2seq.export,
    freezable=seq2seq.FREEZABLE,
    max_seconds=30.0,
    options=(*seq2seq.OPTIONS, "vocab_size"),
    space={"dropout": {"low": 0.0, "high": 0.2}, "ctc_weight": {"low": 0.1, "high": 0.5}},
)
