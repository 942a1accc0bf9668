"""Several threads may read audio, from the very first file on."""

from pathlib import Path

import pytest
import soundfile

from helpers import noise, posix_only, run_python

# A garbage collection lets another thread run. In a fresh fork for each one that falls inside soundfile, a second
# thread does the same work at that moment. Prints each fork's exit status.
INTERRUPTED = """
import contextlib, gc, itertools, os, sys, threading, soundfile
from minasr.data import audio
from minasr.records import Clip
def work():
    with contextlib.suppress(audio.AudioError):
        audio.read(Clip(sys.argv[1], start=0.01))
def collected(phase, _):
    global seen
    litter.extend([set(), set(), set()])  # so that the next allocation collects again
    if phase == "stop" and sys._getframe(1).f_code.co_filename == soundfile.__file__ and (seen := seen + 1) == chosen:
        other = threading.Thread(target=work)
        other.start()
        other.join(0.02)
for chosen in itertools.count(1):
    if not os.fork():
        seen, litter = 0, []
        gc.callbacks.append(collected)
        gc.set_threshold(1, 10**6, 10**6)
        work()
        os._exit(0 if seen >= chosen else 3)
    print(status := os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    if status > 0:
        break
"""


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("name", ["whole.flac", "cut.flac"])
def test_two_threads_may_make_the_first_calls_to_libsndfile_at_once(name):
    soundfile.write("whole.flac", noise(1600), 16000)
    Path("cut.flac").write_bytes(Path("whole.flac").read_bytes()[:-300])
    *statuses, last = run_python("-c", INTERRUPTED, name, OMP_NUM_THREADS="1").stdout.split()
    assert set(statuses) == {"0"} and last == "3"
