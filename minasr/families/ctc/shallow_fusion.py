"""Shallow fusion for the CTC beam search: scores from an n-gram language model, and from hotwords."""

import gzip
import math
import mmap
import shutil
import tempfile
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from minasr.core.ctc_decoding import Scorer
from minasr.core.ctc_tokenizer import CharacterTokenizer
from minasr.core.types import UserError
from minasr.records import DecodeOptions
from minasr.utils import log, require

WORD_INSERTION_BONUS = 3.0  # offsets the cost of each word, or the search would prefer fewer and longer ones
UNKNOWN_WORD_PENALTY = -8.0  # on top of the model's own log-probability for <unk>
LONGEST_HOTWORD_INSERTION_BONUS = 8  # characters of a hotword that earn one


def scorers_for(tokenizer: CharacterTokenizer, options: DecodeOptions) -> list[Scorer]:
    scorers: list[Scorer] = []
    if options.lm:
        scorers.append(NgramScorer(_load_ngram(options.lm, tokenizer), tokenizer, options.lm_weight))
    if options.hotwords:
        scorers.append(_hotword_scorer(tuple(options.hotwords), tokenizer, options.hotword_weight))
    return scorers


class Ngram:
    """An ARPA or KenLM file, with its words folded to a CTC alphabet."""

    def __init__(self, path: Path, tokenizer: CharacterTokenizer) -> None:
        kenlm = require("flashlight.lib.text.decoder.kenlm", "lm")
        dictionary = require("flashlight.lib.text.dictionary", "lm").Dictionary()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                if path.suffix == ".gz":
                    with gzip.open(path) as packed, open(Path(scratch, "model"), "wb") as unpacked:
                        shutil.copyfileobj(packed, unpacked)
                readable = Path(scratch, "model") if path.suffix == ".gz" else path
                words = [word for word in _ngram_vocabulary(readable) if not word.startswith("<")]
                for word in ["<unk>", *words]:
                    dictionary.add_entry(word)
                self.model = kenlm.KenLM(str(readable), dictionary)
        except (OSError, RuntimeError, ValueError, EOFError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise UserError(f"{path} cannot be read as an ARPA or KenLM model ({cause}). Check --lm.") from None
        # Where two words fold to one spelling, the one that was spelt so already wins.
        by_priority = sorted(enumerate(words, 1), key=lambda entry: tokenizer.fold(entry[1]) == entry[1])
        self.ids = {tokenizer.fold(word): index for index, word in by_priority}
        self.spellings = sorted(self.ids)
        if changed := sum(word not in self.ids for word in words):
            log.info("Folded %d of the language model's %d words to the model's alphabet.", changed, len(words))

    def is_word_prefix(self, letters: str) -> bool:
        at = bisect_left(self.spellings, letters)
        return at < len(self.spellings) and self.spellings[at].startswith(letters)


def _ngram_vocabulary(path: Path) -> list[str]:
    """The words, likeliest last where the file says."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:7] == b"mmap lm":  # KenLM's binary form ends with its words
            return data[data.rfind(b"<unk>\0") :].decode(errors="replace").strip("\0").split("\0")
        start = data.find(b"\\1-grams:")
        if start < 0:
            raise ValueError("it has no 1-grams")
        rows = [line.split() for line in data[start : data.find(b"\n\\", start)].splitlines()[1:]]
    return [row[1].decode() for row in sorted((row for row in rows if len(row) > 1), key=lambda row: float(row[0]))]


@lru_cache(maxsize=1)
def _load_ngram(path: str, tokenizer: CharacterTokenizer) -> Ngram:
    return Ngram(Path(path), tokenizer)


class NgramScorer:
    """Scores each word as it ends. A state is (the model's state, the word so far, whether it is unknown)."""

    def __init__(self, ngram: Ngram, tokenizer: CharacterTokenizer, weight: float) -> None:
        self.ngram, self.tokenizer, self.weight = ngram, tokenizer, weight

    def start(self) -> Any:
        return self.ngram.model.start(False), "", False

    def extend(self, state: Any, token: int) -> tuple[Any, float]:
        context, letters, unknown = state
        if token != self.tokenizer.space:
            letters += self.tokenizer.tokens.get(token, "<unk>")
            # Charge for an unknown word as soon as it is certain, so that it does not crowd the beam.
            newly_unknown = not unknown and not self.ngram.is_word_prefix(letters)
            return (context, letters, unknown or newly_unknown), self.weight * UNKNOWN_WORD_PENALTY * newly_unknown
        if not letters:
            return state, 0.0
        index = self.ngram.ids.get(letters, 0)
        context, log10 = self.ngram.model.score(context, index)
        penalty = UNKNOWN_WORD_PENALTY if index == 0 and not unknown else 0.0
        return (context, "", False), self.weight * (log10 * math.log(10) + WORD_INSERTION_BONUS + penalty)

    def finish(self, state: Any) -> float:
        (context, _, _), bonus = self.extend(state, self.tokenizer.space)  # type: ignore[arg-type]
        return bonus + self.weight * self.ngram.model.finish(context)[1] * math.log(10)


class HotwordScorer:
    """Rewards each letter on the way to a hotword, and takes it all back unless the word is completed.

    A state is the text since the match began, or None in the middle of some other word.
    """

    def __init__(self, hotwords: Sequence[str], tokenizer: CharacterTokenizer, weight: float) -> None:
        self.tokenizer, self.weight = tokenizer, weight
        for word in hotwords:
            try:
                tokenizer.encode(word)
            except UserError as error:
                raise UserError(f"The hotword {word!r} cannot be written: {error}. Spell it out.") from None
        self.phrases = {tokenizer.fold(word) for word in hotwords} - {""}
        self.prefixes = {phrase[:count] for phrase in self.phrases for count in range(len(phrase) + 1)}

    def bonus(self, state: str | None) -> float:
        return self.weight * min(len(state or ""), LONGEST_HOTWORD_INSERTION_BONUS)

    def start(self) -> str | None:
        return ""

    def extend(self, state: str | None, token: int) -> tuple[str | None, float]:
        letter = " " if token == self.tokenizer.space else self.tokenizer.tokens.get(token, "<unk>")
        if letter == " " and state in self.phrases:
            return "", 0.0
        if state is not None and state + letter in self.prefixes:
            return state + letter, self.bonus(state + letter) - self.bonus(state)
        return "" if letter == " " else None, -self.bonus(state)

    def finish(self, state: str | None) -> float:
        return 0.0 if state in self.phrases else -self.bonus(state)


_hotword_scorer = lru_cache(maxsize=1)(HotwordScorer)
