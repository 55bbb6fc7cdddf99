"""Kernel-weighted least squares on the sampled masks."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .conditioning import jittered_root
from .population import Population

_BLOCK = 2**21  # Entries of the masks held in float64 at once.


@dataclass(frozen=True, eq=False)
class Regression:
    """The design X of masks, centred by their kernel-weighted mean, and the weights W.

    Attributes:
        masks: (N, S) bool.
        kernel: (N,) the diagonal of W, summing to 1.
        gram: H = XᵀWX, (S, S).
        root: R (min(N, S), S), with RᵀR = H.
        effective: How many samples of equal weight these are worth. It falls below 1 where
            the kernel favours masks that are never drawn.
    """

    population: Population
    masks: Tensor
    kernel: Tensor
    gram: Tensor
    root: Tensor
    paired: bool
    effective: float

    @classmethod
    def of(cls, masks: Tensor, paired: bool, population: Population) -> "Regression":
        """Return the regression on (N, S) masks."""
        kernel = population.weigh(masks)
        mean = sum(k @ z for z, k in _blocks(masks, kernel))

        def weighted(z: Tensor, k: Tensor) -> Tensor:
            return z.sub_(mean).mul_(k.sqrt()[:, None])

        gram = kernel.new_zeros(population.size, population.size)
        for block in _blocks(masks, kernel):
            rows = weighted(*block)
            gram.addmm_(rows.T, rows)
        few = len(masks) <= population.size
        root = weighted(masks.double(), kernel) if few else jittered_root(gram)
        effective = min(1 / float(kernel @ kernel), len(masks) * population.efficiency)
        return cls(population, masks, kernel, gram, root, paired, effective)

    def after(self, count: int) -> "Regression":
        """Return the regression on all but the first `count` masks."""
        return self.of(self.masks[count:], self.paired, self.population)

    def centred(self, values: Tensor) -> Tensor:
        """Return (N,) values less their weighted mean."""
        return values - self.kernel @ values

    def variance(self, values: Tensor) -> Tensor:
        """Return the weighted variance of (N,) values."""
        return self.kernel @ self.centred(values).square()

    def predict(self, weights: Tensor) -> Tensor:
        """Return masks · weights, (N,)."""
        return torch.cat([z @ weights for z, _ in _blocks(self.masks, self.kernel)])

    def moments(self, values: Tensor) -> Tensor:
        """Return XᵀWy, (S,), for values y (N,)."""
        terms = self.kernel * self.centred(values)
        return torch.stack([t @ z for z, t in _blocks(self.masks, terms)]).sum(0)

    def inverse(self, padding: float) -> Tensor:
        """Return (H + ρ G)⁻¹, (S, S): as if `padding` more samples, of Gram G, had been seen."""
        ridge = padding / max(self.effective, 1.0)
        padded = self.gram + ridge * self.population.gram()
        return torch.cholesky_inverse(jittered_root(padded), upper=True)

    def noise(self, residuals: Tensor) -> Tensor:
        """Return v such that Cov(XᵀWr) ≈ v H, for residuals r (N,).

        A mask and its complement have opposite rows of X, so what they share cancels.
        """
        terms = self.kernel * self.centred(residuals)
        if self.paired:
            terms = torch.nn.functional.pad(terms, (0, len(terms) % 2))
            terms = terms[::2] - terms[1::2]
        return terms @ terms


def _blocks(masks: Tensor, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield runs of the masks, in float64, each with its run of the (N,) values."""
    length = max(1, _BLOCK // masks.shape[1])
    for block, run in zip(masks.split(length), values.split(length), strict=True):
        yield block.double(), run
