"""How readable subtitles are, and how well --retime mends them: python benchmarks/subtitles.py MANIFEST MODEL FOLDER

It joins the manifest's clips into 6 minutes. For --retime, each clip is a cue that is 3 s late and 4% slow.
"""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import soundfile

from minasr.align.subtitles import FUNCTION_WORDS, clock
from minasr.align.transcripts import cues_in

from harness import print_table, read_manifest


def main(manifest: str, model: str, folder: str) -> None:
    waves, old, starts, now = [], "", [], 0.0
    for row in read_manifest(Path(manifest)):
        waves.append(wave := np.pad(soundfile.read(row["audio"])[0], (0, 4800)))
        levels = wave[: len(wave) // 320 * 320].reshape(-1, 320).std(axis=1)  # of 20 ms, so that a click is no speech
        loud = now + 0.02 * np.flatnonzero(levels > 0.15 * levels.max())[[0, -1]]
        start, end = (clock(3 + 1.04 * time, ",") for time in loud)
        old += f"{len(waves)}\n{start} --> {end}\n{row['text'].capitalize()}.\n\n"
        starts.append(loud[0])
        if (now := now + len(wave) / 16000) >= 360:
            break
    soundfile.write(recording := Path(folder, "joined.flac"), np.concatenate(waves), 16000)
    Path(folder, "old.srt").write_text(old)

    def transcribe(*flags: object) -> list:
        command = [sys.executable, "-m", "minasr", "transcribe", "--checkpoint", model, recording, *flags]
        return cues_in(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)

    cues, retimed = transcribe("--format", "srt"), transcribe("--retime", Path(folder, "old.srt"))
    assert [cue.lines for cue in retimed] == [cue.lines for cue in cues_in(old)]
    upper_lines = [cue.lines[0].split()[-1].lower() for cue in cues if len(cue.lines) == 2]
    found = {
        "cues over 20 characters a second": [len(" ".join(cue.lines)) / (cue.end - cue.start) > 20 for cue in cues],
        "cues that overlap the next": [before.end > after.start for before, after in pairwise(cues)],
        "breaks after a function word": [word in FUNCTION_WORDS or len(word) < 3 for word in upper_lines],
        "retimed starts within 0.3 s": [
            abs(cue.start - start) <= 0.3 for cue, start in zip(retimed, starts, strict=True)
        ],
    }
    print_table([model, ""], [[name, f"{sum(each)} of {len(each)}"] for name, each in found.items()])


if __name__ == "__main__":
    main(*sys.argv[1:])
