"""From text files and corpora to sentences in a checkpoint's own style and tokens."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from minasr.align.transcripts import read_lines
from minasr.core.text import basic
from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats.folders import walk
from minasr.data.formats.sources import FILE_READERS, open_corpus
from minasr.data.formats.textfile import format_suffix
from minasr.files import is_stream
from minasr.models.checkpoint import Checkpoint
from minasr.options import ReadOptions
from minasr.text.labels import in_style, style_of
from minasr.utils import log


def lines_of(source: str, options: ReadOptions) -> Iterator[str]:
    """A text file has a sentence or a paragraph on each line. Of a corpus, only the labels are read."""
    path = Path(source).expanduser()
    if path.is_dir() and not is_corpus_folder(path):
        if not (files := [file for file in walk(path) if file.suffix.lower() in (".txt", ".srt", ".vtt")]):
            raise UserError(f"{path} has no text files in it, and is no corpus. Check the path.")
        return chain.from_iterable(read_lines(file, options.encoding, options.tier) for file in files)
    if (path.is_file() or is_stream(path)) and format_suffix(path) not in FILE_READERS:
        return read_lines(path, options.encoding, options.tier)
    return (clip.text for clip in open_corpus(source, "train", replace(options, needs_audio=False)))


def is_corpus_folder(folder: Path) -> bool:
    return any(
        file.suffix.lower() in {*AUDIO_SUFFIXES, *FILE_READERS} or file.name == "wav.scp" for file in walk(folder)
    )


@dataclass
class Sentences:
    """Tokenises texts, and keeps the account of them."""

    checkpoint: Checkpoint
    watched: set[str]  # normalised validation sentences, which the texts should not hold
    count: int = 0
    found: set[str] = field(default_factory=set)  # of the watched ones
    unspellable: Counter[str] = field(default_factory=Counter)  # words that the model cannot write

    def __post_init__(self) -> None:
        self._watched_by_start: dict[tuple[str, ...], list[str]] = {}
        for sentence in self.watched:
            self._watched_by_start.setdefault(tuple(sentence.split()[:3]), []).append(sentence)

    def tokens(self, source: str, options: ReadOptions) -> Iterator[list[int]]:
        lines = filter(None, (" ".join(line.split()) for line in lines_of(source, options)))
        first = list(islice(lines, 2000))
        style, letters = self.checkpoint.meta.label_style or "written", self.checkpoint.meta.orthography.letters
        restyles = self.checkpoint.family.has_own_style(self.checkpoint) and first and style_of(first, letters) != style
        if restyles:
            example = in_style(first[0], style, letters)
            log.info("%s is put into the model's style: %r -> %r", source, first[0][:60], example[:60])
        for line in chain(first, lines):
            self.count += 1
            self._watch(line)
            yield from filter(None, self._encoded(in_style(line, style, letters) if restyles else line))

    def _watch(self, line: str) -> None:
        """A line may be a paragraph, with a validation sentence inside it. A word or two is in any text."""
        words = basic(line).split() if self.watched else []
        if (text := " ".join(words)) in self.watched:
            self.found.add(text)
        for start in self._watched_by_start.keys() & zip(words, words[1:], words[2:], strict=False):
            self.found.update(each for each in self._watched_by_start[start] if f" {each} " in f" {text} ")

    def _encoded(self, line: str) -> list[list[int]]:
        """A word that the model cannot write ends a sentence, and the words after it begin another."""
        encode = self.checkpoint.tokenizer.encode
        with suppress(UserError):
            return [encode(line)]
        parts: list[list[str]] = [[]]
        for word in line.split():
            try:
                encode(word)
                parts[-1].append(word)
            except UserError:
                self.unspellable[word] += 1
                parts.append([])
        return [encode(" ".join(part)) for part in parts]
