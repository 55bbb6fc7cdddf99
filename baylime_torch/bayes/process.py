"""A Gaussian process that predicts a model's score from the mask."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .conditioning import add_to_diagonal
from .kernel import Kernel, choose_kernel
from .samples import Geometry

_BLOCK = 2**18  # Entries in the largest array of one block of predictions.
_PROBES = 32  # How many masks have their leave-one-out variance computed exactly.


@dataclass(frozen=True, eq=False)
class Process:
    """The posterior mean of the score, as a function of masks coded x = ±1.

    Attributes:
        kernel: The prior.
        x: (n, S) the masks fitted, one from each pair if they are paired.
        odd, even: (n,) their coefficients in the kernel's two parts.
        level: The constant term.
        effects: (S,) coefficients of x.
        pairs, triples: (F,) coefficients of the kernel's products.
        square, cube: Coefficients of the kernel's powers of u.
        residuals: (N,) each score minus its prediction without it, or without its pair.
        variance: Their mean square.
        trust: (K,) each shape's coefficient over its posterior deviation.
    """

    kernel: Kernel
    x: Tensor
    odd: Tensor
    even: Tensor
    level: Tensor
    effects: Tensor
    pairs: Tensor
    triples: Tensor
    square: Tensor
    cube: Tensor
    residuals: Tensor
    variance: Tensor
    trust: Tensor

    def predict(self, masks: Tensor) -> Tensor:
        """Return the (M,) scores of (M, S) bool masks."""
        return torch.cat([self._predict(block) for block in self._blocks(masks)])

    def predict_flips(self, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores (M,) of (M, S) bool masks, and (M, S) with each segment flipped."""
        scores, flipped = zip(*map(self._predict_flips, self._blocks(masks)), strict=True)
        return torch.cat(scores), torch.cat(flipped)

    def _blocks(self, masks: Tensor) -> tuple[Tensor, ...]:
        return masks.split(max(128, _BLOCK // max(*self.x.shape, len(self.triples))))

    def _predict(self, masks: Tensor) -> Tensor:
        x = 2 * masks.double() - 1
        rising, falling, plus, minus = self._radial(x)
        products = self.pairs @ self.kernel.pairs.at(x) + self.triples @ self.kernel.triples.at(x)
        bend = self._bend(x @ self.kernel.direction)
        return self.level + x @ self.effects + products + bend + rising @ plus + falling @ minus

    def _predict_flips(self, masks: Tensor) -> tuple[Tensor, Tensor]:
        # A flip of j negates every product that holds j, and scales each exp(±t) by
        # cosh 2r_j ∓ x_j x'_j sinh 2r_j, so all S flips cost little more than one prediction.
        x = 2 * masks.double() - 1
        scores = self.level + x @ self.effects
        holding = (x * self.effects).T.contiguous()
        for products, values in (
            (self.kernel.pairs, self.pairs),
            (self.kernel.triples, self.triples),
        ):
            terms = values[:, None] * products.at(x)
            scores = scores + terms.sum(0)
            for member in products.members.T:
                holding.index_add_(0, member, terms)
        rising, falling, plus, minus = self._radial(x)
        radial = rising @ plus + falling @ minus
        aligned = (rising * plus).addcmul_(falling, minus, value=-1) @ self.x
        step = 2 * self.kernel.rates
        flipped = radial[:, None] * step.cosh() - x * aligned * step.sinh()
        u = x @ self.kernel.direction
        flipped += self._bend(u[:, None] - 2 * x * self.kernel.direction)
        return scores + radial + self._bend(u), flipped + scores[:, None] - 2 * holding.T

    def _bend(self, u: Tensor) -> Tensor:
        return u * (u * (self.cube * u + self.square) - 3 * self.cube)

    def _radial(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return exp(t) and exp(−t), each (M, n), and their (n,) coefficients."""
        rising = ((x * self.kernel.rates) @ self.x.T).exp_()
        odd, even = self.kernel.odd_radial * self.odd, self.kernel.even_radial * self.even
        return rising, rising.reciprocal(), (even + odd) / 2, (even - odd) / 2


def fit_process(
    masks: Tensor, scores: Tensor, paired: bool, shapes: Tensor, geometry: Geometry | None
) -> Process:
    """Condition the process on (N, S) bool masks and (N,) standardised scores.

    Paired masks, of which N must be even, split the problem exactly into two of half the
    size: the differences within pairs see only the odd kernel, and their means only the even.
    """
    level = scores.mean()
    scores = scores - level
    x = 2 * (masks[::2] if paired else masks).double() - 1
    odd_scores = (scores[::2] - scores[1::2]) / 2 if paired else scores
    even_scores = (scores[::2] + scores[1::2]) / 2 if paired else None
    kernel = choose_kernel(x, odd_scores, even_scores, shapes, geometry)

    pairs, triples = kernel.pairs.at(x), kernel.triples.at(x)
    rising = ((x * kernel.rates) @ x.T).exp_()
    falling = rising.reciprocal()
    u = x @ kernel.direction
    square, cube = u**2, u**3 - 3 * u
    even_gram = kernel.pairs.gram(pairs).addcmul_(rising + falling, kernel.even_radial / 2)
    even_gram.addr_(kernel.square * square, square).add_(1)
    if even_scores is not None:
        _, even, even_left = _solve(even_gram, kernel.even_noise, even_scores)
        kernel = kernel.given_pairs(kernel.pairs.variances * (pairs @ even))

    # The radial kernel's own linear term is taken out, leaving main effects to `linear`.
    linear = kernel.linear - (kernel.odd_radial * kernel.rates).diag()
    odd_gram = kernel.triples.gram(triples).addcmul_(rising - falling, kernel.odd_radial / 2)
    odd_gram.addr_(kernel.cube * cube, cube).addmm_(x @ linear, x.T)
    if even_scores is None:
        noise = kernel.odd_noise + kernel.even_noise
        factor, odd, residuals = _solve(odd_gram + even_gram, noise, scores)
        even = odd
    else:
        factor, odd, odd_left = _solve(odd_gram, kernel.odd_noise, odd_scores)
        residuals = torch.stack([even_left + odd_left, even_left - odd_left], 1).flatten()

    guesses = x @ kernel.shapes.T
    learned = torch.linalg.solve_triangular(factor, guesses, upper=False).square().sum(0)
    return Process(
        kernel=kernel,
        x=x,
        odd=odd,
        even=even,
        level=level + even.sum(),
        effects=linear @ (x.T @ odd),
        pairs=kernel.pairs.variances * (pairs @ even),
        triples=kernel.triples.variances * (triples @ odd),
        square=kernel.square * (square @ even),
        cube=kernel.cube * (cube @ odd),
        residuals=residuals,
        variance=residuals.square().mean(),
        trust=odd @ guesses / (1 - learned).clamp_min(1e-12).sqrt(),
    )


def _solve(gram: Tensor, noise: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return K's Cholesky factor, K⁻¹y and the leave-one-out residuals, K = gram + noise I.

    Residual i is (K⁻¹y)_i / K⁻¹_ii. That diagonal is nearly constant, as all masks have one
    length, and the factor's last block gives some of its entries without the whole inverse.
    """
    factor = torch.linalg.cholesky(add_to_diagonal(gram, noise))
    half = torch.linalg.solve_triangular(factor, y[:, None], upper=False)
    coefficients = torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0]
    precision = torch.cholesky_inverse(factor[-_PROBES:, -_PROBES:]).diagonal().mean()
    return factor, coefficients, coefficients / precision
