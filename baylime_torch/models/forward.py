"""One way to call a model: a batch in, its raw outputs out."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from ..base.devices import CPU, default_for_model, send
from .classifier import Classifier
from .copies import Compiled, Tap
from .state import changeable_buffers, on_clones
from .survey import Survey

HALVES = (torch.float16, torch.bfloat16)
_ONNX_TYPES = {"tensor(float16)": np.float16, "tensor(double)": np.float64}
_ONNX_GPUS = ("CUDAExecutionProvider", "TensorrtExecutionProvider")


@dataclass(frozen=True, eq=False)
class Forward:
    """The user's model, or a copy of it, and the input that it wants.

    Attributes:
        model: The description of the user's model.
        net: What is called.
        held: The modules that it runs.
        device: Where tensors go.
        dtype: Their dtype. With None, inputs of any kind are passed as they come.
        channels_last: Whether they are laid out channels-last in memory.
        numpy: Whether they are passed as NumPy arrays.
        tuned: Whether `net` is a private copy made for speed.
        compiled: `net` under `torch.compile`, for batches of one size.
    """

    model: Classifier
    net: Callable[..., Any]
    held: Survey
    device: torch.device = CPU
    dtype: torch.dtype | None = None
    channels_last: bool = False
    numpy: bool = False
    tuned: bool = False
    compiled: Compiled | None = None

    @property
    def precision(self) -> str:
        """The dtype's name."""
        return str(self.dtype).removeprefix("torch.")

    @property
    def layers(self) -> nn.Module:
        """A module from which the model's layers can be reached by name."""
        return self.net if isinstance(self.net, nn.Module) else nn.ModuleList(self.held.networks)

    @cached_property
    def fixed_batch(self) -> int | None:
        """The only batch size that an exported model takes, if it has one."""
        shape: Any = ()
        if isinstance(self.net, fx.GraphModule):
            inputs = self.net.graph.find_nodes(op="placeholder")
            shape = getattr(inputs[0].meta.get("val"), "shape", ())
        elif is_onnx(self.model.net):
            shape = self.model.net.get_inputs()[0].shape
        return shape[0] if shape and type(shape[0]) is int else None

    def __call__(self, batch: Any, compiled: bool = False) -> Any:
        """Return the raw outputs for a batch."""
        args = [self._extra(value, len(batch)) for value in self.model.forward_args]
        kwargs = {k: self._extra(v, len(batch)) for k, v in self.model.forward_kwargs.items()}
        if self.dtype is not None:
            batch = send(batch, self.device, self.dtype)
        if axis := self.model.channel_axis:
            batch = batch.movedim(1, axis + (axis > 0)).contiguous()
        net = self.compiled if compiled and self.compiled else self.net
        with on_clones(self._buffers), default_for_model(self.device):
            return net(batch.cpu().numpy() if self.numpy else batch, *args, **kwargs)

    @contextlib.contextmanager
    def tapped(self, name: str) -> Iterator[Tap]:
        """Keep the latest output of the layer with this name, for a while."""
        if self.compiled:
            yield self.compiled.tap(name)
        else:
            with self.layers.get_submodule(name).register_forward_hook(tap := Tap()):
                yield tap

    @cached_property
    def _buffers(self) -> list[tuple[Any, str, Tensor]]:
        return changeable_buffers(self.held.modules)

    def _extra(self, value: Any, count: int) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = send(value, self.device, self.dtype if value.is_floating_point() else None)
        return value.expand(count, *value.shape[1:]) if value.shape[:1] == (1,) else value


def is_onnx(net: Any) -> bool:
    """Whether a model is an ONNX Runtime session."""
    return not callable(net) and hasattr(net, "get_inputs")


def takes_bytes(net: Any) -> bool:
    """Whether a model is an ONNX Runtime session whose input is uint8."""
    return is_onnx(net) and net.get_inputs()[0].type == "tensor(uint8)"


def onnx_gpu(session: Any) -> int | None:
    """Return the index of the GPU that an ONNX Runtime session runs on, if it runs on one."""
    provider = session.get_providers()[0]
    if provider not in _ONNX_GPUS:
        return None
    return int(session.get_provider_options().get(provider, {}).get("device_id", 0))


def onnx_function(session: Any, x: Tensor) -> Callable[..., dict[str, Any]]:
    """Return a NumPy function of inputs like the (C, …) `x`. Further inputs go by keyword."""
    spec = session.get_inputs()[0]
    names = [output.name for output in session.get_outputs()]
    in_bytes = takes_bytes(session)
    if in_bytes and not 0 <= x.min() <= x.max() <= 255:
        raise ValueError(
            "The ONNX model takes uint8 pixels, but its input would be normalised. Give pixels "
            "from 0 to 1 or from 0 to 255."
        )
    scale = 255 if in_bytes and x.max() <= 1 else 1
    dtype = np.uint8 if in_bytes else _ONNX_TYPES.get(spec.type, np.float32)

    def run(batch: Any, **others: Any) -> dict[str, Any]:
        if spec.shape and spec.shape[-1] == batch.shape[1] != spec.shape[1]:
            batch = np.moveaxis(batch, 1, -1)
        if in_bytes:
            batch = (batch * scale).round().clip(0, 255)
        inputs = {spec.name: np.ascontiguousarray(batch, dtype), **others}
        return dict(zip(names, session.run(None, inputs), strict=True))

    return run
