"""Read the references and the hypotheses that `minasr score` is given, and find which belong together."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, product
from pathlib import Path, PurePath
from typing import NamedTuple

from minasr.align.transcripts import SUBTITLES, read_lines
from minasr.core.text import basic
from minasr.core.types import UserError
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats import Unused
from minasr.data.formats.folders import walk, with_dot
from minasr.data.formats.rows import ID_NAMES, NO_AUDIO, role_of, simplified
from minasr.data.formats.sources import accounted, is_plain_text, open_corpus
from minasr.data.formats.tables import DELIMITERS, MAX_TITLE_LINES
from minasr.data.formats.textfile import format_suffix, looks_like_json, numbered_lines
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.scoring.terms import words_of
from minasr.text.normalizers import join_texts, written_without_spaces
from minasr.utils import log, plural

REFERENCE_NAMES = ("reference", "references", "ref", "refs", "truth", "groundtruth", "gold", "target", "referencetext")
HYPOTHESIS_NAMES = (
    *("hypothesis", "hypotheses", "hyp", "hyps", "prediction", "predictions", "predicted", "pred", "preds"),
    *("predtext", "predstr", "predictedtext", "predictedtranscription", "output", "asr", "asrtext", "decoded"),
)
FIGURE = r"\W?\d[\d.,:]*[^\W\d]{0,2}\W?"  # such as 20, $5, 3rd and 10:30
Key = Callable[[Clip], Hashable]  # gives the same value for a reference and its hypothesis


class Texts(NamedTuple):
    """The references, or one system's hypotheses. Each is a clip's `text`."""

    clips: list[Clip]
    origin: str  # for the user: the file, and which part of it
    source: str


def read_references(source: str, options: ReadOptions) -> Texts:
    clips, kind = _read(source, options)
    if not (columns := _text_columns(clips, options)):
        while len(clips) > 1 and clips[-1].audio == NO_AUDIO and not clips[-1].text:  # blank lines at the end
            clips.pop()
        return Texts(clips, f"{source}{kind}", source)
    candidates = [name for name in columns if simplified(name) not in HYPOTHESIS_NAMES]
    if options.text_column:
        candidates = _columns_among(columns, [simplified(options.text_column)]) or candidates
    else:
        candidates = _columns_among(candidates, REFERENCE_NAMES) or _columns_among(candidates, ["text"]) or candidates
    return _from_column(source, clips, candidates, "references", "--text-column")


def read_hypotheses(source: str | None, references: Texts, options: ReadOptions, asked: str | None) -> Texts:
    """With no `source`, they are in the references' own file. `asked` is the column that the user named."""
    alone, source = not source, source or references.source
    column = asked or options.text_column
    clips, kind = _read(source, replace(options, text_column=None), *([simplified(column)] if column else []))
    columns = _text_columns(clips, options, asked)
    if not columns and not alone and not asked:
        return Texts(clips, f"{source}{kind}", source)
    named = _columns_among(columns, [simplified(asked)] if asked else HYPOTHESIS_NAMES)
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


def _columns_among(columns: list[str], names: Collection[str]) -> list[str]:
    return [column for column in columns if simplified(column) in names]


def _text_columns(clips: list[Clip], options: ReadOptions, asked: str | None = None) -> list[str]:
    known = {*REFERENCE_NAMES, *HYPOTHESIS_NAMES, *(simplified(name) for name in (asked, options.text_column) if name)}
    cells = (pair for clip in clips for pair in (clip.columns or {}).items())
    # In `transcribe`'s JSON, "words" is a list of their times.
    names = dict.fromkeys(name for name, cell in cells if cell != "[]" and not cell.startswith("[{"))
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
    return Texts([clip._replace(text=(clip.columns or {})[name]) for clip in clips], f"{source}, column {name}", source)


