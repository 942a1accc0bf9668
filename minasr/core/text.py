"""Which characters count: what a label and a score leave out of a text."""

import re
import unicodedata
from collections.abc import Callable

APOSTROPHES = "'’"
# Unicode calls these punctuation, but they are spoken or mark a tag, so a label keeps them.
MEANINGFUL_PUNCTUATION = "%‰&#@§[]"
# Unicode's default ignorable code points: soft hyphens, direction marks, joiners and the like.
INVISIBLE = re.compile(
    "[\u00ad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f"
    "\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)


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
    if character in APOSTROPHES or INVISIBLE.match(character):
        return ""  # "don't" stays one word, where "well-known" becomes two
    return " " if is_punctuation(character) else character


_WITHOUT_PUNCTUATION = CharacterMap(_without_punctuation)


def with_turkish_i(text: str) -> str:
    """Turkish's I is the capital of ı, and İ that of i. Where either letter shows that, both become small."""
    return text.replace("I", "ı").replace("İ", "i") if "ı" in text or "İ" in text else text


def basic(text: str) -> str:
    """The normaliser for any script: NFC, case folded, punctuation removed, combining marks kept."""
    text = with_turkish_i(unicodedata.normalize("NFC", text))
    folded = unicodedata.normalize("NFD", text).casefold().translate(_WITHOUT_PUNCTUATION)
    folded = folded.replace("i\u0307", "i")  # as other programs put İ into lower case
    return " ".join(unicodedata.normalize("NFC", folded).split())
