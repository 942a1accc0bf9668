"""Training and decoding on a stand-in for a GPU, so that a tensor on the wrong device fails without one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("lazy")  # a device that torch knows by name, and that no code here treats specially
aten = torch.ops.aten
# As on CUDA: these move data, and indices and lengths may come from the CPU.
MAY_MIX = {aten.copy_.default, aten._ctc_loss.Tensor, aten._ctc_loss_backward.Tensor}
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}


class Remote(torch.Tensor):
    """Says that it is on DEVICE, and computes on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset(), "dtype": local.dtype}
        with torch.inference_mode(local.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(cls, local.shape, **layout, device=DEVICE)
        tensor.local = local
        return tensor

    def tolist(self):
        return self.local.tolist()

    def __repr__(self):
        return f"Remote({self.local})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def run(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    remote = any(isinstance(tensor, Remote) for tensor in tensors)
    mixed = remote and any(not isinstance(tensor, Remote) and tensor.dim() for tensor in tensors)
    if mixed and operator not in MAY_MIX and not (operator in INDEXING and isinstance(args[0], Remote)):
        raise RuntimeError(f"{operator} got tensors on two devices")
    if kwargs.get("device") is not None:
        remote, kwargs = kwargs["device"].type == DEVICE.type, kwargs | {"device": torch.device("cpu")}
    local_args, local_kwargs = tree_map(lambda leaf: getattr(leaf, "local", leaf), (args, kwargs))
    result = operator(*local_args, **local_kwargs)
    if args and isinstance(args[0], torch.Tensor) and result is local_args[0] and operator._schema.is_mutable:
        return args[0]
    return tree_map(lambda leaf: Remote(leaf) if remote and isinstance(leaf, torch.Tensor) else leaf, result)


class SecondDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def test_the_stand_in_refuses_what_a_gpu_would():
    with SecondDevice():
        there = torch.ones(2).to(DEVICE)
        assert (there + torch.ones(2, device=DEVICE)).cpu().tolist() == [2, 2]
        for mistake in (lambda: there + torch.ones(2), lambda: torch.ones(2)[there.long()], there.numpy):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()
