"""Whether weights predict what the model does when segments are hidden.

Each function takes the model under removals and (S,) weights w. f(z) is the output under mask z.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..base import limits
from ..image.fills import FillLike
from .attribution import ranking
from .removals import Removals


@dataclass(frozen=True, eq=False)
class Curve:
    """The output as segments are hidden or shown one by one, the most positive first.

    Attributes:
        values: (S + 1,) outputs, after 0 to S segments.
        pixels: (S + 1,) shares of the segmented pixels that those steps have changed.
    """

    values: Tensor
    pixels: Tensor

    @property
    def area(self) -> float:
        """The area under the curve by trapezoids, with each step 1 / S wide."""
        return float(torch.trapezoid(self.values)) / (len(self.values) - 1)

    @property
    def area_by_pixels(self) -> float:
        """The area with each step as wide as its segment: for comparing across segmentations."""
        return float(torch.trapezoid(self.values, self.pixels))

    def __float__(self) -> float:
        return self.area

    def __repr__(self) -> str:
        return f"Curve(area={self.area:.4g}, steps={len(self.values) - 1})"


def deletion(model: Removals, weights: Tensor, *, fill: FillLike = "black") -> Curve:
    """Return the output as segments are hidden. A lower area is better."""
    top = _leading(weights)
    return _curve(model, weights, top, ~top, fill)


def insertion(model: Removals, weights: Tensor, *, fill: FillLike = "blur") -> Curve:
    """Return the output as segments are shown, starting from the fill. A higher area is better."""
    top = _leading(weights)
    return _curve(model, weights, top, top, fill)


def faithfulness_correlation(
    model: Removals,
    weights: Tensor,
    *,
    share: float = 0.2,
    n_samples: int = 100,
    seed: int = 0,
    fill: FillLike = "gray",
) -> float:
    """Return Pearson's r of Σ_{j∈A} wⱼ with f(all) − f(all but A). Higher is better.

    A runs over `n_samples` random sets, each a `share` of the segments.
    """
    hidden = _draws(model, n_samples, seed).argsort(1) < _count(model, share)
    drops = model.whole - model.values(~hidden, fill)
    return correlation(hidden.double() @ weights, drops)


def infidelity(
    model: Removals,
    weights: Tensor,
    *,
    rescale: bool = True,
    n_samples: int = 100,
    seed: int = 0,
    fill: FillLike = "gray",
) -> float:
    """Return the mean of (β Σ_{j∈A} wⱼ − (f(all) − f(all but A)))². Lower is better.

    A holds each segment with probability ½. β is the best factor that is not negative, since most
    maps have no units; without `rescale` it is 1.
    """
    hidden = _draws(model, n_samples, seed) < 0.5
    drops = model.whole - model.values(~hidden, fill)
    guesses = hidden.double() @ weights
    if rescale:
        guesses *= (guesses @ drops / (guesses @ guesses)).nan_to_num(0.0).clamp_min(0)
    return float((guesses - drops).square().mean())


def comprehensiveness(
    model: Removals, weights: Tensor, *, share: float = 0.3, fill: FillLike = "gray"
) -> float:
    """Return f(all) − f(all but the top `share` of segments). Higher is better."""
    return model.whole - float(model.values(ranking(weights)[None] >= _count(model, share), fill))


def sufficiency(
    model: Removals, weights: Tensor, *, share: float = 0.3, fill: FillLike = "gray"
) -> float:
    """Return f(all) − f(the top `share` of segments alone). Lower is better."""
    return model.whole - float(model.values(ranking(weights)[None] < _count(model, share), fill))


def monotonicity(model: Removals, weights: Tensor, *, fill: FillLike = "gray") -> float:
    """Return the share of insertion steps that gain no less than the next. Higher is better."""
    gains = insertion(model, weights, fill=fill).values.diff()
    return float((gains[:-1] >= gains[1:]).double().mean())


def auc_tp(model: Removals, weights: Tensor, *, fill: FillLike = "gray") -> float:
    """Return the area under the threshold-performance curve. Lower is better.

    Performance is 1 at a deletion step where the model's decision for the target stands, else 0.
    A plain value is no decision, nor is there one to undo for a label that is off: both are NaN.
    """
    top, (aim,) = _leading(weights), model.game.aims
    threshold = 0.5 if model.sigmoid else 0.0
    yes_or_no = aim.readout.task == "multilabel" or not isinstance(aim.target, int)
    if not aim.readout.has_odds or (yes_or_no and model.whole <= threshold):
        return math.nan
    if yes_or_no:
        stands = model.values(~top, fill) > threshold
    else:
        places = model.places(~top, fill)
        stands = places <= places[0]
    return Curve(stands.double(), _pixels(model, top)).area


def correlation(a: Tensor, b: Tensor) -> float:
    """Return Pearson's r of two vectors; NaN if either is constant but for rounding."""
    if any(v.max() - v.min() <= 1e-12 * v.abs().max() for v in (a, b)):
        return math.nan
    return float(torch.stack([a, b]).corrcoef()[0, 1])


def _leading(weights: Tensor) -> Tensor:
    """Return (S + 1, S) masks: row k is true on the k most positive weights."""
    return ranking(weights) < torch.arange(len(weights) + 1)[:, None]


def _curve(model: Removals, weights: Tensor, top: Tensor, shown: Tensor, fill: FillLike) -> Curve:
    if not weights.any():
        return Curve(*weights.new_full((2, len(top)), math.nan))
    return Curve(model.values(shown, fill), _pixels(model, top))


def _pixels(model: Removals, masks: Tensor) -> Tensor:
    areas = model.game.image.segments.areas
    return masks.double() @ areas / areas.sum()


def _count(model: Removals, share: float) -> int:
    if not 0 < share < 1:
        raise ValueError(f"share is {share}. Give a fraction between 0 and 1, such as 0.3.")
    return max(1, math.floor(share * len(model) + 1e-9))


def _draws(model: Removals, n_samples: int, seed: int) -> Tensor:
    # A stream of its own: with the same seed, no explainer is tested on the masks that it saw.
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[0xF1DE]))
    return torch.from_numpy(rng.random((limits.check_samples(n_samples, len(model)), len(model))))
