"""CTC: an encoder scores every token in every frame, and the loss sums over all the ways to align them with the label.

Graves et al., 2006, "Connectionist Temporal Classification".
Shapes: B batch, S samples, T frames, L label tokens, D model width, V vocabulary size.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.types import Batch, Output


@dataclass
class CTCConfig:
    vocab_size: int = 32
    pad_token_id: int = 0  # doubles as the blank


def ctc_loss(
    logits: Tensor, frames: Tensor, targets: Tensor, lengths: Tensor, blank: int, skip_impossible: bool = False
) -> Tensor:
    """Minus the log-probability of each label, summed over all of its alignments to the frames, and over the clips.

    (B, T, V) logits and (B, L) targets, each with their lengths -> a scalar.
    """
    log_probs = logits.float().log_softmax(dim=-1).transpose(0, 1)  # (T, B, V)
    if log_probs.device.type == "mps":  # which has no CTC kernel
        log_probs, targets = log_probs.cpu(), targets.cpu()
    targets = targets.to(torch.int64)  # also keeps this away from cuDNN's kernel, which limits their length
    loss = F.ctc_loss(log_probs, targets, frames, lengths, blank, "sum", zero_infinity=skip_impossible)
    return loss.to(logits.device)


class CTCModel(nn.Module):
    """A subclass sets these three attributes, and writes `encode`."""

    config: Any  # a CTCConfig
    hop: int  # the samples from one frame to the next
    lm_head: nn.Linear

    def encode(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, T, D) and (B,) frame counts. A list in `states` collects every layer's output."""
        raise NotImplementedError

    def frame_count(self, samples: int) -> int:
        """The frames that `encode` gives for a clip."""
        return samples // self.hop

    def classify(self, hidden: Tensor) -> Tensor:
        """(B, T, D) -> (B, T, V)."""
        return self.lm_head(hidden)

    def logits(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """For decoding: (B, S) -> (B, T, V) and (B,) frame counts."""
        hidden, frames = self.encode(audio, lengths)
        return self.classify(hidden), frames

    def forward(self, batch: Batch, layer_states: bool = False) -> Output:
        states: list[Tensor] | None = [] if layer_states else None
        hidden, frames = self.encode(batch.audio, batch.audio_lengths, states)
        logits = self.classify(hidden)  # (B, T, V)
        loss_sum = ctc_loss(logits, frames, batch.targets, batch.target_lengths, blank=self.config.pad_token_id)
        count = int(batch.target_lengths.clamp(min=1).sum())  # an empty label still has a loss: that of all blanks
        return Output(loss_sum, count, logits, hidden, frames, layer_states=states)
