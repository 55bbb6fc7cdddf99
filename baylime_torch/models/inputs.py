"""From what the user calls an image to the tensor that the model takes."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from ..base import limits
from ..base.files import PathLike
from ..image.arrays import as_tensor, channels_first
from ..image.colours import Colours
from ..image.decode import as_viewed, read_image, read_with
from ..image.masked import Crop, checksum
from .classifier import Classifier
from .state import first_convolution
from .transforms import accelerator_of, decoder_for

ImageLike = PathLike | Image.Image | Tensor | ArrayLike
# Turns (C, H, W) pixels, uint8 or from 0 to 1, into the argument of a `preprocess`.
Form = Callable[[Tensor], Any]


class Preprocessor:
    """Prepares images for one model. Threads may share it."""

    def __init__(self, model: Classifier, bare: bool) -> None:
        self._preprocess = model.preprocess
        self._bare = bare
        self._decode = decoder_for(model.preprocess)
        self._device = accelerator_of(model.preprocess)
        self._default = torch.get_default_device()
        self._channels, self._dims = first_convolution(model.net)
        self._known: dict[object, Colours | None] = {}
        self._lock = threading.Lock()

    def __call__(
        self, image: ImageLike, preprocessed: bool, digest: str = ""
    ) -> tuple[Tensor, Colours, Crop | None]:
        """Return the (C, …) input, its colour map, and the crop if one was made here.

        With the `digest` of an earlier input, a large JPEG is decoded as far as it was then.
        """
        if digest and isinstance(image, str | os.PathLike):
            made = self(image, preprocessed)
            same = digest.startswith(checksum(made[0]))
            return made if same else self(read_image(image), preprocessed)
        is_picture = isinstance(image, str | os.PathLike | Image.Image)
        if is_picture and (self._bare or preprocessed):
            raise ValueError(
                "A bare model, or preprocessed=True, needs the preprocessed (C, H, W) tensor. For "
                "a file or PIL image, use Classifier(net, preprocess=...) or load_classifier()."
            )
        if isinstance(image, Image.Image) and image.mode == "RGBA" and self._channels == 4:
            pixels = _from_pil(image)
        elif is_picture:
            pixels = _from_pil(
                as_viewed(image)
                if isinstance(image, Image.Image)
                else read_with(image, self._decode)  # type: ignore[arg-type]
            )
        else:
            pixels = channels_first(image, self._channels, self._dims)  # type: ignore[arg-type]
            if pixels.dtype == torch.float64 and not isinstance(image, Tensor):
                pixels = pixels.float()
        if self._bare or preprocessed:
            x = _checked(pixels)
            known = self._known_colours(x) if self._preprocess else None
            return x, known or Colours.guessed(x), None
        if len(pixels) == 4 != self._channels and pixels.ndim == 3 and pixels.dtype == torch.uint8:
            pixels = _from_pil(as_viewed(_as_pil(pixels)))
        if self._preprocess is None:
            return *self._without_preprocess(self._match_grey(pixels)), None
        return self._with_preprocess(_as_photo_range(pixels))

    def _match_grey(self, pixels: Tensor) -> Tensor:
        if self._channels == len(pixels) or self._channels not in (1, 3):
            return pixels
        return _grey_and_rgb(pixels)[-1]

    def _without_preprocess(self, pixels: Tensor) -> tuple[Tensor, Colours]:
        limits.check_pixels(pixels.shape[1:])
        looks_8_bit = pixels.ndim == 3 and len(pixels) in (1, 3) and pixels.min() >= 0
        if not pixels.is_floating_point() and looks_8_bit:
            pixels = _as_photo_range(pixels)
        if pixels.is_floating_point() and looks_8_bit and 16 < pixels.max() <= 255.5:
            raise ValueError(
                f"The image is float and reaches {float(pixels.max()):.4g}, so it may be in 0-255. "
                "Divide it by 255, or pass preprocessed=True if the model takes it as it is."
            )
        x = _checked(_as_fractions(pixels))
        if x.min() >= 0 and x.max() <= 1:
            return x, Colours.measured(torch.eye(len(x)), torch.zeros(len(x)))
        return x, Colours.guessed(x)

    def _with_preprocess(self, pixels: Tensor) -> tuple[Tensor, Colours, Crop | None]:
        # Transforms do not say what they take, so each form is tried. The first is kept that
        # suits the model's channels and turns black and white into a model's usual range.
        is_photo = pixels.ndim == 3 and len(pixels) in (1, 3)
        tries: list[tuple[Form, Tensor]] = [(torch.clone, pixels), (_float_copy, pixels)]
        if is_photo:
            scales = (
                [_as_bytes, _as_fractions, _as_levels]
                if pixels.dtype == torch.uint8
                else [_as_fractions, _as_levels]
            )
            tries = [(form, p) for p in _grey_and_rgb(pixels) for form in (_as_pil, *scales)]
        elif pixels.ndim == 3 and len(pixels) == 4 and pixels.dtype == torch.uint8:
            tries.insert(0, (_as_pil, pixels))
        errors, results = [], []
        for form, source in tries:
            try:
                x = self._run(form, source)
            except Exception as error:
                errors.append(error)
                continue
            x = _checked(x)
            measured = self._colours(form, len(source), x)
            colours = measured if is_photo else None  # bands have no black and white
            fits = self._channels in (None, len(x))
            usual = colours is None or form is _as_pil or colours.usual
            results.append((fits, usual, x, colours, form, len(source)))
            if fits and usual:
                break
        if not results:
            message = f"preprocess failed on an image of shape {tuple(pixels.shape)}: {errors[0]}"
            raise ValueError(message) from errors[0]
        _, _, x, colours, form, channels = max(results, key=lambda result: result[:2])
        if colours is None:
            return x, Colours.guessed(x), None
        apply = partial(self._crop_map, form, channels, colours)
        return x, colours, Crop((pixels.shape[1], pixels.shape[2]), apply)

    def _run(self, form: Form, pixels: Tensor) -> Tensor:
        assert self._preprocess is not None
        given = form(pixels)
        with self._default if self._default.type != "cpu" else contextlib.nullcontext():
            result = self._preprocess(given.to(self._device) if torch.is_tensor(given) else given)
        if isinstance(result, Mapping) and "pixel_values" in result:  # a Hugging Face processor
            result = result["pixel_values"][0]
        if isinstance(result, Image.Image):
            raise TypeError("it returned a PIL image. End it with ToTensor().")
        x = channels_first(result, self._channels, self._dims)
        if not x.is_floating_point():
            raise TypeError(f"it returned {x.dtype}. End it with a step that makes floats.")
        return x.float() if x.dtype == torch.float64 and not isinstance(result, Tensor) else x

    def _known_colours(self, x: Tensor) -> Colours | None:
        return self._colours(_as_pil, len(x), x) if x.ndim == 3 and len(x) in (1, 3) else None

    def _colours(self, form: Form, channels: int, x: Tensor) -> Colours | None:
        key = form, channels, x.shape
        with self._lock:
            if key not in self._known:
                self._known[key] = self._measure_colours(form, channels, x.shape[1:])
            return self._known[key]

    def _measure_colours(self, form: Form, channels: int, size: torch.Size) -> Colours | None:
        """Return what `preprocess` does to flat colours, or None if that is not affine."""
        rng = torch.Generator().manual_seed(0)
        noise = torch.randint(256, (channels, *size), generator=rng, dtype=torch.uint8)
        swatches = torch.cat([torch.zeros(1, channels), torch.eye(channels)]) * 255
        swatches = torch.cat([swatches, torch.full((1, channels), 102)]).byte()
        try:
            first = self._run(form, noise)
            repeats = all(torch.equal(first, self._run(form, noise)) for _ in range(7))
            flats = (swatch.view(-1, *[1] * len(size)).expand_as(noise) for swatch in swatches)
            outputs = (self._run(form, flat.contiguous()).float() for flat in flats)
            black, *pure, middle = map(_centre_pixel, outputs)
        except Exception:  # it takes only images like the user's
            return None
        if not repeats:
            raise ValueError(
                "preprocess is random: it gives different tensors for one image. Use the "
                "evaluation transform, without augmentation."
            )
        matrix = torch.stack(pure, 1) - black[:, None]
        span = matrix.sum(1)
        affine = ((middle - black - 0.4 * span).abs() < 0.02 * span.abs()).all()
        return Colours.measured(matrix, black) if affine else None

    def _crop_map(self, form: Form, channels: int, colours: Colours, values: Tensor) -> Tensor:
        low, span = values.min(), (values.max() - values.min()).clamp_min(1e-30)
        picture = ((values - low) / span).float().expand(channels, -1, -1)
        return colours.undo(self._run(form, picture)).mean(0) * span + low


def _centre_pixel(x: Tensor) -> Tensor:
    while x.ndim > 1:
        x = x.select(1, x.shape[1] // 2)
    return x.clone()


def _checked(x: Tensor) -> Tensor:
    limits.check_pixels(x.shape[1:])
    if not x.is_floating_point():
        raise ValueError(
            f"The model's input would be {x.dtype}. Give a preprocessed float tensor, or use "
            "Classifier(net, preprocess=...) with a transform that returns floats."
        )
    if not torch.stack(x.aminmax()).isfinite().all():
        raise ValueError("The image holds NaN or infinity. Replace them, as with nan_to_num().")
    return as_tensor(x).clone(memory_format=torch.contiguous_format)


def _as_photo_range(pixels: Tensor) -> Tensor:
    """Return pixels as uint8 or as floats from 0 to 1, where their range leaves no doubt."""
    if pixels.dtype == torch.uint8:
        return pixels
    if pixels.ndim > 3 or len(pixels) not in (1, 3):
        return pixels  # measurements in the user's own units
    values = pixels.float()
    low, high = float(values.min()), float(values.max())
    if low >= -0.01 and high <= 1.01:
        return values.clamp(0, 1)
    if low >= 0 and high <= 255 and (values == values.round()).all():
        return values.byte()
    raise ValueError(
        f"The image's values run from {low:.4g} to {high:.4g}, but a Classifier takes uint8 or "
        "floats from 0 to 1. Divide 0-255 data by 255; if it is already normalised for the "
        "model, pass preprocessed=True."
    )


def _grey_and_rgb(pixels: Tensor) -> list[Tensor]:
    """Return a picture as it is and, if it is grey, with the other number of channels."""
    if len(pixels) == 1:
        return [pixels, pixels.expand(3, *pixels.shape[1:])]
    grey = len(pixels) == 3 and pixels[0].equal(pixels[1]) and pixels[0].equal(pixels[2])
    return [pixels, pixels[:1]] if grey else [pixels]


def _from_pil(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def _float_copy(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, copy=True)


def _as_fractions(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else _float_copy(pixels)


def _as_levels(pixels: Tensor) -> Tensor:
    return _float_copy(pixels) if pixels.dtype == torch.uint8 else pixels.float() * 255


def _as_bytes(pixels: Tensor) -> Tensor:
    return pixels.clone() if pixels.dtype == torch.uint8 else (pixels * 255).round().byte()


def _as_pil(pixels: Tensor) -> Image.Image:
    levels = pixels if pixels.dtype == torch.uint8 else _as_bytes(pixels)
    return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).contiguous().numpy())
