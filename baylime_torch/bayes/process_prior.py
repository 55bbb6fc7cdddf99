"""The proxy's prior: for each cell, which effects and interactions are likely.

Masks are coded x = ±1. A cell's prior follows from one vector, the relevance r of each segment,
which quick linear fits find. Nothing is optimised, and nothing waits for the device.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.devices import send
from .conditioning import add_to_diagonal
from .constants import Constants
from .samples import Geometry

_NEIGHBOURS = 4  # with which a segment has a product of its own
_ROUNDS = 2  # of linear fits
_BLOCK = 2**23  # entries in the weighted products of a group of cells
_LEAST_EVEN = 1e-4  # keeps the matrices invertible in float32 where a cell is exactly linear


@dataclass(frozen=True, eq=False)
class Layout:
    """What the prior takes from where the segments and the cells lie.

    Attributes:
        fields: (C, S) each cell's relevance before any sample is seen.
        pooling: (S, S) spreads relevance to neighbours, in proportion to their areas.
        correlation: (S, S) of main effects, times 1 + smoothness on the diagonal.
        pairs: (2, F) each segment with each of its nearest others.
    """

    fields: Tensor
    pooling: Tensor
    correlation: Tensor
    pairs: Tensor

    @classmethod
    def of(
        cls, geometry: Geometry | None, grid: tuple[int, ...], x: Tensor, constants: Constants
    ) -> "Layout":
        """Return the layout for masks like x, on their device.

        A grid of cells is followed by two that see everything. Without one there is a single cell.
        """
        size = x.shape[1]
        eye = torch.eye(size, dtype=torch.float64)
        areas = normalised(eye.diagonal() if geometry is None else geometry.areas + 0.01 / size)
        distances = _squared_distances(geometry, eye)
        near = _closeness(distances, 1.0)
        fields = areas[None]
        if grid:
            assert geometry is not None and geometry.overlaps is not None
            places = torch.cartesian_prod(*map(torch.arange, grid)).view(-1, len(grid)).double()
            seen = _closeness(torch.cdist(places, places).square() / 2, constants.field)
            local = normalised((seen @ geometry.overlaps).square())
            fields = torch.cat([normalised(local + constants.shared * areas), fields, fields])
        # Rounding makes ties on a regular grid break the same way on every machine.
        order = distances.round(decimals=6).fill_diagonal_(-1).argsort(dim=1, stable=True)
        others = order[:, 1 : 1 + _NEIGHBOURS * (geometry is not None)]
        pairs = torch.stack([order[:, :1].expand_as(others), others]).flatten(1)
        pooling = normalised(near).T * areas / areas[:, None]
        correlation = eye + constants.smoothness * _closeness(distances, constants.smooth_length)
        parts = (send(part.to(x.dtype), x.device) for part in (fields, pooling, correlation))
        return cls(next(parts), next(parts), next(parts), send(pairs, x.device))


@dataclass(frozen=True, eq=False)
class ProcessPrior:
    """Each cell's prior covariance at two masks, in two parts.

        odd  = xᵀ √r correlation √r x' + odd_radial (sinh t − t)
        even = Σ_f products_f x_a x_b x'_a x'_b + even_radial cosh t
        t = Σ_j rates_j x_j x'_j

    The odd part changes sign with a mask's complement and the even part does not. On ±1 masks,
    exp t is a Gaussian covariance with a length for each segment.

    Attributes:
        layout: Gives the correlation, and the pairs f = (a, b).
        relevance: r, (C, S). Each row sums to 1.
        rates: (C, S).
        products: (C, F).
        odd_radial, odd_noise: (C, 1, 1).
        even_radial, even_noise: The same for all cells.
    """

    layout: Layout
    relevance: Tensor
    rates: Tensor
    products: Tensor
    odd_radial: Tensor
    odd_noise: Tensor
    even_radial: Tensor
    even_noise: float

    @classmethod
    def of(
        cls, layout: Layout, x: Tensor, odd: Tensor, evenness: Tensor, constants: Constants
    ) -> "ProcessPrior":
        """Return the prior that suits these data.

        Args:
            layout: Of the C cells.
            x: (n, S) masks, one from each pair if they are paired.
            odd: (C, n, K) half the difference within each pair, or else the centred values.
            evenness: (C, 1, 1) the even part's variance over the odd part's.
            constants: The fitted ones.
        """
        evenness = evenness.clamp_min(_LEAST_EVEN)
        relevance, noise = layout.fields, constants.first_noise * evenness + 10 * _LEAST_EVEN
        for _ in range(_ROUNDS):
            own = normalised(_effects(x, odd, relevance, noise).square().sum(2))
            relevance = normalised(own + constants.pooling * normalised(own @ layout.pooling))
        a, b = relevance[:, layout.pairs].unbind(1)
        rate = torch.as_tensor(constants.rate, dtype=torch.float64)
        # A cell without even interactions is unlikely to have odd ones.
        bent = (evenness / (1 + evenness)).sqrt()
        return cls(
            layout=layout,
            relevance=relevance,
            rates=rate * relevance,
            products=constants.pairs * normalised(a * b),
            odd_radial=constants.triples / (rate.sinh() - rate) * bent,
            odd_noise=constants.noise * bent,
            even_radial=send(1 / (rate.cosh() - 1).to(x.dtype), x.device),
            even_noise=constants.noise,
        )

    def pairs_at(self, x: Tensor) -> Tensor:
        """Return the (N, F) products of neighbours in (N, S) masks."""
        return x[:, self.layout.pairs].prod(1)

    def grams(self, x: Tensor) -> Tensor:
        """Return the odd and the even covariances of (n, S) masks, (2, C, n, n), without noise."""
        t = (x * self.rates[:, None]) @ x.T
        scaled, pairs = x * self.relevance.sqrt()[:, None], self.pairs_at(x)
        rising = t.exp()  # several times as fast as sinh and cosh
        falling = rising.reciprocal()
        odd = (rising - falling).sub_(t, alpha=2) * (self.odd_radial / 2)
        odd.baddbmm_(scaled @ self.layout.correlation, scaled.mT)
        groups = self.products.split(max(1, _BLOCK // max(pairs.numel(), 1)))
        even = torch.cat([(pairs * group[:, None]) @ pairs.T for group in groups])
        return torch.stack([odd, even.addcmul_(rising + falling, self.even_radial / 2)])

    def main_effects(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return their (C, n, S) covariances with the odd part at masks x, and (C, 1, S) variances.

        sinh t has main effects beyond t: that of segment j is tanh rates_j Π_k cosh rates_k.
        """
        root, rates = self.relevance.sqrt()[:, None], self.rates[:, None]
        radial = self.odd_radial * (rates.tanh() * rates.cosh().prod(2, keepdim=True) - rates)
        correlation = self.layout.correlation
        cross = (x * root) @ correlation * root + x * radial
        return cross, root.square() * correlation.diagonal() + radial

    def effects(self, moments: Tensor) -> Tensor:
        """Return the (S, K) coefficients of x in all cells together, given (C, S, K) xᵀ duals."""
        root = self.relevance.sqrt()[..., None]
        own = root * (self.layout.correlation @ (root * moments))
        return (own - self.odd_radial * self.rates[..., None] * moments).sum(0)


