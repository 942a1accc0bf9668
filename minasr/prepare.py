"""`minasr prepare`: long recordings, with or without transcripts -> a manifest of short rows that point into them.

A journal beside the manifest holds each finished recording's rows, so that a command which was stopped goes on.
"""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from minasr import files
from minasr.align import rows, transcripts
from minasr.align.passages import faults, passages_of
from minasr.align.transcripts import LISTING, SUFFIXES
from minasr.core.types import UserError
from minasr.data import audio
from minasr.data.formats import annotations
from minasr.data.formats.folders import transcript_of, with_dot
from minasr.data.formats.sources import FILE_READERS
from minasr.data.formats.textfile import format_suffix
from minasr.decoding.recognizer import Recognizer
from minasr.decoding.recordings import as_recording, audio_files
from minasr.options import DecodeOptions, PrepareOptions
from minasr.records import Recording
from minasr.utils import digest, log, plural, printable

TAG = "a tag or a speaker's name"
MAX_LENGTH_GAP = 1.0  # seconds: by so much may a video and its extracted sound differ


@dataclass
class Prepared:
    """One recording's rows, and what was left out of them."""

    audio: str  # from the manifest's folder
    seconds: float
    by_model: bool  # whether the labels are the model's, for lack of a transcript
    rows: list[dict[str, Any]] = field(default_factory=list)
    left_out: list[tuple[str, float | None, float | None, str]] = field(default_factory=list)  # as `faults` gives them


def recordings_of(options: PrepareOptions) -> list[Path]:
    """Each one once. A link keeps its own name, since that is where its transcript lies."""
    paths = list({path.resolve(): path.parent.resolve() / path.name for path in audio_files(options.audio)}.values())
    for path in paths:
        if format_suffix(path) in transcripts.DOCUMENTS:
            raise UserError(f"{path} is a transcript. Name its recording, and keep it beside that under the same name.")
        if format_suffix(path) in FILE_READERS:
            raise UserError(
                f"{path} is a corpus, which `minasr check` and --train take as it is. If its recordings are too long, "
                "name those here, with each one's text in a .txt file beside it."
            )
    # A video's sound is often saved beside it. With one transcript for both, each row would be written twice.
    by_transcript: dict[Path, Path] = {}
    for path in sorted(paths, key=lambda path: path.suffix.lower() != ".wav"):
        transcript = transcript_of(path, (with_dot(options.text_suffix),) if options.text_suffix else SUFFIXES)
        if (first := by_transcript.setdefault(transcript or path, path)) != path:
            if abs(as_recording(path, None).seconds - as_recording(first, None).seconds) > MAX_LENGTH_GAP:
                raise UserError(
                    f"{transcript} could be the transcript of {first.name} or of {path.name}, which differ in length. "
                    "Rename the recording that it does not belong to."
                )
            log.warning("Leaving out %s: it has the same transcript as %s.", path, first.name)
            paths.remove(path)
    return paths


def write_manifest(
    asr: Recognizer, paths: list[Path], options: PrepareOptions, decoding: DecodeOptions, settings: str
) -> list[Prepared]:
    """Each recording's result. One that fails is logged, and the others go on.

    `settings` is a hash of all that the rows depend on, besides the recording and its transcript.
    """
    out, listing, progress = options.out, options.out.with_suffix(LISTING), options.out.with_suffix(".progress")
    if out.suffix != ".jsonl":
        raise UserError(f"--out must end in .jsonl, and {out} does not.")
    files.check_writable(out)
    files.check_writable(listing)
    with files.locked(out.with_name(f".{out.name}.lock"), out):
        opening = progress.read_bytes().strip().partition(b"\n")[0][:6] if progress.exists() else b""
        if not b'{"key"'.startswith(opening):  # a kill may have cut even this short
            raise UserError(f"{progress} exists, and this command did not write it. Move it, or choose another --out.")
        journal = files.Journal(progress)
        for path in (out, listing):
            if path.exists() and not journal.wrote(path):
                raise UserError(f"{path} exists, and is not as this command left it. Move it, or choose another --out.")
        _refuse_to_lose_rows(
            out, [{"audio": path, **options.source_columns} for path in paths], [*options.source_columns]
        )
        results = _prepare_all(asr, paths, options, decoding, journal, settings)
        if results:
            manifest = [{"audio": each.audio, **row} for each in results for row in each.rows]
            _refuse_to_lose_rows(out, manifest, ["channel", "track"])
            journal.write(out, files.json_lines(manifest))
            journal.write(listing, "".join(map(_listed, results)))
    return results


