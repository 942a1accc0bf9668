"""Copy a model and replace modules in the copy, leaving the model itself alone. For LoRA and the fast path."""

import copy
from collections.abc import Callable
from itertools import chain
from typing import TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


def hooks_of(module: nn.Module) -> list[Callable]:
    """torch has no public way to list them."""
    return [hook for name, hooks in vars(module).items() if name.endswith("_hooks") for hook in hooks.values()]


def copy_sharing_weights(model: M) -> M:
    """New modules around the same tensors: it takes no memory, and training one trains the other."""
    shared: dict[int, object] = {id(each): each for each in chain(model.parameters(), model.buffers())}
    for module in model.modules():  # hooks are shared too, since a copy of one would report to a copy of its owner
        shared |= {id(hooks): hooks.copy() for name, hooks in vars(module).items() if "_hooks" in name}
    return copy.deepcopy(model, shared)


def replace_modules(model: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    """Replace modules in place, outermost first. Where `replacement` gives None, look inside instead."""
    for name, child in list(model.named_children()):
        new = replacement(child)
        if new is None:
            replace_modules(child, replacement)
        else:
            setattr(model, name, new)


def weight_checksums(model: nn.Module) -> list[int]:
    """One for each weight. Sums of integers are the same in any order, and so on any number of threads."""
    return [int(weight.detach().view(torch.int32).sum(dtype=torch.int32)) for weight in model.parameters()]


def copy_on_cpu(model: M) -> M:
    """One that further training does not change. Weights that are frozen, and on the CPU already, are shared."""
    copies: dict[int, object] = {id(hook): hook for module in model.modules() for hook in hooks_of(module)}
    copies |= {id(buffer): buffer.cpu() for buffer in model.buffers()}
    for each in model.parameters():
        copies[id(each)] = nn.Parameter(each.detach().to("cpu", copy=each.requires_grad), each.requires_grad)
    return copy.deepcopy(model, copies)
