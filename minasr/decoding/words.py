"""From timed tokens to timed words."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import fmean
from typing import Any

from minasr.records import Word
from minasr.text.normalizers import written_without_spaces


def shifted(words: list[Word], seconds: float) -> list[Word]:
    return [replace(word, start=round(word.start + seconds, 3), end=round(word.end + seconds, 3)) for word in words]


def group_words(pieces: Sequence[str]) -> list[list[int]]:
    """The indices of each word's tokens. In a script without spaces, each token is a word."""
    words: list[list[int]] = []
    boundary = True
    for index, piece in enumerate(pieces):
        boundary |= piece[:1].isspace() or (piece[:1].isalpha() and written_without_spaces(piece[:1]))
        if piece.strip():
            if boundary:
                words.append([])
            words[-1].append(index)
            boundary = piece[-1].isspace()
    return words


def words_of(tokens: Sequence[Word]) -> list[Word]:
    """Each token comes as a `Word` whose text has any space before it. A full stop has no sound, and so no time."""
    words = []
    for group in group_words([token.text for token in tokens]):
        own = [tokens[at] for at in group]
        spoken = [token for token in own if any(map(str.isalnum, token.text))] or own
        start, end = round(spoken[0].start, 3), round(max(spoken[-1].end, spoken[0].start), 3)
        words.append(Word("".join(token.text for token in own).strip(), start, end, fmean(t.confidence for t in own)))
    return words


@lru_cache(maxsize=4)
def token_texts(tokenizer: Any, count: int) -> list[str]:
    """What each token adds to a text. Decoding drops a space at either end, so each is put between two others."""
    letter = next((token for token in range(count) if tokenizer.decode([token]).isalpha()), 0)
    before = len(tokenizer.decode([letter]))
    after = len(tokenizer.decode([letter, letter])) - before
    return [tokenizer.decode([letter, token, letter])[before : -after or None] for token in range(count)]
