"""What is believed about the weights after sampling."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor


class Weight(NamedTuple):
    """One feature's weight, with its 95% credible interval from `low` to `high`."""

    segment: int
    weight: float
    std: float
    low: float
    high: float
    probability_positive: float

    @property
    def certain(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.low > 0 or self.high < 0


@dataclass(frozen=True, eq=False)
class Posterior:
    """A Gaussian over the weights, in float64 on the CPU.

    Attributes:
        mean: (S,), in the output's units.
        covariance: (S, S), in their square.
        intercept: The linear surrogate's output where every feature is zero.
        r2: Kernel-weighted R² of that surrogate on held-out samples; NaN where the output
            is constant or too few samples carry weight.
        trust: For each prior shape, its coefficient's posterior mean over its deviation.
        precision: λ, given or fitted (linear estimator only).
        noise_precision: α, given or fitted (linear estimator only).
    """

    mean: Tensor
    covariance: Tensor
    intercept: float
    r2: float
    trust: Mapping[str, float]
    precision: float | None = None
    noise_precision: float | None = None

    @property
    def std(self) -> Tensor:
        """(S,) standard deviations."""
        return self.covariance.diagonal().clamp_min(0).sqrt()

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Return the low and high ends, each (S,), of the central credible intervals."""
        if not 0 < level < 1:
            raise ValueError(f"The level is {level}. Give a fraction between 0 and 1, like 0.95.")
        half = NormalDist().inv_cdf((1 + level) / 2) * self.std
        return self.mean - half, self.mean + half

    @property
    def probability_positive(self) -> Tensor:
        """(S,) probability that each weight is above zero; ½ for one that is exactly zero."""
        return torch.special.ndtr((self.mean / self.std).nan_to_num(0.0))
