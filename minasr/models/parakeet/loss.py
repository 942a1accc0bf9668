"""The transducer's loss: minus the log-probability of a label, summed over all of its alignments to the frames.

An alignment is a path through a lattice, whose cell (t, u) means "at frame t, with u tokens written". From a cell, the
model writes either the next token or a blank, and then moves on by some frames: the arc's duration. In an RNN-T a token
has the duration 0, and a blank 1. A token-and-duration transducer (TDT) predicts the duration too.

Graves, 2012, "Sequence Transduction with Recurrent Neural Networks". Xu et al., 2023, "Efficient Sequence Transduction
by Jointly Predicting Tokens and Durations". Gradients for a part of the lattice: Kuang et al., 2022, "Pruned RNN-T".

Shapes: B batch, T frames, U label tokens, K durations, V vocabulary size, N cells.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minasr.core.masking import to_device

BLANK, TOKEN = 0, 1  # the two kinds of arc
IMPOSSIBLE = -1e9  # stands for log(0), which would make gradients NaN
CELLS_AT_ONCE = 2048  # their logits take 67 MB for Parakeet, where all those of one 30 s clip would take 1.5 GB
NEGLIGIBLE = 1e-8  # a cell that alignments pass with less than this probability has no gradient to speak of

# (N, 3) cells, each as (clip, t, u) -> (N, 2, K) log-probabilities of the arcs that leave them
ArcScorer = Callable[[Tensor], Tensor]


def transducer_loss(
    score_arcs: ArcScorer, frames: Tensor, lengths: Tensor, durations: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """From (B,) frame and token counts -> the loss summed over the clips, and (B, T) for each frame its likeliest u.

    Only a cell's 2K arcs are kept, and never its V logits.
    """
    shape = len(frames), max(int(frames.max()), 1), int(lengths.max()) + 1
    in_time = torch.arange(shape[1])[None, :, None] < frames[:, None, None]
    in_label = torch.arange(shape[2])[None, None, :] <= lengths[:, None, None]
    cells = to_device((in_time & in_label).nonzero(), device)

    # 1. Score every cell, with no gradient. The lattice is in float64, since it subtracts long sums from each other.
    arcs = torch.zeros(*shape, 2, len(durations), dtype=torch.float64, device=_has_float64(device))
    with torch.no_grad():
        arcs = _with_scores(arcs, cells, score_arcs)

    if torch.is_grad_enabled():
        # 2. The gradient of an arc is the probability that an alignment takes it. For most cells that is nothing.
        log_likelihood, _ = forward_algorithm(arcs.requires_grad_(), frames, lengths, durations)
        (taken,) = torch.autograd.grad(log_likelihood.sum(), arcs)
        visited = (taken.sum(dim=(3, 4)) > NEGLIGIBLE).nonzero().to(device)
        # 3. Score only the others again, for the backward pass to go through.
        arcs = _with_scores(arcs.detach(), visited, score_arcs)

    log_likelihood, alpha = forward_algorithm(arcs, frames, lengths, durations)
    positions = alpha.masked_fill(~to_device(in_label, alpha.device), -torch.inf).argmax(dim=2)
    return -log_likelihood.sum().float().to(device), positions.to(device)


def _has_float64(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device


def _with_scores(arcs: Tensor, cells: Tensor, score_arcs: ArcScorer) -> Tensor:
    """A copy of (B, T, U + 1, 2, K) with these cells scored. The backward pass computes each part's logits anew."""
    scores = [checkpoint(score_arcs, part, use_reentrant=False) for part in cells.split(CELLS_AT_ONCE)]
    return arcs.index_put(cells.to(arcs.device).unbind(1), torch.cat(scores).to(arcs.device).double())


def forward_algorithm(arcs: Tensor, frames: Tensor, lengths: Tensor, durations: Sequence[int]) -> tuple[Tensor, Tensor]:
    """(B, T, U + 1, 2, K) -> each label's (B,) log-probability, and (B, T, U + 1) alpha: that of reaching each cell."""
    moving = [(k, duration) for k, duration in enumerate(durations) if duration]
    alphas: list[Tensor] = []
    departures: list[Tensor] = []  # for each frame so far: (B, U + 1, K), by the u that is reached and the duration
    for t, frame in enumerate(arcs.unbind(1)):
        blank, token = frame.unbind(2)  # each (B, U + 1, K)
        alpha = torch.full_like(blank[..., 0], IMPOSSIBLE)
        if t == 0:
            alpha[:, 0] = 0.0  # every path starts here
        if arrivals := [departures[t - duration][..., k] for k, duration in moving if duration <= t]:
            alpha = torch.stack(arrivals).logsumexp(dim=0)
        if 0 in durations:
            # Tokens that take no time lead on from any v to u, and score the sum of the arcs between: run[u] - run[v].
            run = F.pad(token[:, :-1, durations.index(0)].cumsum(dim=1), (1, 0))
            alpha = run + (alpha - run).logcumsumexp(dim=1)
        by_token = F.pad((alpha[..., None] + token)[:, :-1], (0, 0, 1, 0), value=IMPOSSIBLE)  # from u to u + 1
        departures.append(torch.logaddexp(alpha[..., None] + blank, by_token))
        alphas.append(alpha)

    # A path ends when the whole label is written, with a blank that reaches the end of the clip exactly.
    alpha = torch.stack(alphas, dim=1)
    clips, ends, written = (to_device(each, arcs.device) for each in (torch.arange(len(arcs)), frames, lengths))
    endings = []
    for k, duration in moving:
        last = clips, (ends - duration).clamp(min=0), written
        endings.append(torch.where(ends >= duration, alpha[last] + arcs[..., BLANK, k][last], IMPOSSIBLE))
    return torch.stack(endings).logsumexp(dim=0), alpha
