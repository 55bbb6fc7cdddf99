"""What a hidden segment is replaced with, in the model's input space."""

import torch
from numpy.typing import ArrayLike
from scipy.fft import next_fast_len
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
        return given.to(x.dtype, copy=True)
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
    haze = blur(x).add_(colours.gray.view(per_channel)).mul_(0.5)
    same = (haze - x).div_(span).abs_().amax(0) < _UNNOTICED
    blind = segments.sum(same) > 0.75 * segments.areas
    if not blind.any():
        return haze
    dark = segments.sum((x - black).div_(span).mean(0)) < 0.25 * segments.areas
    return haze.addcmul_(span, segments.paint((blind * torch.where(dark, _SHIFT, -_SHIFT)).float()))


def blur(x: Tensor) -> Tensor:
    """Return a float32 Gaussian blur of a (C, …) input, with reflected edges.

    σ is 10 pixels where the shorter of height and width is 224, and scales with it. The
    kernel reaches 3σ. It is applied by FFT, so the time does not grow with σ.
    """
    sigma = 10 * min(x.shape[-2:]) / 224
    radii = [min(round(3 * sigma), n - 1) for n in x.shape[1:]]
    # FFTs are slow at awkward lengths.
    lengths = [next_fast_len(n + 2 * r, real=True) for n, r in zip(x.shape[1:], radii, strict=True)]
    gain = torch.ones(())
    for radius, length in zip(radii, lengths, strict=True):
        taps = (-0.5 * (torch.arange(-radius, radius + 1).float() / sigma) ** 2).softmax(0)
        gain = gain[..., None] * torch.fft.fft(taps, length)
    gain = gain[..., : lengths[-1] // 2 + 1]
    margins = [radius for radius in radii[::-1] for _ in "<>"]
    kept = tuple(slice(2 * r, 2 * r + n) for n, r in zip(x.shape[1:], radii, strict=True))
    padded = (torch.nn.functional.pad(c[None].float(), margins, "reflect")[0] for c in x)
    spectra = (torch.fft.rfftn(channel, lengths) * gain for channel in padded)
    return torch.stack([torch.fft.irfftn(spectrum, lengths)[kept] for spectrum in spectra])
