"""The default estimator."""

import torch

from baylime_torch.bayes.posterior import Posterior
from baylime_torch.bayes.prior import Prior, Shapes
from baylime_torch.bayes.samples import Geometry, Samples, log_kernel


def fit_proxy(
    samples: Samples,
    kernel_width: float,
    prior: Prior | Shapes | None = None,
    geometry: Geometry | None = None,
) -> Posterior:
    """Return the posterior over the weights that LIME converges to."""
    n, s = samples.masks.shape
    names = prior.names if isinstance(prior, Shapes) else ()
    k = log_kernel(samples.masks.sum(1), s, kernel_width).softmax(0)
    z, y = samples.masks.double(), samples.outputs
    z_mean, y_mean = k @ z, k @ y
    x, y = z - z_mean, y - y_mean
    if samples.outputs.max() == samples.outputs.min():
        zero = torch.zeros(s, s, dtype=torch.float64)
        return Posterior(zero[0], zero, float(y_mean), float("nan"), dict.fromkeys(names, 0.0))
    variance = k @ y**2
    shapes = prior.values if isinstance(prior, Shapes) else x.new_zeros(0, s)
    if isinstance(prior, Prior):
        shapes = prior.mean[None]
    shapes = shapes / shapes.norm(dim=1, keepdim=True).clamp_min(1e-300)
    spread = 2 * variance * (torch.eye(s) / s + shapes.T @ shapes)
    noise = 0.4 * variance * (k @ k)
    covariance = torch.linalg.inv(torch.linalg.inv(spread) + x.T @ (k[:, None] * x) / noise)
    mean = covariance @ (x.T @ (k * y)) / noise
    r2 = 1 - k @ (y - x @ mean) ** 2 / variance * (n + s) / max(n - s, 1)
    reach = torch.linalg.solve(spread, shapes.T).T
    trust = reach @ mean / (reach @ covariance * reach).sum(1).sqrt().clamp_min(1e-300)
    return Posterior(
        mean,
        (covariance + covariance.T) / 2,
        float(y_mean - z_mean @ mean),
        float(r2),
        dict(zip(names, trust.tolist(), strict=False)),
    )