def _refuse_copy_of_references(texts: Texts, references: Texts, used: str) -> None:
    """A file of results often repeats the references as `text`, and has the hypotheses under an unknown name."""
    known, given = ({basic(clip.text) for clip in side.clips} for side in (references, texts))
    if not (given <= known or known <= given):  # either file may have more rows
        return
    vocabulary = {word for word in words_of(" ".join(known | given)) if not word.isdigit()}
    for name in texts.clips[0].columns or ():
        cells = ((clip.columns or {}).get(name, "") for clip in texts.clips[:500])
        words = words_of(basic(" ".join(cell for cell in cells if not cell.startswith("[{"))))  # not timed words
        if name != used and words and sum(word in vocabulary for word in words) >= 0.2 * len(words):
            raise UserError(
                f"{texts.origin} holds the references themselves. If {name!r} has the transcripts to score, use "
                f"--hypothesis-column {name}."
            )


def _read(source: str, options: ReadOptions, *more_names: str) -> tuple[list[Clip], str]:
    """The rows; and for the log, how a file without columns was read. `more_names` are further text columns."""
    path = Path(source).expanduser()
    options = replace(options, needs_audio=False, text_names=(*REFERENCE_NAMES, *HYPOTHESIS_NAMES, *more_names))
    if path.is_dir() and (clips := _transcript_folder(path, options)):
        return clips, ", a file for each recording"
    if path.is_file() and format_suffix(path) in SUBTITLES:
        text = " ".join(" ".join(read_lines(path, options.encoding)).split())
        return [Clip(NO_AUDIO, text, source=str(path), line=1)], ", its cues as one text"
    if is_plain_text(path):
        lines = [line for _, line in numbered_lines(path, options.encoding)]
        if not _is_table(lines, options):
            return _from_lines(path, lines)
    return list(open_corpus(source, "test", options)), ""


def _transcript_folder(folder: Path, options: ReadOptions) -> list[Clip]:
    """As `transcribe --out` writes it. Empty if the folder is a corpus."""
    files = walk(folder)
    kinds = {file.suffix.lower() for file in files}
    is_kaldi_or_librispeech = (folder / "wav.scp").exists() or any(file.name.endswith(".trans.txt") for file in files)
    if kinds & AUDIO_SUFFIXES or is_kaldi_or_librispeech:
        return []
    preferred = with_dot(options.text_suffix or ".txt"), ".json", *SUBTITLES
    suffix = next((each for each in preferred if each in kinds), None)
    clips = []
    for file in (file for file in files if file.suffix.lower() == suffix):
        text = " ".join(read_lines(file, options.encoding))
        if suffix == ".json":
            try:
                text = json.loads(text)["text"]
            except (ValueError, LookupError, TypeError, RecursionError):
                return []  # it is then read as a corpus, whose reader names what is wrong
        clips.append(Clip(str(file.with_suffix("")), " ".join(text.split()), source=str(file), line=1))
    return clips


def _is_table(lines: list[str], options: ReadOptions) -> bool:
    first = next(filter(str.strip, lines), "")
    headers = (line.split(delimiter) for line in lines[:MAX_TITLE_LINES] for delimiter in DELIMITERS)
    roles = ([role_of(cell.strip(' "'), options) for cell in cells] for cells in headers)
    has_header = any("text" in own and sum(map(bool, own)) >= 2 for own in roles)
    return has_header or "|" in first or looks_like_json("\n".join(lines))


