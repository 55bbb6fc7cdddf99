"""Looking at a user's model, and leaving it as it was found."""

import contextlib
import copy
import functools
import hashlib
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_PLAIN = (bool, int, float, str, type(None))
_TORCH_FIELDS = frozenset(vars(nn.Module()))
_REACH, _BREADTH = 5, 2048  # of the search for modules, in references followed and objects a step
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


def networks_in(model: Any) -> list[nn.Module]:
    """Return the model if it is a module, and the modules that it refers to unregistered.

    Those are in a function's closure and globals, or in plain attributes, lists and dicts.
    """
    networks, seen, level = [], {id(model)}, [model]
    for _ in range(_REACH):
        following = []
        for item in level:
            if isinstance(item, nn.Module):
                networks.append(item)
                modules = list(item.modules())
                seen.update(map(id, modules))
                held = [v for m in modules for k, v in vars(m).items() if k not in _TORCH_FIELDS]
            else:
                held = list(_held_by(item))
            following += [v for v in held if not isinstance(v, _PLAIN) and id(v) not in seen]
        level = list({id(item): item for item in following}.values())[:_BREADTH]
        seen.update(map(id, level))
    return networks


def _held_by(model: Any) -> Iterable[Any]:
    held: Iterable[Any]
    if inspect.ismodule(model) or inspect.isclass(model) or isinstance(model, Tensor):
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
    elif isinstance(model, list | tuple | dict):
        held = itertools.islice(model.values() if isinstance(model, dict) else model, 256)
    else:
        held = [*getattr(model, "__dict__", {}).values(), vars(type(model)).get("__call__")]
    return held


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
    for module in unwrap(model).modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, CONVOLUTIONS):
            return module.in_channels, len(module.kernel_size)
        if isinstance(module, torch.jit.ScriptModule) and module.original_name == "Conv2d":
            return module.state_dict()["weight"].shape[1], 2
    return None, None


def placement(model: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """Return the device and the dtype of a model's first floating-point tensor."""
    has_own = isinstance(model, nn.Module) and next(model.parameters(), None) is not None
    for net in [model] if has_own else networks_in(model):
        for tensors in (net.parameters(), net.buffers()):
            for tensor in tensors:
                if tensor.is_floating_point():
                    return tensor.device, tensor.dtype
    return None, None


def hooks_of(module: nn.Module) -> list[Any]:
    """Return the forward hooks of one module."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def private_copy(net: nn.Module, *, share_tensors: bool = False) -> nn.Module:
    """Return a deep copy that calls the user's own hooks."""
    # A hook that is a method of the network itself must follow it into the copy.
    inside = set(map(id, net.modules()))
    hooks = [hook for module in net.modules() for hook in hooks_of(module)]
    shared = [hook for hook in hooks if id(getattr(hook, "__self__", hook)) not in inside]
    if share_tensors:
        shared += [*net.parameters(), *net.buffers()]
    memo = {id(item): item for item in shared}
    for module in net.modules():
        for value in vars(module).values():
            # Activations that a model keeps, and weight_norm's weights, refuse to be copied.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(net, memo)


def weights_digest(model: Any, arguments: Iterable[Any] = ()) -> str:
    """Return a checksum of parameters, buffers and extra arguments, alike on every device and run.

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
    for value in arguments:
        if isinstance(value, Tensor | np.ndarray):
            digest.update(torch.as_tensor(value).detach().cpu().double().numpy().tobytes())
        elif isinstance(value, _PLAIN):
            digest.update(repr(value).encode())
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
            if name in _TORCH_FIELDS:
                continue
            if isinstance(value, Tensor):
                found.append((id(value), float(value.detach().double().nansum())))
            elif isinstance(value, list | tuple | dict):
                items = value.values() if isinstance(value, dict) else value
                found.append([item if isinstance(item, _PLAIN) else id(item) for item in items])
            else:
                found.append(value if isinstance(value, _PLAIN) else id(value))
    return found
