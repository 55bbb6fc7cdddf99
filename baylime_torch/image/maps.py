"""Masks, label maps and heat maps as users give them: arrays or files, at either size."""

import os
import re
from pathlib import Path
from typing import TypeGuard

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps
from torch import Tensor

from ..base.files import PathLike
from .arrays import as_tensor
from .decode import read_with
from .frame import Frame, Size

MapLike = PathLike | Image.Image | Tensor | ArrayLike


def is_file(value: object) -> TypeGuard[PathLike]:
    """Whether a value names a file. A string does if it has a suffix, as no method's name has."""
    named = isinstance(value, str) and re.search(r"\.[A-Za-z]\w*$", value)
    return bool(named) or isinstance(value, os.PathLike)


def is_drawn(value: object) -> bool:
    """Whether a map is a file or a PIL image. If it fits both sizes, it is of the user's image."""
    return is_file(value) or isinstance(value, Image.Image)


def read_map(given: MapLike, kind: str) -> Tensor:
    """Return the values of a "mask", a "label map" or a "heat map". An image is made upright."""
    if isinstance(given, Image.Image):
        return as_tensor(_values(given, kind))
    if isinstance(given, str | os.PathLike):
        if (file := Path(given).expanduser()).suffix == ".npy" and file.is_file():
            return as_tensor(np.load(file, allow_pickle=False))
        return as_tensor(read_with(given, lambda image: _values(image, kind)))
    return as_tensor(given)


def _values(image: Image.Image, kind: str) -> NDArray[np.generic]:
    lossy = image.format in ("JPEG", "MPO")
    if lossy and kind == "label map":
        raise ValueError("JPEG does not keep labels exactly. Save the label map as PNG.")
    image = ImageOps.exif_transpose(image)
    if image.mode == "P" and kind == "label map":
        return np.asarray(image)
    if image.mode == "P" or len(image.getbands()) > 1:
        pixels = np.asarray(image.convert("RGBA"))
        colours, alpha = pixels[..., :3].astype(np.int32), pixels[..., 3]
        if alpha.min() < alpha.max() and kind != "label map":  # painted on a clear layer
            if np.ptp(colours[alpha > 0], axis=0).max() == 0 or kind == "mask":
                return alpha
            colours = colours * (alpha[..., None] / 255)
        if kind == "heat map" and np.ptp(colours, axis=2).any():
            raise ValueError("its colours do not say what is high or low. Save it in grey.")
        if kind == "label map":
            coloured = np.ptp(colours, axis=2).any()
            return np.where(alpha, colours @ [65536, 256, 1] if coloured else colours[..., 0], -1)
        values = colours.max(2)
    else:
        values = np.asarray(image)
    return values > values.max() / 2 if lossy and kind == "mask" else values


def mask_at_input(
    given: MapLike, size: Size, frame: Frame | None, name: str = "region", original: bool = False
) -> Tensor:
    """Return a boolean map of the input's `size`, from one of that size or of the user's image.

    With `original`, an array that fits both is of the user's image too.
    """
    values = read_map(given, "mask")
    mask = _at_input(values, size, frame, name, 0, original or is_drawn(given)) != 0
    if not mask.any():
        cause = "lies outside what the model sees" if values.any() else "is empty"
        raise ValueError(f"The {name} {cause}. Give a map that is true where it lies.")
    return mask


def labels_at_input(given: MapLike, size: Size, frame: Frame | None) -> Tensor:
    """Return an int64 label map of the input's `size`. Padding is in no segment."""
    return _at_input(read_map(given, "label map"), size, frame, "label map", -1, is_drawn(given))


def _at_input(
    values: Tensor, size: Size, frame: Frame | None, name: str, outside: int, original: bool
) -> Tensor:
    if values.is_floating_point() and (values.frac() != 0).any():
        raise ValueError(
            f"The {name} holds fractions or NaN. Give whole numbers, or a mask such as m > 0.5."
        )

    def has(shape: Size) -> bool:
        return values.squeeze().shape == torch.Size(n for n in shape if n > 1)

    if frame and has(frame.original_size) and ((original and frame.spans) or not has(size)):
        return frame.to_input(values.reshape(frame.original_size).long(), outside)
    if has(size):
        return values.reshape(size).long()
    other = f" or of the upright image, {frame.original_size}" if frame else ""
    raise ValueError(
        f"The {name} has shape {tuple(values.shape)}. Give it at the size of what the model sees, "
        f"{size}{other if frame and frame.original_size != size else ''}."
    )
