"""What can be explained, as small frozen values. A class and a function are targets too."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

from torch import Tensor

from ..image.frame import Frame, known

Label = int | str | None


@dataclass(frozen=True)
class Top:
    """The k classes, detections or segmented classes that the model ranks highest.

    Attributes:
        k: The most that are wanted.
        above: Leave out those whose probability, score or share of the image is not above this.
    """

    k: int
    above: float | None = None


@dataclass(frozen=True)
class Contrast:
    """Why `a` and not `b`: the probability of `a`, given that it is one of the two.

    None stands for the likeliest class that is not named, so `Contrast()` compares the top two.
    """

    a: Label = None
    b: Label = None


@dataclass(frozen=True)
class Mistake:
    """The `Contrast` of the predicted class with the true one; no target where they are the same.

    Attributes:
        truth: From the names of the model's classes to the true one's index, if that is known.
    """

    truth: Callable[[Sequence[str]], int | None]


@dataclass(frozen=True)
class Box:
    """One detection: the largest IoU × score among the detections of a label, or 0 with none.

    Attributes:
        box: (x0, y0, x1, y1) in pixels. None is the most confident detection of the label.
        label: A class index or name. None is the label of the detection that fits the box best.
        original: The pixels are those of the image that was given, and not of the model's input.
    """

    box: Sequence[float] | None = None
    label: Label = None
    _: KW_ONLY
    original: bool = True

    def __post_init__(self) -> None:
        if self.box is not None:
            object.__setattr__(self, "box", _corners(self.box))

    def in_input(self, frame: Frame | None) -> Sequence[float]:
        """Return the corners, which must be settled, in the input's pixels and not clipped."""
        assert self.box is not None
        return known(frame).box_to_input(self.box) if self.original else self.box


class _HoldsTensors:
    """Compares fields by their content, since == on tensors is elementwise."""

    def __eq__(self, other: object) -> bool:
        def same(a: Any, b: Any) -> bool:
            both = isinstance(a, Tensor) and isinstance(b, Tensor)
            return a is b or (a.equal(b) if both else (a == b) is True)

        names = [f.name for f in fields(self) if f.compare]  # type: ignore[arg-type]
        return type(other) is type(self) and all(
            same(getattr(self, name), getattr(other, name)) for name in names
        )

    def __hash__(self) -> int:
        return hash(type(self))


@dataclass(frozen=True, eq=False)
class Pixels(_HoldsTensors):
    """A segmentation model's mean probability of one class over a mask.

    Attributes:
        mask: A boolean map or an image file, at the size of the image or of the model's input.
            None is wherever the model predicts the label.
        label: A class index or name. None is the largest class in the mask, background aside.
        original: Where the two have one size, the mask is of the image, and not of the input.
        frame: That of the input which the mask is of. An explanation fills it in.
    """

    mask: Any = field(default=None, repr=False)
    label: Label = None
    _: KW_ONLY
    original: bool = field(default=True, repr=False, compare=False)
    frame: Frame | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, eq=False)
class SimilarTo(_HoldsTensors):
    """The cosine between the model's embedding and another one.

    Attributes:
        other: An image, as `explain` takes it, or a vector.
        name: For titles. By default the file's name.
        photo: (H, W, 3) uint8: the other image as the model saw it. An explanation fills it in.
    """

    other: Any = field(repr=False)
    name: str = ""
    _: KW_ONLY
    photo: Tensor | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Unsaved:
    """What a loaded explanation has for a target that was a function: its name."""

    name: str


Target = Label | Contrast | Mistake | Box | Pixels | SimilarTo | Unsaved | Callable[[Any], Any]
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Contrast, Box, Pixels, SimilarTo, Unsaved)
}


def taken_apart(target: Any, name: str) -> tuple[Any, dict[str, Tensor]]:
    """Return a settled target as a value for JSON, and its tensors. A function keeps its `name`."""
    if isinstance(target, int):
        return target, {}
    target = Unsaved(name) if callable(target) else target
    parts = {f.name: getattr(target, f.name) for f in fields(target) if f.name != "frame"}
    tensors = {key: part for key, part in parts.items() if isinstance(part, Tensor)}
    plain = {key: part for key, part in parts.items() if key not in tensors}
    return {"kind": type(target).__name__} | plain, tensors


def put_together(plain: Any, tensors: dict[str, Tensor], frame: Frame | None) -> Any:
    """Return the target that `taken_apart` took apart, for the frame of its explanation."""
    if isinstance(plain, int):
        return plain
    target = _KINDS[plain["kind"]](**{k: v for k, v in plain.items() if k != "kind"}, **tensors)
    return replace(target, frame=frame) if isinstance(target, Pixels) else target


def _corners(box: Any) -> tuple[float, ...]:
    try:
        corners = tuple(map(float, box.tolist() if hasattr(box, "tolist") else box))
    except (TypeError, ValueError):
        corners = ()
    ordered = len(corners) == 4 and all(map(operator.lt, corners[:2], corners[2:]))
    if not ordered or not all(map(math.isfinite, corners)):
        raise ValueError(
            f"The box is {box!r}. Give its corners (x0, y0, x1, y1) in pixels, with x0 < x1 and "
            "y0 < y1, and not a width and a height."
        )
    return corners
