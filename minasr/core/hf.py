"""Hugging Face model folders, in and out. Parameters have Hugging Face's names, so a state dict is the file format.

Each `load_` function takes a folder's files, and its weights or None for random ones.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minasr.core.ctc import CTCConfig
from minasr.core.ctc_tokenizer import CharacterTokenizer
from minasr.core.features import HOP, WINDOW
from minasr.core.hf_files import META, ModelFiles
from minasr.core.hf_weights import WEIGHTS, Weights, build_model, read_weights, write_weights
from minasr.core.languages import TASKS
from minasr.core.seq2seq import Generation
from minasr.core.speech2text import Speech2Text, Speech2TextConfig
from minasr.core.speech2text_tokenizer import SubwordTokenizer
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.core.wav2vec2 import Wav2Vec2Config, Wav2Vec2ForCTC
from minasr.core.whisper import Whisper, WhisperConfig
from minasr.core.whisper_tokenizer import WhisperTokenizer

GENERATION = "generation_config.json"
ENGLISH_ONLY_VOCABULARY = 51_864  # Whisper's
PRETRAINING_HEADS = ("quantizer.*", "project_q.*", "project_hid.*")  # wav2vec2's


def load(folder: Path) -> tuple[Any, Any, ModelFiles]:
    """The model, its tokenizer, and the folder's other files, which `save` needs."""
    files = ModelFiles.read(folder, str(folder))
    loaders = {"wav2vec2": load_wav2vec2, "speech_to_text": load_speech2text, "whisper": load_whisper}
    files.require("config.json", model_type=tuple(loaders))
    model, tokenizer = loaders[files.json("config.json", required=True)["model_type"]](files, read_weights(folder))
    return model, tokenizer, files


def save(folder: Path, model: nn.Module, files: ModelFiles, without: Sequence[str] = ()) -> None:
    """Write a folder that minasr and Transformers both load, without these parts of the model."""
    files.set_config(model.config)
    files.update("config.json", ("torch_dtype", "_name_or_path", "gradient_checkpointing"), dtype="float32")
    files.write(folder)
    write_weights(folder / WEIGHTS, saved_weights(model, without))


def saved_weights(model: nn.Module, without: Sequence[str] = ()) -> Weights:
    without = (*without, *getattr(model, "unsaved_parts", ()))
    return {name: tensor for name, tensor in model.state_dict().items() if name.partition(".")[0] not in without}


# wav2vec2


def load_wav2vec2(files: ModelFiles, weights: Weights | None) -> tuple[Wav2Vec2ForCTC, CharacterTokenizer]:
    tokenizer = read_ctc_tokenizer(files)
    config = files.config(Wav2Vec2Config)
    return build_wav2vec2(lambda: Wav2Vec2ForCTC(config), config, files, weights), tokenizer


def build_wav2vec2(make: Callable[[], Any], config: Wav2Vec2Config, files: ModelFiles, weights: Weights | None) -> Any:
    files.require("config.json", add_adapter=False, conv_pos_batch_norm=False, feat_extract_norm=("group", "layer"))
    features = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "feature_size": 1, "sampling_rate": SAMPLE_RATE}
    features |= {"do_normalize": config.do_normalize, "return_attention_mask": config.feat_extract_norm == "layer"}
    files.set("preprocessor_config.json", features | {"padding_value": 0.0})
    if weights is not None:
        # wav2vec2-base-960h lacks this, though its config implies it. Only SpecAugment uses it.
        embedding = torch.rand(config.hidden_size, generator=torch.Generator().manual_seed(0))
        weights = {f"{config.model_type}.masked_spec_embed": embedding} | weights
    return build_model(make, files, weights, ignore=(*PRETRAINING_HEADS, "*.masked_spec_embed"))


