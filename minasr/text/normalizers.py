"""Normalisers decide which differences count as errors. Both sides of a score go through the same one."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from minasr.core.text import APOSTROPHES, INVISIBLE, CharacterMap, basic, is_punctuation
from minasr.core.types import UserError

NORMALIZERS = ("basic", "whisper-english", "none")
# Scripts written without spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, and Chinese and Japanese.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u19e0-\u19ff\ua9e0-\ua9ff\uaa60-\uaa7f\u2e80-\u2fdf\u3001-\u30ff\u31f0-\u31ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff61-\uff9f\U0001aff0-\U0001b16f\U00020000-\U0003347f]"
)
_NEEDLESS_SPACE = re.compile(f"(?<={_UNSPACED.pattern}) | (?={_UNSPACED.pattern})")
# The library has these besides the rules that OpenAI published. The last turns "the cause" into "the because".
_EXTRA_RULES = (r"\bkinda\b", r"\bsorta\b", r"\bdunno\b", r"\bcause\b")


@cache
def get_normalizer(name: str) -> Callable[[str], str]:
    if name == "basic":
        return basic
    if name == "none":
        return lambda text: " ".join(text.split())
    if name == "whisper-english":
        from whisper_normalizer.english import EnglishTextNormalizer

        english = EnglishTextNormalizer()
        english.replacers = {rule: words for rule, words in english.replacers.items() if rule not in _EXTRA_RULES}

        def normalize(text: str) -> str:
            try:
                return " ".join(english(INVISIBLE.sub("", text).replace("’", "'")).split())
            except (ValueError, AssertionError):  # it fails on a number of thousands of digits, which a loop can write
                middle = text.rfind(" ", 1, len(text) // 2) + 1 or len(text) // 2
                return f"{normalize(text[:middle])} {normalize(text[middle:])}".strip()

        return normalize
    raise UserError(f"There is no normaliser {name!r}. Choose from: {', '.join(NORMALIZERS)}.")


def written_without_spaces(text: str) -> bool:
    """Whether most letters are from a script where a whole sentence counts as one word."""
    letters = "".join(filter(str.isalpha, text[:5000]))
    return 2 * len(_UNSPACED.findall(letters)) > len(letters)


def characters_of(text: str) -> str:
    """What CER counts. In a script that needs no spaces, writers put them where they like."""
    return text if text.isascii() else _NEEDLESS_SPACE.sub("", text)


def join_texts(texts: Iterable[str]) -> str:
    """Join with spaces, except between two letters of a script that has none."""
    parts: list[str] = []
    for text in filter(None, texts):
        if parts and not (written_without_spaces(parts[-1][-3:]) and written_without_spaces(text[:3])):
            parts.append(" ")
        parts.append(text)
    return "".join(parts)


@dataclass(frozen=True)
class Orthography:
    """A language's own spelling, where it differs from what labels and scores assume: --letters and --keep-case."""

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
