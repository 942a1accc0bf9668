"""Find a recording's transcript, and read from its plain text or subtitles the words that are meant to be spoken."""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import regex
from rapidfuzz import fuzz

from minasr.core.languages import language_code
from minasr.core.text import basic, is_punctuation
from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats import annotations
from minasr.data.formats.folders import files_named_as, folded_name, transcript_of, with_dot
from minasr.data.formats.textfile import format_suffix, numbered_lines, read_text, without_timestamps
from minasr.text.normalizers import written_without_spaces
from minasr.utils import log

SUBTITLES = (".srt", ".vtt")
SUFFIXES = (*annotations.SUFFIXES, ".txt", *SUBTITLES)  # in order of preference
DOCUMENTS = (*SUFFIXES, ".ass", ".ssa", ".sub", ".sbv", ".lrc", ".ttml", ".doc", ".docx", ".odt", ".rtf", ".md")
LISTING = ".left-out.txt"  # the ending of the file in which `prepare` says what is in no row
_UNITS = (
    "zero one two three four five six seven eight nine "
    "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = [*_UNITS.split(), *(tens + unit for tens in _TENS.split() for unit in ["", *_UNITS.split()[1:10]])]
# [music], (APPLAUSE), <unk>, a time such as 00:12:31, and ♪. Other words in round brackets may well be spoken.
_TAG = r"\[[^\[\]]{0,80}\]|\(\p{Lu}[\p{Lu} ]{1,39}\)|<[^<>]{0,40}>|\b\d\d?:\d\d:\d\d(?:[.,]\d+)?\b|[♪♫]+"
_ID = r"^[\w.-]*\d[\w.-]*[|\t]"  # as in "LJ001-0002|text", if most lines have one
# At the start of a line: a dialogue dash, ">>", or up to four words and a colon, such as "Speaker 2:".
_SPEAKER = r"^\s*(?:[-–—]\s|>>+)?\s*(?P<name>[^\s:：]{1,20}(?: [^\s:：]{1,20}){0,3} ?(?::(?=\s|$)|：))?"
_CAPITALISED = r"\p{Lu}[\w.'’-]*(?: [\p{Lu}\d][\w.'’-]*){0,2} ?[:：]"
# Editors and translation programs turn a subtitle's colons, spaces and arrows into others that look like them.
_TIME = r"(?:(\d{1,4})[:：] ?)?(\d\d?)[:：] ?(\d\d?)(?:[.,:．，：] ?(\d+))?"  # hours, minutes, seconds, fraction
_ARROW = r"[\p{Pd}−]* ?(?:[>＞→⟶]|&gt;)"
_SPACE = r"[\s\p{Cf}]*+"
_SETTINGS = r"(?:\s+[a-zA-Z][\w-]*:\S+)*"  # as in "align:start" and "X1:40"
_TIMING = regex.compile(rf"{_SPACE}(?P<start>{_TIME}){_SPACE}{_ARROW}{_SPACE}(?P<end>{_TIME}){_SETTINGS}{_SPACE}")
_WORD_TIME = re.compile(rf"<(?P<time>{_TIME})>")
# <i>, </font>, <v Anna>, a word's own time as in <00:00:01.500>, and {\an8}
_MARKUP = re.compile(r"<rt>.*?</rt>|</?[a-zA-Z][^<>]*>|<\d[\d:.,]*>|{\\[^{}]*}")


def transcripts_of(recordings: list[Path], language: str | None, suffix: str | None) -> dict[Path, Path | None]:
    """Each recording's transcript, or None if it has none. One that is in doubt is logged as an error, and left out."""
    found, strays_in = {}, cache(_stray_documents)
    for recording in recordings:
        try:
            if not recording.is_file():
                raise UserError(f"{recording} does not exist. Check the path.")
            transcript = transcript_beside(recording, language, suffix)
            if not transcript and (near := _near_match(recording, strays_in(recording.parent))):
                raise UserError(
                    f"{near.name} may be the transcript of {recording}. If it is, save it as {recording.stem}.txt, "
                    ".srt or .vtt, or name its ending with --text-suffix. If not, move it to another folder."
                )
            found[recording] = transcript
        except UserError as error:
            log.error("%s", error)
    return found


def transcript_beside(recording: Path, language: str | None = None, suffix: str | None = None) -> Path | None:
    """For talk.mp4: talk.txt, talk.mp4.srt or Zoom's talk.transcript.vtt; or else talk.de.vtt, in that language."""
    if suffix:
        return transcript_of(recording, (with_dot(suffix),))
    beside = _namesakes(recording)
    named = [(file, tags) for ending in SUFFIXES for file, tags in beside if file.suffix.lower() == ending]
    if exact := [file for wanted in ("", "transcript") for file, tags in named if tags == wanted]:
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
    if wanted and len(own := _language_of(tags)) == len(wanted) and own != wanted:  # "eng" may well mean "en"
        cure = f"Move it away, or if it holds the words that are said, give --text-suffix .{tags}{file.suffix}"
        raise UserError(f"{file} is the only transcript, and its name says that it is not in {language}. {cure}")
    return file


def _namesakes(recording: Path) -> list[tuple[Path, str]]:
    """As `files_named_as`, less prepare's own outputs. Nor is talk.part2.srt one, if talk.part2.mp4 is there."""
    beside = files_named_as(recording)
    others = tuple(f"{tags}." for file, tags in beside if tags and file.suffix.lower() in AUDIO_SUFFIXES)
    own = [(file, tags) for file, tags in beside if not f"{tags}.".startswith(others)]
    return [(file, tags) for file, tags in own if not file.name.endswith((".jsonl", ".progress", LISTING))]


def _language_of(tags: str) -> str:
    """ "en_us", "english" and "en.sdh" all give "en"."""
    return language_code(tags.partition(".")[0])


def _stray_documents(folder: Path) -> list[Path]:
    """The files that could be transcripts, and are named after no recording."""
    files = sorted(file for file in folder.iterdir() if not file.name.startswith(".") and LISTING not in file.name)
    taken = {file for each in files if each.suffix.lower() in AUDIO_SUFFIXES for file, _ in files_named_as(each)}
    return [file for file in files if file.suffix.lower() in DOCUMENTS and file not in taken]


def _near_match(recording: Path, strays: list[Path]) -> Path | None:
    """A file that someone may have meant as the transcript: any text of the same name, or a document of a like one."""
    for file, _ in _namesakes(recording):
        if file.is_file() and file.suffix.lower() not in AUDIO_SUFFIXES:
            with open(file, "rb") as opened:
                if file.suffix.lower() in DOCUMENTS or b"\0" not in opened.read(1000):  # as a picture would have
                    return file
    for file in strays:
        short, long = sorted((folded_name(recording.stem), folded_name(file.stem)), key=len)
        begins_alike = long.startswith(short) and (len(short) > 3 or not re.match("[a-z0-9]", long[len(short) :]))
        if begins_alike or fuzz.ratio(short, long) >= 80 or folded_name(file.stem).startswith("transcript"):
            return file
    return None


def read_lines(path: Path, encoding: str | None = None, tier: str | None = None) -> Iterator[str]:
    """A text file's lines; or one for each cue or interval. Subtitles' times are often late, so are not used."""
    if annotations.has_intervals(path, encoding):
        yield from (interval.text for interval in annotations.read_intervals(path, tier, encoding))
    elif format_suffix(path) in SUBTITLES:
        yield from filter(None, map("\n".join, without_rolling(cues_in(read_text(path, encoding), str(path)))))
    else:
        yield from (line for _, line in numbered_lines(path, encoding))


class Time(NamedTuple):
    seconds: float
    span: tuple[int, int]  # where it stands in the file's text, so that --retime can change it alone


class Cue(NamedTuple):
    """One subtitle of an SRT or WebVTT file."""

    times: list[Time]  # its start, its end, and those of any words inside it
    lines: list[str]  # without their markup

    @property
    def start(self) -> float:
        return self.times[0].seconds

    @property
    def end(self) -> float:
        return self.times[1].seconds


class Line(NamedTuple):
    """A line of subtitles that is not blank."""

    number: int
    offset: int  # in the file's text
    text: str
    after_blank: bool

    @property
    def is_number(self) -> bool:
        return bool(regex.fullmatch(rf"{_SPACE}\d+{_SPACE}", self.text))

    def time(self, found: Any, group: str) -> Time:
        """From a pattern's match in this line."""
        hours, minutes, seconds, fraction = re.findall(_TIME, found[group])[0]
        total = 3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction}")
        return Time(total, (self.offset + found.start(group), self.offset + found.end(group)))

    def out_of_place(self, file: str) -> UserError:
        return UserError(
            f"{file}, line {self.number}: {self.text[:80]!r} is neither a cue's text nor its times, which look like "
            "00:00:01,000 --> 00:00:02,500. Mend it, or if this is plain text, rename the file to end in .txt."
        )


