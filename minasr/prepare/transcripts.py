"""A transcript as people write it, in plain text or subtitles -> the words that are meant to be spoken."""

import html
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pysubs2
import regex

from minasr.core.text import basic, is_punctuation
from minasr.core.types import UserError
from minasr.corpus.formats.textfile import numbered_lines
from minasr.corpus.normalizers import written_without_spaces

SUFFIXES = (".txt", ".srt", ".vtt")  # in order of preference
# [music], (APPLAUSE), <unk>, a time such as 00:12:31, and ♪. Other words in round brackets may well be spoken.
_TAG = r"\[[^\[\]]{0,80}\]|\(\p{Lu}[\p{Lu} ]{1,39}\)|<[^<>]{0,40}>|\b\d\d?:\d\d:\d\d(?:[.,]\d+)?\b|[♪♫]+"
_ID = r"^[\w.-]*\d[\w.-]*[|\t]"  # as in "LJ001-0002|text", if most lines have one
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
    """In a script without spaces, each grapheme counts as a word, as does a run of Latin letters and digits."""
    return regex.findall(r"(?:[\p{Latin}0-9]\p{M}*)+|\X", word) if written_without_spaces(word) else [word]


def joined(words: Iterable[WrittenWord]) -> str:
    return "".join(f" {word.text}" if word.spaced else word.text for word in words).strip()


def written_words(lines: Iterable[str]) -> tuple[list[WrittenWord], list[str]]:
    """The words, and the tags and speakers' names that were taken out."""
    lines = list(lines)
    pattern = f"{_ID}|{_TAG}" if sum(bool(regex.match(_ID, line)) for line in lines) > len(lines) / 2 else _TAG
    tags = [tag for line in lines for tag in regex.findall(pattern, line)]
    lines = [regex.sub(pattern, " ", line) for line in lines]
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
                words[-1] = words[-1]._replace(text=words[-1].text + (" " if number == 0 else "") + text)
    return [*words[:-1], words[-1]._replace(ends_line=True)] if words else []


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Of a text file, or of the cues of a subtitle file. Their times are not used, since they are often late."""
    lines = [line for _, line in numbered_lines(path, encoding)]
    kind = path.suffix.lower().lstrip(".")
    if kind not in ("srt", "vtt"):
        yield from lines
        return
    # The library takes a number at the end of a cue for the next cue's, so each is given one.
    numbered = "".join(f"{cue}\n\n{number}\n" for number, cue in enumerate(_cues(lines), 2))
    subtitles = pysubs2.SSAFile.from_string(numbered, kind)
    if not subtitles and any(line.strip() not in ("", "WEBVTT") for line in lines):
        raise UserError(f"{path} has no cues with times. Save it as SRT or WebVTT, or rename it to end in .txt.")
    texts = [list(filter(str.strip, html.unescape(cue.plaintext).splitlines())) for cue in subtitles]
    texts = [text for text in texts if text]
    # Automatic captions roll: each cue begins with the last line of the one before.
    repeats = [False, *(before[-1].strip() == text[0].strip() for before, text in pairwise(texts))]
    rolling = sum(repeats) > max(len(texts) / 2, 2)
    for text, repeat in zip(texts, repeats, strict=False):
        yield from text[1:] if rolling and repeat else text


def _cues(lines: list[str]) -> list[str]:
    """Each cue's times and text, without its name or number, or WebVTT's notes and styles."""
    blocks = [block.strip() for block in regex.split(r"\n\s*\n", "\n".join(lines))]
    cues: list[str] = []
    for block, following in pairwise([*blocks, ""]):
        is_number = block.isdigit() and regex.match(r".*-->", following)
        if "-->" in block:
            cues.append(regex.sub(r"\A.*\n(?=.*-->)", "", block))
        elif cues and not is_number and not regex.match(r"(NOTE|STYLE|REGION)\b", block):
            cues[-1] += "\n" + block  # a stray blank line came before this text
    return cues


def transcript_beside(recording: Path, language: str | None = None) -> Path | None:
    """For talk.mp4: talk.txt or talk.mp4.srt; or else talk.de.vtt, in the language asked for if there are several."""
    pattern = regex.escape(recording.stem) + rf"({regex.escape(recording.suffix)}|\.[a-z]{{2,3}}(-\w+)?)?"
    named = [path for path in sorted(recording.parent.iterdir()) if regex.fullmatch(pattern, path.stem)]
    named = [path for suffix in SUFFIXES for path in named if path.suffix.lower() == suffix]
    exact = [path for path in named if path.stem in (recording.stem, recording.name)]
    in_language = [path for path in named if path.stem.split(".")[-1].split("-")[0] == language]
    found = exact[:1] or in_language or named
    if other := next((path for path in found if path.stem != found[0].stem), None):
        raise UserError(f"{found[0]} and {other.name} could each be the transcript. Move one away, or give --language.")
    return found[0] if found else None
