"""Meeting a guess at the weights, such as a heat map, with what the samples showed."""

import torch
from torch import Tensor

from .conditioning import add_to_diagonal
from .constants import Constants


def meet(
    weights: Tensor, covariance: Tensor, guess: Tensor, constants: Constants
) -> tuple[Tensor, Tensor, float]:
    """Return the (S,) weights and their covariance once a guess is known, and the trust in it.

    The guess g is a measurement of the true weights w in unknown units,

        g = a w + b + η,    η ~ N(0, τ² I)

    a and b come from regressing g on the estimate, and the trust is a over its standard error.
    τ² grows faster than that regression's misfit. A rough guess such as Grad-CAM lacks the same
    detail that the estimate lacks, so taking its error for independent would only blur the weights.
    """
    size = len(weights)
    guess = guess / guess.abs().max().clamp_min(1e-300)
    guess, centred = guess - guess.mean(), weights - weights.mean()
    length = centred.square().sum()
    if size < 3 or not length > 1e-200 or not guess.norm() > 1e-9:
        return weights, covariance, 0.0
    slope = guess @ centred / length
    residuals = guess - slope * centred
    misfit = residuals.square().sum() / (size - 2)
    # Nothing is learned of what all weights have in common, since b takes that.
    cross = slope * (covariance - covariance.mean(1, keepdim=True))
    errors = slope * (cross - cross.mean(0))
    expected = errors.diagonal().mean() + 1e-30
    correlation = (slope**2 * length / guess.square().sum()).clamp_min(1e-6)  # squared
    own = constants.doubt * misfit * (misfit / expected).clamp_min(1)
    own = own / correlation**constants.distrust + 1e-9 * expected
    gain = torch.linalg.solve(add_to_diagonal(errors, own), cross.T).T
    # A guess that fits the estimate better than the truth could was made from the same samples.
    fresh = (misfit / expected).clamp_max(1)
    trust = slope * (length / torch.maximum(misfit, expected)).sqrt()
    return weights + gain @ residuals, covariance - fresh * gain @ cross.T, float(trust.detach())
