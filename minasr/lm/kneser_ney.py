"""Estimate an n-gram model with interpolated modified Kneser-Ney smoothing, and write it as ARPA text.

Chen and Goodman, 1998, "An Empirical Study of Smoothing Techniques for Language Modeling".

An n-gram is one 64-bit number, whose lowest bits are its last token. So counting is sorting, and NumPy does all of it.
"""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minasr.decoding import ngrams as arpa
from minasr.files import FORMAT_VERSION

START, END, FIRST_TOKEN = 0, 1, 2  # ids: <s> and </s> come first, and the checkpoint's tokens follow
TOKENS_AT_ONCE = 4_000_000
MOST_NGRAMS = 2_000_000  # rare ones are pruned to stay within this, so that the model loads in seconds


class Counts(NamedTuple):
    """The n-grams of one order, with their counts."""

    keys: np.ndarray  # sorted
    counts: np.ndarray  # how often each occurs
    adjusted: np.ndarray  # below the highest order, its continuation count: how many different tokens come before it


@dataclass
class Ngrams:
    """The n-grams of one order with their probabilities, as an ARPA file has them."""

    keys: np.ndarray
    probs: np.ndarray
    backoffs: np.ndarray  # what the next lower order's probability is multiplied by, after this n-gram as context


class Model(NamedTuple):
    orders: list[Ngrams]  # from the 1-grams up
    unknown_prob: float  # of a token that the text lacks
    bits: int  # for each token in a key


def bits_for(vocabulary_size: int) -> int:
    return (vocabulary_size + FIRST_TOKEN - 1).bit_length()


def estimate(sentences: Iterable[Sequence[int]], vocabulary_size: int, order: int) -> Model | None:
    """None if there are no sentences."""
    bits = bits_for(vocabulary_size)
    keys, counts = _count(sentences, order, bits)
    if not len(keys):
        return None
    tables = _all_orders(keys, counts, order, bits)
    threshold = _pruning_threshold(tables)
    model = Model([], 0.0, bits)
    for n, table in enumerate(tables, 1):
        # Each n-gram gives up a little of its count, and one that is pruned all of it, to the order below.
        kept = (table.counts >= threshold) | (n == 1)
        contexts, context_of = np.unique(table.keys >> np.uint64(bits), return_inverse=True)
        totals = np.bincount(context_of, table.adjusted)
        discounted = kept * (table.adjusted - _discounts(table.adjusted)) / totals[context_of]
        left_over = 1 - np.bincount(context_of, discounted)
        keys, discounted, context_of = table.keys[kept], discounted[kept], context_of[kept]
        if n == 1:
            model = model._replace(unknown_prob=float(left_over[0]) / (vocabulary_size + 1))
            probs = discounted + model.unknown_prob
            keys, probs = np.append(np.uint64(START), keys), np.append(0.0, probs)  # <s> is only ever a context
        else:
            lower = model.orders[-1]
            lower_probs = lower.probs[lower.keys.searchsorted(_suffix(keys, n - 1, bits))]
            probs = discounted + left_over[context_of] * lower_probs
            used = np.unique(context_of)
            lower.backoffs[lower.keys.searchsorted(contexts[used])] = left_over[used]
        if not len(keys):
            break
        model.orders.append(Ngrams(keys, probs, np.ones(len(keys))))
    return model


def _suffix(keys: np.ndarray, tokens: int, bits: int) -> np.ndarray:
    return keys & np.uint64((1 << tokens * bits) - 1)


