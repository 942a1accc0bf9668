"""Shallow fusion: language models and hotwords, which add their scores to the model's during a search.

The core's `Scorer` is their protocol, and all that a search knows of them. A scorer sees a token as the bytes that it
adds to the text, so it serves characters and subwords alike. This file makes them from the options.
"""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from minasr.core.ctc_decoding import Scorer
from minasr.core.types import UserError
from minasr.core.whisper_tokenizer import WhisperTokenizer
from minasr.decoding.hotwords import HotwordScorer
from minasr.decoding.ngrams import TokenModel, TokenScorer, WordModel, WordScorer, read_header
from minasr.decoding.word_times import token_bytes
from minasr.models.checkpoint import Checkpoint
from minasr.options import DecodeOptions


def scorers_for(checkpoint: Checkpoint, options: DecodeOptions) -> list[Scorer]:
    scorers: list[Scorer] = []
    if options.lm:
        try:
            version = os.stat(options.lm).st_mtime_ns
        except OSError as error:
            raise UserError(f"{options.lm} cannot be read: {error.strerror}. Check --lm.") from None
        model = _language_model(options.lm, version, checkpoint.tokenizer, pieces_of(checkpoint))
        weight = model.weight if options.lm_weight is None else options.lm_weight
        bonus = model.bonus(weight) if options.lm_bonus is None else options.lm_bonus
        if not isinstance(model, TokenModel):
            scorers.append(WordScorer(model, weight, bonus))
        elif weight or bonus:  # with neither, the search is the plain one
            scorers.append(TokenScorer(model, weight, bonus))
    if options.hotwords:
        hotwords, pieces, letters = tuple(options.hotwords), pieces_of(checkpoint), checkpoint.meta.orthography.letters
        scorers.append(_hotword_scorer(hotwords, checkpoint.tokenizer, pieces, options.hotword_weight, letters))
    return scorers


@lru_cache(maxsize=1)
def _language_model(path: str, version: int, tokenizer: Any, pieces: Sequence[bytes]) -> TokenModel | WordModel:
    """`version` is only a key of the cache, so that a file which has changed is read again."""
    if header := read_header(Path(path)):
        return TokenModel(Path(path), header, pieces)
    return WordModel(Path(path), getattr(tokenizer, "fold", str), pieces)


@lru_cache(maxsize=1)
def _hotword_scorer(
    hotwords: Sequence[str], tokenizer: Any, pieces: Sequence[bytes], weight: float, letters: str
) -> HotwordScorer:
    phrases = []
    for word in hotwords:
        try:
            phrases.append(tokenizer.decode(tokenizer.encode(word)))  # as the model would write it
        except UserError as error:
            raise UserError(f"The hotword {word!r} cannot be written: {error}. Spell it out.") from None
    return HotwordScorer(phrases, pieces, weight, letters)


def pieces_of(checkpoint: Checkpoint) -> tuple[bytes, ...]:
    """What each token adds to a text, in UTF-8. Most control tokens add nothing."""
    return _pieces(checkpoint.tokenizer, checkpoint.model.config.vocab_size)


@lru_cache(maxsize=4)
def _pieces(tokenizer: Any, count: int) -> tuple[bytes, ...]:
    if isinstance(tokenizer, WhisperTokenizer):  # byte-level BPE: the vocabulary spells each byte as a printable one
        unprintable = [*range(33), *range(127, 161), 173]
        byte_of = dict(enumerate(unprintable, 256))
        names = (tokenizer.bpe.id_to_token(token) or "" for token in range(tokenizer.end))
        text = (name.translate(byte_of).encode("latin-1") for name in names)
        return *text, *(tokenizer.added.get(token, "").encode() for token in range(tokenizer.end, count))
    # A token such as <unk> counts as an unknown character. If it cost nothing, searches would pick it.
    pieces = token_bytes(tokenizer, count)
    return tuple("\ufffd".encode() if re.fullmatch(rb"<.+>|\[.+]", piece) else piece for piece in pieces)
