"""CTC decoding: one forward pass gives every frame's log-probabilities, and a search reads the text off them.

Prefix beam search: Hannun et al., 2014, "First-Pass Large Vocabulary Continuous Speech Recognition using
Bi-Directional Recurrent DNNs". Shapes: T frames, V vocabulary size.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from minasr.core.ctc import CTCModel
from minasr.core.ctc_tokenizer import CharacterTokenizer
from minasr.core.masking import pad

TOKEN_THRESHOLD = 12.0  # a token this far below its frame's best (1 in 160,000) starts no new prefix
Labels = list[tuple[list[int], float]]  # (token ids, score), best first


@torch.inference_mode()
def decode(model: CTCModel, tokenizer: CharacterTokenizer, waves: Sequence[np.ndarray], beam: int = 1) -> list[str]:
    """One batch of 16 kHz clips -> their transcripts."""
    best_labels = [search(log_probs, tokenizer.blank, beam)[0] for log_probs in frame_log_probs(model, waves)]
    return [tokenizer.decode(tokens) for tokens, _ in best_labels]


def frame_log_probs(model: CTCModel, waves: Sequence[np.ndarray]) -> list[Tensor]:
    """For each clip, (T, V) on the CPU, without the padding."""
    audio, lengths = pad(waves)
    logits, frames = model.logits(audio.to(next(model.parameters()).device), lengths)
    log_probs = logits.float().log_softmax(dim=-1).cpu()
    return [row[:count] for row, count in zip(log_probs, frames.tolist(), strict=True)]


def search(log_probs: Tensor, blank: int, beam: int, scorers: Sequence["Scorer"] = ()) -> Labels:
    if beam == 1 and not scorers:
        return [greedy_search(log_probs, blank)]
    return prefix_beam_search(log_probs, blank, beam, scorers)


def greedy_search(log_probs: Tensor, blank: int) -> tuple[list[int], float]:
    """The best path's label and score. Repeats are merged first and blanks dropped second, so L, blank, L stays LL."""
    best = log_probs.max(dim=-1)
    tokens = [token for token in best.indices.unique_consecutive().tolist() if token != blank]
    return tokens, float(best.values.sum())


class Scorer(Protocol):
    """Shallow fusion: outside knowledge, such as a language model, adds to a prefix's log-probability."""

    def start(self) -> Any:
        """The state before any token."""

    def extend(self, state: Any, token: int) -> tuple[Any, float]:
        """The state after a token, and the token's score."""

    def finish(self, state: Any) -> float:
        """The score for ending here."""


@dataclass(eq=False, slots=True)
class Prefix:
    """A label so far, stored as its last token and a link to the rest."""

    parent: "Prefix | None"
    token: int
    states: list[Any]  # one for each scorer
    fusion_score: float

    def tokens(self) -> list[int]:
        prefix, tokens = self, []
        while prefix.parent:
            tokens.append(prefix.token)
            prefix = prefix.parent
        return tokens[::-1]


@dataclass(slots=True)
class Paths:
    """The log-probability of the paths that spell a prefix. Only those ending in a blank can repeat its last token."""

    blank: float = -math.inf
    non_blank: float = -math.inf

    def total(self) -> float:
        return _log_add(self.blank, self.non_blank)


def _log_add(a: float, b: float) -> float:
    if a < b:
        a, b = b, a
    return a if b == -math.inf else a + math.log1p(math.exp(b - a))


def prefix_beam_search(log_probs: Tensor, blank: int, beam: int, scorers: Sequence[Scorer] = ()) -> Labels:
    """Up to `beam` (label, score) pairs, best first. A label's probability sums all the paths that spell it."""
    children: dict[tuple[Prefix, int], Prefix] = {}

    def extended(prefix: Prefix, token: int) -> Prefix:
        if (prefix, token) not in children:
            steps = [scorer.extend(state, token) for scorer, state in zip(scorers, prefix.states, strict=True)]
            fusion_score = prefix.fusion_score + sum(score for _, score in steps)
            children[prefix, token] = Prefix(prefix, token, [state for state, _ in steps], fusion_score)
        return children[prefix, token]

    empty = Prefix(None, blank, [scorer.start() for scorer in scorers], 0.0)
    beams = {empty: Paths(blank=0.0)}
    likely = log_probs >= log_probs.amax(dim=-1, keepdim=True) - TOKEN_THRESHOLD  # (T, V)
    likely[:, blank] = False
    for frame, candidates in zip(log_probs.numpy(), likely.numpy(), strict=True):
        scores, tokens = frame.tolist(), candidates.nonzero()[0].tolist()
        next_beams: dict[Prefix, Paths] = defaultdict(Paths)
        for prefix, paths in beams.items():
            total = paths.total()
            same = next_beams[prefix]  # a blank, or the last token again, leaves the label as it is
            same.blank = total + scores[blank]
            same.non_blank = _log_add(same.non_blank, paths.non_blank + scores[prefix.token])
            for token in tokens:
                longer = next_beams[extended(prefix, token)]
                before = paths.blank if token == prefix.token else total
                longer.non_blank = _log_add(longer.non_blank, before + scores[token])
        ranked = sorted(next_beams.items(), key=lambda item: -item[1].total() - item[0].fusion_score)
        beams = dict(ranked[:beam])

    results = []
    for prefix, paths in beams.items():
        end_score = sum(scorer.finish(state) for scorer, state in zip(scorers, prefix.states, strict=True))
        score = paths.total() + prefix.fusion_score + end_score
        if score > -math.inf:
            results.append((prefix.tokens(), score))
    return sorted(results, key=lambda result: -result[1]) or [([], -math.inf)]
