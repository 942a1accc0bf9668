"""CTC's tokenizer: one id for each character."""

import operator
import re
import unicodedata
from collections.abc import Sequence

from minasr.core.text import (
    APOSTROPHES,
    INVISIBLE,
    MEANINGFUL_PUNCTUATION,
    CharacterMap,
    is_punctuation,
    with_turkish_i,
)
from minasr.core.types import UserError

SPECIAL_TOKENS = ("<pad>", "<s>", "</s>", "<unk>", "|")
JOINERS = "\u200c\u200d"  # invisible, but part of the spelling in Persian and in Indian scripts
_NUMBER_PUNCTUATION = re.compile(r"([.,:/])(?<=\d.)(?=\d)")


class CharacterTokenizer:
    def __init__(self, vocabulary: dict[str, int], blank: int, delimiter: str = "|", lower: bool = False):
        self.vocabulary = vocabulary
        self.blank = blank  # CTC's "no character in this frame"
        self.delimiter = delimiter  # the token that stands for a space
        self.lower = lower  # write in lower case, whatever the alphabet's case
        self.tokens = {index: token for token, index in vocabulary.items()}
        self.space = vocabulary.get(delimiter, vocabulary.get(" "))
        self._ids = vocabulary if self.space is None else {**vocabulary, " ": self.space}
        if "I" in vocabulary:  # for a run that began without the dotless letter in its alphabet
            self._ids = {"ı": vocabulary["I"]} | self._ids
        letters = [token for token in vocabulary if len(token) == 1]
        self.upper_case = sum(map(str.isupper, letters)) > sum(map(str.islower, letters))
        self._folds = CharacterMap(self._fold_character)

    def _fold_character(self, character: str) -> str:
        if character.isspace() or character == self.delimiter:
            return " "
        if character in self.vocabulary:
            return character
        if character in APOSTROPHES:
            return "'" if "'" in self.vocabulary else ""
        if INVISIBLE.match(character) and character not in JOINERS:
            return ""
        if is_punctuation(character) and character not in MEANINGFUL_PUNCTUATION:
            return " "
        folded = character.upper() if self.upper_case else character.lower()
        if character in "iı" and self.upper_case:  # Turkish has both, and their capitals are İ and I
            return {"i": "İ", "ı": "I"}[character] if "İ" in self.vocabulary else {"i": "I", "ı": "ı"}[character]
        return folded if len(folded) == 1 else character  # ß stays one letter

    def fold(self, text: str) -> str:
        """The label for a text: in the alphabet's case, and without punctuation that the alphabet lacks."""
        text = unicodedata.normalize("NFC", text)
        if "İ" not in self.vocabulary:
            text = with_turkish_i(text)
        parts = _NUMBER_PUNCTUATION.split(text)  # 2.5 keeps its point
        parts[::2] = [part.translate(self._folds) for part in parts[::2]]
        return " ".join("".join(parts).split())

    def encode(self, text: str) -> list[int]:
        try:
            return list(map(self._ids.__getitem__, self.fold(text)))
        except KeyError as error:  # an unknown token would teach the model to write <unk>
            raise UserError(f"the character {error} is not in the model's alphabet") from None

    def decode(self, ids: Sequence[int]) -> str:
        """Ids to text, one for one. Merging repeats and dropping blanks is the search's job."""
        text = "".join(" " if index == self.space else self.tokens.get(index, "<unk>") for index in ids)
        return text.strip().lower() if self.lower else text.strip()


def frames_needed(label: Sequence[int]) -> int:
    """The fewest frames that CTC can align a label to. Repeats need a blank between them: HELP needs 4, HELL 5."""
    repeats = sum(map(operator.eq, label, label[1:]))
    return len(label) + repeats
