"""A detection as a target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...base.devices import send
from ...image.frame import known
from ...models.outputs import OutputError
from ...models.readout import Readout
from ..sight import Outputs, Sight
from ..targets import Box
from .aim import Aim, NothingFoundError, brief, cut_off, index_of

_NAME_BOX = "Give a Box and its label, or --box and --target."


def aim_at_box(target: Box, sight: Sight) -> Aim:
    """Settle a box. One with no corners or no label takes them from the best detection."""
    found, names = sight.batches[0].detections, sight.model.known_labels
    label = index_of(target.label, names, found.classes)
    if target.box is None or label is None:
        near = None if target.box is None else _corners(target, sight)
        best = next(detected(sight, near, label), None)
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
    whole = target.in_input(sight.image.frame)
    seen = (box[2:] - box[:2]).prod() / ((whole[2] - whole[0]) * (whole[3] - whole[1]))
    name = f"{_name(names, index)} at ({', '.join(str(round(value)) for value in target.box)})"
    note = cut_off("box", float(seen))
    if not score(sight.batches[0])[0]:
        note = f"The model detects no {_name(names, index)} in this box."
    return Aim(target, name, Readout("detection", found.scored_by), score, note)


def _corners(target: Box, sight: Sight) -> Tensor:
    """Return a box in the pixels of the model's input, less any part that a crop cut off."""
    assert target.box is not None
    height, width = sight.image.input.shape[-2:]
    box = torch.tensor(target.in_input(sight.image.frame))
    seen = torch.tensor([0.0, 0, width, height])
    if target.original:
        frame = known(sight.image.frame)
        image = torch.tensor(frame.box_to_input((0, 0, *frame.original_size[::-1])))
        outward = torch.tensor([-1, -1, 1, 1])
        box = seen.where((outward * (image - seen) > 0.5) & (outward * (box - seen) > 0), box)
    if (box[2:].minimum(seen[2:]) <= box[:2].clamp_min(0)).any():
        raise ValueError(f"The box {target.box} lies outside what the model sees.")
    if max(target.box) <= 1 < min(height, width) / 8:
        raise ValueError(f"The box {target.box} lies within one pixel. Give it in pixels.")
    return box


def detected(sight: Sight, near: Tensor | None, label: int | None) -> Iterator[tuple[Box, float]]:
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


def _name(names: Sequence[str], index: int) -> str:
    return brief(names[index]) if index < len(names) else f"class {index}"
