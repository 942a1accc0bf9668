"""Choose where to run and in what precision, and warn when a GPU or a precision cannot be used."""

import os
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from minasr.core.types import UserError
from minasr.fast.int8 import cpu_supports
from minasr.utils import log

# torchaudio refuses a torch that was built for another CUDA, so the two must be installed together.
OLDER_CUDA = "pip install --force-reinstall torch torchaudio --index-url https://download.pytorch.org/whl/cu126"
# A plain RuntimeError says so in these words: from a GPU; from the CPU, on Unix and on Windows; from cuBLAS or cuDNN;
# and from MPS, for one tensor that is too large.
OUT_OF_MEMORY = ("out of memory", "allocate memory", "not enough memory", "STATUS_ALLOC_FAILED", "Invalid buffer size")

_tf32_requests: list[bool] = []  # one for each open `cuda_settings` block
_saved_settings, _lock = ExitStack(), threading.Lock()


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        if name != "mps" and (advice := unused_gpu() or (name == "cuda" and _lacks_kernels(0))):
            name = "cpu"
            log.warning("%s", advice)
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (number and not number.isdigit()):
        raise UserError(f"--device must be auto, cpu, mps, cuda or cuda:N, not {name!r}.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError("torch cannot use MPS on this machine. Use --device cpu.")
    if kind != "cuda":
        return torch.device(kind)
    index, count = int(number or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UserError(unused_gpu() or f"cuda:{index} is wanted, but torch sees {count} GPUs. Use --device auto.")
    if advice := _lacks_kernels(index):
        raise UserError(advice)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _lacks_kernels(index: int) -> str | None:
    """What to do, if the GPU is older than all that this torch was compiled for. torch calls it available."""
    major, minor = torch.cuda.get_device_capability(index)
    compiled_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if 10 * major + minor >= min(compiled_for, default=0):
        return None
    return (
        f"This torch has no kernels for the {torch.cuda.get_device_name(index)}, whose compute capability is "
        f"{major}.{minor}. Install a build for an older CUDA, of both packages: {OLDER_CUDA}"
    )


def unused_gpu() -> str | None:
    """What to do, if there is an NVIDIA GPU that torch cannot use."""
    if torch.cuda.is_available() or not (tool := shutil.which("nvidia-smi")):
        return None
    try:
        listing = subprocess.run([tool, "-L"], capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    name = listing.partition(" (")[0].strip()  # the first line is like "GPU 0: Tesla T4 (UUID: ...)"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        cure = "CUDA_VISIBLE_DEVICES hides it. Unset that to use it."
    elif torch.version.cuda is None:
        cure = "this is a CPU-only torch. Install a CUDA build of torch and torchaudio: https://pytorch.org/get-started/locally/"
    else:
        cure = f"its driver may be too old for CUDA {torch.version.cuda}. Update it, or run: {OLDER_CUDA}"
    return f"There is an NVIDIA GPU ({name}) that torch cannot use: {cure}" if name else None


def training_precision(name: str, device: torch.device) -> str:
    if name != "auto":
        if device.type == "cpu" and name != "fp32" and not cpu_supports(name):
            log.warning("This CPU has no fast instructions for %s, so --precision fp32 would train faster.", name)
        return name
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def inference_precision(name: str, device: torch.device) -> str:
    if name not in ("auto", "fp32", "tf32", "bf16", "fp16", "int8"):
        raise UserError(f"--precision must be auto, fp32, tf32, bf16, fp16 or int8, not {name!r}.")
    if name in ("auto", "fp32"):
        return "fp32"  # the only one whose transcripts equal Transformers'
    available = {"cuda": name != "int8", "mps": name in ("bf16", "fp16")}.get(device.type, cpu_supports(name))
    if not available:
        log.warning("This %s has no fast instructions for %s, so float32 is used.", device.type.upper(), name)
    return name if available else "fp32"


def advice_for_mps(error: BaseException) -> str | None:
    """Before macOS 15.1, MPS refuses a convolution with over 65,536 outputs, as wav2vec2 has for a clip over 20 s."""
    if not (isinstance(error, RuntimeError) and "65536" in str(error) and "MPS" in str(error)):
        return None
    return "This version of macOS cannot run so long a clip on MPS. Update to macOS 15.1 or later, or use --device cpu."


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


@contextmanager
def cuda_settings(device: torch.device, tf32: bool) -> Iterator[None]:
    """Switch TF32 for a GPU's matmuls and convolutions. It is on only while every open block, on any thread, wants it.

    torch's switches are global, so the first block to open saves them, and the last to close restores them.
    """
    if device.type != "cuda":
        yield
        return
    with _lock:
        if not _tf32_requests:
            _save_cuda_settings()
        _tf32_requests.append(tf32)
        _switch_tf32(all(_tf32_requests))
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and clips have every length
    try:
        yield
    finally:
        with _lock:
            _tf32_requests.remove(tf32)
            _switch_tf32(all(_tf32_requests))
            if not _tf32_requests:
                _saved_settings.close()


def _switch_tf32(on: bool) -> None:
    backends: Any = torch.backends
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = on
    # Switched off like that, cuDNN would still follow torch.backends.fp32_precision, which the caller may have set.
    backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "tf32" if on else "ieee"


def _save_cuda_settings() -> None:
    """torch has an old and a new API for TF32. The old overwrites the new, so it is saved last, and restored first."""
    backends: Any = torch.backends
    _saved_settings.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
    for switch in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn):
        _saved_settings.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    matmul, convolutions = "highest", True  # the old API's defaults: reading it fails once the new has been used
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    _saved_settings.callback(torch.set_float32_matmul_precision, matmul)
    _saved_settings.callback(setattr, backends.cudnn, "allow_tf32", convolutions)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)
