"""The proxy's prior: which effects and interactions are likely, and how large.

A quick linear fit shows which segments matter, and the geometry shows which are neighbours.
Every variance follows from those in closed form, so the fit is smooth in the scores and needs
no optimiser. Masks are coded x = ±1 and scores have unit variance. The constants were tuned for
the error on recorded and planted models (docs/estimator.md).
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .conditioning import add_to_diagonal, conditioned, jittered_root
from .samples import Geometry

# Lengths, in mean distances from a segment to the nearest other.
_POOLING_LENGTH = 1.15  # Over which segments share their importance.
_SMOOTH_LENGTH = 2.8  # Over which main effects are correlated.
_PRODUCT_LENGTH = 1.3  # Over which segments interact.
_NEIGHBOURS = 4

# The first, linear fit: prior variances as shares of the odd part's, noise of the even part's.
_FIRST_OWN = 0.33
_FIRST_SHAPE = 0.1
_FIRST_NOISE = 0.25
_UNSURE = 0.05  # How much of an effect's remaining variance counts towards its importance.

# Main effects: prior variances as shares of the odd part's.
_SHAPE = 0.01
_OWN = 0.2
_POOLED = 0.7
_SMOOTH = 0.65
_PARTNERS = 2.9  # Times the squared coefficients of the pairs that hold the segment.

# Interactions and noise: prior variances as multiples of what the linear fit leaves.
_PAIRS = 1.4
_TRIPLES = 1.2
_EVEN_RADIAL = 1.3
_ODD_RADIAL = 2.5
_SQUARE = 0.06
_CUBE = 0.03
_EVEN_NOISE = 0.11
_ODD_NOISE = 0.75

# How a segment's part in interactions grows with its own and its neighbours' importance.
_RATE = 1.35
_RATE_POOLED = 1.2
_RATE_POWER = 0.9
_PRODUCT_POOLED = 0.28
_PRODUCT_POWER = 0.4

_FLOOR = 1e-6  # Keeps every matrix invertible where the scores are exactly linear.


@dataclass(frozen=True, eq=False)
class Products:
    """Products of a few neighbouring segments' x.

    Attributes:
        members: (F, order) segment indices.
        variances: (F,) prior variances of the products' coefficients.
    """

    members: Tensor
    variances: Tensor

    def at(self, x: Tensor) -> Tensor:
        """Return the (F, N) products for (N, S) masks."""
        return _multiply(x.T.contiguous(), self.members)

    def gram(self, values: Tensor) -> Tensor:
        """Return the (N, N) prior covariance, given the (F, N) products."""
        return values.T @ (self.variances[:, None] * values)


@dataclass(frozen=True, eq=False)
class Kernel:
    """The prior covariance of the score at two masks, in two parts.

        odd  = xᵀ linear x' + triples + odd_radial (sinh t − t) + cube (u³ − 3u)(u'³ − 3u')
        even = 1 + pairs + even_radial cosh t + square u² u'²
        t = Σ_j rates_j x_j x'_j,        u = direction · x

    The odd part changes sign with a mask's complement and the even part does not. On ±1
    masks, exp t is a Gaussian kernel with a length for each segment.

    Attributes:
        linear: (S, S) covariance of the main effects, which includes the shapes.
        shapes: (K, S) the given shapes, scaled so that their coefficients are N(0, 1).
        rates: (S,).
        direction: (S,) the linear fit, at length 1. The powers of u let the score bend along it.
        odd_noise, even_noise: Variances of what neither part explains.
    """

    linear: Tensor
    shapes: Tensor
    pairs: Products
    triples: Products
    rates: Tensor
    direction: Tensor
    square: Tensor
    cube: Tensor
    odd_radial: Tensor
    even_radial: Tensor
    odd_noise: Tensor
    even_noise: Tensor

    def given_pairs(self, coefficients: Tensor) -> "Kernel":
        """Return the prior once the pairs' (F,) coefficients are known.

        Segments that interact strongly tend to have effects of their own.
        """
        extra = torch.zeros_like(self.rates)
        for member in self.pairs.members.T:
            extra = extra.index_add(0, member, _PARTNERS * coefficients.square())
        return replace(self, linear=self.linear + extra.diag())


def choose_kernel(
    x: Tensor, odd: Tensor, even: Tensor | None, shapes: Tensor, geometry: Geometry | None
) -> Kernel:
    """Return the prior that suits these data.

    Args:
        x: (n, S) masks, one from each pair if they are paired.
        odd: (n,) half the difference within each pair, or else the centred scores.
        even: (n,) the centred mean of each pair, or None for unpaired masks.
        shapes: (K, S) guesses at the weights, of any scale.
        geometry: Without it, no segment is another's neighbour.
    """
    size = x.shape[1]
    areas = _relative(x.new_ones(size) if geometry is None else geometry.areas + 0.01 / size)
    distances = _squared_distances(geometry, x)
    signal = odd.square().mean() + _FLOOR
    even_variance = signal / 3 if even is None else even.square().mean() + _FLOOR
    shapes = _unit(shapes)

    first = signal * add_to_diagonal(_FIRST_SHAPE * shapes.T @ shapes, _FIRST_OWN / size * areas)
    noise = _FIRST_NOISE * even_variance + 0.003 * signal
    effects, unsure, left = _fit_linear(x if even is not None else x - x.mean(0), odd, first, noise)
    odd_variance = left + _FLOOR
    if even is None:
        # Unpaired residuals mix both parts, in about these shares on image classifiers.
        even_variance, odd_variance = 0.7 * odd_variance, 0.3 * odd_variance

    energy = effects.square() + _UNSURE * unsure
    own = _relative(energy)
    near = _closeness(distances, _POOLING_LENGTH)
    pooled = _relative(near @ (own / areas) / near.sum(1) * areas)

    activity = (own + _PRODUCT_POOLED * pooled) ** _PRODUCT_POWER
    pair_members, triple_members = _neighbours(distances, geometry is not None)
    pairs = _products(pair_members, activity, distances, _PAIRS * even_variance)
    triples = _products(triple_members, activity, distances, _TRIPLES * odd_variance)

    variances = _OWN * _relative(own.square()) + _POOLED * pooled
    # What the shapes account for needs no variance of its own: a good shape is then held to.
    overlap = add_to_diagonal(shapes @ shapes.T, 1e-3)
    scales = torch.linalg.solve(overlap, shapes @ effects)
    accounted = shapes @ effects @ scales
    shapes = shapes * (scales.square() + _SHAPE * signal).sqrt()[:, None]
    deviations = (variances * signal / size * (1 - accounted / energy.sum())).sqrt()
    correlations = add_to_diagonal(_SMOOTH * _closeness(distances, _SMOOTH_LENGTH), 1.0)

    rates = _RATE / size * _relative((own + _RATE_POOLED * pooled) ** _RATE_POWER)
    rate = rates.sum()
    return Kernel(
        linear=shapes.T @ shapes + deviations[:, None] * correlations * deviations,
        shapes=shapes,
        pairs=pairs,
        triples=triples,
        rates=rates,
        direction=effects / energy.sum().sqrt(),
        square=_SQUARE * even_variance,
        cube=_CUBE * odd_variance,
        odd_radial=_ODD_RADIAL * odd_variance / (rate.sinh() - rate),
        even_radial=_EVEN_RADIAL * even_variance / (rate.cosh() - 1),
        odd_noise=_ODD_NOISE * odd_variance,
        even_noise=_EVEN_NOISE * even_variance,
    )


def _fit_linear(
    x: Tensor, y: Tensor, prior: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the effects (S,), their variances (S,) and the noise variance."""
    root = x if len(x) <= x.shape[1] else jittered_root(x.T @ x)
    covariance = conditioned(prior, root, noise)
    effects = covariance @ (x.T @ y) / noise
    residuals = y - x @ effects
    used = (root @ covariance * root).sum() / noise
    return effects, covariance.diagonal(), residuals.square().sum() / (len(x) - used)


