"""Running every explainer on every image, and scoring what it gives."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..audit.sources import find_images
from ..base import defaults, limits
from ..base.progress import progress_bar
from ..explainer import BayLime, Target, as_explainer
from ..image.segments import SegmentsLike
from ..metrics import fidelity, stability
from ..metrics.attribution import weights_of
from ..metrics.game import playing
from ..metrics.suite import METRICS, score, score_all
from ..priors.gradients import gradcam_layer
from .peers import PEERS, Job, Peer, from_function
from .summary import AGREEMENT, SENSITIVITY, Evaluation, Row

ALL_METRICS = [*METRICS, SENSITIVITY, AGREEMENT]
Explainers = Sequence[str | Callable[..., Any]] | Mapping[str, str | Callable[..., Any]]


@dataclass(frozen=True)
class Plan:
    """What is done to each image. `evaluate` describes the fields."""

    peers: Mapping[str, Peer]
    metrics: tuple[str, ...]
    target: Target
    segments: SegmentsLike
    n_samples: int
    seed: int
    removal: str | None

    @classmethod
    def of(
        cls,
        explainers: Explainers | None,
        metrics: Sequence[str] | None,
        target: Target,
        segments: SegmentsLike,
        n_samples: int,
        seed: int,
        removal: str | None,
    ) -> "Plan":
        """Return a plan, or refuse it before any work is done."""
        chosen = _listed([*METRICS, AGREEMENT] if metrics is None else metrics)
        for name in chosen:
            limits.one_of("metric", name, ALL_METRICS)
        peers = _peers(list(PEERS) if explainers is None else explainers)
        if not chosen or not peers:
            raise ValueError("There is nothing to compare. Name an explainer and a metric.")
        seed = limits.check_seed(seed)
        if removal is not None:
            limits.one_of("removal", removal, defaults.FILLS)
        n_samples = limits.check_samples(n_samples)
        return cls(peers, tuple(chosen), target, segments, n_samples, seed, removal)


def evaluate(
    model: Any,
    images: Any,
    *,
    explainers: Explainers | None = None,
    metrics: Sequence[str] | None = None,
    target: Target = None,
    segments: SegmentsLike = None,
    n_samples: int = defaults.SAMPLES,
    seed: int = 0,
    removal: str | None = None,
) -> Evaluation:
    """Compare explainers. One that fails, like an image that does, is reported and passed over.

    Args:
        model: A `BayLime`, whose fill, output and kernel all explainers share, or any model.
        images: Files, folders, globs or CSVs; or a list, batch or named mapping of anything that
            `explain` takes.
        explainers: Names from `PEERS` and functions of (model, x, target), or a mapping of names
            to either. The first is the one that the others are compared with. By default, all.
        metrics: By default, all but "sensitivity", which explains each image six more times.
        target: The class, for every image. By default each one's predicted class.
        segments: As in `explain`.
        n_samples: Each explainer's budget of model calls.
        seed: Of every explainer.
        removal: The fill that the metrics hide segments with. By default each has its own.
    """
    plan = Plan.of(explainers, metrics, target, segments, n_samples, seed, removal)
    rows = each_image(as_explainer(model), named_images(images), plan)
    return Evaluation(tuple(row for image in rows for row in image), plan.metrics, removal)


def named_images(images: Any) -> list[tuple[str, Any, Target]]:
    """Return the name, the image and any target of its own, for each of `images`."""
    if isinstance(images, Mapping):
        return [(str(name), image, None) for name, image in images.items()]
    single = isinstance(images, str) or not isinstance(images, Iterable)
    images = [images] if single or getattr(images, "ndim", 4) < 4 else list(images)
    if images and all(isinstance(image, str | os.PathLike) for image in images):
        return [(item.name, item.path, item.target) for item in find_images(images)]
    return [(str(index), image, None) for index, image in enumerate(images)]


def each_image(
    explainer: BayLime, images: Sequence[tuple[str, Any, Target]], plan: Plan
) -> Iterator[list[Row]]:
    """Yield each image's rows. If no image can be put through the model, raise the first cause."""
    if not images:
        raise ValueError("There is no image to evaluate on. Give at least one.")
    errors = []
    with progress_bar(len(images) * len(plan.peers), "explanations", explainer.progress) as bar:
        for name, image, target in images:
            try:
                masked = explainer.prepare(image, segments=plan.segments)
                with playing(explainer, masked, plan.target if target is None else target) as game:
                    rows = _compare(
                        name, Job(explainer, game, plan.n_samples, plan.seed), plan, bar
                    )
            except Exception as error:
                errors.append(error)
                rows = [Row(name, error=_cause(error))]
                bar.update(len(plan.peers))
            if len(errors) == len(images):
                raise errors[0]
            yield rows