def cues_in(text: str, name: str = "The subtitles") -> list[Cue]:
    """Every line is accounted for, or the file is refused. Real files have blank lines too many and too few."""
    lines, cues = _filled_lines(text), list[Cue]()
    is_vtt = bool(lines) and "WEBVTT" in lines[0].text
    block = None  # since the last blank line: a "cue", a "note", a cue's "label" alone, or None if nothing tells
    for line, following in zip(lines, [*lines[1:], None], strict=False):
        block = None if line.after_blank else block
        # Inside a cue, "10:30 -> 11:00" is text. Times with a fraction begin the next one.
        if timing := _timing(line, needs_fraction=block == "cue"):
            cues.append(Cue([line.time(timing, "start"), line.time(timing, "end")], []))
            block = "cue"
        elif is_vtt and not block and re.match(r"\W*(WEBVTT|NOTE|STYLE|REGION)\b", line.text):
            block = "note"
        elif following and _is_label(line, following, is_vtt, block == "cue", bool(cues) and not cues[-1].lines):
            block = "label"
        elif block == "label" or _is_broken_timing(line, in_text=block is not None):
            raise line.out_of_place(name)
        elif block == "note":
            continue
        elif not cues or (not following and not block and line.text.strip() == str(len(cues) + 1)):  # cut short
            raise line.out_of_place(name)
        else:
            cues[-1].times.extend(line.time(found, "time") for found in _WORD_TIME.finditer(line.text))
            plain = html.unescape(_MARKUP.sub("", line.text)).replace("\\h", " ")
            cues[-1].lines.extend(part.strip() for part in plain.split("\\N") if part.strip())
    return cues


