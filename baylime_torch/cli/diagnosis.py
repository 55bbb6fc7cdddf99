"""Trying a model on one image, to see how it will be explained."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from ..base import defaults
from ..explainer import BayLime, Target
from ..games.aims import NothingFoundError, ranked, settle
from ..games.images import ImageGame
from ..games.targets import SimilarTo
from ..image.masked import MaskedImage
from ..priors.gradients import NoGradientError, gradcam_layer
from ..priors.layers import NoLayerError
from ..results.explanation import Explanation

_TIMED_BATCHES = 6
_OFFERS = {
    "classes": "a class, with --target; why it and not another, with --against",
    "detection": "a class's best detection, with --target; any detection, with --box",
    "segmentation": "a class where it is predicted, with --target; any pixels, with --mask",
    "embedding": "its similarity to another image, with --similar-to",
}


def diagnose(
    explainer: BayLime, prepare: Callable[[], MaskedImage], target: Target, n_samples: int | None
) -> dict[str, str]:
    """Return named lines of text about the model, its input and output, and its speed."""
    image = prepare()
    if target is None and explainer.model.task == "embedding":
        target = SimilarTo(replace(image, input=image.input.flip(-1)), "its mirror image")
    described = {"Input": image.reading, "Preprocessing": image.describe()}
    try:
        return _tried(explainer, image, prepare, target, n_samples, described)
    except NothingFoundError as error:
        return {"Model": explainer.model.name, "Prediction": str(error)} | described


def _tried(
    explainer: BayLime,
    image: MaskedImage,
    prepare: Callable[[], MaskedImage],
    target: Target,
    n_samples: int | None,
    described: dict[str, str],
) -> dict[str, str]:
    with explainer.playing(image, [target]) as game:
        try:
            layer = gradcam_layer(game)
            cam = f"{layer.name} ({' x '.join(map(str, layer.grid))})"
        except (NoLayerError, NoGradientError) as error:
            cam = f"none. {error}"
        prediction, offer = _findings(game)
    few = min(n_samples or defaults.SAMPLES_WITH_CELLS, max(16, game.fastest.rows_at_once))
    record = explainer.record(image, [target], few)[0]  # also warms everything up
    cells = record.samples.cells
    n_samples = n_samples or (defaults.SAMPLES_WITH_CELLS if cells else defaults.SAMPLES)
    settings = record.settings
    copy = "a tuned copy that agrees with the model" if settings.tuned else "the model itself"
    seconds = _seconds(explainer, prepare, target, few, n_samples)
    return {
        "Model": settings.model,
        "Prediction": prediction,
        "Can explain": offer,
        "Target": f"{record.label}: {record.prediction:.3g}",
        **described,
        "Output": str(game.aims[0].readout).removeprefix("The model's output was "),
        "Grad-CAM layer": cam,
        "Cells": " x ".join(map(str, cells.grid)) if cells else "not read",
        "Precision": f"{settings.precision}, on {copy}{', compiled' * settings.compiled}",
        "Device": f"{settings.device}, batch size {settings.batch_size}",
        "Segments": str(len(image.segments)),
        "Time": f"about {seconds:.3g} s for {n_samples} samples, once the model is loaded",
    } | ({"Notes": " ".join(settings.notes)} if settings.notes else {})


def _findings(game: ImageGame) -> tuple[str, str]:
    """Return what the model finds in the image, and the options that explain such things."""
    kind = game.sight.kind
    if kind == "embedding" or game.aims[0].readout.task == "embedding":
        return "an embedding", _OFFERS["embedding"]
    found = dict(islice(ranked(game.sight), 3 if kind == "classes" else 10))
    lines = []
    for aim, size in zip(
        settle([*found], game.sight) if found else [], found.values(), strict=True
    ):
        name = f"{aim.label.split(',')[0]} ({aim.target})" if kind == "classes" else aim.label
        lines.append(name if kind == "segmentation" else f"{name}: {size:.3g}")
    return "; ".join(lines) or "nothing", _OFFERS[kind]


def _seconds(
    explainer: BayLime,
    prepare: Callable[[], MaskedImage],
    target: Target,
    few: int,
    n_samples: int,
) -> float:
    """Time a short explanation and a few more batches, and extend the line to `n_samples`."""
    start = time.perf_counter()
    image = prepare()
    short = Explanation.fit(explainer.record(image, [target], few)[0])
    middle = time.perf_counter()
    more = min(_TIMED_BATCHES * short.settings.batch_size, n_samples - few)
    if more:
        explainer.extend(short, image, more)
    return middle - start + (time.perf_counter() - middle) * (n_samples - few) / max(more, 1)
