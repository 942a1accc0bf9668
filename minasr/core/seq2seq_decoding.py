"""Encoder-decoder decoding: encode the audio once, then search for the text token by token.

Greedy search is beam search with one beam. Sutskever et al., 2014, "Sequence to Sequence Learning with Neural
Networks". The length penalty and the stopping rule are Transformers' defaults.
Shapes: B clips, T encoder frames, D model width, P prompt tokens, V vocabulary size. Each clip has `beam` rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minasr.core.layers import KVCache
from minasr.core.masking import pad, to_device
from minasr.core.seq2seq import Seq2Seq

# Sets the (rows, V) log-probabilities of forbidden tokens to -inf, given each row's tokens so far.
LogitFilter = Callable[[Tensor, list[list[int]]], None]
# (clips, candidates) log-probabilities and a count -> each clip's choice of that many, as indices.
Chooser = Callable[[Tensor, int], Tensor]


@torch.inference_mode()
def decode(model: Seq2Seq, tokenizer: Any, waves: Sequence[np.ndarray], prompt: list[int], beam: int = 1) -> list[str]:
    """One batch of 16 kHz clips -> their transcripts. The decoder reads the prompt, and then its own output."""
    memory, frames = encode(model, waves)
    cache = model.decoder.new_cache(memory, frames, beam, capacity=model.max_length)
    prompts = torch.tensor([prompt] * len(waves), device=memory.device)
    max_tokens, filters = model.max_length - len(prompt), [suppression(model)]
    results = token_search(model.next_logits, cache, prompts, tokenizer.end, max_tokens, beam, filters=filters)
    return [tokenizer.decode(hypotheses[0].tokens) for hypotheses in results]


def encode(model: Any, waves: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """-> the (B, T, D) encoder output, and (B,) frame counts."""
    audio, lengths = pad(waves)
    return model.encode(audio.to(next(model.parameters()).device), lengths)


def suppression(model: Seq2Seq) -> LogitFilter:
    """Whisper never writes some tokens, such as brackets, and never begins with a space or with its end token."""
    device = next(model.parameters()).device
    always = torch.tensor(model.generation.suppress_tokens, dtype=torch.long, device=device)
    at_first = torch.tensor(model.generation.begin_suppress_tokens, dtype=torch.long, device=device)

    def apply(log_probs: Tensor, histories: list[list[int]]) -> None:
        log_probs.index_fill_(1, always, -torch.inf)
        if not histories[0]:
            log_probs.index_fill_(1, at_first, -torch.inf)

    return apply


class Candidate(NamedTuple):
    """A row's tokens so far, and one more."""

    log_prob: float  # of them all
    row: int
    token: int


@dataclass
class Hypothesis:
    tokens: list[int]  # without the prompt and the end token
    log_prob: float
    score: float  # log_prob / length ** penalty, where the length counts the end token
    truncated: bool = False  # it was stopped before its end token
    path: list[Candidate] = field(default_factory=list)  # how the search came to it, the end token included


def token_search(
    next_logits: Callable[[Tensor, KVCache], Tensor],
    cache: KVCache,
    prompts: Tensor,
    end: int,
    max_tokens: int,
    beam: int = 1,
    length_penalty: float = 1.0,
    filters: Sequence[LogitFilter] = (),
    choose: Chooser = lambda totals, count: totals.topk(count).indices,
    give_up: Callable[[int, list[int]], bool] = lambda clip, tokens: False,
) -> list[list[Hypothesis]]:
    """(B, P) prompts -> for each clip, up to `beam` hypotheses, best first. The cache is used up.

    A hypothesis ends with the end token, at `max_tokens`, or once `give_up` is true of its clip and its tokens.
    """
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
        candidates = _best_candidates(log_probs, beam, choose)

        next_beams = {}  # a clip's slot in the batch -> its candidates that go on
        for slot, clip in enumerate(clips):
            live = []
            for rank, candidate in enumerate(candidates[slot]):
                total, row, token = candidate
                if token != end and length < max_tokens and not give_up(clip, histories[row] + [token]):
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
    """Their new order: the last ones move into the slots of finished clips, so that little of the cache moves.

    No new clip takes a free slot, since every row would then need a position of its own in the cache.
    """
    count = len(live_slots)
    last_ones = (slot for slot in live_slots if slot >= count)
    return [slot if slot in live_slots else next(last_ones) for slot in range(count)]


def _best_candidates(totals: Tensor, beam: int, choose: Chooser) -> list[list[Candidate]]:
    """(rows, V) -> each clip's best candidates: twice the beam, so that enough go on if half of them end."""
    vocabulary = totals.shape[1]
    totals = totals.view(-1, beam * vocabulary)  # (clips, beam * V)
    indices = choose(totals, min(2 * beam, totals.shape[1]))
    # One copy to the host, which is the step's only wait for the GPU. float32 holds these indices exactly.
    found = torch.stack([totals.gather(1, indices), indices // vocabulary, indices % vocabulary], dim=2).tolist()
    return [
        [Candidate(total, slot * beam + int(beam_index), int(token)) for total, beam_index, token in best]
        for slot, best in enumerate(found)
    ]
