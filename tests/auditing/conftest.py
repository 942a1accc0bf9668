from dataclasses import replace

import numpy as np
import pytest
import soundfile

from minasr.decoding.recognizer import Recognizer
from minasr.records import Decoded, Word

from helpers import noise

VOCABULARY = "the of and to in river market window yellow doctor seven morning garden paper music winter bridge coffee"


@pytest.fixture
def spoken(tmp_path, monkeypatch):
    """Makes rows whose clips are noise. Any model transcribes each as its row's `said`, with its `confidence`."""
    script = {}  # a clip's length in samples -> its row

    def decode(self, recordings, options, label):
        for index, recording in enumerate(recordings):
            row = script[sum(map(len, recording.stream()))]
            result = Decoded(row["said"], [Word(word, 0, 1, row["confidence"]) for word in row["said"].split()])
            make.decoded += 1
            yield index, result if options.words else replace(result, words=[])

    def make(count):
        random, rows = np.random.default_rng(len(script)), []
        for _ in range(count):
            samples, text = 32_000 + len(script), " ".join(random.choice(VOCABULARY.split(), 8))
            soundfile.write(path := tmp_path / f"{len(script)}.wav", noise(samples), 16000)
            rows.append({"audio": str(path), "text": text, "speaker": "a", "said": text, "confidence": 0.99})
            script[samples] = rows[-1]
        return rows

    make.decoded = 0
    monkeypatch.setattr(Recognizer, "decode", decode)
    return make
