"""LoRA: freeze the model, and train a low-rank change to each of its transformer's matrices.

Gradients and the optimiser's state shrink to a per cent or two. Saving merges the change into plain weights.
Hu et al., 2021, "LoRA: Low-Rank Adaptation of Large Language Models".
"""

from collections.abc import Collection
from typing import TypeVar

import torch
from torch import Tensor, nn

from minasr.core.layers import LayerStack
from minasr.models.surgery import copy_sharing_weights, replace_modules
from minasr.utils import log

M = TypeVar("M", bound=nn.Module)
SCALE = 2.0  # the usual alpha of twice the rank


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)  # so that training starts from the model as it is

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x) * SCALE)


def add_lora(model: nn.Module, rank: int, heads: Collection[str]) -> None:
    """Adapt the layers that are not frozen. The `heads` are small, and are trained in full unless frozen."""
    layers = [layer for module in model.modules() if isinstance(module, LayerStack) for layer in module]
    layers = [layer for layer in layers if all(parameter.requires_grad for parameter in layer.parameters())]
    if not layers:
        log.warning("--lora has nothing to adapt, since no layer is left unfrozen. Only the output layer is trained.")
    for name, parameter in model.named_parameters():
        if not any(name == head or name.startswith(f"{head}.") for head in heads):
            parameter.requires_grad_(False)
    for layer in layers:
        replace_modules(layer, lambda module: LoraLinear(module, rank) if isinstance(module, nn.Linear) else None)


@torch.no_grad()
def merged(model: M) -> M:
    """A copy with plain linear layers that compute the same."""

    def plain(module: nn.Module) -> nn.Module | None:
        if not isinstance(module, LoraLinear):
            return None
        weight = torch.addmm(module.base.weight, module.up.weight, module.down.weight, alpha=SCALE)
        module.base.weight = nn.Parameter(weight, requires_grad=False)
        return module.base

    model = copy_sharing_weights(model)
    replace_modules(model, plain)
    return model


def is_merged(model: nn.Module, name: str) -> bool:
    """Whether the parameter of this name is one that a saved model holds only as part of a merged weight."""
    return isinstance(model.get_submodule(".".join(name.split(".")[:-2])), LoraLinear)
