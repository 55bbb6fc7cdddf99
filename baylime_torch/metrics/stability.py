"""Whether weights stay the same across seeds, kernel widths, small changes and explainers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from scipy import stats
from torch import Tensor

from ..base import limits
from ..base.devices import on_cpu
from ..explainer import BayLime
from ..image.arrays import as_tensor
from ..image.masked import MaskedImage
from ..results.explanation import Explanation
from .attribution import Attribution, Partition, partition_of, weights_of
from .fidelity import correlation

WIDTHS = tuple(step / 10 for step in range(1, 11))
_RADIUS, _TRIALS = 0.02, 5  # Captum's radius, and BEExAI's count


class Robustness(NamedTuple):
    """How fast the weights change with the kernel's width. Lower is better.

    Attributes:
        raw: In the weights' units, as in the BayLIME paper. Shrinking every weight lowers it.
        unit: On weights scaled to unit length.
    """

    raw: float
    unit: float


class Agreement(NamedTuple):
    """How alike two attributions are. Each is 1 for the same one.

    Attributes:
        rank_correlation: Spearman's ρ of the signed weights.
        top_overlap: The share of one's k most positive segments that are among the other's.
        cosine: The cosine of the angle between the weights.
    """

    rank_correlation: float
    top_overlap: float
    cosine: float


@on_cpu()
def kendall_w(runs: Iterable[Attribution], *, segments: Partition = None) -> float:
    """Return Kendall's W of several runs' ranks of the signed weights: 1 if all agree.

    W = Σⱼ (Σᵣ cᵣⱼ)² / (R Σᵣⱼ cᵣⱼ²), with c the centred ranks. This is the form corrected for ties.
    """
    weights = _table(runs, segments)
    centred = _ranks(weights) - (weights.shape[1] + 1) / 2
    return float(centred.sum(0).square().sum() / (len(weights) * centred.square().sum()))


@on_cpu()
def inconsistency(runs: Iterable[Attribution], *, segments: Partition = None) -> float:
    """Return the BayLIME paper's Σⱼ uⱼ · var(rankⱼ) / mean(rankⱼ) over runs: 0 if all agree.

    Rank 1 is the largest |weight|, and uⱼ ∝ the mean of |wⱼ| / ‖w‖ sums to 1.
    """
    sizes = _unit(_table(runs, segments)).abs()
    ranks, importance = _ranks(-sizes), sizes.mean(0)
    return float(importance @ (ranks.var(0, correction=0) / ranks.mean(0)) / importance.sum())


@on_cpu()
def kernel_robustness(
    explanation: Explanation | Callable[[float], Attribution], widths: Sequence[float] = WIDTHS
) -> Robustness:
    """Return the median of ‖h(w₁) − h(w₂)‖ / |w₁ − w₂| over all pairs of kernel widths.

    Args:
        explanation: Refitted at each width, at no model call; or a function of the width.
        widths: At least two different ones.
    """
    grid = sorted({limits.check_kernel_width(width) for width in widths})
    if len(grid) < 2:
        raise ValueError("Robustness needs at least two different kernel widths.")
    if isinstance(explanation, Explanation):
        weights = _table((explanation.refit(kernel_width=width).weights for width in grid), None)
    elif callable(explanation):
        weights = _table(map(explanation, grid), None)
    else:
        raise ValueError("Give an Explanation, or a function from a kernel width to weights.")
    gaps = torch.pdist(torch.tensor(grid, dtype=torch.float64)[:, None])
    slopes = (torch.pdist(h) / gaps for h in (weights, _unit(weights)))
    return Robustness(*(float(slope.quantile(0.5)) for slope in slopes))


@on_cpu()
def agreement(
    first: Attribution, second: Attribution, *, segments: Partition = None, k: int = 5
) -> Agreement:
    """Return how alike two attributions of one image are, on the first's segments."""
    both = _table([first, second], segments)
    k = min(limits.whole_number("k", k, 1, limits.MAX_PIXELS), both.shape[1])
    if both.isnan().any():
        return Agreement(math.nan, math.nan, math.nan)
    # Segments that tie at the kth place share what is left of the k.
    edge = both.topk(k).values[:, -1:]
    above, tied = (both > edge).double(), (both == edge).double()
    top = above + tied * (k - above.sum(1, keepdim=True)) / tied.sum(1, keepdim=True)
    overlap = float(top.amin(0).sum()) / k
    return Agreement(correlation(*_ranks(both)), overlap, float(_unit(both).prod(0).sum()))


