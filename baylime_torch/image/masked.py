"""An image that is ready to be masked."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .colours import Colours
from .fills import FillLike, make_fill
from .segments import Segments


def checksum(values: Tensor) -> str:
    """Return the CRC-32 of a tensor's values as float32."""
    return f"{zlib.crc32(values.float().contiguous().numpy().data):08x}"


@dataclass(frozen=True, eq=False)
class Crop:
    """How the image that the user gave became the model's input.

    Attributes:
        source_size: (H, W) before preprocessing.
        apply: Resizes and crops a map of that size as the image was.
    """

    source_size: tuple[int, int]
    apply: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class MaskedImage:
    """A model's input, its segments and their replacement, on the CPU.

    Attributes:
        input: (C, H, W) or (C, D, H, W), as the model takes it.
        photo: (H, W, 3) or (D, H, W, 3) uint8: the same pixels, as people see them.
        colours: The map between the two.
        segments: The features.
        fill: What hidden segments show; shaped like `input`, and equal to it outside them.
        fill_name: The fill's name, or "custom".
        crop: The way from the user's image to `input`, where it was preprocessed here.
    """

    input: Tensor
    photo: Tensor
    colours: Colours
    segments: Segments
    fill: Tensor
    fill_name: str
    crop: Crop | None = None

    def with_fill(self, fill: FillLike) -> "MaskedImage":
        """Return this image with another fill."""
        values = make_fill(fill, self.input, self.segments, self.colours)
        if self.segments.index.min() < 0:
            values = torch.where(self.segments.index < 0, self.input, values)
        name = fill if isinstance(fill, str) else "custom"
        return replace(self, fill=values.contiguous(), fill_name=name)

    def digest(self) -> str:
        """Return a checksum of the input and, unless it has a name, the fill."""
        parts = [self.input, self.fill] if self.fill_name == "custom" else [self.input]
        return "".join(map(checksum, parts))
