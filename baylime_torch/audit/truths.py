"""Finding each image's true class: in a list, in the names of folders, or in a dataset."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..models.classifier import Classifier, find_target, plain_name
from ..models.readout import Readout
from ..results.record import Class
from .sources import Item


class Truths:
    """Reads labels as a model's classes.

    Attributes:
        names: Of the classes; None where the model has no labels, so that only indices count.
    """

    def __init__(self, names: Sequence[str] | None) -> None:
        self.names = names
        self.listed: Callable[[object], Class | None] = functools.cache(self._listed)
        self._holds_classes = functools.cache(self._has_class_folders)
        self._any_named = functools.cache(lambda classes: any(map(self.named, classes)))
        meanings = defaultdict(set)
        for number, name in enumerate(names or ()):
            for synonym in (name, *name.split(",")):
                meanings[plain_name(synonym)].add(number)
        meanings |= {name: {number} for number, name in enumerate(_synsets(names))}
        self._numbers = {name: own.pop() for name, own in meanings.items() if len(own) == 1}

    @classmethod
    def of(cls, model: Classifier) -> "Truths | None":
        """Return a model's, or None if it has no classes that exclude each other."""
        if model.task not in ("multiclass", "binary"):
            return None
        if len(model.labels or ()) == 1:
            return cls(Readout("binary", "logits").class_names(model))
        return cls(model.labels)

    def named(self, name: str) -> Class | None:
        """Return the class with this name or synonym. A number is a name here, not an index."""
        number = self._numbers.get(plain_name(name))
        return None if number is None or not self.names else Class(number, self.names[number])

    def of_item(self, item: Item) -> Class | None:
        """Return the class that a list gives an image, or else the nearest folder around it."""
        if item.label:
            return self.listed(item.label)
        for folder in item.path.parents:
            if (found := self.named(folder.name)) and self._holds_classes(folder.parent):
                return found
            if folder == item.root:
                break
        return None

    def of_entry(self, label: Any, classes: Sequence[str] | None) -> Class | None:
        """Return the class of an item, or of a dataset's label, given the dataset's class names.

        A dataset of some of the model's classes numbers them otherwise, so names come first.
        """
        if isinstance(label, Item):
            return self.of_item(label)
        if getattr(label, "shape", None) in ((), (1,)):
            label = label.item()
        if not isinstance(label, str | int):
            return None
        if not classes or isinstance(label, str):
            return self.listed(label)
        if self._any_named(classes):
            return self.named(classes[label]) if 0 <= label < len(classes) else None
        return self.listed(label) if len(classes) == len(self.names or ()) else None

    def _listed(self, label: object) -> Class | None:
        """Return the class with this name or index."""
        if self.names is None:
            return Class(int(str(label)), f"class {label}") if str(label).isdecimal() else None
        if isinstance(label, str) and (found := self.named(label)):
            return found
        try:
            number = find_target(label, self.names)
        except ValueError:  # `with_true_classes` counts these
            return None
        return Class(number, self.names[number])

    def _has_class_folders(self, parent: Path) -> bool:
        """Whether two of its folders name classes. One "library" or "desk" may be chance."""
        names = next(os.walk(parent), ("", [], []))[1]
        return len(set(filter(None, map(self.named, names)))) > 1


def with_true_classes(items: Sequence[Item], model: Classifier) -> tuple[list[Item], list[str]]:
    """Return the items with their true classes, and some lines that say where those came from."""
    if not (truths := Truths.of(model)):
        listed = any(item.label not in (None, item.target) for item in items)
        return [*items], [f"True labels are not used, as the task is {model.task}."] * listed
    items = [replace(item, true_class=truths.of_item(item)) for item in items]
    images = {item.name: item for item in items}.values()
    sources = Counter(
        "the list" if item.label else "their folders' names" for item in images if item.true_class
    )
    lines = [
        f"True classes of {n:,} of {len(images):,} images come from {s}."
        for s, n in sources.items()
    ]
    if unknown := [item.label for item in images if item.label and not item.true_class]:
        lines.append(
            f"The true labels of {len(unknown):,} of {len(images):,} images, such as "
            f"{unknown[0]!r}, name no class of the model, and are not used."
        )
    return items, lines


def _synsets(names: Sequence[str] | None) -> Sequence[str]:
    """Return ImageNet's folder names, such as n01440764, if these are its classes."""
    if not names or len(names) != 1000 or not names[0].startswith("tench"):
        return ()
    from timm.data import ImageNetInfo

    return ImageNetInfo("imagenet-1k").label_names()
