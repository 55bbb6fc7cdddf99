"""Private copies of a user's model, and keeping them while the model stays the same."""

import copy
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import nn

from ..base.devices import is_out_of_memory
from ..base.errors import one_line
from .survey import hooks_of, survey

Found = TypeVar("Found")


class Store:
    """The copies of one model and the findings about it, for as long as it does not change."""

    def __init__(self) -> None:
        self._stamp: object = None
        self._kept: dict[Hashable, Any] = {}

    def renew(self, stamp: object) -> None:
        """Forget everything, if the model has another stamp than before."""
        if stamp != self._stamp:
            self._stamp, self._kept = stamp, {}

    def once(self, key: Hashable, make: Callable[[], Found]) -> Found:
        """Return what `make` returned the first time. An error is not kept."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]


_stores: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()
_latest: list[object] = []


def store_of(net: Any) -> Store:
    """Return the store that all explainers of a module share.

    It lives as long as one of them does. That of the latest module lives as long as the module,
    so that a metric, which makes an explainer for each call, copies the model once.
    """
    if not isinstance(net, nn.Module):
        return Store()
    store = _stores.setdefault(id(net), Store())
    _latest[:] = store, weakref.ref(net, lambda _: _latest.clear())
    return store


def private_copy(
    net: nn.Module, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> nn.Module:
    """Return a deep copy that calls the user's own hooks. Without a device, it shares the tensors.

    With one, unregistered tensors and modules are moved too.
    """
    held = survey(net)
    theirs = set(map(id, held.modules))
    # A hook that is a method of the network itself must follow it into the copy.
    hooks = [hook for module in held.modules for hook in hooks_of(module)]
    memo = {id(h): h for h in hooks if id(getattr(h, "__self__", h)) not in theirs}
    if device is None:
        return copy.deepcopy(net, memo | {id(t): t for t in held.weights + held.loose})
    registered = set(map(id, held.weights))
    for tensor in held.loose:
        if id(tensor) not in registered:
            kind = dtype if tensor.dtype == held.placement[1] else tensor.dtype
            memo[id(tensor)] = tensor.detach().to(device, kind, copy=True)
    result = copy.deepcopy(net, memo)
    for network in survey(result).networks:
        if id(network) not in theirs:  # what a closure holds is still the user's
            for parameter in network.to(device, dtype).parameters():
                parameter.detach_()
    return result


def to_channels_last(net: nn.Module) -> None:
    """Lay out the weights of the convolutions as channels-last inputs want them."""
    layouts = {nn.Conv2d: torch.channels_last, nn.Conv3d: torch.channels_last_3d}
    for module in net.modules():
        for kind, layout in layouts.items():
            if isinstance(module, kind):
                module.to(memory_format=layout)  # type: ignore[call-overload]


class Tap:
    """A forward hook that keeps its module's latest output."""

    def __init__(self) -> None:
        self._output: Any = None

    def __call__(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        """Keep an output."""
        self._output = output

    def pop(self) -> Any:
        """Return the latest output, or None if there is no new one."""
        output, self._output = self._output, None
        return output


class Compiled:
    """A network under `torch.compile`, which runs eagerly once that has failed.

    Attributes:
        failure: Why it did; empty until then.
    """

    def __init__(self, net: nn.Module) -> None:
        self._net, self.failure, self._taps = net, "", dict[str, Tap]()
        self._compile()

    def tap(self, name: str) -> Tap:
        """Return a tap on a layer. It stays, as compiled code does not notice a new hook."""
        if name not in self._taps:
            self._taps[name] = Tap()
            self._net.get_submodule(name).register_forward_hook(self._taps[name])
            self._compile()
        return self._taps[name]

    def _compile(self) -> None:
        net = self._net

        def run(*args: Any, **kwargs: Any) -> tuple[bool, Any]:
            return torch.compiler.is_compiling(), net(*args, **kwargs)

        # Dynamo allows each code object only a few compilations, so no two networks share one.
        run.__code__ = run.__code__.replace()
        self._run = torch.compile(run, dynamic=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the network's outputs."""
        if self.failure:
            return self._net(*args, **kwargs)
        try:
            traced, outputs = self._run(*args, **kwargs)
            cause = "" if traced else "Dynamo gave up on the model, or is turned off."
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # If this raises too, the fault is not in compiling.
            outputs, cause = self._net(*args, **kwargs), one_line(error)[:200]
        if cause:
            self.failure = f"Running without torch.compile: {cause}"
            warnings.warn(self.failure, stacklevel=2)
        return outputs
