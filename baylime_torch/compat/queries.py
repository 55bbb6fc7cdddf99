"""Showing masked NumPy images to a `classifier_fn`, in the image's own dtype and layout."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..base import limits
from ..games.game import Game, masking
from ..image.arrays import as_tensor
from ..image.segments import Segments
from ..models.classifier import Classifier
from ..models.forward import Forward
from ..models.outputs import table_in
from ..models.survey import Survey

Array = NDArray[Any]
ClassifierFn = Callable[[Array], Any]
_SCIPY_NAMES: dict[object, str] = {
    "l1": "cityblock",
    "manhattan": "cityblock",
    "l2": "euclidean",
    "nan_euclidean": "euclidean",
}


def distances(masks: Tensor, metric: str | Callable[..., float]) -> NDArray[np.float64]:
    """Return the (N,) distances of masks from the whole image, by scikit-learn's metric names."""
    from scipy.spatial.distance import cdist

    rows = masks.double().numpy()
    found = cdist(rows, np.ones_like(rows[:1]), _SCIPY_NAMES.get(metric, metric))[:, 0]
    # An empty mask has no direction; scikit-learn puts it at a right angle.
    return np.nan_to_num(found, nan=1.0).clip(0) if metric == "cosine" else found


def partition_of(image: Array, label_map: Array) -> Segments:
    """Return the segments of a label map that has the image's leading axes."""
    if not label_map.ndim or label_map.shape != image.shape[: label_map.ndim]:
        raise ValueError(
            f"The segments have shape {label_map.shape} but the image has {image.shape}. Give an "
            "(H, W, C) image and a segmentation_fn that returns an (H, W) label map."
        )
    labels = as_tensor(label_map)
    if labels.is_floating_point() and (labels.frac() != 0).any():
        raise ValueError("The segments hold fractions or NaN. Return whole numbers.")
    return Segments.from_labels(labels)


def hidden_image(image: Array, partition: Segments, colour: ArrayLike | None) -> Array:
    """Return the image with every segment in `colour`, or in its own mean colour."""
    if colour is None:
        channels = as_tensor(image).reshape(*partition.index.shape, -1).unbind(-1)
        means = [partition.averaged(c) for c in channels]
        colour = torch.stack(means, -1).numpy().reshape(image.shape)
    hidden = np.empty_like(image)
    hidden[...] = colour  # truncates to an integer dtype, as `lime` does
    return hidden


def query(
    classifier_fn: ClassifierFn,
    image: Array,
    hidden: Array,
    partition: Segments,
    masks: Tensor,
    batch_size: int,
    progress: bool,
    axis: int = -1,
) -> Tensor:
    """Return the (N, K) float64 outputs for (N, S) masks. The image's last axis moves to `axis`."""
    batch_size = limits.whole_number("batch_size", batch_size, 1, 2**62)

    def bits(values: Array) -> Tensor:
        # Masking only moves values, so integers of the same width stand in for every dtype.
        integers = np.array(values, image.dtype, order="C").view(f"i{image.itemsize}")
        return torch.from_numpy(integers).view(*partition.index.shape, -1).movedim(-1, 0)

    shown = bits(image)
    model = Classifier(classifier_fn)
    forward = Forward(model, classifier_fn, Survey(), channels_last=True)
    fill = torch.where(partition.index < 0, shown, bits(hidden))
    mask = masking(shown, fill, partition.index, forward)

    def render(rows: Tensor) -> Array:
        batch = mask(rows).movedim(1, -1).contiguous().numpy().view(image.dtype)
        laid_out = np.moveaxis(batch.reshape(-1, *image.shape), -1, axis % image.ndim + 1)
        return np.ascontiguousarray(laid_out)

    game = Game(forward, render, lambda raw, count: table_in(raw, count, model), batch_size)
    return game(masks, None if progress else False).detach().double()
