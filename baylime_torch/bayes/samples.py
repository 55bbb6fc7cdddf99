"""The data that an estimator is given."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Samples:
    """Masks and the model's answer to each, on the CPU.

    Attributes:
        masks: (N, S) bool, true where a segment is shown.
        scores: (N,) float64: the target's log-odds, or a regression model's value.
        sigmoid: Whether the explained output is sigmoid(scores) and not the scores themselves.
    """

    masks: Tensor
    scores: Tensor
    sigmoid: bool

    @property
    def outputs(self) -> Tensor:
        """(N,) values of the explained output."""
        return self.scores.sigmoid() if self.sigmoid else self.scores

    @property
    def paired(self) -> bool:
        """Whether each odd row is the complement of the row before it."""
        second = self.masks[1::2]
        return len(second) > 0 and bool((self.masks[::2][: len(second)] ^ second).all())

    def first(self, count: int) -> "Samples":
        """Return the first `count` samples."""
        return replace(self, masks=self.masks[:count], scores=self.scores[:count])

    def extended(self, masks: Tensor, scores: Tensor) -> "Samples":
        """Return these samples followed by new ones."""
        return replace(
            self, masks=torch.cat([self.masks, masks]), scores=torch.cat([self.scores, scores])
        )


@dataclass(frozen=True, eq=False)
class Geometry:
    """Where the segments lie.

    Attributes:
        centres: (S, D) float64 centroids, as fractions of the longest side. D is 1 for words,
            2 for images and 3 for volumes.
        areas: (S,) float64 shares of the segmented area, summing to 1.
    """

    centres: Tensor
    areas: Tensor


def log_kernel(shown: Tensor, n_segments: int, width: float) -> Tensor:
    """Return the log of LIME's kernel for masks that show `shown` of S segments.

    log weight = −D² / 2w²,    D = 1 − √(shown / S)
    """
    distance = 1 - (shown.double() / n_segments).sqrt()
    return -0.5 * (distance / width) ** 2


def kernel_weights(masks: Tensor, width: float) -> Tensor:
    """Return the (N,) raw kernel weights of (N, S) masks: 1 for the whole image."""
    return log_kernel(masks.sum(1), masks.shape[1], width).exp()
