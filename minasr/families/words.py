"""From timed tokens to timed words."""

from collections.abc import Sequence
from dataclasses import replace

from minasr.corpus.normalizers import written_without_spaces
from minasr.records import Word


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
            boundary = False
    return words
