"""Running a user's model, and leaving it as it was found."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .survey import Survey, hooks_of, survey

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
# A network's mode and torch's generators and switches are shared by all threads.
_TURN = threading.RLock()


def unwrap(net: Any) -> Any:
    """Return the network inside `torch.compile` and data-parallel wrappers."""
    while isinstance(net, nn.Module) and not hooks_of(net):
        if type(net) in (nn.DataParallel, nn.parallel.DistributedDataParallel):
            net = net.module
        elif "_orig_mod" in net._modules:
            net = net._orig_mod
        else:
            break
    return net


def first_convolution(model: Any) -> tuple[int | None, int | None]:
    """Return the channels and spatial axes of the first convolution, where there is one."""
    for module in unwrap(model).modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, CONVOLUTIONS):
            return module.in_channels, len(module.kernel_size)
        if isinstance(module, torch.jit.ScriptModule) and module.original_name == "Conv2d":
            return module.state_dict()["weight"].shape[1], 2
    return None, None


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[Survey]:
    """Yield what a model holds, in evaluation mode for a while. Other threads wait their turn."""
    with _TURN, contextlib.ExitStack() as stack:
        held = survey(model)
        # Per module: train() would wake a BatchNorm that the user froze.
        training = [m for m in held.modules if getattr(m, "training", False)]
        for module in training:
            stack.callback(setattr, module, "training", True)
        for module in filter(_overrides_train, training):
            if module.training:  # unless a parent's eval() has reached it
                stack.enter_context(_undone(module))
                module.eval()
        for module in training:
            module.training = False
        yield held


def _overrides_train(module: nn.Module) -> bool:
    kind = type(module)
    own = kind.train is not nn.Module.train or kind.eval is not nn.Module.eval
    return own and not isinstance(module, fx.GraphModule)


@contextlib.contextmanager
def _undone(root: nn.Module) -> Iterator[None]:
    """Undo whatever `eval` does. Calling `train` would not: merging an adapter rounds weights."""
    stores = [(s, s.copy()) for m in root.modules() for s in _stores(m)]
    tensors = [*root.parameters(), *root.buffers()]
    saved = [(tensor.detach().clone(), tensor.requires_grad) for tensor in tensors]
    try:
        yield
    finally:
        for store, content in stores:
            store.clear()
            store.update(content)
        for tensor, (values, learns) in zip(tensors, saved, strict=True):
            tensor.requires_grad_(learns).data.copy_(values)


def _stores(module: nn.Module) -> Iterable[dict[str, Any]]:
    return vars(module), module._parameters, module._buffers, module._modules


def changeable_buffers(modules: Iterable[nn.Module]) -> list[tuple[Any, str, Tensor]]:
    """Return each buffer that a call in evaluation mode may change, with its dict and its name."""
    return [
        (module._buffers, name, buffer)
        for module in modules
        if module._buffers and not isinstance(module, _BatchNorm)
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]


@contextlib.contextmanager
def on_clones(buffers: list[tuple[Any, str, Tensor]]) -> Iterator[None]:
    """Let a call work on clones of buffers, so that no counter or observer remembers it."""
    try:
        for store, name, buffer in buffers:
            store[name] = buffer.clone()
        yield
    finally:
        for store, name, buffer in buffers:
            store[name] = buffer


@contextlib.contextmanager
def no_new_hooks(held: Survey) -> Iterator[None]:
    """Remove, on leaving, hooks that were added meanwhile. Captum leaves its own after an error."""
    registries = [
        (registry, set(registry))
        for m in held.modules
        for registry in (m._forward_pre_hooks, m._forward_hooks, m._backward_hooks)
    ]
    try:
        yield
    finally:
        for registry, before in registries:
            for key in set(registry.keys()) - before:
                del registry[key]
