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

    # What differs when the weights are sharded

    def trained_in_place_of(self, parameter: nn.Parameter) -> nn.Parameter:
        return parameter

    def whole_model(self) -> AbstractContextManager:
        """Inside this, the checkpoint's model has its weights. Every rank must enter it."""
        return nullcontext()

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def on_cpu(self, tensor: Tensor) -> Tensor:
        """The whole tensor, to be saved. Every rank must ask, and only the first gets it."""
        whole = self.whole(tensor)
        return whole.cpu() if self.world.rank == 0 else torch.empty(0)

    def own_part(self, tensor: Tensor, like: Tensor) -> Tensor:
        return tensor


class _LossOnly(nn.Module):
    """What DDP and FSDP wrap. They move every tensor that goes in to the GPU, and wait for the gradient of every one
    that comes out. So the batch and the output travel in boxes that they do not open, and they see only the loss.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, box: SimpleNamespace) -> tuple[Tensor, SimpleNamespace]:
        output = self.model(box.batch)
        # With this there is a backward pass, whatever LayerDrop skips.
        some_weight = next(each for each in self.parameters() if each.requires_grad and type(each) is nn.Parameter)
        return output.loss_sum + 0 * some_weight.flatten()[0], SimpleNamespace(output=output)


class DDPStrategy(Strategy):
    """Each rank has the whole model."""

    def __init__(self, model: nn.Module, world: World, spare: Callable[[], Batch]) -> None:
        """`spare` gives any batch. A rank with too few runs that with no weight, to take part in the sums."""
        super().__init__(model, world)
        self.spare, self.batches_in_step, self.batches_done = cache(spare), 1, 0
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

    def summing(self, is_last: bool) -> AbstractContextManager:
        """Gradients add up on each rank, and are summed over the ranks only after a step's last batch."""
        return nullcontext() if is_last else self.wrapped.no_sync()  # type: ignore[operator]

    def run(self, batch: Batch) -> Output:
        is_filler = not len(batch.audio)
        if is_filler:
            batch = type(batch)(*self.spare().to(self.world.device))
        self.batches_done += 1
        with self.summing(is_last=self.batches_done % self.batches_in_step == 0):  # fp16 may take a step again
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

    def __init__(self, model: nn.Module, world: World, spare: Callable[[], Batch], units: Sequence[str]) -> None:
        """`units` are the endings of the names of parts that run outside of their layer."""
        self.units = tuple(units)
        places = [
            (module, name, each) for module in model.modules() for name, each in module.named_parameters(recurse=False)
        ]
        super().__init__(model, world, spare)
        self.shards = {whole: getattr(module, name) for module, name, whole in places}
        self._release()

    def wrap(self, model: nn.Module) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        # It is about in-place changes to such an output, which none of the models makes.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        mesh = init_device_mesh(self.world.device.type, (self.world.size,))
        outside = [module for name, module in model.named_modules() if self.units and name.endswith(self.units)]
        for module in (*outside, *(layer for stack in self.stacks for layer in stack)):
            fully_shard(module, mesh=mesh)
        # The loss always touches this one, as `_LossOnly` explains. No optimiser has it.
        model.anchor = nn.Parameter(torch.zeros(self.world.size, device=self.world.device))
        return fully_shard(model, mesh=mesh)  # type: ignore[return-value]

    def with_fillers(self, batches: list[Batch]) -> list[Batch]:
        """Every forward pass gathers weights, so all ranks need the same kinds of batch, as many of each."""
        own = [[batch for batch in batches if type(batch) is kind] for kind in (Batch, ReplayBatch)]
        most = np.max(self.world.gather([len(each) for each in own]), axis=0)
        kinds = zip((Batch, ReplayBatch), own, most, strict=True)
        return [batch for kind, each, count in kinds for batch in (*each, *[_filler(kind)] * (count - len(each)))]

    def summing(self, is_last: bool) -> AbstractContextManager:
        return nullcontext()  # after every batch, since a gradient that waited would be whole on each rank

    def norm_of(self, gradients: list[Tensor]) -> Tensor:
        squared = gradient_norm([each.to_local() for each in gradients]).square()  # type: ignore[attr-defined]
        self.world.all_reduce([squared])
        return squared.sqrt()

    def trained_in_place_of(self, parameter: nn.Parameter) -> nn.Parameter:
        return self.shards[parameter]

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        for parameter, shard in self.shards.items():
            parameter.data = self.whole(shard)
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        for parameter in self.shards:
            parameter.data = parameter.new_zeros(1).expand(parameter.shape)  # which keeps its shape, in no memory

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor  # type: ignore[attr-defined]

    def own_part(self, tensor: Tensor, like: Any) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        if tensor.shape != like.shape:  # AdamW's count of steps
            return tensor
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None).clone()


def make_strategy(
    model: nn.Module, world: World, spare: Callable[[], Batch], shard: bool, units: Sequence[str]
) -> Strategy:
    if world.size == 1:
        return Strategy(model, world)
    return FSDPStrategy(model, world, spare, units) if shard else DDPStrategy(model, world, spare)
