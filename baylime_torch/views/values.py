"""The plain values that results hand over to be shown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ..bayes.posterior import Posterior, Weight
from ..bayes.prior import Prior, Shapes

Position = tuple[int, int, int]
# Five percentage points, and the log-odds that they are worth at a probability of one half.
# A cosine gets less, since hiding segments moves it over a small part of its range.
_SMALLEST_SCALES = dict.fromkeys(("probability", "detection", "pixels"), 0.05)
_SMALLEST_SCALES |= {"log_odds": 0.2, "similarity": 0.01}
_NEGLIGIBLE = 0.4  # of the smallest scale
_USUAL_COUNT = 64  # of segments


@dataclass(frozen=True, eq=False)
class Finding:
    """What was explained, and the answer."""

    label: str
    output: str  # what the weights explain
    quantity: str  # what the prediction is, as a key of `wording.UNITS`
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
    sides: tuple[str, ...] = ()  # the two classes of a contrast

    @property
    def unit(self) -> str:
        """What the weights are changes of: the output or, if that is a value, the quantity."""
        return self.quantity if self.output == "value" else self.output

    @property
    def unmoved(self) -> bool:
        """Whether no mask moved the output by more than a negligible amount."""
        usual = _SMALLEST_SCALES.get(self.unit, 0)
        return self.unit != "log_odds" and self.moved < _NEGLIGIBLE * usual

    @property
    def smallest_scale(self) -> float:
        """How far a scale must reach for negligible weights to look small on it.

        Many small segments share the effect of a usual one, so theirs may be shorter.
        """
        share = 1 if self.unmoved else min(1, _USUAL_COUNT / len(self.ranked))
        return _SMALLEST_SCALES.get(self.unit, 0) * share

    @property
    def negligible_below(self) -> float:
        """The size under which a weight is too small to matter."""
        return _NEGLIGIBLE * self.smallest_scale

    @property
    def negligible(self) -> bool:
        """Whether the output has a fixed range, and all weights are too small a part of it."""
        return self.unit != "log_odds" and abs(self.ranked[0].weight) < self.negligible_below

    @property
    def positive(self) -> list[Weight]:
        """The positive weights, the largest first, down to a twentieth of it."""
        above = [w for w in self.ranked if w.weight > 0]
        return [w for w in above if 20 * w.weight > above[0].weight]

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
    marked: NDArray[Any] | None = None  # the pixels of a target's box or mask
    other: NDArray[Any] | None = None  # the photo that a similarity is to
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
