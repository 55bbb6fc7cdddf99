"""Superpixels: the features of an explanation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..base import defaults, limits
from .frame import Frame
from .maps import MapLike, is_file, labels_at_input, mask_at_input

Photo = NDArray[np.uint8]
SegmentsLike = int | str | MapLike | Callable[[Photo], Tensor | ArrayLike] | None

_WORKING_PIXELS = 2**17  # larger images are segmented at this size, and the labels enlarged
_HALVED_FROM = 400  # pixels a segment, from which SLIC works at half the resolution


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
        return torch.cat([values, values.new_tensor([outside])]).take(self.index)

    def sum(self, values: Tensor) -> Tensor:
        """Return the (S,) float64 sums of a map over each segment."""
        bins = self.index.flatten() + 1
        # NumPy's bincount, as torch's is refused under deterministic algorithms.
        sums = np.bincount(bins.numpy(), values.double().flatten().numpy(), len(self) + 1)
        return torch.from_numpy(sums[1:])

    def averaged(self, values: Tensor) -> Tensor:
        """Return a map in which each pixel has its segment's mean of `values`."""
        return self.paint(self.sum(values) / self.areas)

    def overlaps(self, grid: tuple[int, ...]) -> Tensor:
        """Return the (C, S) float64 pixels of each segment in each cell of an even grid."""
        axes = (np.arange(n) * g // n for n, g in zip(self.index.shape, grid, strict=True))
        cell_of, width = np.ravel_multi_index(np.ix_(*axes), grid), len(self) + 1
        bins = (cell_of * width + self.index.numpy() + 1).ravel()
        counts = np.bincount(bins, minlength=int(np.prod(grid)) * width)
        return torch.from_numpy(counts).view(-1, width)[:, 1:].double()

    @cached_property
    def areas(self) -> Tensor:
        """(S,) float64 pixel counts."""
        return torch.from_numpy(np.bincount(self.index.numpy().ravel() + 1)[1:]).double()

    @cached_property
    def centres(self) -> Tensor:
        """(S, D) float64 centroids, in pixels."""
        bins, axes = self.index.numpy().ravel() + 1, np.indices(self.index.shape, np.float64)
        sums = np.stack([np.bincount(bins, axis.ravel())[1:] for axis in axes], 1)
        return torch.from_numpy(sums) / self.areas[:, None]


def slic(photo: Photo, count: int) -> NDArray[np.integer]:
    """Return SLIC superpixels: as a rule a few more than `count`."""
    from skimage import segmentation

    # Loose segments follow edges best, but fragments merge, so more are asked for. On fine
    # texture they merge into too few, and firmer ones are tried.
    for compactness in (15, 40, 200):
        labels = segmentation.slic(photo, round(1.6 * count), compactness, max_num_iter=2)
        if labels.max() >= 0.72 * count:
            break
    return labels


def _merged(labels: NDArray[np.integer], photo: Photo, count: int) -> NDArray[np.integer]:
    """Return at most `count` segments, by joining the neighbours that are most alike.

    The cost of a pair is Ward's: what joining it adds to the squared error of the colours.
    """
    while True:
        areas = np.bincount(labels.ravel() + 1)[1:]
        present, size = areas.nonzero()[0], len(areas)
        if (excess := len(present) - count) <= 0:
            return labels
        sums = [np.bincount(labels.ravel() + 1, c)[1:] for c in photo.reshape(-1, 3).T]
        colours = np.stack(sums, 1) / areas.clip(1)[:, None]
        sides = [(v[:-1], v[1:]) for v in (labels.swapaxes(0, n) for n in range(labels.ndim))]
        touching = [(a * size + b)[(a != b) & (a >= 0) & (b >= 0)] for a, b in sides]
        a, b = np.divmod(np.unique(np.concatenate(touching), return_counts=True)[0], size)
        cost = (((colours[a] - colours[b]) ** 2).sum(1) + 1) / (1 / areas[a] + 1 / areas[b])
        # The islands of a region may have no neighbours.
        pairs = np.c_[a, b][cost.argsort(kind="stable")].tolist() or pairwise(present)
        into, joined = np.r_[:size, -1], set[int]()
        for pair in pairs:
            if joined.isdisjoint(pair):
                joined.update(pair)
                into[max(pair)] = min(pair)
            if len(joined) == 2 * excess:
                break
        labels = into[labels]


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


def segment(
    photo: Tensor, spec: SegmentsLike, region: MapLike | None, frame: Frame | None = None
) -> Segments:
    """Return the segments of a (…, 3) uint8 photo.

    Args:
        photo: What the model sees.
        spec: A count, a method's name, "method:count", a label map, or a function from the
            photo as a NumPy array to a label map.
        region: A boolean map, true where segments may lie.
        frame: For maps at the size of the user's image.
    """
    size = tuple(photo.shape[:-1])
    inside = None if region is None else mask_at_input(region, size, frame)
    if spec is None or (isinstance(spec, str | Integral) and not is_file(spec)):
        name, count = parse_method(spec)  # type: ignore[arg-type]
        return _run_method(name, count, photo, inside)
    labels = labels_at_input(spec(photo.numpy().copy()) if callable(spec) else spec, size, frame)
    return Segments.from_labels(labels if inside is None else labels.where(inside, -1))


def _run_method(name: str, count: int, photo: Tensor, inside: Tensor | None) -> Segments:
    if photo.ndim > 3 and name not in ("slic", "grid"):
        raise ValueError(f"{name} cannot segment a volume. Use 'slic' or 'grid'.")
    index = np.full(photo.shape[:-1], -1)
    box, asked = (slice(None),) * index.ndim, count
    if inside is not None:
        box = tuple(slice(at.min(), at.max() + 1) for at in inside.nonzero(as_tuple=True))
        asked = round(count / max(float(inside[box].double().mean()), 0.02))
    size, pixels = index[box].shape, index[box].size
    step = 1 if name == "grid" else math.ceil((pixels / _WORKING_PIXELS) ** (1 / index.ndim))
    if name == "slic" and pixels >= _HALVED_FROM * asked:
        step = max(step, 2)
    small = _shrunk(photo[box], step).round().byte().numpy()
    labels = METHODS[name](small, asked).astype(int)
    if inside is not None:
        labels[_shrunk(inside[box][..., None], step)[..., 0].numpy() == 0] = -1
    labels = _merged(labels, small, count) if name == "slic" else labels
    present = np.bincount(labels.ravel() + 1)[1:] > 0
    limits.check_segments(present.sum())
    labels = np.r_[present.cumsum() - 1, -1][labels]
    for axis, n in enumerate(size):
        labels = labels.take(np.arange(n) // step, axis)
    index[box] = labels if inside is None else np.where(inside[box].numpy(), labels, -1)
    return Segments(torch.from_numpy(index), torch.arange(present.sum()))


def _shrunk(values: Tensor, step: int) -> Tensor:
    """Return the means of a (…, C) array over blocks with a side of `step`."""
    pool = torch.nn.functional.avg_pool2d if values.ndim == 3 else torch.nn.functional.avg_pool3d
    kernel = [min(step, n) for n in values.shape[:-1]]
    return pool(values.movedim(-1, 0).float(), kernel, ceil_mode=True).movedim(0, -1)
