"""Choose where to run and in what precision, and say when that is not what the user hopes for."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from minasr.core.types import UserError
from minasr.fast.int8 import cpu_supports
from minasr.utils import log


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
        f"{major}.{minor}. Install a build for an older CUDA: https://pytorch.org/get-started/locally/"
    )


def unused_gpu() -> str | None:
    """What to do, if there is an NVIDIA GPU that torch cannot use."""
    if torch.cuda.is_available() or not (tool := shutil.which("nvidia-smi")):
        return None
    try:
        listing = subprocess.run([tool, "-L"], capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    if not listing.strip():
        return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        cure = "CUDA_VISIBLE_DEVICES hides it. Unset that to use it."
    elif torch.version.cuda is None:
        cure = "this is a CPU-only torch. Install a CUDA build: https://pytorch.org/get-started/locally/"
    else:
        cure = f"its driver may be too old for CUDA {torch.version.cuda}. Update it, or install an older build."
    return f"There is an NVIDIA GPU ({listing.splitlines()[0].partition(' (')[0]}) that torch cannot use: {cure}"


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


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


@contextmanager
def cuda_settings(tf32: bool) -> Iterator[None]:
    """Switch TF32 for a GPU's matmuls, and for its convolutions, where torch has it on by default.

    cuDNN's attention is left out, since it builds a plan for each new shape, and clips have every length.
    """
    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # `allow_tf32` cannot be read once a program has set `fp32_precision`. Setting it keeps the two in step.
    precisions = (matmul, matmul.fp32_precision), (cudnn, cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    to_change: list[Any] = [switch for switch, precision in precisions if (precision == "tf32") != tf32]
    for switch in to_change:
        switch.allow_tf32 = tf32
    try:
        yield
    finally:
        for switch in to_change:
            switch.allow_tf32 = not tf32
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)


def is_out_of_memory(error: BaseException) -> bool:
    said_so = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "allocate memory")
    )
    return said_so or isinstance(error, torch.OutOfMemoryError | MemoryError)
