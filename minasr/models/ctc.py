"""The base of every CTC family: an alphabet that fits the corpus, labels and a recipe. A subclass adds the model."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from minasr.config import TrainConfig
from minasr.core.ctc import CTCModel
from minasr.core.ctc_tokenizer import SPECIAL_TOKENS, CharacterTokenizer, frames_needed
from minasr.core.hf import read_ctc_tokenizer
from minasr.core.hf_files import META, ModelFiles
from minasr.core.hf_weights import Weights, build_model
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.family import Family, Recipe, scaled_batch_seconds
from minasr.records import Clip
from minasr.text.labels import survey_labels
from minasr.text.normalizers import Orthography
from minasr.utils import log, plural


class CTCFamily(Family):
    """A new encoder needs only `name`, `model_types`, `config_type` and `model_class`: see examples/own_encoder.py."""

    config_type: type  # a dataclass based on CTCConfig, whose fields are the keys of config.json
    model_class: Callable[[Any], CTCModel]

    name = "ctc"
    max_seconds = 60.0
    freezable = {"encoder": r"(?!lm_head\.)"}
    heads: tuple[str, ...] = ("lm_head",)

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        tokenizer = read_ctc_tokenizer(files)
        config: Any = files.config(self.config_type)
        return build_model(lambda: self.model_class(config), files, weights), tokenizer

    def new_files(self, corpus: Corpus, config: TrainConfig) -> ModelFiles:
        files = ModelFiles(f"a new {self.name} model", {})
        files.set("config.json", asdict(self.config_type()) | {"model_type": self.model_types[0]})
        return files

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        if weights is None:
            write_new_alphabet(files, corpus, config.orthography)
            return self.build(files, None)
        own_letters = len(weights.get("lm_head.weight", ()))
        if own_letters and fit_head(files, weights, corpus, config.orthography):
            has_new_letters = len(weights["lm_head.weight"]) > own_letters
            return replace(self.build(files, weights), has_new_letters=has_new_letters)

        size = write_new_alphabet(files, corpus, config.orthography, quietly=bool(own_letters))
        files.contents.pop(META, None)
        with torch.device("meta"):  # a model that takes no memory, only to see how wide its head is
            hidden_size = self.load(files, None)[0].lm_head.in_features
        weights |= {"lm_head.weight": torch.randn(size, hidden_size) * 0.02, "lm_head.bias": torch.zeros(size)}
        return replace(self.build(files, weights), random_weights="head")

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        label = checkpoint.tokenizer.encode(clip.text)
        if clip.text and not label:
            raise UserError("the transcript has no letters; write one")
        frames = checkpoint.model.frame_count(round((clip.seconds or 0) * SAMPLE_RATE))
        if 2 * len(label) > frames and frames_needed(label) > frames:  # the first test only saves time
            raise UserError(
                f"the label needs {frames_needed(label)} frames (repeats need a blank between them) and the "
                f"audio has {frames}; check that they belong together"
            )
        return label

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        hidden_size = next(checkpoint.model.lm_head.parameters()).shape[1]
        long_run = bool(corpus.seconds.sum() >= 3600)
        batch_seconds = scaled_batch_seconds(corpus.seconds, 8, min_clips=2)
        if checkpoint.random_weights == "all":
            return Recipe(2e-3 * 128 / hidden_size, batch_seconds, epochs=25, min_steps=1500, augment=long_run)
        # SpecAugment and LayerDrop pay off over many steps. In a short run they only slow learning down.
        if long_run:
            chosen = Recipe(1e-4, batch_seconds, epochs=10, min_steps=60, augment=True)
        else:
            chosen = Recipe(1e-4, batch_seconds, epochs=2, min_steps=60, layerdrop=0.0)
        if "front-end" in self.freezable:
            chosen.freeze = "front-end"
        if checkpoint.random_weights == "head":  # a new head writes only blanks for its first few hundred steps
            chosen.epochs, chosen.min_steps = 15, 1500
            chosen.lr = 1e-3 if hidden_size <= 256 else 1e-4
        return chosen


def fit_head(files: ModelFiles, weights: Weights, corpus: Corpus, orthography: Orthography) -> bool:
    """Keep the head if it can spell the labels, and extend it if it nearly can. Returns whether either will do."""
    tokenizer, written = read_ctc_tokenizer(files), _written_characters(corpus)
    # Folded to capitals, a new letter such as Greek ε would come back as another that only looks like E.
    new_small = (each for each in written if each.islower() and tokenizer.fold(each) not in tokenizer.vocabulary)
    has_other_script = any("LATIN" not in unicodedata.name(each, "") for each in new_small)
    if tokenizer.upper_case and (has_other_script or orthography.keep_case):
        lowered = {token.lower() if len(token) == 1 else token: index for token, index in tokenizer.vocabulary.items()}
        if len(lowered) == len(tokenizer.vocabulary):
            log.info("The model's alphabet is put into lower case, as the labels' new letters are.")
            set_vocabulary(files, lowered)
    if orthography.keep_case:
        files.update("tokenizer_config.json", do_lower_case=False)
    tokenizer = read_ctc_tokenizer(files)

    counts = survey_labels((clip.text for clip in corpus), _with_orthography(tokenizer, orthography, written))
    missing = Counter({letter: count for letter, count in counts.items() if letter not in tokenizer.vocabulary})
    if 2 * missing.total() > counts.total() or tokenizer.delimiter in orthography.letters:
        log.info("The labels' letters are too unlike the model's alphabet, so its head is replaced.")
        return False
    if missing:
        _extend_head(files, weights, tokenizer, sorted(missing))
    return True


def _written_characters(corpus: Corpus) -> set[str]:
    characters: set[str] = set()
    for clip in corpus:
        characters.update(unicodedata.normalize("NFC", clip.text))
    return characters


def _with_orthography(tokenizer: CharacterTokenizer, orthography: Orthography, written: set[str]) -> CharacterTokenizer:
    """The same tokenizer, made to keep what --letters and --keep-case ask for when it turns a text into a label."""
    cased = (each for each in written if orthography.keep_case and each.lower() != each.upper())
    kept = dict.fromkeys([*orthography.letters, *cased], -1)
    return CharacterTokenizer(kept | tokenizer.vocabulary, tokenizer.blank, tokenizer.delimiter)


def _extend_head(files: ModelFiles, weights: Weights, tokenizer: CharacterTokenizer, letters: list[str]) -> None:
    log.info("Adding %s to the model's alphabet: %s", plural(len(letters), "character"), " ".join(letters)[:400])
    old_size = len(weights["lm_head.weight"])
    first_id = max(old_size, max(tokenizer.vocabulary.values()) + 1)
    new_size = first_id + len(letters)
    set_vocabulary(files, tokenizer.vocabulary | {letter: at for at, letter in enumerate(letters, first_id)})
    files.update("config.json", vocab_size=new_size)
    for name in ("lm_head.weight", "lm_head.bias"):
        # The mean row's score is never the highest, so the model's transcripts stay the same until it learns.
        new_rows = weights[name].mean(dim=0, keepdim=True).repeat_interleave(new_size - old_size, dim=0)
        weights[name] = torch.cat([weights[name], new_rows])


def write_new_alphabet(files: ModelFiles, corpus: Corpus, orthography: Orthography, quietly: bool = False) -> int:
    """The labels' characters become the model's alphabet. Returns its size."""
    delimiter = "▁" if "|" in orthography.letters else "|"  # "|" is a letter, a click, in some languages
    special = (*SPECIAL_TOKENS[:-1], delimiter)
    written = _written_characters(corpus) if orthography.keep_case else set()
    empty_alphabet = _with_orthography(CharacterTokenizer({delimiter: 0, "'": 1}, 0, delimiter), orthography, written)
    letters = sorted(survey_labels((clip.text for clip in corpus), empty_alphabet, quietly=quietly))
    log.info("A new alphabet of %s, from the labels: %s", plural(len(letters), "character"), "".join(letters)[:200])
    vocabulary = {token: index for index, token in enumerate([*special, *letters])}

    for stale in ("added_tokens.json", "special_tokens_map.json", "tokenizer.json"):
        files.contents.pop(stale, None)
    roles = ("pad_token", "bos_token", "eos_token", "unk_token", "word_delimiter_token")
    settings = {"tokenizer_class": "Wav2Vec2CTCTokenizer", "clean_up_tokenization_spaces": False}
    settings |= {"target_lang": alphabet_language(files), **dict(zip(roles, special, strict=True))}
    files.set("tokenizer_config.json", settings)
    set_vocabulary(files, vocabulary)
    files.update("config.json", vocab_size=len(vocabulary), pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return len(vocabulary)


def alphabet_language(files: ModelFiles) -> str | None:
    """A vocab.json may hold an alphabet for each of several languages, as MMS's does. This is the one in use."""
    return files.json("tokenizer_config.json").get("target_lang")


def set_vocabulary(files: ModelFiles, vocabulary: dict[str, int]) -> None:
    """Other languages' alphabets are left out, as their adapters are not saved."""
    language = alphabet_language(files)
    files.set("vocab.json", {language: vocabulary} if language else vocabulary)
