"""From decoding options to scorers. The core's `Scorer` is their protocol, and all that a search knows of them.

A scorer sees a token as the bytes that it adds to the text, so it serves characters and subwords alike.
"""

import os
import string
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from minasr.core.ctc_decoding import Scorer
from minasr.core.text import is_punctuation
from minasr.core.types import UserError
from minasr.decoding.language_models import TokenModel, TokenScorer, WordModel, WordScorer, read_header
from minasr.models.checkpoint import Checkpoint
from minasr.options import DecodeOptions
from minasr.text.normalizers import written_without_spaces

MOST_REWARDED_LETTERS = 8  # of a hotword, or a long one would be written whatever is said
APOSTROPHE = ord("'")  # which does not begin a word, but may end one, as in "Ada's"

# The bytes since a match began, which are a node of the trie; or None in the middle of some other word.
State = bytes | None


class HotwordScorer:
    """Case does not matter. The trie is the set of all the hotwords' beginnings, so their number costs no time."""

    def __init__(self, phrases: Iterable[str], pieces: Sequence[bytes], weight: float, letters: str = "") -> None:
        """`letters` are marks that this language spells with."""
        self.pieces, self.weight, self.letters = pieces, weight, letters
        self.word_ends = frozenset((string.whitespace + string.punctuation).encode()) - set(letters.encode())
        self.separators = self.word_ends - {APOSTROPHE}
        # A capital that comes as two tokens cannot be put into lower case, so such spellings are listed too.
        phrases = map(self._with_ascii_marks, phrases)
        forms = {form for phrase in phrases for form in (phrase.lower(), phrase.capitalize(), phrase) if form}
        self.phrases = {form.encode() for form in forms}
        self.trie = {phrase[:count] for phrase in self.phrases for count in range(len(phrase) + 1)}
        # In a script without spaces, a hotword can begin and end anywhere.
        self.unspaced = {form.encode() for form in forms if written_without_spaces(form)}
        self.unspaced_starts = {phrase[0] for phrase in self.unspaced}
        self.extend = lru_cache(maxsize=1 << 16)(self._extend)

    def bonus(self, state: State) -> float:
        return self.weight * min(len((state or b"").decode(errors="ignore")), MOST_REWARDED_LETTERS)

    def start(self) -> State:
        return b""

    def finish(self, state: State) -> float:
        return self._add(state, ord("\n"))[1]

    def _extend(self, state: State, token: int) -> tuple[State, float]:
        text = self._with_ascii_marks(self.pieces[token].decode(errors="surrogateescape")).lower()
        return self._add_all(state, text.encode(errors="surrogateescape"))

    def _with_ascii_marks(self, text: str) -> str:
        """The trie takes a byte at a time, so a mark such as ¿ or । has to become one."""
        marks = {each for each in text if not each.isascii() and is_punctuation(each)} - set(self.letters)
        return text.translate({ord(mark): "'" if mark == "’" else "." for mark in marks})

    def _add_all(self, state: State, text: bytes) -> tuple[State, float]:
        total = 0.0
        for byte in text:
            state, score = self._add(state, byte)
            total += score
        return state, total

    def _add(self, state: State, byte: int) -> tuple[State, float]:
        if state is None and byte not in self.unspaced_starts:
            return b"" if byte in self.separators else None, 0.0
        state = state or b""
        longer = state + bytes([byte])
        if longer in self.trie:
            return None if longer in self.unspaced else longer, self.bonus(longer) - self.bonus(state)
        if not state or (state in self.phrases and byte in self.word_ends):
            return b"" if byte in self.separators else None, 0.0
        # The match has failed. Its first words may be a hotword themselves, and its later ones may begin another.
        whole = next((state[:at] for at in range(len(state) - 1, 0, -1) if self._is_whole(state, at)), b"")
        after, score = self._add_all(None, longer[len(whole) or 1 :])
        return after, self.bonus(whole) - self.bonus(state) + score

    def _is_whole(self, state: bytes, length: int) -> bool:
        return state[length] in self.word_ends and state[:length] in self.phrases


class OnceEach:
    """For a decoder that reads its own output, and would repeat a word for ever if every repeat were rewarded.

    A state is the trie's, and the hotwords that have been written.
    """

    def __init__(self, scorer: HotwordScorer) -> None:
        self.scorer = scorer

    def start(self) -> tuple[State, frozenset[bytes]]:
        return self.scorer.start(), frozenset()

    def extend(self, state: tuple[State, frozenset[bytes]], token: int) -> tuple[tuple[State, frozenset[bytes]], float]:
        (before, written), scorer = state, self.scorer
        after, score = scorer.extend(before, token)
        kept = score - (scorer.bonus(after) - scorer.bonus(before))  # for a hotword that this token completes
        if kept < 1e-6:
            return (after, written), score
        word = before if before in scorer.phrases else (before or b"") + scorer.pieces[token]
        return (after, written | {word}), score - kept * (word in written)

    def finish(self, state: tuple[State, frozenset[bytes]]) -> float:
        before, written = state
        return -self.scorer.bonus(before) if before in written else self.scorer.finish(before)


# From decoding options to scorers. The core's `Scorer` is their protocol, and all that a search knows of them.
#
# A scorer sees a token as the bytes that it adds to the text, so it serves characters and subwords alike.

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
