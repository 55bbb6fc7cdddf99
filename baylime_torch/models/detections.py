"""Reading a detector's outputs: torchvision's list of dicts, or logits and pred_boxes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .outputs import OutputError, part_of


class Detections(NamedTuple):
    """Q detections for each of N images. Those that pad the table score 0.

    Attributes:
        boxes: (N, Q, 4) corners, in the pixels of the model's input.
        labels: (N, Q, L) the classes that each box is a detection of.
        scores: (N, Q, L) their scores, from 0 to 1.
        scored_by: "score", "softmax" or "sigmoid".
        classes: How many classes the detector has, if its outputs tell.
    """

    boxes: Tensor
    labels: Tensor
    scores: Tensor
    scored_by: str
    classes: int | None = None

    def matches(self, box: Tensor | None, label: int | None) -> Tensor:
        """Return the (N, Q, L) IoU × score of the detections of a label; None is any."""
        scores = self.scores if label is None else self.scores * (self.labels == label)
        if box is None:
            return scores
        low, high = self.boxes[..., :2], self.boxes[..., 2:]
        shared = _area(low.maximum(box[:2]), high.minimum(box[2:]))
        return scores * (shared / (_area(low, high) + _area(box[:2], box[2:]) - shared))[..., None]


def is_detection(raw: Any) -> bool:
    """Whether raw outputs have one of the two forms that detectors return."""
    listed = isinstance(raw, list | tuple) and len(raw) > 0 and isinstance(raw[0], Mapping)
    return "boxes" in raw[0] if listed else part_of(raw, "pred_boxes") is not None


def detections_in(raw: Any, count: int, size: torch.Size, classes: int) -> Detections:
    """Return the detections for N inputs of (H, W) `size`. `classes` is 0 if it is not known."""
    if not is_detection(raw):
        raise OutputError(
            "The model does not return detections: a list with a dict of boxes, labels and scores "
            "for each image, or logits and pred_boxes. Wrap it in a function that does."
        )
    if isinstance(raw, list | tuple) and isinstance(raw[0], Mapping):
        found = _listed(raw)
    else:
        found = _queried(raw, size, classes)
    if len(found.boxes) != count:
        raise OutputError(f"The model returned detections of {len(found.boxes)} of {count} images.")
    return found


def _listed(images: Any) -> Detections:
    def padded(key: str, width: int) -> Tensor:
        if any(key not in image for image in images):
            raise OutputError(f"The model's detections have no {key!r}. Add them in a function.")
        rows = [torch.as_tensor(image[key]).reshape(-1, width).float() for image in images]
        return pad_sequence([*rows, rows[0].new_zeros(1, width)], batch_first=True)[:-1]

    return Detections(padded("boxes", 4), padded("labels", 1).long(), padded("scores", 1), "score")


def _queried(raw: Any, size: torch.Size, classes: int) -> Detections:
    """Read boxes as centres and sizes from 0 to 1, and logits as DETR's or as one sigmoid each."""
    logits, boxes = (torch.as_tensor(part_of(raw, key)).float() for key in ("logits", "pred_boxes"))
    x, y, width, height = boxes.unbind(-1)
    left, right = (x - width / 2) * size[-1], (x + width / 2) * size[-1]
    top, bottom = (y - height / 2) * size[-2], (y + height / 2) * size[-2]
    corners = torch.stack([left, top, right, bottom], -1)
    if logits.shape[-1] == classes:
        labels = torch.arange(classes, device=logits.device).expand_as(logits)
        return Detections(corners, labels, logits.sigmoid(), "sigmoid", classes)
    if classes and logits.shape[-1] != classes + 1:
        raise OutputError(
            f"The detector has {classes} classes but {logits.shape[-1]} logits for each box. Give "
            "a label for each class, and none for 'no object'."
        )
    scores, labels = logits.softmax(-1)[..., :-1].max(-1, keepdim=True)  # the last is "no object"
    return Detections(corners, labels, scores, "softmax", logits.shape[-1] - 1)


def _area(low: Tensor, high: Tensor) -> Tensor:
    sides = (high - low).clamp_min(0)
    return sides[..., 0] * sides[..., 1]
