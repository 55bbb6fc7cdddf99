"""Folding BatchNorm into the convolution before it, where that changes nothing."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .state import CONVOLUTIONS
from .survey import hooks_of

_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# Through these, a tensor's values can steer Python, and another image could take another path.
_STEERING = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal"}


def fold_batch_norms(net: nn.Module, run: Callable[[], object]) -> None:
    """Fold, in place, each BatchNorm that is the only reader of a convolution.

    The data flow is read by watching `run` call the network once.
    """
    places = Counter(module for _, module in net.named_modules(remove_duplicate=False))
    plain = {
        module: name
        for name, module in net.named_modules()
        if places[module] == 1 and not hooks_of(module) and "forward" not in vars(module)
    }
    convolutions = {id(m.weight): m for m in plain if type(m) in CONVOLUTIONS}
    norms = {id(m.running_mean): m for m in plain if _after_norm(m) is not None}
    if not norms or not convolutions:
        return
    with _Flow() as flow:
        flow.read(run())
    for weight, mean in flow.pairs():
        conv: Any = convolutions.get(id(weight))
        norm: Any = norms.get(id(mean))
        if conv is not None and norm is not None:
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            net.set_submodule(plain[norm], _after_norm(norm).eval())  # type: ignore[union-attr]


def _after_norm(norm: nn.Module) -> nn.Module | None:
    """Return what a module does besides normalising, or None if that is not known."""
    if type(norm) in _NORMS:
        return nn.Identity()
    timm_layers = sys.modules.get("timm.layers")
    if timm_layers and type(norm) is timm_layers.BatchNormAct2d:
        return nn.Sequential(norm.get_submodule("drop"), norm.get_submodule("act"))
    return None


class _Flow(TorchFunctionMode):
    """Counts the readers of each tensor. Unlike an FX trace, it touches no other thread."""

    def __init__(self) -> None:
        self.steered = False
        self.readers: Counter[Tensor] = Counter()  # tensors hash by identity
        self.convolved: dict[Tensor, Tensor] = {}  # from an output to its weight
        self.normalised: list[tuple[Tensor, Tensor]] = []  # an input and a running mean

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.steered |= getattr(func, "__name__", "") in _STEERING
        if result is None or any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self.read((args, kwargs))  # asking for a shape is no reading
        if func in (torch.conv2d, torch.conv3d) and len(args) > 1:
            self.convolved[result] = args[1]
        elif func is nn.functional.batch_norm and args[1] is not None:
            self.normalised.append((args[0], args[1]))
        return result

    def read(self, values: object) -> None:
        self.readers.update(leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Return the weight and the running mean of each pair that nothing else reads."""
        chains = [
            (self.convolved[y], y, mean) for y, mean in self.normalised if y in self.convolved
        ]
        alone = [chain for chain in chains if all(self.readers[part] == 1 for part in chain)]
        return [] if self.steered else [(weight, mean) for weight, _, mean in alone]
