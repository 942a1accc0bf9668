"""Score one encoder-decoder both ways: python examples/teacher_forcing.py RUN MANIFEST.jsonl"""

import json
import sys
from pathlib import Path

import torch

import minasr


@torch.no_grad()
def main(name: str, manifest: str) -> None:
    free = minasr.evaluate(minasr.load(name), manifest)
    checkpoint, guesses = minasr.load_checkpoint(name), []
    for row in map(json.loads, Path(manifest).read_text(encoding="utf-8").splitlines()):
        batch = checkpoint.collate([Path(manifest).parent / row["audio"]], [row["text"]])
        # The mistake: every token is predicted after reading the reference up to that point.
        tokens = checkpoint.model(batch).logits[0].argmax(dim=-1)
        guesses.append(checkpoint.tokenizer.decode(tokens.tolist()))
    forced = minasr.score(free.references, guesses, free.normalizer)
    print(f"Errors in the argmax of teacher-forced logits (not a WER): {forced.wer:.1%}")
    print(f"WER, decoding freely: {free.wer:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