def _filled_lines(text: str) -> list[Line]:
    lines: list[Line] = []
    for number, found in enumerate(re.finditer(r"([^\r\n]*)(?:\r{0,2}\n|\r|$)", text), 1):
        if regex.search(r"[^\s\p{Cf}\x1a]", found[1]):
            after_blank = not lines or lines[-1].number < number - 1
            lines.append(Line(number, found.start(), found[1].rstrip("\x1a"), after_blank))
    return lines


def _timing(line: Line, needs_fraction: bool) -> Any:
    found = _TIMING.fullmatch(line.text)
    has_fraction = found and re.findall(_TIME, found["end"])[0][-1]
    return found if has_fraction or not needs_fraction else None


def _is_label(line: Line, following: Line, is_vtt: bool, in_cue: bool, awaits_text: bool) -> bool:
    """Whether it is a cue's number, or in WebVTT its name."""
    if not _timing(following, needs_fraction=in_cue and not line.is_number):
        return line.is_number and line.after_blank and not following.after_blank  # so the times are damaged
    if following.after_blank:  # as in a double-spaced file; but YouTube puts a line of one space before a cue's text
        return line.is_number and line.after_blank and not (is_vtt and awaits_text)
    return line.is_number or (line.after_blank and (is_vtt or not any(map(str.isalpha, line.text))))


def _is_broken_timing(line: Line, in_text: bool) -> bool:
    """Text may well hold one exact time or an arrow, but seldom both, or one where a cue should begin."""
    plain = _MARKUP.sub("", line.text)
    signs = len(re.findall(r"\d[:：]\d\d[.,]\d{3}|-->", plain))
    return signs > 1 if in_text else bool(signs or re.fullmatch(r"(?=.*\d:)[\W\d]+", plain))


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
    unwrapped = (regex.sub(r"\n(?<=\[[^][]{0,80})(?=[^][]{0,80}])", " ", line) for line in lines)  # inside a tag
    numbered = [(number, part) for number, line in enumerate(unwrapped) for part in line.split("\n")]
    lines, tags = without_timestamps([line for _, line in numbered])
    has_ids = sum(bool(regex.match(_ID, line)) for line in lines) > len(lines) / 2
    pattern = f"{_ID}|{_TAG}" if has_ids else _TAG
    tags += [tag for line in lines for tag in regex.findall(pattern, line)]
    lines = [regex.sub(pattern, " ", line) for line in lines]
    openings = [regex.match(_SPEAKER, line) for line in lines]
    names = [opening["name"] for opening in openings if opening and opening["name"]]
    # "Note:" at the start of one line is speech. A name is in capitals, or comes again. "he said:" may come
    # again too, so a name must also be capitalised, unless most lines have one.
    is_dialogue = len(names) > len(list(filter(str.strip, lines))) / 2
    counts = Counter(name for name in names if is_dialogue or regex.fullmatch(_CAPITALISED, name))
    speakers = {name for name, count in counts.items() if name.isupper() or count > 1 or name[-2].isdigit()}

    words: list[WrittenWord] = []
    for (number, _), line, opening in zip(numbered, lines, openings, strict=True):
        assert opening is not None  # every part of the pattern is optional
        is_speech = opening["name"] and opening["name"] not in speakers
        said = _words_in(line[opening.start("name") if is_speech else opening.end() :])
        words += [word._replace(line=number) for word in said]
    return words, tags + [name for name in names if name in speakers]


def _words_in(line: str) -> list[WrittenWord]:
    """A dash, a quotation mark or the like has no sound. It stays with the word before it, or else with the first."""
    words, opening = list[WrittenWord](), ""
    for spaced_word in line.split():
        for number, part in enumerate(split_word(spaced_word)):
            key, text = key_of(part), f" {part}" if number == 0 else part
            if key:
                words.append(WrittenWord((opening + text).lstrip(), key, spaced=number == 0 or not words))
                opening = ""
            elif words:
                words[-1] = words[-1]._replace(text=words[-1].text + text)
            else:
                opening += text
    return [*words[:-1], words[-1]._replace(ends_line=True)] if words else []
