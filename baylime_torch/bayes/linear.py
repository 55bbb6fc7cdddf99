"""The BayLIME posterior (Zhao et al., arXiv 2012.03058)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .posterior import Posterior
from .prior import Prior, Shapes

_MAX_STEPS = 300
# Evidence can send λ to infinity, and the intervals to nothing, when the samples are few.
# The prior may be at most this many times as precise as the data.
_MAX_SHRINKAGE = 4.0
# The prior deviation of a shape's coefficient, over the size that would explain all the output.
_SHAPE_WIDTH = 10.0


@dataclass(frozen=True)
class _Rotated:
    """The regression in the eigenbasis of XᵀWX, where each step of the evidence costs O(S)."""

    eigenvalues: Tensor  # (S,)
    moment: Tensor  # (S,), XᵀWr for the residual r of the prior mean
    total: float  # rᵀWr
    shapes: Tensor  # (S, K), scaled so that their coefficients are N(0, 1) a priori


@dataclass(frozen=True)
class _Solution:
    """Weights − μ₀ = shapes · coefficients + free, with covariance diag + low_rank low_rankᵀ."""

    coefficients: Tensor
    coefficient_variances: Tensor
    free: Tensor
    mean: Tensor
    diagonal: Tensor
    low_rank: Tensor


def fit_linear(
    x: Tensor,
    y: Tensor,
    weights: Tensor,
    prior: Prior | Shapes | None = None,
    *,
    paired: bool = False,
) -> Posterior:
    """Return the posterior of a weighted linear regression with an intercept.

    With X and y centred by their weighted means,

        Σ = (λI + α XᵀWX)⁻¹        μ = Σ (λ μ₀ + α XᵀWy)

    α and λ, where the prior does not give them, maximise the evidence. With `Shapes`, μ₀ is a
    sum of the shapes and a constant, whose coefficients are integrated out.

    Args:
        x: (N, S) masks or features.
        y: (N,) outputs.
        weights: (N,) raw kernel weights, the diagonal of W.
        prior: None means μ₀ = 0.
        paired: Whether rows 2i and 2i + 1 are held out together for R².
    """
    n, size = x.shape
    given = prior if isinstance(prior, Prior) else Prior(torch.zeros(size))
    weights = weights.double().clamp_min(1e-290)
    unit = float(weights.max())
    w = weights / unit
    x, y = x.double(), y.double()
    x_mean = w @ x / w.sum()
    y_mean = y[0] + w @ (y - y[0]) / w.sum()  # exact for a constant output
    x, y = x - x_mean, y - y_mean

    eigenvalues, basis = torch.linalg.eigh(x.T @ (w[:, None] * x))
    eigenvalues = eigenvalues * (eigenvalues > 1e-13 * eigenvalues[-1])
    residual = y - x @ given.mean
    moment = basis.T @ (x.T @ (w * residual)) * (eigenvalues > 0)
    # The size of one weight that would explain the whole output.
    reach = math.sqrt(float(y.square().mean() / x.square().mean().clamp_min(1e-300)))
    shapes = basis.T @ _unit_shapes(prior, size) * (_SHAPE_WIDTH * reach)
    problem = _Rotated(eigenvalues, moment, float(w @ residual.square()), shapes)

    lam = given.precision
    alpha = None if given.noise_precision is None else given.noise_precision * unit
    effective = float(w.sum() ** 2 / w.square().sum())
    starved = effective < min(size + 2, n / 4) or n < 4 or not eigenvalues.any()
    if reach == 0 and not given.mean.any() and alpha is None:
        zeros = torch.zeros_like(basis)
        names = prior.names if isinstance(prior, Shapes) else ()
        return Posterior(given.mean, zeros, float(y_mean), math.nan, dict.fromkeys(names, 0.0))
    if starved and alpha is None and reach > 0:
        # So few samples carry weight that any line fits them: evidence would find no noise.
        alpha = 1 / float(y.square().mean())
        lam = lam or 1 / min(reach, 1e100) ** 2
    if alpha is None or lam is None:
        # Centring spends one observation, which matters where the rest can be fitted exactly.
        alpha, lam = _maximise_evidence(problem, n if n > size + 1 else n - 1, alpha, lam)

    solution = _solve(problem, alpha, lam)
    mean = given.mean + basis @ solution.mean
    root = torch.cat([basis * solution.diagonal.sqrt(), basis @ solution.low_rank], 1)
    trust = solution.coefficients / solution.coefficient_variances.sqrt()
    return Posterior(
        mean=mean,
        covariance=root @ root.T,
        intercept=float(y_mean - x_mean @ mean),
        r2=math.nan if starved else _held_out_r2(x, y, w, mean, root * alpha**0.5, 1 + paired),
        trust=dict(zip(prior.names, trust[:-1].tolist(), strict=True))
        if isinstance(prior, Shapes)
        else {},
        precision=lam,
        noise_precision=min(alpha / unit, 1e300),
    )


def _unit_shapes(prior: Prior | Shapes | None, size: int) -> Tensor:
    """Return (S, K + 1) columns of unit length: each shape less its mean, then a constant."""
    if not isinstance(prior, Shapes):
        return torch.zeros(size, 0, dtype=torch.float64)
    centred = prior.values - prior.values.mean(1, keepdim=True)
    varies = centred.norm(dim=1, keepdim=True) > 1e-9 * prior.values.norm(dim=1, keepdim=True)
    rows = torch.cat([centred * varies, centred.new_ones(1, size)])
    return torch.nn.functional.normalize(rows, dim=1, eps=1e-300).T


def _solve(problem: _Rotated, alpha: float, lam: float) -> _Solution:
    data_precision = alpha * problem.eigenvalues
    diagonal = 1 / (lam + data_precision)
    # The part of each shape that the free weights, held by λ, leave to its coefficient.
    held = problem.shapes * (lam * diagonal)[:, None]
    precision = held.T @ (data_precision[:, None] * problem.shapes)
    values, vectors = torch.linalg.eigh(precision)
    root = vectors * (1 + values.clamp_min(0)).rsqrt()
    coefficients = root @ (root.T @ (held.T @ (alpha * problem.moment)))
    guess = problem.shapes @ coefficients
    free = diagonal * (alpha * problem.moment - data_precision * guess)
    return _Solution(coefficients, root.square().sum(1), free, guess + free, diagonal, held @ root)


def _maximise_evidence(
    problem: _Rotated, n: int, given_alpha: float | None, given_lam: float | None
) -> tuple[float, float]:
    """Return (α, λ) by MacKay's fixed point, where γ counts the well-determined parameters.

    α = (n − γ) / weighted residual sum of squares,    λ = γ_free / ‖free weights‖²
    """
    typical = float(problem.eigenvalues.mean()) or 1.0
    floor = 1e-14 * problem.total + 1e-200  # rounding hides any smaller residual
    alpha = given_alpha or n / max(problem.total, floor)
    lam = given_lam or alpha * typical / n
    for _ in range(_MAX_STEPS):
        now = _solve(problem, alpha, lam)
        gamma = alpha * float(problem.eigenvalues @ (now.diagonal + now.low_rank.square().sum(1)))
        gamma_free = max(gamma - float((1 - now.coefficient_variances).sum()), 1e-9)
        explained = float(now.mean @ (2 * problem.moment - problem.eigenvalues * now.mean))
        before = alpha, lam
        # One residual degree of freedom is kept, so that an exact fit does not hide the noise.
        alpha = given_alpha or max(n - gamma, 1.0) / max(problem.total - explained, floor)
        lam = given_lam or min(
            gamma_free / max(float(now.free @ now.free), 1e-300), _MAX_SHRINKAGE * alpha * typical
        )
        if math.isclose(alpha, before[0], rel_tol=1e-7) and math.isclose(
            lam, before[1], rel_tol=1e-7
        ):
            break
    return alpha, lam


def _held_out_r2(x: Tensor, y: Tensor, w: Tensor, mean: Tensor, root: Tensor, group: int) -> float:
    """Return the weighted R² of predicting each group of rows from the others.

    A group's held-out residuals are (I − H)⁻¹ e, with H its block of the hat matrix
    (1/Σw + X αΣ Xᵀ) W, and root rootᵀ = αΣ.
    """
    n = len(x) // group * group
    projected = (x[:n] @ root).view(n // group, group, -1)
    hat = (projected @ projected.mT + 1 / w.sum()) * w[:n].view(-1, 1, group)
    eye = torch.eye(group, dtype=hat.dtype)
    errors, _ = torch.linalg.solve_ex(eye - hat, (y - x @ mean)[:n].view(-1, group, 1))
    r2 = float(1 - w[:n] @ errors.flatten().square() / (w[:n] @ y[:n].square()))
    return r2 if math.isfinite(r2) else math.nan
