"""Running every explainer on every image, and scoring what it gives."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..audit.pipeline import overlap
from ..audit.sources import find_images
from ..base import defaults, limits
from ..base.devices import on_cpu
from ..base.errors import one_line
from ..base.progress import progress_bar
from ..explainer import BayLime, Target, as_explainer
from ..image.maps import MapLike, mask_at_input
from ..image.masked import MaskedImage
from ..image.segments import SegmentsLike
from ..metrics import fidelity, stability
from ..metrics.attribution import weights_of
from ..metrics.localisation import localisation
from ..metrics.removals import Removals
from ..metrics.suite import METRICS, score, score_all
from ..priors.gradients import NoGradientError, gradcam_layer
from ..priors.layers import NoLayerError
from ..results.explanation import Explanation
from .masks import masks_by_name
from .peers import PEERS, Job, Peer, from_function
from .summary import AGREEMENT, LOCALISATION, SENSITIVITY, Evaluation, Row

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
    region: MapLike | None = None
    masks: Mapping[str, MapLike] | None = None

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
        region: MapLike | None = None,
        masks: Mapping[str, MapLike] | None = None,
    ) -> "Plan":
        """Return a plan, or refuse it before any work is done."""
        chosen = _listed([*METRICS, AGREEMENT] if metrics is None else metrics)
        for name in chosen:
            limits.one_of("metric", name, [*ALL_METRICS, *LOCALISATION])
            if name in LOCALISATION and not masks:
                raise ValueError(f"The metric {name} needs masks of where the objects lie.")
        if masks and not LOCALISATION.keys() & chosen:
            chosen += LOCALISATION
        peers = _peers(list(PEERS) if explainers is None else explainers)
        if not chosen or not peers:
            raise ValueError("There is nothing to compare. Name an explainer and a metric.")
        seed = limits.check_seed(seed)
        if removal is not None:
            limits.one_of("removal", removal, defaults.FILLS)
        n_samples = limits.check_samples(n_samples)
        return cls(peers, tuple(chosen), target, segments, n_samples, seed, removal, region, masks)


@on_cpu()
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
    region: MapLike | None = None,
    masks: Any = None,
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
        region: As in `explain`.
        masks: Where each image's object lies, which adds the metrics "iou" and "distance": a
            folder of files that are named as the images are, a list, or a mapping from names.
    """
    images = named_images(images)
    masks = None if masks is None else masks_by_name(masks, (name for name, *_ in images))
    plan = Plan.of(explainers, metrics, target, segments, n_samples, seed, removal, region, masks)
    rows = each_image(as_explainer(model), images, plan)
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

    def before(item: tuple[str, Any, Target]) -> MaskedImage:
        return explainer.prepare(item[1], segments=plan.segments, region=plan.region)

    def model(item: tuple[str, Any, Target], image: MaskedImage) -> list[Row]:
        with explainer.playing(image, [plan.target if item[2] is None else item[2]]) as game:
            job = Job(explainer, Removals(game, explainer.output), plan.n_samples, plan.seed)
            return _compare(item[0], job, plan, bar)

    errors = []
    with (
        progress_bar(len(images) * len(plan.peers), "explanations", explainer.progress) as bar,
        contextlib.closing(overlap(images, before, model, None, workers=1)) as stream,
    ):
        for item, future in stream:
            if error := future.exception():
                errors.append(error)
                bar.update(len(plan.peers))
            if len(errors) == len(images):
                raise errors[0]
            yield [Row(item[0], error=one_line(error))] if error else future.result()


def _compare(image: str, job: Job, plan: Plan, bar: Any) -> list[Row]:
    (aim,) = job.game.aims
    with contextlib.suppress(NoLayerError, NoGradientError):  # an explainer that needs it says so
        gradcam_layer(job.game)  # found once a model, so its time is charged to no explainer
    rows: list[Row] = []
    first, prepared = None, job.game.image
    size = tuple(prepared.input.shape[1:])
    inside = mask_at_input(plan.masks[image], size, prepared.frame, "mask") if plan.masks else None
    for name, peer in plan.peers.items():
        row = Row(image, name, aim.target if isinstance(aim.target, int) else None, aim.label)
        try:
            weights, seconds, calls = _timed(peer, job)
            first = first if rows else weights
            scores, curves = _scores(job, peer, weights, first, plan)
            if inside is not None:
                found = localisation(weights, inside, segments=prepared.segments)._asdict()
                scores |= {name: found[name] for name in found if name in plan.metrics}
            rows.append(
                replace(row, seconds=seconds, model_calls=calls, scores=scores, curves=curves)
            )
        except Exception as error:
            rows.append(replace(row, error=one_line(error)))
        bar.update()
    return rows


def _timed(peer: Peer, job: Job) -> tuple[Tensor, float, int]:
    """Return an explainer's (S,) weights, seconds and model calls."""
    with job.game.seeded(job.seed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting .*backward hooks")  # Captum, on every call
        calls, start = job.game.ledger.calls, time.perf_counter()
        found = peer(job)
        weights, seconds = weights_of(found, job.game.image.segments), time.perf_counter() - start
    own = found.model_calls if isinstance(found, Explanation) else 0
    return weights, seconds, job.game.ledger.calls - calls + own


def _scores(
    job: Job, peer: Peer, weights: Tensor, first: Tensor | None, plan: Plan
) -> tuple[dict[str, float], dict[str, fidelity.Curve]]:
    """Return the scores, and the curves that were paid for in finding them."""
    game, metrics = job.removals, plan.metrics
    named = [name for name in metrics if name in METRICS]
    scores = score_all(game, weights, metrics=named, fill=plan.removal)
    if AGREEMENT in metrics and first is not None:
        scores[AGREEMENT] = stability.agreement(first, weights).rank_correlation
    if SENSITIVITY in metrics:
        scores[SENSITIVITY] = stability.largest_change(
            lambda x: _explain_near(job, peer, x), job.game.image.input, seed=job.seed
        )
    paid = {"deletion", "insertion"} if "insertion_minus_deletion" in metrics else set(metrics)
    drawn = [name for name in ("deletion", "insertion") if name in paid and weights.any()]
    return scores, {name: score(name, game, weights, plan.removal) for name in drawn}


def _explain_near(job: Job, peer: Peer, x: Tensor) -> Tensor:
    image = stability.with_input(job.game.image, x)
    with job.explainer.playing(image, [job.game.aims[0].target]) as game:
        return _timed(peer, replace(job, removals=Removals(game, job.explainer.output)))[0]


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
