"""Training and decoding on a stand-in for a GPU, so that a tensor on the wrong device fails without one."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import minasr
from minasr.core.loop import train_step
from minasr.decoding.recognizer import Recognizer

from families import EVERY_FAMILY, RECOGNIZERS
from helpers import noise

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

    def __getitem__(self, index):
        return super().__getitem__(as_tensors(index))

    def __setitem__(self, index, value):
        super().__setitem__(as_tensors(index), value)

    def __repr__(self):
        return f"Remote({self.local})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def as_tensors(index):
    """torch would turn a list of rows into a tensor on DEVICE, where no dispatch mode sees it."""
    if isinstance(index, tuple):
        return tuple(map(as_tensors, index))
    return torch.tensor(index) if isinstance(index, list) else index


def on_the_cpu(leaf):
    return torch.device("cpu") if isinstance(leaf, torch.device) else getattr(leaf, "local", leaf)


def run(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    remote = any(isinstance(tensor, Remote) for tensor in tensors)
    mixed = remote and any(not isinstance(tensor, Remote) and tensor.dim() for tensor in tensors)
    if mixed and operator not in MAY_MIX and not (operator in INDEXING and isinstance(args[0], Remote)):
        raise RuntimeError(f"{operator} got tensors on two devices")
    for leaf in tree_leaves((args, kwargs)):
        remote = leaf.type == DEVICE.type if isinstance(leaf, torch.device) else remote
    local_args, local_kwargs = tree_map(on_the_cpu, (args, kwargs))
    result = operator(*local_args, **local_kwargs)
    if args and isinstance(args[0], torch.Tensor) and result is local_args[0] and operator._schema.is_mutable:
        return args[0]
    return tree_map(lambda leaf: Remote(leaf) if remote and isinstance(leaf, torch.Tensor) else leaf, result)


class SecondDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


class CpuGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


@pytest.fixture(autouse=True)
def what_the_stand_in_lacks(monkeypatch):
    autocast, tensor = torch.autocast, torch.tensor
    monkeypatch.setattr(torch, "autocast", lambda kind, *args, **kwargs: autocast("cpu", *args, **kwargs))
    monkeypatch.setattr(torch, "Generator", CpuGenerator)
    monkeypatch.setattr("torch.utils.checkpoint._infer_device_type", lambda *inputs: "cpu")  # for its random state
    # `torch.tensor` makes its result where no dispatch mode sees it.
    monkeypatch.setattr(torch, "tensor", lambda *args, device="cpu", **kwargs: tensor(*args, **kwargs).to(device))


def test_the_stand_in_refuses_what_a_gpu_would():
    with SecondDevice():
        there = torch.ones(2).to(DEVICE)
        assert (there + torch.ones(2, device=DEVICE)).cpu().tolist() == [2, 2]
        for mistake in (lambda: there + torch.ones(2), lambda: torch.ones(2)[there.long()], there.numpy):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


WAVES = [noise(12_000), noise(7_000, 1)]


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_training_step(folders, name):
    def step(device):
        checkpoint = minasr.load_checkpoint(folders[name], language="en" if name == "whisper-deep" else None)
        batch, model = checkpoint.collate(WAVES, ["do re", "mi"]), checkpoint.model
        torch.manual_seed(0)
        if name == "s2t":
            model.add_ctc_head(0.3)
        model.config.apply_spec_augment = True
        model.to(device).train()
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", enabled=False)
        return train_step(model, [batch], optimizer, scaler, 1e-3, 1.0)

    with SecondDevice():
        result = step(DEVICE)
    assert result.updated and result.loss_sum == pytest.approx(step(torch.device("cpu")).loss_sum, rel=0.3)


@pytest.mark.parametrize("name", RECOGNIZERS)
def test_decoding(folders, name, monkeypatch):
    def recognizer(device):
        return Recognizer(minasr.load_checkpoint(folders[name]), device, fast=False)

    def texts(asr):
        waves = [noise(24_000), noise(12_000)] if name == "rnnt" else WAVES  # it writes few tokens a second
        return [result.text for result in asr.transcribe(waves, 16000, beam=2, guards=False, words=True)]

    wanted = texts(recognizer(torch.device("cpu")))
    with SecondDevice():
        asr = recognizer(DEVICE)
        assert texts(asr) == wanted and all(wanted)
        if name != "whisper-deep":  # the stand-in is slow, and these models take a window of any length
            monkeypatch.setattr(asr.decoder, "window_seconds", 1.0, raising=False)
            monkeypatch.setattr(asr.decoder, "one_pass_seconds", lambda options: 1.0)
            monkeypatch.setattr("minasr.decoding.ctc.WINDOW_SECONDS", 1)
            monkeypatch.setattr("minasr.decoding.ctc.MARGIN_SECONDS", 0)
        long = np.resize(WAVES[0], round((asr.decoder.one_pass_seconds(asr.options()) + 0.7) * 16000))
        assert asr.transcribe(long, 16000).text
        if name == "whisper-deep":
            assert asr.transcribe(long, 16000, long_form="timestamps").text
