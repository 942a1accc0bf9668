"""Import `soundfile` from here, and any number of threads may call it.

cffi builds the C type of each libsndfile function at its first call, and aborts the process if two threads build one at
once. So the first calls are made here, while Python's import lock keeps the other threads waiting.
"""

import io

import numpy as np
import soundfile

with soundfile.SoundFile(io.BytesIO(), "w+", 8000, 1, "FLOAT", format="WAV") as _sound:
    _sound.write(np.zeros(1, np.float32))
    for _dtype in ("float32", "int16"):
        _sound.seek(0)
        _sound.read(dtype=_dtype)
str(soundfile.LibsndfileError(1))  # even the wording of an error is a call
