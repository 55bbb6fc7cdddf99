"""Read a folder of recorded model responses and converged LIME weights.

record.py makes such a folder, and docs/estimator.md lists its arrays. The default estimator reads
more of a model than those hold, so its samples are drawn afresh, and kept in CACHE.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor

import baylime_torch as bl
from baylime_torch.bayes.hadamard import block_rows
from baylime_torch.bayes.samples import Geometry, Samples, kernel_weights
from baylime_torch.bayes.selection import ridge
from baylime_torch.results.record import geometry_of

KERNEL_WIDTH = 0.25
MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
CACHE = Path(os.environ.get("BAYLIME_SAMPLES", "out/samples"))
# The calls that are no samples: the whole image, the blank one, three checks of the tuned copy,
# and one pass with gradients.
CHECKS = 8
_FILLS = ("gray", "blur")  # of a file that names none
_REFERENCE_ERROR = 0.05  # of the converged weights, over their length, where a file gives none


@cache
def explainer(model: str) -> bl.BayLime:
    """Return the default explainer of a timm model that takes crops as `read_crop` gives them."""
    return bl.BayLime(timm.create_model(model, pretrained=True).eval(), progress=False)


@dataclass(frozen=True, eq=False)
class Case:
    """One model's recorded answers for one crop and fill.

    Attributes:
        model: The timm name.
        photo: The crop's number.
        path: The crop's file.
        fill: Its name.
        target: The explained class.
        segments: (H, W) labels from 0 to S − 1.
        masks: (2, N, S) bool: random, then paired. The second may be absent.
        scores: (2, N) log-odds of the target under those masks.
        weights: (2, S) converged weights of the probability, then of the log-odds.
        errors: (2, S) their own standard errors.
    """

    model: str
    photo: int
    path: Path
    fill: str
    target: int
    segments: Tensor
    masks: Tensor
    scores: Tensor
    weights: Tensor
    errors: Tensor

    def image(self) -> Tensor:
        """Return the (3, H, W) crop as the model was given it."""
        return read_crop(self.path)

    def truth(self, sigmoid: bool = True) -> Tensor:
        """Return the (S,) converged weights of the probability, or else of the log-odds."""
        return self.weights[0 if sigmoid else 1]

    def random(self, count: int, sigmoid: bool = True) -> list[Samples]:
        """Return up to eight disjoint runs of `count` recorded random masks."""
        runs = zip(self.masks[0].split(count), self.scores[0].split(count), strict=True)
        return [Samples(masks, scores, sigmoid) for masks, scores in runs if len(masks) == count][
            :8
        ]

    def explained(self, count: int = 2) -> bl.Explanation:
        """Return the default explanation from at least `count` masks. The model runs only once."""
        file = CACHE / f"{self.model}-{self.path.parent.name}-{self.photo:02}-{self.fill}.baylime"
        found = bl.load(file) if file.exists() else None
        if found is None or found.settings.n_samples < count:
            lime, image = replace(explainer(self.model), fill=self.fill), self.image()
            if found is None:
                options = {"segments": self.segments, "n_samples": count, "seed": self.photo}
                found = lime.explain(image, target=self.target, **options)
            else:
                found = lime.extend(found, image, count - found.settings.n_samples)
            CACHE.mkdir(parents=True, exist_ok=True)
            found.save(file)
        return found

    def paired(self, count: int, total: int = 2) -> tuple[list[Samples], Geometry]:
        """Return disjoint runs of `count` masks, each from a block's start, in `total` or more."""
        found = self.explained(total)
        block = 2 * block_rows(len(found.partition))
        last = max(found.samples.detailed - count, 0)  # later masks have no cells and no rivals
        starts = range(0, last + 1, -(-count // block) * block)
        rows = [torch.arange(start, start + count) for start in starts]
        runs = [found.samples.at(run) for run in rows if run[-1] < found.settings.n_samples]
        return runs, geometry_of(found.partition, found.samples.cells)


def read_crop(path: Path) -> Tensor:
    """Return a crop as every model is given it, (3, H, W)."""
    pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB")))
    return (pixels.permute(2, 0, 1) / 255 - MEAN) / STD


def load_cases(folder: Path, photos: Iterable[int] | None = None) -> list[Case]:
    """Return a case for each model and recorded photo. Photos take the recorded fills in turn."""
    segments = torch.from_numpy(np.load(folder / "segments.npz")["segments"]).long()
    masks = torch.from_numpy(np.load(folder / "masks.npz")["masks"])
    chosen, cases = list(range(len(segments)) if photos is None else photos), []
    for file in sorted(set(folder.glob("*.npz")) - {folder / "segments.npz", folder / "masks.npz"}):
        arrays = dict(np.load(file))
        fills = arrays.get("fills", _FILLS)
        for photo in (photo for photo in chosen if arrays["target"][photo] >= 0):
            size, at = int(segments[photo].max()) + 1, photo % len(fills)
            scores = torch.from_numpy(arrays["responses"][photo, at]).double()
            weights = torch.from_numpy(arrays["weights"][photo, at, :, :size]).double()
            errors = _REFERENCE_ERROR * weights.square().mean(1, True).sqrt().expand_as(weights)
            if "errors" in arrays:
                errors = torch.from_numpy(arrays["errors"][photo, at, :, :size]).double()
            case = Case(
                model=file.stem,
                photo=photo,
                path=folder / f"{photo:02}.png",
                fill=str(fills[at]),
                target=int(arrays["target"][photo]),
                segments=segments[photo],
                masks=masks[: len(scores), : scores.shape[1], :size],
                scores=scores,
                weights=weights,
                errors=errors,
            )
            cases.append(case)
    return cases


def half_of(folder: Path, second: bool) -> list[Case]:
    """Return the cases of the photos that constants are fitted on, or of the other half."""
    count = len(list(folder.glob("*.png")))
    return load_cases(folder, range(count // 2, count) if second else range(count // 2))


def lime_weights(samples: Samples, kernel_width: float = KERNEL_WIDTH) -> Tensor:
    """Return the (S,) weights of the `lime` package: weighted ridge regression, penalty 1."""
    kernel = kernel_weights(samples.masks, kernel_width).clamp_min(1e-300)
    return ridge(samples.masks, samples.outputs, kernel)


def off_by(truth: Tensor, share: float, seed: int) -> Tensor:
    """Return the weights plus Gaussian noise whose length is this share of theirs."""
    noise = torch.randn(len(truth), generator=torch.Generator().manual_seed(seed)).double()
    return truth + share * truth.norm() * noise / noise.norm()


def error(weights: Tensor, truth: Tensor) -> float:
    """Return ‖ŵ − w‖ / ‖w‖."""
    return float((weights - truth).norm() / truth.norm())
