"""How colours map to a model's input, so that plots can show the photo and fills can be black."""

from dataclasses import dataclass

import torch
from torch import Tensor

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True, eq=False)
class Colours:
    """The affine map input = matrix · colour + black, for colours from 0 to 1.

    Attributes:
        matrix: (C, K), from the K channels of the photo to the C of the input.
        black: (C,) the input for a black pixel.
        gray: (C,) the input that the "gray" fill uses.
    """

    matrix: Tensor
    black: Tensor
    gray: Tensor

    @classmethod
    def measured(cls, matrix: Tensor, black: Tensor) -> "Colours":
        """Return a known map. Gray is zero if zero is a middling colour, else mid-gray."""
        white = black + matrix.sum(1)
        if torch.linalg.matrix_rank(matrix, rtol=1e-3) < matrix.shape[1]:  # it made the photo grey
            matrix = (white - black).diag()
        centred = ((-black / (white - black) - 0.5).abs() < 0.25).all()
        return cls(matrix, black, torch.zeros_like(black) if centred else (black + white) / 2)

    @classmethod
    def guessed(cls, x: Tensor) -> "Colours":
        """Return the usual normalisation that fits a preprocessed (C, …) image; gray is zero.

        One that gives 8-bit levels wins, then one that stays in range, then a plain stretch.
        """
        flat = x.flatten(1).float()
        ones = flat.new_ones(len(x))
        usual = [(0 * ones, ones), (-ones, 2 * ones), (0 * ones, 255 * ones)]
        if len(x) == 3:
            for at, (mean, std) in enumerate(
                [(_IMAGENET_MEAN, _IMAGENET_STD), (_CLIP_MEAN, _CLIP_STD)], start=2
            ):
                span = 1 / flat.new_tensor(std)
                usual.insert(at, (-flat.new_tensor(mean) * span, span))
        low, high = flat.amin(1), flat.amax(1)
        fits = [
            (black, span)
            for black, span in usual
            if ((low - black) / span).min() > -0.02 and 0.1 < ((high - black) / span).max() < 1.02
        ]
        some = flat[:, :: max(1, flat.shape[1] // 499)].T
        exact = [(b, s) for b, s in fits if _whole((some - b) / s * 255)]
        if len(x) == 3:  # one stretch for all, which keeps the hues
            low, high = low.min() * ones, high.max() * ones
        stretch = low, torch.where(high > low, high - low, ones)
        black, span = [*exact, *fits, stretch][0]
        return cls(span.diag(), black, 0 * ones)

    def undo(self, x: Tensor) -> Tensor:
        """Return the (K, …) colours of a (C, …) input."""
        colours = torch.linalg.pinv(self.matrix) @ (x.flatten(1).float() - self.black[:, None])
        return colours.view(-1, *x.shape[1:])

    def photo(self, x: Tensor) -> Tensor:
        """Return a (C, …) input as (…, 3) uint8. Many bands are averaged in three groups."""
        colours = self.undo(x)
        if len(colours) < 3:
            colours = colours.mean(0, keepdim=True).expand(3, *colours.shape[1:])
        elif len(colours) > 3:
            colours = torch.stack([group.mean(0) for group in colours.tensor_split(3)])
            colours = (colours - colours.min()) / (colours.max() - colours.min()).clamp_min(1e-12)
        return torch.stack((colours * 255).round_().clamp_(0, 255).byte().unbind(), -1)


def _whole(levels: Tensor) -> bool:
    return bool((levels - levels.round()).abs().max() < 0.02)
