"""Rewrite labels in a model's own style, so that fine-tuning teaches it words and not capitals.

To Whisper, "HELLO WORLD" is a string of rare tokens and "hello world" an instruction to stop punctuating.
"""

import re
import unicodedata
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from minasr.core.text import MEANINGFUL_PUNCTUATION, basic, is_punctuation

_SENTENCE_ENDS = tuple(".?!")


def foreign_style(texts: Sequence[str], letters: str = "") -> str | None:
    """How most of the labels differ from written text, or None if they don't. `letters` are no punctuation."""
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
    words = " ".join(filter(None, (_split(word, letters)[1] for word in text.split())))
    return {"upper": words.upper(), "lower": words.lower()}.get(style, words)


def _as_sentence(label: str) -> str:
    if label.lower() == label.upper():  # scripts without case have other marks, or none
        return label
    label = _capitalised(label, label)
    return label.rstrip(",;:") + "." if label[-1].isalnum() or label[-1] in ",;:" else label


def _capitalised(word: str, label: str) -> str:
    """A Latin alphabet may borrow a letter such as Greek ε, whose capital only looks like E. That one stays small."""
    is_latin = 2 * len(re.findall("[a-zA-Z]", label)) > sum(map(str.isalpha, label))
    return word if is_latin and "LATIN" not in unicodedata.name(word[0], "") else word[0].title() + word[1:]


def _split(word: str, letters: str = "") -> tuple[str, str, str]:
    """'"Well,' -> ('"', 'Well', ',')"""
    marks = "".join(mark for mark in word if is_punctuation(mark) and mark not in {*MEANINGFUL_PUNCTUATION, *letters})
    core = word.strip(marks)
    return word[: word.index(core)], core, word[word.index(core) + len(core) :]


def _words_of(transcript: str) -> list[str]:
    return [word for word in re.sub(r"(?<=\w)[-—](?=\w)", " ", transcript).split() if basic(word)]


def _partners(words: list[str], written: list[str]) -> dict[int, str]:
    """The index of a reference word -> the transcript's word that aligns with it."""
    keys = [[basic(word).replace(" ", "") for word in side] for side in (words, written)]
    partners: dict[int, str] = {}
    for edit in Levenshtein.opcodes(*keys):
        if edit.tag in ("equal", "replace"):
            partners.update(enumerate(written[edit.dest_start : edit.dest_end], edit.src_start))
    return partners


def restyle_together(references: Sequence[str], transcript: str) -> list[str]:
    """The same for clips that were transcribed as one. Each becomes a sentence, since training shuffles them."""
    words = " ".join(references).split()
    partners = _partners(words, _words_of(transcript))
    right = {index for index, partner in partners.items() if basic(partner) == basic(words[index])}
    labels, first = [], 0
    for reference in references:
        count = len(reference.split())
        own_words = []
        for index in (index for index in range(first, first + count) if index in partners):
            # Beside a misrecognised word, marks and capitals are often wrong, and would teach the model to hesitate.
            last = index == first + count - 1
            word = partners[index] if last or {index, index + 1} <= right else _split(partners[index])[1]
            after_lost_full_stop = partners.get(index - 1, "").endswith(_SENTENCE_ENDS) and index - 1 not in right
            own_words.append(word.lower() if after_lost_full_stop or index not in right else word)
        label = _as_sentence(restyle(reference, " ".join(own_words)))
        labels.append(label if basic(label) == basic(reference) else reference)
        first += count
    return labels


def restyle(reference: str, transcript: str) -> str:
    """The reference's words, with the case and punctuation of the transcript's words that align with them."""
    words = (reference.lower() if reference.isupper() else reference).split()
    written = _words_of(transcript)
    partners = _partners(words, written)

    styled: list[str] = []
    for index, word in enumerate(words):
        before, core, after = _split(partners.get(index, ""))
        opens_sentence = not styled or styled[-1].endswith(_SENTENCE_ENDS)
        if core.lower() == word.lower():
            word = core
        elif opens_sentence or core.istitle() or re.fullmatch("i('.+)?", word):
            word = _capitalised(word, reference)
        if index not in partners or basic(core) != basic(word):
            before = ""
            if len(core) > 1 and core.istitle() and len(core) < 4 and index < len(words) - 1:
                after = after.lstrip(".")  # the point of "Mr." does not belong after "mister"
        if index == len(words) - 1 and written:
            after = _split(written[-1])[2] or after
        styled.append(before + word + ("" if is_punctuation(word[-1]) else after))
    return " ".join(styled) if basic(" ".join(styled)) == basic(reference) else reference
