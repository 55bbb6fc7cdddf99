"""The metrics that need the model, in one call from a model, an image and an attribution."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..base import limits
from ..explainer import as_explainer
from ..image.fills import FillLike
from ..image.segments import SegmentsLike
from ..results.explanation import Explanation
from . import concentration, fidelity
from .attribution import Attribution, weights_of
from .game import Game, playing

Result = TypeVar("Result")


class Metric(NamedTuple):
    """A score of (S,) weights in a game, and which way is better."""

    score: Callable[..., Any]
    higher_is_better: bool


def _gap(game: Game, weights: Tensor, **fill: Any) -> float:
    inserted = fidelity.insertion(game, weights, **fill)
    return inserted.area - fidelity.deletion(game, weights, **fill).area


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


def score(name: str, game: Game, weights: Tensor, fill: FillLike | None) -> Any:
    """Return the named metric, with its own default fill if none is given."""
    return METRICS[name].score(game, weights, **({} if fill is None else {"fill": fill}))


def score_all(
    game: Game,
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
    return {name: float(score(name, game, weights, fill)) for name in names}


@contextlib.contextmanager
def _trial(
    model: Any,
    image: Any,
    attribution: Attribution,
    *,
    target: int | str | None = None,
    segments: SegmentsLike | Explanation = None,
    preprocessed: bool = False,
) -> Iterator[tuple[Game, Tensor]]:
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
    weights = weights_of(attribution, masked.segments, masked.crop)
    with playing(explainer, masked, target, known.settings.output if known else None) as game:
        yield game, weights


def _same_photo(a: Tensor, b: Tensor) -> bool:
    """Whether two uint8 photos differ by no more than decoders and resamplers do."""
    return a.shape == b.shape and float((a.float() - b).abs().mean()) < 2


def _public(metric: Callable[..., Result], blank: Any = math.nan) -> Callable[..., Result]:
    """Return `metric` as a function of what `_trial` takes. All-zero weights give `blank`."""
    shared, own = inspect.signature(_trial), inspect.signature(metric)
    options = list(own.parameters.values())[2:]
    signature = own.replace(parameters=[*shared.parameters.values(), *options])

    @functools.wraps(metric)
    def run(*args: Any, **kwargs: Any) -> Result:
        given = signature.bind(*args, **kwargs).arguments
        where = {name: given.pop(name) for name in shared.parameters if name in given}
        with _trial(**where) as (game, weights):
            if weights.any() or blank is None:
                return metric(game, weights, **given)
            return blank(game) if callable(blank) else blank

    run.__signature__ = signature  # type: ignore[attr-defined]
    return run


def _no_curve(game: Game) -> fidelity.Curve:
    return fidelity.Curve(*torch.full((2, len(game) + 1), math.nan, dtype=torch.float64))


deletion = _public(fidelity.deletion, _no_curve)
insertion = _public(fidelity.insertion, _no_curve)
faithfulness_correlation = _public(fidelity.faithfulness_correlation)
infidelity = _public(fidelity.infidelity)
comprehensiveness = _public(fidelity.comprehensiveness)
sufficiency = _public(fidelity.sufficiency)
monotonicity = _public(fidelity.monotonicity)
auc_tp = _public(fidelity.auc_tp)
measure = _public(score_all, None)
