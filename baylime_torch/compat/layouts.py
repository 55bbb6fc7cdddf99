"""Images that are laid out otherwise than `lime`'s (H, W, 3)."""

import numpy as np

from ..image.arrays import as_tensor
from ..image.colours import Colours
from ..image.segments import segment
from .queries import Array
from .wrappers.scikit_image import SegmentationAlgorithm


def channel_axis(shape: tuple[int, ...], label_map: tuple[int, ...] | None) -> int:
    """Return the axis that the label map lacks or, without one, the one that looks like colours.

    It only settles which values are hidden together: the function gets the image's own layout.
    """
    if label_map is not None:
        lacking = (n for n in range(len(shape)) if shape[:n] + shape[n + 1 :] == label_map)
        return -1 if label_map == shape[: len(label_map)] else next(lacking, -1)
    if shape[-1] <= 4:
        return -1
    if 3 in shape[:-2]:
        return shape.index(3)
    return 0 if shape[0] < min(shape[1:]) else -1


def default_segments(image: Array) -> Array:
    """Return `lime`'s quickshift of an image with its channels last, or SLIC of a volume."""
    quickshift = SegmentationAlgorithm("quickshift", kernel_size=4, max_dist=200, ratio=0.2)
    if image.shape[2:] == (3,):
        return quickshift(image)
    x = as_tensor(image).movedim(-1, 0).float()
    photo = Colours.guessed(x).photo(x).squeeze(0)
    labels = quickshift(photo.numpy()) if photo.ndim == 3 else segment(photo, None, None).index
    return np.asarray(labels).reshape(image.shape[:-1])
