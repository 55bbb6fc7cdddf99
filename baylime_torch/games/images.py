"""The game of one image, played on the fastest way to run the model that agrees with it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base import limits
from ..base.devices import CPU, is_out_of_memory
from ..base.errors import ChangedError, one_line
from ..bayes.samples import Samples
from ..image.masked import MaskedImage
from ..models.classifier import Classifier
from ..models.forward import HALVES, Forward
from ..models.runner import Runner, Way
from .aims import Aim, settle
from .designs import random_masks
from .game import Game, Ledger, Read, masking
from .sight import Outputs, Sight
from .targets import Target, Top

_PROBES = 3
_SPREAD_ROWS = 8
# How far a copy's scores may be from the model's, as a share of how much masks move them.
_FULL_TOLERANCE, _HALF_TOLERANCE, _FORCED_TOLERANCE = 0.01, 0.1, 0.5
_RANDOM = (
    "The model answers at random even in evaluation mode, as with a functional dropout. The "
    "prediction is one draw, and the weights are those of its average."
)
_ONE_BY_ONE = "The model's answer depends on the rest of the batch, so images go one at a time."


# Plays a game on some rows, the first of which is the whole image, and may look inside the model.
Watch = Callable[[Game, Tensor], Tensor]


class Listener:
    """Plays the masks that count as samples. A subclass keeps more of them than their scores."""

    def play(self, game: Game, rows: Tensor, progress: bool | None = False) -> Tensor:
        """Return the game's scores of some rows."""
        return game(rows, progress)

    def restart(self, probes: int = 0) -> bool:
        """Forget what was played, but for so many probes. Return whether those can be used."""
        return True

    def samples(self, starts: list[Samples], masks: Tensor, scores: Tensor) -> list[Samples]:
        """Return each of T targets' samples so far, followed by the masks just played.

        Args:
            starts: The samples so far.
            masks: (N, S).
            scores: (N, T).
        """
        return [
            start.extended(masks, column) for start, column in zip(starts, scores.T, strict=True)
        ]


