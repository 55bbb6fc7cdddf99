"""What a hidden segment is replaced with, in the model's input space."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..base import limits
from ..base.defaults import FILLS
from .arrays import as_tensor
from .colours import Colours
from .segments import Segments

FillLike = str | Tensor | ArrayLike

# As shares of the range from black to white.
_UNNOTICED = 0.1
_SHIFT = 0.2


def make_fill(fill: FillLike, x: Tensor, segments: Segments, colours: Colours) -> Tensor:
    """Return the fill for a (C, …) input, with its shape and dtype.

    "haze" is halfway between "blur" and "gray", and "mean" is each segment's mean colour.
    """
    if not isinstance(fill, str):
        given = as_tensor(fill)
        if given.shape != x.shape or not given.isfinite().all():
            raise ValueError(
                f"The fill has shape {tuple(given.shape)} or holds NaN, but the model's input is "
                f"{tuple(x.shape)}. Give a finite tensor of that shape, or one of {FILLS}."
            )
        return given.to(x.dtype)
    limits.one_of("fill", fill, FILLS)
    per_channel = (-1,) + (1,) * (x.ndim - 1)
    if fill == "mean":
        result = torch.stack([segments.averaged(c) for c in x])
    elif fill == "blur":
        result = blur(x)
    elif fill == "haze":
        result = _haze(x, segments, colours)
    else:
        result = (colours.gray if fill == "gray" else colours.black).view(per_channel)
    return result.to(x.dtype).expand_as(x)


def _haze(x: Tensor, segments: Segments, colours: Colours) -> Tensor:
    """Return the mean of blur and gray, with another brightness where that would hide nothing."""
    per_channel = (-1,) + (1,) * (x.ndim - 1)
    black, span = colours.black.view(per_channel), colours.matrix.sum(1).view(per_channel)
    haze = (blur(x) + colours.gray.view(per_channel)) / 2
    same = ((haze - x).abs() < _UNNOTICED * span.abs()).all(0)
    blind = segments.sum(same) > 0.75 * segments.areas
    dark = segments.sum(((x - black) / span).mean(0)) < 0.25 * segments.areas
    return haze + span * segments.paint((blind * torch.where(dark, _SHIFT, -_SHIFT)).float())


def blur(x: Tensor) -> Tensor:
    """Return a float32 Gaussian blur of a (C, …) input, with reflected edges.

    σ is 10 pixels where the shorter of height and width is 224, and scales with it. The
    kernel reaches 3σ. It is applied by FFT, so the time does not grow with σ.
    """
    sigma = 10 * min(x.shape[-2:]) / 224
    result = x.float()
    for axis in range(1, x.ndim):
        n = x.shape[axis]
        radius = min(round(3 * sigma), n - 1)
        if radius == 0:
            continue
        taps = (-0.5 * (torch.arange(-radius, radius + 1).float() / sigma) ** 2).softmax(0)
        reflected = n - 1 - (n - 1 - torch.arange(-radius, n + radius).abs()).abs()
        length = -(-len(reflected) // 32) * 32  # FFTs are slow at awkward lengths
        kernel = torch.fft.rfft(taps, length)
        channels = []
        for channel in result.movedim(axis, -1):  # one at a time bounds the memory
            spectrum = torch.fft.rfft(channel[..., reflected], length) * kernel
            channels.append(torch.fft.irfft(spectrum, length)[..., 2 * radius : 2 * radius + n])
        result = torch.stack(channels).movedim(-1, axis)
    return result.contiguous()
