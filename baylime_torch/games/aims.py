"""Settling what each target means on one image, and how it scores a batch's outputs."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from ..base import limits
from ..base.devices import send, widest_float
from ..image.arrays import as_tensor
from ..image.frame import carried, known
from ..image.maps import mask_at_input, read_map
from ..models.classifier import find_target
from ..models.outputs import OutputError, as_table
from ..models.readout import Readout
from .sight import Outputs, Sight
from .targets import Box, Contrast, Label, Mistake, Pixels, SimilarTo, Target, Top, Unsaved

_BACKGROUNDS = {"background", "bg", "unlabeled", "unlabelled", "void", "class 0", "label_0"}
_NAME_BOX = "Give a Box and its label, or --box and --target."
_NAME_MASK = "Give Pixels(mask, label), or --mask and --target."


class NothingFoundError(ValueError):
    """The model finds nothing that a target could stand for."""


@dataclass(frozen=True, eq=False)
class Aim:
    """A target with nothing left open.

    Attributes:
        target: A class index, a function, or a target value with indices for its labels.
        label: Its name.
        readout: How the outputs are read.
        score: From a batch's outputs to its (N,) log-odds, or to values if `readout` has no odds.
        note: What the user should know about it.
    """

    target: Any
    label: str
    readout: Readout
    score: Callable[[Outputs], Tensor]
    note: str = ""


def settle(targets: Sequence[Target] | Top, sight: Sight) -> list[Aim]:
    """Return what the targets mean for the model and the image in sight."""
    if isinstance(targets, Top):
        count, least = limits.whole_number("k", targets.k, 1, 2**31), targets.above
        wanted = (target for target, size in ranked(sight) if least is None or size > least)
        if not (targets := list(islice(wanted, count))):
            above = "" if least is None else f" above {least}"
            raise NothingFoundError(f"The model finds nothing{above} in this image.")
    plain = [target for target in targets if isinstance(target, int | float)]
    if sight.kind == "detection" and len(plain) == 4 and isinstance(targets, tuple):
        raise ValueError(f"Four numbers could be classes or a box. Give a list, or Box({targets}).")
    if not len(targets):
        raise ValueError("No target is given. Name at least one class.")
    aims = [_settle(target, sight) for target in targets if not isinstance(target, Mistake)]
    if aims and aims[0].readout.exclusive:
        top = int(sight.whole.argmax())
        truths = (target.truth(sight.names) for target in targets if isinstance(target, Mistake))
        wrong = [Contrast(top, true) for true in truths if true not in (None, top)]
        aims += [_contrast(c, sight) for c in wrong if all(aim.target != c for aim in aims)]
    return aims


def ranked(sight: Sight) -> Iterator[tuple[Target, float]]:
    """Yield what the model finds, best first, with its probability, score or share of pixels."""
    if sight.kind == "detection":
        yield from _detected(sight, None, None)
    elif sight.kind == "segmentation":
        shares = _predicted(sight).flatten(1).double().mean(1)
        names = _pixel_names(sight)
        for index in shares.argsort(descending=True, stable=True).tolist():
            if shares[index] > 0 and not _is_background(names, index):
                yield Pixels(None, index), float(shares[index])
    else:
        sizes = sight.whole.sigmoid() if sight.readout.has_odds else sight.whole
        for index in sight.whole.argsort(descending=True, stable=True).tolist():
            yield index, float(sizes[index])


def _settle(target: Any, sight: Sight) -> Aim:
    if isinstance(target, Unsaved):
        raise ValueError(
            f"The target was the function {target.name}, which a file does not hold. Give it "
            "again as target=."
        )
    if isinstance(target, Top | list | tuple):
        raise ValueError(
            "Top and a list stand for several targets. Give it alone as the target of explain."
        )
    if type(target) in _KINDS:
        return _KINDS[type(target)](target, sight)
    if callable(target):
        return _function(target)
    if sight.kind == "detection":
        return _box(Box(None, target), sight)
    if sight.kind == "segmentation":
        return _pixels(Pixels(None, target), sight)
    readout = sight.readout
    index = readout.find(sight.model, target, sight.whole)
    return Aim(index, sight.names[index], readout, lambda out: out.scores(readout)[:, index])


def _contrast(target: Contrast, sight: Sight) -> Aim:
    if sight.kind != "classes" or not sight.readout.has_odds:
        raise ValueError(
            "A contrast needs a classifier. For this model, give a function as target."
        )
    readout, names = sight.readout, sight.names
    named = [None if c is None else find_target(c, names) for c in (target.a, target.b)]
    others = (index for index, _ in ranked(sight) if index not in named)
    a, b = (next(others, -1) if index is None else index for index in named)
    assert isinstance(a, int) and isinstance(b, int)
    if a == b or -1 in (a, b):
        raise ValueError(f"Both sides of the contrast are {names[max(a, b)]!r}. Give two classes.")
    label = f"{_brief(names[a])} rather than {_brief(names[b])}"
    return Aim(Contrast(a, b), label, readout, lambda out: readout.contrast(out.table, a, b))


def _box(target: Box, sight: Sight) -> Aim:
    found, names = sight.batches[0].detections, sight.model.known_labels
    label = _index(target.label, names, found.classes)
    if target.box is None or label is None:
        near = None if target.box is None else _corners(target, sight)
        best = next(_detected(sight, near, label), None)
        if best is None:
            what = "nothing" if label is None else f"no {_name(names, label)}"
            where = "this image" if near is None else "this box"
            raise NothingFoundError(f"The model detects {what} in {where}. " + _NAME_BOX)
        target = best[0] if target.box is None else replace(target, label=best[0].label)
    else:
        target = replace(target, label=label)
    box, index = _corners(target, sight), int(target.label or 0)

    def score(out: Outputs) -> Tensor:
        found = out.detections
        return found.matches(send(box, found.boxes.device), index).amax((1, 2))

    assert target.box is not None
    whole = known(sight.image.frame).box_to_input(target.box) if target.original else target.box
    seen = (box[2:] - box[:2]).prod() / ((whole[2] - whole[0]) * (whole[3] - whole[1]))
    name = f"{_name(names, index)} at ({', '.join(str(round(value)) for value in target.box)})"
    note = _cut_off("box", float(seen))
    if not score(sight.batches[0])[0]:
        note = f"The model detects no {_name(names, index)} in this box."
    return Aim(target, name, Readout("detection", found.scored_by), score, note)


def _corners(target: Box, sight: Sight) -> Tensor:
    """Return a box in the pixels of the model's input, less any part that a crop cut off."""
    assert target.box is not None
    height, width = sight.image.input.shape[-2:]
    box, seen = torch.tensor(target.box), torch.tensor([0.0, 0, width, height])
    if target.original:
        frame = known(sight.image.frame)
        box = torch.tensor(frame.box_to_input(target.box))
        image = torch.tensor(frame.box_to_input((0, 0, *frame.original_size[::-1])))
        outward = torch.tensor([-1, -1, 1, 1])
        box = seen.where((outward * (image - seen) > 0.5) & (outward * (box - seen) > 0), box)
    if (box[2:].minimum(seen[2:]) <= box[:2].clamp_min(0)).any():
        raise ValueError(f"The box {target.box} lies outside what the model sees.")
    if max(target.box) <= 1 < min(height, width) / 8:
        raise ValueError(f"The box {target.box} lies within one pixel. Give it in pixels.")
    return box


