"""Logit filters for the token search: the tokens that Whisper may not write, and the grammar of its timestamps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from minasr.decoding.token_search import LogitFilter
from minasr.text.whisper_bpe import WhisperTokenizer


def suppress(tokens: Sequence[int], device: torch.device, first_only: bool = False) -> LogitFilter:
    banned = torch.tensor(tokens, dtype=torch.long, device=device)

    def apply(log_probs: Tensor, histories: list[list[int]]) -> None:
        if not (first_only and histories[0]):
            log_probs.index_fill_(1, banned, -torch.inf)

    return apply


def timestamp_rules(tokenizer: WhisperTokenizer, max_initial_timestamp: int) -> LogitFilter:
    """Text must come as <start time> words <end time>, again and again, and time never goes back."""
    zero = tokenizer.first_timestamp

    def apply(log_probs: Tensor, histories: list[list[int]]) -> None:
        log_probs[:, tokenizer.no_timestamps] = -torch.inf
        for row, history in zip(log_probs, histories, strict=True):
            if not history:
                row[:zero] = -torch.inf  # the first token is a timestamp, and an early one
                row[zero + max_initial_timestamp + 1 :] = -torch.inf
                continue
            just_closed = history[-1] >= zero and len(history) > 1 and history[-2] < zero
            if just_closed:
                row[: tokenizer.end] = -torch.inf  # open the next segment, or end
            elif history[-1] >= zero:
                row[zero:] = -torch.inf  # a segment was opened, and needs words
            latest = max(history)
            row[zero : latest if just_closed else latest + 1] = -torch.inf
        # The probability of a timestamp is spread over many tokens, so they compete with text as one.
        due = log_probs[:, zero:].logsumexp(dim=1) > log_probs[:, :zero].amax(dim=1)
        log_probs[:, :zero].masked_fill_(due[:, None], -torch.inf)

    return apply
