"""Fine-tune a speech recogniser and score it, on minasr's core alone. Read this first.

    python examples/minimal.py facebook/wav2vec2-base-960h data/sample/train.jsonl data/sample/valid.jsonl my-model

The model is a CTC wav2vec2 or a Whisper. docs/reading-guide.md follows this program through the code.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np
import torch

from minasr.core import ctc_decoding, hf, seq2seq_decoding
from minasr.core.batching import collate, fill_batches, plan_epoch
from minasr.core.loop import make_optimizer, make_scaler, train_loop
from minasr.core.types import SAMPLE_RATE, Batch
from minasr.core.wer import word_error_rate
from minasr.core.whisper import Whisper


def read_corpus(manifest: Path) -> tuple[list[np.ndarray], list[str]]:
    """JSON Lines with `audio` and `text` -> each clip's (S,) samples, and its transcript."""
    rows = [json.loads(line) for line in manifest.read_text(encoding="utf-8").splitlines()]
    return [read_wave(manifest.parent / row["audio"]) for row in rows], [row["text"] for row in rows]


def read_wave(path: Path) -> np.ndarray:
    """A NumPy array or a sound file, of 16 kHz mono. `minasr train` takes any rate and any format."""
    if path.suffix == ".npy":
        return np.load(path)
    import soundfile

    wave, rate = soundfile.read(path, dtype="float32")
    if rate != SAMPLE_RATE or wave.ndim != 1:
        raise SystemExit(f"{path} is not 16 kHz mono. Convert it, or use `minasr train`.")
    return wave


def model_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a model folder")
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--language", default="en", help="for Whisper")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-seconds", type=float, help="default: 16 for CTC, and 120 for Whisper")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--precision", choices=("fp32", "bf16", "fp16"), help="default: fp16 on a GPU, else fp32")
    options = parser.parse_args()

    # 1. Load a plain nn.Module and its tokenizer.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, tokenizer, files = hf.load(model_folder(options.model))
    model.to(device)
    is_whisper = isinstance(model, Whisper)

    # 2. Turn texts into targets. CTC's is the characters. Whisper's is a prompt, the text and an end token, and with
    # teacher forcing the decoder reads all but the last of them and predicts all but the first.
    waves, texts = read_corpus(options.train)
    if is_whisper:
        prompt = tokenizer.prompt(options.language, "transcribe")
        targets = [[*prompt, *tokenizer.encode(text), tokenizer.end] for text in texts]
    else:
        targets = [tokenizer.encode(text) for text in texts]

    # 3. Bucket: clips of similar length share a batch, whose padded length is within a budget.
    budget = options.batch_seconds or (120 if is_whisper else 16)

    def padded_seconds(clips: list[np.ndarray]) -> np.ndarray:
        return np.array([30 if is_whisper else len(wave) / SAMPLE_RATE for wave in clips])

    def steps() -> Iterator[list[Batch]]:
        """Without end. A step is a list, since it may add up the gradients of several batches."""
        for epoch in count():
            for rows in plan_epoch(padded_seconds(waves), budget, seed=0, epoch=epoch):
                yield [collate([waves[row] for row in rows], [targets[row] for row in rows])]

    # 4. Train. With automatic mixed precision (AMP), matmuls run in 16 bits and the weights stay in 32.
    precision = options.precision or ("fp16" if device.type == "cuda" else "fp32")
    optimizer, scaler = make_optimizer(model, weight_decay=0.01), make_scaler(device, precision)
    updates = train_loop(
        model, steps(), optimizer, scaler, peak_lr=options.lr, total_steps=options.steps, precision=precision
    )
    for step, result in enumerate(updates, 1):
        print(f"step {step}: loss {result.loss_sum / result.count:.3f}")
    hf.save(options.out, model, files)  # for minasr and for Transformers

    # 5. Decode freely: the model sees no reference text. Only that gives a WER.
    model.eval()
    valid_waves, references = read_corpus(options.valid)
    for name, beam in (("greedy", 1), ("beam", 4)):
        hypotheses = []
        for rows in fill_batches(np.arange(len(valid_waves)), padded_seconds(valid_waves), budget):
            batch = [valid_waves[row] for row in rows]
            if is_whisper:
                hypotheses += seq2seq_decoding.decode(model, tokenizer, batch, prompt, beam)
            else:
                hypotheses += ctc_decoding.decode(model, tokenizer, batch, beam)
        print(f"{name} WER: {word_error_rate(references, hypotheses):.1%}")


if __name__ == "__main__":
    main()
