"""A language's own spelling, where it differs from what labels and scores assume: `--letters` and `--keep-case`."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property

from minasr.core.text import APOSTROPHES, INVISIBLE, CharacterMap, basic, is_punctuation


@dataclass(frozen=True)
class Orthography:
    letters: str = ""  # marks that are letters here, such as an apostrophe for a glottal stop, or a colon for length
    keep_case: bool = False  # whether a capital is another letter

    def __bool__(self) -> bool:
        return bool(self.letters or self.keep_case)

    def normalize(self, text: str) -> str:
        """The basic normaliser, but for what this spelling needs."""
        if not self:
            return basic(text)
        text = unicodedata.normalize("NFC", text if self.keep_case else unicodedata.normalize("NFD", text).casefold())
        return " ".join(text.translate(self._without_punctuation).split())

    @cached_property
    def _without_punctuation(self) -> CharacterMap:
        def rule(character: str) -> str:
            if character in self.letters:
                return character
            if character in APOSTROPHES:  # word processors turn one into the other
                return next((mark for mark in APOSTROPHES if mark in self.letters), "")
            return "" if INVISIBLE.match(character) else " " if is_punctuation(character) else character

        return CharacterMap(rule)