def _compare(image: str, job: Job, plan: Plan, bar: Any) -> list[Row]:
    session, (target,) = job.session, job.session.targets
    with contextlib.suppress(Exception):  # done once a model, so it is charged to no explainer
        gradcam_layer(session, target)
    rows: list[Row] = []
    first = None
    for name, peer in plan.peers.items():
        row = Row(image, name, target, session.names[target])
        try:
            weights, seconds, calls = _timed(peer, job)
            first = first if rows else weights
            scores, curves = _scores(job, peer, weights, first, plan)
            rows.append(
                replace(row, seconds=seconds, model_calls=calls, scores=scores, curves=curves)
            )
        except Exception as error:
            rows.append(replace(row, error=_cause(error)))
        bar.update()
    return rows


def _timed(peer: Peer, job: Job) -> tuple[Tensor, float, int]:
    """Return an explainer's (S,) weights, seconds and model calls."""
    session = job.session
    with job.explainer.runner.active(job.seed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting .*backward hooks")  # Captum, on every call
        calls, start = session.calls, time.perf_counter()
        weights = weights_of(peer(job), session.image.segments)
        return weights, time.perf_counter() - start, session.calls - calls


def _scores(
    job: Job, peer: Peer, weights: Tensor, first: Tensor | None, plan: Plan
) -> tuple[dict[str, float], dict[str, fidelity.Curve]]:
    """Return the scores, and the curves that were paid for in finding them."""
    game, metrics = job.game, plan.metrics
    named = [name for name in metrics if name in METRICS]
    scores = score_all(game, weights, metrics=named, fill=plan.removal)
    if AGREEMENT in metrics and first is not None:
        scores[AGREEMENT] = stability.agreement(first, weights).rank_correlation
    if SENSITIVITY in metrics:
        scores[SENSITIVITY] = stability.largest_change(
            lambda x: _explain_near(job, peer, x), game.session.image.input, seed=job.seed
        )
    paid = {"deletion", "insertion"} if "insertion_minus_deletion" in metrics else set(metrics)
    drawn = [name for name in ("deletion", "insertion") if name in paid and weights.any()]
    return scores, {name: score(name, game, weights, plan.removal) for name in drawn}


def _explain_near(job: Job, peer: Peer, x: Tensor) -> Tensor:
    image = stability.with_input(job.session.image, x)
    with playing(job.explainer, image, job.session.targets[0]) as game:
        return _timed(peer, replace(job, game=game))[0]


def _peers(explainers: Explainers) -> dict[str, Peer]:
    if not isinstance(explainers, Mapping):
        given = _listed(explainers)
        explainers = {
            e if isinstance(e, str) else getattr(e, "__name__", type(e).__name__): e for e in given
        }
        if len(explainers) < len(given):
            raise ValueError("Two explainers share a name. Rename one, or give a dict of names.")
    for explainer in explainers.values():
        if not callable(explainer):
            limits.one_of("explainer", explainer, list(PEERS))
    return {
        str(name): PEERS[e] if isinstance(e, str) else from_function(e, isolated=True)
        for name, e in explainers.items()
    }


def _listed(values: Any) -> list[Any]:
    return list(dict.fromkeys([values] if isinstance(values, str) or callable(values) else values))


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, ValueError) and text else f"{type(error).__name__}: {text}"