def normalised(values: Tensor) -> Tensor:
    """Return non-negative values scaled to sum to 1 along the last axis; equal ones for zeros."""
    values = values + 1e-15  # also keeps products clear of subnormal numbers, which are slow
    return values / values.sum(-1, keepdim=True)


def _effects(x: Tensor, y: Tensor, variances: Tensor, noise: Tensor) -> Tensor:
    """Return the (C, S, K) posterior means of linear fits whose effects have (C, S) variances."""

    def solve(matrix: Tensor, values: Tensor) -> Tensor:
        root = torch.linalg.cholesky_ex(add_to_diagonal(matrix, noise[..., 0])).L
        half = torch.linalg.solve_triangular(root, values, upper=False)
        return torch.linalg.solve_triangular(root.mT, half, upper=True)

    if len(x) < x.shape[1]:
        scaled = x * variances[:, None]
        return scaled.mT @ solve(scaled @ x.T, y)
    root = variances.sqrt()[..., None]
    return root * solve(root * (x.T @ x) * root.mT, root * (x.T @ y))


def _squared_distances(geometry: Geometry | None, eye: Tensor) -> Tensor:
    """Return (S, S) squared distances, in mean distances to the nearest other segment."""
    if geometry is None or len(eye) == 1:
        return 1 / eye - 1
    centres = geometry.centres
    distances = torch.cdist(centres, centres, compute_mode="donot_use_mm_for_euclid_dist")
    spacing = distances.topk(2, largest=False).values[:, 1].mean()
    return (distances / spacing.clamp_min(1e-6)).square()


def _closeness(squared_distances: Tensor, length: float) -> Tensor:
    return (-squared_distances.clamp_max(1e6) / length**2).clamp_min(-30).exp()
