"""Exact sums over every mask, for so few segments that the samples cover many of them."""

from dataclasses import dataclass, replace

import torch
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
        distinct = replace(samples, masks=masks[: len(seen)], scores=scores)

        centred = masks.double() - population.shown
        influence = population.weigh(masks)[:, None] * population.solve(centred)
        unseen = float((influence * centred)[len(seen) :].sum()) / size
        scatter = samples.outputs - distinct.outputs[order.argsort()[codes]]
        noise = scatter @ scatter / max(total - len(seen), 1)
        scaled = influence[: len(seen)] * (noise / counts[seen]).sqrt()[:, None]
        return cls(distinct, masks[len(seen) :], influence, max(unseen, 0.0), scaled.T @ scaled)

    def weights(self, guesses: Tensor) -> Tensor:
        """Return the (S,) weights, given (U,) guesses at the missing masks' outputs."""
        outputs = torch.cat([self.distinct.outputs, guesses])
        return (outputs - outputs.mean()) @ self.influence
