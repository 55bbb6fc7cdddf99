"""Priors that need the model: ours by name, and any Captum attribution."""

import contextlib
import inspect
from typing import Any

from torch import Tensor, nn

from ..base import limits
from ..base.defaults import PRIORS
from ..bayes.prior import Prior, Shapes
from ..games.session import Session
from ..models import state
from ..models.forward import Forward
from . import gradients
from .layers import NoLayerError
from .maps import PriorLike, named_sources, resolve_prior


def check_prior(spec: PriorLike) -> None:
    """Refuse an unknown name before any work is done."""
    for source in named_sources(spec).values():
        if isinstance(source, str):
            limits.one_of("prior", source, PRIORS)


def compute_prior(spec: PriorLike, session: Session, target: int) -> Prior | Shapes | None:
    """Return the prior for one target of the session's image."""
    image = session.image
    return resolve_prior(spec, image.segments, image.crop, lambda s: _heatmap(s, session, target))


def _heatmap(source: Any, session: Session, target: int) -> Tensor | None:
    if source == "auto":
        with contextlib.suppress(NoLayerError, gradients.NoGradientError):
            cam = gradients.gradcam(session, target)
            return cam if cam.isfinite().all() and min(cam.shape[-2:]) > 1 else None
        return None
    if source == "gradcam":
        return gradients.gradcam(session, target)
    if source == "integrated_gradients":
        return gradients.integrated_gradients(session, target)
    if inspect.isclass(source) and hasattr(source, "attribute"):
        return _captum_class(source, session, target)
    attribute = getattr(source, "attribute", source)
    if not callable(attribute):
        raise ValueError(
            f"A {type(source).__name__} is no prior. Give one of {PRIORS}, a heat map as an "
            "array, a Captum attribution, an Explanation, a Prior or None."
        )
    return _on_own_model(attribute, session, target)


def _captum_class(method: Any, session: Session, target: int) -> Tensor:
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

    def attribute(forward: Forward, score: gradients.Score, x: Tensor) -> Tensor:
        module = _Scoring(forward.net, score, session)
        return method(module).attribute(x.requires_grad_(), target=0)

    return gradients.differentiate(session, target, attribute).detach()


class _Scoring(nn.Module):
    """The target's score as a module with one output, with the network's layers in reach."""

    def __init__(self, net: Any, score: gradients.Score, session: Session) -> None:
        super().__init__()
        self.net, self.score, self.session = net, score, session

    def forward(self, batch: Tensor) -> Tensor:
        self.session.calls += len(batch) * (gradients.CALLS_PER_PASS if batch.requires_grad else 1)
        return self.score(batch)[:, None]


def _on_own_model(attribute: Any, session: Session, target: int) -> Tensor:
    """Run an attribution that the user has bound to their own model."""
    own = session.runner.own(session.image.input.dtype)
    x = session.image.input[None].to(own.device, own.dtype, copy=True).requires_grad_()
    binary = session.readout.task == "binary"
    with state.evaluating(attribute), state.no_new_hooks(own.net), gradients.gradients_on():
        result = attribute(x, target=0 if binary else target)
    if isinstance(result, tuple):  # with a convergence delta
        result = result[0]
    if isinstance(result, list):
        raise ValueError("The attribution gave a map for several layers. Give a prior for each.")
    return -result if binary and target == 0 else result
