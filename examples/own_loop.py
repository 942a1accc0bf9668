"""Fine-tune any minasr model with a loop of your own, on the public API alone.

python examples/own_loop.py facebook/wav2vec2-base-960h data/sample/train.jsonl data/sample/valid.jsonl my-model
"""

import argparse
import json
import random
from pathlib import Path

import torch

import minasr


def read_manifest(path: Path) -> list[dict]:
    """JSON Lines with `audio` and `text`. Paths start from the manifest's folder."""
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [{"audio": path.parent / row["audio"], "text": row["text"]} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("out")
    parser.add_argument("--language", help="for Whisper or MMS")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    train_rows, valid_rows = read_manifest(options.train), read_manifest(options.valid)
    checkpoint = minasr.load_checkpoint(options.model, language=options.language)
    model = checkpoint.model.to("cuda" if torch.cuda.is_available() else "cpu").train()  # a plain nn.Module
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, total_steps=options.steps)

    for step in range(1, options.steps + 1):
        rows = random.sample(train_rows, options.batch_size)
        batch = checkpoint.collate([row["audio"] for row in rows], [row["text"] for row in rows])
        output = model(batch)  # also has .logits and .hidden_states, for a loss of your own
        optimizer.zero_grad()
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        print(f"step {step}: loss {output.loss.item():.3f}")

    checkpoint.save(options.out)  # for minasr and for Transformers
    for name in (options.model, options.out):
        asr = minasr.load(name, language=options.language)
        print(f"{name}: WER {minasr.evaluate(asr, valid_rows).wer:.1%}")


if __name__ == "__main__":
    main()