@on_cpu()
def sensitivity(
    explainer: BayLime | Callable[[Tensor], Attribution],
    image: Any,
    *,
    radius: float = _RADIUS,
    n_trials: int = _TRIALS,
    seed: int = 0,
    **options: Any,
) -> float:
    """Return the largest ‖h(x + δ) − h(x)‖ / ‖h(x)‖ over random small δ. Lower is better.

    Args:
        explainer: A `BayLime`, whose segments, target and masks are held fixed; or a function from
            a tensor like `image` to an attribution.
        image: As `explain` takes it; for a function, the model's input.
        radius: Each entry of δ is uniform within ± this, in the units of the model's input.
        n_trials: How many δ. Each costs a whole explanation.
        seed: Of δ and of the masks.
        options: Passed to `explain`, or to the function.
    """
    if isinstance(explainer, BayLime):
        preparing = {k: options.pop(k) for k in {"segments", "region", "preprocessed"} & {*options}}
        masked = explainer.prepare(image, **preparing)

        def explain(x: Tensor) -> Attribution:
            result = explainer.explain(with_input(masked, x), seed=seed, **options)
            options["target"] = result.target
            return result.weights

        return largest_change(explain, masked.input, radius, n_trials, seed)
    if not callable(explainer):
        raise ValueError("Sensitivity explains anew: give a BayLime or a function, not a map.")
    x = image.detach() if isinstance(image, Tensor) else as_tensor(image)
    return largest_change(lambda near: explainer(near, **options), x, radius, n_trials, seed)


def largest_change(
    explain: Callable[[Tensor], Attribution],
    x: Tensor,
    radius: float = _RADIUS,
    n_trials: int = _TRIALS,
    seed: int = 0,
) -> float:
    """Return `sensitivity` for a function of the model's input."""
    if not 0 < radius < math.inf or not x.is_floating_point():
        raise ValueError("Sensitivity needs a float image and a positive radius, such as 0.02.")
    n_trials = limits.whole_number("n_trials", n_trials, 1, limits.MAX_SAMPLES)
    rng = torch.Generator().manual_seed(seed)
    before = weights_of(explain(x.clone()))
    if not before.any():
        return math.nan
    noises = (radius * (2 * torch.rand(x.shape, generator=rng) - 1) for _ in range(n_trials))
    changes = (weights_of(explain(x + noise.to(x))) - before for noise in noises)
    return max(float(change.norm() / before.norm()) for change in changes)


def with_input(image: MaskedImage, x: Tensor) -> MaskedImage:
    """Return another input on the same segments, with its own fill of the same kind."""
    fill = image.fill if image.fill_name == "custom" else image.fill_name
    return replace(image, input=x).with_fill(fill)


def _table(runs: Iterable[Attribution], segments: Partition) -> Tensor:
    """Return (R, S) weights, all NaN if any run is all zero."""
    runs = list(runs)
    partition = partition_of(segments, *runs)
    frame = next((a.frame for a in (segments, *runs) if isinstance(a, Explanation)), None)
    shapes = {tuple(run.shape) for run in runs if getattr(run, "ndim", 0) == 2}
    for shape in shapes - {frame and frame.original_size}:
        size = tuple(partition.index.shape) if partition else ()
        if len(size) == 2 and min(shape) > 1 and abs(shape[0] - shape[1] * size[0] / size[1]) > 1:
            raise ValueError(
                f"A map of shape {shape} has other proportions than the segments, {size}. Crop it "
                "as the model's input was cropped."
            )
    rows = [weights_of(run, partition, frame) for run in runs]
    if len(rows) < 2 or len({len(row) for row in rows}) > 1:
        raise ValueError(
            "Give at least two attributions of one size, or segments= to compare them on."
        )
    table = torch.stack(rows)
    return table if table.any(1).all() else table * math.nan


def _ranks(table: Tensor) -> Tensor:
    """Return each row's ascending ranks from 1, with ties sharing their mean."""
    return torch.from_numpy(stats.rankdata(table.numpy(), axis=1))


def _unit(table: Tensor) -> Tensor:
    return table / table.norm(dim=1, keepdim=True)
