"""The forms in which a `preprocess` can be given an image."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..image.arrays import has_channels_last


@dataclass(frozen=True, eq=False)
class Argument:
    """An image as a transform gets it.

    Attributes:
        pixels: (C, …), on the CPU, in the units that the transform gets.
        make: Makes the transform's own copy of these pixels, or of others like them.
        words: What that is, such as "a PIL image of mode RGB".
        white: The value of white in a photo. Measurements have none.
    """

    pixels: Tensor
    make: Callable[[Tensor], Any]
    words: str
    white: int | None

    @property
    def kind(self) -> tuple[str, int]:
        """What it has in common with images of other sizes."""
        return self.words.partition(" of shape")[0], len(self.pixels)


@dataclass(frozen=True, eq=False)
class Source:
    """An image as the user gave it, or as its file was decoded.

    Attributes:
        image: A PIL image, an array or a tensor.
        pixels: Its (C, …) values.
        deep: It is a file or a PIL image of over 8 bits, in its own units.
    """

    image: Any
    pixels: Tensor
    deep: bool = False

    @cached_property
    def white(self) -> int | None:
        """255 for a photo in whole numbers, 1 for one in fractions, and None for measurements."""
        pixels = self.pixels
        if not is_picture(pixels) or self.deep:
            return None
        if pixels.dtype == torch.uint8:
            return 255
        low, high = pixels.float().aminmax()
        if low >= -0.01 and high <= 1.01 and (pixels.is_floating_point() or len(pixels) == 1):
            return 1
        return 255 if low >= 0 and high <= 255 and pixels.equal(pixels.byte().to(pixels)) else None

    @cached_property
    def is_grey(self) -> bool:
        """Whether it is a picture with one channel, or with three equal ones."""
        return is_picture(self.pixels) and all(map(self.pixels[0].equal, self.pixels[1:]))

    def with_channels(self, channels: int | None) -> "Source":
        """Return a grey picture with one channel or with three. Any other is left as it is."""
        if channels not in (1, 3) or channels == len(self.pixels) or not self.is_grey:
            return self
        pixels = self.pixels[:1].expand(channels or 1, -1, -1)
        image = pixels if isinstance(self.image, Tensor) else _channels_last(pixels)
        return replace(self, image=image, pixels=pixels)

    def photo(self, white: int) -> Tensor:
        """Return the pixels as uint8, or as floats from 0 to 1. Measurements are refused."""
        pixels = self.pixels
        if self.white is None:
            raise self.no_photo()
        if white == 1:
            return pixels.float().clamp(0, 1) if self.white == 1 else pixels.float() / 255
        return (pixels if self.white == 255 else (self.photo(1) * 255).round()).byte()

    def no_photo(self) -> ValueError:
        """Return the error for values whose units are in doubt."""
        low, high = map(float, self.pixels.float().aminmax())
        return ValueError(
            f"The image's values run from {low:.4g} to {high:.4g}, but a photo is uint8 or floats "
            "from 0 to 1. Divide 0-255 data by 255. If it is already the model's input, pass "
            "preprocessed=True. If preprocess takes these units, say so with "
            'Classifier(takes="array") or takes="tensor".'
        )

    def argument(self, form: str, device: torch.device | None) -> Argument:
        """Return the image in one form. A tensor goes to `device`, or else stays where it was.

        Args:
            form: "given", as it came, or "video" if that is with its frames first; "pil", "tensor"
                or "array", as `takes` declares them; "planes" or "floats", a tensor in its own
                units; "deep", a float PIL image; or a photo's tensor of "bytes", of float
                "levels" to 255, or of "fractions".
            device: That of the transform's constants.
        """
        image, pixels, white = self.image, self.pixels, self.white
        is_tensor, is_pil = isinstance(image, Tensor), isinstance(image, Image.Image)
        device = device or (image.device if is_tensor else None)
        if form in ("given", "pil") and is_pil:
            return _pil(pixels, white, image)
        if form == "deep":
            return _pil(pixels.float(), None)
        if form == "pil":
            rgba = pixels.dtype == torch.uint8 and pixels.ndim == 3 and len(pixels) == 4
            return _pil(pixels, None) if rgba else _pil(self.photo(255), 255)
        if form == "array" and is_tensor:
            return Source(_channels_last(pixels), pixels).argument(form, None)
        if form in ("given", "video", "array"):
            return self._as_given(image if is_tensor else np.asarray(image), form, device)
        if form == "fractions" or (form == "tensor" and pixels.dtype == torch.uint8):
            pixels, white = (self.photo(1), 1) if white else (pixels / 255, None)
        elif form in ("bytes", "levels"):
            pixels, white = self.photo(255), 255
        wide = pixels.dtype == torch.float64 and not is_tensor  # NumPy's default, and not torch's
        pixels = pixels.float() if wide or form in ("tensor", "floats", "levels") else pixels
        words = f"a {pixels.dtype} tensor{_span(white)}".replace("torch.", "")
        return Argument(pixels, lambda values: values.to(device, copy=True), words, white)

    def _as_given(self, given: Any, form: str, device: torch.device | None) -> Argument:
        pixels, is_tensor = self.pixels, isinstance(given, Tensor)
        axis = 1 if form == "video" else -1 if has_channels_last(given, pixels) else 0

        def make(values: Tensor) -> Any:
            values = values.movedim(0, axis).reshape(given.shape)
            if is_tensor:
                return values.to(device, given.dtype, copy=True)
            return values.numpy().astype(given.dtype, order="C")

        kind = f"{given.dtype} {'tensor' if is_tensor else 'array'}".replace("torch.", "")
        words = f"the {kind}{_span(self.white)} of shape {tuple(given.shape)}"
        return Argument(pixels, make, words, self.white)


def is_picture(pixels: Tensor) -> bool:
    """Whether (C, …) pixels are grey or RGB, and not bands or a volume."""
    return pixels.ndim == 3 and len(pixels) in (1, 3)


def _span(white: int | None) -> str:
    return f" from 0 to {white}" if white else ""


def _channels_last(pixels: Tensor) -> Any:
    return pixels.movedim(0, -1).squeeze(-1).numpy()


def _pil(pixels: Tensor, white: int | None, decoded: Image.Image | None = None) -> Argument:
    dtype = np.asarray(decoded.crop((0, 0, 1, 1))).dtype if decoded else pixels.numpy().dtype

    def make(values: Tensor) -> Image.Image:
        if decoded and values is pixels:
            return decoded.copy()
        planes = [Image.fromarray(plane.numpy().astype(dtype)) for plane in values]
        return planes[0] if len(planes) == 1 else Image.merge("RGBA"[: len(planes)], planes)

    return Argument(pixels, make, f"a PIL image of mode {make(pixels[:, :1, :1]).mode}", white)
