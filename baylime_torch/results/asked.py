"""What a result's target asked, as the plain values that are shown with the answer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..games.targets import Box, Contrast, Pixels, SimilarTo, taken_apart
from .record import Record

_QUANTITIES = {Box: "detection", Pixels: "pixels", SimilarTo: "similarity"}


def quantity_of(record: Record) -> str:
    """Return what the prediction is, as `Finding.quantity` names it."""
    plain = "value" if record.settings.output == "value" else "probability"
    return _QUANTITIES.get(type(record.target), plain)


def sides_of(record: Record) -> tuple[str, ...]:
    """Return the names of a contrast's two classes, and none for any other target."""
    contrast = isinstance(record.target, Contrast)
    return record.label.partition(" rather than ")[::2] if contrast else ()


def marked_in(record: Record) -> NDArray[np.bool_] | None:
    """Return the pixels of the photo that a box or a mask covers."""
    target = record.target
    if isinstance(target, Pixels):
        return target.mask.numpy()
    if not isinstance(target, Box) or target.box is None:
        return None
    box = target.in_input(record.frame)
    marked = np.zeros(record.partition.index.shape, bool)
    x0, y0, x1, y1 = (max(0, round(corner)) for corner in box)
    marked[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)] = True
    return marked


def other_of(record: Record) -> NDArray[np.uint8] | None:
    """Return the (H, W, 3) image that a similarity is to; of a volume, its middle slice."""
    if not isinstance(record.target, SimilarTo) or record.target.photo is None:
        return None
    photo = record.target.photo.numpy()
    return photo if photo.ndim == 3 else photo[len(photo) // 2]


def plain_target(record: Record) -> Any:
    """Return a class's index, or another target's kind and what it holds besides its arrays."""
    plain, _ = taken_apart(record.target, record.label)
    if isinstance(plain, int):
        return plain
    plain.pop("photo", None)
    if plain["kind"] == "Unsaved":
        plain["kind"] = "function"
    if sides := sides_of(record):
        plain["names"] = sides
    if isinstance(record.target, Pixels):
        places = np.argwhere(record.target.mask.numpy())[:, ::-1]
        plain |= {"area": len(places), "bounds": np.r_[places.min(0), places.max(0) + 1].tolist()}
    return plain
