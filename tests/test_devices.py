"""Choosing a device and its precision."""

import pytest
import torch

from minasr import devices
from minasr.core.types import UserError
from minasr.devices import cuda_settings
from minasr.distributed import join_world


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_a_gpu_that_torch_cannot_use_is_named(monkeypatch, caplog):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("subprocess.run", lambda *_, **__: type("Done", (), {"stdout": "GPU 0: Tesla T4 (UUID: x)\n"}))
    monkeypatch.setattr("torch.version.cuda", None)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    assert devices.choose_device("auto").type == "cpu" and "Tesla T4" in caplog.text and "CPU-only torch" in caplog.text


def test_emulated_bf16_does_not_count(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert devices.training_precision("auto", torch.device("cuda")) == "fp16"


def test_cudnns_attention_is_left_out():
    with devices.cuda_settings(torch.device("cuda"), tf32=False):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_gpu_that_is_too_old_for_this_torch_is_named(monkeypatch, caplog):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 0), "get_device_name": "V100"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_100", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert devices.choose_device("auto").type == "cpu" and "no kernels for the V100" in caplog.text
    with pytest.raises(UserError, match="older CUDA"):
        devices.choose_device("cuda")


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_is_switched_for_matmuls_and_convolutions_and_put_back(request, precision):
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.fp32_precision = precision  # as the caller's own program might
    for enabled in (False, True):
        with cuda_settings(torch.device("cuda"), enabled):
            assert [each == "tf32" for each in settings()] == [enabled, enabled]
        assert settings() == (precision, "tf32")


def test_overlapping_uses_leave_the_callers_settings_readable(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    first, second = (cuda_settings(torch.device("cuda"), tf32=False) for _ in range(2))
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)  # as two threads would
    assert not torch.backends.cuda.matmul.allow_tf32
    second.__exit__(None, None, None)
    assert torch.get_float32_matmul_precision() == "high"


def test_float32_holds_for_convolutions_though_the_caller_chose_tf32_for_everything(request):
    request.addfinalizer(lambda: setattr(torch.backends, "fp32_precision", "none"))
    torch.backends.fp32_precision = "tf32"
    with cuda_settings(torch.device("cuda"), tf32=False):
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 4000000000 bytes.",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000 bytes.",
        "MPS backend out of memory (MPS allocated: 17.2 GB)",
        "Invalid buffer size: 21.5 GB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_out_of_memory_is_recognised_in_each_platforms_words(message):
    assert devices.is_out_of_memory(RuntimeError(message))
    assert not devices.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_INVALID_VALUE"))


def test_several_processes_on_a_mac_use_the_cpu(monkeypatch):
    for name, answer in {"is_initialized": True, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    for size, kind in (("1", "mps"), ("2", "cpu")):
        monkeypatch.setenv("WORLD_SIZE", size)
        with join_world(torch.device("mps")) as world:
            assert world.device.type == kind
