"""The data that an estimator is given."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

LEAST_SHARE = -60.0  # of a rival, as a logarithm; it stands for any that is smaller


@dataclass(frozen=True, eq=False)
class Rivals:
    """Which classes the target competes with, under each of the first n masks.

    Channel k is the target's log-odds against rival k, which is the score less `shares[:, k]`.

    Attributes:
        classes: (K − 1,) the rivals that have a channel. The last channel is all the others.
        shares: (n, K) float16: the log of each channel's share of what the target leaves.
    """

    classes: Tensor
    shares: Tensor


@dataclass(frozen=True, eq=False)
class Cells:
    """What each cell of a network's last map adds to each channel, under the first n masks.

    Attributes:
        grid: The cells' (h, w) or (d, h, w), C in all.
        directions: (K, D) float16: how a cell's D features move each channel.
        unit: What the products of features and directions were divided by.
        values: (n, C, K) float16. They are known up to one factor, which the fit finds.
    """

    grid: tuple[int, ...]
    directions: Tensor
    unit: float
    values: Tensor


@dataclass(frozen=True, eq=False)
class Samples:
    """Masks and the model's answer to each, on the CPU.

    Attributes:
        masks: (N, S) bool, true where a segment is shown.
        scores: (N,) float64: the target's log-odds, or a regression model's value.
        sigmoid: Whether the explained output is sigmoid(scores) and not the scores themselves.
        ends: The scores with every segment shown and then with none, as far as they are known.
        rivals: Without them, the score is the only channel.
        cells: Without them, the whole image is the only cell.
    """

    masks: Tensor
    scores: Tensor
    sigmoid: bool
    ends: tuple[float, ...] = ()
    rivals: Rivals | None = None
    cells: Cells | None = None

    @property
    def outputs(self) -> Tensor:
        """(N,) values of the explained output."""
        return self.scores.sigmoid() if self.sigmoid else self.scores

    @property
    def end_outputs(self) -> Tensor:
        """The same for the ends."""
        return replace(self, scores=self.scores.new_tensor(self.ends)).outputs

    @property
    def paired(self) -> bool:
        """Whether each odd row is the complement of the row before it."""
        second = self.masks[1::2]
        return len(second) > 0 and bool((self.masks[::2][: len(second)] ^ second).all())

    @property
    def detailed(self) -> int:
        """For how many masks, from the first, everything is known."""
        if self.cells:
            return len(self.cells.values)
        return len(self.rivals.shares if self.rivals else self.scores)

    def first(self, count: int) -> "Samples":
        """Return the first `count` samples."""
        return self.at(torch.arange(min(count, len(self.scores)), device="cpu"))

    def at(self, rows: Tensor) -> "Samples":
        """Return the samples at ascending positions."""
        rivals, cells, early = self.rivals, self.cells, rows[rows < self.detailed]
        return replace(
            self,
            masks=self.masks[rows],
            scores=self.scores[rows],
            rivals=rivals and replace(rivals, shares=rivals.shares[early]),
            cells=cells and replace(cells, values=cells.values[early]),
        )

    def extended(self, masks: Tensor, scores: Tensor) -> "Samples":
        """Return these samples followed by new ones, of which only the scores are known."""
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
        overlaps: (C, S) how much of each segment lies in each cell, if cells were read.
    """

    centres: Tensor
    areas: Tensor
    overlaps: Tensor | None = None


def most_fitted(size: int, cells: bool) -> int:
    """Return how many samples of S segments a process is fitted to, at a cubic cost.

    It needs several a segment, and later samples only correct it.
    """
    wanted = 8 << (size - 1).bit_length()
    return min(max(512, wanted), 1024) if cells else min(max(1024, wanted), 4096)


def log_kernel(shown: Tensor, n_segments: int, width: float) -> Tensor:
    """Return the log of LIME's kernel for masks that show `shown` of S segments.

    log weight = −D² / 2w²,    D = 1 − √(shown / S)
    """
    distance = 1 - (shown.double() / n_segments).sqrt()
    return -0.5 * (distance / width) ** 2


def kernel_weights(masks: Tensor, width: float) -> Tensor:
    """Return the (N,) raw kernel weights of (N, S) masks: 1 for the whole image."""
    return log_kernel(masks.sum(1), masks.shape[1], width).exp()
