"""A photo and its segments as the parts of an SVG drawing."""

import base64
import io
from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from skimage.measure import find_contours

from .heat import shades
from .pictures import deepest_point, scaled
from .values import Scene

_SMALLEST, _LARGEST = 160, 512  # pixels along the longer side


def drawing(scene: Scene, cut: tuple) -> dict[str, Any]:
    """Return one cut of a scene, ready for JSON.

    Returns:
        `photo` and its `pale` grey copy as data URLs; the drawing's `width` and `height`, in half
        pixels so that every coordinate is whole; `outside`, the path around what is in no segment;
        `marked`, that around a target's box or mask;
        and `regions`: for each segment its position, path, a place for its number, and area.
    """
    side = max(scene.index[cut].shape)
    # Enlarging by a whole factor keeps the outlines of single pixels square.
    shown = scaled(scene, cut, min(side * -(-_SMALLEST // side), _LARGEST))
    index, (height, width) = shown.index, shown.index.shape

    return {
        "photo": data_url(shown.photo),
        "pale": data_url((255 * shades(shown.photo)[0]).astype(np.uint8)),
        "width": 2 * width,
        "height": 2 * height,
        "outside": _path(index < 0, 0, 0),
        "marked": "" if shown.marked is None else _path(shown.marked, 0, 0),
        "regions": regions(index),
    }


def regions(index: NDArray[Any], only: Container[int] | None = None) -> list[list[Any]]:
    """Return the position, the path, a place for the number, and the area of each segment."""
    found = []
    for position, box in enumerate(ndimage.find_objects(index + 1)):
        if box is not None and (only is None or position in only):
            inside, top, left = index[box] == position, box[0].start, box[1].start
            y, x = deepest_point(inside)
            place = 2 * (left + x) + 1, 2 * (top + y) + 1
            found.append([position, _path(inside, top, left), *place, int(inside.sum())])
    return found


def data_url(pixels: NDArray[np.uint8]) -> str:
    """Return a picture as a JPEG in a URL, made smaller if it is large."""
    buffer, image = io.BytesIO(), Image.fromarray(pixels)
    image.thumbnail((_LARGEST, _LARGEST))
    image.save(buffer, "JPEG", quality=92, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _path(inside: NDArray[np.bool_], top: int, left: int) -> str:
    """Return the SVG path around the true pixels, holes included, for the even-odd rule."""
    parts = []
    for contour in find_contours(np.pad(inside, 1), 0.5):
        points = (2 * contour[:, ::-1] + (2 * left - 1, 2 * top - 1)).round().astype(int)
        steps = np.diff(points, axis=0)
        turns = np.flatnonzero(np.r_[True, (steps[1:] != steps[:-1]).any(1)])
        lines = " ".join(map(str, np.diff(points[turns], axis=0).ravel().tolist()))
        parts.append(f"M{points[0, 0]} {points[0, 1]}l{lines.replace(' -', '-')}z")
    return "".join(parts)
