"""Normalisers decide which differences count as errors. Both sides of a score go through the same one."""

import unicodedata
from collections.abc import Callable, Iterable
from functools import cache

import regex

from minasr.types import UserError

NORMALIZERS = ("basic", "whisper-english", "none")
APOSTROPHES = "'’"
INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")  # soft hyphens, direction marks and joiners
# Unicode calls these punctuation, but they are spoken or mark a tag, so a label keeps them.
MEANINGFUL_PUNCTUATION = "%‰&#@§[]"
# Scripts written without spaces between words, as the first word of their characters' Unicode names.
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_UNSPACED = "[" + "".join(rf"\p{{scx={script}}}" for script in ("HAN", *UNSPACED[1:])) + "]"
_NEEDLESS_SPACE = regex.compile(f"(?<={_UNSPACED}) | (?={_UNSPACED})")
# The library has these besides the rules that OpenAI published. The last turns "the cause" into "the because".
_EXTRA_RULES = (r"\bkinda\b", r"\bsorta\b", r"\bdunno\b", r"\bcause\b")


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


def basic(text: str) -> str:
    """Safe for any script: NFC, case folded, punctuation removed, combining marks kept."""
    folded = unicodedata.normalize("NFD", text).casefold().translate(_WITHOUT_PUNCTUATION)
    folded = folded.replace("i\u0307", "i")  # Turkish İ folds to an i with a second dot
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
        english.replacers = {rule: words for rule, words in english.replacers.items() if rule not in _EXTRA_RULES}
        return lambda text: " ".join(english(INVISIBLE.sub("", text).replace("’", "'")).split())
    raise UserError(f"There is no normaliser {name!r}. Choose from: {', '.join(NORMALIZERS)}.")


def written_without_spaces(text: str) -> bool:
    """Whether most letters are from a script where a whole sentence counts as one word."""
    letters = [unicodedata.name(character, "") for character in text[:5000] if character.isalpha()]
    return 2 * sum(name.startswith(UNSPACED) for name in letters) > len(letters)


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
