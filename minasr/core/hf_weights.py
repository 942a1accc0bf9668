"""Read and write a model's weights, and put them into a model that they fit exactly."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from minasr.core.hf_files import ModelFiles
from minasr.core.types import UserError

M = TypeVar("M", bound=nn.Module)
Weights = dict[str, Tensor]

WEIGHTS = "model.safetensors"
_WEIGHT_NORM = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}


def weight_files(folder: Path) -> list[Path]:
    for name in (WEIGHTS, "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = ModelFiles(str(folder), {index.name: index.read_bytes()}).json(index.name).get("weight_map", {})
            return sorted({folder / Path(shard).name for shard in shards.values()})
    return []


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged or unsafe file fails in many ways
        raise UserError(
            f"{path} is missing, damaged, or holds more than tensors ({type(error).__name__}). Fetch it again."
        ) from None


def open_safetensors(path: Path) -> Any:
    """Read, and not mapped: a mapped page would stay in memory beside its copy."""
    return safe_open(path, "pt", backend="pread")


def _stored_tensors(path: Path, skip: Container[str]) -> Iterator[tuple[str, Tensor]]:
    """One at a time, and each is let go of before the next, so that the weights are never in memory twice."""
    if path.suffix == ".bin":
        stored = torch.load(path, "cpu", weights_only=True)
        yield from ((name, stored.pop(name)) for name in list(stored) if name not in skip)
    else:
        file = open_safetensors(path)
        yield from ((name, file.get_tensor(name)) for name in file.offset_keys() if name not in skip)


def check_finite(weight: Tensor, name: str, path: Path) -> None:
    if not weight.sum().isfinite():
        raise UserError(f"{path} holds NaN or infinite weights, in {name}. Use an earlier checkpoint.")


def read_weight_file(path: Path, skip: Container[str] = ()) -> Weights:
    """Float32 copies in memory, so that the file may be replaced while the model lives."""
    weights = {}
    with reading(path):
        for name, tensor in _stored_tensors(path, skip):
            if name.endswith("masked_spec_embed") and not tensor.float().sum().isfinite():
                continue  # Transformers can save that one uninitialised
            for new, old in _WEIGHT_NORM.items():
                name = name.replace(new, old)
            # Contiguous, since fused AdamW reads a weight and its gradient in memory order.
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            weights[name] = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    for name, weight in weights.items():
        check_finite(weight, name, path)
    return weights


def read_weights(folder: Path, read_file: Callable[[Path], Weights] = read_weight_file) -> Weights:
    if not (paths := weight_files(folder)):
        raise UserError(f"{folder} has no {WEIGHTS} or pytorch_model.bin. Copy or download the whole model.")
    return {name: tensor for path in paths for name, tensor in read_file(path).items()}


def write_weights(path: Path, weights: Weights) -> None:
    path.unlink(missing_ok=True)  # it may be a link to the hub's cache, or to another checkpoint's weights
    save_file({name: tensor.contiguous().cpu() for name, tensor in weights.items()}, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private to its owner


class _WithoutInitialisation(torch.overrides.TorchFunctionMode):
    """Filling weights with random numbers takes seconds, and is wasted on those about to be replaced."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("uniform_", "normal_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def build_model(make: Callable[[], M], files: ModelFiles, weights: Weights | None, ignore: tuple[str, ...] = ()) -> M:
    """A model with exactly these weights, or random ones for None. `ignore` matches extras that are expected."""
    with files.reading("config.json"):
        if weights is None:
            return make().eval()
        with _WithoutInitialisation(), torch.random.fork_rng(devices=[]):
            model = make()
    wanted = model.state_dict()
    extra = [name for name in weights if name not in wanted and not any(fnmatch(name, glob) for glob in ignore)]
    faults = [f"{name} is missing" for name in wanted if name not in weights]
    faults += [f"{name} is unexpected" for name in extra]
    faults += [
        f"{name} has shape {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(f"The weights in {files.source} do not fit its config.json: {'; '.join(faults[:3])}{more}.")
    model.load_state_dict({name: weights[name] for name in wanted}, assign=True)
    return model.eval()
