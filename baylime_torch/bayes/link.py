"""The way back from a predicted score to the expected output."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_MOST_STEPS = 100


def fit_link(predicted: Tensor, scores: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the map from predicted log-odds to the expected probability, sigmoid(a f + b).

    A prediction is unsure, so the expectation is flatter than the sigmoid itself. a and b are
    the logistic regression of the probabilities on (N,) held-out predictions (Platt scaling).
    It starts from, and has one sample's worth of pull towards, what Gaussian errors of variance v
    would give: a = 1 / √(1 + π v / 8).
    """
    outputs, centre = scores.sigmoid(), predicted.mean()
    slope = (1 + math.pi / 8 * (scores - predicted).square().mean()).rsqrt()
    x = torch.stack([predicted - centre, torch.ones_like(predicted)], 1)
    pull = outputs.mean() * (-scores).sigmoid().mean() + 1e-300
    pull = pull * torch.tensor([1, 1e-6], dtype=x.dtype).diag()
    theta = start = torch.stack([slope, slope * centre])
    for _ in range(_MOST_STEPS):
        fitted = (x @ theta).sigmoid()
        curvature = x.T @ (x * (fitted * (1 - fitted))[:, None]) + pull
        step = torch.linalg.solve(curvature, x.T @ (outputs - fitted) - pull @ (theta - start))
        # Newton's step, damped so that the loss always falls.
        reach = (x @ step).abs().max()
        if not reach > 1e-7:
            break
        theta = theta + step * (reach.log1p() / reach)
    return lambda values: (theta[0] * (values - centre) + theta[1]).sigmoid()
