"""Load a CTC folder, train it on arrays, save it and score it, with only the core's packages.

.ci/core-only runs this in such an environment, and test_layout.py with all other packages hidden.
"""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import torch

import minasr
from minasr.core import ctc_decoding

ROOT = Path(__file__).parents[2]
START = ROOT / "tests" / "released" / "f6c5dc1" / "start" / "ctc"
TONES = {"D": 300, "O": 2500}  # each letter is a tone
texts = ["DO", "OD", "DOD"]
waves = [np.sin(np.repeat([TONES[letter] for letter in text], 2400).cumsum() * 2 * np.pi / 16000) for text in texts]
waves = [wave.astype(np.float32) for wave in waves]

for text, wave in zip(texts, waves, strict=True):
    np.save(f"{text}.npy", wave)
Path("tones.jsonl").write_text("".join(json.dumps({"audio": f"{text}.npy", "text": text}) + "\n" for text in texts))
sys.argv = ["minimal.py", str(START), "tones.jsonl", "tones.jsonl", "first", "--steps", "200", "--lr", "0.01"]
runpy.run_path(str(ROOT / "examples" / "minimal.py"), run_name="__main__")

checkpoint = minasr.load_checkpoint("first")
optimizer = torch.optim.AdamW(checkpoint.model.parameters(), lr=1e-3)
for _ in range(20):
    optimizer.zero_grad()
    checkpoint.model(checkpoint.collate(waves, texts)).loss.backward()
    optimizer.step()
checkpoint.save("second")

before, after = (
    minasr.score(texts, ctc_decoding.decode(each.model, each.tokenizer, waves)).wer
    for each in map(minasr.load_checkpoint, (START, "second"))
)
assert before >= 1 and after == 0, (before, after)
