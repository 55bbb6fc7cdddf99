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
from .arguments import Argument, argument_for, as_photo, frames_first, is_picture
from .classifier import Classifier
from .forward import is_onnx
from .state import first_convolution
from .steps import Steps
from .survey import survey
from .transform import Transform

ImageLike = PathLike | Image.Image | Tensor | ArrayLike
_LEAST_CONTRAST = 10 / 255  # a normalised photo spans up to about 10


class Preprocessor:
    """Prepares images for one model. Threads may share it."""

    def __init__(self, model: Classifier, bare: bool) -> None:
        self._model, self._bare = model, bare
        self._channels, self._dims = first_convolution(model.net)
        # An ONNX model states its layout, and a convolution fails on the wrong one.
        self._layout_in_doubt = not (
            model.channel_axis is not None
            or is_onnx(model.net)
            or any(weight.ndim > 3 for weight in survey(model.net).weights)
        )
        self._transform = (
            None if model.preprocess is None else Transform(model.preprocess, self._lay_out)
        )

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
            pixels = self._lay_out(image, self._bare or preprocessed or self._transform is None)
            if self._bare or preprocessed:
                return replace(self._as_it_is(pixels), preprocessed=True)
            if (
                pixels.dtype == torch.uint8
                and pixels.ndim == 3
                and len(pixels) == 4 != self._channels
            ):
                image = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
            else:
                return self._prepare(image, pixels)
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

    def _decode(self, image: Image.Image, whole: bool) -> tuple[Image.Image, Size | None]:
        """Return the upright picture, and its full (H, W) if it was decoded in part."""
        if image.mode == "RGBA" and self._channels == 4:
            return decode.as_stored(image), None
        if self._transform is None:
            return decode.as_viewed(image), None
        takes, steps, size = self._model.takes, self._transform.steps, None
        if decode.is_deep(image) and (
            takes == "array" or (takes == "auto" and not steps.for_photos)
        ):
            return decode.as_stored(image), None
        if not whole and (steps.takes if takes == "auto" else takes) in ("pil", "auto"):
            # The transform's first step then has nothing to do, and the rest meet the same sizes.
            image, size = decode.reduced(image, steps.first_resize)
        return decode.as_viewed(image), size

    def _from_picture(self, picture: Image.Image, size: Size | None) -> MaskedImage:
        pixels = as_tensor(np.atleast_3d(np.asarray(picture))).permute(2, 0, 1)
        made = self._prepare(picture, pixels)
        return replace(made, frame=made.frame.of_size(size)) if size and made.frame else made

    def _lay_out(self, given: Any, is_input: bool = True) -> Tensor:
        """Return an array or a tensor as (C, …). A model's input must leave no doubt of that."""
        x = channels_first(given, self._channels, self._dims, self._model.channel_axis)
        in_doubt = is_input and self._layout_in_doubt and x.is_floating_point()
        if in_doubt and has_channels_last(given, x):
            raise ValueError(
                f"The model's input has shape {tuple(np.shape(given))}, with its channels last, "
                "and the model does not show which way it takes them. Say Classifier(net, "
                "channel_axis=-1) for (N, H, W, C) batches, or channel_axis=0 for (N, C, H, W)."
            )
        narrowed = is_input and x.dtype == torch.float64 and not isinstance(given, Tensor)
        return x.float() if narrowed else x

    def _as_it_is(self, pixels: Tensor) -> MaskedImage:
        x, colours = _checked(pixels), None
        if self._transform and is_picture(x):
            photo = torch.zeros(x.shape, dtype=torch.uint8)
            array = photo.permute(1, 2, 0).squeeze(2).numpy()
            argument = argument_for(array, photo, self._model.takes, self._transform.steps)
            colours = self._transform.colours(argument)
        colours = colours if colours and len(colours.black) == len(x) else Colours.guessed(x)
        return MaskedImage.whole(
            x, colours, Frame.whole(x.shape[1:], x.shape[1:]), "it is the model's input"
        )

    def _prepare(self, image: Any, pixels: Tensor) -> MaskedImage:
        transform = self._transform
        if transform is None:
            return self._without_preprocess(pixels)
        if is_picture(pixels) and self._channels in (2, 4) and transform.steps.for_photos:
            raise ValueError(
                f"The model takes {self._channels} channels, but the image has {len(pixels)}. Give "
                "an array with all of them, or an RGBA image."
            )
        offer = partial(self._argument, transform.steps, image, pixels)
        argument = offer(self._channels or (3 if transform.steps.colour else None))
        x = transform.run(argument)
        if len(x) != (self._channels or len(x)) and len(argument.pixels) == 3 and _is_grey(pixels):
            argument = offer(1)  # the transform makes the three channels itself
            x = transform.run(argument)
        x = _checked(x)
        if isinstance(image, Image.Image) and decode.is_deep(image):
            transform.check_depth(argument, x)
        frame = transform.frame(argument, x)
        colours = transform.colours(argument)
        if colours and (pixels.dtype == torch.uint8 or len(pixels) == 3):
            _check_contrast(colours, argument)
        colours = colours or (_plain_colours if is_picture(pixels) else Colours.guessed)(x)
        return MaskedImage.whole(x, colours, frame, f"preprocess got {argument.words}")

    def _argument(self, steps: Steps, image: Any, pixels: Tensor, channels: int | None) -> Argument:
        """Return the transform's argument. A grey photo gets the model's number of channels."""
        if self._model.channel_axis == 1:
            return frames_first(image, pixels)
        takes, matched = self._model.takes, _with_channels(pixels, channels)
        argument = argument_for(image, pixels, takes, steps)
        own_layout = (
            steps.takes == "auto" and not isinstance(image, Image.Image) and not argument.is_pil
        )
        if matched is pixels or own_layout or argument.white is None:
            return argument
        like = matched if isinstance(image, Tensor) else matched.movedim(0, -1).squeeze(-1).numpy()
        return argument_for(like, matched, takes, steps)

    def _without_preprocess(self, pixels: Tensor) -> MaskedImage:
        limits.check_pixels(pixels.shape[1:])
        floats = pixels.is_floating_point()
        if is_picture(pixels) and floats and (peak := float(pixels.abs().max())) > 16:
            raise ValueError(
                f"The image is float and reaches {peak:.4g}, so it may be in 0-255 or other units. "
                "Scale it, or pass preprocessed=True if the model takes it as it is."
            )
        x = _with_channels(
            as_photo(pixels) if is_picture(pixels) and not floats else pixels, self._channels
        )
        x = _checked(x / 255 if x.dtype == torch.uint8 else x.float())
        reading = "floats are left as they are" if floats else "8-bit pixels are scaled to 0-1"
        frame = Frame.whole(x.shape[1:], x.shape[1:])
        return MaskedImage.whole(
            x, _plain_colours(x), frame, f"there is no preprocess, so {reading}"
        )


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


