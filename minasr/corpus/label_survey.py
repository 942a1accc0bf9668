"""Count what a corpus's labels hold, and say what the user should know about it before training."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np

from minasr.core.text import MEANINGFUL_PUNCTUATION, basic
from minasr.utils import log, plural

_COMMON_ENGLISH = frozenset(
    re.findall(
        r"\w+",
        """the of and to a in is it you that he was for on are with as i his they be at have this from or had by but
        what we can out were all there when up your how said an she which their if will would then them so these her him
        has more could my not do me our its been who now please yes no stop go left right down off thank hello
        zero one two three four five six seven eight nine ten""",
    )
)


def _is_symbol(character: str) -> bool:
    """Numerals, symbols and tags: text whose sound cannot be told from its spelling."""
    return unicodedata.category(character)[0] in "NS" or character in MEANINGFUL_PUNCTUATION


def _character_counts(text: str) -> dict[str, int]:
    """As `Counter(text)` without the spaces, but fast enough for a million labels."""
    counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
    return {chr(code): int(counts[code]) for code in np.flatnonzero(counts) if chr(code) != " "}


def survey_labels(texts: Iterable[str], tokenizer: Any, quietly: bool = False) -> Counter[str]:
    """How often each character comes in the folded labels. Logs what folding changes, and what to spell out."""
    characters, symbol_words = Counter[str](), Counter[str]()
    changed, example = 0, None
    texts = iter(texts)
    while chunk := list(islice(texts, 1000)):
        labels = [tokenizer.fold(text) for text in chunk]
        differing = [(text[:60], label[:60]) for text, label in zip(chunk, labels, strict=True) if text != label]
        changed += len(differing)
        example = example or next(iter(differing), None)
        counts = _character_counts("".join(labels))
        characters.update(counts)
        if symbols := set(filter(_is_symbol, counts)):
            symbol_words.update(word for word in " ".join(chunk).split() if not symbols.isdisjoint(word))
    if example and not quietly:
        log.info(
            "Case and punctuation are folded to the alphabet's in %s: %r -> %r", plural(changed, "label"), *example
        )
    if symbol_words and not quietly:
        log.warning(
            "The labels hold numerals, symbols or tags in %s, such as %s. They are kept, but CTC learns sounds: "
            "spell them out as they are spoken, and remove tags.",
            plural(symbol_words.total(), "word"),
            ", ".join(f"{word!r} ({count})" for word, count in symbol_words.most_common(8)),
        )
    return characters


def survey_markup(texts: Iterable[str]) -> None:
    """An encoder-decoder can spell anything, so it would learn to write a corpus's markup as if it were said."""
    tags, numbered, total = Counter[str](), list[str](), 0
    for text in texts:
        tags.update(re.findall(r"<[^<>]{1,30}>|\[[^][]{1,30}]|\{[^{}]{1,30}}", text))
        numbered += [text[:60]] if re.match(r"\d\S*\s+(\d+\s+)?[^\d\s]", text) else []
        total += 1
    if tags:
        commonest = ", ".join(f"{tag!r} ({count})" for tag, count in tags.most_common(8))
        count = plural(tags.total(), "tag")
        log.warning(
            "The labels hold %s, such as %s. The model will learn to write them, unless you remove them.",
            count,
            commonest,
        )
    if len(numbered) > 0.8 * total:
        count = plural(len(numbered), "label")
        log.warning(
            "There are numbers at the start of %s, as in %r. Remove them, unless they are said.", count, numbered[0]
        )


def survey_folding(texts: Iterable[str], fold: Callable[[str], str]) -> None:
    """Say so if a model's vocabulary makes it drop some of the labels' punctuation."""
    differing = ((text, label) for text in texts if (label := fold(text)) != " ".join(text.split()))
    if first := next(differing, None):
        count = plural(1 + sum(1 for _ in differing), "label")
        log.info("Marks that the vocabulary lacks are left out of %s: %r -> %r", count, first[0][:60], first[1][:60])


def looks_english(texts: Iterable[str]) -> bool:
    """These words make up about half of any English text, and under a tenth of one in another language."""
    words = [word for text in texts for word in basic(text).split()]
    return sum(word in _COMMON_ENGLISH for word in words) >= 0.15 * len(words)
