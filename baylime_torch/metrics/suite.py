"""The metrics that need the model, in one call from a model, an image and an attribution."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..base import limits
from ..base.devices import on_cpu
from ..explainer import Target, as_explainer
from ..image.fills import FillLike
from ..image.segments import SegmentsLike
from ..results.explanation import Explanation
from . import concentration, fidelity
from .attribution import Attribution, weights_of
from .fidelity import Curve
from .removals import Removals

Segmentation = SegmentsLike | Explanation


class Metric(NamedTuple):
    """A score of (S,) weights under removals, and which way is better."""

    score: Callable[..., Any]
    higher_is_better: bool


def _gap(model: Removals, weights: Tensor, **fill: Any) -> float:
    inserted = fidelity.insertion(model, weights, **fill)
    return inserted.area - fidelity.deletion(model, weights, **fill).area


METRICS = {
    "insertion_minus_deletion": Metric(_gap, True),
    "deletion": Metric(fidelity.deletion, False),
    "insertion": Metric(fidelity.insertion, True),
    "faithfulness_correlation": Metric(fidelity.faithfulness_correlation, True),
    "infidelity": Metric(fidelity.infidelity, False),
    "comprehensiveness": Metric(fidelity.comprehensiveness, True),
    "sufficiency": Metric(fidelity.sufficiency, False),
    "monotonicity": Metric(fidelity.monotonicity, True),
    "auc_tp": Metric(fidelity.auc_tp, False),
    "complexity": Metric(lambda _, weights, **fill: concentration.complexity(weights), False),
    "sparseness": Metric(lambda _, weights, **fill: concentration.sparseness(weights), True),
}


def score(name: str, model: Removals, weights: Tensor, fill: FillLike | None) -> Any:
    """Return the named metric, with its own default fill if none is given."""
    return METRICS[name].score(model, weights, **({} if fill is None else {"fill": fill}))


def score_all(
    model: Removals,
    weights: Tensor,
    *,
    metrics: Sequence[str] = tuple(METRICS),
    fill: FillLike | None = None,
) -> dict[str, float]:
    """Return the named metrics, sharing their model calls. Without `fill`, each has its own."""
    names = [metrics] if isinstance(metrics, str) else metrics
    for name in names:
        limits.one_of("metric", name, list(METRICS))
    if not weights.any():
        return dict.fromkeys(names, math.nan)
    return {name: float(score(name, model, weights, fill)) for name in names}


@on_cpu()
def _run(
    metric: Callable[[Removals, Tensor], Any],
    model: Any,
    image: Any,
    attribution: Attribution,
    target: Target,
    segments: Segmentation,
    preprocessed: bool,
    blank: float | None = math.nan,
) -> Any:
    """Return a metric of an attribution, or `blank`, unless that is None, if it is all zero."""
    explainer = as_explainer(model)
    known = next((a for a in (attribution, segments) if isinstance(a, Explanation)), None)
    if isinstance(segments, Explanation):
        segments = segments.segments
    if known is not None:
        target = known.target if target is None else target
        segments = known.segments if segments is None else segments
    masked = explainer.prepare(image, segments=segments, preprocessed=preprocessed)
    if known is not None and not _same_photo(known.photo, masked.photo):
        raise ValueError("The explanation is of another image or crop. Give the one it explains.")
    weights = weights_of(attribution, masked.segments, masked.frame)
    if known is not None and target is known.target:  # a box is where it was, however given now
        masked = replace(masked, frame=known.frame)
    with explainer.playing(masked, [target]) as game:
        removals = Removals(game, known.settings.output if known else explainer.output)
        return metric(removals, weights) if weights.any() or blank is None else blank


def _same_photo(a: Tensor, b: Tensor) -> bool:
    """Whether two uint8 photos differ by no more than decoders and resamplers do."""
    return a.shape == b.shape and float((a.float() - b).abs().mean()) < 2


def deletion(
    model: Any,
    image: Any,
    attribution: Attribution,
    *,
    target: Target = None,
    segments: Segmentation = None,
    preprocessed: bool = False,
    fill: FillLike = "black",
) -> Curve:
    """Return the output as segments are hidden, the most positive first. A lower area is better."""
    metric = partial(fidelity.deletion, fill=fill)
    return _run(metric, model, image, attribution, target, segments, preprocessed, None)


def insertion(
    model: Any,
    image: Any,
    attribution: Attribution,
    *,
    target: Target = None,
    segments: Segmentation = None,
    preprocessed: bool = False,
    fill: FillLike = "blur",
) -> Curve:
    """Return the output as segments are shown, the most positive first. A higher area is better."""
    metric = partial(fidelity.insertion, fill=fill)
    return _run(metric, model, image, attribution, target, segments, preprocessed, None)


def faithfulness_correlation(
    model: Any,
    image: Any,
    attribution: Attribution,
    *,
    target: Target = None,
    segments: Segmentation = None,
    preprocessed: bool = False,
    share: float = 0.2,
    n_samples: int = 100,
    seed: int = 0,
    fill: FillLike = "gray",
) -> float:
    """Return how well weights predict the effect of hiding random sets. Higher is better."""
    metric = partial(
        fidelity.faithfulness_correlation, share=share, n_samples=n_samples, seed=seed, fill=fill
    )
    return _run(metric, model, image, attribution, target, segments, preprocessed)


def infidelity(
    model: Any,
    image: Any,
    attribution: Attribution,
    *,
    target: Target = None,
    segments: Segmentation = None,
    preprocessed: bool = False,
    rescale: bool = True,
    n_samples: int = 100,
    seed: int = 0,
    fill: FillLike = "gray",
) -> float:
    """Return the squared error of the weights as predictions of the output. Lower is better."""
    metric = partial(
        fidelity.infidelity, rescale=rescale, n_samples=n_samples, seed=seed, fill=fill
    )
    return _run(metric, model, image, attribution, target, segments, preprocessed)


def comprehensiveness(
    model: Any,
    image: Any,
    attribution: Attribution,
    *,
    target: Target = None,
    segments: Segmentation = None,
    preprocessed: bool = False,
    share: float = 0.3,
    fill: FillLike = "gray",
) -> float:
    """Return how far the output falls when the top `share` is hidden. Higher is better."""
    metric = partial(fidelity.comprehensiveness, share=share, fill=fill)
    return _run(metric, model, image, attribution, target, segments, preprocessed)


def sufficiency(
    model: Any,
    image: Any,
    attribution: Attribution,
    *,
    target: Target = None,
    segments: Segmentation = None,
    preprocessed: bool = False,
    share: float = 0.3,
    fill: FillLike = "gray",
) -> float:
    """Return how far the output falls when only the top `share` is shown. Lower is better."""
    metric = partial(fidelity.sufficiency, share=share, fill=fill)
    return _run(metric, model, image, attribution, target, segments, preprocessed)


def monotonicity(
    model: Any,
    image: Any,
    attribution: Attribution,
    *,
    target: Target = None,
    segments: Segmentation = None,
    preprocessed: bool = False,
    fill: FillLike = "gray",
) -> float:
    """Return the share of insertion steps that gain no less than the next. Higher is better."""
    metric = partial(fidelity.monotonicity, fill=fill)
    return _run(metric, model, image, attribution, target, segments, preprocessed)


def auc_tp(
    model: Any,
    image: Any,
    attribution: Attribution,
    *,
    target: Target = None,
    segments: Segmentation = None,
    preprocessed: bool = False,
    fill: FillLike = "gray",
) -> float:
    """Return the area under the threshold-performance curve. Lower is better."""
    metric = partial(fidelity.auc_tp, fill=fill)
    return _run(metric, model, image, attribution, target, segments, preprocessed)


def measure(
    model: Any,
    image: Any,
    attribution: Attribution,
    *,
    target: Target = None,
    segments: Segmentation = None,
    preprocessed: bool = False,
    metrics: Sequence[str] = tuple(METRICS),
    fill: FillLike | None = None,
) -> dict[str, float]:
    """Return the named metrics, sharing their model calls. Without `fill`, each has its own."""
    metric = partial(score_all, metrics=metrics, fill=fill)
    return _run(metric, model, image, attribution, target, segments, preprocessed, None)
