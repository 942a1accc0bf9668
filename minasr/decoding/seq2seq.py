"""The core's token search, with what the core does without: shallow fusion, sampling, and a trace for word times.

Shapes: T encoder frames, D model width, V vocabulary size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minasr.core.ctc_decoding import TOKEN_THRESHOLD, Scorer
from minasr.core.masking import to_device
from minasr.core.seq2seq_decoding import Chooser, Hypothesis, LogitFilter, suppression, token_search
from minasr.decoding.scorers import HotwordScorer, OnceEach, scorers_for
from minasr.models.checkpoint import Checkpoint
from minasr.options import DecodeOptions
from minasr.text.repetition import is_loop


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


def search(
    checkpoint: Checkpoint,
    memory: Tensor,
    frames: Tensor,
    prompts: list[list[int]],
    options: DecodeOptions,
    filters: Sequence[LogitFilter] = (),
    temperature: float = 0.0,
) -> list[list[TracedHypothesis]]:
    """Each clip's hypotheses, best first. A temperature above 0 samples one instead, the same at every call."""
    model, beam = checkpoint.model, 1 if temperature else options.beam
    cache = model.decoder.new_cache(memory, frames, beam, capacity=model.max_length)
    cache.cross_queries = [] if options.words else None
    scorers = [OnceEach(each) if isinstance(each, HotwordScorer) else each for each in scorers_for(checkpoint, options)]
    # A scorer can draw a stray phrase into the beam, and dividing by the length would then favour a loop of it.
    usual_penalty = 0.0 if scorers else 1.0
    length_penalty = usual_penalty if options.length_penalty is None else options.length_penalty
    fusion = Fusion(scorers, checkpoint.tokenizer.end, beam, top_indices) if scorers else None
    inputs, max_tokens = to_device(torch.tensor(prompts), memory.device), model.max_length - len(prompts[0])
    if checkpoint.greedy_search and beam == 1 and not (filters or fusion or temperature):
        found = checkpoint.greedy_search(model, cache, inputs, checkpoint.tokenizer.end, max_tokens, length_penalty)
    else:
        found = token_search(
            model.next_logits,
            cache,
            inputs,
            checkpoint.tokenizer.end,
            max_tokens,
            beam=beam,
            length_penalty=length_penalty,
            filters=[suppression(model), *filters, *([fusion] if fusion else [])],
            choose=_sampler(temperature, memory.device) if temperature else top_indices,
        )
    if fusion:
        found = [list(map(fusion.removed_from, hypotheses)) for hypotheses in found]
    results = [[TracedHypothesis(**vars(hypothesis)) for hypothesis in hypotheses] for hypotheses in found]
    if queries := cache.cross_queries:  # the decoder has appended each layer's, step after step
        layers = len(model.decoder.layers)
        by_step = [torch.stack(queries[at : at + layers], dim=1) for at in range(0, len(queries), layers)]
        for best, *_ in results:
            best.steps = _steps(best, by_step)
    for row, (best, *_) in enumerate(results if fusion else ()):
        if is_loop(checkpoint.tokenizer.decode(best.tokens)):  # the scorers may have led it astray
            alone, unaided = slice(row, row + 1), replace(options, lm=None, hotwords=(), beam=1, nbest=1)
            (results[row],) = search(
                checkpoint, memory[alone], frames[alone], prompts[alone], unaided, filters, temperature
            )
    return results


def _sampler(temperature: float, device: torch.device) -> Chooser:
    generator = torch.Generator(device).manual_seed(round(10 * temperature))

    def sample(totals: Tensor, count: int) -> Tensor:
        """The Gumbel-max trick: the best after adding this noise is a sample from the softmax."""
        noise = -torch.empty_like(totals).exponential_(generator=generator).log()
        return top_indices(totals / temperature + noise, count)

    return sample


def top_indices(x: Tensor, count: int, columns: int = 512) -> Tensor:
    """As `x.topk(count).indices` for (rows, V), but a CPU ranks only a small part of each row."""
    if x.shape[1] < 32 * columns or count > columns // 8 or not x.is_cpu:
        return x.topk(count).indices
    # Folded into a table, the best values lie in the columns with the best maxima, or in the rest that did not fit.
    whole = x.shape[1] - x.shape[1] % columns
    best_columns = x[:, :whole].unflatten(1, (-1, columns)).amax(dim=1).topk(count).indices
    inside = (best_columns[:, :, None] + torch.arange(0, whole, columns)).flatten(1)
    indices = torch.cat([inside, torch.arange(whole, x.shape[1]).expand(len(x), -1)], dim=1)
    return indices.gather(1, x.gather(1, indices).topk(count).indices)


def _steps(hypothesis: Hypothesis, queries: list[Tensor]) -> list[TokenTrace]:
    """Follow one hypothesis through each step's (rows, layers, D) queries."""
    steps, log_prob_before = [], 0.0
    for candidate, of_all_rows in zip(hypothesis.path, queries, strict=False):
        steps.append(TokenTrace(math.exp(candidate.log_prob - log_prob_before), of_all_rows[candidate.row]))
        log_prob_before = candidate.log_prob
    if hypothesis.truncated:  # it has no end token, so its last step stands in
        steps += steps[-1:]
    return steps


# Shallow fusion in an encoder-decoder's search, as a filter of its log-probabilities.
#
# Shapes: V vocabulary size.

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
