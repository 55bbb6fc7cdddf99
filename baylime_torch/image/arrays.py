"""Arrays and tensors as (C, H, W) or (C, D, H, W), whichever way they were laid out."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_FRAMES_FIRST = "For a video with its frames first, say Classifier(net, channel_axis=1)."


def as_tensor(values: Tensor | ArrayLike) -> Tensor:
    """Return a detached CPU tensor. It may share memory with `values`, so do not write to it."""
    if isinstance(values, Tensor):
        return values.detach().cpu().as_subclass(Tensor)
    array = np.asarray(values)
    if array.dtype.kind not in "buif":
        raise ValueError(f"Expected an array of numbers, but got a {type(values).__name__}.")
    # A copy, as torch takes neither negative strides, read-only memory nor big-endian numbers.
    wide = array.dtype.kind == "u" and array.itemsize > 1
    return torch.from_numpy(array.astype(np.int64 if wide else array.dtype.newbyteorder("=")))


def channels_first(
    image: Tensor | ArrayLike, channels: int | None, dims: int | None, axis: int | None = None
) -> Tensor:
    """Return an image as (C, H, W), or a volume as (C, D, H, W).

    Args:
        image: With the channel axis first, last or absent; or a batch of one image.
        channels: How many channels the model's first layer takes, if that is known.
        dims: 2 if the model takes images and 3 if it takes volumes, if that is known.
        axis: Where the model has its channels, if that was declared.
    """
    x = as_tensor(image)
    shape = tuple(x.shape)
    if axis == 1:
        if x.ndim < 4 or x.shape[:-4].numel() != 1:
            raise ValueError(f"The image has shape {shape}, but channel_axis=1 takes (D, C, H, W).")
        return x.reshape(shape[-4:]).movedim(1, 0)
    picture_batch = x.ndim == 4 and dims != 3 and (dims == 2 or bool({1, 3} & {*shape[1::2]}))
    if (x.ndim == 5 or picture_batch) and len(x) == 1:
        x = x[0]
    if x.ndim == 2 or (x.ndim == 3 and dims == 3):
        return x[None]
    if x.ndim not in (3, 4):
        raise ValueError(
            f"The image has shape {shape}. Give one image as (C, H, W), (H, W, C) or (H, W), "
            "or one volume as (C, D, H, W)."
        )
    if x.ndim == 4 and dims == 2 and len(x) != channels:
        raise ValueError(
            f"The image has shape {shape}: a batch. Explain one image at a time. {_FRAMES_FIRST}"
        )
    first, last = x.shape[0], x.shape[-1]
    if x.ndim == 4 and axis is None and channels not in (first, last):
        colours = x.shape[1] == channels if channels else x.shape[1] in (1, 3) and first > 1
        if colours:
            raise ValueError(
                f"The image has shape {shape}, but a volume is (C, D, H, W); say channel_axis=0 if "
                f"this is one. {_FRAMES_FIRST}"
            )
    for at_first, at_last in ((first == channels, last == channels), (first <= 4, last <= 4)):
        if at_first != at_last:
            return x if at_first else x.movedim(-1, 0)
    if axis is not None:
        return x.movedim(axis, 0)
    if isinstance(image, Tensor) or 4 < first < min(x.shape[1:]):
        return x
    if 4 < last < min(x.shape[:-1]):
        return x.movedim(-1, 0)
    raise ValueError(
        f"An array of shape {shape} could have its channels first or last. Pass a torch "
        "tensor with the channels first."
    )


def has_channels_last(image: Tensor | ArrayLike, x: Tensor) -> bool:
    """Whether `channels_first` moved several channels from the end of `image` to make `x`."""
    if len(x) == 1:
        return False
    first, last = x.squeeze().shape, x.movedim(0, -1).squeeze().shape
    if first == last:  # only the values tell
        return not as_tensor(image).reshape(x.shape).equal(x)
    return tuple(n for n in np.shape(image) if n > 1) == last


def resize(values: Tensor, size: tuple[int, ...]) -> Tensor:
    """Return an (H, W) or (D, H, W) map at another size: interpolated up, averaged down."""
    if values.shape == size:
        return values
    shrinks = all(new <= old for new, old in zip(size, values.shape, strict=True))
    mode = "area" if shrinks else ("bilinear", "trilinear")[len(size) - 2]
    return torch.nn.functional.interpolate(values[None, None], size, mode=mode)[0, 0]
