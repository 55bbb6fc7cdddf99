"""Finding the layer for Grad-CAM by running the model."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..models.state import CONVOLUTIONS

_MAX_EXTRA_TOKENS = 8  # class, distillation and register tokens
_CANDIDATES = 24


class NoLayerError(ValueError):
    """The model has no layer that Grad-CAM can use."""


@dataclass(frozen=True)
class Layer:
    """A layer whose output is a map of features.

    Attributes:
        name: Its name in the network.
        grid: The map's (h, w) or (d, h, w).
        channels_last: Whether the output is (N, …, C), as for tokens, and not (N, C, …).
        extra_tokens: How many leading tokens have no place on the grid.
    """

    name: str
    grid: tuple[int, ...]
    channels_last: bool = False
    extra_tokens: int = 0

    def to_map(self, output: Tensor) -> Tensor:
        """Return the layer's output as (N, C, *grid)."""
        if not self.channels_last:
            return output
        return output.flatten(1, -2)[:, self.extra_tokens :].mT.unflatten(2, self.grid)

    def from_map(self, features: Tensor, output: Tensor) -> Tensor:
        """Return a new tensor like `output`, with `features` in place of its map."""
        if not self.channels_last:
            return features.clone()
        extra = output.flatten(1, -2)[:, : self.extra_tokens]
        return torch.cat([extra, features.flatten(2).mT], 1).view(output.shape)


class MapFinder:
    """Tells which outputs are maps of features, if it is shown them in the order of a pass."""

    def __init__(self, size: torch.Size) -> None:
        self._size = size  # of the input, without its batch and channels
        self._convolved: set[torch.Size] = set()

    def layer(self, name: str, module: nn.Module, output: Any) -> Layer | None:
        """Return the layer, if its output is shaped like a convolution's or is a grid of tokens."""
        if not isinstance(output, Tensor) or output.is_nested or output.ndim < 3:
            return None
        if isinstance(module, CONVOLUTIONS) and math.prod(output.shape[2:]) > 1:
            self._convolved.add(output.shape)
        if output.shape in self._convolved:
            return Layer(name, tuple(output.shape[2:]))
        if "decoder" in name.split("."):  # its tokens are queries, which have no place in the image
            return None
        return _token_layer(name, module, output, self._size)


@contextlib.contextmanager
def hooked(hooks: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Keep forward hooks on modules for a while."""
    with contextlib.ExitStack() as stack:
        for module, hook in hooks.items():
            stack.enter_context(module.register_forward_hook(hook))
        yield


def find_layer(net: nn.Module, score: Callable[[Tensor], Tensor], x: Tensor) -> Layer:
    """Return the last layer with spatial extent whose positions affect the score.

    For a CNN that is the last feature map. For a transformer it is the last norm whose patch
    tokens still reach the head: in a ViT, the first norm of the last block.

    Args:
        net: Called by `score`.
        score: From a batch to its (N,) scores.
        x: A (1, C, …) batch.
    """
    scripted = torch.jit.ScriptModule
    names = {m: name for name, m in net.named_modules() if name and not isinstance(m, scripted)}
    calls: Counter[str] = Counter()
    finder = MapFinder(x.shape[2:])
    seen: list[tuple[Layer, Tensor]] = []

    def watch(module: nn.Module, _: Any, output: Any) -> Tensor | None:
        calls[names[module]] += 1
        layer = finder.layer(names[module], module, output)
        if layer is None or not output.requires_grad or len(output) != 1:
            return None
        seen.append((layer, output))
        return output.clone()  # an in-place activation must not overwrite what is kept

    with hooked(dict.fromkeys(names, watch)), torch.enable_grad():
        value = score(x.clone().requires_grad_().clone()).sum()
    seen = [(layer, out) for layer, out in reversed(seen) if calls[layer.name] == 1]
    for start in range(0, len(seen) if value.requires_grad else 0, _CANDIDATES):
        layers, outputs = zip(*seen[start : start + _CANDIDATES], strict=True)
        gradients = torch.autograd.grad(value, outputs, allow_unused=True, retain_graph=True)
        for layer, gradient in zip(layers, gradients, strict=True):
            if gradient is not None and layer.to_map(gradient).any():
                return layer
    raise NoLayerError(
        "Grad-CAM found no layer with spatial extent and a gradient in this model. Use "
        "prior='integrated_gradients' or prior=None."
    )


def _token_layer(name: str, module: nn.Module, output: Tensor, size: torch.Size) -> Layer | None:
    """Return the layer if it is a norm over the last axis of a grid or of a row of tokens."""
    if getattr(module, "normalized_shape", None) != output.shape[-1:]:
        return None
    if output.ndim == len(size) + 2:
        options = [(tuple(output.shape[1:-1]), 0)]
    elif output.ndim == 3:
        options = []
        for extra in range(min(_MAX_EXTRA_TOKENS + 1, output.shape[1])):
            stride = (size.numel() / (output.shape[1] - extra)) ** (1 / len(size))
            grid = tuple(round(n / stride) for n in size)
            if math.prod(grid) == output.shape[1] - extra:
                options.append((grid, extra))
    else:
        return None
    for grid, extra in options:
        stride = size[-1] / grid[-1]
        in_proportion = all(abs(n / stride - g) <= 1 for n, g in zip(size, grid, strict=True))
        if math.prod(grid) > 1 and in_proportion:
            return Layer(name, grid, channels_last=True, extra_tokens=extra)
    return None
