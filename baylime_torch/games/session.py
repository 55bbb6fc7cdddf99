"""Asking one model about one image, through the fastest copy that agrees with it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..image.masked import MaskedImage
from ..models.forward import Forward
from ..models.readout import Readout, choose_readout
from ..models.runner import HALVES, Runner
from .designs import random_masks
from .loop import automatic_batch_size, run_batches

_PROBES = 3
_SPREAD_ROWS = 8
# How far a copy's scores may be from the model's, as a share of how much masks move them.
_FULL_TOLERANCE, _HALF_TOLERANCE, _FORCED_TOLERANCE = 0.01, 0.1, 0.5

# Builds, for one way of running the model, the function from a batch of rows to its inputs.
Renderer = Callable[[Forward], Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Top:
    """As a target: the k classes that the model ranks highest."""

    k: int


class Session:
    """Turns masks into scores. Make it with `start` or `resume`, inside `Runner.active()`.

    Attributes:
        readout: How the model's outputs are read.
        targets: The T classes whose scores are kept.
        names: The name of every class.
        prediction: The score of every class for the whole image, from the user's own model.
        calls: Images put through the model so far.
        batch_size: The size in use.
        advance: Told the size of each batch, for a progress bar.
    """

    readout: Readout
    targets: list[int]
    names: Sequence[str]
    prediction: Tensor

    def __init__(self, runner: Runner, image: MaskedImage, batch_size: int | None) -> None:
        self.runner, self.image = runner, image
        self.calls = 0
        self.advance: Callable[[int], object] = lambda count: None
        size = batch_size or automatic_batch_size(image.input.shape, runner.device)
        self.batch_size = min(size, runner.batch_limits.get(image.input.shape, size))
        self._candidates: Iterator[Forward] = iter(())
        self._chosen: Forward | None = None
        self._reference: tuple[Tensor, Tensor] | None = None  # probe masks and their scores

    @classmethod
    def start(
        cls,
        runner: Runner,
        image: MaskedImage,
        targets: Sequence[object] | Top,
        batch_size: int | None = None,
        masks: Tensor | None = None,
    ) -> "Session":
        """Run the user's own model on the whole image and on a few masks.

        Args:
            runner: The model.
            image: The image.
            targets: Class indices or names; None among them is the predicted class.
            batch_size: None to choose one.
            masks: Those that will be scored first, if known, which saves a few calls.
        """
        self = cls(runner, image, batch_size)
        size = len(image.segments)
        probes = (random_masks(_PROBES, size, 0) if masks is None else masks)[:_PROBES]
        outputs = self._own_outputs(torch.cat([probes.new_ones(1, size), probes]))
        _refuse_invalid(outputs.isnan() | outputs.isposinf())
        x = image.input
        self.readout = choose_readout(
            runner.model,
            outputs,
            lambda: self._own_outputs(
                x.new_tensor([-100, -5, 5, 100]).view(-1, *[1] * x.ndim),
                lambda forward: lambda gains: gains * x.to(forward.device),
            ),
        )
        scores = self.readout.scores(outputs)
        self.prediction = scores[0]
        self.names = self.readout.class_names(runner.model, scores.shape[1])
        self.targets = self._find(targets)
        self._reference = probes, scores[1:, self.targets]
        self._candidates = runner.tuned(x)
        return self

    @classmethod
    def resume(
        cls,
        runner: Runner,
        image: MaskedImage,
        targets: list[int],
        readout: Readout,
        precision: str | None,
        batch_size: int | None,
    ) -> "Session":
        """Go on as an earlier session ended, at no call. `precision` is its copy's, if any."""
        self = cls(runner, image, batch_size)
        self.readout, self.targets = readout, targets
        if precision is not None:
            self._candidates = runner.tuned(image.input, precision)
        return self

    @property
    def forward(self) -> Forward:
        """What the last scores came from."""
        return self._chosen or self.runner.own(self.image.input.dtype)

    def scores(self, masks: Tensor, image: MaskedImage | None = None) -> Tensor:
        """Return the (N, T) float64 scores of (N, S) masks, on this image or a variant of it."""
        if image is None:
            return self.scores_of(masks, None)
        return self.scores_of(masks, _masking(image))

    def scores_of(self, rows: Tensor, renderer: Renderer | None) -> Tensor:
        """Return the (N, T) float64 scores of the inputs that `renderer` makes from `rows`."""
        while True:
            known = self._choose(rows if renderer is None else None) if not self._chosen else None
            rest = rows if known is None else rows[len(known) :]
            parts = [] if known is None else [known]
            if len(rest):
                parts.append(self._run(self.forward, rest, renderer))
            scores = torch.cat(parts)
            if scores.isfinite().all() or not self.forward.tuned:
                _refuse_invalid(~scores.isfinite())
                return scores
            self._chosen = None  # half precision overflowed on a later mask

    def _choose(self, masks: Tensor | None) -> Tensor | None:
        """Settle on a way to run, and return the scores of any leading masks that it took."""
        probes, expected = self._reference or (masks, None)
        reuse = masks is not None and probes is not None and masks[: len(probes)].equal(probes)
        trial = masks[: max(self.batch_size, _SPREAD_ROWS)] if reuse else probes  # type: ignore[index]
        rejected, uncompiled = None, None
        for forward in self._candidates if trial is not None else ():
            if forward.dtype == rejected:
                continue
            try:
                got = self._run(forward, trial, None)  # type: ignore[arg-type]
            except Exception as error:  # the model's code does not suit this dtype or layout
                uncompiled = error if forward.compiled else None
                continue
            if uncompiled:  # it runs eagerly, so compiling is at fault, for every image
                self.runner.compile = False
                warnings.warn(f"Running without torch.compile: {uncompiled!r:.200}", stacklevel=2)
                uncompiled = None
            if expected is None or self._agrees(forward, got, expected):
                self._chosen = forward
                return got if reuse else None
            rejected = forward.dtype
        self._chosen = self.runner.own(self.image.input.dtype)
        if not reuse or expected is None:
            return None
        self.advance(len(expected))
        return expected

    def _agrees(self, forward: Forward, got: Tensor, expected: Tensor) -> bool:
        tolerance = _HALF_TOLERANCE if forward.dtype in HALVES else _FULL_TOLERANCE
        own_dtype = self.runner.own(self.image.input.dtype).dtype
        if own_dtype in HALVES or (forward.dtype in HALVES and self.runner.precision != "auto"):
            tolerance = _FORCED_TOLERANCE
        seen = [self.prediction[None, self.targets], expected, got[len(expected) : _SPREAD_ROWS]]
        spread = torch.cat(seen).std(0)
        error = (got[: len(expected)] - expected).square().mean(0).sqrt()
        return bool((error <= tolerance * spread).all())

    def _run(self, forward: Forward, rows: Tensor, renderer: Renderer | None) -> Tensor:
        render = (renderer or _masking(self.image))(forward)
        targets = torch.tensor(self.targets, device=forward.device)
        call = forward if forward.tuned else self.runner.call_own

        def score(batch: Tensor) -> Tensor:
            scores = self.readout.scores(call(render(batch)))
            return scores.index_select(1, targets.to(scores.device))

        return self._batches(score, rows, forward, self.advance)

    def _own_outputs(self, rows: Tensor, renderer: Renderer | None = None) -> Tensor:
        own = self.runner.own(self.image.input.dtype)
        render = (renderer or _masking(self.image))(own)
        call = self.runner.call_own
        return self._batches(lambda batch: call(render(batch)), rows, own, lambda n: None).double()

    def _batches(
        self,
        score: Callable[[Tensor], Tensor],
        rows: Tensor,
        forward: Forward,
        advance: Callable[[int], object],
    ) -> Tensor:
        scores, size = run_batches(score, rows, forward, self.batch_size, advance)
        if size < self.batch_size:
            self.batch_size = self.runner.batch_limits[self.image.input.shape] = size
        self.calls += len(rows)
        return scores

    def _find(self, targets: Sequence[object] | Top) -> list[int]:
        ranked = self.prediction.argsort(descending=True, stable=True).tolist()
        regression = self.readout.task == "regression"
        if regression and len(ranked) > 1 and (isinstance(targets, Top) or None in targets):
            raise ValueError(f"The regression has {len(ranked)} outputs. Say which with target.")
        chosen = ranked[: max(targets.k, 0)] if isinstance(targets, Top) else list(targets)
        if not chosen:
            raise ValueError("No target is given. Name at least one class.")
        if isinstance(targets, Top):
            return ranked[: targets.k]
        model = self.runner.model
        return [ranked[0] if t is None else self.readout.find(model, t, self.names) for t in chosen]


def _masking(image: MaskedImage) -> Renderer:
    return lambda forward: image.renderer(forward.device, forward.dtype, forward.channels_last)


def _refuse_invalid(invalid: Tensor) -> None:
    if invalid.any():
        raise ValueError(
            f"The model gave NaN, infinity or a probability outside 0 to 1 for "
            f"{int(invalid.any(1).sum())} of {len(invalid)} images. Check its weights and "
            "preprocessing, or try another fill."
        )
