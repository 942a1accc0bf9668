"""A word n-gram model from KenLM or a like tool, as ARPA or in KenLM's binary form."""

import gzip
import math
import mmap
import shutil
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from minasr.core.text import is_punctuation
from minasr.core.types import UserError
from minasr.utils import log, require

WORD_INSERTION_BONUS = 3.0  # offsets the cost of each word, or the search would prefer fewer and longer ones
UNKNOWN_WORD_PENALTY = -8.0  # on top of the model's own log-probability for <unk>


class WordModel:
    """Its words are matched as `fold` makes labels of them, and whatever their case."""

    weight = 0.5

    def __init__(self, path: Path, fold: Callable[[str], str], pieces: Sequence[bytes]) -> None:
        self.pieces = [piece.decode(errors="surrogateescape") for piece in pieces]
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
        by_priority = sorted(enumerate(words, 1), key=lambda entry: fold(entry[1]) == entry[1])
        self.ids = {fold(word).lower(): index for index, word in by_priority}
        self.spellings = sorted(self.ids)
        self.word_characters = set("".join(self.spellings))
        if changed := sum(fold(word) != word for word in words):
            log.info("Folded %d of the language model's %d words to the model's alphabet.", changed, len(words))

    def bonus(self, weight: float) -> float:
        """For each word."""
        return weight * WORD_INSERTION_BONUS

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


class WordScorer:
    """Scores each word as it ends. A state is (the model's state, the word so far, whether it is unknown)."""

    def __init__(self, words: WordModel, weight: float, bonus: float) -> None:
        self.words, self.weight, self.bonus = words, weight, bonus

    def start(self) -> Any:
        return self.words.model.start(False), "", False

    def extend(self, state: Any, token: int) -> tuple[Any, float]:
        total = 0.0
        for character in self.words.pieces[token]:
            is_mark = character not in self.words.word_characters and character != "'" and is_punctuation(character)
            state, score = self._end_word(state) if is_mark or character.isspace() else self._add(state, character)
            total += score
        return state, total

    def _add(self, state: Any, character: str) -> tuple[Any, float]:
        context, letters, unknown = state
        # A token can hold some of a character's bytes, which become that character once the rest have come.
        letters = (letters + character).encode(errors="surrogateescape").decode(errors="surrogateescape").lower()
        whole = letters.encode(errors="ignore").decode()
        # Charge for an unknown word as soon as it is certain, so that it does not crowd the beam.
        newly_unknown = not unknown and not self.words.is_word_prefix(whole)
        return (context, letters, unknown or newly_unknown), self.weight * UNKNOWN_WORD_PENALTY * newly_unknown

    def _end_word(self, state: Any) -> tuple[Any, float]:
        context, letters, unknown = state
        if not letters:
            return state, 0.0
        index = self.words.ids.get(letters, 0)
        context, log10 = self.words.model.score(context, index)
        penalty = UNKNOWN_WORD_PENALTY if index == 0 and not unknown else 0.0
        return (context, "", False), self.weight * (log10 * math.log(10) + penalty) + self.bonus

    def finish(self, state: Any) -> float:
        (context, _, _), score = self._end_word(state)
        return score + self.weight * self.words.model.finish(context)[1] * math.log(10)
