"""Choosing and running an estimator."""

import torch

from ..base.devices import CPU
from .linear import fit_linear
from .posterior import Posterior
from .prior import Prior, Shapes
from .proxy import fit_proxy
from .samples import Geometry, Samples, kernel_weights


def choose_estimator(requested: str, prior: object) -> str:
    """Return "proxy" or "linear". Only the linear estimator has a λ and an α to be given."""
    needs_linear = isinstance(prior, Prior) and prior.gives_precision
    if requested == "proxy" and needs_linear:
        raise ValueError(
            "A Prior with a given precision needs estimator='linear'. Leave estimator out, "
            "or give the Prior a mean alone."
        )
    return "linear" if needs_linear or requested == "linear" else "proxy"


def estimate(
    estimator: str,
    samples: Samples,
    kernel_width: float,
    prior: Prior | Shapes | None,
    geometry: Geometry | None,
    device: torch.device = CPU,
) -> Posterior:
    """Return the posterior over the segments' weights by the named estimator, on the CPU.

    The default estimator does its heavy algebra on `device`.
    """
    if estimator == "proxy":
        return fit_proxy(samples, kernel_width, prior, geometry, device)
    weights = kernel_weights(samples.masks, kernel_width)
    return fit_linear(samples.masks, samples.outputs, weights, prior, paired=samples.paired)
