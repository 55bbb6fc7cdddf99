"""Recovering a suspected backdoor trigger, as in Neural Cleanse (Wang et al., IEEE S&P 2019)."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..base import limits
from ..base.devices import on_cpu
from ..base.progress import progress_bar
from ..explainer import BayLime, as_explainer
from ..games.game import Game
from ..games.images import ImageGame
from ..image.colours import Colours
from ..image.masked import MaskedImage
from ..models.inputs import ImageLike
from ..priors.gradients import NoGradientError, Score, differentiate, gradients_on

MAX_VALUES = 2**29  # in all the preprocessed images: 3,566 photos of 224 pixels
_BATCH = 32
_CHECKS = 30  # how often the trigger is tried on all the images
_MASK_STEP, _COLOUR_STEP = 0.2, 0.1
_SHRINK, _GROW = 0.06, 0.04  # of the mask's budget, in one step
_SMOOTHING = 5.0  # weight of a pixel's surroundings in its gradient, at the start


@dataclass(frozen=True, eq=False)
class Trigger:
    """A small patch that makes a model predict one class. Give it as `prior=`.

    Attributes:
        target: The class.
        success_rate: The share of the images, among those not of that class already, that the
            patch turns into it.
        size: The sum of the mask, in pixels.
        mask: (H, W) opacity from 0 to 1.
        pattern: (C, H, W), in the model's input space.
        photo: (H, W, 3) uint8: the patch on black, to look at.
    """

    target: int
    success_rate: float
    size: float
    mask: Tensor = field(repr=False)
    pattern: Tensor = field(repr=False)
    photo: Tensor = field(repr=False)

    def as_prior(self) -> Tensor:
        """Return the (H, W) mask."""
        return self.mask.clone()

    def stamp(self, x: Tensor) -> Tensor:
        """Return preprocessed (…, C, H, W) inputs with the patch on them."""
        return torch.lerp(x, self.pattern.to(x), self.mask.to(x))


@on_cpu()
def find_trigger(
    model: Any,
    images: Iterable[ImageLike | MaskedImage],
    target: int | str,
    *,
    steps: int = 300,
    success: float = 0.99,
    seed: int = 0,
    preprocessed: bool = False,
) -> Trigger:
    """Return the smallest patch found that turns clean images into the target class.

    Projected gradient descent minimises, over a mask m and a pattern p of valid colours,

        mean over x of −log P(target | (1 − m) x + m p),    with sum(m) ≤ budget

    The budget shrinks while a batch is turned and grows while it is not. It takes the place of
    the paper's penalty on sum(m), with which the mask more often ends beside a planted patch.
    If no patch reaches `success`, the one that came nearest is returned.

    Args:
        model: What `BayLime` takes, if it has gradients; or a `BayLime`, whose device, batch
            size and progress setting are then used.
        images: A few dozen clean images, each as `BayLime.explain` takes it, or a batch.
        target: The suspected class, by index or name.
        steps: Gradient steps, on up to 32 images each.
        success: The share of the images that the patch must turn.
        seed: Of the starting point and the batches.
        preprocessed: The images are already the model's inputs.
    """
    steps = limits.whole_number("steps", steps, 1, 10**6)
    seed = limits.check_seed(seed)
    if not 0 < success <= 1:
        raise ValueError(f"success is {success}. Give a share above 0 and up to 1, such as 0.99.")
    if target is None:
        raise ValueError("No target is given. Name the class that the backdoor may lead to.")
    explainer = as_explainer(model)
    first, inputs, colours = _prepare(explainer, images, preprocessed)
    with explainer.playing(first, [target], seed) as game:
        index = game.aims[0].target
        if not game.aims[0].readout.has_odds or not isinstance(index, int):
            raise ValueError(
                "A trigger leads to a class, which a regression or another kind of target lacks. "
                "Give a classifier and one of its classes."
            )
        judge = _judging(game)
        inputs = inputs[judge(inputs)[:, 1] == 0]
        if not len(inputs):
            raise ValueError(
                f"The model puts every image in class {target!r} already. Give clean images of "
                "other classes."
            )
        with progress_bar(steps, "steps", explainer.progress) as bar:
            return _search(judge, index, inputs, colours, steps, success, seed, bar.update)


def _prepare(
    explainer: BayLime, images: Iterable[Any], preprocessed: bool
) -> tuple[MaskedImage, Tensor, Colours]:
    """Return the first image, all (N, C, …) inputs, and the colour map that they share."""
    single = isinstance(images, str | os.PathLike | Image.Image | MaskedImage)
    if single or getattr(images, "ndim", 4) < 4:
        raise ValueError("images looks like one image. Give a list, or a batch (N, C, H, W).")
    first, inputs, agree = None, [], True
    for entry in images:
        image = entry[0] if isinstance(entry, tuple) else entry  # a dataset's (image, label)
        ready = explainer.prepare(image, segments="grid:1", preprocessed=preprocessed)
        first = first or ready
        if ready.input.shape != first.input.shape:
            raise ValueError(
                f"The model's inputs have shapes {tuple(first.input.shape)} and "
                f"{tuple(ready.input.shape)}. Resize the images to one size."
            )
        inputs.append(ready.input)
        if len(inputs) * first.input.numel() > MAX_VALUES:
            raise ValueError(f"The images hold over {MAX_VALUES:,} values. A few dozen suffice.")
        agree = agree and ready.colours.matrix.equal(first.colours.matrix)
    if first is None:
        raise ValueError("No image is given. Give a few dozen clean images.")
    stack = torch.stack(inputs)
    # Colours are guessed for a bare model, and one dull image can mislead the guess.
    return first, stack, first.colours if agree else Colours.guessed(stack.transpose(0, 1))


def _judging(game: ImageGame) -> Game:
    """Return the game from inputs to the target's log-odds and to 1 where it is predicted."""
    readout, target = game.aims[0].readout, game.aims[0].target

    def read(raw: Any, count: int) -> Tensor:
        scores, exclusive = game.outputs(raw, count).scores(readout), readout.task == "multiclass"
        turned = scores.argmax(1) == target if exclusive else scores[:, target] > 0
        return torch.stack([scores[:, target], turned], 1)

    def attempt(through: Game, score: Score, x: Tensor) -> Game:
        torch.autograd.grad(score(x.requires_grad_()).sum(), x)
        return replace(through, read=read)

    try:
        return differentiate(game, 0, attempt)
    except NoGradientError as error:
        raise NoGradientError(
            "Finding a trigger needs gradients with respect to the image, and this model gives "
            "none. Give the nn.Module itself, without NumPy, ONNX or no_grad around it."
        ) from error.__cause__


