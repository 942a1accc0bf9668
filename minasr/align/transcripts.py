"""Find a recording's transcript, and read from its plain text or subtitles the words that are meant to be spoken."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import regex
from rapidfuzz import fuzz

from minasr.core.languages import language_code
from minasr.core.text import basic, is_punctuation
from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats import annotations
from minasr.data.formats.folders import files_named_as, folded_name, transcript_of, with_dot
from minasr.data.formats.textfile import format_suffix, numbered_lines, without_timestamps
from minasr.text.normalizers import written_without_spaces
from minasr.utils import log

SUBTITLES = (".srt", ".vtt")
SUFFIXES = (*annotations.SUFFIXES, ".txt", *SUBTITLES)  # in order of preference
DOCUMENTS = (*SUFFIXES, ".ass", ".ssa", ".sub", ".sbv", ".lrc", ".ttml", ".doc", ".docx", ".odt", ".rtf", ".md")
_UNITS = (
    "zero one two three four five six seven eight nine "
    "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = [*_UNITS.split(), *(tens + unit for tens in _TENS.split() for unit in ["", *_UNITS.split()[1:10]])]
# [music], (APPLAUSE), <unk>, a time such as 00:12:31, and ♪. Other words in round brackets may well be spoken.
_TAG = r"\[[^\[\]]{0,80}\]|\(\p{Lu}[\p{Lu} ]{1,39}\)|<[^<>]{0,40}>|\b\d\d?:\d\d:\d\d(?:[.,]\d+)?\b|[♪♫]+"
_ID = r"^[\w.-]*\d[\w.-]*[|\t]"  # as in "LJ001-0002|text", if most lines have one
# At the start of a line: a dialogue dash, ">>", or up to three capitalised words and a colon, such as "Speaker 2:".
_SPEAKER = r"^\s*(?:[-–—]\s|>>+)?\s*(?P<name>(?:\p{Lu}[\w.'’-]*)(?: [\p{Lu}\d][\w.'’-]*){0,2} ?:(?=\s|$))?"
_TIME = r"(?:\d+:)?\d\d?:\d\d?(?:[.,:]\d{1,3})?"
_TIMING = re.compile(rf"(?m)^[\ufeff \t]*({_TIME})[ \t]*-+>[ \t]*({_TIME})[^\r\n]*")
# <i>, </font>, <v Anna>, a word's own time as in <00:00:01.500>, and {\an8}
_MARKUP = re.compile(r"<rt>.*?</rt>|</?[a-zA-Z][^<>]*>|<\d[\d:.]*>|{\\[^{}]*}")


def transcripts_of(
    recordings: list[Path], language: str | None, suffix: str | None, out: Path
) -> dict[Path, Path | None]:
    """Each recording's transcript, or None. One that is missing or ambiguous is logged as an error, and left out."""
    found = {}
    for recording in recordings:
        try:
            if not recording.is_file():
                raise UserError(f"{recording} does not exist. Check the path.")
            found[recording] = transcript_beside(recording, language, suffix)
        except UserError as error:
            log.error("%s", error)

    # The model will label a recording that has none, so warn if a file nearby may have been meant as its transcript.
    without, taken = [recording for recording in found if not found[recording]], set(found.values())
    strays = {folder: _stray_documents(folder, taken) for folder in {recording.parent for recording in without}}
    for recording in without:
        is_named_as_output = recording.with_suffix("") == out.resolve().with_suffix("")
        namesakes = [] if is_named_as_output else [file for file, _ in files_named_as(recording, exactly=True)]
        near = [file for file in namesakes if file.suffix.lower() not in AUDIO_SUFFIXES]
        near += [file for file in strays[recording.parent] if _are_named_alike(recording, file)][:3]
        if near:
            names, cure = " or ".join(file.name for file in near), "Rename that, or name its ending with --text-suffix"
            log.warning("%s has no transcript, though %s is beside it. %s.", recording, names, cure)
    return found


