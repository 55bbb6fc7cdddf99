"""Reading any explainer's output as one weight per feature."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..image.arrays import as_tensor
from ..image.frame import Frame, carried
from ..image.segments import Segments
from ..priors.maps import segment_sums
from ..results.explanation import Explanation
from ..results.weights import Weighted

# An Explanation, a vector with a weight per segment, or a heat map of any resolution.
Attribution = Any
# An integer label map, or an Explanation whose segments are meant.
Partition = Any


def partition_of(segments: Partition, *attributions: Attribution) -> Segments | None:
    """Return the given segments, or else those of the first `Explanation`, if there is one."""
    if segments is None:
        segments = next((a for a in attributions if isinstance(a, Explanation)), None)
    if isinstance(segments, Explanation):
        return segments.partition
    if segments is None or isinstance(segments, Segments):
        return segments
    if np.ndim(segments) < 2 or as_tensor(segments).double().frac().any():
        raise ValueError("segments must be a map of whole numbers, or an Explanation.")
    return Segments.from_labels(as_tensor(segments))


def weights_of(
    attribution: Attribution, segments: Segments | None = None, frame: Frame | None = None
) -> Tensor:
    """Return float64 weights: (S,) for segments, or else one for each pixel of the map.

    A heat map is summed over each segment. One that is already constant on every segment, as
    Captum's Lime and `Explanation.heatmap` return, holds the weights themselves.
    """
    if isinstance(attribution, Explanation) and segments:
        moved = carried(spread := attribution.as_prior(), attribution.frame, frame)
        if moved is not spread or not attribution.partition.index.equal(segments.index):
            return segment_sums(moved, segments)
    if isinstance(attribution, Weighted):
        attribution = attribution.weights
    values = as_tensor(attribution).double()
    if not values.numel() or not values.isfinite().all():
        raise ValueError("The attribution is empty or holds NaN or infinity. Give finite numbers.")
    if segments is None:
        return _without_channels(values).flatten()
    if sum(n > 1 for n in values.shape) <= 1 and values.numel() != segments.index.numel():
        if values.numel() != len(segments):
            raise ValueError(
                f"There are {values.numel()} weights but {len(segments)} segments. Give the label "
                "map that they belong to as segments=."
            )
        return values.flatten()
    painted = _painted(values, segments)
    return segment_sums(values, segments, frame) if painted is None else painted


def _without_channels(values: Tensor) -> Tensor:
    """Add up a map's first or last axis, if it is short enough to hold colours."""
    values = values.squeeze()
    if values.ndim > 2 and min(values.shape[0], values.shape[-1]) <= 4:
        return values.sum(0 if len(values) <= 4 else -1)
    return values


def _painted(values: Tensor, segments: Segments) -> Tensor | None:
    """Return each segment's value, if every channel of the map repeats it over the segment."""
    index = segments.index
    if values.shape[-index.ndim :] != index.shape:
        return None
    channels, inside = values.reshape(-1, *index.shape), index >= 0
    weights = values.new_zeros(len(segments))
    weights[index[inside]] = channels[0][inside]
    return weights if ((channels == segments.paint(weights)) | ~inside).all() else None


def ranking(weights: Tensor) -> Tensor:
    """Return each feature's place, from 0 for the most positive weight.

    Ties fall in a fixed shuffled order, since labels run across the image and would favour its top.
    """
    shuffle = torch.from_numpy(np.random.default_rng(0).permutation(len(weights)))
    return shuffle[weights[shuffle].argsort(descending=True, stable=True)].argsort()
