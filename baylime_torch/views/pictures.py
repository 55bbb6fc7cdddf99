"""Cutting and scaling a scene, for figures, pages and cards alike."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from .values import Finding, Scene


def scale_limit(finding: Finding) -> float:
    """Return the |weight| at the ends of a colour scale on which negligible weights stay pale."""
    return max(abs(finding.ranked[0].weight), finding.smallest_scale) or 1


def cuts_of(scene: Scene) -> list[tuple]:
    """Return the index of each picture: all of an image, or slices through the top segment."""
    if scene.index.ndim == 2:
        return [()]
    inside = scene.index == int(scene.finding.posterior.mean.abs().argmax())
    widest = [inside.sum(tuple({0, 1, 2} - {axis})).argmax() for axis in range(3)]
    return [(*[slice(None)] * axis, int(at)) for axis, at in enumerate(widest)]


def scaled(scene: Scene, cut: tuple, side: int | None = None) -> Scene:
    """Return one cut, with `side` pixels along its longer side. A tiny image stays blocky."""
    photo, index = scene.photo[cut], scene.index[cut].astype(np.int32)
    side = side or max(index.shape)
    height, width = (max(1, round(n * side / max(index.shape))) for n in index.shape)
    resample = Image.Resampling.NEAREST if max(index.shape) < 100 else Image.Resampling.LANCZOS
    picture = Image.fromarray(np.ascontiguousarray(photo)).resize((width, height), resample)

    def resized(values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(Image.fromarray(values).resize(picture.size, Image.Resampling.NEAREST))

    marked = None if scene.marked is None else resized(scene.marked[cut])
    return replace(scene, photo=np.asarray(picture), index=resized(index), marked=marked)


def deepest_point(inside: NDArray[np.bool_]) -> tuple[int, int]:
    """Return the (y, x) farthest from the edge. A centroid may lie outside a curved segment."""
    rows, columns = ndimage.find_objects(inside.view(np.int8))[0]
    depth = ndimage.distance_transform_edt(np.pad(inside[rows, columns], 1))
    y, x = np.unravel_index(depth.argmax(), depth.shape)
    return int(y) + rows.start - 1, int(x) + columns.start - 1