def transcript_beside(recording: Path, language: str | None = None, suffix: str | None = None) -> Path | None:
    """For talk.mp4: talk.txt or talk.mp4.srt; or else talk.de.vtt, in the language asked for if there are several."""
    if suffix:
        return transcript_of(recording, (with_dot(suffix),))
    beside = files_named_as(recording)
    named = [(file, tags) for ending in SUFFIXES for file, tags in beside if file.suffix.lower() == ending]
    # talk.part2.srt is not this recording's if talk.part2.mp4 is there.
    others = {tags for file, tags in beside if tags and file.suffix.lower() in AUDIO_SUFFIXES}
    named = [(file, tags) for file, tags in named if not any(f"{tags}.".startswith(f"{other}.") for other in others)]
    if exact := [file for file, tags in named if not tags]:
        return exact[0]
    tagged = [(file, tags) for file, tags in named if re.fullmatch(r"[a-z]{2,3}([-_]\w+)?", _language_of(tags))]
    wanted = language and language_code(language)
    found = [(file, tags) for file, tags in tagged if _language_of(tags) == wanted] or tagged
    if not found:
        return None
    # Plain subtitles are nearer to the speech than those that describe sounds, or hold only the foreign parts.
    file, tags = min(found, key=lambda pair: pair[1].count("."))
    if other := next((other for other, own in found if _language_of(own) != _language_of(tags)), None):
        raise UserError(f"{file} and {other.name} could each be the transcript. Move one away, or give --language.")
    if wanted and _language_of(tags) != wanted:
        log.warning("%s is the only transcript, and its name says that it is not in %s.", file, language)
    return file


def _language_of(tags: str) -> str:
    """ "en_us", "english" and "en.sdh" all give "en"."""
    return language_code(tags.partition(".")[0])


def _stray_documents(folder: Path, taken: set[Path | None]) -> list[Path]:
    """The files that could be transcripts, and belong to no recording."""
    files = sorted(file for file in folder.iterdir() if not file.name.startswith(".") and file not in taken)
    recordings = {folded_name(file.stem) for file in files if file.suffix.lower() in AUDIO_SUFFIXES}
    return [file for file in files if file.suffix.lower() in DOCUMENTS and folded_name(file.stem) not in recordings]


def _are_named_alike(recording: Path, file: Path) -> bool:
    one, other = folded_name(recording.stem), folded_name(file.stem)
    return fuzz.ratio(one, other) >= 80 or one.startswith(other) or other.startswith(one)


def read_lines(path: Path, encoding: str | None = None, tier: str | None = None) -> Iterator[str]:
    """A text file's lines; or one for each cue or interval. Subtitles' times are often late, so are not used."""
    if annotations.has_intervals(path, encoding):
        yield from (interval.text for interval in annotations.read_intervals(path, tier, encoding))
        return
    lines = (line for _, line in numbered_lines(path, encoding))
    if format_suffix(path) not in SUBTITLES:
        yield from lines
        return
    text = "\n".join(lines) + "\n"
    if not (cues := cues_in(text)) and text.strip() not in ("", "WEBVTT"):
        raise UserError(f"{path} has no cues with times. Save it as SRT or WebVTT, or rename it to end in .txt.")
    yield from filter(None, map("\n".join, without_rolling(cues)))


class Cue(NamedTuple):
    """One subtitle of an SRT or WebVTT file."""

    start: float
    end: float
    lines: list[str]  # without their markup
    start_at: tuple[int, int]  # where each time stands in the file's text, so that --retime can change it alone
    end_at: tuple[int, int]


def cues_in(text: str) -> list[Cue]:
    timings = list(_TIMING.finditer(text.replace("\r", "\n")))  # which leaves every character in its place
    cues = []
    for timing, following in pairwise([*timings, None]):
        assert timing is not None
        body = text[timing.end() : following.start() if following else None]
        lines = _spoken_lines(re.split(r"\r\n|\r|\n", body)[1:], is_last=following is None)
        cues.append(Cue(_seconds(timing[1]), _seconds(timing[2]), lines, timing.span(1), timing.span(2)))
    return cues


def _spoken_lines(lines: list[str], is_last: bool) -> list[str]:
    """A cue's text, from all that follows its times: less the next cue's number or name, notes, styles and markup."""
    body = "\n".join(line.rstrip("\x1a") for line in lines)
    if not is_last:  # a name follows a blank line, and a number may follow the text at once
        body, names = re.subn(r"(\A|\n)[ \t]*\n[^\n]*\S[^\n]*\n\Z|\n[ \t]*\n\d+\s*\Z", "", body)
        body = body if names else re.sub(r"(?<=\S)[ \t]*\n\d+[ \t]*\n\Z", "", body)
    blocks = re.split(r"\n\s*\n", body)
    kept = [blocks[0], *(block for block in blocks[1:] if not re.match(r"\s*(NOTE|STYLE|REGION)\b", block))]
    plain = html.unescape(_MARKUP.sub("", "\n".join(kept))).replace("\\N", "\n").replace("\\h", " ")
    return [line.strip() for line in plain.split("\n") if line.strip()]


