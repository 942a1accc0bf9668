"""Several ranks, on PyTorch's `DistributedDataParallel`, or on FSDP2 for `--shard`.

A strategy wraps the model, and sums the ranks' gradients while the backward pass is still running. To the core's loop
it is a model like any other.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from minasr.core.layers import LayerStack
from minasr.core.loop import gradient_norm
from minasr.core.types import Batch, Output
from minasr.distributed import World


class ReplayBatch(Batch):
    """A batch of `--retain`'s general speech, on which the model learns its starting outputs and not the labels."""


class Strategy(nn.Module):
    """For one process. It makes LayerDrop skip the same layers in all of a step's batches, as it would in one."""

    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__()
        self.model, self.world = model, world
        self.stacks = [module for module in model.modules() if isinstance(module, LayerStack)]
        self.layerdrop_seed: int | None = None

    def begin_step(self, batches: list[Batch], layerdrop_seed: int | None) -> list[Batch]:
        """The batches to give the loop. With no seed, each batch draws its own layers."""
        self.layerdrop_seed = layerdrop_seed
        return batches

    def forward(self, batch: Batch) -> Output:
        generator = None if self.layerdrop_seed is None else torch.Generator().manual_seed(self.layerdrop_seed)
        for stack in self.stacks:
            stack.generator = generator
        try:
            return self.run(batch)
        finally:
            for stack in self.stacks:
                stack.generator = None

    def run(self, batch: Batch) -> Output:
        return self.model(batch)

    def norm_of(self, gradients: list[Tensor]) -> Tensor:
        return gradient_norm(gradients)

    def parameter_for(self, parameter: nn.Parameter) -> nn.Parameter:
        """What the optimiser updates for this parameter of the checkpoint's model: itself, or with FSDP its shard."""
        return parameter

    def whole_model(self) -> AbstractContextManager:
        """Inside this, the checkpoint's model has its full weights, even under FSDP. Every rank must enter it."""
        return nullcontext()


class _LossOnly(nn.Module):
    """What DDP and FSDP wrap. They move every tensor that goes in to the GPU, and wait for the gradient of every one
    that comes out. So the batch and the output travel in boxes that they do not open, and they see only the loss.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, box: SimpleNamespace) -> tuple[Tensor, SimpleNamespace]:
        output = self.model(box.batch)
        # Adding zero times a weight ensures a backward pass, even if LayerDrop skips every trained layer.
        some_weight = next(each for each in self.parameters() if each.requires_grad and type(each) is nn.Parameter)
        return output.loss_sum + 0 * some_weight.flatten()[0], SimpleNamespace(output=output)


class DDPStrategy(Strategy):
    """Each rank has the whole model."""

    def __init__(self, model: nn.Module, world: World, any_batch: Callable[[], Batch]) -> None:
        """A rank that has too few batches runs `any_batch` with its loss zeroed, since all must join the all-reduce."""
        super().__init__(model, world)
        self.any_batch, self.batches_in_step, self.batches_done = cache(any_batch), 1, 0
        self.wrapped = self.wrap(_LossOnly(model))

    def wrap(self, model: nn.Module) -> nn.Module:
        settings = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
        return DistributedDataParallel(model, broadcast_buffers=False, init_sync=False, **settings)  # type: ignore[arg-type]

    def begin_step(self, batches: list[Batch], layerdrop_seed: int | None) -> list[Batch]:
        batches = self.with_fillers(batches)
        self.batches_in_step, self.batches_done = len(batches), 0
        return super().begin_step(batches, layerdrop_seed)

    def with_fillers(self, batches: list[Batch]) -> list[Batch]:
        return batches or [_filler(Batch)]

    def gradient_sync(self, is_last: bool) -> AbstractContextManager:
        """Gradients add up on each rank, and are summed over the ranks only after a step's last batch."""
        return nullcontext() if is_last else self.wrapped.no_sync()  # type: ignore[operator]

    def run(self, batch: Batch) -> Output:
        is_filler = not len(batch.audio)
        if is_filler:
            batch = type(batch)(*self.any_batch().to(self.world.device))
        self.batches_done += 1
        with self.gradient_sync(is_last=self.batches_done % self.batches_in_step == 0):  # fp16 may take a step again
            loss, box = self.wrapped(SimpleNamespace(batch=batch))
        if is_filler:
            return replace(box.output, loss_sum=0 * loss, count=0)
        # DDP and FSDP take the mean over the ranks. This has the loss's value, and a gradient that makes it the sum.
        return replace(box.output, loss_sum=loss + (self.world.size - 1) * (loss - loss.detach()))


