"""Devices, and torch's global switches."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")
_NO_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "Failed to allocate memory")
_default_was_moved = ContextVar("default_was_moved", default=False)


def checked_device(device: str | torch.device | None) -> torch.device:
    """Return a device that exists, with its index. None means CUDA if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise ValueError(f"Unknown device '{device}'. Choose from: cpu, cuda, cuda:N, mps.")
    if kind == "cpu":
        return CPU
    count = getattr(torch, kind).device_count()
    if int(index or 0) >= count:
        raise ValueError(
            f"The device is '{device}' but torch sees {count} {kind.upper()} devices. "
            "Use the device 'cpu'."
        )
    return torch.device(kind, int(index or (torch.cuda.current_device() if kind == "cuda" else 0)))


def cpu_has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware. Emulation is slower than float32."""
    if hasattr(torch.cpu, "get_capabilities"):
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return bool(native) and torch.backends.mkldnn.is_available()


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on Apple's GPUs, which have nothing wider."""
    return torch.float32 if device.type == "mps" else torch.float64


def send(values: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor on a device. An upload to CUDA is queued, and not waited for."""
    return values.to(device, dtype, non_blocking=device.type == "cuda")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that a smaller batch might work."""
    said = any(words in str(error) for words in _NO_MEMORY)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """Make new tensors on the CPU, whatever `torch.set_default_device` says. It decorates too."""
    with contextlib.ExitStack() as stack:
        if torch.get_default_device() != CPU:
            stack.callback(_default_was_moved.reset, _default_was_moved.set(True))
            stack.enter_context(CPU)
        yield


def default_for_model(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Give back, inside `on_cpu`, the default device that the user's model may count on."""
    return device if _default_was_moved.get() else contextlib.nullcontext()


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Keep float32 arithmetic from being done in TF32 or bfloat16.

    torch has older and newer switches for this, and refuses to read an older one while the two
    disagree. So both are set, and both put back.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    newer = [cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul]
    before = [switch.fp32_precision for switch in newer]

    def set_older(matmul: str, convolution: bool) -> None:
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32 = convolution

    def set_newer(values: list[str]) -> None:
        for switch, value in zip(newer, values, strict=True):
            switch.fp32_precision = "none"  # inherited, if that comes to the same
            if switch.fp32_precision != value:
                switch.fp32_precision = value

    exact = ["ieee"] * len(newer)
    set_newer(exact)
    try:
        older = torch.get_float32_matmul_precision(), cudnn.allow_tf32
    except RuntimeError:  # cuDNN's older switch disagrees with "ieee", so it is on
        older = torch.get_float32_matmul_precision(), True
    try:
        set_older("highest", False)
        set_newer(exact)
        yield
    finally:
        set_older(*older)
        set_newer(before)