def _relative(values: Tensor) -> Tensor:
    return values / values.mean()


def _unit(rows: Tensor) -> Tensor:
    """Scale each row to length 1, leaving a zero row as it is."""
    tiny = torch.finfo(rows.dtype).tiny
    rows = rows / rows.abs().amax(1, keepdim=True).clamp_min(tiny)
    return rows / rows.norm(dim=1, keepdim=True).clamp_min(tiny)


def _squared_distances(geometry: Geometry | None, x: Tensor) -> Tensor:
    """Return (S, S) squared distances, in mean distances to the nearest other segment."""
    size = x.shape[1]
    if geometry is None or size == 1:
        return x.new_full((size, size), torch.inf).fill_diagonal_(0)
    centres = geometry.centres
    distances = torch.cdist(centres, centres, compute_mode="donot_use_mm_for_euclid_dist")
    spacing = distances.topk(2, largest=False).values[:, 1].mean()
    return (distances / spacing.clamp_min(1e-6)).square()


def _closeness(distances: Tensor, length: float) -> Tensor:
    # The cap keeps clear of subnormal numbers, which are slow.
    return (-distances.clamp_max(200) / length**2).exp()


def _neighbours(distances: Tensor, located: bool) -> tuple[Tensor, Tensor]:
    """Return the distinct pairs (F, 2) and triples (F, 3) of a segment and its nearest others."""
    size = len(distances)
    # Rounding makes ties on a regular grid break the same way on every machine.
    others = distances.round(decimals=6).fill_diagonal_(-1).argsort(dim=1, stable=True)
    nearest = others[:, : 1 + located * _NEIGHBOURS]
    count = nearest.shape[1]
    pairs = [(0, a) for a in range(1, count)]
    triples = [(0, a, b) for b in range(count) for a in range(1, b)]

    def distinct(choices: list, order: int) -> Tensor:
        members = nearest[:, nearest.new_tensor(choices).view(-1, order)].flatten(0, 1)
        places = size ** torch.arange(order, device="cpu")
        return (members.sort(1).values @ places).unique()[:, None] // places % size

    return distinct(pairs, 2), distinct(triples, 3)


def _products(members: Tensor, activity: Tensor, distances: Tensor, total: Tensor) -> Products:
    """Share out a total variance, most of it to products of active segments that lie close."""
    order = members.shape[1]
    extent = distances[members[:, :, None], members[:, None]].sum((1, 2)) / (2 * (order - 1))
    shares = _multiply(activity, members) * _closeness(extent, _PRODUCT_LENGTH)
    return Products(members, total * shares / shares.sum())


def _multiply(rows: Tensor, members: Tensor) -> Tensor:
    first, *others = members.T
    product = rows.index_select(0, first)
    for other in others:
        product *= rows.index_select(0, other)
    return product
