"""Read the references and the transcripts that `minasr score` is given, and be sure which column is which."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from minasr.core.text import basic
from minasr.core.types import UserError
from minasr.corpus.audio import AUDIO_SUFFIXES
from minasr.corpus.formats.beside import with_point
from minasr.corpus.formats.columns import NO_AUDIO, ReadOptions, role_of, simplified
from minasr.corpus.formats.folders import walk
from minasr.corpus.formats.sources import FILE_READERS, open_corpus, scored_only
from minasr.corpus.formats.tables import DELIMITERS, MAX_TITLE_LINES
from minasr.corpus.formats.textfile import format_suffix, numbered_lines
from minasr.prepare.transcripts import SUBTITLES, read_lines, split_word
from minasr.records import Clip
from minasr.utils import is_stream

REFERENCE_NAMES = ("reference", "references", "ref", "refs", "truth", "groundtruth", "gold", "target", "referencetext")
HYPOTHESIS_NAMES = (
    *("hypothesis", "hypotheses", "hyp", "hyps", "prediction", "predictions", "predicted", "pred", "preds"),
    *("predtext", "predstr", "predictedtext", "predictedtranscription", "output", "asr", "asrtext", "decoded"),
)


class Texts(NamedTuple):
    clips: list[Clip]
    origin: str  # for the user: the file, and which part of it


def read_references(source: str, options: ReadOptions) -> Texts:
    clips, kind = _read(source, options, ())
    if not (columns := _text_columns(clips, options)):
        return Texts(clips, f"{source}{kind}")
    candidates = [name for name in columns if simplified(name) not in HYPOTHESIS_NAMES]
    for preferred in ([simplified(options.text_column or "")], REFERENCE_NAMES, ["text"]):
        candidates = [
            name for name in (columns if options.text_column else candidates) if simplified(name) in preferred
        ] or candidates
        if options.text_column:
            break
    return _from_column(source, clips, candidates, "references", "--text-column")


def read_hypotheses(
    source: str, options: ReadOptions, asked: str | None, references: Texts, alone: bool = False
) -> Texts:
    """`alone` says that this file gave the references too."""
    clips, kind = _read(source, replace(options, text_column=None), (simplified(asked or options.text_column or ""),))
    columns = _text_columns(clips, options, asked)
    if not columns and not alone and not asked:
        return Texts(clips, f"{source}{kind}")
    named = [name for name in columns if simplified(name) in ([simplified(asked)] if asked else HYPOTHESIS_NAMES)]
    if asked and not named:
        raise UserError(f"{source} has no column {asked!r}. Check --hypothesis-column.")
    if alone and not named:
        raise UserError(
            f"{source} has no hypothesis column. Name the transcripts to score after it, or use --hypothesis-column."
        )
    unnamed = [name for name in columns if simplified(name) not in REFERENCE_NAMES]
    texts = _from_column(source, clips, named or unnamed, "transcripts to score", "--hypothesis-column")
    if not named:
        _refuse_copy_of_references(texts, references, unnamed[0])
    return texts


def _text_columns(clips: list[Clip], options: ReadOptions, asked: str | None = None) -> list[str]:
    known = {*REFERENCE_NAMES, *HYPOTHESIS_NAMES, *(simplified(name) for name in (asked, options.text_column) if name)}
    names = dict.fromkeys(name for clip in clips for name in clip.columns or ())
    return [name for name in names if simplified(name) in known or role_of(name, ReadOptions()) == "text"]


def _from_column(source: str, clips: list[Clip], candidates: list[str], what: str, flag: str) -> Texts:
    if len(candidates) != 1:
        problem = f"{candidates} in {source} could each be" if candidates else f"{source} has no column that is clearly"
        raise UserError(f"{problem} the {what}. Pick one with {flag}.")
    (name,) = candidates
    if lacking := next((clip for clip in clips if name not in (clip.columns or {})), None):
        raise UserError(
            f'{lacking.source}, line {lacking.line}: it has no {name}, as other rows do. Write "" if it is empty.'
        )
    return Texts([clip._replace(text=(clip.columns or {})[name]) for clip in clips], f"{source}, column {name}")


def _refuse_copy_of_references(texts: Texts, references: Texts, used: str) -> None:
    """A file of results often repeats the references under `text`, and has its own under a name that says nothing."""
    known, given = ({basic(clip.text) for clip in side.clips} for side in (references, texts))
    if not (given <= known or known <= given):  # either file may have more rows
        return
    vocabulary = {word for word in _units(" ".join(known | given)) if not word.isdigit()}
    for name in texts.clips[0].columns or ():
        words = _units(" ".join((clip.columns or {}).get(name, "") for clip in texts.clips[:500]))
        if name != used and words and sum(word in vocabulary for word in words) >= 0.2 * len(words):
            raise UserError(
                f"{texts.origin} holds the references themselves. If {name!r} has the transcripts to score, use "
                f"--hypothesis-column {name}."
            )


def _units(text: str) -> list[str]:
    """Words, or the graphemes of a script without spaces."""
    return [unit for word in basic(text).split() for unit in split_word(word)]


def _read(source: str, options: ReadOptions, more_names: tuple[str, ...]) -> tuple[list[Clip], str]:
    """The rows, and words that say how a file without columns was taken."""
    path = Path(source).expanduser()
    options = replace(
        options, needs_audio=False, text_names=(*REFERENCE_NAMES, *HYPOTHESIS_NAMES, *filter(None, more_names))
    )
    if path.is_dir() and (clips := _transcript_folder(path, options)):
        return clips, ", a file for each recording"
    if path.is_file() and format_suffix(path) in SUBTITLES:
        text = " ".join(" ".join(read_lines(path, options.encoding)).split())
        return [Clip(NO_AUDIO, text, source=str(path), line=1)], ", its cues as one text"
    if (path.is_file() or is_stream(path)) and format_suffix(path) not in FILE_READERS:
        lines = [line for _, line in numbered_lines(path, options.encoding)]
        if not _is_table(lines, options):
            return _from_lines(path, lines)
    return list(open_corpus(source, "test", options)), ""


def _transcript_folder(folder: Path, options: ReadOptions) -> list[Clip]:
    """As `transcribe --out` writes it. Empty if the folder is a corpus."""
    files = walk(folder)
    kinds = {file.suffix.lower() for file in files}
    if (
        kinds & AUDIO_SUFFIXES
        or (folder / "wav.scp").exists()
        or any(file.name.endswith(".trans.txt") for file in files)
    ):
        return []
    suffix = next(
        (each for each in (with_point(options.text_suffix or ".txt"), ".json", ".srt", ".vtt") if each in kinds), None
    )
    clips = []
    for file in (file for file in files if file.suffix.lower() == suffix):
        text = " ".join(read_lines(file, options.encoding))
        if suffix == ".json":
            try:
                text = json.loads(text)["text"]
            except (ValueError, LookupError, TypeError):
                return []
        clips.append(Clip(str(file.with_suffix("")), " ".join(text.split()), source=str(file), line=1))
    return clips


def _is_table(lines: list[str], options: ReadOptions) -> bool:
    first = next(filter(str.strip, lines), "")
    if re.match(r'\s*(\[\s*)?{\s*"|\s*\[\s*$', first):
        return True
    headers = (line.split(delimiter) for line in lines[:MAX_TITLE_LINES] for delimiter in DELIMITERS)
    has_header = any(sum(bool(role_of(cell.strip(' "'), options)) for cell in cells) >= 2 for cells in headers)
    return has_header or "|" in first


def _from_lines(path: Path, lines: list[str]) -> tuple[list[Clip], str]:
    """sclite's "TEXT (ID)", Kaldi's "ID TEXT", or else one text a line."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    sclite = [(number, re.fullmatch(r"(?P<text>.*?)\s*\((?P<id>[^()\s]+)\)\s*", line)) for number, line in filled]
    # An id has a digit or an underscore, unless the file's name says that it is Kaldi's.
    pattern = r"\S+" if path.name == "text" else r"[^\t]+\.\w{3,4}(?=\t)|(?=\S*[\d_])\S+"
    kaldi = [(number, re.fullmatch(rf"\s*(?P<id>{pattern})(\s+|$)(?P<text>.*)", line)) for number, line in filled]
    for rows, kind in ((sclite, "sclite's text and id"), (kaldi, "an id and its text")):
        if rows and all(found for _, found in rows):
            clips = [
                Clip(found["id"], found["text"].strip(), source=str(path), line=number)
                for number, found in rows
                if found
            ]
            return list(scored_only(clips, str(path))) or clips, f", {kind} on each line"
    if not filled and not lines:
        raise UserError(f"{path} is empty. Check the path.")
    return [
        Clip(NO_AUDIO, line.strip(), source=str(path), line=at) for at, line in enumerate(lines, 1)
    ], ", line by line"
