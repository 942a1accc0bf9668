"""Give Parakeet's vocabulary the letters and signs that a corpus's labels need. Each becomes a token of its own.

Where its pre-training texts had a character that the vocabulary lacks, such as Greek ς, the model learnt to write
<unk>. So a new token starts as <unk>, mixed with a little of a related character to tell it from the other new ones.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights
from minasr.core.types import UserError
from minasr.models.subwords import SubwordTokenizer
from minasr.utils import log, plural

RELATIVE_SHARE = 0.1
HEAD_START = 3.0  # on a new letter's logit, so that it is written in place of <unk> from the first step


def missing_characters(texts: Iterable[str], tokenizer: SubwordTokenizer) -> list[str]:
    """Those that the labels have and the vocabulary lacks. Punctuation is not among them, since `fold` drops it."""
    if tokenizer.has_byte_fallback:
        return []
    written = set[str]()
    for text in texts:
        label = tokenizer.normalized(tokenizer.fold(text))
        written.update(label, label.lower())  # restyling may take a label's capitals away
        if tokenizer.has_capitals:  # `fold` has lowered those that the vocabulary lacks
            written.update(filter(str.isupper, tokenizer.normalized(unicodedata.normalize("NFC", text))))
    return sorted(written - tokenizer.characters - {" "})


def refuse_new_script(texts: Iterable[str], missing: Sequence[str], source: str) -> None:
    """A model can learn a few letters from a small corpus, but hardly a language of which it knows nothing."""
    letters = Counter(letter for text in texts for letter in text if letter.isalpha())
    if 2 * sum(letters[each] for each in missing) > letters.total():
        raise UserError(
            f"The labels are in a script that {source} does not know, with letters such as "
            f"{' '.join(letter for letter, _ in letters.most_common(5))}. Start from --init openai/whisper-small if "
            "Whisper knows the language, or else from facebook/w2v-bert-2.0, and leave out --model."
        )


def add_tokens(files: ModelFiles, characters: Sequence[str]) -> int:
    """Returns the first new id. They follow the old pieces, and the blank stays last, as runtimes expect."""
    listed = " ".join(characters)[:400]
    log.info("Adding %s to the model's vocabulary: %s", plural(len(characters), "character"), listed)
    stored = files.json("tokenizer.json")
    first = len(stored["model"]["vocab"])

    def moved(ids: Any) -> Any:
        if isinstance(ids, list):
            return [moved(each) for each in ids]
        return ids + len(characters) if ids is not None and ids >= first else ids

    stored["model"]["vocab"] |= {character: index for index, character in enumerate(characters, first)}
    stored["added_tokens"] = [entry | {"id": moved(entry["id"])} for entry in stored["added_tokens"]]
    files.set("tokenizer.json", stored)
    files.update("tokenizer_config.json", without=("added_tokens_decoder",))  # a second copy of those ids
    files.update("config.json", vocab_size=files.json("config.json")["vocab_size"] + len(characters))
    for name in files.contents.keys() & {"config.json", "generation_config.json"}:
        ids = {key: value for key, value in files.json(name).items() if key.endswith(("_token_id", "suppress_tokens"))}
        files.update(name, (), **{key: moved(value) for key, value in ids.items()})
    return first


def add_rows(
    weights: Weights, names: Iterable[str], first: int, characters: Sequence[str], tokenizer: SubwordTokenizer
) -> None:
    """Insert the new tokens' rows into the weights of these names. `tokenizer` is the old one."""
    relatives = [tokenizer.vocabulary[_relative(character, tokenizer)] for character in characters]
    for name in names:
        old = weights[name]
        new = old[tokenizer.unknown or 0].lerp(old[relatives], RELATIVE_SHARE)
        if name.endswith("bias"):
            new += HEAD_START * torch.tensor([character.isalpha() for character in characters])
        weights[name] = torch.cat([old[:first], new, old[first:]])


def _relative(character: str, tokenizer: SubwordTokenizer) -> str:
    """The same letter without its accent, as е for ё; or else the character that is nearest to it in Unicode."""
    base = unicodedata.normalize("NFD", character)[0]
    known = sorted(tokenizer.characters & tokenizer.vocabulary.keys())
    return min(known, key=lambda each: abs(ord(each) - ord(base)))
