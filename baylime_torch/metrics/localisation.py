"""Whether an explanation points at a region that is known to matter."""

import math
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from scipy import ndimage
from torch import Tensor

from ..base.devices import on_cpu
from ..image.arrays import as_tensor
from ..image.segments import Segments
from .attribution import Attribution, Partition, partition_of, weights_of


class Localisation(NamedTuple):
    """How well the chosen pixels match the region.

    Attributes:
        iou: Their intersection over their union. Higher is better.
        distance: The mean distance in pixels from a chosen pixel to the region. Lower is better.
    """

    iou: float
    distance: float


@on_cpu()
def localisation(
    attribution: Attribution, region: Tensor | ArrayLike, *, segments: Partition = None
) -> Localisation:
    """Take the most positive segments until they are as large as the region, and compare the two.

    Segments that tie with the last one are taken too. An all-zero attribution scores NaN.

    Args:
        attribution: An `Explanation`, a weight per segment, or a heat map.
        region: A boolean map of the model's input size.
        segments: A label map, or an `Explanation` to take it from. Without any, each pixel of
            a heat map is a segment.
    """
    inside = as_tensor(region) != 0
    if inside.ndim < 2 or not inside.any():
        raise ValueError("The region is empty or flat. Give a map that is true where it lies.")
    partition = partition_of(segments, attribution)
    if partition is None:
        pixels = torch.arange(inside.numel())
        partition = Segments(pixels.view(inside.shape), pixels)
    if partition.index.shape != inside.shape:
        raise ValueError(
            f"The region has shape {tuple(inside.shape)} but the segments have "
            f"{tuple(partition.index.shape)}. Resize and crop it as the image was."
        )
    weights = weights_of(attribution, partition)
    if not weights.any():
        return Localisation(math.nan, math.nan)
    order = weights.argsort(descending=True)
    too_few = int((partition.areas[order].cumsum(0) < inside.sum()).sum())
    chosen = partition.paint(weights >= weights[order[min(too_few, len(order) - 1)]])
    distances = ndimage.distance_transform_edt(~inside.numpy())
    iou = int((chosen & inside).sum()) / int((chosen | inside).sum())
    return Localisation(iou, float(distances[chosen.numpy()].mean()))
