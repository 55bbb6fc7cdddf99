"""Rules that say when enough masks have been sampled."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from .posterior import Posterior

_DRAWS = 2000
_ROUND = 128  # sampling goes on in multiples of this
FIRST_COUNT = 2 * _ROUND


@dataclass(frozen=True)
class TopSettled:
    """Stop once the k segments with the largest |weight| are known, in any order.

    Attributes:
        k: How many segments.
        confidence: The posterior probability at which they count as known.
        margin: A segment left out may exceed one in the top k by this fraction of the largest
            |weight|. Above zero, it lets near ties settle.
    """

    k: int = 5
    confidence: float = 0.95
    margin: float = 0.0
    reason: ClassVar[str] = "top_settled"

    def __post_init__(self) -> None:
        if self.k < 1 or not 0 < self.confidence < 1 or not self.margin >= 0:
            raise ValueError(f"{self} needs k >= 1, 0 < confidence < 1 and margin >= 0.")

    def probability(self, posterior: Posterior) -> float:
        """Return the posterior probability that the present top k is the true one."""
        order = posterior.mean.abs().argsort(descending=True, stable=True)
        if self.k >= len(order):
            return 1.0
        values, vectors = torch.linalg.eigh(posterior.covariance)
        rng = torch.Generator().manual_seed(0)
        noise = torch.randn(_DRAWS, len(order), generator=rng, dtype=values.dtype)
        sizes = (posterior.mean + noise @ (vectors * values.clamp_min(0).sqrt()).T).abs()[:, order]
        gap = sizes[:, : self.k].amin(1) - sizes[:, self.k :].amax(1)
        return float((gap >= -self.margin * posterior.mean.abs().max()).double().mean())

    def met(self, posterior: Posterior) -> bool:
        """Whether to stop."""
        return self.probability(posterior) >= self.confidence


@dataclass(frozen=True)
class Tolerance:
    """Stop once every credible interval is narrower than `width`.

    Attributes:
        width: From the low end to the high end, in the weights' units.
        level: The intervals' credible level.
    """

    width: float
    level: float = 0.95
    reason: ClassVar[str] = "tolerance"

    def __post_init__(self) -> None:
        if not 0 < self.width < math.inf or not 0 < self.level < 1:
            raise ValueError(f"{self} needs a positive width and 0 < level < 1.")

    def excess(self, posterior: Posterior) -> float:
        """Return the widest interval over the tolerance."""
        low, high = posterior.interval(self.level)
        return float((high - low).max()) / self.width

    def met(self, posterior: Posterior) -> bool:
        """Whether to stop."""
        return self.excess(posterior) <= 1


StoppingRule = TopSettled | Tolerance


def next_count(count: int) -> int:
    """Return the next sample count at which to test a rule.

    Growing by half keeps the looks few, and with them the chances of a lucky stop.
    """
    return (count * 3 // 2 // _ROUND) * _ROUND if count >= FIRST_COUNT else FIRST_COUNT