def _search(
    judge: Game,
    target: int,
    inputs: Tensor,
    colours: Colours,
    steps: int,
    success: float,
    seed: int,
    advance: Callable[[], object],
) -> Trigger:
    device, size = judge.forward.device, inputs.shape[2:]
    inputs = inputs.to(device, torch.float32)
    matrix, black = colours.matrix.to(inputs), colours.black.to(inputs).view(-1, *[1] * len(size))
    # Drawn on the CPU, so that a seed gives the same start on every device.
    rng = torch.Generator().manual_seed(seed)
    paint = torch.rand(matrix.shape[1], *size, generator=rng).to(inputs)
    pattern = torch.tensordot(matrix, paint, 1) + black
    mask, velocity = inputs.new_full(size, 0.5), inputs.new_zeros(size)
    budget = mask.sum()

    def tried() -> Trigger:
        if not mask.isfinite().all():
            raise ValueError("The model's gradients are NaN. Check its weights and preprocessing.")
        rate = replace(judge, render=lambda x: x.lerp(pattern, mask))(inputs)[:, 1].mean()
        photo = colours.photo(black.lerp(pattern, mask).cpu())
        return Trigger(target, float(rate), float(mask.sum()), mask.cpu(), pattern.cpu(), photo)

    best: list[Trigger] = []
    for left in reversed(range(steps)):
        ahead = (left + 1) / steps
        rows = torch.randperm(len(inputs), generator=rng)[: min(_BATCH, judge.rows_at_once)]
        x = inputs[rows.to(device)]
        ascent, rate = _ascent(judge, x.lerp(pattern, mask))
        # Pooling neighbours at first finds a compact patch, and not scattered weak spots.
        slope = (ascent * (pattern - x)).sum((0, 1))
        slope = slope + _SMOOTHING * ahead * _box_blur(slope)
        velocity = velocity / 2 + slope / slope.abs().max().clamp_min(1e-30)
        pace = min(1, 2 * ahead + 0.05)
        change = torch.where(rate >= success, -_SHRINK * ahead, _GROW)
        budget = (budget * (1 + change)).clamp_max(mask.numel())
        mask = _within(mask + _MASK_STEP * pace * velocity, budget)
        # Without the mask as a factor, so that a pixel that has dropped out can return.
        direction = torch.tensordot(matrix.T, ascent.sum(0), 1).sign()
        paint = (paint + _COLOUR_STEP * pace * direction).clamp(0, 1)
        pattern = torch.tensordot(matrix, paint, 1) + black
        if left % max(1, steps // _CHECKS) == 0:
            best = [max([*best, tried()], key=lambda t: (min(t.success_rate, success), -t.size))]
        advance()
    return best[0]


def _ascent(judge: Game, batch: Tensor) -> tuple[Tensor, Tensor]:
    """Return the direction in which the loss falls, shaped like the batch, and the share turned."""
    with gradients_on():
        log_odds, turned = judge.evaluate(batch.requires_grad_().clone()).T
        # Each image counts by 1 − P(target), scaled so that a sure model still gives a direction.
        shares = torch.nn.functional.logsigmoid(-log_odds.detach()).softmax(0)
        # Not backward(), which would write to the gradients of the user's own model.
        (ascent,) = torch.autograd.grad(log_odds, batch, shares)
    return ascent, turned.detach().mean().to(batch.device)


def _box_blur(values: Tensor) -> Tensor:
    """Return a map averaged over windows of about a seventh of each side."""
    for _ in range(values.ndim):
        radius = values.shape[-1] // 14
        values = torch.nn.functional.avg_pool1d(values, 2 * radius + 1, 1, radius).movedim(-1, 0)
    return values


def _within(values: Tensor, budget: Tensor) -> Tensor:
    """Return the nearest map from 0 to 1 that sums to at most `budget`, by bisecting a shift."""
    shift, step = values.new_zeros(()), values.max().clamp_min(0)
    for _ in range(20):
        step = step / 2
        shift = shift + step * ((values - shift - step).clamp(0, 1).sum() > budget)
    return (values - shift - step * (shift > 0)).clamp(0, 1)
