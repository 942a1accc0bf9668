"""Find the rows that cannot be used, before they cost a run."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data import audio
from minasr.data.corpus import Corpus
from minasr.files import FORMAT_VERSION, json_lines, write_atomically
from minasr.records import Clip
from minasr.utils import log, plural, progress_bar

SILENCE = 1e-4  # a peak below this, 80 dB under full scale, is not a recording of anything
NO_TRANSCRIPT = "it has no transcript; write one, run `minasr prepare`, or use --keep-empty if nobody speaks"
# The brief check decodes a corpus up to this size whole, and a sample of a larger one.
BRIEF_CLIPS, BRIEF_SECONDS, BRIEF_SAMPLE = 10_000, 5 * 3600, 200

Digests = dict[tuple, bytes]  # a clip's `identity` -> a hash of its samples


@dataclass
class Unusable:
    """The rows that were left out, and why."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    usable_seconds: float = 0.0  # of the corpus that rows were last removed from

    def add(self, clip: Clip, reason: str) -> None:
        place = {"where": clip.where, "audio": clip.audio, "source": clip.source, "line": clip.line}
        seconds = clip.seconds or (clip.end or clip.start) - clip.start  # 0 if it cannot be known
        self.rows.append({"format": FORMAT_VERSION, **place, "seconds": seconds, "reason": reason})

    def take_all(self) -> list[dict[str, Any]]:
        rows, self.rows = self.rows, []
        return rows

    def remove_from(self, corpus: Corpus, reasons: dict[int, str]) -> Corpus:
        keep = np.ones(len(corpus), bool)
        for index, reason in sorted(reasons.items()):
            self.add(corpus[index], reason)
            keep[index] = False
        self.usable_seconds = float(np.nansum(corpus.seconds[keep]))
        return corpus.select(keep)

    def write(self, path: Path) -> None:
        write_atomically(path, json_lines(self.rows))

    def share(self, since: int, total: int) -> float:
        """The share that the rows after the first `since` have of `total` rows, or of the audio if that is larger."""
        seconds = sum(row["seconds"] for row in self.rows[since:])
        return max(len(self.rows[since:]) / max(total, 1), seconds and seconds / (seconds + self.usable_seconds))

    def enforce_limit(self, since: int, total: int, allowed: float, what: str, listing: Path | None) -> None:
        """Warn of the rows added after the first `since`, or stop if their `share` is too large."""
        if not (rows := self.rows[since:]):
            return
        share = self.share(since, total)
        of_audio = " of the audio" if share > len(rows) / total else ""
        count = f"{len(rows):,} of {plural(total, f'{what} clip')} ({share:.1%}{of_audio}) cannot be used"
        examples = "".join(f"\n  {row['where']}: {row['reason']}" for row in rows[:5])
        if listing:
            examples += f"\nAll are listed in {listing}."
        if len(rows) == total:
            raise UserError(f"{count}:{examples}")
        if share > allowed:
            enough = np.ceil(100 * share) / 100
            raise UserError(f"{count}:{examples}\nMend them, or skip them with --max-unusable {enough:g}")
        log.warning("%s, and will be skipped:%s", count, examples)


def measure(
    corpus: Corpus, decode: str, needs_text: bool = False, needs_sound: bool = False
) -> tuple[dict[int, str], Digests]:
    """Fill in `corpus.seconds`. `decode` says how much to decode: "all", "brief" or "none".

    Returns why each bad row is bad, by index, and a digest of each decoded clip's samples, by `identity`.
    """
    problems: dict[int, str] = {}
    digests: Digests = {}

    def inspect(index: int, clip: Clip, decoding: bool) -> None:
        try:
            if not decoding:
                corpus.seconds[index] = audio.header_seconds(clip)
                return
            samples, peak, digest = 0, 0.0, hashlib.blake2b(digest_size=8)
            for block in audio.stream(clip):
                samples, peak = samples + len(block), max(peak, np.abs(block).max(initial=0))
                digest.update(block.tobytes())
            corpus.seconds[index], digests[identity(clip)] = samples / SAMPLE_RATE, digest.digest()
            if peak < SILENCE and (clip.text or needs_sound or not samples):
                problems[index] = "the audio is silent; check the recording"
        except audio.AudioError as error:
            problems[index] = error.reason

    def run(label: str, indices: np.ndarray, decoding: bool) -> None:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, progress_bar(label, len(indices)) as bar:
            for start in range(0, len(indices), 256):  # in portions, so that the queue stays small
                portion = indices[start : start + 256].tolist()
                bar.update(len(list(pool.map(lambda index: inspect(index, corpus[index], decoding), portion))))

    for index, clip in enumerate(corpus):
        if not clip.fetch and not os.path.isfile(clip.audio):
            problems[index] = audio.MISSING
        elif needs_text and not clip.text:
            problems[index] = NO_TRANSCRIPT
    present = np.delete(np.arange(len(corpus)), list(problems))
    if decode != "all":
        run("Reading headers", present[np.isnan(corpus.seconds[present])], decoding=False)
    if decode == "brief" and (len(corpus) > BRIEF_CLIPS or np.nansum(corpus.seconds) > BRIEF_SECONDS):
        present = present[corpus.seconds[present] < 120]
        present = present[:: len(present) // BRIEF_SAMPLE + 1]
        log.info("Checking the audio of %d of %d clips; `minasr check` checks all.", len(present), len(corpus))
    if decode != "none":
        run("Checking audio", present, decoding=True)
    return problems, digests


def identity(clip: Clip) -> tuple:
    """Equal for rows with the same audio: (file, start, end, which sound in the file)."""
    return clip.audio, clip.start, clip.end, (tuple(clip.embedded or ()), tuple(clip.channels), clip.track)


def is_model_labelled(clip: Clip) -> bool:
    return (clip.columns or {}).get("labelled_by") == "model"


def warn_of_model_labels(references: Iterable[Clip]) -> None:
    if count := sum(map(is_model_labelled, references)):
        log.warning(
            "A model wrote %s, so the score is agreement with that model. For an error rate, correct its labels by "
            "hand, and then change their labelled_by.",
            plural(count, "reference"),
        )
