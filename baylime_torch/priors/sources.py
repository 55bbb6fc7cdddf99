"""Priors that need the model: ours by name, and any Captum attribution."""

import inspect
from typing import Any

from torch import Tensor

from ..base import limits
from ..base.defaults import PRIORS
from ..bayes.prior import Prior, Shapes
from ..games.game import Game
from ..games.images import ImageGame
from ..image.maps import is_file
from ..models import state
from . import gradients
from .layers import NoLayerError
from .maps import PriorLike, named_sources, resolve_prior


def check_prior(spec: PriorLike) -> None:
    """Refuse an unknown name before any work is done."""
    for source in named_sources(spec).values():
        if isinstance(source, str) and not is_file(source):
            limits.one_of("prior", source, PRIORS)


def compute_prior(spec: PriorLike, game: ImageGame, at: int) -> Prior | Shapes | None:
    """Return the prior for the game's target number `at`."""
    image = game.image
    return resolve_prior(spec, image.segments, image.frame, lambda s: _heatmap(s, game, at))


def _heatmap(source: Any, game: ImageGame, at: int) -> Tensor | None:
    if source == "auto":
        try:
            cam = gradients.gradcam(game, at)
            if cam.isfinite().all() and min(cam.shape[-2:]) > 1:
                return cam
            cause = "Grad-CAM is not finite, or is no map."
        except (NoLayerError, gradients.NoGradientError) as error:
            cause = str(error).rpartition(" Use ")[0]
        game.ledger.note(f"No prior was used. {cause}")
        return None
    if source == "gradcam":
        return gradients.gradcam(game, at)
    if source == "integrated_gradients":
        return gradients.integrated_gradients(game, at)
    if inspect.isclass(source) and hasattr(source, "attribute"):
        return _captum_class(source, game, at)
    attribute = getattr(source, "attribute", source)
    if not callable(attribute):
        raise ValueError(
            f"A {type(source).__name__} is no prior. Give one of {PRIORS}, a heat map as an "
            "array, a Captum attribution, an Explanation, a Prior or None."
        )
    return _on_own_model(attribute, game, at)


def _captum_class(method: Any, game: ImageGame, at: int) -> Tensor:
    """Run a Captum class such as `Saliency`, on a copy, since some of them rewire the model."""

    needed = [
        name
        for function, given in ((method.__init__, 2), (method.attribute, 2))
        for name, parameter in list(inspect.signature(function).parameters.items())[given:]
        if parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
    ]
    if needed or "attribution_method" in inspect.signature(method).parameters:
        raise ValueError(
            f"{method.__name__} needs {', '.join(needed) or 'another method'}. Give an instance, "
            "or functools.partial(instance.attribute, ...) with those arguments."
        )

    def attribute(through: Game, score: gradients.Score, x: Tensor) -> Tensor:
        module = gradients.Scoring(through.forward.layers, lambda batch: score(batch)[:, None])
        return method(module).attribute(x.requires_grad_(), target=0)

    return gradients.differentiate(game, at, attribute).detach()


def _on_own_model(attribute: Any, game: ImageGame, at: int) -> Tensor:
    """Run an attribution that the user has bound to their own model."""
    own, target = game.own(), game.aims[at].target
    if not isinstance(target, int):
        raise ValueError(
            "An attribution that is bound to your model can only explain a class. Give the Captum "
            "class itself, such as prior=Saliency, or a heat map."
        )
    x = game.image.input[None].to(own.device, own.dtype, copy=True).requires_grad_()
    binary = game.aims[at].readout.task == "binary"
    with state.evaluating(attribute), state.no_new_hooks(own.held), gradients.gradients_on():
        result = attribute(x, target=0 if binary else target)
    if isinstance(result, tuple):  # with a convergence delta
        result = result[0]
    if isinstance(result, list):
        raise ValueError("The attribution gave a map for several layers. Give a prior for each.")
    return -result if binary and target == 0 else result
