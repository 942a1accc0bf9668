"""Labels before training: take out their tags, rewrite them in a model's own style, and say what they hold.

Fine-tuning should teach words, and not capitals. To Whisper, "HELLO WORLD" is a string of rare tokens and
"hello world" an instruction to stop punctuating.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from rapidfuzz.distance import Levenshtein

from minasr.core.text import MEANINGFUL_PUNCTUATION, basic, is_punctuation, with_turkish_i
from minasr.utils import log, plural

_SENTENCE_ENDS = tuple(".?!")
_COMMON_ENGLISH = """the of and to a in is it you that he was for on are with as i his they be at have this from or had
by but what we can out were all there when up your how said an she which their if will would then them so these her him
has more could my not do me our its been who now please yes no stop go left right down off thank hello
zero one two three four five six seven eight nine ten"""
_COMMON_WORDS = frozenset(_COMMON_ENGLISH.split())
_BRACKETS = {"<": ">", "[": "]", "{": "}", "(": ")", "（": "）", "【": "】", "［": "］"}
_BRACKETED = re.compile(" ?(" + "|".join(rf"\{a}[^\{a}\{b}]{{1,40}}\{b}" for a, b in _BRACKETS.items()) + ")")
# How transcribers' words for a sound, or for speech that they could not make out, begin.
_SOUNDS = """applau beep breath cheer chuckl clap cough crosstalk exhal gasp giggl groan inaudib indistin inhal laugh
lipsmack musi nois overlap pause sigh silen sneez sniff speech static throat unclear unintellig yawn
bruit geräusch lach rire risa ruido musí músi смех шум музык 笑 音楽 音乐 噪 拍手 掌声"""


def without_tags(text: str) -> str:
    """A text without tags such as [noise], <unk> and (inaudible). Brackets that hold spoken words stay."""

    def replacement(found: re.Match) -> str:
        touches_a_word = text[found.end() : found.end() + 1].isalnum()
        return found[0] if not _is_tag(found[1]) else " " if touches_a_word else ""

    return _BRACKETED.sub(replacement, text).strip()


def count_tags(text: str) -> int:
    return sum(map(_is_tag, _BRACKETED.findall(text)))


def _is_tag(bracketed: str) -> bool:
    """A tag names a sound; or else it is a code of the corpus's own, such as <unk> or [spk], and not a name."""
    bracket, inside = bracketed[0], bracketed[1:-1]
    words = basic(inside).split()
    if _COMMON_WORDS.intersection(words) - {"no"}:
        return False
    names_a_sound = len(words) <= 3 and any(word.startswith(tuple(_SOUNDS.split())) for word in words)
    is_code = re.fullmatch(r"[/A-Za-z][\w/:-]+", inside, re.ASCII) and not inside.istitle()
    return names_a_sound or bool(is_code and bracket not in "(（")


def foreign_style(texts: Sequence[str], letters: str = "") -> str | None:
    """How most of the labels differ from written text, or None if they don't. `letters` count as letters."""
    if 2 * sum(text.isupper() for text in texts) > len(texts):
        return "all capitals"
    inside_words = "'’-[]" + letters
    punctuated = sum(any(is_punctuation(mark) and mark not in inside_words for mark in text) for text in texts)
    return "without punctuation" if 10 * punctuated < len(texts) else None


def style_of(texts: Sequence[str], letters: str = "") -> str:
    """ "upper", "lower" or "unpunctuated", if they lack punctuation; otherwise "written"."""
    if not (foreign := foreign_style(texts, letters)):
        return "written"
    return "upper" if foreign == "all capitals" else "lower" if " ".join(texts).islower() else "unpunctuated"


def in_style(text: str, style: str, letters: str = "") -> str:
    """A text with the case and punctuation of that style, as far as that can be done without its audio."""
    if style == "written":
        return _as_sentence(restyle(text, ""))
    words = " ".join(filter(None, (_split_marks(word, letters)[1] for word in text.split())))
    return {"upper": words.upper(), "lower": words.lower()}.get(style, words)


