"""Speech2Text's tokenizer: sentencepiece splits the text, and a separate vocabulary numbers the pieces.

Kudo and Richardson, 2018, "SentencePiece".
"""

import io
import math
import unicodedata
from collections.abc import Sequence

import sentencepiece

from minasr.types import UserError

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
