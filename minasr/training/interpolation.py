"""Validate and save a mean of the trained weights and the starting ones, while training goes on from the former.

The mean gives up a little of the gain, and gets back much of what was forgotten. `minasr average` does the same to
saved models. Wortsman et al., 2022, "Robust Fine-Tuning of Zero-Shot Models".
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """Copies, on the CPU."""
    return {name: each.data.to("cpu", copy=True) for name, each in model.named_parameters() if each.requires_grad}


@contextmanager
def interpolated(model: nn.Module, start: dict[str, Tensor], share: float) -> Iterator[dict[str, Tensor]]:
    """Inside this, the model has `share` of the `start` weights. Afterwards it has its own again, which this gives."""
    trained = trained_weights(model) if start else {}
    for name, weight in start.items():
        model.get_parameter(name).data.copy_(trained[name].lerp(weight, share))
    try:
        yield trained
    finally:
        for name, weight in trained.items():
            model.get_parameter(name).data.copy_(weight)
