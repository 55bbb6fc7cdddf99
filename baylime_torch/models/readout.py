"""From a model's outputs to the log-odds of a class."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .classifier import Classifier, find_target

_SMALLEST_PROBABILITY = 1e-12
_SLACK = 0.01  # rounding in half precision


class AmbiguousOutputError(ValueError):
    """The outputs could be logits or probabilities."""


@dataclass(frozen=True)
class Readout:
    """How to read the outputs of a model.

    Attributes:
        task: As in `Classifier`, but "binary" only where there is one output.
        returns: "logits", "probabilities", or "values" for regression.
    """

    task: str
    returns: str

    def scores(self, outputs: Tensor) -> Tensor:
        """Return float64 log-odds (N, classes), or values for regression; NaN where invalid.

        A binary model has two classes: its one output is the score of class 1.
        """
        values = outputs.double()
        if self.returns == "probabilities":
            values = values.where((values >= -_SLACK) & (values <= 1 + _SLACK), torch.nan)
            if self.task == "multiclass":
                values = values.clamp_min(_SMALLEST_PROBABILITY).log()
            else:
                values = values.logit(_SMALLEST_PROBABILITY)
        if self.task == "binary":
            return torch.cat([-values, values], 1)
        if self.task != "multiclass":
            return values
        # log p/(1−p) without forming 1−p, which rounds to zero for a confident model.
        values = values.clamp_min(-1e30)
        best, top = values.max(1, keepdim=True)
        others = values.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
        total = torch.logaddexp(best, others)
        rest = total + torch.log1p(-(values - total).exp().clamp_max(0.5))
        return values - rest.scatter(1, top, others)

    def class_names(self, model: Classifier, n_classes: int) -> Sequence[str]:
        """Return a name for each class."""
        labels = model.labels
        if labels is None:
            word = "output" if self.task == "regression" else "class"
            return [f"{word} {index}" for index in range(n_classes)]
        if self.task == "binary" and len(labels) == 1:
            return [f"not {labels[0]}", labels[0]]
        if len(labels) != n_classes:
            raise ValueError(
                f"There are {len(labels)} labels but the model has {n_classes} classes. "
                "Give one name for each."
            )
        return labels

    def find(self, model: Classifier, target: object, names: Sequence[str]) -> int:
        """Return the index of a class given by index or name."""
        index = find_target(target, names)
        if self.task == "binary" != model.task and index == 0 and target != names[0]:
            raise ValueError(
                "The model has one output, so target=0 is ambiguous. Use target=1 for that output, "
                "or Classifier(net, task='binary') to explain the negative class as 0."
            )
        return index


def choose_readout(model: Classifier, outputs: Tensor, extremes: Callable[[], Tensor]) -> Readout:
    """Return how to read a model, from its (N, K) outputs on a few images.

    Args:
        model: What the user has declared.
        outputs: Without NaN.
        extremes: Returns outputs for inputs far out of range, which carry logits out of 0 to 1
            but not probabilities. It is called only if `outputs` leave a doubt.
    """
    width = outputs.shape[1]
    if model.task == "regression":
        return Readout("regression", "values")
    if model.task == "binary" and width > 2:
        raise ValueError(f"task is 'binary' but the model has {width} outputs. Correct the task.")
    task = "multilabel" if model.task == "multilabel" else "binary" if width == 1 else "multiclass"
    sums_to_one = width > 1 and bool(((outputs.sum(1) - 1).abs() < _SLACK).all())
    if model.returns == "logits":
        return Readout(task, "logits")
    if model.returns == "probabilities":
        if not _in_unit_range(outputs) or (task == "multiclass" and not sums_to_one):
            raise ValueError(
                "returns is 'probabilities' but the outputs leave 0 to 1 or do not sum to 1. "
                "Use returns='logits', or task='multilabel' for independent labels."
            )
        return Readout(task, "probabilities")
    if not _in_unit_range(outputs):
        return Readout(task, "logits")
    if sums_to_one:
        return Readout(task, "probabilities")
    with contextlib.suppress(Exception):  # a model may refuse such inputs; the doubt then stays
        outputs = torch.cat([outputs, extremes()])
    outputs = outputs[~outputs.isnan().any(1)]
    spread = float((outputs.amax(0) - outputs.amin(0)).max())
    if not _in_unit_range(outputs) or spread == 0:  # a constant gives zero weights either way
        return Readout(task, "logits")
    if task != "multiclass" and spread > 0.5:
        return Readout(task, "probabilities")
    raise AmbiguousOutputError(
        "The model's outputs stay between 0 and 1, so it is ambiguous whether they are logits or "
        "probabilities. Use Classifier(net, returns='logits') or returns='probabilities', with "
        "task='multilabel' if each class has its own sigmoid."
    )


def _in_unit_range(outputs: Tensor) -> bool:
    return bool(((outputs >= -1e-6) & (outputs <= 1 + 1e-3)).all())
