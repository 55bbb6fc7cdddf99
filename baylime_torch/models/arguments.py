"""What a `preprocess` is given for an image. The table in docs/images.md states the rules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..image.arrays import as_tensor
from .steps import Steps


@dataclass(frozen=True, eq=False)
class Argument:
    """An image as a transform gets it.

    Attributes:
        pixels: (C, …), on the CPU, in the units that the transform gets.
        form: Makes the transform's own copy of these pixels, or of others like them.
        words: What that is, such as "an RGB PIL image".
    """

    pixels: Tensor
    form: Callable[[Tensor], Any]
    words: str
    is_pil: bool = False

    @cached_property
    def white(self) -> int | None:
        """The value of white in a photo. Measurements have none."""
        pixels = self.pixels
        if not is_picture(pixels) or pixels.dtype == torch.uint8:
            return 255 if is_picture(pixels) else None
        if pixels.is_floating_point() and pixels.min() >= -0.01 and pixels.max() <= 1.01:
            return 1
        return 255 if len(pixels) == 3 and pixels.min() >= 0 and pixels.max() <= 255 else None


def argument_for(image: Any, pixels: Tensor, takes: str, steps: Steps) -> Argument:
    """Return what the transform gets for a PIL image, an array or a tensor.

    Args:
        image: As the user gave it, or as a file was decoded.
        pixels: Its (C, …) values.
        takes: What the user declared.
        steps: What the transform says itself.
    """
    declared, takes = takes != "auto", steps.takes if takes == "auto" else takes
    decoded, is_tensor = isinstance(image, Image.Image), isinstance(image, Tensor)
    device = steps.device or (image.device if is_tensor else None)
    if steps.for_photos and not declared and is_picture(pixels) and not decoded:
        # A library's steps read a float as from 0 to 1, and an integer by the range of its type.
        photo = as_photo(pixels)
        if photo.dtype != pixels.dtype or takes == "levels":
            pixels = photo
            image = photo if is_tensor else photo.movedim(0, -1).squeeze(-1).numpy()
    if takes == "array":
        return _array(image, pixels)
    if takes == "pil" and pixels.ndim == 3 and len(pixels) == 4 and pixels.dtype == torch.uint8:
        return _pil(pixels)
    if not is_picture(pixels) and not decoded:  # bands and volumes are measurements
        scaled = takes == "levels" and not steps.for_photos
        wide = pixels.dtype == torch.float64 and not is_tensor  # NumPy's default, and not torch's
        return _tensor(pixels.float() if scaled or wide else pixels, device)
    if takes == "levels":
        return _tensor(pixels if steps.for_photos else pixels.float(), device)
    if takes == "tensor":
        return _tensor(pixels / 255 if pixels.dtype == torch.uint8 else pixels.float(), device)
    if takes == "pil" and (declared or steps.for_photos):
        return _pil(_eight_bits(pixels), image if decoded else None)
    if decoded or (pixels.dtype == torch.uint8 and not (is_tensor and takes == "auto")):
        return _pil(pixels, image if decoded else None)
    if takes == "pil" and (is_tensor or not steps.takes_arrays):
        measured = len(pixels) == 1 and not 0 <= pixels.min() <= pixels.max() <= 1
        return _pil(pixels.float() if measured else _eight_bits(pixels))
    if len(pixels) == 3 and pixels.is_floating_point() and (is_tensor or takes == "auto"):
        # These may be a photo, or the model's input already.
        levels = as_photo(pixels).dtype == torch.uint8
        if levels and not is_tensor:
            raise _out_of_range(pixels)
    if not is_tensor:
        return _array(image, pixels)
    words = f"the {image.dtype} tensor of shape {tuple(image.shape)}".replace("torch.", "")
    return Argument(
        pixels, lambda p: _like(p, image, pixels).to(device, image.dtype, copy=True), words
    )


def frames_first(image: Any, pixels: Tensor) -> Argument:
    """Return a video as it came: a (D, C, H, W) tensor or array, whose own values are `pixels`."""

    def form(values: Tensor) -> Any:
        frames = values.movedim(0, 1).reshape(np.shape(image)).clone()
        is_tensor = isinstance(image, Tensor)
        return frames.to(image.device) if is_tensor else frames.numpy().astype(image.dtype)

    return Argument(pixels, form, f"the video of shape {tuple(np.shape(image))}")


def is_picture(pixels: Tensor) -> bool:
    """Whether (C, …) pixels are grey or RGB, and not bands or a volume."""
    return pixels.ndim == 3 and len(pixels) in (1, 3)


def as_photo(pixels: Tensor) -> Tensor:
    """Return pixels as uint8 or as floats from 0 to 1, where their range leaves no doubt."""
    if pixels.dtype == torch.uint8:
        return pixels
    values = pixels.float()
    if values.min() >= -0.01 and values.max() <= 1.01:
        return values.clamp(0, 1)
    if values.min() >= 0 and values.max() <= 255 and (values == values.round()).all():
        return values.byte()
    raise _out_of_range(values)


def _out_of_range(pixels: Tensor) -> ValueError:
    return ValueError(
        f"The image's values run from {float(pixels.min()):.4g} to {float(pixels.max()):.4g}, but "
        "a photo is uint8 or floats from 0 to 1. Divide 0-255 data by 255. If it is already the "
        "model's input, pass preprocessed=True. If preprocess takes these units, say so with "
        'Classifier(takes="array") or takes="tensor".'
    )


def _eight_bits(pixels: Tensor) -> Tensor:
    photo = as_photo(pixels)
    return photo if photo.dtype == torch.uint8 else (photo * 255).round().byte()


def _pil(pixels: Tensor, decoded: Image.Image | None = None) -> Argument:
    dtype = np.asarray(decoded.crop((0, 0, 1, 1))).dtype if decoded else pixels.numpy().dtype

    def form(values: Tensor) -> Image.Image:
        if decoded and values is pixels:
            return decoded.copy()
        planes = [Image.fromarray(plane.numpy().astype(dtype)) for plane in values]
        return planes[0] if len(planes) == 1 else Image.merge("RGBA"[: len(planes)], planes)

    return Argument(pixels, form, f"a PIL image of mode {form(pixels[:, :1, :1]).mode}", True)


def _tensor(pixels: Tensor, device: torch.device | None) -> Argument:
    words = f"a {pixels.dtype} tensor with its channels first".replace("torch.", "")
    return Argument(pixels, lambda p: p.to(device, copy=True), words)


def _array(image: Any, pixels: Tensor) -> Argument:
    given = (
        pixels.movedim(0, -1).squeeze(-1).numpy()
        if isinstance(image, Tensor)
        else np.asarray(image)
    )
    words = f"a {given.dtype} array of shape {given.shape}"

    def form(values: Tensor) -> Any:
        return _like(values, given, pixels).numpy().astype(given.dtype, order="C")

    return Argument(pixels, form, words)


def _like(values: Tensor, given: Any, pixels: Tensor) -> Tensor:
    """Lay (C, …) values out as `given` is, whose own values are `pixels`."""
    sides = tuple(n for n in given.shape if n > 1)
    first, last = pixels.squeeze().shape, pixels.movedim(0, -1).squeeze().shape
    if first == last:  # only the values tell
        moved = not as_tensor(given).reshape(pixels.shape).equal(pixels)
    else:
        moved = sides == last
    return (values.movedim(0, -1) if moved else values).reshape(given.shape)