def _from_lines(path: Path, lines: list[str]) -> tuple[list[Clip], str]:
    """sclite's "TEXT (ID)", Kaldi's "ID TEXT", or else one text a line."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    sclite = [(number, re.fullmatch(r"(?P<text>.*?)\s*\((?P<id>[^()\s]+)\)\s*", line)) for number, line in filled]
    # An id has a digit or an underscore, unless the file's name says that it is Kaldi's.
    pattern = r"\S+" if path.name == "text" else r"[^\t]+\.\w{3,4}(?=\t)|(?=\S*[\d_])\S+"
    kaldi = [(number, re.fullmatch(rf"\s*(?P<id>{pattern})(\s+|$)(?P<text>.*)", line)) for number, line in filled]
    kaldi = [(number, None if found and _is_spoken(found, len(filled)) else found) for number, found in kaldi]
    for rows, kind in ((sclite, "sclite's text and id"), (kaldi, "an id and its text")):
        clips = [Clip(found["id"], found["text"].strip(), source=str(path), line=at) for at, found in rows if found]
        cure = "Give every line an id, or make the file a table"
        misfits = [Unused(f"{path}, line {at}", "it has no id, as others do", cure) for at, found in rows if not found]
        # If most lines have an id, the rest are damaged. But a number, or a word that comes again, may be speech.
        ids = {clip.audio for clip in clips if not clip.audio.isdigit()}
        if clips and (not misfits or len(ids) > len(misfits)):
            return list(accounted([*misfits, *clips])) or clips, f", {kind} on each line"
    if not lines:
        raise UserError(f"{path} is empty. Check the path.")
    clips = [Clip(NO_AUDIO, line.strip(), source=str(path), line=at) for at, line in enumerate(lines, 1)]
    return clips, ", line by line"


def _is_spoken(found: re.Match, line_count: int) -> bool:
    """What looks like an id may be a Chinese sentence that holds a digit, or a figure that opens a lone line."""
    if "_" in found["id"] or "\t" in found[0]:
        return False
    return written_without_spaces(found["id"]) or (line_count == 1 and bool(re.fullmatch(FIGURE, found["id"])))


def paired(references: list[Clip], hypotheses: list[Clip]) -> list[Clip]:
    """One hypothesis for each reference. A missing one is an error: leaving its clip out would flatter the system."""
    if _are_timed(hypotheses) and not _are_timed(references) and len(hypotheses) > len(references):
        hypotheses = _joined_by_recording(hypotheses)
    have_ids = NO_AUDIO not in (references[0].audio, hypotheses[0].audio)
    matched = _by_audio_or_id(references, hypotheses) if have_ids else _by_shared_column(references, hypotheses)
    if matched is None:
        return _in_order(references, hypotheses)
    if extra := len(hypotheses) - len(references):
        log.warning("Leaving out %s with no reference.", plural(extra, "transcript"))
    return matched


def _are_timed(clips: list[Clip]) -> bool:
    return any(clip.start or clip.end for clip in clips)


def _joined_by_recording(segments: list[Clip]) -> list[Clip]:
    """As `transcribe --format csv` writes them, a recording's segments follow each other. Each becomes one row."""
    groups = [list(group) for _, group in groupby(segments, lambda clip: (clip.audio, clip.channels, clip.embedded))]
    return [group[0]._replace(text=join_texts(clip.text for clip in group)) for group in groups]


def _by_audio_or_id(references: list[Clip], hypotheses: list[Clip]) -> list[Clip]:
    keys = [_with_times(key, references, hypotheses) for key in _keys(references, hypotheses)]
    if list(map(keys[0], references)) == list(map(keys[0], hypotheses)) and _has_audio(references):
        return hypotheses  # as eval --hypotheses writes them, even if a clip is listed twice

    # Try ever looser keys. If none fits, the error is about the one that came closest.
    missing, repeated = references, None
    for key in keys:
        by_key = {key(clip): clip for clip in hypotheses}
        unmatched = [clip for clip in references if key(clip) not in by_key]
        if twice := _first_repeat(hypotheses, key) or _first_repeat(references, key):
            repeated = repeated or (None if len(unmatched) == len(references) else twice)
        elif unmatched:
            missing = min(missing, unmatched, key=len)
        else:
            return [by_key[key(clip)] for clip in references]
    if repeated and len(missing) == len(references):
        first, second = repeated
        name = PurePath(second.audio).name
        raise UserError(f"{second.source} has {name} twice, on lines {first.line} and {second.line}. Remove one.")
    raise UserError(
        f"No single hypothesis matches {len(missing)} of {plural(len(references), 'reference')}; the first is "
        f"{missing[0].where}. Give each the same audio or id, and the same times, in both files. Its text may be empty."
    )


