"""Heat maps from a model's gradients, through Captum."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..base.devices import is_out_of_memory, send
from ..base.errors import one_line
from ..games.game import Game
from ..games.images import ImageGame
from .layers import Layer, NoLayerError, find_layer, hooked

_STEPS = 16

Result = TypeVar("Result")
Score = Callable[[Tensor], Tensor]


class NoGradientError(ValueError):
    """Gradients cannot be taken through the model."""


class Scoring(nn.Module):
    """A function of a batch as a module, for Captum, with the network's layers in reach."""

    def __init__(self, net: nn.Module, function: Score) -> None:
        super().__init__()
        self.net, self.function = net, function

    def forward(self, batch: Tensor) -> Tensor:
        """Return the function's (N, K) outputs."""
        return self.function(batch)


def gradcam_layer(game: ImageGame, at: int = 0) -> Layer:
    """Return the layer that Grad-CAM uses. It is looked for once per model and input shape."""
    if not game.reference.forward.held.modules:
        raise NoLayerError("Grad-CAM needs a torch network, and none was found. Use prior=None.")

    def search(through: Game, score: Score, x: Tensor) -> Layer:
        return find_layer(through.forward.layers, score, x)

    return game.once(("layer", game.aims[at].readout.task), lambda: differentiate(game, at, search))


def gradcam(game: ImageGame, at: int) -> Tensor:
    """Return the signed Grad-CAM of the score of target number `at`, on the layer's grid."""
    layer = gradcam_layer(game, at)
    return differentiate(game, at, lambda g, f, x: gradcam_map(g.forward.layers, layer, f, x))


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


def integrated_gradients(game: ImageGame, at: int) -> Tensor:
    """Return Integrated Gradients along the path from the fill to the image, per pixel."""
    from captum.attr import IntegratedGradients

    def attribute(through: Game, score: Score, x: Tensor) -> Tensor:
        size = max(1, min(_STEPS, through.rows_at_once // 2))
        fill = game.image.fill[None].to(x)
        return IntegratedGradients(score).attribute(
            x, fill, n_steps=_STEPS, internal_batch_size=size
        )

    return differentiate(game, at, attribute)[0].sum(0).detach().cpu()


def differentiate(
    game: ImageGame, at: int, method: Callable[[Game, Score, Tensor], Result]
) -> Result:
    """Return `method(through, score, x)` with gradients on.

    `through` is the differentiable game, `score` maps a batch to the (N,) scores of target
    number `at`, and `x` is the image as a batch of one.
    """
    through = game.differentiable()
    x = send(game.image.input[None], through.forward.device, through.forward.dtype).clone()
    try:
        with gradients_on():  # the clone lets a model write to its input
            return method(through, lambda batch: through.evaluate(batch.clone())[:, at], x)
    except (RuntimeError, AssertionError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        cause = one_line(error)[:200].rstrip(".")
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
