"""`lime`'s kernels and feature selection, on our posteriors."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .estimators import estimate
from .linear import fit_linear
from .population import Population
from .posterior import Posterior
from .samples import Geometry, Samples

SELECTIONS = ("auto", "forward_selection", "highest_weights", "lasso_path", "none")
_MOST_FORWARD = 6  # "auto" selects forward up to so many features


def fit_default(
    masks: Tensor, outputs: Tensor, width: float, geometry: Geometry, method: str, count: int
) -> tuple[Tensor, Posterior]:
    """Return the kept positions and their posterior, under the default kernel.

    The first mask shows the whole image, and pairs follow it.

    The weights of a subset A are a linear map of all the weights w, G_AA⁻¹ G_A w, where G is
    the masks' covariance under the kernel. So a short explanation is as accurate as a full one.
    """
    every = _on_straighter_scale(masks, outputs)
    # The whole image is no draw of the design, and would bias the estimate.
    samples = Samples(masks[1:], every.scores[1:], every.sigmoid, (float(every.scores[0]),))
    full = estimate("proxy", samples, width, None, geometry)
    population = Population.of(masks.shape[1], width)
    gram = population.gram()
    kept = select(full.mean, gram, method, count)
    if len(kept) == len(gram):
        return kept, full
    project = torch.linalg.solve(gram[kept][:, kept], gram[kept])
    mean = project @ full.mean
    return kept, replace(
        full,
        mean=mean,
        covariance=project @ full.covariance @ project.T,
        intercept=full.intercept + population.shown * float(full.mean.sum() - mean.sum()),
    )


def fit_weighted(
    masks: Tensor, outputs: Tensor, weights: Tensor, method: str, count: int
) -> tuple[Tensor, Posterior]:
    """Return the kept positions and their posterior, under any (N,) kernel weights."""
    full = fit_linear(masks, outputs, weights)
    gram = torch.cov(masks.double().T, correction=0, aweights=weights / weights.max())
    kept = select(full.mean, torch.atleast_2d(gram), method, count)
    if len(kept) == len(full.mean):
        return kept, full
    return kept, fit_linear(masks[:, kept], outputs, weights)


def select(weights: Tensor, gram: Tensor, method: str, count: int) -> Tensor:
    """Return the ascending positions of the `count` segments that a method of `lime` keeps.

    Any two segments have the same correlation ρ, which gives each step a closed form. With k
    kept, b = (1 − ρ) w + ρ Σw and c = ρ / (1 − ρ + kρ), segment j has u = b_j − c Σ_kept b left
    to explain. Forward selection takes the largest |u|. On the lasso path, j enters at the
    penalty |u| / (1 − c sign(u) Σ_kept sign).

    Args:
        weights: (S,) weights of the fit on all segments.
        gram: (S, S) covariance of the masks under the kernel.
        method: One of SELECTIONS.
        count: How many to keep.
    """
    size = len(weights)
    if method == "none" or count >= size:
        return torch.arange(size)
    if method == "highest_weights" or (method == "auto" and count > _MOST_FORWARD):
        return weights.abs().argsort(descending=True, stable=True)[:count].sort().values
    rho = ((gram.sum() / gram.trace() - 1) / (size - 1)).nan_to_num(0.0)
    moments = (1 - rho) * weights + rho * weights.sum()
    kept, signs = torch.zeros(size, dtype=torch.bool), 0.0
    for k in range(count):
        shared = rho / (1 - rho + k * rho)
        left = moments - shared * moments[kept].sum()
        gain = left.abs() / (1 - shared * left.sign() * signs * (method == "lasso_path"))
        best = gain.masked_fill(kept, -torch.inf).argmax()
        kept[best] = True
        signs += float(left[best].sign())
    return kept.nonzero()[:, 0]


def ridge(masks: Tensor, outputs: Tensor, weights: Tensor, penalty: float = 1.0) -> Tensor:
    """Return the (S,) coefficients of a weighted ridge regression with a free intercept.

    With kernel weights and a penalty of 1, this is the `lime` package's fit.
    """
    x, y, w = masks.double(), outputs.double(), weights.double()
    x, y = x - w @ x / w.sum(), y - y[0] - w @ (y - y[0]) / w.sum()
    gram = x.T @ (w[:, None] * x) + penalty * torch.eye(x.shape[1])
    return torch.linalg.lstsq(gram, (x.T @ (w * y))[:, None], driver="gelsd").solution[:, 0]


def weighted_r2(outputs: NDArray[Any], fitted: NDArray[Any], weights: NDArray[Any]) -> float:
    """Return the kernel-weighted R² of fitted values; 1 where the outputs are constant."""
    shifted = outputs - outputs[0]
    total = weights @ (shifted - np.average(shifted, weights=weights)) ** 2
    return float(1 - weights @ (outputs - fitted) ** 2 / total) if total else 1.0


def _on_straighter_scale(masks: Tensor, outputs: Tensor) -> Samples:
    """Return samples of the outputs themselves, or of their log-odds if a line fits those better.

    Nothing says whether `classifier_fn` returns probabilities. The weights aimed at are those of
    the outputs in either case; the scale bears only on how fast they are reached.
    """
    plain = Samples(masks, outputs, False)
    if not 0 <= outputs.min() < outputs.max() <= 1:
        return plain
    # Exact zeros and ones are rounded probabilities: put them just past where rounding starts.
    log_odds = outputs.clamp(1e-9 * float(outputs.max()), 1 - 1e-8).logit()
    equal = torch.ones_like(outputs[1:])
    raw, logistic = (
        fit_linear(masks[1:], y[1:], equal, paired=True).r2 for y in (outputs, log_odds)
    )
    return plain if raw > logistic or not log_odds.std() > 0 else Samples(masks, log_odds, True)
