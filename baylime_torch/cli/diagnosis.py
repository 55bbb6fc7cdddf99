"""Trying a model on one image, to see how it will be explained."""

import time
from collections.abc import Callable

from ..explainer import BayLime, Target
from ..image.masked import MaskedImage
from ..priors.gradients import NoGradientError, gradcam_layer
from ..priors.layers import NoLayerError
from ..results.explanation import Explanation

_TIMED_BATCHES = 6


def diagnose(
    explainer: BayLime, prepare: Callable[[], MaskedImage], target: Target, n_samples: int
) -> dict[str, str]:
    """Return named lines of text about the model, its input and output, and its speed."""
    image = prepare()
    with explainer.playing(image, [target]) as game:
        try:
            layer = gradcam_layer(game)
            cam = f"{layer.name} ({' x '.join(map(str, layer.grid))})"
        except (NoLayerError, NoGradientError) as error:
            cam = f"none. {error}"
    names = game.classes.readout.class_names(explainer.model)
    few = min(n_samples, max(16, game.fastest.rows_at_once))
    settings = explainer.record(image, [target], few)[0].settings  # also warms everything up
    regression = settings.task == "regression"
    values = game.whole if regression else game.whole.sigmoid()
    best = values.argsort(descending=True)[:3].tolist()
    copy = "a tuned copy that agrees with the model" if settings.tuned else "the model itself"
    seconds = _seconds(explainer, prepare, target, few, n_samples)
    return {
        "Model": settings.model,
        "Prediction": "; ".join(f"{names[i].split(',')[0]} ({i}): {values[i]:.3g}" for i in best),
        "Input": image.reading,
        "Preprocessing": image.describe(),
        "Output": f"{settings.returns}, {settings.task}, {len(values)} "
        + ("values" if regression else "classes"),
        "Grad-CAM layer": cam,
        "Precision": f"{settings.precision}, on {copy}{', compiled' * settings.compiled}",
        "Device": f"{settings.device}, batch size {settings.batch_size}",
        "Segments": str(len(image.segments)),
        "Time": f"about {seconds:.3g} s for {n_samples} samples, once the model is loaded",
    } | ({"Notes": " ".join(settings.notes)} if settings.notes else {})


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
