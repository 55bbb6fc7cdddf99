"""A game's output as segments are removed, under any fill."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..games.images import ImageGame
from ..image.fills import FillLike
from ..image.masked import MaskedImage


class Removals:
    """Remembers the answers of a game with one target, so that metrics share their calls.

    Attributes:
        game: What is asked.
        sigmoid: Whether the output is the target's probability, and not its score.
        whole: The output for the whole image.
    """

    def __init__(self, game: ImageGame, output: str) -> None:
        self.game = game
        self.sigmoid = output == "probability" and game.aims[0].readout.has_odds
        self._fills: dict[str, tuple[MaskedImage, dict[bytes, float]]] = {}
        self.whole = float(self.ask(torch.ones(1, len(self), dtype=torch.bool)))

    def __len__(self) -> int:
        return len(self.game.image.segments)

    def ask(self, masks: Tensor, image: MaskedImage | None = None) -> Tensor:
        """Return the (N,) outputs for (N, S) masks, at a model call each."""
        scores = self.game.scores(masks, image or self.game.image)[:, 0]
        return scores.sigmoid() if self.sigmoid else scores

    def values(self, masks: Tensor, fill: FillLike) -> Tensor:
        """Return the (N,) outputs for (N, S) masks under a fill, asking only for new ones."""
        image, known = self._under(fill)
        keys = _keys(masks)
        new = {key: row for row, key in enumerate(keys) if key not in known}
        if new:
            known.update(zip(new, self.ask(masks[list(new.values())], image).tolist(), strict=True))
        return torch.tensor([known[key] for key in keys], dtype=torch.float64)

    def places(self, masks: Tensor, fill: FillLike) -> Tensor:
        """Return, for (N, S) masks, how many classes score above the target."""
        (aim,) = self.game.aims

        def read(raw: Any, count: int) -> Tensor:
            scores = self.game.outputs(raw, count).scores(aim.readout)
            return (scores > scores[:, aim.target, None]).sum(1, keepdim=True)

        return replace(self.game.on(self._under(fill)[0]), read=read)(masks)[:, 0]

    def _under(self, fill: FillLike) -> tuple[MaskedImage, dict[bytes, float]]:
        if isinstance(fill, str) and fill in self._fills:
            return self._fills[fill]
        (everything,) = _keys(torch.ones(1, len(self), dtype=torch.bool))
        state = self.game.image.with_fill(fill), {everything: self.whole}
        return self._fills.setdefault(fill, state) if isinstance(fill, str) else state


def _keys(masks: Tensor) -> list[bytes]:
    return [row.tobytes() for row in np.packbits(masks.numpy(), axis=1)]