def read_ctc_tokenizer(files: ModelFiles) -> CharacterTokenizer:
    files.require("tokenizer_config.json", tokenizer_class="Wav2Vec2CTCTokenizer")
    settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    config, vocabulary = files.config(CTCConfig), files.json("vocab.json", required=True)

    def token(key: str, default: str) -> str:
        value = settings.get(key) or default
        return value["content"] if isinstance(value, dict) else value

    with files.reading("vocab.json", TypeError):
        vocabulary = files.added_tokens() | vocabulary.get(settings.get("target_lang") or "", vocabulary)
        files.check_vocabulary("vocab.json", vocabulary.values(), config.vocab_size)
    # Transformers decodes with the tokenizer's pad token as the blank, even where the config disagrees.
    blank = vocabulary.get(token("pad_token", "<pad>"), config.pad_token_id)
    in_its_place = [token for token, index in vocabulary.items() if index == config.pad_token_id != blank]
    if in_its_place and len(in_its_place[0]) == 1 and "pad_token_id" in files.json("config.json"):
        raise UserError(
            f"vocab.json in {files.source} is not this model's: config.json says that {config.pad_token_id} is the "
            f"blank, and there it is {in_its_place[0]!r}. Copy the tokenizer's files from the run that trained it."
        )
    files.update("config.json", pad_token_id=blank)
    delimiter = token("word_delimiter_token", "|")
    return CharacterTokenizer(vocabulary, blank, delimiter, lower=bool(settings.get("do_lower_case")))


# Encoder-decoders


def build_seq2seq(kind: Any, config: Any, files: ModelFiles, weights: Weights | None) -> Any:
    files.require(GENERATION, repetition_penalty=1.0, no_repeat_ngram_size=0, bad_words_ids=None)
    tied = "model.decoder.embed_tokens.weight", f"{kind.head_name}.weight"
    if weights and config.tie_word_embeddings and (stored := [weights[name] for name in tied if name in weights]):
        config.tie_word_embeddings = torch.equal(stored[0], stored[-1])  # a file may hold two, whatever its config says
        weights = dict.fromkeys(tied, stored[0]) | weights
    old_position_table = "*.embed_positions.weights"
    model = build_model(lambda: kind(config), files, weights, ignore=(old_position_table,))
    model.tie_weights()
    return model


def load_speech2text(files: ModelFiles, weights: Weights | None) -> tuple[Speech2Text, SubwordTokenizer]:
    files.require("config.json", input_channels=1)
    files.require("preprocessor_config.json", normalize_means=True, normalize_vars=True, dither=0.0)
    files.require("tokenizer_config.json", lang_codes=None)
    files.require(GENERATION, forced_bos_token_id=None, forced_eos_token_id=None)
    files.update("config.json", architectures=["Speech2TextForConditionalGeneration"])
    config, vocabulary = files.config(Speech2TextConfig), files.json("vocab.json", required=True)
    files.check_vocabulary("vocab.json", vocabulary.values(), config.vocab_size)
    pieces, upper = (
        files.bytes("sentencepiece.bpe.model"),
        bool(files.json("tokenizer_config.json").get("do_upper_case")),
    )
    with files.reading("sentencepiece.bpe.model"):
        tokenizer = SubwordTokenizer(pieces, vocabulary, config.decoder_start_token_id, config.eos_token_id, upper)
        if 2 * len(tokenizer.splitter) <= len(vocabulary):
            raise ValueError("most of its pieces are missing")
    model = build_seq2seq(Speech2Text, config, files, weights)
    if (max_length := (files.json("config.json") | files.json(GENERATION)).get("max_length")) is not None:
        model.max_length = min(max_length, config.max_target_positions)
    return model, tokenizer


