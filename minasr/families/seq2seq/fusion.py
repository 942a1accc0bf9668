"""Shallow fusion in an encoder-decoder's search, as a filter of its log-probabilities.

Shapes: V vocabulary size.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from minasr.core.ctc_decoding import TOKEN_THRESHOLD, Scorer
from minasr.core.seq2seq_decoding import Chooser, Hypothesis

CANDIDATES = 24  # of each row's tokens, only so many of the likeliest are scored, and the others are ruled out


class Fusion:
    def __init__(self, scorers: Sequence[Scorer], end: int, beam: int, top_indices: Chooser) -> None:
        self.scorers, self.end, self.count, self.top_indices = scorers, end, max(CANDIDATES, 2 * beam), top_indices
        self.states: dict[tuple[int, ...], list[Any]] = {(): [scorer.start() for scorer in scorers]}  # by history

    def __call__(self, log_probs: Tensor, histories: list[list[int]]) -> None:
        """Changes (rows, V) in place."""
        tokens = self.top_indices(log_probs, min(self.count, log_probs.shape[1]))
        fused = []
        for history, own, values in zip(histories, tokens.tolist(), log_probs.gather(1, tokens).tolist(), strict=True):
            states, floor = self._states_after(tuple(history)), values[0] - TOKEN_THRESHOLD
            pairs = zip(own, values, strict=True)
            fused.append(
                [value + self._score(states, token) if value >= floor else -torch.inf for token, value in pairs]
            )
        log_probs.fill_(-torch.inf).scatter_(1, tokens, torch.tensor(fused, device=log_probs.device))

    def _states_after(self, history: tuple[int, ...]) -> list[Any]:
        if history not in self.states:
            before = zip(self.scorers, self._states_after(history[:-1]), strict=True)
            self.states[history] = [scorer.extend(state, history[-1])[0] for scorer, state in before]
        return self.states[history]

    def _score(self, states: list[Any], token: int) -> float:
        total = 0.0
        for scorer, state in zip(self.scorers, states, strict=True):
            total += scorer.finish(state) if token == self.end else scorer.extend(state, token)[1]
        return total

    def removed_from(self, hypothesis: Hypothesis) -> Hypothesis:
        """The same with the model's own log-probabilities, for confidences and guards. Its score stays fused."""
        path, added = [], 0.0
        for count, candidate in enumerate(hypothesis.path):
            added += self._score(self._states_after(tuple(hypothesis.tokens[:count])), candidate.token)
            path.append(candidate._replace(log_prob=candidate.log_prob - added))
        return replace(hypothesis, log_prob=hypothesis.log_prob - added, path=path)