class ImageGame:
    """Turns masks of one image into scores. Use it inside `Runner.active()`, after `start`.

    Attributes:
        image: What is masked.
        ledger: The calls so far.
        sight: What the model itself returned for the whole image and a few masks.
        aims: The T targets, settled.
        whole: Their (T,) scores for the whole image, from the model itself.
        blank: The same with every segment hidden, if that was asked. They may be NaN.
        listener: Plays the masks that are scored.
        passes: Passes with gradients that several readers share, by layer.
        reference: The game on the model itself or, on another device, on an exact copy.
        fastest: The game that masks are scored on.
    """

    sight: Sight
    aims: list[Aim]
    whole: Tensor
    blank: Tensor
    reference: Game
    fastest: Game

    def __init__(
        self,
        runner: Runner,
        image: MaskedImage,
        prepare: Callable[[Any], MaskedImage],
        watch: Watch = Game.__call__,
    ) -> None:
        self._prepare, self._watch, self._own = prepare, watch, runner.own(image.input)
        self.image, self.ledger = image, Ledger(runner.most_rows(image.input.shape))
        self._runner, self._one_by_one, self.seeded = runner, False, runner.seeded
        self._scored = torch.empty(0), torch.empty(0)  # the first masks, and their scores
        self.listener, self.passes = Listener(), dict[Hashable, Any]()

    def start(self, targets: Sequence[Target] | Top) -> None:
        """Get ready to score any masks. None among the targets is what the model ranks highest."""
        masks = random_masks(_PROBES, len(self.image.segments), 0)
        self.probe(targets, masks)
        self.tune(masks)

    def probe(self, targets: Sequence[Target] | Top, masks: Tensor, blank: bool = False) -> None:
        """Read the model on the whole image, the first few masks and, if asked, the blank image."""
        probes = masks[:_PROBES]
        expected = self._probe(targets, probes, blank)
        if self.image.came_channels_last:
            self._check_layout(probes, expected)
        if (quirk := self._quirk(probes[:2], expected[:2])) == _RANDOM:
            self.ledger.note(quirk)
        elif quirk:
            self._one_by_one = True
            expected = self._probe(targets, probes, blank)
        self.fastest, self._scored = self.reference, (probes, expected)

    def tune(self, masks: Tensor) -> None:
        """Settle on the fastest way to run the model, by the masks that the probes began."""
        probes, expected = self._scored
        planned = len(masks) * (len(masks) > _PROBES)

        def play(game: Game) -> Tensor:
            self.listener.restart()
            return self.listener.play(game, masks[: _trial(game)])

        for layouts in self._runner.tuned(self.image.input):
            tried = self._first(layouts, self.read, planned, play)
            if tried and self._agrees(tried[0].forward, tried[1], expected):
                self.fastest, self._scored = tried[0], (masks[: len(tried[1])], tried[1])
                return
        if not self.listener.restart(len(probes)):
            self._scored = torch.empty(0), torch.empty(0)

    def resume(
        self,
        model: Classifier,
        target: Target,
        samples: Samples,
        precision: str | None,
        alone: bool,
    ) -> None:
        """Go on as an earlier game ended, if the model still gives its answers.

        Args:
            model: With the earlier game's reading declared.
            target: As it was settled.
            samples: The earlier game's.
            precision: That of the tuned copy that it ran on, if any.
            alone: Whether its images went one at a time.
        """
        runner, x = self._runner, self.image.input
        self._one_by_one = alone
        order = samples.scores.argsort()
        rows = order[torch.linspace(0, len(order) - 1, min(_SPREAD_ROWS, len(order))).long()]
        masks, stored = samples.masks[rows], samples.scores[rows, None]
        ways = [way for ways in runner.tuned(x, precision) for way in ways] if precision else []
        now = self._valid(self._look(ways + runner.references(x), masks, model, [target]))
        self.fastest = self.reference
        excess = _rms(now - stored) - 2 * _rounding(self.fastest.forward, stored)
        # A random model differs from itself, by as much as it does in two tries.
        if not (excess <= 0 or excess <= 4 * _rms(now - self.fastest(masks))):
            raise ChangedError(
                "The model now answers the explanation's own masks otherwise than it did. Give "
                "the model as it was, or explain anew."
            )

    def scores(
        self, masks: Tensor, image: MaskedImage | None = None, progress: bool | None = False
    ) -> Tensor:
        """Return the (N, T) float64 scores of (N, S) masks, on this image or a variant of it."""
        (first, known), self._scored = self._scored, (torch.empty(0), torch.empty(0))
        parts = [known] if image is None and len(first) and masks[: len(first)].equal(first) else []
        if len(rest := masks[len(known) * len(parts) :]):
            parts.append(self.listener.play(self.on(image or self.image), rest, progress))
        scores = torch.cat(parts).double()
        if not scores.isfinite().all() and self.fastest is not self.reference:
            self.ledger.note("The tuned copy was given up: it overflowed on a later mask.")
            self.fastest = self.reference
            self.listener.restart()
            return self.scores(masks, image, progress)
        return self._valid(scores)

    def outputs(self, raw: Any, count: int, device: torch.device | None = None) -> Outputs:
        """Return a batch's raw outputs, ready to be read."""
        return Outputs(raw, count, self._own, self.image.input.shape[1:], device)

    def read(self, raw: Any, count: int) -> Tensor:
        """Return the (N, T) scores in a batch's raw outputs."""
        return self._score(self.outputs(raw, count))

    def on(self, image: MaskedImage) -> Game:
        """Return the fastest game, on this image or a variant of it."""
        if image is self.image:
            return self.fastest
        return replace(self.fastest, render=_masking(image, self.fastest.forward))

    def differentiable(self) -> Game:
        """Return the game that gradients are taken through."""
        forward = self._runner.differentiable(self.image.input, self.reference.forward)
        return replace(self.reference, forward=forward, render=torch.clone)

    def own(self) -> Forward:
        """Return the user's own model, where it is."""
        return self._own

    def once(self, name: Hashable, find: Callable[[], Any]) -> Any:
        """Return a finding about the model on inputs like this. Its calls are not charged."""
        forward, calls = self.reference.forward, self.ledger.calls
        key = name, self.image.input.shape, forward.device, forward.model.output_key
        try:
            return self._runner.once(key, find)
        finally:
            self.ledger.calls = calls

    def outcome(self) -> dict[str, Any]:
        """Return how the model ran, in the words of `Settings`."""
        forward, ledger, notes = self.fastest.forward, self.ledger, [*self.ledger.notes]
        if self._one_by_one:
            notes.append(_ONE_BY_ONE)
        if self._runner.most_rows(self.image.input.shape, ledger.most_rows) < limits.MAX_SAMPLES:
            notes.append("Memory ran out, so batches are smaller.")
        if self._runner.compile and not ledger.compiled:
            failure = forward.compiled and forward.compiled.failure
            notes.append(failure or "Only full batches of a tuned copy are compiled: none ran.")
        return {
            "device": str(forward.device),
            "precision": forward.precision,
            "tuned": forward.tuned,
            "compiled": ledger.compiled and forward.tuned,
            "batch_size": self.fastest.rows_at_once,
            "notes": tuple(notes),
        }

    def _probe(self, targets: Sequence[Target] | Top, probes: Tensor, blank: bool) -> Tensor:
        """Find out how to call and read the model, and return its scores of the probes."""
        runner, shown = self._runner, torch.ones_like(probes[:1])
        rows = torch.cat([shown, probes, *[~shown] * blank])
        scores = self._look(runner.references(self.image.input), rows, runner.model, targets)
        self.whole, self.blank = scores[0], scores[-1] if blank else scores[0] * torch.nan
        return self._valid(scores[: 1 + len(probes)])[1:]

    def _look(
        self, ways: Sequence[Way], rows: Tensor, model: Classifier, targets: Sequence[Target] | Top
    ) -> Tensor:
        """Settle the targets on what the first way that runs returns for rows, and score those."""
        kept: list[Outputs] = []

        def keep(raw: Any, count: int) -> Tensor:
            kept.append(self.outputs(raw, count, CPU))
            return torch.empty(count, 0)

        def play(game: Game) -> Tensor:
            kept.clear()
            return self._watch(game, rows)

        def ask(x: Tensor) -> Outputs:
            game.evaluate(x[None].clone())
            return kept.pop()

        game, _ = self._require(ways, keep, play)
        self.sight = Sight(model, self.image, tuple(kept), ask, self._prepare)
        self.aims, self.reference = settle(targets, self.sight), replace(game, read=self.read)
        scores = torch.cat([self._score(batch) for batch in self.sight.batches])
        return scores[: len(rows)].cpu().double()

    def _score(self, outputs: Outputs) -> Tensor:
        columns = [aim.score(outputs) for aim in self.aims]
        device = min((column.device for column in columns), key=lambda at: at != CPU)
        return torch.stack([column.to(device) for column in columns], 1)

    def _valid(self, scores: Tensor) -> Tensor:
        for aim, column in zip(self.aims, scores.split(1, 1), strict=True):
            aim.readout.refuse_invalid(column)
        return scores

    def _check_layout(self, masks: Tensor, expected: Tensor) -> None:
        """Refuse a model that also takes its input as it came, and then answers otherwise."""
        forward = self.reference.forward
        last = replace(forward, model=replace(forward.model, channel_axis=-1))
        try:
            other = replace(self.reference, forward=last, ledger=Ledger())(masks)
        except Exception:  # which settles it, since it ran with the channels first
            return
        if not other.double().allclose(expected, 1e-4, 3 * _rounding(forward, expected)):
            raise ValueError(
                "The model's input came with its channels last. The model runs with them first or "
                "last, and its answers differ. Say Classifier(net, channel_axis=-1) for "
                "(N, H, W, C) batches, or channel_axis=0 for (N, C, H, W)."
            )

    def _quirk(self, masks: Tensor, expected: Tensor) -> str:
        """Return a note if the model's answers are random, or depend on the rest of the batch.

        Masks that were scored among others are scored beside themselves. A finding that is kept
        for later images also covers the whole image and the bare fill, which differ the most.
        """
        game = self.reference
        allowed = 3 * _rounding(game.forward, torch.cat([self.whole[None], expected]))

        def differ(a: Tensor, b: Tensor) -> bool:
            return not a.double().allclose(b.double(), 1e-4, allowed, equal_nan=True)

        def find(masks: Tensor, among_others: Tensor) -> str:
            first, second = torch.stack([game(mask.expand(2, -1)) for mask in masks], 1)
            return _RANDOM if differ(first, second) else _ONE_BY_ONE * differ(first, among_others)

        def find_for_good() -> str:
            ends = torch.tensor([[True], [False]]).expand(2, masks.shape[1])
            return find(torch.cat([masks, ends]), torch.cat([expected, game(ends)]))

        if game.rows_at_once == 1 or self.image.input.equal(self.image.fill):  # it cannot tell
            return ""
        return self.once("quirk", find_for_good) if self._runner.copyable else find(masks, expected)

    def _agrees(self, forward: Forward, got: Tensor, expected: Tensor) -> bool:
        tolerance = _HALF_TOLERANCE if forward.dtype in HALVES else _FULL_TOLERANCE
        forced = forward.dtype in HALVES and self._runner.precision != "auto"
        if forced or self.reference.forward.dtype in HALVES:
            tolerance = _FORCED_TOLERANCE
        spread = torch.cat([self.whole[None], expected, got[len(expected) : _SPREAD_ROWS]]).std(0)
        error = (got[: len(expected)] - expected).square().mean(0).sqrt()
        if not (agrees := bool((error <= tolerance * spread).all())):
            self.ledger.note(
                f"A copy in {forward.precision} was given up: it differs from the model by over "
                f"{tolerance:.0%} of how much masks move the output."
            )
        return agrees

    def _require(
        self, ways: Sequence[Way], read: Read, play: Callable[[Game], Tensor]
    ) -> tuple[Game, Tensor]:
        """Return what `_first` does, or raise the first way's error."""
        errors: list[Exception] = []
        if found := self._first(ways, read, 0, play, errors):
            return found
        for note in self.ledger.notes[1:]:
            errors[0].add_note(note)
        if "channels" in str(errors[0]):
            raise ValueError(
                f"The model fails on inputs of shape {tuple(self.image.input.shape)}: "
                f"{one_line(errors[0]).rstrip('.')}. If it takes its channels last, say "
                "Classifier(net, channel_axis=-1); for a video with its frames first, 1."
            ) from errors[0]
        if self._own.device != self._runner.device:
            cause = one_line(errors[0]).rstrip(".")
            raise ValueError(
                f"The model cannot run on {self._runner.device}: {cause}. Move the "
                "model there yourself, with every tensor that it uses, or use the device 'cpu'."
            ) from errors[0]
        raise errors[0]

    def _first(
        self,
        ways: Sequence[Way],
        read: Read,
        planned: int,
        play: Callable[[Game], Tensor],
        errors: list[Exception] | None = None,
    ) -> tuple[Game, Tensor] | None:
        """Return the game on the first way that runs, and what it gave. Note why others did not."""
        for name, build in ways:
            try:
                forward = build()
                size = self._runner.batch_size(forward, self.image.input.shape, planned)
                render = _masking(self.image, forward)
                game = Game(forward, render, read, 1 if self._one_by_one else size, self.ledger)
                return game, play(game)
            except Exception as error:
                if errors is not None:
                    if is_out_of_memory(error):
                        raise
                    errors.append(error)
                self.ledger.note(f"{name} was given up: {one_line(error):.200}")
        return None


def _masking(image: MaskedImage, forward: Forward) -> Callable[[Tensor], Tensor]:
    return masking(image.input, image.fill, image.segments.index, forward)


def _trial(game: Game) -> int:
    return max(game.rows_at_once, _SPREAD_ROWS)


def _rounding(forward: Forward, scores: Tensor) -> float:
    """Return how far rounding may move scores like these, from one batch or machine to another."""
    share = _HALF_TOLERANCE if forward.dtype in HALVES else _FULL_TOLERANCE
    last_digit = torch.finfo(forward.dtype or torch.float32).eps * _rms(scores)
    return share * _rms(scores - scores.mean(0)) + 2 * last_digit


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
