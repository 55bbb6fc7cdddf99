"""Priors that overrule the samples, to show how far an answer rests on its prior."""

import math

import torch
from torch import Tensor

from .prior import Prior, Shapes


def forced(prior: Prior | Shapes | None, weights: Tensor, variance: float) -> Prior | None:
    """Return a prior with this variance; None for a constant output, which nothing can pull on.

    Its mean is `prior`'s. Heat maps have no units, so they are fitted to the weights.
    """
    if not 1e-290 < variance < math.inf:
        return None
    if isinstance(prior, Prior):
        return Prior(prior.mean, 1 / variance, prior.noise_precision)
    if prior is None:
        return Prior(torch.zeros_like(weights), 1 / variance)
    rows = torch.cat([prior.values, torch.ones_like(weights)[None]])
    basis = torch.nn.functional.normalize(rows, dim=1, eps=1e-300).T
    return Prior(basis @ (torch.linalg.pinv(basis, rtol=1e-9) @ weights), 1 / variance)
