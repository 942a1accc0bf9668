"""A transcript as people write it, in plain text or subtitles -> the words that are meant to be spoken."""

import html
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pysubs2
import regex

from minasr.data.formats.textfile import numbered_lines
from minasr.text.normalizers import basic, is_punctuation, written_without_spaces
from minasr.types import UserError

SUFFIXES = (".txt", ".srt", ".vtt")  # in order of preference
# [music], (APPLAUSE), <unk>, a time such as 00:12:31, and ♪. Other words in round brackets may well be spoken.
_TAG = r"\[[^\[\]]{0,80}\]|\([^\p{Ll}()]{2,40}\)|<[^<>]{0,40}>|\b\d\d?:\d\d:\d\d(?:[.,]\d+)?\b|[♪♫]+"
# At the start of a line: a dialogue dash, ">>", or up to three capitalised words and a colon, such as "Speaker 2:".
_SPEAKER = r"^\s*(?:[-–—]\s|>>+)?\s*(?P<name>(?:\p{Lu}[\w.'’-]*)(?: [\p{Lu}\d][\w.'’-]*){0,2} ?:(?=\s|$))?"


class WrittenWord(NamedTuple):
    text: str  # as it was written, with its punctuation
    key: str  # what is compared with the recognised words
    spaced: bool = True  # whether a space comes before it
    ends_line: bool = False

    @property
    def ends_sentence(self) -> bool:
        return bool(regex.search(r"[\p{Sentence_Terminal}…][\p{P}\s]*$", self.text))

    @property
    def ends_phrase(self) -> bool:
        return self.ends_line or is_punctuation(self.text[-1])


def key_of(word: str) -> str:
    """Without case, punctuation or Latin accents, which a CTC alphabet often lacks."""
    decomposed = unicodedata.normalize("NFD", basic(word).replace(" ", ""))
    return regex.sub(r"[\u0300-\u036f]", "", decomposed)


def split_word(word: str) -> list[str]:
    """In a script without spaces, each grapheme counts as a word."""
    return regex.findall(r"\X", word) if written_without_spaces(word) else [word]


def joined(words: Iterable[WrittenWord]) -> str:
    return "".join(" " * word.spaced + word.text for word in words).strip()


def written_words(lines: Iterable[str]) -> tuple[list[WrittenWord], list[str]]:
    """The words, and the tags and speakers' names that were taken out."""
    lines = list(lines)
    tags = [tag for line in lines for tag in regex.findall(_TAG, line)]
    lines = [regex.sub(_TAG, " ", line) for line in lines]
    openings = [regex.match(_SPEAKER, line) for line in lines]
    names = [opening["name"] for opening in openings if opening and opening["name"]]
    # "Note:" at the start of one line is speech. A name is in capitals, or comes again.
    speakers = {name for name in set(names) if name.isupper() or names.count(name) > 1 or name[-2].isdigit()}

    words: list[WrittenWord] = []
    for line, opening in zip(lines, openings, strict=True):
        assert opening is not None  # every part of the pattern is optional
        is_speech = opening["name"] and opening["name"] not in speakers
        words += _words_in(line[opening.start("name") if is_speech else opening.end() :])
    return words, tags + [name for name in names if name in speakers]


def _words_in(line: str) -> list[WrittenWord]:
    words: list[WrittenWord] = []
    for spaced_word in line.split():
        for number, text in enumerate(split_word(spaced_word)):
            if key := key_of(text):
                words.append(WrittenWord(text, key, spaced=number == 0))
            elif words:  # a lone dash or the like has no sound, and stays with the word before it
                words[-1] = words[-1]._replace(text=words[-1].text + " " * (number == 0) + text)
    return [*words[:-1], words[-1]._replace(ends_line=True)] if words else []


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Of a text file, or of the cues of a subtitle file. Their times are not used, since they are often late."""
    lines = [line for _, line in numbered_lines(path, encoding)]
    kind = path.suffix.lower().lstrip(".")
    if kind not in ("srt", "vtt"):
        yield from lines
        return
    # Only blocks with times are cues; WebVTT also has notes and styles. A line above the times is the cue's name.
    blocks = regex.split(r"\n\s*\n", "\n".join(lines))
    cues = [regex.sub(r"\A.*\n(?=.*-->)", "", block.strip()) for block in blocks if "-->" in block]
    # The library takes a number at the end of a cue for the next cue's, so each is given one.
    numbered = "".join(f"{cue}\n\n{number}\n" for number, cue in enumerate(cues, 2))
    subtitles = pysubs2.SSAFile.from_string(numbered, kind)
    if not subtitles and any(line.strip() not in ("", "WEBVTT") for line in lines):
        raise UserError(f"{path} has no cues with times. Save it as SRT or WebVTT, or rename it to end in .txt.")
    for cue in subtitles:
        yield from html.unescape(cue.plaintext).splitlines()


def transcript_beside(recording: Path) -> Path | None:
    """talk.txt, talk.mp4.srt or talk.en.vtt, for talk.mp4."""
    pattern = regex.escape(recording.stem) + rf"({regex.escape(recording.suffix)}|\.[a-z]{{2,3}}(-\w+)?)?"
    named = [path for path in sorted(recording.parent.iterdir()) if regex.fullmatch(pattern, path.stem)]
    for suffix in SUFFIXES:
        found = [path for path in named if path.suffix.lower() == suffix]
        exact = [path for path in found if path.stem in (recording.stem, recording.name)]
        if len(found) > 1 and not exact:
            raise UserError(f"{found[0]} and {found[1].name} could each be the transcript. Move one away.")
        if found:
            return (exact or found)[0]
    return None
