"""`--model transducer`, and `--model ctc` for Parakeet: its folders, labels and recipe, and growing its vocabulary."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from minasr.config import TrainConfig
from minasr.core.features import HOP, WINDOW
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights, build_model
from minasr.core.types import SAMPLE_RATE, Batch, UserError
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.ctc import CTCFamily
from minasr.models.family import UNKNOWN_LANGUAGE, Recipe
from minasr.models.frozen import EncoderParts
from minasr.models.parakeet.encoder import (
    FFT_SIZE,
    PREEMPHASIS,
    EncoderConfig,
    ParakeetConfig,
    ParakeetForCTC,
    layer_inputs,
)
from minasr.models.parakeet.transducer import Transducer, TransducerConfig
from minasr.models.subwords import SubwordFamily, SubwordTokenizer, as_own_folder, read_subwords
from minasr.records import Clip
from minasr.text.labels import survey_folding, survey_labels, survey_markup
from minasr.utils import log, plural

# config.json's model_type -> Transformers' class for it, and what its processor calls that kind
ARCHITECTURES = {"parakeet_tdt": ("ParakeetForTDT", "tdt"), "parakeet_rnnt": ("ParakeetForRNNT", "rnnt")}
RELATIVE_SHARE = 0.1  # of a related character in a new token's weights
HEAD_START = 3.0  # on a new letter's logit, so that it is written in place of <unk> from the first step


def load_parakeet(
    model_class: Callable[[Any], Any], config: ParakeetConfig, blank: int, files: ModelFiles, weights: Weights | None
) -> tuple[Any, SubwordTokenizer]:
    encoder_files = as_own_folder(config.encoder_config, files)
    subsampling = {"subsampling_conv_kernel_size": 3, "subsampling_conv_stride": 2, "subsampler_hidden_act": "relu"}
    encoder_files.require("config.json", **subsampling)
    bins = encoder_files.config(EncoderConfig).num_mel_bins
    settings = {"feature_size": bins, "n_fft": FFT_SIZE, "win_length": WINDOW, "hop_length": HOP}
    files.require("preprocessor_config.json", **settings, preemphasis=PREEMPHASIS)
    files.update("preprocessor_config.json", (), **settings, feature_extractor_type="ParakeetFeatureExtractor")
    tokenizer = read_subwords(files, blank, config.vocab_size)
    return build_model(lambda: model_class(config), files, weights), tokenizer


class ParakeetFamily(SubwordFamily):
    """What the transducer and the CTC model share."""

    freezable = {"front-end": r"encoder\.subsampling\.", "encoder": r"encoder\."}
    space = {"dropout": {"low": 0.0, "high": 0.2}}
    token_weights: tuple[str, ...] = ()  # those with a row for each token

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        checkpoint = self.build(files, weights)
        if not (missing := missing_characters((clip.text for clip in corpus), checkpoint.tokenizer)):
            return checkpoint
        if weights is not None:
            refuse_new_script((clip.text for clip in corpus), missing, files.source)
        first = add_tokens(files, missing)
        if weights is not None:
            add_rows(weights, self.token_weights, first, missing, checkpoint.tokenizer)
        return replace(self.build(files, weights), has_new_letters=True)

    def encoder_parts(self, model: Any) -> EncoderParts:
        return EncoderParts("encoder", layer_inputs)


class TransducerFamily(ParakeetFamily):
    name = "transducer"
    model_types = tuple(ARCHITECTURES)
    default_init = "nvidia/parakeet-tdt-0.6b-v3"
    freezable = ParakeetFamily.freezable | {"decoder": r"decoder\.|joint\."}
    heads = ("encoder_projector",)
    token_weights = ("joint.head.weight", "joint.head.bias", "decoder.embedding.weight")

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        config = files.config(TransducerConfig)
        architecture, decoder_type = ARCHITECTURES[config.model_type]
        files.update("config.json", architectures=[architecture])
        files.update("processor_config.json", decoder_type=decoder_type, processor_class="ParakeetProcessor")
        return load_parakeet(Transducer, config, config.blank_token_id, files, weights)

    def adapt(self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> None:
        survey_markup(clip.text for clip in corpus)
        survey_folding((clip.text for clip in corpus), checkpoint.tokenizer.fold)

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        chosen = super().recipe(checkpoint, corpus, config, error_rate)
        if checkpoint.has_new_letters:  # their rows are in the decoder
            return chosen
        if chosen.train_layers and config.train_layers != 0 and error_rate() < UNKNOWN_LANGUAGE:
            chosen.freeze = "decoder"  # the prediction network would memorise a small corpus's sentences
            if config.lora is None and config.freeze is None:
                # LoRA learns nearly as much, and leaves the large matrices frozen, so a CPU can use them in int8.
                chosen.lora, chosen.lr = 32, 5e-5
        return chosen

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        model, label = checkpoint.model, checkpoint.tokenizer.encode(clip.text)
        if clip.text and not label:
            raise UserError("the transcript has no letters; write one")
        frames = model.frame_count(round((clip.seconds or 0) * SAMPLE_RATE))
        max_tokens = frames * model.config.max_symbols_per_step if 0 in model.durations else frames - 1
        if not frames or len(label) > max_tokens:
            raise UserError(
                f"the label has {len(label)} tokens and the audio {frames} frames; check that they belong together"
            )
        return label

    def teacher_logits(self, teacher: Any, batch: Batch, output: Any) -> Tensor:
        encoded, _ = teacher.encode(batch.audio, batch.audio_lengths)
        return teacher.logits_at(encoded, teacher.predict(batch.targets), output.positions)  # of the student's cells


class ParakeetCTCFamily(ParakeetFamily, CTCFamily):
    """Unlike most CTC models, it writes subwords."""

    model_types = ("parakeet_ctc",)
    heads = ("ctc_head",)
    token_weights = ("ctc_head.weight", "ctc_head.bias")

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        config = files.config(ParakeetConfig)
        files.update("config.json", architectures=["ParakeetForCTC"])
        return load_parakeet(ParakeetForCTC, config, config.pad_token_id, files, weights)

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        checkpoint = super().start(files, weights, corpus, config)
        survey_labels((clip.text for clip in corpus), checkpoint.tokenizer)
        return checkpoint


# A letter or sign that the labels need and the vocabulary lacks becomes a token of its own. Where its pre-training
# texts had such a character, as Greek ς, the model learnt to write <unk>. So a new token starts as <unk>, mixed with a
# little of a related character to tell it from the other new ones.


def missing_characters(texts: Iterable[str], tokenizer: SubwordTokenizer) -> list[str]:
    """Those that the labels have and the vocabulary lacks. Punctuation is not among them, since `fold` drops it."""
    if tokenizer.has_byte_fallback:
        return []
    written = set[str]()
    for text in texts:
        label = tokenizer.normalized(tokenizer.fold(text))
        written.update(label, label.lower())  # restyling may take a label's capitals away
        if tokenizer.has_capitals:  # `fold` has lowered those that the vocabulary lacks
            written.update(filter(str.isupper, tokenizer.normalized(unicodedata.normalize("NFC", text))))
    return sorted(written - tokenizer.characters - {" "})


def refuse_new_script(texts: Iterable[str], missing: Sequence[str], source: str) -> None:
    """A model can learn a few letters from a small corpus, but hardly a language of which it knows nothing."""
    letters = Counter(letter for text in texts for letter in text if letter.isalpha())
    if 2 * sum(letters[each] for each in missing) > letters.total():
        raise UserError(
            f"The labels are in a script that {source} does not know, with letters such as "
            f"{' '.join(letter for letter, _ in letters.most_common(5))}. Start from --init openai/whisper-small if "
            "Whisper knows the language, or else from facebook/w2v-bert-2.0, and leave out --model."
        )


def add_tokens(files: ModelFiles, characters: Sequence[str]) -> int:
    """Returns the first new id. They follow the old pieces, and the blank stays last, as runtimes expect."""
    listed = " ".join(characters)[:400]
    log.info("Adding %s to the model's vocabulary: %s", plural(len(characters), "character"), listed)
    stored = files.json("tokenizer.json")
    first = len(stored["model"]["vocab"])

    def moved(ids: Any) -> Any:
        if isinstance(ids, list):
            return [moved(each) for each in ids]
        return ids + len(characters) if ids is not None and ids >= first else ids

    stored["model"]["vocab"] |= {character: index for index, character in enumerate(characters, first)}
    stored["added_tokens"] = [entry | {"id": moved(entry["id"])} for entry in stored["added_tokens"]]
    files.set("tokenizer.json", stored)
    files.update("tokenizer_config.json", without=("added_tokens_decoder",))  # a second copy of those ids
    files.update("config.json", vocab_size=files.json("config.json")["vocab_size"] + len(characters))
    for name in files.contents.keys() & {"config.json", "generation_config.json"}:
        ids = {key: value for key, value in files.json(name).items() if key.endswith(("_token_id", "suppress_tokens"))}
        files.update(name, (), **{key: moved(value) for key, value in ids.items()})
    return first


def add_rows(
    weights: Weights, names: Iterable[str], first: int, characters: Sequence[str], tokenizer: SubwordTokenizer
) -> None:
    """Insert the new tokens' rows into the weights of these names. `tokenizer` is the old one."""
    relatives = [tokenizer.vocabulary[_relative(character, tokenizer)] for character in characters]
    for name in names:
        old = weights[name]
        new = old[tokenizer.unknown or 0].lerp(old[relatives], RELATIVE_SHARE)
        if name.endswith("bias"):
            new += HEAD_START * torch.tensor([character.isalpha() for character in characters])
        weights[name] = torch.cat([old[:first], new, old[first:]])


def _relative(character: str, tokenizer: SubwordTokenizer) -> str:
    """The same letter without its accent, as е for ё; or else the character that is nearest to it in Unicode."""
    base = unicodedata.normalize("NFD", character)[0]
    known = sorted(tokenizer.characters & tokenizer.vocabulary.keys())
    return min(known, key=lambda each: abs(ord(each) - ord(base)))
