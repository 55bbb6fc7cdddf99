"""What a user's model holds, and whether any of it has changed."""

import functools
import hashlib
import inspect
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

_PLAIN = (bool, int, float, str, type(None))
_TORCH_FIELDS = frozenset(vars(nn.Module()))
_REACH, _BREADTH = 8, 4096  # references followed in a row, and objects looked at in each step
_CHECKSUM_ROW = 8 * 1021  # bytes
_CHECKSUM_CHUNK = 2**22  # elements


@dataclass(frozen=True, eq=False)
class Survey:
    """What can be reached from a model through attributes, containers, closures and globals.

    Attributes:
        networks: The model if it is a module, then each module that is held unregistered.
        modules: Those, with all their submodules.
        loose: The tensors that they hold unregistered.
        marks: Their other settings, however deeply nested, as values that can be compared.
    """

    networks: list[nn.Module] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)
    loose: list[Tensor] = field(default_factory=list)
    marks: list[object] = field(default_factory=list)

    @functools.cached_property
    def weights(self) -> list[Tensor]:
        """The parameters and buffers."""
        held = (t for m in self.modules for t in (*m._parameters.values(), *m._buffers.values()))
        return [t for t in held if t is not None and t.layout == torch.strided]

    @functools.cached_property
    def placement(self) -> tuple[torch.device | None, torch.dtype | None]:
        """The device and the dtype of the first floating-point tensor, if there is one."""
        parameters = (p for network in self.networks for p in network.parameters())
        tensors = itertools.chain(parameters, self.weights, self.loose)
        return next(((t.device, t.dtype) for t in tensors if t.is_floating_point()), (None, None))

    def stamp(self) -> list[object]:
        """Return a value that changes when the model does. It is quick, and differs by process.

        It reads the tensors' content, since a write through `.data` leaves no other trace.
        """
        tensors = [t for t in self.weights + self.loose if not t.is_quantized]
        hashes = [_hash(tensor) for tensor in tensors if tensor.is_cpu]
        return [*self.marks, *hashes, *checksums(t for t in tensors if not t.is_cpu)]


def survey(model: Any) -> Survey:
    """Return what a module, a function or any other object holds."""
    found, seen = Survey(), {id(model)}
    # With each object, whether a copy of the model has its own: what a function holds is shared.
    level = [(model, False)]
    for _ in range(_REACH):
        following = []
        for item, copied in level:
            held: Iterable[Any]
            if isinstance(item, nn.Module):
                modules = list(item.modules())
                found.networks.append(item)
                found.modules.extend(modules)
                seen.update(map(id, modules))
                found.marks.extend((type(m), *map(id, hooks_of(m))) for m in modules)
                held = [v for m in modules for k, v in vars(m).items() if k not in _TORCH_FIELDS]
                copied = True
            else:
                if copied and isinstance(item, Tensor) and item.layout == torch.strided:
                    found.loose.append(item)
                held, copied = _held_by(item), copied and not inspect.isfunction(item)
            for value in held:
                if copied:
                    found.marks.append(_mark(value))
                if not isinstance(value, _PLAIN) and id(value) not in seen:
                    seen.add(id(value))
                    following.append((value, copied))
        level = following[:_BREADTH]
    return found


def hooks_of(module: nn.Module) -> list[Any]:
    """Return the forward hooks of one module."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _held_by(item: Any) -> Iterable[Any]:
    if inspect.ismodule(item) or isinstance(item, type | Tensor | np.ndarray):
        return ()
    if inspect.ismethod(item):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, *item.args, *item.keywords.values()
    if inspect.isfunction(item):
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [*named, *(item.__defaults__ or ()), *_enclosed(item)]
    if isinstance(item, dict):
        return list(itertools.islice(itertools.chain.from_iterable(item.items()), 2 * _BREADTH))
    if isinstance(item, list | tuple | set | deque):
        return list(itertools.islice(item, _BREADTH))
    slots = (getattr(item, name, None) for name in vars(type(item)).get("__slots__", ()))
    return [*getattr(item, "__dict__", {}).values(), *slots, vars(type(item)).get("__call__")]


def _enclosed(function: Any) -> Iterable[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that is not yet assigned
            continue


def _mark(value: Any) -> object:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return xxhash.xxh3_64_intdigest(value.tobytes())
    # What these hold is marked in turn, so an equal one in their place is no change.
    return type(value) if isinstance(value, Tensor | list | tuple | dict) else id(value)


def _hash(tensor: Tensor) -> int:
    tensor = tensor.detach()
    if not tensor.is_contiguous():  # in the order of its memory, channels-last needs no copy
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        tensor = tensor.permute(order).contiguous()
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return xxhash.xxh3_64_intdigest(flat.view(torch.uint8).numpy().data)


def checksums(tensors: Iterable[Tensor]) -> list[bytes]:
    """Return sums over the rows and the columns of the tensors' bytes, alike on every device."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    sums = []
    for group in groups.values():
        chunk, count = [], 0
        for at, tensor in enumerate(group, start=1):
            chunk.append(tensor.reshape(-1))
            count += tensor.numel()
            if count >= _CHECKSUM_CHUNK or at == len(group):
                padding = tensor.new_zeros(-count % _CHECKSUM_ROW + _CHECKSUM_ROW)
                table = torch.cat([*chunk, padding]).view(torch.int64).view(-1, _CHECKSUM_ROW // 8)
                sums += [table.sum(0), table.sum(1)]
                chunk, count = [], 0
    runs = itertools.groupby(sums, lambda part: part.device)  # one wait for each device
    return [torch.cat(list(parts)).cpu().numpy().tobytes() for _, parts in runs]


def digest(sums: Iterable[bytes], arguments: Iterable[Any] = ()) -> str:
    """Return the name that files give to weights with these checksums and these extra arguments."""
    result = hashlib.blake2b(digest_size=16)
    for value in arguments:
        if isinstance(value, Tensor | np.ndarray):
            result.update(torch.as_tensor(value).detach().cpu().double().numpy().tobytes())
        elif isinstance(value, _PLAIN):
            result.update(repr(value).encode())
    result.update(b"".join(sums))
    return result.hexdigest()
