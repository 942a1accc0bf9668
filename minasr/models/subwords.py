"""The subword vocabulary of Parakeet and Granite, and the base of their families."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from minasr.config import TrainConfig
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights
from minasr.core.text import APOSTROPHES, INVISIBLE, MEANINGFUL_PUNCTUATION, CharacterMap, is_punctuation
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.family import Family, Recipe, scaled_batch_seconds

BRACKETED = re.compile("<.+>")  # the name of a control token, or of a byte
UNKNOWN_MARK = "⁇"  # for <unk>, as SentencePiece writes it


class SubwordTokenizer:
    """BPE pieces, in which "▁" stands for the space before a word.

    A vocabulary with byte fallback also has the tokens <0x00> to <0xFF>, and spells any other character in UTF-8.
    """

    def __init__(self, stored: dict[str, Any], blank: int) -> None:
        """`stored` is tokenizer.json."""
        from tokenizers import Tokenizer  # here, so that the core's environment can list the families

        self.blank = blank
        # Control tokens stay out of the BPE, so "<blank>" in a user's text is just text.
        self.bpe = Tokenizer.from_str(json.dumps(stored | {"added_tokens": [], "post_processor": None}))
        self.vocabulary = self.bpe.get_vocab() | {entry["content"]: entry["id"] for entry in stored["added_tokens"]}
        self.unknown: int | None = self.vocabulary.get(stored["model"].get("unk_token"))
        self.names = {index: token for token, index in self.vocabulary.items() if _piece(token)}  # no control tokens
        if self.unknown is not None and self.unknown != blank:
            self.names[self.unknown] = UNKNOWN_MARK
        self.pieces = {index: _piece(token) for index, token in self.names.items()}  # what each adds to a text
        self.has_byte_fallback = bool(stored["model"].get("byte_fallback")) and "<0xFF>" in self.vocabulary
        self.characters = set(
            "".join(token.replace("▁", " ") for token in self.vocabulary if not BRACKETED.fullmatch(token))
        )
        self.has_capitals = any(map(str.isupper, self.characters))
        self._folds = CharacterMap(self._fold_character)

    def _fold_character(self, character: str) -> str:
        if INVISIBLE.match(character) and character not in self.characters:
            return ""
        if character in self.characters:
            return character
        if self.has_byte_fallback:
            return character if self.has_capitals else character.lower()
        if character in APOSTROPHES:
            return "'" if "'" in self.characters else ""
        if is_punctuation(character) and character not in MEANINGFUL_PUNCTUATION:
            return " "
        return character.lower()

    def fold(self, text: str) -> str:
        """The label for a text: without the capitals and the punctuation that the vocabulary lacks."""
        folded = " ".join(unicodedata.normalize("NFC", text).translate(self._folds).split())
        if self.has_byte_fallback:
            return folded
        return re.sub(r" (?=[,.?!:](?: |$))", "", folded)  # a quotation mark before it has left a space

    def normalized(self, text: str) -> str:
        """The characters that the BPE will look for, such as "fi" for the ligature "ﬁ"."""
        return self.bpe.normalizer.normalize_str(text).replace("▁", " ") if self.bpe.normalizer else text

    def encode(self, text: str) -> list[int]:
        label = self.fold(text)
        encoding = self.bpe.encode(label)
        for token, (start, _) in zip(encoding.ids, encoding.offsets, strict=True):
            if token == self.unknown or token not in self.pieces:  # it would teach the model to write <unk>
                raise UserError(f"the character {label[start]!r} is not in the model's vocabulary")
        return encoding.ids

    def decode(self, ids: Sequence[int]) -> str:
        if self.has_byte_fallback:  # the library would spoil a whole run of characters for one wrong byte
            return b"".join(self.pieces.get(index, b"") for index in ids).decode(errors="ignore").strip()
        return self.bpe.decoder.decode([self.names[index] for index in ids if index in self.names]).strip()


def read_subwords(files: ModelFiles, blank: int, outputs: int) -> SubwordTokenizer:
    """The tokenizer of a folder whose model has this many outputs."""
    with files.reading("tokenizer.json", Exception):  # the tokenizers package has no narrower type
        tokenizer = SubwordTokenizer(files.json("tokenizer.json", required=True), blank)
    files.check_vocabulary("tokenizer.json", tokenizer.vocabulary.values(), outputs)
    return tokenizer


def _piece(token: str) -> bytes:
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(byte[1])
    return b"" if BRACKETED.fullmatch(token) else token.replace("▁", " ").encode()


def as_own_folder(encoder_config: dict[str, Any], files: ModelFiles) -> ModelFiles:
    """config.json nests the encoder's settings. As a config.json of their own, they are checked like any others."""
    return ModelFiles(files.source, {"config.json": json.dumps(encoder_config).encode()})


class SubwordFamily(Family):
    """Large Conformers that were trained on much speech, with case and punctuation."""

    def build(self, files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
        checkpoint = super().build(files, weights)
        return replace(checkpoint, has_own_style=checkpoint.tokenizer.has_capitals and weights is not None)

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        """A few hours can teach only the top layers, and the others' outputs need then be computed only once."""
        sizes, hours = checkpoint.model.config.encoder, float(corpus.seconds.sum()) / 3600
        batch_seconds = scaled_batch_seconds(corpus.seconds, 32, min_clips=4)
        if checkpoint.random_weights == "all":
            lr = min(0.3 / sizes.hidden_size, 2e-3)
            return Recipe(lr, batch_seconds, epochs=25, min_steps=1500, augment=hours >= 1)
        if hours >= 20:
            return Recipe(3e-5, batch_seconds, epochs=5, min_steps=100, augment=True)
        top_quarter = max(sizes.num_hidden_layers // 4, 1)
        return Recipe(1e-4, batch_seconds, epochs=3, min_steps=60, layerdrop=0.0, train_layers=top_quarter)
