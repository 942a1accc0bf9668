"""Several processes under torchrun. Every method also works with one process, so callers need no special case."""

import atexit
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minasr.core.types import UserError
from minasr.records import TrainingError
from minasr.utils import log


@dataclass(frozen=True)
class World:
    """This process's place among the processes that train together."""

    device: torch.device = torch.device("cpu")
    rank: int = 0
    size: int = 1
    local_size: int = 1  # the ranks on this machine

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        """Sum each tensor over the ranks, in place."""
        if self.size > 1:
            for request in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                request.wait()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values of rank 0, in place."""
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.data, src=0)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank. They travel as JSON, since torch's own way would unpickle them."""
        if self.size == 1:
            return [value]
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(self.device)
        size = torch.tensor([len(data)], device=self.device)
        dist.all_reduce(size, dist.ReduceOp.MAX)
        longest = int(size)
        parts = [data.new_empty(longest) for _ in range(self.size)]
        dist.all_gather(parts, torch.nn.functional.pad(data, (0, longest - len(data)), value=ord(" ")))
        return [json.loads(part.cpu().numpy().tobytes()) for part in parts]

    def broadcast_bytes(self, data: bytes) -> bytes:
        """Rank 0's, on every rank."""
        if self.size == 1:
            return data
        size = self.on_rank_zero(lambda: len(data))
        tensor = torch.frombuffer(bytearray(size if self.rank else data), dtype=torch.uint8).to(self.device)
        self.broadcast([tensor])
        return tensor.cpu().numpy().tobytes()

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        """Run on rank 0 while the others wait. All get its result, or all raise its error."""
        if self.size == 1:
            return action()
        result, failure = None, None
        try:
            result = action() if self.rank == 0 else None
        except (UserError, TrainingError) as error:
            result, failure = str(error), type(error).__name__
        result, failure = self.gather([result, failure])[0]
        if failure:
            raise (TrainingError if failure == "TrainingError" else UserError)(result)
        return result


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    if device.type == "mps":
        log.info("Processes cannot exchange tensors on MPS, so these use the CPU. One process alone would use the GPU.")
        device = torch.device("cpu")
    # Gloo's threads need the GIL to free a collective's tensors, and abort the process if Python is shutting down by
    # then. They cannot be joined, since torch itself keeps the group alive, so they are given time instead.
    atexit.register(time.sleep, 0.25)
    owns_group = not dist.is_initialized()
    if owns_group:  # the timeout is long since ranks wait for each other through checks and saves
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    yield World(device, dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if owns_group:  # not after an error: with NCCL this would wait for ranks that are still in a collective
        dist.destroy_process_group()