def _check_contrast(colours: Colours, argument: Argument) -> None:
    """Refuse a transform that is meant for units about 255 times as large as a photo's."""
    if (span := float(colours.matrix.sum(1).abs().max())) < _LEAST_CONTRAST:
        raise ValueError(
            f"preprocess got {argument.words}, from 0 to {argument.white}, and leaves black and "
            f"white only {span:.2g} apart, so it expects larger values. Remove its division by "
            '255, or pass an array in its own units with Classifier(takes="array"). Colour files '
            "are read in 8 bits. If this is intended, pass its result with preprocessed=True."
        )


def _plain_colours(x: Tensor) -> Colours:
    if x.min() >= 0 and x.max() <= 1:
        return Colours.measured(torch.eye(len(x)), torch.zeros(len(x)))
    return Colours.guessed(x)


def _is_grey(pixels: Tensor) -> bool:
    return is_picture(pixels) and all(pixels[0].equal(plane) for plane in pixels[1:])


def _with_channels(pixels: Tensor, channels: int | None) -> Tensor:
    """Return a grey picture with one channel or with three. Any other is left as it is."""
    differs = channels in (1, 3) and channels != len(pixels)
    return pixels[:1].expand(channels or 1, -1, -1) if differs and _is_grey(pixels) else pixels
