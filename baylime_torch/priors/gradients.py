"""Heat maps from a model's gradients, through Captum."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..games.session import Session
from ..models.forward import Forward, OutputError
from .layers import Layer, NoLayerError, find_layer, hooked

CALLS_PER_PASS = 3  # what a forward and a backward pass cost, in forward passes
_STEPS = 16

Result = TypeVar("Result")
Score = Callable[[Tensor], Tensor]


class NoGradientError(ValueError):
    """Gradients cannot be taken through the model."""


def gradcam_layer(session: Session, target: int) -> Layer:
    """Return the layer that Grad-CAM uses. It is looked for once per model and input shape."""
    runner, shape = session.runner, session.image.input.shape
    if not isinstance(runner.net, nn.Module):
        raise NoLayerError("Grad-CAM needs an nn.Module, not a function. Use prior=None.")
    if ("layer", shape) not in runner.findings:
        with runner.forked_rng():  # a random model must draw alike with and without this search
            runner.findings["layer", shape] = differentiate(
                session,
                target,
                lambda forward, score, x: find_layer(forward.net, score, x),  # type: ignore[arg-type]
            )
    return runner.findings["layer", shape]


def gradcam(session: Session, target: int) -> Tensor:
    """Return the signed Grad-CAM of the target's score, on the layer's grid."""
    layer = gradcam_layer(session, target)
    session.calls += CALLS_PER_PASS
    return differentiate(session, target, lambda f, score, x: gradcam_map(f.net, layer, score, x))  # type: ignore[arg-type]


def gradcam_map(net: nn.Module, layer: Layer, score: Score, x: Tensor) -> Tensor:
    """Return the signed Grad-CAM of `score`, which calls `net`, for a (1, C, …) batch."""
    from captum.attr import LayerGradCam

    # Captum takes axis 1 for the channels, so it is shown the layer's output in that form.
    tap = nn.Identity()

    def reroute(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return layer.from_map(tap(layer.to_map(output).detach().requires_grad_()), output)

    with hooked({net.get_submodule(layer.name): reroute}):
        cam = LayerGradCam(lambda batch: score(batch.detach()), tap).attribute(x)
    return cam[0, 0].detach().cpu()


def integrated_gradients(session: Session, target: int) -> Tensor:
    """Return Integrated Gradients along the path from the fill to the image, per pixel."""
    from captum.attr import IntegratedGradients

    def attribute(_: Forward, score: Score, x: Tensor) -> Tensor:
        return IntegratedGradients(score).attribute(
            x,
            session.image.fill[None].to(x),
            n_steps=_STEPS,
            internal_batch_size=max(1, min(_STEPS, session.batch_size // 2)),
        )

    session.calls += CALLS_PER_PASS * _STEPS
    return differentiate(session, target, attribute)[0].sum(0).detach().cpu()


def differentiate(
    session: Session, target: int, method: Callable[[Forward, Score, Tensor], Result]
) -> Result:
    """Return `method(model, score, x)` with gradients on, on a private copy where that works.

    `score` maps a batch to the target's (N,) log-odds, and `x` is the image as a batch of one.
    """
    error: Exception | None = None
    for forward in session.runner.differentiable(session.image.input.dtype):

        def score(batch: Tensor, forward: Forward = forward) -> Tensor:
            # The clone lets a model write to its input.
            return session.readout.scores(forward(batch.clone()))[:, target]

        try:
            with gradients_on():
                x = session.image.input[None].to(forward.device, forward.dtype, copy=True)
                return method(forward, score, x)
        except (RuntimeError, AssertionError, TypeError, OutputError) as caught:
            error = caught
    cause = str(error).partition("\n")[0].rstrip(".")
    raise NoGradientError(
        f"Gradients cannot be taken through this model ({cause}). Use prior=None."
    ) from error


@contextlib.contextmanager
def gradients_on() -> Iterator[None]:
    """Record gradients, repeatably, and run compiled parts eagerly so that hooks fire."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # nothing is compiled otherwise, and it is slow to load
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        cudnn = torch.backends.cudnn
        stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        cudnn.deterministic = True
        yield
