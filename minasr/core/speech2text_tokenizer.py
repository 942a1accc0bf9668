"""Speech2Text's tokenizer: sentencepiece splits the text, and a separate vocabulary numbers the pieces.

Kudo and Richardson, 2018, "SentencePiece".
"""

import unicodedata
from collections.abc import Sequence

import sentencepiece

from minasr.core.types import UserError

SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


class SubwordTokenizer:
    def __init__(self, model: bytes, vocabulary: dict[str, int], start: int, end: int, upper: bool = False) -> None:
        self.start, self.end = start, end
        self.splitter = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocabulary, self.upper = vocabulary, upper
        self.pieces = {index: piece for piece, index in vocabulary.items()}
        ordinary = "".join(piece for piece in vocabulary if not piece.startswith("<"))
        self.only_lower_case = ordinary.islower()
        self.only_upper_case = ordinary.isupper()

    def fold(self, text: str) -> str:
        if self.only_lower_case:
            return tidy(text.lower())
        return tidy(text.upper() if self.only_upper_case else text)

    def encode(self, text: str) -> list[int]:
        try:
            return [self.vocabulary[piece] for piece in self.splitter.encode(self.fold(text), out_type=str)]
        except KeyError as error:
            raise UserError(f"{error} is not in the model's vocabulary") from None

    def decode(self, ids: Sequence[int]) -> str:
        pieces = (self.pieces.get(index, "<unk>") for index in ids)
        kept = [piece for piece in pieces if piece not in SPECIAL_TOKENS and not piece.startswith("<lang:")]
        text = self.splitter.decode(kept).strip() if kept else ""
        return text.upper() if self.upper else text
