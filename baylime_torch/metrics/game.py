"""One model, image and target, seen as a function from masks to outputs."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..explainer import BayLime
from ..games.session import Session
from ..image.fills import FillLike
from ..image.masked import MaskedImage

_ROWS_AT_ONCE = 512  # bounds the memory where every class's score is kept


class Game:
    """Scores masks through the hot loop. It remembers answers, so metrics share their calls.

    Attributes:
        session: With one target.
        sigmoid: Whether the output is the target's probability, and not its score.
        whole: The output for the whole image.
    """

    def __init__(self, session: Session, output: str) -> None:
        self.session = session
        self.sigmoid = output == "probability" and session.readout.task != "regression"
        self._fills: dict[str, tuple[MaskedImage, dict[bytes, float]]] = {}
        self.whole = float(self.ask(torch.ones(1, len(self), dtype=torch.bool)))

    def __len__(self) -> int:
        return len(self.session.image.segments)

    def ask(self, masks: Tensor, image: MaskedImage | None = None) -> Tensor:
        """Return the (N,) outputs for (N, S) masks, at a model call each."""
        scores = self.session.scores(masks, image or self.session.image)[:, 0]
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
        ours, forward = self.session, self.session.forward
        every = Session.resume(
            ours.runner,
            self._under(fill)[0],
            list(range(len(ours.names))),
            ours.readout,
            forward.precision if forward.tuned else None,
            ours.batch_size,
        )
        parts = map(every.scores, masks.split(_ROWS_AT_ONCE))
        return torch.cat([(scores > scores[:, ours.targets]).sum(1) for scores in parts])

    def _under(self, fill: FillLike) -> tuple[MaskedImage, dict[bytes, float]]:
        if isinstance(fill, str) and fill in self._fills:
            return self._fills[fill]
        (everything,) = _keys(torch.ones(1, len(self), dtype=torch.bool))
        state = self.session.image.with_fill(fill), {everything: self.whole}
        return self._fills.setdefault(fill, state) if isinstance(fill, str) else state


def _keys(masks: Tensor) -> list[bytes]:
    return [row.tobytes() for row in np.packbits(masks.numpy(), axis=1)]


@contextlib.contextmanager
def playing(
    explainer: BayLime, image: MaskedImage, target: object = None, output: str | None = None
) -> Iterator[Game]:
    """Yield the game of one image. The model is in evaluation mode meanwhile."""
    with explainer.runner.active():
        session = Session.start(explainer.runner, image, [target], explainer.batch_size)
        yield Game(session, output or explainer.output)