def _detected(sight: Sight, near: Tensor | None, label: int | None) -> Iterator[tuple[Box, float]]:
    """Yield the whole image's detections of a label, by IoU with a box × score."""
    found, frame = sight.batches[0].detections, sight.image.frame
    boxes = found.boxes[0]
    scores = found.matches(near, label)[0] * (boxes[:, 2:] > boxes[:, :2]).all(1, keepdim=True)
    if scores.isnan().any():
        raise OutputError("The model's detections hold NaN. Check its weights and preprocessing.")
    for at in scores.flatten().argsort(descending=True, stable=True).tolist():
        row, column = divmod(at, scores.shape[1])
        if scores[row, column] > 0:
            box, index = boxes[row].tolist(), int(found.labels[0, row, column])
            if frame and frame.spans:
                yield Box(frame.box_to_original(box), index), float(scores[row, column])
            else:
                yield Box(box, index, original=False), float(scores[row, column])


def _pixels(target: Pixels, sight: Sight) -> Aim:
    readout, names, size = sight.pixel_readout, _pixel_names(sight), sight.image.input.shape[1:]
    index = _index(target.label, names, len(names))
    grid, frame = sight.batches[0].maps.shape[2:], sight.image.frame
    mask = None
    if target.mask is not None:
        given = carried(target.mask, target.frame, frame)
        mask = mask_at_input(given, tuple(size), frame, "mask", target.original)
    if index is None:
        shares = (_predicted(sight) * (1 if mask is None else _cover(mask, grid))).flatten(1).sum(1)
        order = shares.argsort(descending=True, stable=True).tolist()
        index = next((i for i in order if shares[i] > 0 and not _is_background(names, i)), None)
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
            note = _cut_off("mask", share / float(theirs.bool().float().mean()))
    label = f"{_brief(names[index])} over {100 * share:.3g}% of the image"
    settled = Pixels(mask, index, original=False, frame=frame)
    return Aim(settled, label, Readout("segmentation", readout.returns), score, note)


