"""Exact sums over every mask, for so few segments that the samples cover many of them."""

from dataclasses import dataclass, replace

import torch
from scipy.special import stdtrit
from torch import Tensor

from .population import Population
from .samples import Samples


@dataclass(frozen=True, eq=False)
class Census:
    """All 2^S masks, and which of them were sampled.

    Attributes:
        distinct: The samples in their order, with repeats of a mask merged into their mean.
        missing: (U, S) bool, the masks never sampled.
        influence: (2^S, S). The weights are outputs · influence, where the outputs of
            `distinct` come first and those of `missing` follow.
        unseen: The share of the regression's leverage that the missing masks hold.
        covariance: (S, S), of the weights, from a model that answers one mask in several ways.
    """

    distinct: Samples
    missing: Tensor
    influence: Tensor
    unseen: float
    covariance: Tensor

    @classmethod
    def of(cls, samples: Samples, population: Population) -> "Census | None":
        """Return the census, or None if there are far more masks than samples."""
        total, size = samples.masks.shape
        if 2**size > max(1024, 2 * total):
            return None
        places = 2 ** torch.arange(size, device="cpu")
        codes = (samples.masks * places).sum(1)
        firsts = codes.new_full((2**size,), total)
        firsts.scatter_reduce_(0, codes, torch.arange(total, device="cpu"), "amin")
        order = firsts.argsort(stable=True)
        counts = codes.bincount(minlength=2**size)
        seen = order[: int(counts.count_nonzero())]

        # Averaging offsets from the first answer leaves equal answers exactly as they are.
        offsets = samples.scores - samples.scores[firsts[codes]]
        shifts = codes.bincount(offsets, minlength=2**size)[seen] / counts[seen]
        masks = (order[:, None] & places).bool()
        scores = samples.scores[firsts[seen]] + shifts
        distinct = replace(samples.at(firsts[seen]), scores=scores)

        centred = masks.double() - population.shown
        influence = population.weigh(masks)[:, None] * population.solve(centred)
        unseen = float((influence * centred)[len(seen) :].sum()) / size
        noise = _noise(samples, distinct, order.argsort()[codes], order.argsort()[[-1, 0]])
        scaled = influence[: len(seen)] * (noise / counts[seen]).sqrt()[:, None]
        return cls(distinct, masks[len(seen) :], influence, max(unseen, 0.0), scaled.T @ scaled)

    def weights(self, guesses: Tensor) -> Tensor:
        """Return the (S,) weights, given (U,) guesses at the missing masks' outputs."""
        outputs = torch.cat([self.distinct.outputs, guesses])
        return (outputs - outputs.mean()) @ self.influence

    def scatter(self, variance: Tensor) -> Tensor:
        """Return the weights' (S,) variances from errors of this variance in those guesses.

        Masks are missing in pairs, whose errors at worst add up. The guesses also share the errors
        of one fit. As for a survey's total, that divides the variance by the share that was seen.
        """
        seen = len(self.distinct.scores)
        return 2 * variance * self.influence[seen:].square().sum(0) * len(self.influence) / seen


def _noise(samples: Samples, distinct: Samples, places: Tensor, ends: Tensor) -> Tensor:
    """Return the variance of the model's answer to each distinct mask.

    Args:
        samples: All of them.
        distinct: Their means, by mask.
        places: (N,) each sample's position among the distinct ones.
        ends: That of the full mask and of the empty one. They were asked apart from the samples,
            so they show a random model even if no sample repeats.
    """
    count, scores = len(distinct.scores), distinct.scores
    scatter = samples.outputs - distinct.outputs[places]
    noise = scatter @ scatter / max(len(places) - count, 1)
    again = zip(samples.ends, ends.tolist(), strict=False)
    gaps = [float(score - scores[at]) for score, at in again if at < count]
    if len(places) > count + len(gaps) or not gaps:
        return noise
    # So few repeats give Student's t, to which a Gaussian's 95% interval is widened.
    widening = stdtrit(len(gaps), 0.975) / stdtrit(torch.inf, 0.975)
    step = widening * (sum(gap**2 for gap in gaps) / (2 * len(gaps))) ** 0.5
    high, low = (replace(distinct, scores=scores + sign * step).outputs for sign in (1, -1))
    return ((high - low) / 2).square().clamp_min(noise)
