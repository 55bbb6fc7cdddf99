"""The network's own features under each segment, taken from a pass that is made anyway."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..games.game import Game
from ..image.masked import MaskedImage
from .layers import Layer, MapFinder, hooked

_CELLS = 64  # a coarser map cannot tell neighbouring segments apart
_WIDTH = 256  # features kept for each segment


class Features:
    """Watches the whole image go through a network, and keeps one map of features.

    That is the last map with 64 cells or more, or else the first, among the early layers.
    """

    def __init__(self, image: MaskedImage) -> None:
        self._image = image
        self._kept: Tensor | None = None

    def watch(self, game: Game, rows: Tensor) -> Tensor:
        """Return the game's scores of some rows, of which the first shows the whole image."""
        finder, ended = MapFinder(self._image.input.shape[1:]), False
        latest: list[tuple[Layer, Tensor]] = []

        def keep(module: nn.Module, _: Any, output: Any) -> None:
            layer = None if ended else finder.layer("", module, output)
            if layer and (not latest or math.prod(layer.grid) >= _CELLS):
                latest[:] = [(layer, output)]

        def read(raw: Any, count: int) -> Tensor:
            nonlocal ended
            ended = True  # later batches do not hold the whole image
            return game.read(raw, count)

        hooks: dict[nn.Module, Callable[..., Any]] = dict.fromkeys(
            _early(game.forward.held.modules), keep
        )
        with hooked(hooks):
            scores = replace(game, read=read)(rows)
        self._kept = next((layer.to_map(output[:1])[0] for layer, output in latest), None)
        return scores

    def by_segment(self) -> Tensor | None:
        """Return the (S, C) float16 means, scaled to at most 1; None if no map was seen."""
        index, kept = self._image.segments.index, self._kept
        if kept is None or kept.ndim != index.ndim + 1:
            return None
        cells = (kept.dequantize() if kept.is_quantized else kept).cpu().float().flatten(1).T
        shares = self._image.segments.overlaps(tuple(kept.shape[1:])).T.float()
        means = shares / shares.sum(1, keepdim=True) @ cells
        if means.shape[1] > _WIDTH:
            means = means @ _projection(means.shape[1])
        return (means / means.abs().max()).nan_to_num(0.0).half()


def _early(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the innermost modules in the first three quarters of a network's depth, head aside.

    Deeper features tell classes apart and little else, so a class's shortcut looks like the class.
    """
    leaves = [m for m in modules if not m._modules and not isinstance(m, torch.jit.ScriptModule)]
    mixing = [at for at, m in enumerate(leaves) if any(p.ndim > 1 for p in m.parameters())]
    return leaves[: mixing[max(1, 3 * (len(mixing) - 1) // 4)]] if len(mixing) > 1 else leaves


@functools.cache
def _projection(channels: int) -> Tensor:
    """Return random signs, which keep angles nearly as they are (Johnson and Lindenstrauss)."""
    signs = np.random.RandomState(0).choice([-1, 1], (channels, _WIDTH))  # a frozen stream
    return torch.from_numpy(signs).float()
