"""The subword vocabulary of Parakeet and Granite."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from minasr.core.text import APOSTROPHES, INVISIBLE, MEANINGFUL_PUNCTUATION, CharacterMap, is_punctuation
from minasr.core.types import UserError


class SubwordTokenizer:
    """BPE pieces, in which "▁" stands for the space before a word."""

    def __init__(self, stored: dict[str, Any], blank: int) -> None:
        """`stored` is tokenizer.json."""
        from tokenizers import Tokenizer  # here, so that the core's environment can list the families

        self.blank = blank
        # Control tokens stay out of the BPE, so "<blank>" in a user's text is just text.
        self.bpe = Tokenizer.from_str(json.dumps(stored | {"added_tokens": [], "post_processor": None}))
        self.vocabulary = self.bpe.get_vocab() | {entry["content"]: entry["id"] for entry in stored["added_tokens"]}
        written = {token: index for token, index in self.vocabulary.items() if not re.fullmatch("<.+>", token)}
        self.pieces = {index: token.replace("▁", " ") for token, index in written.items()}
        self.characters = set("".join(self.pieces.values()))
        self.has_capitals = any(map(str.isupper, self.characters))
        self._folds = CharacterMap(self._fold_character)

    def _fold_character(self, character: str) -> str:
        if character in self.characters:
            return character
        if character in APOSTROPHES:
            return "'" if "'" in self.characters else ""
        if INVISIBLE.match(character):
            return ""
        if is_punctuation(character) and character not in MEANINGFUL_PUNCTUATION:
            return " "
        return character.lower()

    def fold(self, text: str) -> str:
        """The label for a text: without the capitals and the punctuation that the vocabulary lacks."""
        folded = " ".join(unicodedata.normalize("NFC", text).translate(self._folds).split())
        return re.sub(r" (?=[,.?!:](?: |$))", "", folded)  # a quotation mark before it has left a space

    def encode(self, text: str) -> list[int]:
        label = self.fold(text)
        encoding = self.bpe.encode(label)
        for token, (start, _) in zip(encoding.ids, encoding.offsets, strict=True):
            if token not in self.pieces:  # an unknown token would teach the model to write <unk>
                raise UserError(f"the character {label[start]!r} is not in the model's vocabulary")
        return encoding.ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.pieces.get(index, "") for index in ids).strip()
