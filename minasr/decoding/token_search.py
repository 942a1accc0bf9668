"""Beam search over tokens. Greedy decoding and sampling are the same loop with one beam.

Sutskever et al., 2014, "Sequence to Sequence Learning with Neural Networks". The length penalty and the stopping rule
are Transformers' defaults. Shapes: B clips, P prompt tokens, V vocabulary size; each clip has `beam` rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from minasr.models.masking import to_device
from minasr.models.transformer import KVCache

# Sets the (rows, V) log-probabilities of forbidden tokens to -inf, given each row's tokens so far.
LogitFilter = Callable[[Tensor, list[list[int]]], None]


class Candidate(NamedTuple):
    """A row's tokens so far, and one more."""

    log_prob: float  # of them all
    row: int
    token: int


class Step(NamedTuple):
    """What word times need to know of a token."""

    prob: float
    queries: Tensor  # (layers, D): those of the cross-attention that chose it


@dataclass
class Hypothesis:
    tokens: list[int]  # without the prompt and the end token
    log_prob: float
    score: float  # log_prob / length ** penalty, where the length counts the end token
    truncated: bool = False  # it reached the length limit without ending
    path: list[Candidate] = field(default_factory=list)  # how the search came to it, the end token included
    steps: list[Step] = field(default_factory=list)  # for each token, and one more that shows where the last one ends

    def keeping(self, positions: list[int]) -> "Hypothesis":
        """The same, with only the tokens at these positions."""
        after = positions[-1] + 1 if positions else 0
        steps = [self.steps[at] for at in (*positions, after)] if self.steps else []
        return replace(self, tokens=[self.tokens[at] for at in positions], steps=steps)


def token_search(
    next_logits: Callable[[Tensor, KVCache], Tensor],
    cache: KVCache,
    prompts: Tensor,
    end: int,
    max_tokens: int,
    beam: int = 1,
    length_penalty: float = 1.0,
    filters: Sequence[LogitFilter] = (),
    temperature: float = 0.0,
    generator: torch.Generator | None = None,
) -> list[list[Hypothesis]]:
    """(B, P) prompts -> for each clip, up to `beam` hypotheses, best first. The cache is used up."""
    finished: list[list[Hypothesis]] = [[] for _ in prompts]
    clips = list(range(len(prompts)))  # those still being searched
    histories: list[list[int]] = [[] for _ in range(len(clips) * beam)]
    paths: list[list[Candidate]] = [[] for _ in histories]
    # A clip's beams start out identical, so only its first is live.
    totals = [-math.inf if row % beam else 0.0 for row in range(len(histories))]
    inputs = prompts.repeat_interleave(beam, dim=0)  # the first pass is the prefill; later ones take one token

    for length in range(1, max_tokens + 1):
        log_probs = next_logits(inputs, cache).float().log_softmax(dim=-1)  # (rows, V)
        for logit_filter in filters:
            logit_filter(log_probs, histories)
        log_probs += to_device(torch.tensor(totals), prompts.device)[:, None]
        candidates = _best_candidates(log_probs, beam, temperature, generator)

        next_beams = {}  # a clip's slot in the batch -> its candidates that go on
        for slot, clip in enumerate(clips):
            live = []
            for rank, candidate in enumerate(candidates[slot]):
                total, row, token = candidate
                if token != end and length < max_tokens:
                    live.append(candidate)
                elif rank < beam and total > -math.inf:
                    tokens = histories[row] + ([] if token == end else [token])
                    score = total / length**length_penalty
                    finished[clip].append(Hypothesis(tokens, total, score, token != end, paths[row] + [candidate]))
            finished[clip] = sorted(finished[clip], key=lambda hypothesis: -hypothesis.score)[:beam]
            if live and _can_improve(finished[clip], live[0].log_prob / length**length_penalty, beam):
                dead_beams = [live[0]._replace(log_prob=-math.inf)] * (beam - len(live))
                next_beams[slot] = live[:beam] + dead_beams
        if not next_beams:
            break

        slots = _fill_gaps(list(next_beams))
        beams = [candidate for slot in slots for candidate in next_beams[slot]]
        cache.reorder([candidate.row for candidate in beams], slots)
        clips = [clips[slot] for slot in slots]
        totals = [candidate.log_prob for candidate in beams]
        histories = [histories[candidate.row] + [candidate.token] for candidate in beams]
        paths = [paths[candidate.row] + [candidate] for candidate in beams]
        inputs = to_device(torch.tensor([[candidate.token] for candidate in beams]), prompts.device)
    return [hypotheses or [Hypothesis([], -math.inf, -math.inf)] for hypotheses in finished]


def _can_improve(finished: list[Hypothesis], best_possible_score: float, beam: int) -> bool:
    """The stopping rule: go on until `beam` hypotheses have finished, and no live one beats the worst of them."""
    if best_possible_score == -math.inf:
        return False
    return len(finished) < beam or (beam > 1 and best_possible_score > finished[-1].score)


def _fill_gaps(live_slots: list[int]) -> list[int]:
    """Their new order: the last ones move into the slots of finished clips, so that little of the cache moves."""
    count = len(live_slots)
    last_ones = (slot for slot in live_slots if slot >= count)
    return [slot if slot in live_slots else next(last_ones) for slot in range(count)]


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


def _best_candidates(
    totals: Tensor, beam: int, temperature: float, generator: torch.Generator | None
) -> list[list[Candidate]]:
    """(rows, V) -> each clip's best candidates: twice the beam, so that enough go on if half of them end."""
    vocabulary = totals.shape[1]
    ranking = totals = totals.view(-1, beam * vocabulary)  # (clips, beam * V)
    if temperature > 0:  # the Gumbel-max trick: the best after adding this noise is a sample from the softmax
        ranking = totals / temperature - torch.empty_like(totals).exponential_(generator=generator).log()
    indices = top_indices(ranking, min(2 * beam, totals.shape[1]))
    # One copy to the host, which is the step's only wait for the GPU. float32 holds these indices exactly.
    found = torch.stack([totals.gather(1, indices), indices // vocabulary, indices % vocabulary], dim=2).tolist()
    return [
        [Candidate(total, slot * beam + int(beam_index), int(token)) for total, beam_index, token in best]
        for slot, best in enumerate(found)
    ]
