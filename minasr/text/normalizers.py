"""Normalisers decide which differences count as errors. Both sides of a score go through the same one."""

import unicodedata
from collections.abc import Callable, Iterable
from functools import cache

from minasr.types import UserError

NORMALIZERS = ("basic", "whisper-english", "none")
APOSTROPHES = "'’"
INVISIBLE = "\u00ad\u200b\u200e\u200f\u2060\ufeff"  # soft hyphens and direction marks, which nobody says
# Unicode calls these punctuation, but they are spoken or mark a tag, so a label keeps them.
MEANINGFUL_PUNCTUATION = "%‰&#@§[]"
# Scripts written without spaces between words, as the first word of their characters' Unicode names.
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


class CharacterMap(dict[int, str]):
    """A table for `str.translate` that is filled as characters turn up."""

    def __init__(self, rule: Callable[[str], str]) -> None:
        self.rule = rule

    def __missing__(self, code: int) -> str:
        self[code] = self.rule(chr(code))
        return self[code]


def _without_punctuation(character: str) -> str:
    if character in APOSTROPHES + INVISIBLE:
        return ""  # "don't" stays one word, where "well-known" becomes two
    return " " if is_punctuation(character) else character


_WITHOUT_PUNCTUATION = CharacterMap(_without_punctuation)


def basic(text: str) -> str:
    """Safe for any script: NFC, case folded, punctuation removed, combining marks kept."""
    folded = unicodedata.normalize("NFD", text).casefold().translate(_WITHOUT_PUNCTUATION)
    return " ".join(unicodedata.normalize("NFC", folded).split())


@cache
def get_normalizer(name: str) -> Callable[[str], str]:
    if name == "basic":
        return basic
    if name == "none":
        return lambda text: " ".join(text.split())
    if name == "whisper-english":
        from whisper_normalizer.english import EnglishTextNormalizer

        english = EnglishTextNormalizer()
        return lambda text: " ".join(english(text.replace("’", "'")).split())
    raise UserError(f"There is no normaliser {name!r}. Choose from: {', '.join(NORMALIZERS)}.")


def written_without_spaces(text: str) -> bool:
    """Whether most letters are from a script where a whole sentence counts as one word."""
    letters = [unicodedata.name(character, "") for character in text[:5000] if character.isalpha()]
    return 2 * sum(name.startswith(UNSPACED) for name in letters) > len(letters)


def join_texts(texts: Iterable[str]) -> str:
    """Join with spaces, except between two letters of a script that has none."""
    parts: list[str] = []
    for text in filter(None, texts):
        if parts and not (written_without_spaces(parts[-1][-3:]) and written_without_spaces(text[:3])):
            parts.append(" ")
        parts.append(text)
    return "".join(parts)
