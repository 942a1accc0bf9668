"""Average the weights of checkpoints that began as one model.

A mean of a fine-tune and its start gives up some of the gain, and gets back much of what was forgotten.
Wortsman et al., 2022, "Robust Fine-Tuning of Zero-Shot Models".
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from minasr.core.types import UserError
from minasr.models.checkpoint import Checkpoint
from minasr.models.loading import load_trained


@torch.no_grad()
def average(names: Sequence[str], shares: Sequence[float]) -> Checkpoint:
    """Settings such as Whisper's language come from the first checkpoint that minasr trained."""
    if len(names) < 2 or len(shares) != len(names):
        raise UserError("Name two or more checkpoints, and give --weights one number for each or leave it out.")
    if not all(0 <= share < math.inf for share in shares) or not sum(shares):
        raise UserError("--weights must be 0 or more, and not all 0.")
    shares = [share / max(shares) for share in shares]  # or large ones would overflow
    checkpoints = [load_trained(name) for name in names]
    # An MMS start has many adapters, and the fine-tune's is the one to mix with.
    if language := next((each.adapter_language for each in checkpoints if each.meta.step), None):
        checkpoints = [load_trained(name, language=language) for name in names]
    result = max(checkpoints, key=lambda each: (each.model.config.vocab_size, bool(each.meta.step)))
    for other in checkpoints:
        _check_alike(result, other)

    parameters = [dict(checkpoint.model.named_parameters()) for checkpoint in checkpoints]
    first_new_ids = [_first_new_id(result, checkpoint) for checkpoint in checkpoints]
    for name, parameter in result.model.named_parameters():
        total = torch.zeros_like(parameter)
        for share, own, first in zip(shares, parameters, first_new_ids, strict=True):
            tensor = own.get(name, parameter)
            # Fine-tuning may have added tokens. A model without their rows leaves them as they are.
            at, count = min(first, len(tensor)), len(parameter) - len(tensor)
            total += share * torch.cat([tensor[:at], parameter[at : at + count], tensor[at:]])
        parameter.copy_(total / sum(shares))
    timestamps = result.meta.timestamps and all(each.meta.timestamps for each in checkpoints)
    result.meta = replace(result.meta, step=None, timestamps=timestamps)
    return result


def _vocabulary(checkpoint: Checkpoint) -> dict[int, str]:
    """Fine-tuning may have put an alphabet into lower case. Whisper's vocabulary follows from its size."""
    return {index: token.lower() for token, index in getattr(checkpoint.tokenizer, "vocabulary", {}).items()}


def _first_new_id(largest: Checkpoint, other: Checkpoint) -> int:
    """Where `largest` has the tokens that `other` lacks: after all of its own, or before the last few, as a blank."""
    tokens = _vocabulary(largest)
    moved = (index for index, token in _vocabulary(other).items() if tokens.get(index) != token)
    return min(moved, default=largest.model.config.vocab_size)


def _check_alike(largest: Checkpoint, other: Checkpoint) -> None:
    def shapes(checkpoint: Checkpoint) -> dict[str, torch.Size]:
        named = checkpoint.model.named_parameters()
        kept = ((name, each) for name, each in named if not name.endswith("masked_spec_embed"))
        growing = ("lm_head.", *getattr(checkpoint.family, "token_weights", ()))
        return {name: each.shape[1:] if name.startswith(growing) else each.shape for name, each in kept}

    first, count = _first_new_id(largest, other), largest.model.config.vocab_size - other.model.config.vocab_size
    renumbered = {index + count if index >= first else index: token for index, token in _vocabulary(other).items()}
    if shapes(other) != shapes(largest):
        difference = "architectures or sizes"
    elif not renumbered.items() <= _vocabulary(largest).items():
        difference = "vocabularies"
    elif other.meta.padding != largest.meta.padding:
        difference = "padding, since one was trained without Whisper's 30 s"
    else:
        return
    raise UserError(
        f"{largest.files.source} and {other.files.source} have different {difference}. "
        "Average only checkpoints that began as the same model."
    )
