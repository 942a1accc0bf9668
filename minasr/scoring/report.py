"""One self-contained HTML page that explains a WER. report.html is its template, which escapes all users' text."""

import base64
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from minasr.core.types import SAMPLE_RATE, UserError
from minasr.corpus import audio
from minasr.corpus.libsndfile import soundfile
from minasr.records import Clip
from minasr.scoring.error_rates import Scored, aligned_words
from minasr.utils import plural

# Together these keep a page under about 10 MB, whatever the corpus.
MAX_CLIPS, MAX_WORDS, MAX_GROUPS, MAX_CHARACTERS = 100, 400, 50, 200
MAX_CLIP_SECONDS, MAX_AUDIO_BYTES = 30, 6_000_000


def _short(value: object, limit: int = MAX_CHARACTERS) -> str:
    text = str(value)
    return text if len(text) <= limit else text[:limit] + "…"


def _mp3(clip: Clip) -> str:
    """The start of the clip, in base 64."""
    file = io.BytesIO()
    end = min(clip.end or float("inf"), clip.start + MAX_CLIP_SECONDS)
    soundfile.write(file, audio.read(clip._replace(end=end)).clip(-1, 1), SAMPLE_RATE, format="MP3")
    return base64.b64encode(file.getvalue()).decode()


def _entries(rows: Sequence[Scored]) -> Iterator[tuple[Scored, list[tuple[str, str]], str, str]]:
    """Each row with its aligned words, its sound, and a note on the sound."""
    audio_bytes = 0
    for row in rows:
        sound, note = "", "No audio, to keep the page small."
        if audio_bytes < MAX_AUDIO_BYTES:
            try:
                sound = _mp3(row.clip)
                note = f"the first {MAX_CLIP_SECONDS} s" if (row.clip.seconds or 0) > MAX_CLIP_SECONDS else ""
            except (UserError, soundfile.LibsndfileError):
                note = "The audio could not be read."
        audio_bytes += len(sound)
        yield row, aligned_words(*row.normalized), sound, note


def render(
    headline: Sequence[str],
    tables: dict[str, list[list[Any]]],
    rows: Sequence[Scored],
    by_characters: bool,
    compared: Sequence[Scored] = (),
) -> str:
    """`tables` maps a title to its rows, of which the first is the header. `compared` are another system's `rows`."""

    def severity(row: Scored) -> tuple[int, float]:
        errors = row.characters if by_characters else row.words
        return errors.count, errors.rate

    wrong = sorted((row for row in rows if row.words.count), key=severity, reverse=True)
    others = {id(row): other for row, other in zip(rows, compared, strict=False)}
    clips = ((entry, others.get(id(entry[0]))) for entry in _entries(wrong[:MAX_CLIPS]))
    templates = jinja2.Environment(loader=jinja2.PackageLoader("minasr", "scoring"), autoescape=True)
    templates.filters["short"] = _short
    templates.globals |= {"plural": plural, "basename": os.path.basename}
    templates.globals |= {"max_clips": MAX_CLIPS, "max_words": MAX_WORDS, "max_groups": MAX_GROUPS}
    return templates.get_template("report.html").render(
        headline=headline, tables=tables, clips=clips, wrong=len(wrong), total=len(rows)
    )
