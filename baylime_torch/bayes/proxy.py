"""The default estimator: learn a proxy of the model, then take the proxy's LIME weights.

A Gaussian process is fitted to the scores, cell by cell where a network's cells were read. Its
weights cost no model call. Its errors on samples that it was not fitted to correct those weights,
so that they converge to LIME's whatever the process gets wrong, and give the intervals.
docs/estimator.md has the method and its measured accuracy.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import torch
from torch import Tensor

from ..base.devices import CPU, on_cpu
from .census import Census
from .conditioning import add_to_diagonal, conditioned
from .constants import FITTED, Constants
from .guesses import meet
from .link import fit_link
from .population import Population
from .posterior import Posterior
from .prior import Prior, Shapes
from .process import fit_process
from .regression import Regression
from .samples import LEAST_SHARE, Geometry, Samples, most_fitted

_FEWEST_FREE_PAIRS = 256
_MOST_FREE_WORK = 2**31  # free pairs × cells × fitted masks × segments
_ROUNDING = 1e-9  # the arithmetic's own error, relative to the largest weight
# An event that no sample showed may have an expected count of up to −ln 0.05 (the rule of three).
# A 95% interval reaches that far if it has the variance of so many events.
_UNSEEN = (math.log(0.05) / NormalDist().inv_cdf(0.975)) ** 2


@dataclass(frozen=True, eq=False)
class Proxy:
    """What the process says, in the output's units.

    Attributes:
        weights: (S,) its LIME weights.
        variances: (S,) of those, from the choice of free masks, or from guessing a census's gaps.
        fitted: How many samples it was fitted to.
        residuals: (N + E,) the samples' outputs, then the ends', less held-out predictions.
        score_residuals: (N + E,) the same for the scores.
        unsure: (S,) the variances of its main effects, over that of a held-out residual.
    """

    weights: Tensor
    variances: Tensor
    fitted: int
    residuals: Tensor
    score_residuals: Tensor
    unsure: Tensor


@on_cpu()
def fit_proxy(
    samples: Samples,
    kernel_width: float,
    prior: Prior | Shapes | None = None,
    geometry: Geometry | None = None,
    device: torch.device = CPU,
    constants: Constants = FITTED,
) -> Posterior:
    """Return the posterior over the weights that LIME converges to.

    Args:
        samples: Uniform masks, paired or not, and their scores.
        kernel_width: The width of LIME's kernel.
        prior: Guesses at the weights. The scale of each is learned, that of a Prior's mean too.
        geometry: Lets neighbouring segments share evidence and interact. Cells need it.
        device: Where the heavy algebra runs.
        constants: Others than the fitted ones, for fitting them.
    """
    size = samples.masks.shape[1]
    names, shapes = _shapes(prior, size)
    population = Population.of(size, kernel_width)
    census = Census.of(samples, population)
    samples = census.distinct if census else samples
    regression = Regression.of(samples.masks, samples.paired, population)
    outputs, unseen = samples.outputs, census.unseen if census else 1.0

    proxy = learn(samples, population, census, geometry, device, constants)
    decisive = _decisive(samples.scores)
    weights, covariance = _corrected(proxy, regression, unseen, decisive, constants)
    # Under a rule, a mask that no sample is like may move the output over its whole range.
    known = torch.cat([outputs, samples.end_outputs])
    event = _event(proxy.residuals, proxy.score_residuals)
    event = event.clamp_min(decisive * (known.max() - known.min()) ** 2)
    covariance = unseen * (covariance + _unseen(event, regression)) + proxy.variances.diag()
    plain = _least_squares(samples, regression)
    if plain and plain[1].trace() < covariance.trace():  # as on an output that is linear
        weights, covariance = plain
    if outputs.min() == outputs.max():  # what is left is rounding
        weights = torch.zeros_like(weights)

    # Residuals say nothing about masks unlike every sample. As the effective samples run out,
    # a weight may thus be anything on the scale of the output.
    reach = 0.25 if samples.sigmoid else 4 * outputs.var(correction=0)
    covariance = add_to_diagonal(covariance, unseen * reach * math.exp(-regression.effective))
    if census:
        covariance = covariance + census.covariance
    trust = []
    for shape in shapes:
        weights, covariance, score = meet(weights, covariance, shape, constants)
        trust.append(score)
    covariance = add_to_diagonal(covariance.clone(), (_ROUNDING * weights.abs().max()) ** 2)
    residuals = outputs - regression.predict(weights)
    return Posterior(
        mean=weights,
        covariance=(covariance + covariance.T) / 2,
        intercept=float((regression.kernel @ residuals).detach()),
        r2=_held_out_r2(outputs, residuals.detach(), covariance.detach(), regression),
        trust=dict(zip(names, trust, strict=False)),
    )


def learn(
    samples: Samples,
    population: Population,
    census: Census | None,
    geometry: Geometry | None,
    device: torch.device,
    constants: Constants,
) -> Proxy:
    """Fit the process to the first samples, and ask it about masks that cost no model call."""
    total, size = samples.masks.shape
    limit = min(most_fitted(size, samples.cells is not None), total)
    if samples.rivals and not samples.cells:
        rounded = samples.rivals.shares.min() <= LEAST_SHARE  # to zero, which hides their logits
        samples = replace(samples, rivals=None) if rounded or samples.detailed < limit else samples
    count = min(limit, samples.detailed)
    fitted = samples.first(count - count % 2 if samples.paired and count > 1 else count)
    process = fit_process(fitted, geometry, device, constants)

    wanted = min(total // 4, _MOST_FREE_WORK // (len(process.rising) * size))
    pairs = _FEWEST_FREE_PAIRS * max(1, wanted // _FEWEST_FREE_PAIRS)
    free = population.draw(min(pairs, 8 * total), seed=0)  # more would not help so few samples
    ends = torch.tensor([[True], [False]]).expand(2, size)[: len(samples.ends)]
    asked = [samples.masks[len(fitted.scores) :], ends, *([census.missing] if census else [])]
    held_out, unsure, others, flips = process.survey(torch.cat(asked), free)
    scores = torch.cat([samples.scores, samples.scores.new_tensor(samples.ends)])
    predicted = torch.cat([held_out, others])
    predicted, missing = predicted[: len(scores)], predicted[len(scores) :]

    outputs = scores.sigmoid() if samples.sigmoid else scores
    link = fit_link(predicted[:total], samples.scores) if samples.sigmoid else torch.nn.Identity()
    at_free = link(flips)
    if census:
        weights = census.weights(link(missing))
        variances = census.scatter((outputs - link(predicted))[:total].square().mean())
    else:
        weights, variances = population.weights_from_flips(free, at_free[:, 0], at_free[:, 1:])
    residuals = outputs - link(predicted), scores - predicted
    return Proxy(weights, variances, len(fitted.scores), *residuals, unsure)


def _corrected(
    proxy: Proxy, regression: Regression, unseen: float, decisive: float, constants: Constants
) -> tuple[Tensor, Tensor]:
    """Return the proxy's weights as its residuals correct them, and their covariance."""
    total, size = regression.masks.shape
    residuals, precision = proxy.residuals[:total], regression.population.precision()
    # A weight is a whole step from x = −1 to 1, and the precision holds that factor of 4.
    noise = (regression.kernel * regression.centred(residuals)).square().sum()
    variances = noise * total / (1 + regression.paired) * proxy.unsure
    # Large weights are the least sure: they interact the most, and the link's error scales them.
    shares = proxy.weights.square() / (proxy.weights.square().sum() + 1e-300)
    variances = constants.spread * (variances + constants.scale * variances.sum() * shares)
    deviations = (variances + 1e-300).sqrt()
    covariance = deviations[:, None] * precision * deviations

    # A regression of the residuals that stands out of its noise shows an effect that the prior
    # ruled out. The threshold is the largest of S Gaussians' squares (Donoho and Johnstone).
    inverse, seen = regression.inverse(padding=size), regression.noise(residuals)
    dissent = inverse @ regression.moments(residuals)
    # The prior was not made for a model that decides by rule, so there all of it counts.
    chance = 2 * math.log(size + 1) * (1 - decisive) * seen * inverse.diagonal()
    excess = dissent * (1 - chance / (dissent.square() + 1e-300)).clamp_min(0)
    weights = proxy.weights + unseen * excess
    covariance = add_to_diagonal(covariance + decisive * seen * precision, dissent * excess)

    if total - proxy.fitted > size:
        # Later samples are an unbiased measurement of what is still wrong.
        later = regression.after(proxy.fitted)
        left = residuals[proxy.fitted :] - later.predict(unseen * excess)
        noise = seen * total / len(left) + 1e-12 * covariance.trace() + 1e-300
        covariance = conditioned(covariance, later.root, noise)
        weights = weights + unseen * covariance @ later.moments(left) / noise
    return weights, covariance


