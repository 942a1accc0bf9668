"""Hotwords: a reward for each letter of a listed word, which is taken back unless the word is completed."""

import string
from collections.abc import Iterable, Sequence
from functools import lru_cache

from minasr.core.text import is_punctuation
from minasr.decoding.ngrams import begins_one_of
from minasr.text.normalizers import written_without_spaces

MAX_REWARDED_LETTERS = 8  # of a hotword, or a long one would be written whatever is said
APOSTROPHE = ord("'")  # it does not begin a word, but may end one, as in "Ada's"
# The first byte of a character in UTF-8 shows its script.
CHINESE_OR_JAPANESE = frozenset(range(0xE3, 0xEA))  # a Latin word may touch these on either side
KOREAN = frozenset(range(0xEA, 0xEE))  # whose particles follow a word with no space
LATER_BYTES = range(0x80, 0xC0)  # of any character

# The bytes since a match began, which are a node of the trie; or None in the middle of some other word.
State = bytes | None


class HotwordScorer:
    """Case does not matter. The sorted hotwords serve as a trie, so their number costs next to no time."""

    def __init__(self, phrases: Iterable[str], pieces: Sequence[bytes], weight: float, letters: str = "") -> None:
        """`letters` are marks that this language spells with."""
        self.pieces, self.weight, self.letters = pieces, weight, letters
        marks = frozenset((string.whitespace + string.punctuation).encode()) - set(letters.encode())
        self.word_ends = marks | CHINESE_OR_JAPANESE | KOREAN
        self.separators = (marks - {APOSTROPHE}) | CHINESE_OR_JAPANESE
        # A capital that comes as two tokens cannot be put into lower case, so such spellings are listed too.
        phrases = map(self._with_ascii_marks, phrases)
        forms = {form for phrase in phrases for form in (phrase.lower(), phrase.capitalize(), phrase) if form}
        self.phrases = {form.encode() for form in forms}
        self.in_order = sorted(self.phrases)
        # In a script without spaces, a hotword can begin and end anywhere.
        self.unspaced = {form.encode() for form in forms if written_without_spaces(form)}
        self.unspaced_starts = {phrase[0] for phrase in self.unspaced}
        self.extend = lru_cache(maxsize=1 << 16)(self._extend)

    def bonus(self, state: State) -> float:
        return self.weight * min(len((state or b"").decode(errors="ignore")), MAX_REWARDED_LETTERS)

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
            return self._unmatched(byte), 0.0
        state = state or b""
        longer = state + bytes([byte])
        if begins_one_of(self.in_order, longer):
            return b"" if longer in self.unspaced else longer, self.bonus(longer) - self.bonus(state)
        if not state:
            return b"" if byte in LATER_BYTES else self._unmatched(byte), 0.0
        if state in self.phrases and byte in self.word_ends:
            return self._add(None, byte)
        # The match has failed. Its first words may be a hotword themselves, and its later ones may begin another.
        whole = next((state[:at] for at in range(len(state) - 1, 0, -1) if self._is_whole(state, at)), b"")
        after, score = self._add_all(None if whole else self._unmatched(state[0]), longer[len(whole) or 1 :])
        return after, self.bonus(whole) - self.bonus(state) + score

    def _unmatched(self, byte: int) -> State:
        """The state after a byte that is in no hotword."""
        return b"" if byte in self.separators else None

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