def _count(sentences: Iterable[Sequence[int]], order: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The highest order's n-grams. Each sentence is padded with <s>, so that every token ends an n-gram."""
    keys, counts = np.zeros(0, np.uint64), np.zeros(0, np.int64)
    for tokens in _in_chunks(sentences, order):
        ngrams = np.zeros(len(tokens) - order + 1, np.uint64)
        for place in range(order):
            ngrams = ngrams << np.uint64(bits) | tokens[place : place + len(ngrams)]
        new_keys, new_counts = np.unique(ngrams[tokens[order - 1 :] != START], return_counts=True)
        keys, counts = _summed(np.concatenate([keys, new_keys]), np.concatenate([counts, new_counts]))
    return keys, counts


def _in_chunks(sentences: Iterable[Sequence[int]], order: int) -> Iterator[np.ndarray]:
    """The padded sentences end to end, about TOKENS_AT_ONCE at a time, with room made for the ids of <s> and </s>."""
    chunk, starts, end = array("i"), [START - FIRST_TOKEN] * (order - 1), END - FIRST_TOKEN
    for sentence in sentences:
        if len(chunk) >= TOKENS_AT_ONCE:
            yield (np.array(chunk) + FIRST_TOKEN).astype(np.uint64)
            chunk = array("i")
        chunk.extend([*starts, *sentence, end])
    if chunk:
        yield (np.array(chunk) + FIRST_TOKEN).astype(np.uint64)


def _summed(keys: np.ndarray, *values: np.ndarray) -> tuple[np.ndarray, ...]:
    """The different keys in order, and the sums of their values."""
    order = keys.argsort(kind="stable")
    keys = keys[order]
    firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    return keys[firsts], *(np.add.reduceat(each[order], firsts) for each in values)


def _all_orders(keys: np.ndarray, counts: np.ndarray, order: int, bits: int) -> list[Counts]:
    """Kneser and Ney's idea: a lower order matters only in a new context, so it counts contexts and not occurrences.

    Nothing can come before a sentence's start, so n-grams that begin with it keep their true counts.
    """
    tables, adjusted = list[Counts](), counts
    for n in range(order, 1, -1):
        suffixes = _suffix(keys, n - 1, bits)
        has_two_starts = suffixes >> np.uint64((n - 2) * bits) == START  # padding, which makes it a shorter n-gram
        tables.append(Counts(keys[~has_two_starts], counts[~has_two_starts], adjusted[~has_two_starts]))
        keys, counts, adjusted = _summed(suffixes, counts, np.where(has_two_starts, counts, 1))
    return [Counts(keys, counts, adjusted), *reversed(tables)]


def _pruning_threshold(tables: list[Counts]) -> int:
    """An n-gram's parts occur at least as often as it does, so pruning by this leaves none without them."""
    counts = np.concatenate([table.counts for table in tables])
    return 1 if len(counts) <= MOST_NGRAMS else int(np.partition(counts, -MOST_NGRAMS - 1)[-MOST_NGRAMS - 1]) + 1


def _discounts(counts: np.ndarray) -> np.ndarray:
    """For each n-gram. There is one discount for a count of 1, one for 2, and one for more."""
    seen = np.bincount(counts.clip(max=5), minlength=6)  # how many n-grams have each count
    discounts = np.array([0.5, 1.0, 1.5])  # for a text too small to estimate them from
    if seen[1:5].all():
        ratio = seen[1] / (seen[1] + 2 * seen[2])
        estimated = np.array([count - (count + 1) * ratio * seen[count + 1] / seen[count] for count in (1, 2, 3)])
        discounts = estimated if (estimated > 0).all() else discounts
    return discounts[counts.clip(max=3) - 1]


def header_line(settings: dict[str, Any]) -> str:
    """The settings that decoding/ngrams.py reads. Other programs take the line for a comment."""
    return arpa.HEADER + json.dumps({"format": FORMAT_VERSION, **settings}) + "\n"


def arpa_lines(model: Model, token_names: Sequence[str]) -> Iterator[str]:
    names = np.array([arpa.START, arpa.END, *token_names], object)
    yield "\n\\data\\\n"
    yield from (f"ngram {n}={len(each.keys) + (n == 1)}\n" for n, each in enumerate(model.orders, 1))
    for n, ngrams in enumerate(model.orders, 1):
        yield f"\n\\{n}-grams:\n"
        if n == 1:
            yield f"{np.log10(model.unknown_prob):.6f}\t{arpa.UNKNOWN}\n"
        shifts, mask = np.arange(n - 1, -1, -1, dtype=np.uint64) * np.uint64(model.bits), np.uint64(2**model.bits - 1)
        words = names[(ngrams.keys[:, None] >> shifts & mask).astype(int)]  # (n-grams, n)
        log_probs, backoffs = np.log10(ngrams.probs.clip(min=1e-99)), np.log10(ngrams.backoffs)
        for log_prob, own, backoff in zip(log_probs.tolist(), words, backoffs.tolist(), strict=True):
            yield f"{log_prob:.6f}\t{' '.join(own)}" + (f"\t{backoff:.6f}\n" if backoff else "\n")
    yield "\n\\end\\\n"