def _by_shared_column(references: list[Clip], hypotheses: list[Clip]) -> list[Clip] | None:
    """A column of any name is an id if it tells the rows apart in both files. One that only numbers them comes last."""
    first = references[0].columns or {}
    for name in sorted(first, key=lambda name: first[name].isdigit()):
        wanted = [(clip.columns or {}).get(name) for clip in references]
        by_value = {(clip.columns or {}).get(name): clip for clip in hypotheses}
        is_scored_text = all(value == clip.text for value, clip in by_value.items())
        are_unique = len(set(wanted)) == len(references) and len(by_value) == len(hypotheses)
        if are_unique and not is_scored_text and set(wanted) <= by_value.keys():
            log.info("Matching the rows by their column %r.", name)
            return [by_value[value] for value in wanted]
    return None


def _in_order(references: list[Clip], hypotheses: list[Clip]) -> list[Clip]:
    while len(hypotheses) > len(references) and not hypotheses[-1].text:  # blank lines at the end
        hypotheses = hypotheses[:-1]
    if len(hypotheses) != len(references):
        raise UserError(
            f"With no ids, rows are matched by their order, and there are {plural(len(references), 'reference')} and "
            f"{plural(len(hypotheses), 'transcript')}. Give each clip one line in both files, or an id."
        )
    if len(references) > 1:
        log.info("With no ids in common, rows are matched by their order.")
    return hypotheses


def _keys(references: list[Clip], hypotheses: list[Clip]) -> Iterator[Key]:
    """Ways to tell which rows belong together, the surest first. A table with no audio column has its id as `audio`."""
    yield lambda clip: (clip.audio, clip.embedded and clip.embedded[1])
    for parts, with_suffix in product((3, 2, 1), (True, False)):
        yield partial(_path_ending, parts=parts, with_suffix=with_suffix)
    # Where both files name recordings, ids that only number the rows must not overrule them.
    numbered = all(_id_of(clip).isdigit() for clip in references)
    if not (numbered and _has_audio(references) and _has_audio(hypotheses)):
        yield _id_of


def _with_times(key: Key, references: list[Clip], hypotheses: list[Clip]) -> Key:
    """Times and channels must agree too, unless one file has none."""
    timed = _are_timed(references) and _are_timed(hypotheses)
    by_channel = all(any(clip.channels for clip in side) for side in (references, hypotheses))

    def stricter(clip: Clip) -> Hashable:
        times = (round(clip.start, 2), round(clip.end or 0, 2)) if timed else None
        return key(clip), times, tuple(clip.channels) if by_channel else None

    return stricter


def _has_audio(clips: list[Clip]) -> bool:
    return bool(clips[0].embedded) or PurePath(clips[0].audio).suffix.lower() in AUDIO_SUFFIXES


def _normalized_id(name: str) -> str:
    """A spreadsheet turns the id 101 into 101.0, and macOS takes accents apart."""
    return re.sub(r"^(\d+)\.0+$", r"\1", unicodedata.normalize("NFC", name))


def _path_ending(clip: Clip, parts: int, with_suffix: bool) -> Hashable:
    path = PurePath(clip.audio.replace("\\", "/"))
    path = path if with_suffix or path.suffix.lower() not in AUDIO_SUFFIXES else path.with_suffix("")
    return tuple(map(_normalized_id, path.parts[-parts:])), clip.embedded and clip.embedded[1]


def _id_of(clip: Clip) -> str:
    own = next((value for name, value in (clip.columns or {}).items() if simplified(name) in ID_NAMES), None)
    return _normalized_id(own or PurePath(clip.audio).name)


def _first_repeat(clips: list[Clip], key: Key) -> tuple[Clip, Clip] | None:
    seen: dict[Hashable, Clip] = {}
    return next(((seen[key(clip)], clip) for clip in clips if seen.setdefault(key(clip), clip) is not clip), None)
