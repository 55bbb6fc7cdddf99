"""Superpixels: the features of an explanation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..base import defaults, limits
from .arrays import as_tensor

Photo = NDArray[np.uint8]
SegmentsLike = int | str | Tensor | ArrayLike | Callable[[Photo], Tensor | ArrayLike] | None

_WORKING_PIXELS = 2**17  # larger images are segmented at this size, and the labels enlarged


@dataclass(frozen=True, eq=False)
class Segments:
    """A partition of an image or a volume.

    Attributes:
        index: (H, W) or (D, H, W) int64 positions from 0 to S − 1; −1 outside every segment.
        labels: (S,) int64, ascending: the label of each position, as the user gave it.
    """

    index: Tensor
    labels: Tensor

    @classmethod
    def from_labels(cls, label_map: Tensor) -> "Segments":
        """Return the segments of an integer map. Pixels with a negative label are in none."""
        labels, index = torch.unique(label_map.long().clamp_min(-1), return_inverse=True)
        if labels[0] < 0:
            labels, index = labels[1:], index - 1
        if not len(labels):
            raise ValueError("No pixel is in a segment. Give labels >= 0 inside the region.")
        limits.check_segments(len(labels))
        return cls(index, labels)

    def __len__(self) -> int:
        return len(self.labels)

    def paint(self, values: Tensor, outside: float = 0) -> Tensor:
        """Return a map in which each pixel has its segment's entry of the (S,) values."""
        return torch.cat([values, values.new_tensor([outside])])[self.index]

    def sum(self, values: Tensor) -> Tensor:
        """Return the (S,) float64 sums of a map over each segment."""
        bins = self.index.flatten() + 1
        # NumPy's bincount, as torch's is refused under deterministic algorithms.
        sums = np.bincount(bins.numpy(), values.double().flatten().numpy(), len(self) + 1)
        return torch.from_numpy(sums[1:])

    def averaged(self, values: Tensor) -> Tensor:
        """Return a map in which each pixel has its segment's mean of `values`."""
        return self.paint(self.sum(values) / self.areas)

    @cached_property
    def areas(self) -> Tensor:
        """(S,) float64 pixel counts."""
        return self.sum(torch.ones_like(self.index))

    @cached_property
    def centres(self) -> Tensor:
        """(S, D) float64 centroids, in pixels."""
        axes = torch.meshgrid([torch.arange(n) for n in self.index.shape], indexing="ij")
        return torch.stack([self.sum(axis) / self.areas for axis in axes], 1)


def slic(photo: Photo, count: int) -> NDArray[np.integer]:
    """Return about `count` SLIC superpixels."""
    from skimage import segmentation

    # Loose segments follow edges best, but fragments merge, so more are asked for. On fine
    # texture they merge into too few, and firmer ones are tried.
    for compactness, surplus in ((5, 1.5), (10, 1.35), (20, 1.15), (200, 1.0)):
        labels = segmentation.slic(
            photo, round(count * surplus), compactness, sigma=min(photo.shape[:-1]) / 224
        )
        if 0.72 * count <= labels.max() <= 1.25 * count:
            break
    return labels


def grid(photo: Photo, count: int) -> NDArray[np.integer]:
    """Return about `count` cells, as near to square as fit."""
    size = photo.shape[:-1]
    side = (math.prod(size) / count) ** (1 / len(size))
    cells = [min(n, max(1, round(n / side))) for n in size]
    axes = [np.arange(n) * k // n for n, k in zip(size, cells, strict=True)]
    return np.ravel_multi_index(np.ix_(*axes), cells)  # type: ignore[return-value]


def quickshift(photo: Photo, count: int) -> NDArray[np.integer]:
    """Return quickshift segments: `lime`'s own for a 224-pixel image and the default count."""
    from skimage import segmentation

    scale = math.sqrt(photo[..., 0].size / 224**2 * defaults.SEGMENTS / count)
    size = max(1.0, 4 * scale)
    return segmentation.quickshift(photo, ratio=0.2, kernel_size=size, max_dist=200, rng=0)


def felzenszwalb(photo: Photo, count: int) -> NDArray[np.integer]:
    """Return Felzenszwalb segments, none under a quarter of the area of one in `count`."""
    from skimage import segmentation

    smallest = max(1, photo[..., 0].size // (4 * count))
    return segmentation.felzenszwalb(photo, scale=50, sigma=0.5, min_size=smallest)


METHODS = {"slic": slic, "grid": grid, "quickshift": quickshift, "felzenszwalb": felzenszwalb}


def parse_method(spec: int | str | None) -> tuple[str, int]:
    """Return the method and the count that `80`, `"grid"` or `"grid:49"` names."""
    name, _, count = ("slic" if spec is None else str(spec)).partition(":")
    if name.lstrip("-").isdigit():
        name, count = "slic", name
    limits.one_of("segments", name, list(METHODS))
    number = int(count) if count.isdigit() else count or defaults.SEGMENTS
    return name, limits.whole_number("The number of segments", number, 1, limits.MAX_SEGMENTS)


def segment(photo: Tensor, spec: SegmentsLike, region: Tensor | ArrayLike | None) -> Segments:
    """Return the segments of a (…, 3) uint8 photo.

    Args:
        photo: What the model sees.
        spec: A count, a method's name, "method:count", a label map, or a function from the
            photo as a NumPy array to a label map.
        region: A boolean map, true where segments may lie.
    """
    size = tuple(photo.shape[:-1])
    inside = None if region is None else _checked_map(region, size, "region") != 0
    if inside is not None and not inside.any():
        raise ValueError("The region is empty. Give a map that is true where to explain.")
    if spec is None or isinstance(spec, str | Integral):
        name, count = parse_method(spec)  # type: ignore[arg-type]
        found = Segments.from_labels(_run_method(name, count, photo, inside))
        return Segments(found.index, torch.arange(len(found)))
    given = spec(photo.numpy().copy()) if callable(spec) else spec
    labels = _checked_map(given, size, "label map")
    return Segments.from_labels(labels if inside is None else labels.where(inside, -1))


def _checked_map(values: Tensor | ArrayLike, size: tuple[int, ...], name: str) -> Tensor:
    result = as_tensor(values)
    if result.shape != size and result.squeeze().shape != tuple(n for n in size if n > 1):
        raise ValueError(
            f"The {name} has shape {tuple(result.shape)} but the model sees {size}. Resize and "
            "crop first: BayLime.prepare(image).photo is the picture to segment."
        )
    if result.is_floating_point() and (result.frac() != 0).any():
        raise ValueError(f"The {name} holds fractions or NaN. Give whole numbers.")
    return result.reshape(size).long()


def _run_method(name: str, count: int, photo: Tensor, inside: Tensor | None) -> Tensor:
    if photo.ndim > 3 and name not in ("slic", "grid"):
        raise ValueError(f"{name} cannot segment a volume. Use 'slic' or 'grid'.")
    labels = torch.full(photo.shape[:-1], -1)
    box: tuple[slice, ...] = (slice(None),) * labels.ndim
    if inside is not None:
        box = tuple(slice(at.min(), at.max() + 1) for at in inside.nonzero(as_tuple=True))
        count = round(count / max(float(inside[box].double().mean()), 0.02))
    size = labels[box].shape
    step = 1 if name == "grid" else math.ceil((size.numel() / _WORKING_PIXELS) ** (1 / len(size)))
    small = photo[box][(slice(None, None, step),) * len(size)].contiguous().numpy()
    found = METHODS[name](small, count)
    labels[box] = torch.from_numpy(found[np.ix_(*(np.arange(n) // step for n in size))])
    return labels if inside is None else labels.where(inside, -1)
