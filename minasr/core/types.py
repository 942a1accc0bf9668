"""What a model takes and what it gives back, and the error that bad input raises.

Shapes: B batch, S samples, L label tokens, T output positions, D model width, V vocabulary size.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor

SAMPLE_RATE = 16_000


class Batch(NamedTuple):
    """Padded clips and their labels. Lengths stay on the CPU, so reading them never waits for the GPU."""

    audio: Tensor  # (B, S)
    audio_lengths: Tensor  # (B,)
    targets: Tensor  # (B, L)
    target_lengths: Tensor  # (B,)
    progress: float = 0.0  # the share of the run that is done, for objectives that anneal
    context_lengths: Tensor | None = None  # (B,): how many targets are only read, as Whisper's earlier text is

    def to(self, device: torch.device | str) -> Batch:
        return self._replace(audio=self.audio.to(device), targets=self.targets.to(device))


@dataclass
class Output:
    """A forward pass. The loss comes as a sum and a count, so that batches of any size add up exactly."""

    loss_sum: Tensor
    count: int  # the tokens in the sum; in pre-training, the masked frames
    logits: Tensor  # (B, T, V), for each frame (CTC) or each decoder position
    hidden_states: Tensor  # (B, T, D): the last layer's output, which the logits are computed from
    lengths: Tensor  # (B,): how many of the T positions are not padding
    encoder_states: Tensor | None = None  # (B, frames, D), from an encoder-decoder
    metric_sums: dict[str, Tensor] = field(default_factory=dict)  # other figures to divide by `count`
    layer_states: list[Tensor] | None = None  # if they were asked for: each encoder layer's (B, frames, D) output

    @property
    def loss(self) -> Tensor:
        """The mean loss of a token."""
        return self.loss_sum / max(self.count, 1)


class UserError(Exception):
    """A mistake in the input, and not in the program."""


def cause_of(error: BaseException) -> str:
    """One line from the error that began a chain of them."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def import_torchaudio() -> ModuleType:
    try:
        import torch

        with torch.inference_mode(False):  # it makes constants as it is imported, and training uses them
            return import_module("torchaudio")
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(
            f"torchaudio cannot be imported ({error}). This happens when it is built for another CUDA than torch. "
            "Install both in one command, with any --index-url that torch had: "
            "pip install --force-reinstall torch torchaudio"
        ) from None
