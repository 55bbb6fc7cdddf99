"""All 2^S masks under LIME's kernel: the distribution over which a weight is defined.

The kernel depends only on how many segments are shown, so segments are exchangeable and
the distribution's moments have closed forms.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .hadamard import hadamard_rows
from .samples import log_kernel

# Once hiding one segment costs this much log weight, the weights have reached their limit
# for a narrow kernel, and narrowing it further would only underflow.
_STEEPEST = 20.0


@dataclass(frozen=True, eq=False)
class Population:
    """The masks z of S segments, each with probability proportional to its kernel weight.

    Attributes:
        log_weights: (S + 1,) log kernel weight of a mask, by the number of segments shown.
        shares: (S + 1,) probability of showing each number of segments.
        shown: E[z_j], the same for every segment.
        contrast: The eigenvalue of Cov(z) on vectors that sum to zero.
        common: Its eigenvalue on the vector of ones.
        efficiency: Effective samples per uniform mask, from 0 to 1.
    """

    log_weights: Tensor
    shares: Tensor
    shown: float
    contrast: float
    common: float
    efficiency: float

    @classmethod
    def of(cls, size: int, kernel_width: float) -> "Population":
        """Return the population for `size` segments."""
        narrowest = (1 - math.sqrt(1 - 1 / size)) / math.sqrt(2 * _STEEPEST)
        count = torch.arange(size + 1, dtype=torch.float64, device="cpu")
        log_weights = log_kernel(count, size, max(kernel_width, narrowest))
        uniform = (-(count + 1).lgamma() - (size - count + 1).lgamma()).log_softmax(0)
        tilted = (uniform + log_weights).log_softmax(0)
        shares = tilted.exp()
        mean = shares @ count
        common = float(shares @ (count - mean) ** 2) / size
        split = float(shares @ (count * (size - count)))
        contrast = split / (size * (size - 1)) if size > 1 else common
        efficiency = float((-(2 * tilted - uniform).logsumexp(0)).exp())
        return cls(log_weights, shares, float(mean) / size, contrast, common, efficiency)

    @property
    def size(self) -> int:
        """S."""
        return len(self.shares) - 1

    def gram(self) -> Tensor:
        """Return Cov(z), (S, S)."""
        gram = self.shares.new_full((self.size,) * 2, (self.common - self.contrast) / self.size)
        gram.diagonal().add_(self.contrast)
        return gram

    def precision(self) -> Tensor:
        """Return Cov(z)⁻¹, (S, S)."""
        return self.solve(torch.eye(self.size, dtype=torch.float64, device="cpu"))

    def solve(self, values: Tensor) -> Tensor:
        """Return Cov(z)⁻¹ applied to the last axis of (..., S) values."""
        mean = values.mean(-1, keepdim=True)
        return (values - mean) / self.contrast + mean / self.common

    def weigh(self, masks: Tensor) -> Tensor:
        """Return the (N,) kernel weights of (N, S) bool masks, scaled to sum to 1."""
        return self.log_weights[masks.sum(1)].softmax(0)

    def draw(self, n_pairs: int, seed: int) -> Tensor:
        """Return (2 n_pairs, S) bool masks from the population, evenly spread.

        They are Hadamard rows, then their complements, each changed in as few places as make
        the numbers of segments shown evenly spaced quantiles of the population's.
        """
        ranks = _ranks(n_pairs, self.size, seed)
        levels = torch.from_numpy((np.arange(2 * n_pairs) + 0.5) / (2 * n_pairs))
        counts = torch.searchsorted(self.shares.cumsum(0), levels)[:, None]
        return torch.cat([ranks < counts[:n_pairs], self.size - ranks <= counts[n_pairs:].flip(0)])

    def weights_from_flips(
        self, masks: Tensor, outputs: Tensor, flipped: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Estimate the weights of a function that is free to evaluate.

        With π_j the probability that j is shown given the rest of a mask, Δ_j the change in
        output from showing it, and y_j the output averaged over it,

            Cov(z_j, y) = E[π_j (1 − π_j) Δ_j + (π_j − E z_j) y_j]

        This has far less noise than a regression on the same masks, and none for a linear
        function.

        Args:
            masks: (M, S) bool, from `draw`.
            outputs: (M,) values at those masks.
            flipped: (M, S) values with each segment flipped in turn.

        Returns:
            The weights (S,) and the variance (S,) that comes from the choice of masks.
        """
        z = masks.double()
        count = masks.sum(1, keepdim=True)
        chances = self.log_weights.diff().sigmoid()
        chance = torch.where(
            masks, chances[(count - 1).clamp_min(0)], chances[count.clamp_max(self.size - 1)]
        )
        change = (outputs[:, None] - flipped) * (2 * z - 1)
        spread = chance * (1 - chance)
        spread = spread / spread.mean(0)
        slopes = (spread * change).mean(0)
        # The identity is applied to what these slopes leave, for which its first term is zero.
        change = change - slopes
        rest = outputs - z @ slopes
        rest = (rest - rest.mean())[:, None] + (chance - z) * change
        remainder = self.solve((chance - self.shown) * rest)
        pairs = (spread * change + remainder).unflatten(0, (2, -1)).mean(0)
        shift = pairs.mean(0)
        return slopes + shift, (pairs - shift).square().mean(0) / len(pairs)


@functools.lru_cache(maxsize=8)
def _ranks(count: int, size: int, seed: int) -> Tensor:
    """Return, for Hadamard rows from the emptiest up, the order in which segments are shown."""
    rows = hadamard_rows(count, size, seed)
    rows ^= 2 * rows.sum(1, keepdims=True) > size
    rows = rows[rows.sum(1).argsort(kind="stable")]
    # Keys below zero mark a row's own segments. The lowest keys are shown.
    keys = np.random.default_rng([seed, 1]).random(rows.shape) - rows
    return torch.from_numpy(keys.argsort(1).argsort(1))