def load_whisper(files: ModelFiles, weights: Weights | None) -> tuple[Whisper, WhisperTokenizer]:
    files.require("preprocessor_config.json", n_fft=WINDOW, hop_length=HOP, dither=0.0)
    files.update("config.json", architectures=["WhisperForConditionalGeneration"])
    config = files.config(WhisperConfig)
    model = build_seq2seq(Whisper, config, files, weights)
    multilingual = files.json(GENERATION).get("is_multilingual", config.vocab_size != ENGLISH_ONLY_VOCABULARY)
    tokenizer = _read_whisper_tokenizer(files, multilingual, config.vocab_size)
    _complete_generation_config(files, tokenizer, config)
    with files.reading(GENERATION, TypeError):
        _follow_forced_ids(files, tokenizer)
    model.generation = files.record(Generation, GENERATION)
    for name in ("suppress_tokens", "begin_suppress_tokens"):
        in_range = [token for token in getattr(model.generation, name) if 0 <= token < config.vocab_size]
        setattr(model.generation, name, in_range)
    model.padded = files.json(META).get("padding") is not False
    return model, tokenizer


def _read_whisper_tokenizer(files: ModelFiles, multilingual: bool, outputs: int) -> WhisperTokenizer:
    has_only_old_files = "merges.txt" in files.contents and "tokenizer.json" not in files.contents
    name = "merges.txt" if has_only_old_files else "tokenizer.json"
    with files.reading(name, Exception):  # the tokenizers package has no narrower type
        if name == "merges.txt":
            vocabulary = files.json("vocab.json", required=True) | files.added_tokens()
            lines = files.bytes(name).decode().splitlines()
            merges = [line for line in lines if line and not line.startswith("#version")]
        else:
            stored = files.json(name, required=True)
            vocabulary = stored["model"]["vocab"] | {entry["content"]: entry["id"] for entry in stored["added_tokens"]}
            merges = stored["model"]["merges"]
        pairs = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in merges]
        tokenizer = WhisperTokenizer(vocabulary, pairs, multilingual)  # type: ignore[arg-type]
        if len(merges) < tokenizer.end - 258:  # each token but a byte has one
            raise ValueError("some of its merges are missing")
    # Older files do not list the timestamps.
    timestamps = range(tokenizer.first_timestamp, min(tokenizer.first_timestamp + 1501, outputs))
    files.check_vocabulary(name, {*vocabulary.values(), *timestamps}, outputs)
    return tokenizer


def _complete_generation_config(files: ModelFiles, tokenizer: WhisperTokenizer, config: WhisperConfig) -> None:
    """Add what Transformers needs to build the same prompt. It drops these keys if `_from_model_config` is set."""
    needed: dict[str, object] = {
        "is_multilingual": tokenizer.multilingual,
        "no_timestamps_token_id": tokenizer.no_timestamps,
        "decoder_start_token_id": tokenizer.start,
        "eos_token_id": tokenizer.end,
        "pad_token_id": tokenizer.end,
        "max_length": config.max_target_positions,
    }
    if tokenizer.multilingual:
        needed["lang_to_id"] = {f"<|{code}|>": index for code, index in tokenizer.languages.items()}
        needed["task_to_id"] = {task: tokenizer.control[task] for task in TASKS}
    in_old_place = {key: value for key, value in files.json("config.json").items() if key.endswith("suppress_tokens")}
    stored = files.json(GENERATION) or in_old_place
    stored.pop("_from_model_config", None)
    files.set(GENERATION, needed | stored)


def _follow_forced_ids(files: ModelFiles, tokenizer: WhisperTokenizer) -> None:
    """The older way to name a language and a task. Fine-tunes often keep a stale copy of it in config.json."""
    stored = files.json(GENERATION)
    if stored.get("language") or stored.get("task") or not tokenizer.multilingual:
        return
    forced = stored.get("forced_decoder_ids") or files.json("config.json").get("forced_decoder_ids") or ()
    names = {index: name for name, index in tokenizer.control.items()}
    for name in (names.get(token) for _, token in forced):
        if name in TASKS:
            files.update(GENERATION, task=name)
        elif name in tokenizer.languages:
            files.update(GENERATION, language=name)
