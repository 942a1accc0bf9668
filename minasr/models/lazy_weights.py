"""Weights that stay in their file until they are used, so that a model can be quantised without ever being whole.

The model is built around them as usual. The fast path then reads one layer's float32 weights, rounds them, and lets go
of them before it reads the next.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from minasr.core.hf_weights import Weights, check_finite, open_safetensors, read_weight_file, reading

SMALLEST_LAZY = 1 << 18  # elements: anything smaller is not worth leaving


class LazyWeight(Tensor):
    """It knows its shape, and reads its values when an operator first needs them."""

    read: Callable[[], Tensor]
    _is_param = True  # so that a module takes it as it is, where making a Parameter of it would read it

    @staticmethod
    def __new__(cls: Any, shape: list[int], read: Callable[[], Tensor]) -> "LazyWeight":
        weight = torch.empty(1).expand(shape).as_subclass(cls)  # which has the shape, and takes no memory
        weight.read = cache(read)
        return weight

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.read(), (args, kwargs or {}))
        return operator(*args, **kwargs)


def read_lazily(path: Path) -> Weights:
    """As `read_weight_file`, but the large matrices are lazy. The file stays open until the last of them is gone."""
    if path.suffix != ".safetensors":
        return read_weight_file(path)
    with reading(path):
        file = open_safetensors(path)
        shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys() if name.endswith(".weight")}

    def read(name: str) -> Tensor:
        with reading(path):
            weight = file.get_tensor(name).float()
        check_finite(weight, name, path)
        return weight

    large = [name for name, shape in shapes.items() if math.prod(shape) >= SMALLEST_LAZY]
    return read_weight_file(path, skip=large) | {name: LazyWeight(shapes[name], partial(read, name)) for name in large}


def read_remaining(model: nn.Module) -> None:
    """Put an ordinary parameter in the place of each weight that is still lazy."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, LazyWeight):
                setattr(module, name, nn.Parameter(weight.read(), weight.requires_grad))
