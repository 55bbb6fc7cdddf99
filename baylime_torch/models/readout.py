"""The one reading of a model's table of scores: as logits, probabilities or plain values."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.devices import widest_float
from .classifier import Classifier, find_target
from .outputs import OutputError

_SMALLEST_PROBABILITY = 1e-12
_SLACK = 0.01  # rounding in half precision
_LAST_STEPS = {"linear": "logits", "conv2d": "logits", "sigmoid": "probabilities", "softmax": ""}
_POOLS = ("adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "max_pool2d", "mean", "amax")
_IN_WORDS = {
    "multiclass": "the {} of classes that exclude each other",
    "multilabel": "the {} of independent labels",
    "binary": "the {} of class 1, of two classes",
    "regression": "plain values",
    "detection": "boxes with a {} each",
    "segmentation": "the {} of classes at each pixel",
    "embedding": "an embedding",
    "function": "what the target function makes of it",
}
_ONE_OUTPUT = (
    "Declare task='regression' to explain the number as it is, as for a similarity or a "
    "measurement, or task='binary' with returns='logits' or 'probabilities' for a classifier."
)


@dataclass(frozen=True)
class Readout:
    """How to read the outputs of a model.

    Attributes:
        task: As in `Classifier`, or "function". It is "binary" only where there is one output.
        returns: "logits", "probabilities" or "values"; for a detector, what scores its boxes.
        width: How many outputs each input has, if that is known.
    """

    task: str
    returns: str
    width: int | None = None

    def __str__(self) -> str:
        return f"The model's output was read as {_IN_WORDS[self.task].format(self.returns)}."

    @property
    def exclusive(self) -> bool:
        """Whether an input has exactly one class."""
        return self.task in ("multiclass", "binary")

    @property
    def has_odds(self) -> bool:
        """Whether scores are the log-odds of a probability, and not plain values."""
        return self.task in ("multiclass", "binary", "multilabel")

    def declared_on(self, model: Classifier) -> Classifier:
        """Return the model with this reading of its table declared."""
        if self.has_odds:
            return replace(model, task=self.task, returns=self.returns)
        return replace(model, task=self.task) if self.task == "regression" else model

    def logits(self, outputs: Tensor, floor: float = _SMALLEST_PROBABILITY) -> Tensor:
        """Return (N, classes, …) logits, or values for regression; NaN where this reading fails.

        A binary model has two classes: its one output is the score of class 1.
        """
        if self.width not in (None, outputs.shape[1]):
            raise OutputError(
                "The model's number of outputs changes with the size of the batch. A tensor in "
                "forward_args with a leading axis of one is repeated for each image; bind one "
                "that must not be, such as a text prompt, with functools.partial."
            )
        if self.returns == "probabilities":
            valid = (outputs >= -_SLACK) & (outputs <= 1 + _SLACK)
            if self.task == "multiclass":
                valid &= (outputs.sum(1, keepdim=True) - 1).abs() < _SLACK
                outputs = outputs.clamp_min(floor).log()
            else:
                outputs = outputs.logit(max(floor, torch.finfo(outputs.dtype).eps))
            outputs = outputs.where(valid, torch.nan)
        return (
            torch.cat([torch.zeros_like(outputs), outputs], 1) if self.task == "binary" else outputs
        )

    def probability(self, outputs: Tensor, index: int) -> Tensor:
        """Return the (N, …) probabilities of one class."""
        logits = self.logits(outputs)
        return (
            logits[:, index].sigmoid() if self.task == "multilabel" else logits.softmax(1)[:, index]
        )

    def contrast(self, table: Tensor, a: int, b: int) -> Tensor:
        """Return the (N,) log-odds of class a, given that just one of a and b holds."""
        values = table.to(widest_float(table.device))
        logits = self.logits(values, torch.finfo(torch.float32).tiny).clamp_min(-1e30)
        return logits[:, a] - logits[:, b]

    def scores(self, table: Tensor) -> Tensor:
        """Return log-odds (N, classes), or values for regression; NaN where this reading fails."""
        values = self.logits(table.to(widest_float(table.device)))
        if self.task == "binary":
            return values - values.flip(1)
        if self.task != "multiclass":
            return values
        # log p/(1−p) without forming 1−p, which rounds to zero for a confident model.
        values = values.clamp_min(-1e30)
        best, top = values.max(1, keepdim=True)
        others = values.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
        total = torch.logaddexp(best, others)
        rest = total + torch.log1p(-(values - total).exp().clamp_max(0.5))
        return values - rest.scatter(1, top, others)

    def refuse_invalid(self, scores: Tensor) -> None:
        """Raise an error if any of the (N, T) scores is not finite."""
        if count := int((~scores.isfinite()).any(1).sum()):
            advice = "Check its weights and preprocessing, or try another fill."
            if self.returns == "probabilities":
                advice = (
                    "Or they are no probabilities, as the first looked: they leave 0 to 1 or do "
                    "not sum to 1. Then declare returns='logits', or task='multilabel' if each "
                    "class has its own sigmoid, or task='regression'."
                )
            raise OutputError(
                f"The model's outputs are NaN or infinite for {count} of {len(scores)} inputs. "
                + advice
            )

    def refuse_measurement(self, model: Classifier, scores: Tensor, index: int) -> None:
        """Raise an error if an undeclared lone output, with these (N,) scores, is no logit.

        Logits of masked images come near zero, or are at least never all large and positive.
        """
        if self.task == "binary" and self.returns == "logits" and not model.declares_binary:
            low, high = (scores if index else -scores).aminmax()
            if low > 7 or (low >= 0 and high > 20) or high < -20:
                raise OutputError(
                    f"The model's one output stays between {low:.3g} and {high:.3g}, so it "
                    f"may be no logit. {_ONE_OUTPUT}"
                )

    def class_names(self, model: Classifier) -> Sequence[str]:
        """Return a name for each class."""
        labels, count = model.labels, 2 if self.task == "binary" else self.width or 0
        if labels is None:
            word = "output" if self.task == "regression" else "class"
            return [f"{word} {index}" for index in range(count)]
        if self.task == "binary" and len(labels) == 1:
            return [f"not {labels[0]}", labels[0]]
        if len(labels) != count:
            raise ValueError(
                f"There are {len(labels)} labels but the model has {count} classes. "
                "Give one name for each."
            )
        return labels

    def find(self, model: Classifier, target: object, whole: Tensor) -> int:
        """Return the index of a class given by index or name; for None, the top one of `whole`."""
        names = self.class_names(model)
        if target is None:
            if self.task == "regression" and len(names) > 1:
                raise ValueError(f"The regression has {len(names)} outputs. Say which with target.")
            return int(whole.argmax())
        index = find_target(target, names)
        if self.task == "binary" != model.task and index == 0 and target != names[0]:
            raise ValueError(
                "The model has one output, so target=0 is ambiguous. Use target=1 for that output, "
                "or declare task='binary' to explain the negative class as 0."
            )
        return index


def choose_readout(
    model: Classifier, table: Tensor, again: Callable[[], Tensor] | None = None
) -> Readout:
    """Return how to read a model, by what is declared and by its (N, K) outputs on a few inputs.

    Args:
        model: What the user has declared.
        table: The explained input's outputs come first.
        again: Returns the table of some input. It is called only if `table` leaves a doubt.
    """
    width = table.shape[1]
    if model.task == "regression":
        return Readout("regression", "values", width)
    if model.task == "binary" and width > 2:
        raise ValueError(f"task is 'binary' but the model has {width} outputs. Correct the task.")
    task = "multilabel" if model.task == "multilabel" else "binary" if width == 1 else "multiclass"
    returns = model.returns
    if returns == "auto":
        table = table[~table.isnan().any(1)]  # a blank image may be too much for a model
        returns = _infer(model, task, table, again) if len(table) else "logits"
    return Readout(task, returns, width)


def _infer(model: Classifier, task: str, table: Tensor, again: Callable[[], Tensor] | None) -> str:
    values, exclusive = table.double(), task == "multiclass"
    low, high, sums = float(values.min()), float(values.max()), values.sum(1)
    unit, whole = low >= -1e-6 and high <= 1 + 1e-3, bool((values == values.round()).all())
    if unit and (((sums - 1).abs() < _SLACK).all() if exclusive else whole):
        return "probabilities"
    if low >= 0 and high > 1 and (whole if task == "binary" else not table.is_floating_point()):
        raise OutputError(
            "The model returns whole numbers, which look like class numbers. Make it return the "
            "scores of the classes, or declare returns='logits' or task='regression'."
        )
    totals = any(((sums / total - 1).abs() < _SLACK).all() for total in (100, 255))
    if low >= 0 and (totals if exclusive else task == "multilabel" and 20 < high <= 100):
        raise OutputError(
            "The model's scores look like percentages, or probabilities from 0 to 255. Divide "
            "them so that they are probabilities, or declare returns='logits' if they are."
        )
    lone = task == "binary" and not model.declares_binary
    if not unit and not (lone and low >= -1 - 1e-3 and high <= 1 + 1e-3):  # as a cosine would
        return "logits"
    last = _last_step(again) if again else ""
    if last == "logits" or (last and not exclusive):
        return last
    # Above ½, a lone number has the same weights as a probability and as a plain value.
    if unit and not exclusive and (not lone or values[0, 0] >= 0.5):
        return "probabilities"
    if lone:
        raise OutputError(f"The model's one output stays between -1 and 1. {_ONE_OUTPUT}")
    raise OutputError(
        "The model's outputs stay between 0 and 1, so it is ambiguous whether they are logits or "
        "probabilities. Declare returns='logits', or task='multilabel' if each class has its own "
        "sigmoid, or task='regression' to explain an output as it is, as for similarities."
    )


def _last_step(again: Callable[[], Tensor]) -> str:
    """Return what the outputs are, if they come from a linear layer or a sigmoid, pooled or not."""
    steps: deque[tuple[str, Tensor]] = deque(maxlen=4)

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
            if name in _LAST_STEPS:
                steps.append((_LAST_STEPS[name], result.clone()))
            elif name in _POOLS and steps and isinstance(result, Tensor):
                steps.append((steps[-1][0], result.clone()))
            return result

    with Watch():
        values = again().flatten().cpu().double()
    return next((k for k, v in reversed(steps) if v.flatten().cpu().double().equal(values)), "")