def _decisive(scores: Tensor) -> float:
    """Return 1 for scores that take two values, and 0 for any as evenly spread as uniform ones.

    Sarle's coefficient (skewness² + 1) / kurtosis is 1 and 5/9 for those, and 1/3 for a Gaussian.
    """
    if scores.min() == scores.max():
        return 0.0
    standard = (scores - scores.mean()) / (scores.max() - scores.min())
    standard = standard / standard.square().mean().sqrt()
    coefficient = float((standard.pow(3).mean().square() + 1) / standard.pow(4).mean())
    return min(max(9 * coefficient - 5, 0) / 4, 1)


def _event(residuals: Tensor, score_residuals: Tensor) -> Tensor:
    """Return the squared residual of the masks that a fit fails on.

    Each counts by its share of the scores' squared errors. So this is the size of a rare event
    where such events make up those errors, and that of any residual where they are even.
    """
    errors = score_residuals.square()
    return residuals.square() @ errors / (errors.sum() + 1e-300)


def _unseen(event: Tensor, regression: Regression) -> Tensor:
    """Return the covariance from the events of this squared size that the samples may lack."""
    return _UNSEEN * event / max(regression.effective, 1) ** 2 * regression.population.precision()


def _least_squares(samples: Samples, regression: Regression) -> tuple[Tensor, Tensor] | None:
    """Return the plain regression's weights and covariance, if there are samples enough."""
    independent = regression.effective / (1 + regression.paired)
    spare = 1 - (regression.population.size + 2) / max(independent, 1)
    if spare <= 0:
        return None
    inverse = regression.inverse(padding=1e-9)
    weights = inverse @ regression.moments(samples.outputs)
    residuals = samples.outputs - regression.predict(weights)
    ends = samples.end_outputs - torch.stack([weights.sum(), 0 * weights[0]])[: len(samples.ends)]
    errors = torch.cat([residuals, ends]) - regression.kernel @ residuals
    covariance = regression.noise(residuals) / spare**2 * inverse
    return weights, covariance + _unseen(_event(errors, errors), regression)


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


def _held_out_r2(
    outputs: Tensor, residuals: Tensor, covariance: Tensor, regression: Regression
) -> float:
    """Return the linear surrogate's R² on new masks: in-sample error plus Mallows' 2 tr(HΣ)."""
    variance = regression.variance(outputs)
    if regression.effective < 3 or outputs.min() == outputs.max() or variance == 0:
        return math.nan
    optimism = 2 * (regression.gram * covariance).sum()
    return float(1 - (regression.variance(residuals) + optimism) / variance)
