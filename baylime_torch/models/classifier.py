"""A network, with what is needed to feed it and to read its outputs."""

import difflib
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from ..base import limits
from ..base.defaults import RETURNS, TASKS
from .state import unwrap
from .survey import survey

_PROBLEM_TYPES = {"multi_label_classification": "multilabel", "regression": "regression"}
_TASK_NAMES = {  # in the full name of a network's class
    "detection": r"^torchvision\.models\.detection\.(?!backbone)|ForObjectDetection$",
    "segmentation": r"^torchvision\.models\.segmentation\.|ForSemanticSegmentation$",
}


@dataclass(frozen=True, eq=False)
class Classifier:
    """A model to explain. It is never changed.

    Attributes:
        net: An `nn.Module`, an ONNX Runtime session, or a function of a float batch
            (N, C, H, W), as a tensor or a NumPy array.
        preprocess: From an image to the (C, H, W) input. None scales 8-bit pixels to 0–1 and
            leaves floats as they are.
        takes: What `preprocess` is given: "pil" (8 bits), "tensor" (channels first, 8-bit pixels
            scaled to 0–1), "array" (in its own units), or "auto" for the image as it came.
        channel_axis: Where the network has its channels, not counting the batch: 0, −1 for
            (N, H, W, C), or 1 for a video (N, D, C, H, W). None is 0, unless that is in doubt.
        labels: The name of each class, as a sequence or a mapping from index.
        task: "multiclass", "binary", "multilabel", "regression", "detection", "segmentation" or
            "embedding". By default it is what Hugging Face, torchvision or timm says of its own
            network, or else multiclass; a model with one output is then binary.
        returns: "logits", "probabilities", or "auto" to tell from the outputs.
        output_key: The position, key or attribute of the scores, where the network returns
            several things that could be them.
        forward_args: Further arguments for the network. A tensor with a leading axis of one is
            repeated for the batch.
        forward_kwargs: The same, by keyword.
        name: Recorded in explanations.
    """

    net: Any = field(repr=False)
    _: KW_ONLY
    preprocess: Callable[[Any], Any] | None = field(default=None, repr=False)
    takes: str = "auto"
    channel_axis: int | None = None
    labels: Sequence[str] | None = field(default=None, repr=False)
    task: str = "auto"
    returns: str = "auto"
    output_key: int | str | None = None
    forward_args: Sequence[Any] = field(default=(), repr=False)
    forward_kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    name: str = ""

    def __post_init__(self) -> None:
        if not callable(self.net) and not hasattr(self.net, "get_inputs"):
            raise TypeError(
                f"The model is a {type(self.net).__name__}. Give an nn.Module, a function or an "
                "ONNX Runtime session, or load one by name with load_classifier()."
            )
        if self.task == "auto":
            object.__setattr__(self, "task", _task_of(unwrap(self.net)))
        if not isinstance(self.forward_args, list | tuple):
            object.__setattr__(self, "forward_args", (self.forward_args,))
        limits.one_of("task", self.task, TASKS)
        limits.one_of("returns", self.returns, RETURNS)
        limits.one_of("takes", self.takes, ("auto", "pil", "tensor", "array"))
        if self.channel_axis is not None:
            limits.whole_number("channel_axis", self.channel_axis, -1, 1)
        labels = self.labels
        if isinstance(labels, Mapping):
            by_index = {str(index): name for index, name in labels.items()}
            if by_index.keys() != set(map(str, range(len(labels)))):
                raise ValueError("labels must map each index from 0 to its name, or be a list.")
            labels = [by_index[str(index)] for index in range(len(labels))]
        if isinstance(labels, str):
            raise ValueError("labels is one string. Give a list with a name for each class.")
        if labels is not None:
            object.__setattr__(self, "labels", tuple(map(str, labels)))
        if not self.name:
            object.__setattr__(self, "name", getattr(self.net, "__name__", type(self.net).__name__))

    @cached_property
    def known_labels(self) -> Sequence[str]:
        """The labels, or else those of a Hugging Face network, even a wrapped one; or none."""
        listed = _configured(self.net, "id2label") or {}
        return self.labels or [listed.get(i, "") for i in range(max(listed, default=-1) + 1)]

    @property
    def declares_binary(self) -> bool:
        """Whether a lone output is said to be a class's score, by the task or by two labels."""
        return self.task == "binary" or len(self.labels or ()) == 2


def _task_of(net: Any) -> str:
    """Return the task that a network's library states for it, or else "multiclass"."""
    name = f"{type(net).__module__}.{type(net).__name__}"
    for task, pattern in _TASK_NAMES.items():
        if re.search(pattern, name):
            return task
    headless = name.startswith("timm.") and getattr(net, "num_classes", None) == 0
    if headless and isinstance([*net.modules()][-1], nn.Identity | nn.Flatten):
        return "embedding"
    return _PROBLEM_TYPES.get(str(_configured(net, "problem_type")), "multiclass")


def _configured(net: Any, name: str) -> Any:
    """Return a setting of a Hugging Face network, or of one that `net` wraps; else None."""
    configs = (getattr(module, "config", None) for module in survey(net).modules)
    return next(filter(None, (getattr(config, name, None) for config in configs)), None)


class Bare(Classifier):
    """A model that was given with no description, and so takes preprocessed inputs."""


def plain_name(text: str) -> str:
    """Return a class's name without its case and underscores."""
    return " ".join(text.replace("_", " ").casefold().split())


def find_target(target: object, names: Sequence[str]) -> int:
    """Return the index of a class given by its index, its name, or one of its synonyms."""
    if not isinstance(target, str):
        try:
            index = operator.index(target)  # type: ignore[arg-type]
        except TypeError:
            raise ValueError(f"The target is {target!r}. Give a class index or name.") from None
        if not 0 <= index < len(names):
            raise ValueError(f"Unknown class {index}. Give an index from 0 to {len(names) - 1}.")
        return index

    synonyms = [[plain_name(part) for part in name.split(",")] for name in names]
    wanted = plain_name(target)
    matches = (
        [i for i, name in enumerate(names) if name == target]
        or [i for i, name in enumerate(names) if target in map(str.strip, name.split(","))]
        or [i for i, name in enumerate(names) if wanted in (plain_name(name), *synonyms[i])]
    )
    if len(matches) == 1:
        return matches[0]
    # Where names are numbers, reading some strings as indices would mix the two.
    if not matches and wanted.isdecimal() and not any(map(str.isdecimal, names)):
        return find_target(int(wanted), names)

    def listed(indices: Sequence[int]) -> str:
        return ", ".join(f"{names[i].split(',')[0]!r} ({i})" for i in indices[:6])

    if matches:
        raise ValueError(f"Several classes are named {target!r}: {listed(matches)}. Give an index.")
    close = difflib.get_close_matches(wanted, [p for parts in synonyms for p in parts], 3, 0.7)
    near = [i for i, parts in enumerate(synonyms) if any(wanted in p.split() for p in parts)]
    near += [i for part in close for i, parts in enumerate(synonyms) if part in parts]
    hint = f"Did you mean {listed(list(dict.fromkeys(near)))}?"
    other = f"Give a name such as {names[0]!r}" + f", or an index from 0 to {len(names) - 1}" * (
        not wanted.isdecimal()
    )
    raise ValueError(f"Unknown class {target!r}. {hint if near else other + '.'}")
