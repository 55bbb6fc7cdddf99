"""The default estimator: learn a proxy of the model, then take the proxy's LIME weights.

A Gaussian process is fitted to the scores, in which a classifier is far closer to linear than
in probability. Its weights cost no model call. Samples that it was not fitted to correct them,
so that they converge to LIME's whatever the process gets wrong. docs/estimator.md has the
method and its measured accuracy.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .census import Census
from .conditioning import add_to_diagonal, conditioned
from .link import Link
from .population import Population
from .posterior import Posterior
from .prior import Prior, Shapes
from .process import Process, fit_process
from .regression import Regression
from .samples import Geometry, Samples

_FEWEST_FREE_PAIRS = 256
_ROUNDING = 1e-9  # The arithmetic's own error, relative to the largest weight.
_MOST_FREE_WORK = 2**30  # Free pairs × fitted masks × segments.

# These set the covariance, for 95% coverage on recorded and planted models.
_SEEN_NOISE = 0.53
_EXPECTED_NOISE = 0.17
_PRIOR_SCALE = 0.45
_PRIOR_CONTRAST = 0.35
_SCARCE_NOISE = 0.6
_SCARCE_PRIOR = 0.7
_DISSENT = 0.1
_TOLERATED = 2.5
_EXCESS = 0.5
_CHANCE = 0.15
_FEW_SEGMENTS = 8
_SCARCE_SCALE = 0.16
_SCALE_ERROR = 0.2
# Intervals must reach the errors' heavy tails, so a typical squared error is only this share
# of the covariance.
_TYPICAL_ERROR = 0.6


@dataclass(frozen=True, eq=False)
class _Estimate:
    """Weights (S,) and their covariance (S, S)."""

    weights: Tensor
    covariance: Tensor


@dataclass(frozen=True, eq=False)
class _Integral:
    """What the free masks show of the process.

    Attributes:
        weights: (S,) its LIME weights.
        variances: (S,) of those, from the choice of free masks.
        gain: The mean squared slope of the output against the standardised score.
        rarity: 0 if that slope is the same at every mask, and large if a few masks hold it all.
    """

    weights: Tensor
    variances: Tensor
    gain: Tensor
    rarity: Tensor


def fit_proxy(
    samples: Samples,
    kernel_width: float,
    prior: Prior | Shapes | None = None,
    geometry: Geometry | None = None,
) -> Posterior:
    """Return the posterior over the weights that LIME converges to.

    Args:
        samples: Uniform masks, paired or not, and their scores.
        kernel_width: The width of LIME's kernel.
        prior: Guesses at the weights. The scale of each is learned, that of a Prior's mean too.
        geometry: Lets neighbouring segments share evidence and interact.
    """
    size = samples.masks.shape[1]
    names, shapes = _shapes(prior, size)
    population = Population.of(size, kernel_width)
    census = Census.of(samples, population)
    samples = census.distinct if census else samples
    regression = Regression.of(samples, population)
    outputs = samples.outputs
    unseen = census.unseen if census else 1.0

    if outputs.min() == outputs.max():
        estimate = _Estimate(outputs.new_zeros(size), outputs.new_zeros(size, size))
        trust = [0.0] * len(names)
    else:
        link, scores = Link.standardise(samples)
        fitted = slice(_fitted_count(regression))
        process = fit_process(
            samples.masks[fitted], scores[fitted], regression.paired, shapes, geometry
        )
        integral = _integrate(process, link, regression, census)
        estimate = _corrected(integral, process, link, scores, outputs, regression, unseen)
        estimate = _hedged(estimate, outputs, regression)
        trust = process.trust[: len(names)].tolist()

    # Residuals say nothing about masks unlike every sample. As the effective samples run out,
    # a weight may thus be anything on the scale of the output.
    reach = 0.25 if samples.sigmoid else 4 * outputs.var(correction=0)
    covariance = add_to_diagonal(estimate.covariance, reach * math.exp(-regression.effective))
    if census:
        covariance = unseen * covariance + census.covariance
    add_to_diagonal(covariance, (_ROUNDING * estimate.weights.abs().max()) ** 2)
    residuals = outputs - regression.predict(estimate.weights)
    return Posterior(
        mean=estimate.weights,
        covariance=(covariance + covariance.T) / 2,
        intercept=float(regression.kernel @ residuals),
        r2=_held_out_r2(outputs, residuals, covariance, regression),
        trust=dict(zip(names, trust, strict=True)),
    )


def _shapes(prior: Prior | Shapes | None, size: int) -> tuple[tuple[str, ...], Tensor]:
    """Return the names under which trust is reported, and the (K, S) shapes."""
    if prior is None:
        return (), torch.zeros(0, size, dtype=torch.float64, device="cpu")
    names, values = (
        (prior.names, prior.values) if isinstance(prior, Shapes) else ((), prior.mean[None])
    )
    if values.shape[1] != size:
        raise ValueError(
            f"The prior has {values.shape[1]} values but the image has {size} segments. "
            f"Give one value per segment."
        )
    return names, values


def _fitted_count(regression: Regression) -> int:
    """Return how many samples the process is fitted to: whole blocks, at a cubic cost."""
    total, size = regression.masks.shape
    limit = min(max(1024, 8 << (size - 1).bit_length()), 4096)
    return min(limit, total - total % 2 if regression.paired else total)


def _integrate(
    process: Process, link: Link, regression: Regression, census: Census | None
) -> _Integral:
    """Return the process's weights, from masks that cost no model call."""
    wanted = min(len(regression.masks) // 4, _MOST_FREE_WORK // process.x.numel())
    n_pairs = _FEWEST_FREE_PAIRS * max(1, wanted // _FEWEST_FREE_PAIRS)
    masks = regression.population.draw(n_pairs, seed=0)
    scores, flipped_scores = process.predict_flips(masks)
    outputs = link.output(scores, process.variance)
    flipped = link.output(flipped_scores, process.variance)
    if census:
        weights = census.weights(link.output(process.predict(census.missing), process.variance))
        variances = torch.zeros_like(weights)
    else:
        weights, variances = regression.population.weights_from_flips(masks, outputs, flipped)

    moves = (outputs[:, None] - flipped).square().sum(1) + 1e-150
    gain = moves.sum() / ((scores[:, None] - flipped_scores).square().sum() + 1e-30)
    return _Integral(weights, variances, gain, (moves / moves.mean()).var() * link.sigmoid)


def _corrected(
    integral: _Integral,
    process: Process,
    link: Link,
    scores: Tensor,
    outputs: Tensor,
    regression: Regression,
    unseen: float,
) -> _Estimate:
    """Correct the process's weights with the samples it was not fitted to; add their covariance.

    The covariance is that of a linear regression with the process's prior on main effects and
    the noise of its held-out residuals, both in the output's units, plus the errors which that
    leaves out: of the integral, of a prior that the residuals dispute, of chance and of scale.
    """
    total, size = regression.masks.shape
    n_fitted = len(process.residuals)
    later_scores = process.predict(regression.masks[n_fitted:])
    held_out = torch.cat([scores[:n_fitted] - process.residuals, later_scores])
    residuals = regression.centred(outputs - link.output(held_out, process.variance))
    inverse = regression.inverse(padding=size)
    dissent = inverse @ regression.moments(
        residuals * (torch.arange(total, device="cpu") < n_fitted)
    )

    # The residuals seen miss the rare masks that move a saturated output; those expected do not.
    seen_noise = regression.noise(residuals)
    expected_noise = integral.gain * regression.noise(scores - held_out)
    noise = _SEEN_NOISE * seen_noise + _EXPECTED_NOISE * expected_noise
    # The prior was chosen from these same samples, which flatters it more the fewer they are.
    scarcity = min(size / total, 4)
    noise = noise * (1 + scarcity) ** _SCARCE_NOISE
    prior = (1 + _SCARCE_PRIOR * scarcity**2) * _prior_covariance(process, integral.gain)
    covariance = conditioned(prior, regression.root, noise + 1e-12 * prior.trace())

    # Dissent beyond its own noise is an effect that the prior ruled out, such as distant
    # segments acting together. It is put back, and it casts doubt on the weight.
    errors = seen_noise * inverse.diagonal() + 1e-300
    excess = dissent * (1 - _TOLERATED * errors / (dissent**2 + 1e-300)).clamp_min(0)
    weights = integral.weights + unseen * excess
    add_to_diagonal(covariance, _EXCESS * dissent * excess)
    if n_fitted < total:
        weights = weights + unseen * (inverse @ regression.moments(residuals) - dissent)
        covariance = covariance.lerp(seen_noise * inverse, 1 - n_fitted / total)

    # Where few masks carry the weights, an error in their scores scales all weights at once.
    level_error = process.variance * link.scale**2 / max(regression.effective, 1)
    scale_error = _SCALE_ERROR * (integral.rarity * level_error).tanh()
    # So does the shrinkage that scarce samples call for.
    scale_error = scale_error + _SCARCE_SCALE * min(scarcity / 0.8, 1) ** 5
    covariance = covariance + scale_error * weights.outer(weights)
    # A weight within a few standard errors of zero may owe its size, and its prior, to chance.
    chance = _CHANCE * weights**2 * (-(weights**2) / errors / 8).exp() * (n_fitted / total)
    add_to_diagonal(covariance, integral.variances + _DISSENT * dissent**2 + chance)
    # The terms above hold on average over many segments; among a few, errors do not average out.
    return _Estimate(weights, covariance * (1 + (_FEW_SEGMENTS / max(size, 6)) ** 2))


def _prior_covariance(process: Process, gain: Tensor) -> Tensor:
    """Return the process's prior on main effects as one on the weights, (S, S).

    Its large variances are stretched, since important segments also interact the most.
    """
    linear = process.kernel.linear
    stretch = (linear.diagonal() / linear.diagonal().mean()) ** _PRIOR_CONTRAST
    # A weight is the effect of a whole step from x = −1 to 1, hence the 4.
    return 4 * gain * _PRIOR_SCALE * stretch[:, None] * linear * stretch


def _hedged(proxy: _Estimate, outputs: Tensor, regression: Regression) -> _Estimate:
    """Move to plain least squares where that is the surer, as on an output that is linear."""
    size = len(proxy.weights)
    independent = regression.effective / (1 + regression.paired)
    spare = 1 - (size + 2) / max(independent, 1)
    if spare <= 0:
        return proxy
    inverse = regression.inverse(padding=1e-9)
    weights = inverse @ regression.moments(outputs)
    covariance = regression.noise(outputs - regression.predict(weights)) / spare**2 * inverse
    # The two errors overlap, so the share is far steeper than inverse-variance weighting.
    share = 1 / (1 + (covariance.trace() / proxy.covariance.trace()) ** 4)
    return _Estimate(proxy.weights.lerp(weights, share), proxy.covariance.lerp(covariance, share))


def _held_out_r2(
    outputs: Tensor, residuals: Tensor, covariance: Tensor, regression: Regression
) -> float:
    """Return the linear surrogate's R² on new masks: in-sample error plus Mallows' 2 tr(HΣ)."""
    variance = regression.variance(outputs)
    if regression.effective < 3 or outputs.min() == outputs.max() or variance == 0:
        return math.nan
    optimism = 2 * _TYPICAL_ERROR * (regression.gram * covariance).sum()
    return float(1 - (regression.variance(residuals) + optimism) / variance)
