"""Normalisers decide which differences count as errors. Both sides of a score go through the same one."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from minasr.core.languages import language_code
from minasr.core.text import APOSTROPHES, INVISIBLE, CharacterMap, basic, is_punctuation, with_turkish_i
from minasr.core.types import UserError
from minasr.records import Clip
from minasr.text.labels import looks_english, without_tags

NORMALIZERS = ("basic", "whisper-english", "none")
# Scripts written without spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, and Chinese and Japanese.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u19e0-\u19ff\ua9e0-\ua9ff\uaa60-\uaa7f\u2e80-\u2fdf\u3001-\u30ff\u31f0-\u31ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff61-\uff9f\U0001aff0-\U0001b16f\U00020000-\U0003347f]"
)
_NEEDLESS_SPACE = re.compile(f"(?<={_UNSPACED.pattern}) | (?={_UNSPACED.pattern})")
# The library has these besides the rules that OpenAI published. The last turns "the cause" into "the because".
_EXTRA_RULES = (r"\bkinda\b", r"\bsorta\b", r"\bdunno\b", r"\bcause\b")
_SIGN = r"(?<![\w%–-])[-−–](?=\.?\d)"  # as in -3, but not in 3-7 or covid-19
# The marks of a figure are hidden from the removal of punctuation as code points that Unicode keeps for such uses.
_MINUS, _POINT, _PERCENT = "\ufdd0", "\ufdd1", "\ufdd2"
_FIGURE_RULES = {
    r"(?<=\d),(?=\d{3}(?!\d))": "",  # 1,000
    _SIGN: _MINUS,
    r"(?<=\d)[.,](?=\d)|(?<![\w.])\.(?=\d)": _POINT,  # 3.7, 3,7 and .5, but not a full stop
    r"(?<=\d)\s?%": _PERCENT,
}
ENGLISH_SAMPLE = 2000  # so many clips are enough to tell a corpus's language


def default_normalizer(clips: Sequence[Clip], written: bool) -> str:
    """The normaliser for these references. `written` says whether the hypotheses are written text, as Whisper's are.

    Whisper's English normaliser reconciles "Mr." and "20" with "mister" and "twenty". Where both sides spell all their
    words out it can only do harm, since it makes one word of "one two three".
    """
    is_needed = written or is_written(clip.text for clip in clips)
    return "whisper-english" if is_needed and are_english(clips) else "basic"


def is_written(texts: Iterable[str]) -> bool:
    """Whether they have figures or full stops, as opposed to spoken words alone."""
    return any(re.search(r"[\d.]", text) for text in texts)


def are_english(clips: Sequence[Clip]) -> bool:
    """Whether over 90% are: by the rows' languages, and by the text of each corpus's rows that name none."""
    sample = [clips[at] for at in range(0, len(clips), len(clips) // ENGLISH_SAMPLE + 1)]
    english = sum(language_code(clip.language) in ("en", "eng") for clip in sample if clip.language)
    for corpus in {clip.corpus for clip in sample}:
        unnamed = [without_tags(clip.text)[:1000] for clip in sample if clip.corpus == corpus and not clip.language]
        english += len(unnamed) * looks_english(unnamed)
    return english > 0.9 * len(sample)


def normalized(text: str, normalizer: str, orthography: "Orthography") -> str:
    """A text as it is scored."""
    normalize = orthography.normalize if normalizer == "basic" else get_normalizer(normalizer)
    if normalizer == "none":
        return normalize(text)
    brackets = {ord(mark): " " for mark in "<>[]()" if mark not in orthography.letters}
    text = without_tags(text).translate(brackets)  # Whisper's normaliser would delete the words between them
    if normalizer == "basic":
        return normalize(text)
    # It would also drop a figure's sign unless that is spelt out, and make a word of an ellipsis.
    spelt_out = re.sub(r"(?<=\d)\s?%", " percent", re.sub(_SIGN, "minus ", text))
    return " ".join(word for word in normalize(spelt_out).split() if word != ".")


@cache
def get_normalizer(name: str) -> Callable[[str], str]:
    if name == "basic":
        return Orthography().normalize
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


def scripts_of_letters(text: str) -> list[str]:
    """A letter's name in Unicode starts with its script's, as in LATIN SMALL LETTER A."""
    letters = filter(str.isalpha, unicodedata.normalize("NFKD", text))
    names = (unicodedata.name(letter, "").partition(" ")[0] for letter in letters)
    return ["CJK" if name.startswith(("HIRAGANA", "KATAKANA")) else name for name in names]  # Japanese mixes them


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
        """The basic normaliser in this spelling. A figure keeps its sign, its decimal point and its %."""
        for pattern, replacement in _FIGURE_RULES.items():
            text = re.sub(pattern, replacement, text)
        text = self._fold(text) if self else basic(text)
        return text.replace(_MINUS, "-").replace(_POINT, ".").replace(_PERCENT, "%")

    def _fold(self, text: str) -> str:
        if not self.keep_case:
            text = unicodedata.normalize("NFD", with_turkish_i(unicodedata.normalize("NFC", text))).casefold()
        return " ".join(unicodedata.normalize("NFC", text).translate(self._without_punctuation).split())

    @cached_property
    def _without_punctuation(self) -> CharacterMap:
        def rule(character: str) -> str:
            if character in self.letters:
                return character
            if character in APOSTROPHES:  # word processors turn one into the other
                return next((mark for mark in APOSTROPHES if mark in self.letters), "")
            return "" if INVISIBLE.match(character) else " " if is_punctuation(character) else character

        return CharacterMap(rule)
