"""Turning what a user gives as a prior into per-segment shapes."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..bayes.prior import Prior, Shapes
from ..image.arrays import resize
from ..image.frame import Frame, Size, carried, known
from ..image.maps import is_drawn, read_map
from ..image.segments import Segments

# None, a name, a heat map, a Captum attribution, an Explanation, a list or dict of these,
# or a Prior.
PriorLike = Any


def resolve_prior(
    spec: PriorLike, segments: Segments, frame: Frame | None, compute: Callable[[Any], Any]
) -> Prior | Shapes | None:
    """Return the prior for these segments.

    Args:
        spec: What the user gave.
        segments: Of the image being explained.
        frame: Applied to maps that have the proportions of the image before preprocessing.
        compute: Turns a name or a Captum attribution into a map, (S,) values, or None to skip it.
    """
    if isinstance(spec, Prior):
        if len(spec.mean) != len(segments):
            raise ValueError(
                f"The Prior has {len(spec.mean)} means but there are {len(segments)} segments. "
                "Give the label map that it was made for, or use a heat map as the prior."
            )
        return spec
    names, rows = [], []
    for name, source in named_sources(spec).items():
        if isinstance(source, Prior):
            raise ValueError("A Prior cannot be combined with other priors. Give it alone.")
        if hasattr(source, "as_prior"):
            values = segment_sums(
                carried(source.as_prior(), getattr(source, "frame", None), frame), segments
            )
        elif _is_map(source):
            values = segment_sums(source, segments, frame, framed=True)
        elif (computed := compute(source)) is not None:
            values = segment_sums(computed, segments, None)
        else:
            continue
        names.append(name)
        rows.append(values)
    return Shapes(tuple(names), torch.stack(rows)) if rows else None


def named_sources(spec: PriorLike) -> dict[str, Any]:
    """Return each part of a prior under the name that its trust is reported by."""
    if isinstance(spec, Mapping):
        return {str(name): source for name, source in spec.items() if source is not None}
    sources = spec if isinstance(spec, list | tuple) else [spec]
    seen: Counter[str] = Counter()
    named = {}
    for source in sources:
        if source is not None:
            name = _name(source)
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = source
    return named


def _is_map(source: Any) -> bool:
    return isinstance(source, Tensor | np.ndarray) or is_drawn(source)


def _name(source: Any) -> str:
    if _is_map(source):
        return "heatmap"
    if isinstance(source, str):
        return "gradcam" if source == "auto" else source
    source = getattr(source, "func", source)  # a partial
    source = getattr(source, "__self__", source)  # a bound method
    return getattr(source, "__name__", type(source).__name__).strip("<>")


def segment_sums(
    heatmap: Any, segments: Segments, frame: Frame | None = None, framed: bool = False
) -> Tensor:
    """Return the (S,) sums of a map of any resolution over the segments.

    Channels, first or last, are added up. A vector of S values is returned as it is. If
    `framed`, a map with other proportions than the input is refused for want of a frame.
    """
    values = read_map(heatmap, "heat map").double()
    size = tuple(segments.index.shape)
    if not values.isfinite().all():
        raise ValueError("The heat map holds NaN or infinity. Replace them, as with nan_to_num().")
    if values.shape == (len(segments),):
        return values
    shape = tuple(values.shape)
    while values.ndim > len(size) and len(values) == 1:
        values = values[0]
    if values.ndim == len(size) + 1:
        last = values.shape[1:] != size and values.shape[-1] <= 4 < len(values)
        values = values.sum(-1 if last or values.shape[:-1] == size != values.shape[1:] else 0)
    # Captum's Grad-CAM on a layer of tokens gives (1, 1, channels), which is no map.
    if values.ndim != len(size) or not values.numel() or min(values.shape[-2:]) == 1 < min(size):
        raise ValueError(
            f"The heat map has shape {shape}, which is not a map of an image of size {size}. "
            "Give one map, at any resolution; for transformers, use prior='gradcam'."
        )
    shape = tuple(values.shape)
    if framed and _mismatch(shape, size) > 0.1:
        frame = known(frame)
    if (
        frame
        and (shape != size or (frame.spans and is_drawn(heatmap)))
        and _is_of_original(shape, frame)
    ):
        values = frame.to_input(resize(values, frame.original_size), average=True)
    return segments.sum(resize(values, size))


def _mismatch(shape: Size, other: Size) -> float:
    """Return how far two sizes are from having the same proportions."""
    return float(np.ptp(np.log(shape) - np.log(other))) if len(shape) == len(other) else math.inf


def _is_of_original(shape: Size, frame: Frame) -> bool:
    """Whether a map is of the user's whole image, and not of the crop that the model sees."""
    closer = _mismatch(shape, frame.original_size) < _mismatch(shape, frame.input_size) - 1e-9
    return closer or shape == frame.original_size