def _cut_off(name: str, seen: float) -> str:
    return f"The crop leaves the model only {seen:.0%} of the {name}." if seen < 0.9 else ""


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


def _similar(target: SimilarTo, sight: Sight) -> Aim:
    other, name, photo = target.other, target.name, target.photo
    width = sight.batches[0].embedding.shape[1]
    shape = getattr(other, "shape", (len(other),) if isinstance(other, list) else ())
    if len(shape) == 1 or tuple(shape) == (1, width):
        vector, name = as_tensor(other).flatten(), name or "the given vector"
    else:
        ready = sight.prepare(other)
        vector, photo = sight.ask(ready.input).embedding[0], ready.photo
        name = name or (
            Path(other).name if isinstance(other, str | os.PathLike) else "the other image"
        )
    vector = vector.double()
    if len(vector) != width:
        raise ValueError(f"The model's embedding has {width} numbers, and the other {len(vector)}.")
    if not vector.isfinite().all() or not vector.any():
        raise ValueError("The other embedding must be finite and not all zero to have a cosine.")

    def score(out: Outputs) -> Tensor:
        rows = out.embedding.to(widest_float(out.embedding.device))
        return normalize(rows) @ send(vector / vector.norm(), rows.device, rows.dtype)

    settled = SimilarTo(vector, name, photo=photo)
    return Aim(settled, f"similarity to {name}", Readout("embedding", "values"), score)


def _function(function: Callable[[Any], Any]) -> Aim:
    def score(out: Outputs) -> Tensor:
        values = as_table(given := function(out.as_own), out.count)
        if values is None or values.shape[1] != 1:
            raise OutputError(
                f"The target function returned {getattr(given, 'shape', type(given).__name__)} "
                f"for {out.count} inputs. It must return one number for each."
            )
        return values[:, 0]

    inner = function.func if isinstance(function, partial) else function
    name = getattr(inner, "__name__", type(inner).__name__).replace("<lambda>", "function")
    return Aim(function, name, Readout("function", "values"), score)


def _index(label: Label, names: Sequence[str], count: int | None) -> int | None:
    if label is None:
        return None
    if isinstance(label, str) and not names and not label.isdecimal():
        raise ValueError(f"The model has no labels, so {label!r} is unknown. Give a class index.")
    if not names and count is None:
        return limits.whole_number(
            "label", int(label) if isinstance(label, str) else label, 0, 2**24
        )
    return find_target(label, names or [f"class {index}" for index in range(count or 0)])


def _name(names: Sequence[str], index: int) -> str:
    return _brief(names[index]) if index < len(names) else f"class {index}"


def _brief(name: str) -> str:
    return name.split(",")[0]


_KINDS: dict[type, Callable[[Any, Sight], Aim]] = {
    Contrast: _contrast,
    Box: _box,
    Pixels: _pixels,
    SimilarTo: _similar,
}
