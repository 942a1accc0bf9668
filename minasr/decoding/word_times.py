"""Word times. CTC and the transducer give each token its frames, which only need grouping into words. An
encoder-decoder gives none, so they come from dynamic time warping over its cross-attention.

Shapes: T encoder frames, D model width, H heads, L tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby, pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minasr.core.features import WINDOW, log_mel
from minasr.core.seq2seq_decoding import Hypothesis
from minasr.models.checkpoint import Checkpoint
from minasr.models.subwords import SubwordTokenizer
from minasr.records import Word
from minasr.text.normalizers import written_without_spaces


@lru_cache(maxsize=4)
def token_bytes(tokenizer: Any, count: int) -> list[bytes]:
    """What each token adds to a text, in UTF-8, since a token may hold only a part of a character."""
    if isinstance(tokenizer, SubwordTokenizer):
        return [tokenizer.pieces.get(token, b"") for token in range(count)]
    # `decode` strips spaces, so each token is decoded between two letters.
    letter = next((token for token in range(count) if tokenizer.decode([token]).isalpha()), 0)
    before = len(tokenizer.decode([letter]))
    after = len(tokenizer.decode([letter, letter])) - before
    return [tokenizer.decode([letter, token, letter])[before : -after or None].encode() for token in range(count)]


def shifted(words: list[Word], seconds: float) -> list[Word]:
    return [replace(word, start=round(word.start + seconds, 3), end=round(word.end + seconds, 3)) for word in words]


def group_words(pieces: Sequence[str]) -> list[list[int]]:
    """The indices of each word's tokens. In a script without spaces, each token is a word."""
    words: list[list[int]] = []
    boundary = True
    for index, piece in enumerate(pieces):
        boundary |= piece[:1].isspace() or (piece[:1].isalpha() and written_without_spaces(piece[:1]))
        if piece.strip():
            if boundary:
                words.append([])
            words[-1].append(index)
            boundary = piece[-1].isspace()
    return words


def _spoken(word: list[int], pieces: Sequence[str]) -> list[int]:
    """A word's tokens without its punctuation, which has no sound and so no time."""
    return [at for at in word if any(map(str.isalnum, pieces[at]))] or word


class TimedToken(NamedTuple):
    piece: bytes  # with any space before it
    start: float
    end: float
    prob: float


def words_of(timed: Sequence[TimedToken]) -> list[Word]:
    """Timed tokens -> timed words."""
    tokens = _whole_characters(timed)
    pieces, words = [token.piece.decode(errors="ignore") for token in tokens], []
    for word in group_words(pieces):
        spoken = _spoken(word, pieces)
        start, end = tokens[spoken[0]].start, tokens[spoken[-1]].end
        text, confidence = "".join(pieces[at] for at in word).strip(), fmean(tokens[at].prob for at in word)
        words.append(Word(text, round(start, 3), round(max(start, end), 3), confidence))
    return words


def _whole_characters(tokens: Sequence[TimedToken]) -> list[TimedToken]:
    """The tokens that spell one character, byte by byte, become one."""
    merged: list[TimedToken] = []
    for token in tokens:
        if merged and b"\x80" <= token.piece < b"\xc0":  # it begins with one of UTF-8's continuation bytes
            first = merged.pop()
            token = TimedToken(first.piece + token.piece, first.start, token.end, min(first.prob, token.prob))
        merged.append(token)
    return merged


class TokenTrace(NamedTuple):
    """What word times need to know of a token."""

    prob: float
    queries: Tensor  # (layers, D): those of the cross-attention that chose it


@dataclass
class TracedHypothesis(Hypothesis):
    steps: list[TokenTrace] = field(default_factory=list)  # for each token, and one more for where the last one ends

    def keeping(self, positions: list[int]) -> "TracedHypothesis":
        """The same, with only the tokens at these positions."""
        after = positions[-1] + 1 if positions else 0
        steps = [self.steps[at] for at in (*positions, after)] if self.steps else []
        return replace(self, tokens=[self.tokens[at] for at in positions], steps=steps)


