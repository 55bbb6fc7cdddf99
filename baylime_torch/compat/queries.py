"""Showing masked NumPy images to a `classifier_fn`, in the image's own dtype and layout."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..base import limits
from ..base.progress import progress_bar
from ..games.loop import run_batches
from ..image.arrays import as_tensor
from ..image.colours import Colours
from ..image.masked import MaskedImage
from ..image.segments import Segments
from ..models.classifier import Classifier
from ..models.forward import Forward

Array = NDArray[Any]
ClassifierFn = Callable[[Array], Any]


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
) -> Tensor:
    """Return the (N, K) float64 outputs for (N, S) masks."""
    batch_size = limits.whole_number("batch_size", batch_size, 1, 2**62)

    def bits(values: Array) -> Tensor:
        # Masking only moves values, so integers of the same width stand in for every dtype.
        integers = np.array(values, image.dtype, order="C").view(f"i{image.itemsize}")
        return torch.from_numpy(integers).view(*partition.index.shape, -1).movedim(-1, 0)

    shown = bits(image)
    cpu = shown.device
    forward = Forward(Classifier(classifier_fn), classifier_fn, cpu, shown.dtype, numpy=True)
    fill = torch.where(partition.index < 0, shown, bits(hidden))
    unused = torch.empty(0)  # nothing is plotted, so there is no photo
    masked = MaskedImage(shown, unused, Colours(unused, unused, unused), partition, fill, "custom")
    render = masked.renderer(cpu, shown.dtype, channels_last=True)

    def score(rows: Tensor) -> Tensor:
        batch = render(rows).movedim(1, -1).contiguous().numpy().view(image.dtype)
        outputs = as_tensor(classifier_fn(batch.reshape(-1, *image.shape))).double()
        if outputs.ndim not in (1, 2) or len(outputs) != len(rows):
            raise ValueError(
                f"classifier_fn returned shape {tuple(outputs.shape)} for {len(rows)} images. "
                "Return one row of class scores per image."
            )
        return outputs.reshape(len(rows), -1)

    with progress_bar(len(masks), "masks", None if progress else False) as bar:
        return run_batches(score, masks, forward, batch_size, bar.update)[0]