def _as_sentence(label: str) -> str:
    if label.lower() == label.upper():  # scripts without case have other marks, or none
        return label
    label = _capitalised(label, label)
    return label.rstrip(",;:") + "." if label[-1].isalnum() or label[-1] in ",;:" else label


def _capitalised(word: str, label: str) -> str:
    """A Latin alphabet may borrow a letter such as Greek ε, whose capital only looks like E. That one stays small."""
    if word[0] == "i" and ("ı" in label or "İ" in label):  # Turkish
        return "İ" + word[1:]
    is_latin = 2 * len(re.findall("[a-zA-Z]", label)) > sum(map(str.isalpha, label))
    return word if is_latin and "LATIN" not in unicodedata.name(word[0], "") else word[0].title() + word[1:]


def _split_marks(word: str, letters: str = "") -> tuple[str, str, str]:
    """'"Well,' -> ('"', 'Well', ',')"""
    marks = "".join(mark for mark in word if is_punctuation(mark) and mark not in {*MEANINGFUL_PUNCTUATION, *letters})
    core = word.strip(marks)
    return word[: word.index(core)], core, word[word.index(core) + len(core) :]


def _words_of(transcript: str) -> list[str]:
    return [word for word in re.sub(r"(?<=\w)[-—](?=\w)", " ", transcript).split() if basic(word)]


def _aligned_words(words: list[str], written: list[str]) -> dict[int, str]:
    """The index of a reference word -> the transcript's word that aligns with it."""
    keys = [[basic(word).replace(" ", "") for word in side] for side in (words, written)]
    aligned: dict[int, str] = {}
    for edit in Levenshtein.opcodes(*keys):
        if edit.tag in ("equal", "replace"):
            aligned.update(enumerate(written[edit.dest_start : edit.dest_end], edit.src_start))
    return aligned


def restyle_together(references: Sequence[str], transcript: str) -> list[str]:
    """`restyle` for clips that were transcribed as one. Each becomes a sentence, since training shuffles them."""
    words = " ".join(references).split()
    aligned = _aligned_words(words, _words_of(transcript))
    right = {index for index, partner in aligned.items() if basic(partner) == basic(words[index])}
    labels, first = [], 0
    for reference in references:
        count = len(reference.split())
        own_words = []
        for index in (index for index in range(first, first + count) if index in aligned):
            # Beside a misrecognised word, marks and capitals are often wrong, and would teach the model to hesitate.
            last = index == first + count - 1
            word = aligned[index] if last or {index, index + 1} <= right else _split_marks(aligned[index])[1]
            after_lost_full_stop = aligned.get(index - 1, "").endswith(_SENTENCE_ENDS) and index - 1 not in right
            own_words.append(word.lower() if after_lost_full_stop or index not in right else word)
        label = _as_sentence(restyle(reference, " ".join(own_words)))
        labels.append(label if basic(label) == basic(reference) else reference)
        first += count
    return labels


def restyle(reference: str, transcript: str) -> str:
    """The reference's words, with the case and punctuation of the transcript's words that align with them."""
    words = (with_turkish_i(reference).lower() if reference.isupper() else reference).split()
    written = _words_of(transcript)
    # The transcript's last mark ends the label, whichever word it follows.
    ending = _split_marks(written[-1])[2] if written else ""
    aligned = _aligned_words(words, [*written[:-1], written[-1].removesuffix(ending)] if written else [])

    styled: list[str] = []
    for index, word in enumerate(words):
        before, core, after = _split_marks(aligned.get(index, ""))
        opens_sentence = not styled or styled[-1].endswith(_SENTENCE_ENDS)
        if core.lower() == word.lower():
            word = core
        elif opens_sentence or core.istitle() or re.fullmatch("i('.+)?", word):
            word = _capitalised(word, reference)
        if index not in aligned or basic(core) != basic(word):
            before = ""
            if len(core) > 1 and core.istitle() and len(core) < 4 and index < len(words) - 1:
                after = after.lstrip(".")  # the point of "Mr." does not belong after "mister"
        if index == len(words) - 1:
            after = ending or after
        styled.append(before + word + ("" if is_punctuation(word[-1]) else after))
    return " ".join(styled) if basic(" ".join(styled)) == basic(reference) else reference


