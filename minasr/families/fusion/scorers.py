"""From decoding options to scorers. The core's `Scorer` is their protocol, and all that a search knows of them.

A scorer sees a token as the bytes that it adds to the text, so it serves characters and subwords alike.
"""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from minasr.core.ctc_decoding import Scorer
from minasr.core.types import UserError
from minasr.families.checkpoint import Checkpoint
from minasr.families.fusion.hotwords import HotwordScorer
from minasr.families.fusion.token_model import TokenModel, TokenScorer, read_header
from minasr.families.fusion.word_model import WordModel, WordScorer
from minasr.records import DecodeOptions

_pieces: "WeakKeyDictionary[Any, tuple[bytes, ...]]" = WeakKeyDictionary()  # by tokenizer


def pieces_of(checkpoint: Checkpoint) -> tuple[bytes, ...]:
    if checkpoint.tokenizer not in _pieces:
        _pieces[checkpoint.tokenizer] = tuple(checkpoint.family.token_bytes(checkpoint))
    return _pieces[checkpoint.tokenizer]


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
