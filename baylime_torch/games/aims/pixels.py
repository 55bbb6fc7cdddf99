"""Part of a segmentation as a target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ...base.devices import send
from ...image.frame import carried
from ...image.maps import mask_at_input, read_map
from ...models.readout import Readout
from ..sight import Outputs, Sight
from ..targets import Pixels
from .aim import Aim, NothingFoundError, brief, cut_off, index_of

_BACKGROUNDS = {"background", "bg", "unlabeled", "unlabelled", "void", "class 0", "label_0"}


_NAME_MASK = "Give Pixels(mask, label), or --mask and --target."


def aim_at_pixels(target: Pixels, sight: Sight) -> Aim:
    """Settle a mask. One that is left out is where the class is predicted."""
    readout, names, size = sight.pixel_readout, _pixel_names(sight), sight.image.input.shape[1:]
    index = index_of(target.label, names, len(names))
    grid, frame = sight.batches[0].maps.shape[2:], sight.image.frame
    mask = None
    if target.mask is not None:
        given = carried(target.mask, target.frame, frame)
        mask = mask_at_input(given, tuple(size), frame, "mask", target.original)
    if index is None:
        index = next((found.label for found, _ in segmented(sight, mask)), None)
        if index is None:
            raise NothingFoundError("The model finds only background. " + _NAME_MASK)
    if mask is None:
        coarse = _predicted(sight)[None, index, None].float()
        mask = interpolate(coarse, size, mode="nearest-exact")[0, 0] > 0
        if not mask.any():
            raise NothingFoundError(f"The model finds no {names[index]}. " + _NAME_MASK)
    cover = _cover(mask, grid)
    window = tuple(slice(int(at.min()), int(at.max()) + 1) for at in cover.nonzero().T)
    weights = cover[window] / cover.sum()

    def score(out: Outputs) -> Tensor:
        chances = readout.probability(out.maps[:, :, *window].float(), index)
        return (chances * send(weights, chances.device)).flatten(1).sum(1)

    share, note = float(mask.float().mean()), ""
    if frame and frame.spans:
        share = frame.share_of(mask)
        if (
            target.mask is not None
            and not target.frame
            and (theirs := read_map(target.mask, "mask")).shape[-2:] != size[-2:]
        ):
            note = cut_off("mask", share / float(theirs.bool().float().mean()))
    label = f"{brief(names[index])} over {100 * share:.3g}% of the image"
    settled = Pixels(mask, index, original=False, frame=frame)
    return Aim(settled, label, Readout("segmentation", readout.returns), score, note)


def segmented(sight: Sight, mask: Tensor | None = None) -> Iterator[tuple[Any, float]]:
    """Yield the classes predicted in a mask but background, largest first, with their share."""
    predicted, names = _predicted(sight), _pixel_names(sight)
    inside = 1 if mask is None else _cover(mask, predicted.shape[1:])
    shares = (predicted * inside).flatten(1).double().mean(1)
    for index in shares.argsort(descending=True, stable=True).tolist():
        if shares[index] > 0 and not _is_background(names, index):
            yield Pixels(None, index), float(shares[index])


def _cover(mask: Tensor, grid: torch.Size) -> Tensor:
    """Return the share of each cell of a grid that a mask covers."""
    return interpolate(mask[None, None].float(), grid, mode="area")[0, 0]


def _predicted(sight: Sight) -> Tensor:
    """Return (K, h, w) bools: where each class is predicted in the whole image."""
    logits = sight.pixel_readout.logits(sight.batches[0].maps[:1].float())[0].cpu()
    if sight.pixel_readout.task == "multilabel":
        return logits > 0
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(0, logits.argmax(0)[None], True)


def _pixel_names(sight: Sight) -> Sequence[str]:
    return sight.pixel_readout.class_names(
        replace(sight.model, labels=sight.model.known_labels or None)
    )


def _is_background(names: Sequence[str], index: int) -> bool:
    name = names[index].strip("_").casefold()
    return name in _BACKGROUNDS or (index == 0 and name == f"not {names[-1].casefold()}")
