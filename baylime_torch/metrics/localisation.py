"""Whether an explanation points at a region that is known to matter."""

import math
from typing import NamedTuple

import torch
from scipy import ndimage

from ..base.devices import on_cpu
from ..image.maps import MapLike, is_drawn, mask_at_input, read_map
from ..image.segments import Segments
from ..results.explanation import Explanation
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
    attribution: Attribution, region: MapLike, *, segments: Partition = None
) -> Localisation:
    """Take the most positive segments until they are as large as the region, and compare the two.

    Segments that tie with the last one are taken too. An all-zero attribution scores NaN.

    Args:
        attribution: An `Explanation`, a weight per segment, or a heat map.
        region: A boolean map or an image file, at the size of the model's input or, with an
            `Explanation`, of the image.
        segments: A label map, or an `Explanation` to take it from. Without any, each pixel of
            a heat map is a segment.
    """
    partition = partition_of(segments, attribution)
    frame = next((x.frame for x in (segments, attribution) if isinstance(x, Explanation)), None)
    given = read_map(region, "mask") != 0
    if given.ndim < 2:
        raise ValueError("The region is flat. Give a map that is true where it lies.")
    if partition is None:
        pixels = torch.arange(given.numel())
        partition = Segments(pixels.view(given.shape), pixels)
    inside = mask_at_input(given, tuple(partition.index.shape), frame, original=is_drawn(region))
    weights = weights_of(attribution, partition, frame)
    if not weights.any():
        return Localisation(math.nan, math.nan)
    order = weights.argsort(descending=True)
    too_few = int((partition.areas[order].cumsum(0) < inside.sum()).sum())
    chosen = partition.paint(weights >= weights[order[min(too_few, len(order) - 1)]])
    distances = ndimage.distance_transform_edt(~inside.numpy())
    iou = int((chosen & inside).sum()) / int((chosen | inside).sum())
    return Localisation(iou, float(distances[chosen.numpy()].mean()))