def _filler(kind: type[Batch]) -> Batch:
    """A batch of no clips."""
    nothing = torch.zeros(0)
    return kind(nothing, nothing, nothing, nothing)


class FSDPStrategy(DDPStrategy):
    """Each rank has a part of every weight, and gathers one layer at a time."""

    def __init__(self, model: nn.Module, world: World, any_batch: Callable[[], Batch], units: Sequence[str]) -> None:
        """`units` are name suffixes of the modules that are called from outside their layer, and so shard alone."""
        self.units = tuple(units)
        places = [
            (module, name, each) for module in model.modules() for name, each in module.named_parameters(recurse=False)
        ]
        super().__init__(model, world, any_batch)
        self.shards = {whole: getattr(module, name) for module, name, whole in places}
        self._release()

    def wrap(self, model: nn.Module) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        # The warning is about changing such an output in place, which none of the models does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        mesh = init_device_mesh(self.world.device.type, (self.world.size,))
        outside = [module for name, module in model.named_modules() if self.units and name.endswith(self.units)]
        for module in (*outside, *(layer for stack in self.stacks for layer in stack)):
            fully_shard(module, mesh=mesh)
        # An unsharded weight for `_LossOnly` to add to the loss, times zero. It is never trained.
        model.anchor = nn.Parameter(torch.zeros(self.world.size, device=self.world.device))
        return fully_shard(model, mesh=mesh)  # type: ignore[return-value]

    def with_fillers(self, batches: list[Batch]) -> list[Batch]:
        """Every forward pass gathers weights, so all ranks need the same kinds of batch, as many of each."""
        own = [[batch for batch in batches if type(batch) is kind] for kind in (Batch, ReplayBatch)]
        most = np.max(self.world.gather([len(each) for each in own]), axis=0)
        kinds = zip((Batch, ReplayBatch), own, most, strict=True)
        return [batch for kind, each, count in kinds for batch in (*each, *[_filler(kind)] * (count - len(each)))]

    def gradient_sync(self, is_last: bool) -> AbstractContextManager:
        return nullcontext()  # sync after every batch: until then, each rank holds full gradients

    def norm_of(self, gradients: list[Tensor]) -> Tensor:
        squared = gradient_norm([each.to_local() for each in gradients]).square()  # type: ignore[attr-defined]
        self.world.all_reduce([squared])
        return squared.sqrt()

    def parameter_for(self, parameter: nn.Parameter) -> nn.Parameter:
        return self.shards[parameter]

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        for parameter, shard in self.shards.items():
            parameter.data = full_tensor(shard)
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        for parameter in self.shards:
            parameter.data = parameter.new_zeros(1).expand(parameter.shape)  # which keeps its shape, in no memory


def full_tensor(tensor: Tensor) -> Tensor:
    """A sharded tensor is gathered from the ranks, so they must all call this. Any other is returned as it is."""
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor  # type: ignore[attr-defined]


def full_tensor_to_save(tensor: Tensor, world: World) -> Tensor:
    """Every rank must call this, but only rank 0 keeps the result, on its CPU."""
    full = full_tensor(tensor)
    return full.cpu() if world.rank == 0 else torch.empty(0)


def shard_like(tensor: Tensor, parameter: Any) -> Tensor:
    """This rank's shard of a full tensor, if the parameter that it belongs to is sharded."""
    if not hasattr(parameter, "device_mesh") or tensor.shape != parameter.shape:  # AdamW's step count is a scalar
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()


def make_strategy(
    model: nn.Module, world: World, any_batch: Callable[[], Batch], shard: bool, units: Sequence[str]
) -> Strategy:
    if world.size == 1:
        return Strategy(model, world)
    return FSDPStrategy(model, world, any_batch, units) if shard else DDPStrategy(model, world, any_batch)
