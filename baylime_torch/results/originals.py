"""A scene at the size of the image that the user gave."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from ..image.arrays import channels_first
from ..image.colours import Colours
from ..image.decode import as_viewed, read_image
from ..image.frame import Frame
from ..views.values import Scene

_UNSEEN = 128  # the grey of what was cut off


def at_original_size(scene: Scene, frame: Frame, original: Any) -> Scene:
    """Return the scene on the user's image or, if `original` is True, on its own photo enlarged."""
    index = frame.to_original(scene.index.astype(np.int32), -1).numpy()
    photo = _enlarged(scene.photo, frame) if original is True else _pixels(original, index.ndim)
    if photo.shape[:-1] != frame.original_size:
        raise ValueError(
            f"original has the size {photo.shape[:-1]}, but the image that was explained had "
            f"{frame.original_size}. Give that image, or True."
        )
    marked = None if scene.marked is None else frame.to_original(scene.marked).numpy()
    return replace(scene, photo=photo, index=index, marked=marked)


def _enlarged(photo: NDArray[Any], frame: Frame) -> NDArray[Any]:
    large = frame.to_original(np.moveaxis(photo, -1, 0), _UNSEEN).movedim(0, -1).numpy()
    if large.ndim > 3:
        return large
    # Repeating pixels and then averaging over one of them is linear interpolation.
    left, top, right, bottom = frame.box_to_original((0, 0, 1, 1))
    radii = max(right - left - 1, 0) / 2, max(bottom - top - 1, 0) / 2
    return np.asarray(Image.fromarray(large).filter(ImageFilter.BoxBlur(radii)))


def _pixels(image: Any, dims: int) -> NDArray[Any]:
    if isinstance(image, str | os.PathLike):
        return np.asarray(read_image(image))
    if isinstance(image, Image.Image):
        return np.asarray(as_viewed(image))
    x = channels_first(image, None, dims)
    return Colours.guessed(x).photo(x).numpy()
