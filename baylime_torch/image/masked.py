"""An image that is ready to be masked."""

import zlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .colours import Colours
from .fills import FillLike, make_fill
from .frame import Frame
from .segments import Segments


def checksum(values: Tensor) -> str:
    """Return the CRC-32 of a tensor's values as float32."""
    return f"{zlib.crc32(values.float().contiguous().numpy().data):08x}"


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
        frame: Where `input` lies in the user's image.
        reading: How that image was read, in words.
        preprocessed: Whether it was given as the model's input.
        came_channels_last: Whether its channels were moved first, with no word from the user.
    """

    input: Tensor
    photo: Tensor
    colours: Colours
    segments: Segments
    fill: Tensor
    fill_name: str
    frame: Frame | None = None
    reading: str = ""
    preprocessed: bool = False
    came_channels_last: bool = False

    @classmethod
    def whole(cls, x: Tensor, colours: Colours, frame: Frame, reading: str) -> "MaskedImage":
        """Return an input as one segment, which is its own fill."""
        one = Segments(torch.zeros((), dtype=torch.int64).expand(x.shape[1:]), torch.arange(1))
        return cls(x, colours.photo(x), colours, one, x, "custom", frame, reading)

    def with_fill(self, fill: FillLike) -> "MaskedImage":
        """Return this image with another fill."""
        values = make_fill(fill, self.input, self.segments, self.colours)
        if self.segments.index.min() < 0:
            values = torch.where(self.segments.index < 0, self.input, values)
        name = fill if isinstance(fill, str) else "custom"
        return replace(self, fill=values.contiguous(), fill_name=name)

    def describe(self) -> str:
        """Return the preprocessing in one line: the sizes, the share cut off, the normalisation."""
        std = 1 / self.colours.matrix.sum(1)
        mean, deviation = (
            ", ".join(f"{round(v, 5) + 0:.3g}" for v in values.tolist()[:4])
            for values in (-self.colours.black * std, std)
        )
        return f"{self.frame}; mean ({mean}), std ({deviation})"

    def digest(self) -> str:
        """Return a checksum of the input and, unless it has a name, the fill."""
        parts = [self.input, self.fill] if self.fill_name == "custom" else [self.input]
        return "".join(map(checksum, parts))
