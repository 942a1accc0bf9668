"""From text files and corpora to sentences in a checkpoint's own style and tokens."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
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
from minasr.records import Clip
from minasr.text.labels import in_style, style_of
from minasr.utils import log, plural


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


class Sentences:
    """The texts' sentences, as token ids. After the last, it warns of what was wrong with them."""

    def __init__(self, checkpoint: Checkpoint, sources: list[str], options: ReadOptions, valid: Iterable[Clip]) -> None:
        self.checkpoint, self.sources, self.options, self.valid = checkpoint, sources, options, valid
        self.lines_read = 0
        self.unspellable = Counter[str]()  # words that the model cannot write
        self.leaked = set[str]()  # normalised validation sentences that the texts hold
        self._valid_by_start = defaultdict[tuple[str, ...], list[str]](list)
        for sentence in {basic(clip.text) for clip in valid} - {""}:
            self._valid_by_start[tuple(sentence.split()[:3])].append(sentence)

    def __iter__(self) -> Iterator[list[int]]:
        for source in self.sources:
            yield from self._tokens(source)
        if words := self.unspellable:
            count = plural(words.total(), "word")
            commonest = ", ".join(f"{word!r} ({times})" for word, times in words.most_common(8))
            log.warning("Leaving out %s that the model cannot write, such as %s.", count, commonest)
        if leaked := [clip for clip in self.valid if basic(clip.text) in self.leaked]:
            count = plural(len(leaked), "validation sentence")
            listed = "".join(f"\n  {clip.where}: {clip.text[:100]}" for clip in leaked)
            log.warning("The text holds %s, so the gain will look larger than it is:%s", count, listed)

    def _tokens(self, source: str) -> Iterator[list[int]]:
        lines = filter(None, (" ".join(line.split()) for line in lines_of(source, self.options)))
        first = list(islice(lines, 2000))
        style, letters = self.checkpoint.meta.label_style or "written", self.checkpoint.meta.orthography.letters
        restyles = self.checkpoint.has_own_style and first and style_of(first, letters) != style
        if restyles:
            example = in_style(first[0], style, letters)
            log.info("%s is put into the model's style: %r -> %r", source, first[0][:60], example[:60])
        for line in chain(first, lines):
            self.lines_read += 1
            self._look_for_leaks(line)
            yield from filter(None, self._encoded(in_style(line, style, letters) if restyles else line))

    def _look_for_leaks(self, line: str) -> None:
        """A line may be a paragraph, with a validation sentence inside it. A word or two count only alone."""
        words = basic(line).split() if self._valid_by_start else []
        starts = {tuple(words[:3]), *zip(words, words[1:], words[2:], strict=False)}
        for start in starts & self._valid_by_start.keys():
            self.leaked.update(each for each in self._valid_by_start[start] if f" {each} " in f" {' '.join(words)} ")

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
