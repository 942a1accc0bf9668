"""The commands that work on recordings: `minasr transcribe` and `minasr prepare`."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator

from minasr import prepare, transcribe
from minasr.align.passages import refuse_other_text
from minasr.align.retiming import SubtitleFile
from minasr.align.transcripts import read_lines
from minasr.cli import say, short_path, suggest, table
from minasr.cli.flags import given, parsed
from minasr.cli.scores import checkpoint_name, load_recognizer
from minasr.core.hf_files import SMALL_FILES
from minasr.core.hf_weights import weight_files
from minasr.decoding.recognizer import Transcript
from minasr.decoding.recordings import as_recording
from minasr.models.loading import locate
from minasr.options import DecodeOptions, PrepareOptions, TranscribeOptions
from minasr.transcribe import SUBTITLES
from minasr.utils import digest, human_time, log, plural, warn_no_effect

ALIGNING = ("language", "vad")  # the decoding flags that count with --align and --retime
# Flags that change no recording's result. The checkpoint counts by its files, and not by its name.
CHANGE_NO_RESULT = ("audio", "out", "format", "checkpoint", "device", "batch_seconds", "fast", "compile")


def _settings_hash(arguments: Namespace) -> str:
    """Of all that a result depends on besides its recording: the flags, the files that they name, and the model."""
    flags = {name: value for name, value in vars(arguments).items() if value is not None}
    folder = locate(checkpoint_name(arguments))
    paths = [*weight_files(folder), *(folder / name for name in SMALL_FILES)]
    paths += [flags[name] for name in ("lm", "hotwords", "align", "retime") if name in flags]
    versions = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, filter(os.path.exists, paths))]
    return digest(([(name, flags[name]) for name in sorted(flags) if name not in CHANGE_NO_RESULT], versions))


def run_transcribe(arguments: Namespace) -> int:
    options = parsed(arguments, TranscribeOptions)
    formats, paths = transcribe.formats_of(options), transcribe.recordings_of(options)
    folder = None
    if out := transcribe.folder_for(options, formats, paths):
        folder = transcribe.OutputFolder(out, options, _settings_hash(arguments))
        outputs = folder.plan(paths, formats)
        if not (paths := list(outputs)):
            return 2 if folder.refused else 0
    _warn_of_unused_flags(arguments, formats)
    subtitles = SubtitleFile(options.retime, options.encoding) if options.retime else None
    script = list(read_lines(options.align, options.encoding, options.tier)) if options.align else []

    asr, decoding = load_recognizer(arguments), given(arguments, DecodeOptions)
    sources = [sys.stdin.buffer] if options.audio == ["-"] else paths
    recordings = [as_recording(source, None, options.channel, options.track) for source in sources]
    results: Iterable[tuple[int, Transcript]]
    aligning = asr.options(**{name: decoding.get(name) for name in ALIGNING})
    if subtitles:
        retimed = subtitles.retimed(lambda lines: asr.align_lines(recordings[0], lines, aligning, explain=False))
        if folder:
            folder.write(outputs[paths[0]][formats[0]], retimed)
        else:
            sys.stdout.buffer.write(retimed)
        return 2 if folder and folder.refused else 0
    if options.align:
        lines = list(asr.align_lines(recordings[0], script, aligning).values())
        refuse_other_text(lines, options.align)
        results = [(0, transcribe.from_aligned(lines, options))]
    else:
        search = asr.options(**{"words": formats != ["txt"]} | decoding)
        decoded = asr.decode(recordings, search, "Transcribing")
        results = ((index, transcribe.from_decoded(result, options)) for index, result in decoded)

    # Files are written as they finish, so an interruption loses little. Printing keeps the order given.
    failures = 0
    for index, result in results if folder else _in_order(results):
        path, seconds = paths[index], recordings[index].seconds
        for warning in result.warnings:
            log.warning("%s: %s", path, warning)
        if result.error:
            failures += 1
            log.error("%s", result.error)
        elif folder:
            for format, output in outputs[path].items():
                text = transcribe.formatted(result, format, path, seconds, folder.path / output.file, options)
                folder.write(output, text)
        else:
            text = transcribe.formatted(result, formats[0], path, seconds, None, options)
            if formats == ["txt"] and len(paths) > 1:
                text = f"{short_path(path)}\t{text}"
            elif formats == ["csv"] and index > failures:  # one table, whose header has been printed
                text = text.partition("\n")[2]
            if text:
                say(text.removesuffix("\n"))
    if folder:
        log.info("Wrote %s to %s.", plural(folder.written, "file"), out)
        failures += folder.refused
    return 2 if failures else 0


def _in_order(results: Iterable[tuple[int, Transcript]]) -> Iterator[tuple[int, Transcript]]:
    """By index, each as soon as those before it have come. Batching finishes them out of order."""
    waiting, wanted = {}, 0
    for index, result in results:
        waiting[index] = result
        while wanted in waiting:
            yield wanted, waiting.pop(wanted)
            wanted += 1


def _warn_of_unused_flags(arguments: Namespace, formats: list[str]) -> None:
    def warn(names: Iterable[str], why: str) -> None:
        warn_no_effect([name for name in names if getattr(arguments, name) is not None], why)

    if arguments.align or arguments.retime:
        unused = [name for name in given(arguments, DecodeOptions) if name not in ALIGNING]
        warn(unused, "with --align" if arguments.align else "with --retime")
    else:
        warn(["encoding", "tier"], "without --align")
        warn([] if "json" in formats else ["nbest"], "without --format json")
    if arguments.retime:
        warn(["line_width", "cue_seconds", "max_cps"], "with --retime")
    elif not set(formats) & set(SUBTITLES):  # other timed formats have cues too, but do not hold them on screen
        warn(["line_width", "cue_seconds", "max_cps"] if formats == ["txt"] else ["max_cps"], "without srt or vtt")


def run_prepare(arguments: Namespace) -> int:
    options = parsed(arguments, PrepareOptions)
    paths, asr = prepare.recordings_of(options), load_recognizer(arguments)
    decoding = asr.options(**given(arguments, DecodeOptions))
    results = prepare.write_manifest(asr, paths, options, decoding, _settings_hash(arguments))
    if not results:
        return 2
    rows = [row for result in results for row in result.rows]
    kept, total = sum(row["end"] - row["start"] for row in rows), sum(result.seconds for result in results)
    say(f"Wrote {plural(len(rows), 'row')} to {options.out}: {human_time(kept)} of the {human_time(total)} recorded.")
    if by_model := sum(len(result.rows) for result in results if result.by_model):
        say(f"{by_model:,} of them are model-labelled. Correct them by hand, and never validate on them.")
    if left_out := prepare.left_out_totals(results):
        say(f"Left out, besides music, noise and silence ({options.out.with_suffix(prepare.LISTING)} lists each):")
        say(table([[why, human_time(seconds), plural(words, "word")] for why, (seconds, words) in left_out.items()]))
    if rows:
        suggest("check", options.out)
    elif all(result.by_model for result in results):
        say("The model was sure of nothing. Check that it knows this language, or lower --min-confidence.")
    else:
        say("Nothing matched. Check that the model knows this language, and that the transcripts belong to the audio.")
    return 2 if len(results) < len(paths) or not rows else 0
