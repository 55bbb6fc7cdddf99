"""Reading a posterior over named features: what every kind of explanation shares."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base import limits
from ..bayes.posterior import Posterior, Weight


class Weighted:
    """The accessors of a result that has a `posterior`. All tensors are (S,) float64 copies."""

    posterior: Posterior

    @property
    def segment_labels(self) -> Tensor:
        """The ascending label of the feature that each weight belongs to."""
        return torch.arange(len(self.posterior.mean), device="cpu")

    @property
    def weights(self) -> Tensor:
        """How much showing each segment adds to the output."""
        return self.posterior.mean.clone()

    @property
    def std(self) -> Tensor:
        """The weights' posterior standard deviations."""
        return self.posterior.std

    @property
    def covariance(self) -> Tensor:
        """The weights' (S, S) posterior covariance."""
        return self.posterior.covariance.clone()

    @property
    def probability_positive(self) -> Tensor:
        """The probability that each weight is above zero."""
        return self.posterior.probability_positive

    @property
    def probability_negative(self) -> Tensor:
        """The probability that each weight is below zero."""
        return 1 - self.posterior.probability_positive

    @property
    def intercept(self) -> float:
        """The linear surrogate's output with every feature at zero."""
        return self.posterior.intercept

    @property
    def r2(self) -> float:
        """How much of the output's variance the surrogate explains on held-out samples."""
        return self.posterior.r2

    @property
    def trust(self) -> Mapping[str, float]:
        """For each heat-map prior, a z-score of how well it predicted the samples."""
        return dict(self.posterior.trust)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Return the low and high ends of the weights' central credible intervals."""
        return self.posterior.interval(level)

    def top(self, k: int = 5, sign: str = "any") -> list[Weight]:
        """Return the k weights largest in size, of "any", "positive" or "negative" sign."""
        limits.one_of("sign", sign, ("any", "positive", "negative"))
        k = limits.whole_number("k", k, 0, 2**62)
        mean = self.posterior.mean
        order = mean.abs().argsort(descending=True, stable=True)
        if sign != "any":
            order = order[mean[order] > 0 if sign == "positive" else mean[order] < 0]
        columns = self.segment_labels, mean, self.std, *self.interval(), self.probability_positive
        rows = zip(*(column[order[:k]].tolist() for column in columns), strict=True)
        return [Weight(*row) for row in rows]


@dataclass(frozen=True, eq=False, repr=False)
class Surrogate(Weighted):
    """A linear surrogate on a few segments, refitted without the others."""

    labels: Tensor
    posterior: Posterior

    @property
    def segment_labels(self) -> Tensor:
        """The ascending labels of the segments that were kept."""
        return self.labels.clone()

    def __repr__(self) -> str:
        terms = "".join(f" {w.weight:+.3g}·[{w.segment}]" for w in self.top(len(self.labels)))
        return f"Surrogate({self.intercept:.3g}{terms}, r2={self.r2:.2f})"
