"""Write a model as ARPA text. families/fusion/token_model.py reads it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minasr.families.fusion import token_model
from minasr.lm.kneser_ney import Model
from minasr.utils import FORMAT_VERSION


def header_line(settings: dict[str, Any]) -> str:
    """Other programs take it for a comment."""
    return token_model.HEADER + json.dumps({"format": FORMAT_VERSION, **settings}) + "\n"


def arpa_lines(model: Model, token_names: Sequence[str]) -> Iterator[str]:
    names = np.array([token_model.START, token_model.END, *token_names], object)
    yield "\n\\data\\\n"
    yield from (f"ngram {n}={len(each.keys) + (n == 1)}\n" for n, each in enumerate(model.orders, 1))
    for n, ngrams in enumerate(model.orders, 1):
        yield f"\n\\{n}-grams:\n"
        if n == 1:
            yield f"{np.log10(model.unknown_prob):.6f}\t{token_model.UNKNOWN}\n"
        shifts, mask = np.arange(n - 1, -1, -1, dtype=np.uint64) * np.uint64(model.bits), np.uint64(2**model.bits - 1)
        words = names[(ngrams.keys[:, None] >> shifts & mask).astype(int)]  # (n-grams, n)
        log_probs, backoffs = np.log10(ngrams.probs.clip(min=1e-99)), np.log10(ngrams.backoffs)
        for log_prob, own, backoff in zip(log_probs.tolist(), words, backoffs.tolist(), strict=True):
            yield f"{log_prob:.6f}\t{' '.join(own)}" + (f"\t{backoff:.6f}\n" if backoff else "\n")
    yield "\n\\end\\\n"
