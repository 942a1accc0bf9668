"""`minasr prepare`: long recordings, with or without transcripts -> a manifest of short rows that point into them."""

import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from minasr.align import rows, transcripts
from minasr.align.journal import Journal, only_writer
from minasr.align.passages import faults, passages_of
from minasr.cli.eval import load_recognizer
from minasr.cli.flags import picked
from minasr.cli.outputs import check_writable, path_from
from minasr.cli.text import say, short_path, table
from minasr.core.types import UserError
from minasr.data import audio
from minasr.data.audio import AUDIO_SUFFIXES
from minasr.data.formats import annotations
from minasr.data.formats.folders import files_named_as, plain_name
from minasr.data.formats.textfile import file_bytes
from minasr.decoding.recognizer import Recognizer
from minasr.decoding.recordings import as_recording, audio_files
from minasr.files import json_lines, write_atomically
from minasr.records import Recording
from minasr.utils import digest, human_time, log, plural, printable, shell_command

TAG = "a tag or a speaker's name"
SEARCH = ("language", "batch_seconds", "beam", "hotwords", "hotword_weight", "lm", "lm_weight", "lm_bonus")
TEXT_LIKE = (
    *transcripts.SUFFIXES,
    ".ass",
    ".ssa",
    ".sub",
    ".sbv",
    ".lrc",
    ".ttml",
    ".doc",
    ".docx",
    ".odt",
    ".rtf",
    ".md",
)


def run(options: Namespace) -> int:
    # A link keeps its own name, since that is where its transcript lies.
    files = list({file.resolve(): file.parent.resolve() / file.name for file in audio_files(options.audio)}.values())
    out, listing = options.out, options.out.with_suffix(".left-out.txt")
    if out.suffix != ".jsonl" or not 0 <= options.min_confidence <= 1:
        raise UserError("--out must end in .jsonl, and --min-confidence must be from 0 to 1.")
    check_writable(out)
    check_writable(listing)
    with only_writer(out):
        journal = Journal(out.with_suffix(".progress"))
        for path in (out, listing):
            if path.exists() and not journal.wrote(path):
                raise UserError(f"{path} exists, and is not as this command left it. Move it, or choose another --out.")
        _refuse_to_lose_rows(files, options)
        results, failures = _prepare_all(files, options, journal)
        if not results:
            return 2
        _refuse_to_lose_rows([Path(result["audio"]) for result in results if result["rows"]], options)

        all_rows = [{"audio": path_from(out, each["audio"]), **row} for each in results for row in each["rows"]]
        texts = {out: json_lines(all_rows), listing: "".join(map(_listed, results))}
        journal.record({"wrote": [digest(text.encode(errors="backslashreplace")) for text in texts.values()]})
        for path, text in texts.items():
            if not write_atomically(path, text, may_replace=journal.wrote):
                raise UserError(
                    f"{path} was changed meanwhile, and is kept. Move it, and run the same command: no work is lost."
                )
    _summarise(results, all_rows, out, listing)
    return 2 if failures or not all_rows else 0


def _refuse_to_lose_rows(files: list[Path], options: Namespace) -> None:
    """A finished manifest loses a recording's rows only when that recording is gone, and others take its place."""
    out, listed = options.out, set()
    for line in out.read_bytes().splitlines() if out.exists() else ():
        with suppress(ValueError, LookupError, TypeError):  # it has been edited, which is noticed on writing
            row = json.loads(line)
            listed.add(((out.resolve().parent / row["audio"]).resolve(), row.get("channel"), row.get("track")))
    replaced = {(file.resolve(), options.channel, options.track) for file in files}
    if lost := sorted({path for path, _, _ in listed - replaced if path.exists()}):
        raise UserError(
            f"{out} has rows of {plural(len(lost), 'recording')} that this command would lose, "
            f"such as {short_path(lost[0])}: it is not named, gives no rows now, or has another --channel or --track. "
            "The manifest is left as it is. Name those too, or choose another --out."
        )


def _prepare_all(files: list[Path], options: Namespace, journal: Journal) -> tuple[list[dict[str, Any]], int]:
    """Each recording's result, and how many could not be prepared."""
    found, results = _transcripts_of(files, options), []
    asr = load_recognizer(options) if found else None
    for number, (file, transcript) in enumerate(found.items(), 1):
        assert asr is not None
        try:
            key = _key(options, file, transcript, asr.checkpoint.meta.step)
            if key not in journal.results:
                source = transcript.name if transcript else "no transcript, so the model labels it"
                log.info("%d of %d: %s, with %s", number, len(found), short_path(file), source)
                journal.record({"key": key, **prepare(asr, options, file, transcript)})
            results.append(journal.results[key])
        except UserError as error:
            print(f"error: {printable(str(error))}", file=sys.stderr)
    return results, len(files) - len(results)


