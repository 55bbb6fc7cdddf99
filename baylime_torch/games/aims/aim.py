"""A settled target, and what all kinds share in settling one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...base import limits
from ...models.classifier import find_target
from ...models.readout import Readout
from ..sight import Outputs
from ..targets import Label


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


def index_of(label: Label, names: Sequence[str], count: int | None) -> int | None:
    """Return the index of a label, among names or so many classes if either is known."""
    if label is None:
        return None
    if isinstance(label, str) and not names and not label.isdecimal():
        raise ValueError(f"The model has no labels, so {label!r} is unknown. Give a class index.")
    if not names and count is None:
        return limits.whole_number(
            "label", int(label) if isinstance(label, str) else label, 0, 2**24
        )
    return find_target(label, names or [f"class {index}" for index in range(count or 0)])


def brief(name: str) -> str:
    """Return a class's name without its synonyms."""
    return name.split(",")[0]


def cut_off(name: str, seen: float) -> str:
    """Return a note if the share of a box or a mask that the model sees is well below all of it."""
    return f"The crop leaves the model only {seen:.0%} of the {name}." if seen < 0.9 else ""
