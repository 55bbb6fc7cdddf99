"""The plain values that results hand over to be shown."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ..bayes.posterior import Posterior, Weight
from ..bayes.prior import Prior, Shapes

Position = tuple[int, int, int]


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


@dataclass(frozen=True, eq=False)
class Scene:
    """A finding on an image or a volume. `index` is each pixel's segment's position, or −1."""

    finding: Finding
    photo: NDArray[Any]
    index: NDArray[Any]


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
