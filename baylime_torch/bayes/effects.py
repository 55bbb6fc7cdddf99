"""Statistics over many explanations: comparable effects, their means, and real differences."""

import math

import torch
from scipy import stats
from torch import Tensor

from .posterior import Posterior
from .samples import Samples, kernel_weights


def score_weights(samples: Samples, kernel_width: float, weights: Tensor) -> Tensor:
    """Return the (S,) weights of the scores themselves, given those of the explained output.

    Near a probability of 1 every weight is tiny, whereas those of the log-odds are not. A full
    refit would take most of a report's time. So the given weights are scaled to fit the scores,
    and a ridge regression fits what is left. Its λ is first S/4, as if this rest were half
    linear and half noise, and then MacKay's estimate of that ratio of variances.
    """
    if not samples.sigmoid:
        return weights
    kernel = kernel_weights(samples.masks, kernel_width).clamp_min(1e-290)
    kernel = (kernel / kernel.mean())[:, None]
    both = torch.cat([samples.masks.double(), samples.scores[:, None]], 1)
    both = (both - (kernel * both).mean(0)) * kernel.sqrt()
    z, y, size = both[:, :-1], both[:, -1], len(weights)
    shape = (weights / weights.abs().max()).nan_to_num(0.0)
    along = z @ shape
    scaled = shape * (along @ y / (along @ along)).nan_to_num(0.0, 0.0, 0.0)
    rest = y - z @ scaled
    spectrum, basis = torch.linalg.eigh(z.T @ z)
    spectrum, pull, penalty = spectrum.clamp_min(0), basis.T @ (z.T @ rest), size / 4
    for _ in range(2):
        added = basis @ (pull / (spectrum + penalty))
        fitted = (spectrum / (spectrum + penalty)).sum()
        noise = (rest - z @ added).square().sum() / (len(y) - fitted).clamp_min(1)
        penalty = max(1e-3, float((noise * fitted / (added @ added)).nan_to_num(1.0)))
    return scaled + basis @ (pull / (spectrum + penalty))


def student_interval(values: Tensor) -> tuple[float, float, float]:
    """Return the mean of two or more values, and the ends of its 95% interval."""
    mean, count = float(values.mean()), len(values)
    half = float(stats.t.ppf(0.975, count - 1) * values.std() / math.sqrt(count))
    return mean, mean - half, mean + half


def differing(first: Posterior, second: Posterior) -> Tensor:
    """Return which of the S weights differ between two fits, beyond their uncertainty.

    The level is Bonferroni's: two fits of the same weights differ anywhere at most 5% of the time.
    """
    bound = stats.norm.isf(0.025 / len(first.mean)) * torch.hypot(first.std, second.std)
    return (first.mean - second.mean).abs() > bound