def from_attention(
    checkpoint: Checkpoint, memory: Tensor, hypothesis: TracedHypothesis, wave: np.ndarray
) -> list[Word]:
    """The words of one clip, from its (1, T, D) encoder output and the steps of the search."""
    tokens, steps = hypothesis.tokens, hypothesis.steps
    if not tokens:
        return []
    frame_seconds = checkpoint.frame_seconds
    samples = F.pad(torch.from_numpy(wave), (0, max(WINDOW - len(wave), 0)))
    loudness = log_mel(samples[None], 80)[0].amax(dim=1)  # 100 frames a second
    loudness = F.max_pool1d(loudness[None], round(frame_seconds * 100), ceil_mode=True)[0, : memory.shape[1]]
    attention = _cross_attention(checkpoint, memory, len(loudness), torch.stack([step.queries for step in steps]))
    starts = dynamic_time_warping(attention)

    texts = [checkpoint.tokenizer.decode(tokens[:count]) for count in range(len(tokens) + 1)]
    pieces = [text[len(before) :] for before, text in pairwise(texts)]
    words = []
    for word in group_words(pieces):
        spoken = _spoken(word, pieces)
        first = starts[spoken[0]]
        last = max(starts[spoken[-1] + 1], first + 1)
        weights = attention[spoken[0] : spoken[-1] + 1, first:last].max(axis=0).clip(min=0)
        span = _without_silence(loudness[first:last].numpy(), weights)
        start, end = (round((first + frame) * frame_seconds, 3) for frame in span)
        text = "".join(pieces[at] for at in word).strip()
        words.append(Word(text, start, end, confidence=fmean(steps[at].prob for at in word)))
    # Two words can be given the same frame; they still come out in order.
    for at in range(len(words) - 2, -1, -1):
        words[at] = replace(words[at], end=max(min(words[at].end, words[at + 1].start), words[at].start))
    return words


def _cross_attention(checkpoint: Checkpoint, memory: Tensor, frames: int, queries: Tensor) -> np.ndarray:
    """(1, T, D) memory and (L, layers, D) queries -> (L, frames): how much each token draws on each frame of audio."""
    decoder, layers = checkpoint.model.decoder, queries.shape[1]
    alignment_heads = [(layer, head) for layer, head in checkpoint.model.generation.alignment_heads if layer < layers]
    upper_half = [(layer, head) for layer in range(layers // 2, layers) for head in range(decoder.heads)]
    maps = []
    for layer, pairs in groupby(sorted(alignment_heads or upper_half), key=lambda pair: pair[0]):
        attention = decoder.layers[layer].encoder_attn
        # The padding is cut off after the projection, since torch caches a kernel of a megabyte for each new shape.
        all_keys = attention.split_heads(attention.k_proj(memory))[0, :, :frames].float()  # (H, frames, D/H)
        all_queries = attention.split_heads(queries[None, :, layer])[0].float() / all_keys.shape[2] ** 0.5
        for _, head in pairs:
            weights = (all_queries[head] @ all_keys[head].T).softmax(dim=-1)
            # Compare tokens within each frame, since some frames draw every token's attention.
            centred = weights - weights.mean(dim=0)
            spread = centred.square().mean(dim=0).sqrt()
            maps.append(centred / (spread + 0.1 / frames))  # a frame that draws next to none says little
    return median_filter(torch.stack(maps).mean(dim=0)).cpu().numpy()


def median_filter(x: Tensor, width: int = 7) -> Tensor:
    """Along the rows of (L, T). Half a bubble sort of shifted copies, since `median` sorts each window on its own."""
    shifts = list(F.pad(x, (width // 2, width // 2), mode="replicate").unfold(1, width, 1).unbind(2))
    for last in range(width - 1, width // 2 - 1, -1):
        for at in range(last):
            shifts[at : at + 2] = torch.minimum(*shifts[at : at + 2]), torch.maximum(*shifts[at : at + 2])
    return shifts[width // 2]


def dynamic_time_warping(attention: np.ndarray) -> list[int]:
    """The first frame of each row, on the path that only moves forward and gathers the most attention."""
    rows, frames = attention.shape
    running = np.pad(attention.astype(float).cumsum(axis=1), ((0, 0), (1, 0)))  # attention before each frame
    best, entries = running[0], []  # best[t]: the most that the rows so far gather from the frames before t
    for row in range(1, rows):
        gains = best - running[row]
        peaks = np.maximum.accumulate(gains)
        entries.append(np.maximum.accumulate(np.where(gains >= peaks, np.arange(frames + 1), 0)))
        best = peaks + running[row]
    starts = [frames]
    for entry in reversed(entries):
        starts.append(int(entry[starts[-1]]))
    return [min(start, frames - 1) for start in [0, *starts[:0:-1]]]


def _without_silence(loudness: np.ndarray, weights: np.ndarray) -> tuple[int, int]:
    """The path gives pauses to the words beside them. Keep the stretch of sound that drew most attention."""
    sounding = np.flatnonzero(loudness > loudness.max() - 3)
    stretches = np.split(sounding, np.flatnonzero(np.diff(sounding) > 10) + 1)
    chosen = max(stretches, key=lambda stretch: weights[stretch].sum())
    return int(chosen[0]), int(chosen[-1]) + 1
