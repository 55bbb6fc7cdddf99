"""Slopes near a point, with intervals that allow for the model's curvature."""

from dataclasses import replace

import torch
from torch import Tensor

from .linear import fit_linear
from .posterior import Posterior
from .prior import Prior

_UNSEEN = 2  # the intervals allow for so many more neighbours like the worst fitted one


def fit_sandwich(x: Tensor, y: Tensor, w: Tensor, prior: Prior | None, bounded: bool) -> Posterior:
    """Return the linear posterior of outputs y on offsets x, with a sandwich covariance.

    That posterior takes a neighbour's misfit to have variance 1/αw. The misfit is really the
    model's curvature, which gathers at the boundary. So in Σ = Σ (λI + α XᵀWX) Σ, the data's
    term gives way to α² Σᵢ wᵢ² eᵢ² xᵢxᵢᵀ, with eᵢ the leave-one-out residuals.
    """
    if prior is not None and prior.noise_precision is not None:
        return fit_linear(x, y, w, prior)
    # Outputs that all agree do not show that the whole ball does: one could still differ by 1.
    flat = bool(y.min() == y.max())
    variance = float(bounded) if flat else float(y.var())
    if prior is None and variance > 1e-200:
        # A fitted λ would pull a few large weights, among many small ones, out of their intervals.
        vague = float(x.square().mean()) / variance
        prior = Prior(torch.zeros(x.shape[1]), vague, 1.0 if flat else None)
    posterior = fit_linear(x, y, w, prior)
    alpha, lam, covariance = posterior.noise_precision, posterior.precision, posterior.covariance
    if alpha is None or lam is None:
        return posterior
    residuals = y - posterior.intercept - x @ posterior.mean
    x = x - w @ x / w.sum()
    influence = x @ covariance * (alpha * w)[:, None]
    squares = (residuals / (1 - (influence * x).sum(1) - w / w.sum()).clamp_min(0.05)).square()
    # Where few neighbours carry the misfit, another sample may well hold more of them.
    squares += _UNSEEN * (variance if flat else squares.max()) / len(y)
    noise = influence.T @ (squares[:, None] * influence)
    return replace(posterior, covariance=noise + (lam * covariance) @ covariance)
