"""N-gram language models for shallow fusion: one over a checkpoint's own tokens, and one over words."""

import gzip
import json
import math
import mmap
import re
import shutil
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, AnyStr

from minasr.core.text import is_punctuation
from minasr.core.types import UserError, cause_of
from minasr.migrate import check_format
from minasr.utils import log, require

HEADER = "# minasr "  # starts the first line of a token model's file; JSON follows
START, END, UNKNOWN = "<s>", "</s>", "<unk>"
WORD_INSERTION_BONUS = 3.0  # offsets the cost of each word, or the search would prefer fewer and longer ones
UNKNOWN_WORD_PENALTY = -8.0  # on top of a word model's own log-probability for <unk>


# An n-gram model over a checkpoint's own tokens, as `minasr lm` writes it: ARPA, after one line of comment.


def token_name(piece: bytes) -> str:
    """A token as a word of an ARPA file, in which white space separates words."""
    text = piece.replace(b"\\", b"\\\\").decode(errors="backslashreplace").replace(" ", "▁")
    return re.sub(r"[\s\x00-\x1f]", lambda found: f"\\u{ord(found[0]):04x}", text)


def is_by_characters(pieces: Sequence[bytes]) -> bool:
    return 2 * sum(len(piece.decode(errors="replace")) > 1 for piece in pieces) < 0.2 * len(pieces)


def _lines(path: Path) -> Iterator[str]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        yield from file


def read_header(path: Path) -> dict[str, Any] | None:
    """None for any other file, such as a word model."""
    try:
        first = next(_lines(path), "")
        return check_format(dict(json.loads(first.removeprefix(HEADER))), path) if first.startswith(HEADER) else None
    except (OSError, ValueError, EOFError, TypeError):
        return None


class TokenModel:
    """An n-gram is kept as a string with one character for each token, which takes a third of a tuple's memory."""

    def __init__(self, path: Path, header: dict[str, Any], pieces: Sequence[bytes]) -> None:
        self.codes: dict[str, str] = {}  # each token's name -> its character
        self.log_probs: dict[str, float] = {}
        self.backoffs: dict[str, float] = {}
        try:
            self.weight, self.default_bonus = float(header["weight"]), float(header["bonus"])
            self.order = self._read(path)
            self.start, self.end, self.unknown = (self.codes[name] for name in (START, END, UNKNOWN))
        except (OSError, ValueError, EOFError, LookupError, TypeError) as error:
            raise UserError(f"{path} cannot be read ({cause_of(error)}). Make it again with `minasr lm`.") from None

        names = [token_name(piece) for piece in pieces]
        foreign = self.codes.keys() - {*names, START, END, UNKNOWN}
        if len(foreign) > 0.1 * len(self.codes) or header.get("characters") != is_by_characters(pieces):
            raise UserError(f"{path} was made for a model with other tokens. Make one for this model with `minasr lm`.")
        self.tokens = [self._code_of(name) for name in names]
        self.space = self.codes.get("▁") if header["characters"] else None
        self.score = lru_cache(maxsize=1 << 17)(self._score)

    def _code_of(self, name: str) -> str | None:
        """None for a token that the model does not score: a control token, or punctuation that its text lacked."""
        if name in self.codes:
            return self.codes[name]
        return None if all(map(is_punctuation, name)) and "\\" not in name else self.unknown

    def _read(self, path: Path) -> int:
        """Returns the order."""
        order, code_of, ln10 = 0, self.codes.__getitem__, math.log(10)
        listed = found = 0
        for line in _lines(path):
            if line.startswith("\\end\\"):
                if found != listed:
                    raise ValueError(f"it has {found:,} n-grams, and its header lists {listed:,}")
                return order
            if line.startswith("ngram "):
                listed += int(line.partition("=")[2])
            elif line.startswith("\\"):
                order += line.rstrip().endswith("-grams:")
            elif order and (fields := line.split()):
                found += 1
                if order == 1:
                    self.codes[fields[1]] = chr(len(self.codes))
                ngram = "".join(map(code_of, fields[1 : order + 1]))
                self.log_probs[ngram] = ln10 * float(fields[0])
                if len(fields) > order + 1:
                    self.backoffs[ngram] = ln10 * float(fields[-1])
        raise ValueError("its end is missing")

    def bonus(self, weight: float) -> float:
        """For each token. It offsets a token's mean cost under the model, so it scales with the weight."""
        return self.default_bonus * weight / self.weight if self.weight else 0.0

    def _score(self, context: str, token: str) -> tuple[str, float]:
        """The context after a token, and the token's log-probability. Where an n-gram is missing, it backs off."""
        ngram, penalty = context + token, 0.0
        while ngram not in self.log_probs:
            penalty += self.backoffs.get(ngram[:-1], 0.0)
            ngram = ngram[1:]
        return ngram[-(self.order - 1) :] if self.order > 1 else "", penalty + self.log_probs[ngram]


class TokenScorer:
    """A state is the last few tokens."""

    def __init__(self, model: TokenModel, weight: float, bonus: float) -> None:
        self.model, self.weight, self.bonus = model, weight, bonus

    def start(self) -> str:
        return self.model.start

    def extend(self, state: str, token: int) -> tuple[str, float]:
        model = self.model
        code = model.tokens[token]
        if code is None or (code == model.space and state[-1:] in (code, model.start)):  # a repeated or leading space
            return state, 0.0
        state, log_prob = model.score(state, code)
        return state, self.weight * log_prob + self.bonus

    def finish(self, state: str) -> float:
        """A clip may end where no sentence of the text does, so it may also end as a word does."""
        endings = filter(None, (self.model.end, self.model.space))
        if state[-1:] == self.model.space:
            return -self.bonus
        return self.weight * max(self.model.score(state, ending)[1] for ending in endings)


# A word n-gram model from KenLM or a like tool, as ARPA or in KenLM's binary form.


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


def begins_one_of(in_order: Sequence[AnyStr], prefix: AnyStr) -> bool:
    at = bisect_left(in_order, prefix)
    return at < len(in_order) and in_order[at].startswith(prefix)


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
        newly_unknown = not unknown and not begins_one_of(self.words.spellings, whole)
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
