"""Reading more than the score from each masked image: its rival classes, and a CNN's cells.

A CNN's logit is a sum over the cells of its last map of features, and a cell sees only nearby
segments. So the class activation map of a masked image is many observations, at no further call.
"""

import contextlib
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base.devices import send
from ..bayes.samples import LEAST_SHARE, Cells, Rivals, Samples, most_fitted
from ..games.aims import Aim
from ..games.game import Game
from ..games.images import ImageGame, Listener
from ..games.targets import Contrast
from .gradients import NoGradientError, gradcam_layer, whole_pass
from .layers import Layer, NoLayerError

_CHANNELS = 8
_MOST_CELLS = 64  # a larger map is pooled
_MOST_MASKS = 1024  # of later ones only the scores are kept
_PILOT = 128  # the masks by which the rivals are chosen


class Reader(Listener):
    """Listens while a game plays, and turns what it heard into samples.

    What it hears stays on the device until `samples` has reduced it to a few channels.

    Attributes:
        layer: Whose cells are read, if any are.
    """

    def __init__(self, game: ImageGame, cells: bool, earlier: Samples | None = None) -> None:
        """Listen for the game's targets, from the first mask or after the `earlier` samples."""
        self._game, self._rivals = game, any(map(_has_rivals, game.aims))
        if earlier is not None:
            cells, self._rivals = earlier.cells is not None, earlier.rivals is not None
        layer = _layer_with_cells(game) if cells else None
        most = min(_MOST_MASKS, most_fitted(len(game.image.segments), layer is not None))
        self._room = max(0, most - (len(earlier.scores) if earlier else 0))
        self.layer = layer if self._room else None
        self._tables: list[Tensor] = []
        self._maps: list[Tensor] = []

    @property
    def has_all_cells(self) -> bool:
        """Whether cells are read for every target."""
        return self.layer is not None and all(map(_has_cells, self._game.aims))

    def restart(self, probes: int = 0) -> bool:
        """Forget what was heard. Keep instead so many probes, if the game's sight holds enough."""
        self._tables, self._maps = [], []
        if probes and self._rivals and not self.layer:
            self._tables = [torch.cat([b.table for b in self._game.sight.batches])[1 : 1 + probes]]
        return not self.layer

    def play(self, game: Game, rows: Tensor, progress: bool | None = False) -> Tensor:
        """Return the game's scores of some rows, and keep what they show besides."""
        layer, heard = self.layer, sum(map(len, self._maps or self._tables))
        left = min(self._room - heard, len(rows))

        def read(raw: Any, count: int) -> Tensor:
            nonlocal left
            scores = game.read(raw, count)
            output = tap.pop() if tap else None
            if left > 0:
                maps = [] if layer is None or output is None else [_pooled(layer, output[:left])]
                if self._rivals:  # copied, as a model may reuse the memory of its output
                    self._tables.append(self._game.outputs(raw, count).table[:left].clone())
                self._maps += maps
                left -= count
            return scores

        with game.forward.tapped(layer.name) if layer else contextlib.nullcontext() as tap:
            return replace(game, read=read)(rows, progress)

    def first_samples(self, masks: Tensor, scores: Tensor, probability: bool) -> list[Samples]:
        """Return each target's samples of the first masks; of its probability, if it has one."""
        game, starts = self._game, []
        for aim, *ends in zip(game.aims, game.whole.tolist(), game.blank.tolist(), strict=True):
            sigmoid, known = probability and aim.readout.has_odds, filter(math.isfinite, ends)
            starts.append(Samples(masks[:0], scores[:0, 0], sigmoid, tuple(known)))
        return self.samples(starts, masks, scores)

    def samples(self, starts: list[Samples], masks: Tensor, scores: Tensor) -> list[Samples]:
        """Return the samples with what was heard. The first masks settle rivals and directions."""
        grown = [
            self._detailed(samples, len(samples.scores) - len(masks), at)
            for at, samples in enumerate(super().samples(starts, masks, scores))
        ]
        self._room = max(0, self._room - len(masks))
        self.restart()
        return grown

    def _detailed(self, samples: Samples, before: int, at: int) -> Samples:
        """Return the samples with what was heard of all but the first `before`."""
        aim, rivals, cells = self._game.aims[at], samples.rivals, samples.cells
        count, found = min(self._room, len(samples.scores) - before), {}
        if not count or samples.detailed < before:
            return samples
        mix = None
        if self._tables and (rivals if before else _has_rivals(aim)):
            device = self._tables[-1].device
            table = torch.cat([send(part, device).float() for part in self._tables])
            found["classes"], found["shares"], mix = _rivals(aim, table, samples)
        if self.layer and self._maps and (cells if before else _has_cells(aim)):
            device = self._maps[0].device
            directions = cells.directions if cells else self._directions(self.layer, at, mix)
            directions = found["directions"] = send(directions, device).float()
            found["values"] = torch.cat([part.float() @ directions.T for part in self._maps])
        if not found:
            return samples

        flat = torch.cat([send(part.flatten().float(), device) for part in found.values()]).cpu()
        parts = flat.split([part.numel() for part in found.values()])
        got = {name: part.view(found[name].shape) for name, part in zip(found, parts, strict=True)}
        if "shares" in got:
            shares = torch.cat([*([rivals.shares] if rivals else []), got["shares"].half()])
            rivals = Rivals(got["classes"].long(), shares)
        if self.layer and "values" in got:
            unit = cells.unit if cells else float(got["values"][:_PILOT].abs().max()) or 1.0
            values = torch.cat([*([cells.values] if cells else []), (got["values"] / unit).half()])
            if len(values) == before + count and values.isfinite().all():
                cells = Cells(_grid(self.layer)[0], got["directions"].half(), unit, values)
            else:
                self._game.ledger.note("The cells were given up: some were missing or not finite.")
        return replace(samples, rivals=rivals, cells=cells)

    def _directions(self, layer: Layer, at: int, mix: Tensor | None) -> Tensor:
        """Return the (K, D) float16 gradients of the channels at the whole image, scaled alike."""
        aim, whole = self._game.aims[at], whole_pass(self._game, layer)
        if mix is None:
            gradients = whole.gradients(lambda out: aim.score(out)[:, None])
        else:
            gradients = whole.gradients(lambda out: aim.readout.logits(out.table, 1e-30), mix)
        return (gradients / gradients.abs().max().clamp_min(1e-30)).half()


