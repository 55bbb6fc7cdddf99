"""Heat maps from a model's gradients."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..base.devices import is_out_of_memory, send
from ..base.errors import one_line
from ..games.game import Game
from ..games.images import ImageGame
from ..games.sight import Outputs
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


@dataclass(frozen=True, eq=False)
class Pass:
    """The whole image's way from a layer to the outputs, kept for any number of gradients.

    Attributes:
        features: The layer's (1, D, …) map.
        outputs: What the model made of it.
    """

    features: Tensor
    outputs: Outputs

    def gradients(self, read: Callable[[Outputs], Tensor], mix: Tensor | None = None) -> Tensor:
        """Return (K, D) gradients, averaged over the map.

        They are of the (K, J) mixes of the (1, J) values that `read` takes from the outputs; by
        default, of its one value.
        """
        with _differentiating():
            values = read(self.outputs)[0]
            rows = torch.ones_like(values)[None] if mix is None else send(mix, values.device)
            found = [
                torch.autograd.grad(values, self.features, row, retain_graph=True)[0]
                for row in rows.to(values.dtype)
            ]
        return torch.cat(found).flatten(2).float().mean(2)


def whole_pass(game: ImageGame, layer: Layer) -> Pass:
    """Return the pass through a layer. Grad-CAM and the cells of all targets share one."""

    def run(through: Game, _: Score, x: Tensor) -> Pass:
        kept: list[Any] = []

        def cut(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            kept.append(layer.to_map(output).detach().requires_grad_())
            return layer.from_map(kept[0], output)

        def read(raw: Any, count: int) -> Tensor:
            kept.append(game.outputs(raw, count))
            return kept[0].new_empty(count, 0).requires_grad_()  # charged with a backward pass

        with hooked({through.forward.layers.get_submodule(layer.name): cut}):
            replace(through, read=read).evaluate(x)
        return Pass(*kept)

    if layer not in game.passes:
        game.passes[layer] = differentiate(game, 0, run)
    return game.passes[layer]


def gradcam(game: ImageGame, at: int) -> Tensor:
    """Return the signed Grad-CAM of the score of target number `at`, on the layer's grid."""
    whole = whole_pass(game, gradcam_layer(game, at))
    weights = whole.gradients(lambda outputs: game.aims[at].score(outputs)[:, None])
    return torch.tensordot(weights[0], whole.features.detach()[0].float(), 1).cpu()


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
    with _differentiating():  # the clone lets a model write to its input
        return method(through, lambda batch: through.evaluate(batch.clone())[:, at], x)


@contextlib.contextmanager
def _differentiating() -> Iterator[None]:
    try:
        with gradients_on():
            yield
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
