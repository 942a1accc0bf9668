"""Change a model's structure in a copy, and leave the model itself as it is. LoRA and the fast path use this."""

import copy
from collections.abc import Callable
from itertools import chain
from typing import TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


def hooks_of(module: nn.Module) -> list[Callable]:
    """torch has no public way to list them."""
    return [hook for name, hooks in vars(module).items() if name.endswith("_hooks") for hook in hooks.values()]


def copy_sharing_weights(model: M) -> M:
    """New modules around the same tensors: it takes no memory, and training one trains the other."""
    hooks = (hook for module in model.modules() for hook in hooks_of(module))  # a copy would report to a copied owner
    shared = {id(each): each for each in chain(model.parameters(), model.buffers(), hooks)}
    return copy.deepcopy(model, shared)


def replace_modules(model: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    """Replace modules in place, outermost first. Where `replacement` gives None, look inside instead."""
    for name, child in list(model.named_children()):
        new = replacement(child)
        if new is None:
            replace_modules(child, replacement)
        else:
            setattr(model, name, new)