def _rivals(aim: Aim, table: Tensor, samples: Samples) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (K − 1,) rivals, their (n, K) log shares, and the (K, classes) linear channels."""
    logits = table.log() if aim.readout.returns == "probabilities" else table
    target = torch.arange(table.shape[1], device=table.device) == aim.target
    shares = logits.nan_to_num(-1e4).clamp_min(-1e4).masked_fill(target, -torch.inf).softmax(1)
    # A rival matters on the masks where the probability can move, which it does as p (1 − p).
    scores = samples.scores[: min(_PILOT, len(table))]
    moving = (functional.logsigmoid(scores) + functional.logsigmoid(-scores)).softmax(0).float()
    weight = (send(moving, table.device) @ shares[: len(moving)] + 1e-30).masked_fill(target, 0)
    if samples.rivals:
        classes = send(samples.rivals.classes, table.device)
    else:
        classes = weight.topk(min(_CHANNELS, len(target) - 1) - 1).indices
    named = (classes[:, None] == torch.arange(len(target), device=table.device)).float()
    members = torch.cat([named, 1 - named.sum(0, keepdim=True)])
    mix = members * weight
    logs = (shares @ members.T).log().clamp_min(LEAST_SHARE)
    return classes, logs, target.float() - mix / mix.sum(1, keepdim=True)


def _has_rivals(aim: Aim) -> bool:
    multiclass = aim.readout.task == "multiclass" and (aim.readout.width or 0) > 2
    return multiclass and isinstance(aim.target, int)


def _has_cells(aim: Aim) -> bool:
    return isinstance(aim.target, int | Contrast)


def _layer_with_cells(game: ImageGame) -> Layer | None:
    """Return Grad-CAM's layer, unless it holds tokens, which attention lets see the whole image."""
    at = next((at for at, aim in enumerate(game.aims) if _has_cells(aim)), None)
    if at is None:
        return None
    try:
        layer = gradcam_layer(game, at)
    except (NoLayerError, NoGradientError):  # as for a query-only model, which is a single cell
        return None
    fits = len(layer.grid) == game.image.segments.index.ndim
    return layer if fits and not layer.channels_last else None


def _grid(layer: Layer) -> tuple[tuple[int, ...], int]:
    """Return the grid of cells, and how many of the map's positions each has along an axis."""
    step = 1
    while math.prod(grid := tuple(-(-n // step) for n in layer.grid)) > _MOST_CELLS:
        step += 1
    return grid, step


def _pooled(layer: Layer, output: Tensor) -> Tensor:
    """Return a layer's output as (N, C, D) cells, in half precision and in memory of their own."""
    features, step = layer.to_map(output), _grid(layer)[1]
    dtype = torch.float16 if output.dtype == torch.float16 else torch.bfloat16
    if step > 1:
        pool = functional.avg_pool2d if len(layer.grid) == 2 else functional.avg_pool3d
        window = [min(step, n) for n in layer.grid]
        features = pool(
            features.float(), window, ceil_mode=True, divisor_override=math.prod(window)
        )
    return features.flatten(2).mT.to(dtype, copy=True)
