"""The plain values that results hand over to be shown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ..bayes.posterior import Posterior, Weight
from ..bayes.prior import Prior, Shapes

Position = tuple[int, int, int]
NEGLIGIBLE = 0.02  # of a probability
# Five percentage points, and the log-odds that they are worth at a probability of one half.
_SMALLEST_SCALES = {"probability": 0.05, "log_odds": 0.2}
_USUAL_COUNT = 64  # of segments


@dataclass(frozen=True, eq=False)
class Finding:
    """What was explained, and the answer."""

    label: str
    output: str  # what the weights explain
    quantity: str  # what the prediction is
    prediction: float
    n_samples: int
    posterior: Posterior
    ranked: list[Weight]  # all of them, the largest first
    names: dict[int, str]  # of each `Weight.segment`, in the posterior's order
    noun: str = "feature"
    stopped: str = "n_samples"
    notes: tuple[str, ...] = ()  # how the output was read, and what was given up
    moved: float = math.inf  # the farthest that a mask took the prediction
    log_odds: "Finding | None" = None  # the refit that is shown beside negligible weights

    @property
    def unmoved(self) -> bool:
        """Whether this is a probability that no mask moved by more than a negligible amount."""
        return self.output == "probability" and self.moved < NEGLIGIBLE

    @property
    def _share(self) -> float:
        """Many small segments share the effect of a usual one, so less counts as negligible."""
        return 1 if self.unmoved else min(1, _USUAL_COUNT / len(self.ranked))

    @property
    def negligible_below(self) -> float:
        """The size under which a probability's weight is too small to matter."""
        return NEGLIGIBLE * self._share

    @property
    def negligible(self) -> bool:
        """Whether these are weights of a probability, and all too small to matter."""
        return self.output == "probability" and abs(self.ranked[0].weight) < self.negligible_below

    @property
    def smallest_scale(self) -> float:
        """How far a scale must reach for negligible weights to look small on it."""
        return _SMALLEST_SCALES.get(self.output, 0) * self._share

    @property
    def positive(self) -> list[Weight]:
        """The positive weights, the largest first."""
        return [w for w in self.ranked if w.weight > 0]

    def positions(self, weights: Sequence[Weight]) -> list[int]:
        """Return where these weights stand in the posterior."""
        order = list(self.names)
        return [order.index(w.segment) for w in weights]


@dataclass(frozen=True, eq=False)
class Scene:
    """A finding on an image or a volume. `index` is each pixel's segment's position, or −1."""

    finding: Finding
    photo: NDArray[Any]
    index: NDArray[Any]
    prior: Prior | Shapes | None = None
    without_prior: Posterior | None = None


@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """The samples around a point."""

    radius: float
    threshold: float
    x: NDArray[Any]
    scale: NDArray[Any]
    samples: tuple[NDArray[Any], ...]  # the neighbours, their outputs and their kernel weights


@dataclass(frozen=True, eq=False)
class Sliders:
    """The steps of the explorer's three sliders, each ascending."""

    counts: list[int]  # of samples
    widths: list[float]  # of the kernel
    priors: dict[str, Prior | Shapes | None]  # "off", "as saved", then ever firmer ones
    saved: Position  # of the explanation itself
    fits: dict[Position, Posterior]  # every combination, or one slider moved at a time
