"""Find each reference's transcript. A missing one is an error, since leaving its clip out would flatter the system."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from pathlib import PurePath

from minasr.core.types import UserError
from minasr.corpus.audio import AUDIO_SUFFIXES
from minasr.corpus.formats.columns import ID_NAMES, NO_AUDIO, simplified
from minasr.records import Clip
from minasr.utils import log, plural

Key = Callable[[Clip], Hashable]


def paired(references: list[Clip], hypotheses: list[Clip]) -> list[Clip]:
    """One hypothesis for each reference."""
    if NO_AUDIO in (references[0].audio, hypotheses[0].audio):
        return _by_shared_column(references, hypotheses) or _in_order(references, hypotheses)
    exact = _with_times(lambda clip: (clip.audio, clip.embedded and clip.embedded[1]), references, hypotheses)
    if list(map(exact, references)) == list(map(exact, hypotheses)) and _has_audio(references):
        return hypotheses  # as eval --hypotheses writes them, even if a clip is listed twice

    missing, repeated = references, None
    for key in (exact, *_looser_keys(references, hypotheses)):
        by_key = {key(clip): clip for clip in hypotheses}
        unmatched = [clip for clip in references if key(clip) not in by_key]
        if twice := _first_repeat(hypotheses, key) or _first_repeat(references, key):
            repeated = repeated or (None if len(unmatched) == len(references) else twice)
        elif unmatched:
            missing = min(missing, unmatched, key=len)
        else:
            _say_unmatched(len(hypotheses) - len(references))
            return [by_key[key(clip)] for clip in references]
    if repeated and len(missing) == len(references):
        first, second = repeated
        raise UserError(
            f"{second.source} has {PurePath(second.audio).name} twice, on lines {first.line} and {second.line}. "
            "Remove one."
        )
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
            _say_unmatched(len(hypotheses) - len(references))
            return [by_value[value] for value in wanted]
    return None


def _say_unmatched(count: int) -> None:
    if count:
        log.warning("Leaving out %s with no reference.", plural(count, "transcript"))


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


def _looser_keys(references: list[Clip], hypotheses: list[Clip]) -> Iterator[Key]:
    """Ways to tell which rows belong together, the surest first. A table with no audio column has its id as `audio`."""
    for parts in (3, 2, 1):
        yield _with_times(partial(_path_ending, parts=parts, with_suffix=True), references, hypotheses)
        yield _with_times(partial(_path_ending, parts=parts, with_suffix=False), references, hypotheses)
    # Where both files name recordings, ids that only number the rows must not overrule them.
    numbered = all(_id_of(clip).isdigit() for clip in references)
    if not (numbered and _has_audio(references) and _has_audio(hypotheses)):
        yield _with_times(_id_of, references, hypotheses)


def _with_times(key: Key, references: list[Clip], hypotheses: list[Clip]) -> Key:
    """Times and channels must agree too, unless one file has none."""
    timed = all(any(clip.start or clip.end for clip in side) for side in (references, hypotheses))
    by_channel = all(any(clip.channels for clip in side) for side in (references, hypotheses))

    def stricter(clip: Clip) -> Hashable:
        times = (round(clip.start, 2), round(clip.end or 0, 2)) if timed else None
        return key(clip), times, tuple(clip.channels) if by_channel else None

    return stricter


def _has_audio(clips: list[Clip]) -> bool:
    return bool(clips[0].embedded) or PurePath(clips[0].audio).suffix.lower() in AUDIO_SUFFIXES


def _plain(name: str) -> str:
    """A spreadsheet turns the id 101 into 101.0, and macOS takes accents apart."""
    return re.sub(r"^(\d+)\.0+$", r"\1", unicodedata.normalize("NFC", name))


def _path_ending(clip: Clip, parts: int, with_suffix: bool) -> Hashable:
    path = PurePath(clip.audio.replace("\\", "/"))
    path = path if with_suffix or path.suffix.lower() not in AUDIO_SUFFIXES else path.with_suffix("")
    return tuple(map(_plain, path.parts[-parts:])), clip.embedded and clip.embedded[1]


def _id_of(clip: Clip) -> str:
    own = next((value for name, value in (clip.columns or {}).items() if simplified(name) in ID_NAMES), None)
    return _plain(own or PurePath(clip.audio).name)


def _first_repeat(clips: list[Clip], key: Key) -> tuple[Clip, Clip] | None:
    seen: dict[Hashable, Clip] = {}
    return next(((seen[key(clip)], clip) for clip in clips if seen.setdefault(key(clip), clip) is not clip), None)
