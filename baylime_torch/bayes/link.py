"""The scale on which the proxy is fitted, and the way back to the output."""

import math
from dataclasses import dataclass

from torch import Tensor

from .samples import Samples

_KNEE = 7.0  # Log-odds beyond this barely move a probability, so they are compressed.
_UNEXPLAINED = 0.85  # The share of a held-out residual's variance that more data would leave.


@dataclass(frozen=True, eq=False)
class Link:
    """A monotone map between standardised scores and outputs.

    Attributes:
        sigmoid: Whether the scores are log-odds and the outputs probabilities.
        centre, scale: Of the scores, after log-odds are compressed.
    """

    sigmoid: bool
    centre: Tensor
    scale: Tensor

    @classmethod
    def standardise(cls, samples: Samples) -> tuple["Link", Tensor]:
        """Return the link, and the (N,) scores with mean 0 and variance 1. They must vary."""
        scores = _KNEE * (samples.scores / _KNEE).asinh() if samples.sigmoid else samples.scores
        link = cls(samples.sigmoid, scores.mean(), scores.std(correction=0))
        return link, (scores - link.centre) / link.scale

    def output(self, standard: Tensor, variance: Tensor) -> Tensor:
        """Return the expected output at predicted scores whose residuals have this variance.

            E sigmoid(f + ε) ≈ sigmoid(f − ½ v tanh(f / T)),    ε ~ N(0, v)

        T gives the slope at zero of the usual probit approximation, 1 / √(1 + π v / 8). Unlike
        that one, this is also right in the tails, where a saturated prediction lies.
        """
        scores = self.centre + self.scale * standard
        if not self.sigmoid:
            return scores
        scores = _KNEE * (scores / _KNEE).clamp(-10, 10).sinh()
        variance = _UNEXPLAINED * self.scale**2 * variance
        widening = (1 + math.pi / 8 * variance).sqrt()
        reach = 4 / math.pi * widening * (widening + 1)
        return (scores - variance / 2 * (scores / reach).tanh()).sigmoid()