@cache
def _is_symbol(character: str) -> bool:
    """Numerals and symbols: text whose sound cannot be told from its spelling."""
    return unicodedata.category(character)[0] in "NS" or character in MEANINGFUL_PUNCTUATION


def survey_labels(texts: Iterable[str], tokenizer: Any, quietly: bool = False) -> Counter[str]:
    """How often each character comes in the labels as a CTC tokenizer spells them. Logs what to spell out."""
    characters, symbol_words = Counter[str](), Counter[str]()
    changed, example = 0, None
    for text in texts:
        label = tokenizer.fold(text)
        characters.update(label.replace(" ", ""))
        if label != text:
            changed, example = changed + 1, example or (text[:60], label[:60])
        if symbols := set(filter(_is_symbol, set(label))):
            symbol_words.update(word for word in text.split() if not symbols.isdisjoint(word))
    if example and not quietly:
        log.info("Case and punctuation are fitted to the alphabet in %s: %r -> %r", plural(changed, "label"), *example)
    if symbol_words and not quietly:
        log.warning(
            f"The labels hold numerals or symbols in {plural(symbol_words.total(), 'word')}, such as "
            f"{commonest(symbol_words)}. They are kept, but CTC learns sounds: spell them out."
        )
    return characters


def count_characters(texts: Iterable[str], normalize: Callable[[str], str]) -> tuple[Counter[str], Counter[str]]:
    """How often each character comes in the texts as they are written, and after `normalize`. Spaces do not count."""
    written, kept = Counter[str](), Counter[str]()
    for text in texts:
        written.update("".join(unicodedata.normalize("NFC", text).split()))
        kept.update("".join(normalize(text).split()))
    return written, kept


def survey_markup(texts: Iterable[str]) -> None:
    """An encoder-decoder can spell anything, so it would learn to write rows' numbers as if they were said."""
    numbered, total = list[str](), 0
    for text in texts:
        numbered += [text[:60]] if re.match(r"\d\S*\s+(\d+\s+)?[^\d\s]", text) else []
        total += 1
    if len(numbered) > 0.8 * total:
        count = plural(len(numbered), "label")
        log.warning("There are numbers at the start of %s, as in %r. Remove any that are not said.", count, numbered[0])


def survey_folding(texts: Iterable[str], fold: Callable[[str], str]) -> None:
    """Say so if a model's vocabulary makes it drop some of the labels' punctuation."""
    differing = ((text, label) for text in texts if (label := fold(text)) != " ".join(text.split()))
    if first := next(differing, None):
        count = plural(1 + sum(1 for _ in differing), "label")
        log.info("Marks that the vocabulary lacks are left out of %s: %r -> %r", count, first[0][:60], first[1][:60])


def commonest(counts: Counter[str]) -> str:
    """For a message: the eight commonest, each with its count."""
    return ", ".join(f"{word!r} ({count})" for word, count in counts.most_common(8))


def looks_english(texts: Iterable[str]) -> bool:
    """Its common words make up about half of any English text, and next to none of its letters are outside ASCII."""
    words = [word for text in texts for word in basic(text).split()]
    letters = [letter for word in words for letter in word if letter.isalpha()]
    is_ascii = sum(not letter.isascii() for letter in letters) <= 0.02 * len(letters)
    common = [word for word in words if word in _COMMON_WORDS]
    return is_ascii and len(common) >= 0.15 * len(words) and len(set(common)) > 1  # one may be any language's