def _transcripts_of(files: list[Path], options: Namespace) -> dict[Path, Path | None]:
    """Those that exist, and whose transcript is not in doubt. A text file that is nearly one's transcript is named."""
    found = {}
    for file in files:
        try:
            if not file.is_file():
                raise UserError(f"{file} does not exist. Check the path.")
            found[file] = transcripts.transcript_beside(file, options.language, options.text_suffix)
        except UserError as error:
            print(f"error: {printable(str(error))}", file=sys.stderr)

    @cache
    def unclaimed(folder: Path) -> list[Path]:
        others = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        stems = {plain_name(path.stem) for path in others if path.suffix.lower() in AUDIO_SUFFIXES}
        texts = (path for path in others if path.suffix.lower() in TEXT_LIKE and path not in taken)
        return [path for path in texts if plain_name(path.stem) not in stems]

    taken = set(found.values())
    for file in (file for file, transcript in found.items() if not transcript):
        same_name = [
            other for other, _ in files_named_as(file, exactly=True) if other.suffix.lower() not in AUDIO_SUFFIXES
        ]
        same_name = [
            other
            for other in same_name
            if other.stem != options.out.stem or other.parent != options.out.resolve().parent
        ]
        if near := same_name + transcripts.near_misses(file, unclaimed(file.parent)):
            log.warning(
                "%s has no transcript, though %s is beside it. Rename that, or name its ending with --text-suffix.",
                *(short_path(file), " or ".join(other.name for other in near)),
            )
    return found


def prepare(asr: Recognizer, options: Namespace, file: Path, transcript: Path | None) -> dict[str, Any]:
    """One recording's rows, and what was left out of them."""
    recording = as_recording(file, None, options.channel, options.track)
    decoding = asr.options(**picked(options, SEARCH))
    labels = {"labelled_by": "transcript" if transcript else "model"} | picked(options, ("channel", "track"))
    result: dict[str, Any] = {
        "audio": str(file),
        "seconds": recording.seconds,
        "rows": [],
        "left_out": [],
        "by_model": not transcript,
    }

    def cut(part: Recording, lines: Iterable[str], offset: float = 0.0) -> None:
        words, tags = transcripts.written_words(lines)
        if transcript and not words:
            raise UserError(f"{transcript} has no words. Remove it to let the model label the recording.")
        phrases, language = asr.phrases(part, decoding)
        passages = passages_of(phrases, words) if transcript else rows.model_labelled(phrases, options.min_confidence)
        duration = max([part.seconds, *(phrase.end for phrase in phrases[-1:])])
        for row in rows.rows_of(passages, duration, by_model=not transcript):
            times = {"start": round(offset + row.start, 3), "end": round(offset + row.end, 3)}
            result["rows"].append(row._asdict() | times | labels | ({"language": language} if language else {}))
        for reason, start, end, text in faults(passages):
            result["left_out"].append(
                (reason, *(None if time is None else offset + time for time in (start, end)), text)
            )
        result["left_out"] += [(TAG, None, None, tag) for tag in tags]
        result["seconds"] = max(result["seconds"], offset + duration)

    if not (transcript and annotations.has_intervals(transcript, options.encoding)):
        cut(recording, transcripts.read_lines(transcript, options.encoding) if transcript else ())
        return result
    # Someone has timed these by ear, so only an interval that is too long for a row needs the model.
    for start, end, text, speaker in annotations.read_intervals(transcript, options.tier, options.encoding):
        if end - start <= rows.MAX_SECONDS + 2 * rows.MARGIN:
            row = rows.Row(start, end, text, 1.0)._asdict() | labels
            result["rows"].append(row | ({"speaker": speaker} if speaker else {}))
        else:
            clip = audio.as_clip(file, None, options.channel, options.track)._replace(start=start, end=end)
            cut(Recording(partial(audio.stream, clip), end - start), [text], offset=start)
    return result


def _key(options: Namespace, file: Path, transcript: Path | None, step: int | None) -> str:
    """Changes when the work on a recording has to be done again. `step` tells a run's checkpoints apart."""
    settings: tuple = (
        options.checkpoint,
        step,
        options.language,
        options.encoding,
        options.min_confidence,
        options.channel,
        options.track,
    )
    if later := picked(options, ("tier", *SEARCH[2:])):  # journals from before these flags have keys without them
        settings += (later, options.lm and digest(file_bytes(Path(options.lm))))
    text = transcript.read_bytes() if transcript else None
    return digest((str(file), file.stat().st_size, file.stat().st_mtime_ns, text, settings))


def _listed(result: dict[str, Any]) -> str:
    lines = [result["audio"]]
    for reason, start, end, text in result["left_out"]:
        times = "" if start is None else f"{start:.1f} to {end:.1f} s: "
        lines.append(f"  {times}{reason}: {text}".rstrip(": "))
    return printable("\n".join(lines)) + "\n"


def _summarise(results: list[dict[str, Any]], all_rows: list[dict[str, Any]], out: Path, listing: Path) -> None:
    kept = sum(row["end"] - row["start"] for row in all_rows)
    total = sum(result["seconds"] for result in results)
    say(f"Wrote {plural(len(all_rows), 'row')} to {out}: {human_time(kept)} of the {human_time(total)} recorded.")
    if by_model := sum(row["labelled_by"] == "model" for row in all_rows):
        say(f"{by_model:,} of them are model-labelled. Correct them by hand, and never validate on them.")
    seconds, words = dict[str, float](), Counter[str]()
    for reason, start, end, text in (entry for result in results for entry in result["left_out"]):
        seconds[reason] = seconds.get(reason, 0.0) + (0.0 if start is None else end - start)
        words[reason] += len(text.split())
    if seconds:
        say(f"Left out, besides music, noise and silence ({listing} lists each):")
        say(table([[reason, human_time(seconds[reason]), plural(words[reason], "word")] for reason in seconds]))
    if all_rows:
        say("\nNext:\n  " + shell_command("minasr", "check", out))
    elif all(result.get("by_model") for result in results):
        say("The model was sure of nothing. Check that it knows this language, or lower --min-confidence.")
    else:
        say("Nothing matched. Check that the model knows this language, and that the transcripts belong to the audio.")
