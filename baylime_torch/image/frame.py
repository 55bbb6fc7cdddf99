"""The map between the image that the user gave and the model's input, both ways."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .arrays import as_tensor

Size = tuple[int, ...]
# Along one axis, the stretch of the user's image that the model sees and where it lies in the
# input: (start, end, start in the input, end in the input). Pixel i reaches from i to i + 1.
Span = tuple[float, float, float, float]
Corners = tuple[float, float, float, float]


@dataclass(frozen=True)
class Frame:
    """How resizing, cropping, padding and flipping took an image to the model's input.

    Attributes:
        original_size: (H, W), or (D, H, W), of the user's image, upright as a viewer shows it.
        input_size: The same for the model's input.
        spans: One for each axis, or None if the geometry is not known.
        why_unknown: In that case, the reason.
    """

    original_size: Size
    input_size: Size
    spans: tuple[Span, ...] | None
    why_unknown: str = ""

    @classmethod
    def whole(cls, original_size: Sequence[int], input_size: Sequence[int]) -> "Frame":
        """Return the frame of an image that is only resized, or is left as it is."""
        pairs = zip(original_size, input_size, strict=True)
        return cls(tuple(original_size), tuple(input_size), tuple((0, a, 0, b) for a, b in pairs))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Frame":
        """Return the frame whose `dataclasses.asdict` went through JSON."""
        spans = values["spans"] and tuple(map(tuple, values["spans"]))
        sizes = tuple(values["original_size"]), tuple(values["input_size"])
        return cls(*sizes, spans, values["why_unknown"])

    def of_size(self, original_size: Size) -> "Frame":
        """Return the frame for the same picture at another resolution."""
        scales = [new / old for new, old in zip(original_size, self.original_size, strict=True)]
        spans = self.spans and tuple(
            (a * k, b * k, c, d) for (a, b, c, d), k in zip(self.spans, scales, strict=True)
        )
        return replace(self, original_size=original_size, spans=spans)

    @property
    def cut_off(self) -> float:
        """The share of the user's image that the model does not see."""
        return 1 - math.prod(b - a for a, b, _, _ in self._known()) / math.prod(self.original_size)

    def share_of(self, mask: Tensor) -> float:
        """Return the share of the user's image that a mask of the input covers."""
        scale = math.prod(abs((b - a) / (d - c)) for a, b, c, d in self._known())
        return min(1.0, int(mask.sum()) * scale / math.prod(self.original_size))

    def to_input(
        self, values: Tensor | ArrayLike, outside: float = 0, *, average: bool = False
    ) -> Tensor:
        """Return a (…, H, W) map of the user's image at the size of the model's input.

        Args:
            values: A mask, a label map or a heat map. The dtype is kept.
            outside: The value of padding.
            average: Give each pixel the float64 mean of those that it covers, not the nearest.
        """
        return _resample(
            values, self._known(), self.original_size, self.input_size, outside, average
        )

    def to_original(self, values: Tensor | ArrayLike, outside: float = 0) -> Tensor:
        """Return a (…, h, w) map of the input at the user's size, `outside` where cut off."""
        return _resample(values, self._back(), self.input_size, self.original_size, outside, False)

    def box_to_input(self, box: Sequence[float]) -> Corners:
        """Return an (x0, y0, x1, y1) box of the user's image in the input. It is not clipped."""
        return _move(box, self._known())

    def box_to_original(self, box: Sequence[float]) -> Corners:
        """Return an (x0, y0, x1, y1) box of the input in the user's image. It is not clipped."""
        return _move(box, self._back())

    def __str__(self) -> str:
        sizes = " to ".join(
            " x ".join(map(str, s[::-1])) for s in (self.original_size, self.input_size)
        )
        if self.spans is None:
            return f"{sizes}, in an unknown way: {self.why_unknown}"
        padding = 1 - math.prod(abs(d - c) for _, _, c, d in self.spans) / math.prod(
            self.input_size
        )
        padded = f" and {padding:.0%} of the input padding" if padding >= 0.005 else ""
        return f"{sizes}, with {max(self.cut_off, 0):.0%} of the image cut off{padded}"

    def _known(self) -> tuple[Span, ...]:
        if self.spans is None:
            raise ValueError(
                f"Where the model's input lies in the image is not known: {self.why_unknown}. Work "
                f"at the size of the input, {self.input_size}, which BayLime.prepare(image).photo "
                "shows; a Box then needs original=False."
            )
        return self.spans

    def _back(self) -> list[Span]:
        return [(c, d, a, b) for a, b, c, d in self._known()]


def carried(values: Tensor, old: Frame | None, new: Frame | None) -> Tensor:
    """Return a map of one input where it lies in another input of an image of the same size.

    It is returned as it is if the two frames are equal, or cannot be related.
    """
    related = old and new and old.spans and new.spans and old.original_size == new.original_size
    if not (old and new and related) or old == new:
        return values
    return new.to_input(old.to_original(values), average=values.is_floating_point())


def known(frame: Frame | None) -> Frame:
    """Return a result's frame, which a file of format version 1 lacks."""
    if frame is None:
        raise ValueError(
            "This result was saved by version 0.1.0, which did not keep how the image was cropped. "
            "Work at the size of the model's input, or explain the image again."
        )
    return frame


def _move(box: Sequence[float], spans: Sequence[Span]) -> Corners:
    x0, y0, x1, y1 = map(float, box)
    (top, bottom), (left, right) = (
        sorted(c + (v - a) * (d - c) / (b - a) for v in ends)
        for (a, b, c, d), ends in zip(spans[-2:], ((y0, y1), (x0, x1)), strict=True)
    )
    return left, top, right, bottom


def _resample(
    values: Tensor | ArrayLike,
    spans: Sequence[Span],
    old: Size,
    new: Size,
    outside: float,
    average: bool,
) -> Tensor:
    result = as_tensor(values)
    if result.shape[-len(old) :] != old:
        raise ValueError(f"The map has shape {tuple(result.shape)}. Give one that ends in {old}.")
    shown = torch.ones((), dtype=torch.bool, device="cpu")
    for axis, (a, b, c, d) in enumerate(spans, -len(old)):
        edges = a + (torch.arange(new[axis] + 1, device="cpu").double() - c) * (b - a) / (d - c)
        centres = (edges[1:] + edges[:-1]) / 2
        shown = shown[..., None] & (centres >= min(a, b)) & (centres <= max(a, b))
        if average:
            result = _means(result.double().movedim(axis, -1), edges).movedim(-1, axis)
        else:
            result = result.index_select(axis, centres.long().clamp(0, old[axis] - 1))
    return result.masked_fill(~shown, outside)


def _means(rows: Tensor, edges: Tensor) -> Tensor:
    """Return the mean of each row between successive edges, from the row's integral."""
    edges = edges.clamp(0, rows.shape[-1])
    pixel = edges.long().clamp_max(rows.shape[-1] - 1)
    integral = rows.cumsum(-1)[..., pixel] - rows[..., pixel] * (pixel + 1 - edges)
    return (integral.diff() / edges.diff()).nan_to_num(0)