def _refuse_to_lose_rows(out: Path, new_rows: list[dict[str, Any]], columns: list[str]) -> None:
    """A finished manifest loses a recording's rows only if that is gone, or gets new ones alike in these columns."""

    def sources(manifest: list[Any]) -> set[tuple]:
        listed = (row for row in manifest if isinstance(row, dict) and "audio" in row)  # an edit is noticed on writing
        return {((out.resolve().parent / row["audio"]).resolve(), *map(row.get, columns)) for row in listed}

    if lost := sorted({path for path, *_ in sources(files.read_json_lines(out)) - sources(new_rows) if path.exists()}):
        raise UserError(
            f"{out} has rows of {plural(len(lost), 'recording')} that this command would lose, "
            f"such as {lost[0]}: it is not named, gives no rows now, or has another --channel or --track. "
            "The manifest is left as it is. Name those too, or choose another --out."
        )


def _prepare_all(
    asr: Recognizer,
    paths: list[Path],
    options: PrepareOptions,
    decoding: DecodeOptions,
    journal: files.Journal,
    settings: str,
) -> list[Prepared]:
    finished = {entry.pop("key"): entry for entry in journal.entries if "key" in entry}
    written_in = "en" if decoding.task == "translate" else decoding.language
    found, results = transcripts.transcripts_of(paths, written_in, options.text_suffix), []
    for number, (path, transcript) in enumerate(found.items(), 1):
        contents = [files.checksum(file) for file in (path, transcript) if file and os.access(file, os.R_OK)]
        key = digest((files.path_from(options.out, path), contents, settings))
        if key in finished:
            results.append(Prepared(**finished[key]))
            continue
        source = transcript.name if transcript else "no transcript, so the model labels it"
        log.info("%d of %d: %s, with %s", number, len(found), path, source)
        try:
            results.append(prepare(asr, path, transcript, options, decoding))
            files.append_json_line(journal.path, {"key": key, **asdict(results[-1])})
        except UserError as error:
            log.error("%s", error)
    return results


def prepare(
    asr: Recognizer, path: Path, transcript: Path | None, options: PrepareOptions, decoding: DecodeOptions
) -> Prepared:
    recording = as_recording(path, None, options.channel, options.track)
    result = Prepared(files.path_from(options.out, path), recording.seconds, by_model=not transcript)
    label = {"labelled_by": "transcript" if transcript else "model"}

    def cut(part: Recording, lines: Iterable[str], columns: dict[str, Any], offset: float = 0.0) -> None:
        """Add the rows of a part that starts `offset` seconds into the recording."""
        words, tags = transcripts.written_words(lines)
        phrases, language = asr.phrases(part, decoding)
        passages = passages_of(phrases, words) if transcript else rows.model_labelled(phrases, options.min_confidence)
        duration = max(part.seconds, phrases[-1].end if phrases else 0.0)
        for row in rows.rows_of(passages, duration, result.by_model):
            times = {"start": round(offset + row.start, 3), "end": round(offset + row.end, 3)}
            result.rows.append(row._asdict() | times | columns | ({"language": language} if language else {}))
        result.left_out += faults(passages, offset)
        result.left_out += [(TAG, None, None, tag) for tag in tags]
        result.seconds = max(result.seconds, offset + duration)

    if not (transcript and annotations.has_intervals(transcript, options.encoding)):
        lines = list(transcripts.read_lines(transcript, options.encoding)) if transcript else []
        if transcript and not transcripts.written_words(lines)[0]:
            raise UserError(f"{transcript} has no words. Remove it to let the model label the recording.")
        cut(recording, lines, label | options.source_columns)
        return result
    annotations.linked_media(transcript)  # which refuses a file whose times have an offset
    # Someone has timed these by ear, so only an interval that is too long for a row needs the model.
    for name, intervals in annotations.read_tiers(transcript, options.tier, options.encoding).items():
        source = annotations.source_columns(name) | options.source_columns  # a tier may be of one channel
        for start, end, text, speaker in intervals:
            columns = label | source | ({"speaker": speaker} if speaker else {})
            if end - start <= rows.MAX_SECONDS + 2 * rows.MARGIN:
                result.rows.append(rows.Row(start, end, text, 1.0)._asdict() | columns)
            else:
                clip = audio.as_clip(path, None, **source)._replace(start=start, end=end)
                cut(Recording(partial(audio.stream, clip), end - start), [text], columns, offset=start)
    result.rows.sort(key=lambda row: row["start"])
    return result


def left_out_totals(results: list[Prepared]) -> dict[str, tuple[float, int]]:
    """Each reason -> the seconds and the words that were left out for it."""
    totals: dict[str, tuple[float, int]] = {}
    for reason, start, end, text in (entry for result in results for entry in result.left_out):
        seconds, words = totals.get(reason, (0.0, 0))
        totals[reason] = seconds + (end or 0.0) - (start or 0.0), words + len(text.split())
    return totals


def _listed(result: Prepared) -> str:
    lines = [result.audio]
    for reason, start, end, text in result.left_out:
        times = "" if start is None else f"{start:.1f} to {end:.1f} s: "
        lines.append(f"  {times}{reason}: {text}".rstrip(": "))
    return printable("\n".join(lines)) + "\n"
