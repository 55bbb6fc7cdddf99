"""What a `preprocess` does to colours and to places, measured on synthetic pictures."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..image.colours import Colours
from ..image.frame import Frame, Size, Span

# Puts a picture, with values from 0 to 1 for black to white, through the transform. The picture
# is broadcast to the (C, …) shape of the user's image, and given that image's type and units.
Show = Callable[[Tensor], Tensor]
Array = NDArray[np.float64]

_LUMA = (0.299, 0.587, 0.114)


def measure_colours(show: Show, channels: int) -> Colours | None:
    """Return what the transform does to flat colours, or None if that is not affine."""
    swatches = [torch.zeros(channels), *torch.eye(channels), torch.full((channels,), 0.4)]
    outputs = (show(swatch.view(-1, 1, 1)) for swatch in swatches)
    black, *pure, middle = (
        x.flatten(0, -3)[:, x.shape[-2] // 2, x.shape[-1] // 2].clone() for x in outputs
    )
    matrix = torch.stack(pure, 1) - black[:, None]
    span = matrix.sum(1)
    affine = ((middle - black - 0.4 * span).abs() < 0.02 * span.abs()).all()
    return Colours.measured(matrix, black) if affine else None


def measure_frame(show: Show, size: Size, input_size: Size) -> Frame | None:
    """Return where the input lies in an image of that size, or None if no frame describes it.

    A ramp along each axis carries every pixel's place in its brightness. Where the transform bends
    brightness, that cannot be read, and only a plain resize is recognised, on a random pattern.
    """
    if len(size) != len(input_size):
        return None
    black, white = (show(torch.tensor(level)) for level in (0.0, 1.0))
    reach = (white - black).nan_to_num(0, 0, 0)
    channel = int(reach.abs().flatten(1).amax(1).argmax())
    cover = reach[channel].abs()
    lit = cover > 0.995 * cover.max()  # padding does not change

    def read(picture: Tensor) -> Tensor:
        return (show(picture)[channel] - black[channel]) / reach[channel]

    even = lit.any() and (read(torch.tensor(0.4))[lit] - 0.4).abs().max() < 0.01
    spans = [_span(read, lit, axis, n) for axis, n in enumerate(size)] if even else [None]
    if None not in spans:
        return Frame(size, input_size, tuple(span for span in spans if span))
    cells = tuple(max(2, min(12, n // 3, m // 3)) for n, m in zip(size, input_size, strict=True))
    blocks = torch.rand(cells, generator=torch.Generator().manual_seed(0)).round()
    pattern, whole = (
        Frame.whole(size, cells).to_original(blocks)[None],
        Frame.whole(size, input_size),
    )
    shown = show(pattern)
    return whole if shown.std() > 0 and shows(whole, pattern, shown, 0.75) else None


def _span(read: Callable[[Tensor], Tensor], lit: Tensor, axis: int, length: int) -> Span | None:
    """Fit place = scale · position + offset along one axis."""
    others = [n for n in range(lit.ndim) if n != axis]
    at = lit.sum(others).nonzero()[:, 0]
    low, high = 0.0, float(length)
    while len(at) > 1:
        ramp = ((torch.arange(length) + 0.5 - low) / (high - low)).clamp(0, 1)
        levels = read(ramp.view(-1, *[1] * (lit.ndim - 1 - axis))).where(lit, 0)
        means = levels.sum(others, keepdim=True) / lit.sum(others, keepdim=True).clamp_min(1)
        places = low + (high - low) * means.flatten()[at].double().numpy()
        # Filters bend the ramp at the ends.
        inner = slice(len(at) // 8, len(at) - len(at) // 8)
        positions, step = at.double().numpy()[inner] + 0.5, (high - low) / 255
        if not np.isfinite(places).all():
            return None
        scale, offset = np.polyfit(positions, places[inner], 1)
        bent = np.abs(places[inner] - scale * positions - offset).max() > max(
            abs(scale), 1, 2 * step
        )
        if bent or (levels - means).where(lit, 0).abs().max() > 0.02:
            return None
        first, last = int(at[0]), int(at[-1]) + 1
        start, end = sorted([scale * first + offset, scale * last + offset])
        if end - start > (high - low) / 4 or high - low < 256:
            if end - start < 0.5:
                return None
            # An end within the error of the fit lies on a pixel's edge, or on the image's.
            error = max(0.1, step / 4, abs(scale) / 4)
            start, end = (_snapped(v, length, error, abs(scale)) for v in (start, end))
            return (start, end, first, last) if scale > 0 else (start, end, last, first)
        low, high = start - 8 * step, end + 8 * step  # a small crop holds few of 255 levels
    return None


def _snapped(place: float, length: int, error: float, scale: float) -> float:
    if min(place, length - place) < max(error, 0.6 * scale):
        return 0 if place < length / 2 else length
    return round(place) if abs(place - round(place)) < error else round(float(place), 2)


def shows(frame: Frame, pixels: Tensor, x: Tensor, reach: float) -> bool:
    """Whether a (C, …) input is the image under that frame, up to a rising change of brightness.

    Any resampling keeps a pixel within the range of the image's pixels around its place: here,
    those within `reach` pixels of the coarser of the two. A grid of pixels is tried.
    """
    assert frame.spans
    dims = len(frame.spans)
    offsets = torch.linspace(-reach, reach, 7 if dims == 2 else 3)
    for axis, (a, b, c, d) in enumerate(frame.spans, 1):
        at = torch.linspace(min(c, d), max(c, d) - 1, math.ceil(600 ** (1 / dims))).round()
        scale = (b - a) / (d - c)
        around = (a + (at + 0.5 - c) * scale)[:, None] + offsets * max(abs(scale), 1)
        pixels = pixels.index_select(axis, around.flatten().long().clamp(0, pixels.shape[axis] - 1))
        x = x.index_select(axis, at.long())
    got, near = _brightness(x), _brightness(pixels)
    near = near.view([k for n in got.shape for k in (n, len(offsets))])
    near = near.permute(*range(0, 2 * dims, 2), *range(1, 2 * dims, 2)).flatten(dims).flatten(0, -2)
    # Equal ranks have equal brightness. Ties in the image take the whole range of their ranks.
    ranked, levels = near[:, near.shape[1] // 2].sort().values, got.flatten().sort().values
    slack = len(levels) // 25
    lowest = torch.searchsorted(ranked, near.amin(1)) - slack
    highest = torch.searchsorted(ranked, near.amax(1), right=True) + slack
    low, high = (levels[rank.clamp(0, len(levels) - 1)] for rank in (lowest, highest))
    beyond = (low - got.flatten()).maximum(got.flatten() - high)
    return bool((beyond > 0.15 * (levels[-1] - levels[0])).float().mean() < 0.02)


def _brightness(x: Tensor) -> Tensor:
    weights = _LUMA if len(x) == 3 else [1 / len(x)] * len(x)
    return (
        x.double() * x.new_tensor(weights, dtype=torch.float64).view(-1, *[1] * (x.ndim - 1))
    ).sum(0)
