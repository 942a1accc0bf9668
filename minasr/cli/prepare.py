"""`minasr prepare`: long recordings, with or without transcripts -> a manifest of short rows that point into them."""

import hashlib
import json
import os
import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from minasr.cli.eval import load_recognizer
from minasr.cli.flags import picked
from minasr.cli.outputs import check_writable
from minasr.cli.text import say, short_path, table
from minasr.core.types import UserError
from minasr.prepare import rows, transcripts
from minasr.prepare.passages import passages_of
from minasr.prepare.word_alignment import faults
from minasr.transcribe.recognizer import Recognizer
from minasr.transcribe.recordings import as_recording, audio_files
from minasr.utils import human_time, json_lines, log, plural, printable, shell_command, write_atomically

TAG = "a tag or a speaker's name"


def run(options: Namespace) -> int:
    # A link keeps its own name, since that is where its transcript lies.
    files = list({file.resolve(): file.parent.resolve() / file.name for file in audio_files(options.audio)}.values())
    out = options.out
    if out.suffix != ".jsonl" or not 0 <= options.min_confidence <= 1:
        raise UserError("--out must end in .jsonl, and --min-confidence must be from 0 to 1.")
    listing, journal = out.with_suffix(".left-out.txt"), out.with_suffix(".progress")
    entries = _read_journal(journal)
    ours = {digest for entry in entries for digest in entry.get("wrote", ())}
    for path in (out, listing):
        check_writable(path)
        if path.exists() and _digest(path.read_bytes()) not in ours:
            raise UserError(f"{path} exists, and is not as this command left it. Move it, or choose another --out.")

    def record(entry: dict[str, Any]) -> None:
        entries.append(entry)
        with open(journal, "a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(entry))  # the line before may have been cut short

    asr, results, failures = load_recognizer(options), [], 0
    for number, file in enumerate(files, 1):
        try:
            transcript = transcripts.transcript_beside(file, options.language) if file.is_file() else None
            key = _key(options, file, transcript, asr.checkpoint.meta.step)
            if not (result := next((entry for entry in entries if entry.get("key") == key), None)):
                source = transcript.name if transcript else "no transcript, so the model labels it"
                log.info("%d of %d: %s, with %s", number, len(files), short_path(file), source)
                record(result := {"key": key, **prepare(asr, options, file, transcript)})
            results.append(result)
        except UserError as error:
            failures += 1
            print(f"error: {printable(str(error))}", file=sys.stderr)

    all_rows = [{"audio": _relative(each["audio"], out), **row} for each in results for row in each["rows"]]
    texts = {out: json_lines(all_rows), listing: "".join(map(_listed, results))}
    record({"wrote": [_digest(text.encode(errors="backslashreplace")) for text in texts.values()]})
    for path, text in texts.items():
        write_atomically(path, text)
    _summarise(results, all_rows, out, listing)
    return 2 if failures or not all_rows else 0


def prepare(asr: Recognizer, options: Namespace, file: Path, transcript: Path | None) -> dict[str, Any]:
    """One recording's rows, and what was left out of them."""
    words, tags = transcripts.written_words(transcripts.read_lines(transcript, options.encoding) if transcript else ())
    if transcript and not words:
        raise UserError(f"{transcript} has no words. Remove it to let the model label the recording.")
    recording = as_recording(file, None, options.channel, options.track)
    phrases, language = asr.phrases(
        recording, asr.options(language=options.language, batch_seconds=options.batch_seconds)
    )
    passages = passages_of(phrases, words) if transcript else rows.model_labelled(phrases, options.min_confidence)
    duration = max([recording.seconds, *(phrase.end for phrase in phrases[-1:])])
    labels = {"labelled_by": "transcript" if transcript else "model"} | ({"language": language} if language else {})
    labels |= picked(options, ("channel", "track"))
    return {
        "audio": str(file),
        "seconds": duration,
        "rows": [row._asdict() | labels for row in rows.rows_of(passages, duration, by_model=not transcript)],
        "left_out": [*faults(passages), *((TAG, None, None, tag) for tag in tags)],
    }


def _key(options: Namespace, file: Path, transcript: Path | None, step: int | None) -> str:
    """Changes when the work on a recording has to be done again. `step` tells a run's checkpoints apart."""
    if not file.is_file():
        raise UserError(f"{file} does not exist. Check the path.")
    settings = (
        options.checkpoint,
        step,
        options.language,
        options.encoding,
        options.min_confidence,
        options.channel,
        options.track,
    )
    text = transcript.read_bytes() if transcript else None
    return _digest(repr((str(file), file.stat().st_size, file.stat().st_mtime_ns, text, settings)).encode())


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


def _read_journal(path: Path) -> list[dict[str, Any]]:
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            entries.append(dict(json.loads(line)))
        except (ValueError, TypeError):  # cut short by a kill, so that recording is done again
            continue
    return entries


def _relative(audio: str, manifest: Path) -> str:
    """Relative where the two lie close together, so that they can be moved as one."""
    folder = manifest.resolve().parent
    close = Path(audio).is_relative_to(folder.parent) and folder.parent != Path(folder.anchor)
    return Path(os.path.relpath(audio, folder)).as_posix() if close else audio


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
    else:
        say("Nothing matched. Check that the model knows this language, and that the transcripts belong to the audio.")
