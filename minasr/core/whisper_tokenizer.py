"""Whisper's tokenizer: byte-level BPE for the text, and control tokens for the prompt."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

from minasr.core.languages import TASKS, language_code
from minasr.core.types import UserError


class WhisperTokenizer:
    def __init__(self, vocabulary: dict[str, int], merges: list[tuple[str, str]], multilingual: bool) -> None:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers  # only Whisper needs this package

        # Control tokens stay out of the BPE, so "<|endoftext|>" in a user's text is just text.
        self.bpe = Tokenizer(models.BPE(vocabulary, merges))
        self.bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.bpe.decoder = decoders.ByteLevel()
        self.multilingual = multilingual
        # Ids are looked up by name, since they shift between vocabularies.
        self.control = {token[2:-2]: index for token, index in vocabulary.items() if token.startswith("<|")}
        for name in ("endoftext", "startoftranscript", "notimestamps"):
            if name not in self.control:
                raise UserError(f"The tokenizer has no <|{name}|> token. Copy the original model's tokenizer.")
        self.end, self.start = self.control["endoftext"], self.control["startoftranscript"]
        self.no_timestamps = self.control["notimestamps"]
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        # Fine-tuners add letters and words. Their ids come after the timestamps.
        is_added = (token for token, index in vocabulary.items() if index > self.end and not token.startswith("<|"))
        self.added = {vocabulary[token]: token for token in is_added}
        self.bpe.add_tokens(list(self.added.values()))
        self.languages = {code: index for code, index in self.control.items() if re.fullmatch("[a-z]{2,3}", code)}

    def encode(self, text: str) -> list[int]:
        words = " ".join(unicodedata.normalize("NFC", text).split())
        return self.bpe.encode(" " + words).ids if words else []  # Whisper writes a space before every word

    def decode(self, ids: Sequence[int]) -> str:
        text = ""
        for added, run in groupby((i for i in ids if i < self.end or i in self.added), self.added.__contains__):
            tokens = list(run)
            text += "".join(self.added[token] for token in tokens) if added else self.bpe.decode(tokens)
        return text.replace("\ufffd", "").strip()  # a token may end in the middle of a character

    def lacks(self, language: str | None) -> bool:
        """Whether this is a language that Whisper has no token for, or no language at all, such as a number."""
        return bool(language and language not in self.languages and language_code(language) not in self.languages)

    def resolve_language(self, language: str) -> str:
        code = language if language in self.languages else language_code(language)
        if not self.multilingual and code != "en":
            raise UserError(f"This Whisper knows only English, not {language!r}. Use a multilingual one.")
        if self.multilingual and code not in self.languages:
            known = " ".join(sorted(self.languages))
            raise UserError(
                f"Whisper has no language {language!r}. If it is new to Whisper, name a related one with --language. "
                f"Give its English name, or one of: {known}"
            )
        return code

    def prompt(self, language: str, task: str, timestamps: bool = False, context: Sequence[int] = ()) -> list[int]:
        """What the decoder reads before its first word, in training and in decoding alike.

        [<|startofprev|> earlier text] <|startoftranscript|> <|language|> <|task|> [<|notimestamps|>]
        """
        if task not in TASKS or (task == "translate" and not self.multilingual):
            raise UserError(f"This Whisper cannot do the task {task!r}. Use --task transcribe.")
        ids = [self.control["startofprev"], *context] if context else []
        ids.append(self.start)
        code = self.resolve_language(language)
        if self.multilingual:
            ids += [self.languages[code], self.control[task]]
        return ids if timestamps else [*ids, self.no_timestamps]
