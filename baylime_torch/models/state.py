"""Looking at a user's model, and leaving it as it was found."""

import contextlib
import copy
import functools
import hashlib
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_PLAIN = (bool, int, float, str, type(None))
_CHECKSUM_ROW = 8 * 1021  # bytes
_CHECKSUM_CHUNK = 2**22  # elements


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


def networks_in(model: Any, depth: int = 3) -> list[nn.Module]:
    """Return the model itself if it is a module, or else the modules that it refers to."""
    if isinstance(model, nn.Module):
        return [model]
    held: Iterable[Any]
    if depth == 0 or inspect.ismodule(model) or inspect.isclass(model):
        held = ()
    elif inspect.ismethod(model):
        held = model.__self__, model.__func__
    elif isinstance(model, functools.partial):
        held = model.func, *model.args, *model.keywords.values()
    elif inspect.isfunction(model):
        held = [model.__globals__.get(name) for name in model.__code__.co_names]
        held += model.__defaults__ or ()
        for cell in model.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that is not yet assigned
                held.append(cell.cell_contents)
    elif isinstance(model, list | tuple):
        held = model[:64]
    else:
        held = list(getattr(model, "__dict__", {}).values())
    return [net for item in held for net in networks_in(item, depth - 1)]


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Put a model, or the modules that a function calls, in evaluation mode for a while."""
    # Per module: train() would wake a BatchNorm that the user froze.
    training = [
        m for net in networks_in(model) for m in net.modules() if getattr(m, "training", False)
    ]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def no_new_hooks(model: Any) -> Iterator[None]:
    """Remove, on leaving, hooks that were added meanwhile. Captum leaves its own after an error."""
    registries = [
        (registry, set(registry))
        for net in networks_in(model)
        for m in net.modules()
        for registry in (m._forward_pre_hooks, m._forward_hooks, m._backward_hooks)
    ]
    try:
        yield
    finally:
        for registry, before in registries:
            for key in set(registry.keys()) - before:
                del registry[key]


def first_convolution(model: Any) -> tuple[int | None, int | None]:
    """Return the channels and spatial axes of the first convolution, where there is one."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, CONVOLUTIONS):
            return module.in_channels, len(module.kernel_size)
    return None, None


def placement(model: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """Return the device and the dtype of a model's first floating-point tensor."""
    for net in networks_in(model):
        for tensors in (net.parameters(), net.buffers()):
            for tensor in tensors:
                if tensor.is_floating_point():
                    return tensor.device, tensor.dtype
    return None, None


def hooks_of(module: nn.Module) -> list[Any]:
    """Return the forward hooks of one module."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def private_copy(net: nn.Module, *, share_tensors: bool = False) -> nn.Module:
    """Return a deep copy that calls the very same hooks."""
    shared = [hook for module in net.modules() for hook in hooks_of(module)]
    if share_tensors:
        shared += [*net.parameters(), *net.buffers()]
    memo = {id(item): item for item in shared}
    for module in net.modules():
        for value in vars(module).values():
            # Activations that a model keeps, and weight_norm's weights, refuse to be copied.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(net, memo)


def weights_digest(model: Any) -> str:
    """Return a checksum of all parameters and buffers, the same on every device and run.

    It reads their content, since a write through `.data` leaves no other trace. Sums over the
    rows and the columns of the bytes are taken on the device, and only they are hashed.
    """
    groups = defaultdict(list)
    for net in networks_in(model):
        for module in net.modules():
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None and tensor.layout == torch.strided:
                    groups[tensor.device, tensor.dtype].append(tensor)
    digest = hashlib.blake2b(digest_size=16)
    for tensors in groups.values():
        sums, chunk, count = [], [], 0
        for at, tensor in enumerate(tensors, start=1):
            chunk.append(tensor.detach().reshape(-1))
            count += tensor.numel()
            if count >= _CHECKSUM_CHUNK or at == len(tensors):
                padding = tensor.new_zeros(-count % _CHECKSUM_ROW + _CHECKSUM_ROW)
                table = torch.cat([*chunk, padding]).view(torch.int64).view(-1, _CHECKSUM_ROW // 8)
                sums += [table.sum(0), table.sum(1)]
                chunk, count = [], 0
        digest.update(torch.cat(sums).cpu().numpy().data)
    return digest.hexdigest()


def structure(net: nn.Module) -> list[object]:
    """Return what a copy depends on besides the weights: modules, hooks and plain attributes."""
    found: list[object] = []
    for module in net.modules():
        found += [type(module), *map(id, hooks_of(module))]
        for name, value in vars(module).items():
            if name[0] == "_" and isinstance(value, dict | set):
                continue  # torch's own registries
            if isinstance(value, Tensor):
                found.append((id(value), float(value.detach().double().nansum())))
            elif isinstance(value, list | tuple | dict):
                items = value.values() if isinstance(value, dict) else value
                found.append([item if isinstance(item, _PLAIN) else id(item) for item in items])
            else:
                found.append(value if isinstance(value, _PLAIN) else id(value))
    return found
