"""Read a folder of recorded model responses and converged LIME weights.

The folder holds crops `00.png` onwards, `segments.npz`, `masks.npz` and one
`<timm name>.npz` per model; docs/estimator.md lists the arrays.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from baylime_torch.bayes.samples import Geometry, Samples, kernel_weights
from baylime_torch.evaluation.peers import ridge

KERNEL_WIDTH = 0.25
FILLS = ("gray", "blur")
MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
BLOCK = 128  # Paired masks are independent repeats only in whole blocks of this many.


@dataclass(frozen=True, eq=False)
class Case:
    """One model's recorded answers for one crop and fill.

    Attributes:
        model: The timm name.
        photo: The crop's number.
        path: The crop's file.
        fill: One of FILLS.
        target: The explained class.
        segments: (H, W) labels from 0 to S − 1.
        geometry: Where the segments lie.
        masks: (2, N, S) bool: random, then paired.
        scores: (2, N) log-odds of the target under those masks.
        weights: (2, S) converged weights of the probability, then of the log-odds.
    """

    model: str
    photo: int
    path: Path
    fill: str
    target: int
    segments: Tensor
    geometry: Geometry
    masks: Tensor
    scores: Tensor
    weights: Tensor

    def image(self) -> Tensor:
        """Return the (3, H, W) crop as the model was given it."""
        pixels = torch.from_numpy(np.array(Image.open(self.path).convert("RGB")))
        return (pixels.permute(2, 0, 1) / 255 - MEAN) / STD

    def truth(self, sigmoid: bool = True) -> Tensor:
        """Return the (S,) converged weights of the probability, or else of the log-odds."""
        return self.weights[0 if sigmoid else 1]

    def samples(
        self, count: int, repeat: int = 0, *, paired: bool = True, sigmoid: bool = True
    ) -> Samples:
        """Return `count` recorded samples that no other `repeat` of that count shares."""
        start = repeat * -(-count // BLOCK) * BLOCK
        if start + count > self.scores.shape[1]:
            raise ValueError(f"Too few samples are recorded for repeat {repeat} of {count}.")
        rows = int(paired), slice(start, start + count)
        return Samples(self.masks[rows], self.scores[rows], sigmoid)


def load_cases(folder: Path, photos: Iterable[int] | None = None) -> list[Case]:
    """Return a case for each model and fill, on the given photos or on all."""
    segments = torch.from_numpy(np.load(folder / "segments.npz")["segments"]).long()
    masks = torch.from_numpy(np.load(folder / "masks.npz")["masks"])
    chosen = range(len(segments)) if photos is None else photos
    geometries = {photo: _geometry(segments[photo]) for photo in chosen}
    cases = []
    for file in sorted(folder.glob("*.npz")):
        if file.stem in ("segments", "masks"):
            continue
        arrays = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
        for photo, geometry in geometries.items():
            size = len(geometry.areas)
            cases += [
                Case(
                    model=file.stem,
                    photo=photo,
                    path=folder / f"{photo:02}.png",
                    fill=fill,
                    target=int(arrays["target"][photo]),
                    segments=segments[photo],
                    geometry=geometry,
                    masks=masks[..., :size],
                    scores=arrays["responses"][photo, index].double(),
                    weights=arrays["weights"][photo, index, :, :size].double(),
                )
                for index, fill in enumerate(FILLS)
            ]
    return cases


def lime_weights(samples: Samples, kernel_width: float = KERNEL_WIDTH) -> Tensor:
    """Return the (S,) weights of the `lime` package: weighted ridge regression, penalty 1."""
    kernel = kernel_weights(samples.masks, kernel_width).clamp_min(1e-300)
    return ridge(samples.masks, samples.outputs, kernel)


def error(weights: Tensor, truth: Tensor) -> float:
    """Return ‖ŵ − w‖ / ‖w‖."""
    return float((weights - truth).norm() / truth.norm())


def _geometry(segments: Tensor) -> Geometry:
    labels = segments.flatten()
    counts = labels.bincount().double()
    pixels = torch.cartesian_prod(*(torch.arange(side) + 0.5 for side in segments.shape)).double()
    sums = pixels.new_zeros(len(counts), 2).index_add(0, labels, pixels)
    return Geometry(sums / counts[:, None] / max(segments.shape), counts / counts.sum())
