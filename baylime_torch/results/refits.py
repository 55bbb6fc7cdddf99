"""The refits behind the explorer's sliders."""

import itertools
from collections.abc import Callable

from ..bayes.forcing import forced
from ..bayes.posterior import Posterior
from ..bayes.samples import Samples
from ..views.values import Sliders
from .record import Record
from .weights import Weighted

Refit = Callable[..., Weighted]  # `Explanation.refit`

# From fine to coarse: divisors of the sample count, factors on the kernel width, and the forced
# priors' precisions, over that of the saved samples' linear posterior.
_FINE = (16, 8, 4, 2), (0.4, 0.6, 2, 4), {"firm": 1.5, "very firm": 6, "overriding": 50}
_MEDIUM = (8, 4, 2), (0.5, 2), {"firm": 1.5, "overriding": 50}
_COARSE = (4, 2), (0.5, 2), {"firm": 1.5}
_FEWEST_SAMPLES = 8
_BUDGET = 2.5  # seconds, as `_cost` estimates them


def fit_sliders(record: Record, fit: Posterior, refit: Refit) -> Sliders:
    """Return as many steps as can be refitted in a few seconds, with their fits.

    The choice follows from the sizes, never from a clock, so one explanation gives one page.
    """
    n, width = record.settings.n_samples, record.settings.kernel_width
    for divisors, factors, firmness in (_FINE, _MEDIUM, _COARSE):
        # Even counts keep each mask with its complement.
        counts = [c for c in (n // (2 * d) * 2 for d in divisors) if c >= _FEWEST_SAMPLES] + [n]
        per_count = (len(factors) + 1) * (len(firmness) + 2)
        cost = per_count * sum(_cost(count, len(record.partition)) for count in counts)
        # Forced priors take the linear estimator, which reads no cells.
        cost += 2 * (len(factors) + 1) * sum(_cost_of_cells(record.samples, n) for n in counts)
        if together := cost <= _BUDGET:
            break
    widths = sorted(width * factor for factor in (1, *factors))
    priors = ({} if record.prior is None else {"off": None}) | {"as saved": record.prior}
    variance = float(refit(estimator="linear").std.square().mean())
    for name, times in firmness.items():
        if firm := forced(record.prior, fit.mean, variance / times):
            priors[name] = firm
    saved = len(counts) - 1, widths.index(width), list(priors).index("as saved")
    fits = {saved: fit}
    for (i, count), (j, width), (k, (name, prior)) in itertools.product(
        enumerate(counts), enumerate(widths), enumerate(priors.items())
    ):
        moved = sum(a != b for a, b in zip((i, j, k), saved, strict=True))
        if moved == 1 or (moved and together):
            same = record.settings.estimator if name == "off" else None
            given = () if name == "as saved" else (prior,)
            other = refit(*given, n_samples=count, kernel_width=width, estimator=same)
            fits[i, j, k] = other.posterior
    return Sliders(counts, widths, priors, saved, fits)


def _cost(n: int, size: int) -> float:
    """Return roughly the seconds that two cores take to fit n samples of `size` segments."""
    return 0.003 + 7e-8 * n * size + 2e-10 * size**2 * (size + n / 2) + 1e-8 * min(n, 2048) ** 2


def _cost_of_cells(samples: Samples, n: int) -> float:
    """Return roughly the seconds that the cells add to a fit of n samples."""
    if not samples.cells:
        return 0.0
    n, size = min(n, samples.detailed), samples.masks.shape[1]
    return samples.cells.values.shape[1] * n * (2e-8 * n + 7e-8 * size)
