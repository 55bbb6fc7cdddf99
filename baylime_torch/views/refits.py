"""The refits behind the explorer's sliders."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..bayes.prior import Prior, Shapes

if TYPE_CHECKING:
    from ..results.explanation import Explanation

Position = tuple[int, int, int]

# From fine to coarse: divisors of the sample count, factors on the kernel width, and the forced
# priors' precisions, over that of the saved samples' linear posterior.
_FINE = (16, 8, 4, 2), (0.4, 0.6, 2, 4), {"firm": 1.5, "very firm": 6, "overriding": 50}
_MEDIUM = (8, 4, 2), (0.5, 2), {"firm": 1.5, "overriding": 50}
_COARSE = (4, 2), (0.5, 2), {"firm": 1.5}
_FEWEST_SAMPLES = 8
_BUDGET = 2.5  # seconds, as `_cost` estimates them


@dataclass(frozen=True, eq=False)
class Sliders:
    """The steps of three sliders, each ascending.

    Attributes:
        counts: Numbers of samples.
        widths: Kernel widths.
        priors: By name: "off", "as saved", then ever firmer ones.
        saved: The steps of the explanation itself.
        together: Whether every combination is fitted, and not just one slider at a time.
    """

    counts: list[int]
    widths: list[float]
    priors: dict[str, Prior | Shapes | None]
    saved: Position
    together: bool


def plan_sliders(explanation: "Explanation") -> Sliders:
    """Return as many steps as can be refitted in a few seconds.

    The choice follows from the sizes, never from a clock, so one explanation gives one page.
    """
    n, width = explanation.settings.n_samples, explanation.settings.kernel_width
    for divisors, factors, firmness in (_FINE, _MEDIUM, _COARSE):
        # Even counts keep each mask with its complement.
        counts = [c for c in (n // (2 * d) * 2 for d in divisors) if c >= _FEWEST_SAMPLES] + [n]
        per_count = (len(factors) + 1) * (len(firmness) + 2)
        cost = per_count * sum(_cost(count, len(explanation.partition)) for count in counts)
        if together := cost <= _BUDGET:
            break
    widths = sorted(width * factor for factor in (1, *factors))
    priors = {"as saved": explanation.prior} | _forced(explanation, firmness)
    if explanation.prior is not None:
        priors = {"off": None} | priors
    saved = len(counts) - 1, widths.index(width), list(priors).index("as saved")
    return Sliders(counts, widths, priors, saved, together)


def refits(
    explanation: "Explanation", sliders: Sliders
) -> Iterator[tuple[Position, "Explanation"]]:
    """Yield the fit at each position. That at the saved position is the explanation itself."""
    steps = itertools.product(
        enumerate(sliders.counts), enumerate(sliders.widths), enumerate(sliders.priors.items())
    )
    for (i, count), (j, width), (k, (name, prior)) in steps:
        moved = sum(a != b for a, b in zip((i, j, k), sliders.saved, strict=True))
        if not moved:
            yield (i, j, k), explanation
        elif sliders.together or moved == 1:
            same = explanation.settings.estimator if name == "off" else None
            given = () if name == "as saved" else (prior,)
            fit = explanation.refit(*given, n_samples=count, kernel_width=width, estimator=same)
            yield (i, j, k), fit


def _cost(n: int, size: int) -> float:
    """Return roughly the seconds that two cores take to fit n samples of `size` segments."""
    return 0.003 + 7e-8 * n * size + 2e-10 * size**2 * (size + n / 2) + 1e-8 * min(n, 2048) ** 2


def _forced(explanation: "Explanation", firmness: dict[str, float]) -> dict[str, Prior]:
    """Return priors on one mean, each firmer than the saved samples and prior put together."""
    linear = explanation.settings.estimator == "linear"
    fit = explanation if linear else explanation.refit(estimator="linear")
    variance = float(fit.std.square().mean())
    if not 1e-290 < variance < math.inf:  # a constant output leaves nothing to pull on
        return {}
    prior, mean = explanation.prior, _prior_mean(explanation)
    noise = prior.noise_precision if isinstance(prior, Prior) else None
    return {name: Prior(mean, times / variance, noise) for name, times in firmness.items()}


def _prior_mean(explanation: "Explanation") -> Tensor:
    """Return the prior's mean. Heat maps have no units, so they are fitted to the saved weights."""
    prior, weights = explanation.prior, explanation.weights
    if not isinstance(prior, Shapes):
        return torch.zeros_like(weights) if prior is None else prior.mean
    rows = torch.cat([prior.values, torch.ones_like(weights)[None]])
    basis = torch.nn.functional.normalize(rows, dim=1, eps=1e-300).T
    return basis @ (torch.linalg.pinv(basis, rtol=1e-9) @ weights)
