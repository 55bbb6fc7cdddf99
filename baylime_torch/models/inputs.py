"""From what the user calls an image to the tensor that the model takes."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from ..base import limits
from ..base.files import PathLike
from ..image import decode
from ..image.arrays import as_tensor, channels_first, has_channels_last
from ..image.colours import Colours
from ..image.frame import Frame, Size
from ..image.masked import MaskedImage, checksum
from .arguments import Source, is_picture
from .classifier import Classifier
from .feeding import Feeder
from .forward import is_onnx, takes_bytes
from .state import first_convolution
from .transform import Transform

ImageLike = PathLike | Image.Image | Tensor | ArrayLike


class Preprocessor:
    """Prepares images for one model. Threads may share it."""

    def __init__(self, model: Classifier, bare: bool) -> None:
        self._model, self._bare = model, bare
        self._channels, self._dims = first_convolution(model.net)
        self._feed = None
        if model.preprocess is not None:
            takes = "video" if model.channel_axis == 1 else model.takes
            self._feed = Feeder(Transform(model.preprocess, self._lay_out), takes, self._channels)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preprocessor, (self._model, self._bare)

    def __call__(self, image: ImageLike, preprocessed: bool, digest: str = "") -> MaskedImage:
        """Return the model's input for an image, as yet in one segment and with no fill.

        With the `digest` of an earlier input, a large JPEG is decoded as far as it was then.
        """
        if isinstance(image, tuple | Mapping) or (
            isinstance(image, list) and any(isinstance(part, Tensor) for part in image)
        ):
            raise ValueError(
                f"The image is a {type(image).__name__}. Give one image, and the model's other "
                "inputs as Classifier(net, forward_args=...)."
            )
        if not isinstance(image, str | os.PathLike | Image.Image):
            if self._bare or preprocessed:
                return self._as_it_is(image)
            pixels = channels_first(image, self._channels, self._dims, self._model.channel_axis)
            rgba = pixels.dtype == torch.uint8 and pixels.ndim == 3 and len(pixels) == 4
            if not rgba or self._channels == 4:
                return self._prepare(Source(image, pixels))
            image = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
        if self._bare or preprocessed:
            raise ValueError(
                "A bare model, or preprocessed=True, needs the preprocessed (C, H, W) tensor. For "
                "a file or PIL image, use Classifier(net, preprocess=...) or load_classifier()."
            )
        if isinstance(image, Image.Image):
            return self._from_picture(*self._decode(image, whole=True))
        made = self._from_picture(*decode.read_with(image, partial(self._decode, whole=False)))
        if digest and not digest.startswith(checksum(made.input)):
            return self._from_picture(*decode.read_with(image, partial(self._decode, whole=True)))
        return made

    def _decode(self, image: Image.Image, whole: bool) -> tuple[Source, Size | None]:
        """Return the upright picture, and its full (H, W) if it was decoded in part."""
        takes, steps = self._model.takes, self._feed.transform.steps if self._feed else None
        own_units = steps and (takes in ("array", "tensor") or not steps.for_photos)
        picture: Any = None
        deep, size = bool(own_units and takes != "pil" and decode.is_deep(image)), None
        if own_units and takes in ("array", "tensor") and decode.is_wide(image):
            picture, deep = decode.as_levels(image, self._channels == 4), True
        elif deep or (image.mode == "RGBA" and self._channels == 4):
            picture = decode.as_stored(image)
        else:
            if (
                not whole
                and steps
                and (steps.takes if takes == "auto" else takes) in ("pil", "auto")
            ):
                # The transform's first step then has nothing to do, and the rest meet its size.
                image, size = decode.reduced(image, steps.first_resize)
            picture = decode.as_viewed(image)
        pixels = as_tensor(np.atleast_3d(np.asarray(picture))).permute(2, 0, 1)
        return Source(picture, pixels, deep), size

    def _from_picture(self, source: Source, size: Size | None) -> MaskedImage:
        made = self._prepare(source)
        return replace(made, frame=made.frame.of_size(size)) if size and made.frame else made

    def _lay_out(self, given: Any) -> tuple[Tensor, bool]:
        """Return a model's input as (C, …), and whether the model may want it as it was."""
        model = self._model
        x = channels_first(given, self._channels, self._dims, model.channel_axis)
        stated = model.channel_axis is not None or is_onnx(model.net)
        in_doubt = not stated and has_channels_last(given, x)
        if x.dtype == torch.uint8 and takes_bytes(model.net):
            x = x / 255
        narrowed = x.dtype == torch.float64 and not isinstance(given, Tensor)
        return x.float() if narrowed else x, in_doubt

    def _as_it_is(self, given: Any) -> MaskedImage:
        x, in_doubt = self._lay_out(given)
        x = _checked(x)
        colours = self._feed.colours_of(x) if self._feed and is_picture(x) else None
        frame = Frame.whole(x.shape[1:], x.shape[1:])
        made = MaskedImage.whole(x, colours or Colours.guessed(x), frame, "it is the model's input")
        return replace(made, preprocessed=True, came_channels_last=in_doubt)

    def _prepare(self, source: Source) -> MaskedImage:
        if self._feed is None:
            return self._without_preprocess(source)
        pixels, transform = source.pixels, self._feed.transform
        if is_picture(pixels) and self._channels in (2, 4) and transform.steps.for_photos:
            raise ValueError(
                f"The model takes {self._channels} channels, but the image has {len(pixels)}. Give "
                "an array with all of them, or an RGBA image."
            )
        argument, x, reading = self._feed(source)
        x = _checked(x)
        frame, colours = transform.frame(argument, x), transform.colours(argument)
        colours = colours or (_plain_colours if is_picture(pixels) else Colours.guessed)(x)
        made = MaskedImage.whole(x, colours, frame, reading)
        return replace(made, came_channels_last=transform.returns_channels_last(argument))

    def _without_preprocess(self, source: Source) -> MaskedImage:
        limits.check_pixels(source.pixels.shape[1:])
        matched = source.with_channels(self._channels)
        x, floats = matched.pixels, source.pixels.is_floating_point()
        if is_picture(x) and floats and (peak := float(x.abs().max())) > 16:
            raise ValueError(
                f"The image is float and reaches {peak:.4g}, so it may be in 0-255 or other units. "
                "Scale it, or pass preprocessed=True if the model takes it as it is."
            )
        if is_picture(x) and not floats:
            x = matched.photo(1)
        x = _checked(x / 255 if x.dtype == torch.uint8 else x.float())
        reading = "floats are left as they are" if floats else "8-bit pixels are scaled to 0-1"
        frame = Frame.whole(x.shape[1:], x.shape[1:])
        made = MaskedImage.whole(x, _plain_colours(x), frame, f"with no preprocess, {reading}")
        return replace(made, came_channels_last=floats and self._lay_out(source.image)[1])


def _checked(x: Tensor) -> Tensor:
    limits.check_pixels(x.shape[1:])
    if not x.is_floating_point():
        raise ValueError(
            f"The model's input would be {x.dtype}. Give a preprocessed float tensor, or use "
            "Classifier(net, preprocess=...) with a transform that returns floats."
        )
    if not torch.stack(x.aminmax()).isfinite().all():
        raise ValueError("The image holds NaN or infinity. Replace them, as with nan_to_num().")
    return x.clone(memory_format=torch.contiguous_format)


def _plain_colours(x: Tensor) -> Colours:
    if x.min() >= 0 and x.max() <= 1:
        return Colours.measured(torch.eye(len(x)), torch.zeros(len(x)))
    return Colours.guessed(x)