def _seconds(written: str) -> float:
    parts = re.split("[.,:]", written)
    has_fraction = len(parts) == 4 or not written.replace(":", "").isdigit()
    fraction = float(f"0.{parts.pop()}") if has_fraction else 0.0
    return fraction + sum(int(part) * 60**place for place, part in enumerate(reversed(parts)))


def without_rolling(cues: list[Cue]) -> list[list[str]]:
    """Each cue's new lines. Automatic captions roll: a cue begins with the last lines of the one before."""
    texts, previous = [], list[str]()
    for cue in cues:
        repeated = next((count for count in range(len(previous), 0, -1) if previous[-count:] == cue.lines[:count]), 0)
        texts.append(cue.lines[repeated:])
        previous = cue.lines or previous
    shortened = [new for new, cue in zip(texts, cues, strict=True) if len(new) < len(cue.lines)]
    rolls = len(shortened) > max(len(cues) / 2, 2) and any(shortened)
    return texts if rolls else [cue.lines for cue in cues]


class WrittenWord(NamedTuple):
    text: str  # as it was written, with its punctuation
    key: str  # what is compared with the recognised words
    spaced: bool = True  # whether a space comes before it
    ends_line: bool = False
    line: int = 0  # which line of the transcript it is in, or which cue

    @property
    def ends_sentence(self) -> bool:
        return bool(regex.search(r"[\p{Sentence_Terminal}…][\p{P}\s]*$", self.text))

    @property
    def ends_phrase(self) -> bool:
        return self.ends_line or is_punctuation(self.text[-1])


@lru_cache(maxsize=2**16)
def key_of(word: str) -> str:
    """Without case, punctuation or Latin accents, which CTC alphabets often lack. A small number is spelled out."""
    decomposed = unicodedata.normalize("NFD", basic(word).replace(" ", ""))
    if regex.fullmatch("[1-9]?[0-9]", decomposed):
        return _NUMBER_WORDS[int(decomposed)]
    return regex.sub(r"[\u0300-\u036f]", "", decomposed)


def split_word(word: str) -> list[str]:
    """In a script without spaces, each grapheme counts as a word, as does a run of Latin letters and digits."""
    return regex.findall(r"(?:[\p{Latin}0-9]\p{M}*)+|\X", word) if written_without_spaces(word) else [word]


def joined(words: Iterable[WrittenWord]) -> str:
    return "".join(f" {word.text}" if word.spaced else word.text for word in words).strip()


def written_words(lines: Iterable[str]) -> tuple[list[WrittenWord], list[str]]:
    """The words, and the tags and speakers' names that were taken out. One of the `lines` may be a cue of several."""
    numbered = [(number, part) for number, line in enumerate(lines) for part in line.split("\n")]
    lines, tags = without_timestamps([line for _, line in numbered])
    has_ids = sum(bool(regex.match(_ID, line)) for line in lines) > len(lines) / 2
    pattern = f"{_ID}|{_TAG}" if has_ids else _TAG
    tags += [tag for line in lines for tag in regex.findall(pattern, line)]
    lines = [regex.sub(pattern, " ", line) for line in lines]
    openings = [regex.match(_SPEAKER, line) for line in lines]
    names = [opening["name"] for opening in openings if opening and opening["name"]]
    # "Note:" at the start of one line is speech. A name is in capitals, or comes again.
    speakers = {name for name in set(names) if name.isupper() or names.count(name) > 1 or name[-2].isdigit()}

    words: list[WrittenWord] = []
    for (number, _), line, opening in zip(numbered, lines, openings, strict=True):
        assert opening is not None  # every part of the pattern is optional
        is_speech = opening["name"] and opening["name"] not in speakers
        said = _words_in(line[opening.start("name") if is_speech else opening.end() :])
        words += [word._replace(line=number) for word in said]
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
