"""Private copies of the user's model, made for speed and for gradients."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..base import limits
from ..base.defaults import PRECISIONS
from . import state
from .classifier import Classifier
from .fold import fold_batch_norms
from .forward import Forward, OutputError, onnx_function

HALVES = (torch.float16, torch.bfloat16)
_SMALL_MODEL = 100_000  # parameters; below this, half precision costs accuracy for little gain


class Runner:
    """Holds the ways to run one model. Use it inside `active()`, from one thread at a time."""

    def __init__(
        self,
        model: Classifier,
        device: str | torch.device | None = None,
        precision: str = "auto",
        compile: bool = False,
    ) -> None:
        limits.one_of("precision", precision, PRECISIONS)
        self.model = model
        self.net = state.unwrap(model.net)
        self.precision = precision
        self.compile = compile
        self.weights_digest = ""
        self.batch_limits: dict[torch.Size, int] = {}  # learned from running out of memory
        self.findings: dict[object, Any] = {}  # about the model; forgotten when it changes
        self._device = None if device is None else checked_device(device)
        self._signature: object = None
        self._copies: dict[object, nn.Module | None] = {}
        self._style: tuple[torch.device, bool] | None = None

    @property
    def device(self) -> torch.device:
        """Where masked images are made: as asked, or else on a GPU if a copy can go there."""
        if self._device is not None:
            return self._device
        home = state.placement(self.net)[0]
        if home is not None and home.type == "cpu" and isinstance(self.net, nn.Module):
            return checked_device(None)
        return home or torch.device("cpu")

    @contextlib.contextmanager
    def active(self, seed: int = 0) -> Iterator[None]:
        """Run in evaluation mode, seeded, without gradients or the caller's autocast.

        All of that is undone on leaving. Copies of a model that has changed are dropped.
        """
        device = self.device
        extras = [*self.model.forward_args, *self.model.forward_kwargs.values()]
        with (
            state.evaluating(self.net),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False),
            self.forked_rng(),
        ):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            self.weights_digest = state.weights_digest(self.net, extras)
            if isinstance(self.net, nn.Module):
                signature = self.weights_digest, device, state.structure(self.net)
                if signature != self._signature:
                    self._signature, self._copies, self.findings = signature, {}, {}
            yield

    def forked_rng(self) -> contextlib.AbstractContextManager[object]:
        """Return a context that puts back the random state of the CPU and the device."""
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    def own(self, dtype: torch.dtype) -> Forward:
        """Return the user's own model, for inputs that come in `dtype`."""
        return self._own_styles(dtype)[0]

    def call_own(self, batch: Tensor) -> Tensor:
        """Return the own model's outputs. The first call finds out if a function wants NumPy."""
        styles = self._own_styles(batch.dtype)
        if len(styles) == 1:
            return styles[0](batch)
        errors = []
        for forward in styles:
            try:
                outputs = forward(batch.clone())  # a failed try may have written to it
            except (OutputError, torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                errors.append(error)
            else:
                self._style = forward.device, forward.numpy
                return outputs
        for other in errors[1:]:
            errors[0].add_note(f"Given the batch in another form, it raised {other!r}.")
        raise errors[0]

    def _own_styles(self, dtype: torch.dtype) -> list[Forward]:
        cpu = torch.device("cpu")
        if self._style:
            return [Forward(self.model, self.net, self._style[0], dtype, numpy=self._style[1])]
        if isinstance(self.net, nn.Module):
            home, own_dtype = state.placement(self.net)
            return [Forward(self.model, self.net, home or self.device, own_dtype or dtype)]
        if not callable(self.net):
            return [Forward(self.model, onnx_function(self.net), cpu, torch.float32, numpy=True)]
        styles = [(self.device, False), (cpu, False), (cpu, True)]
        return [
            Forward(self.model, self.net, device, dtype, numpy=numpy)
            for device, numpy in dict.fromkeys(styles)
        ]

    def tuned(self, x: Tensor, precision: str | None = None) -> Iterator[Forward]:
        """Yield tuned copies for (C, …) inputs like `x`, fastest first. None is checked here."""
        own_dtype = state.placement(self.net)[1]
        if not isinstance(self.net, nn.Module) or own_dtype is None:
            return
        precision = precision or self.precision
        full = torch.float64 if own_dtype == torch.float64 else torch.float32
        first = self._fastest_dtype(full) if precision == "auto" else getattr(torch, precision)
        convolves = state.first_convolution(self.net)[1] == x.ndim - 1
        for dtype in dict.fromkeys([first, full]):
            for channels_last in (True, False) if convolves else (False,):
                net = self._copy(dtype, fold=True, channels_last=channels_last)
                if net is None:
                    return
                forward = Forward(self.model, net, self.device, dtype, channels_last, tuned=True)
                if self.compile:
                    key = "compiled", dtype, channels_last
                    if key not in self._copies:
                        self._copies[key] = torch.compile(net, dynamic=False)  # type: ignore[assignment]
                    yield replace(forward, net=self._copies[key], compiled=True)  # type: ignore[arg-type]
                yield forward

    def differentiable(self, dtype: torch.dtype) -> list[Forward]:
        """Return ways to take gradients: a full-precision copy, then the model itself."""
        own = self.own(dtype)
        full = torch.float64 if own.dtype == torch.float64 else torch.float32
        net = self._copy(full) if isinstance(self.net, nn.Module) else None
        return [own] if net is None else [Forward(self.model, net, self.device, full), own]

    def _fastest_dtype(self, full: torch.dtype) -> torch.dtype:
        # By capability and never by timing, so that a seed gives one answer on one machine.
        if full == torch.float64 or sum(p.numel() for p in self.net.parameters()) < _SMALL_MODEL:
            return full
        if self.device.type == "cuda":
            return torch.float16
        return torch.bfloat16 if cpu_has_bfloat16() else full

    def _copy(
        self, dtype: torch.dtype, fold: bool = False, channels_last: bool = False
    ) -> nn.Module | None:
        key = dtype, fold, channels_last
        if key not in self._copies:
            try:
                net = state.private_copy(self.net).requires_grad_(False)
                if fold:
                    with warnings.catch_warnings(action="ignore"):
                        fold_batch_norms(net.float() if dtype in HALVES else net.to(dtype))
                net.to(self.device, dtype)
                for module in net.modules() if channels_last else ():
                    if isinstance(module, nn.Conv2d):
                        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
                    elif isinstance(module, nn.Conv3d):
                        module.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
                self._copies[key] = net
            except Exception:  # it holds something that cannot be copied, so it runs as it is
                self._copies[key] = None
        return self._copies[key]


def cpu_has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware. Emulation is slower than float32."""
    if hasattr(torch.cpu, "get_capabilities"):
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return bool(native) and torch.backends.mkldnn.is_available()


def checked_device(device: str | torch.device | None) -> torch.device:
    """Return a CPU or an indexed CUDA device that exists. None means CUDA if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise ValueError(f"Unknown device '{device}'. Choose from: cpu, cuda, cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"The device is '{device}' but torch sees {torch.cuda.device_count()} CUDA devices. "
            "Use the device 'cpu'."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
