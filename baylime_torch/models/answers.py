"""Calling a user's `predict` on things that are not images, and reading what it returns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..base import limits
from ..base.defaults import OUTPUTS
from .classifier import Classifier, find_target
from .readout import AmbiguousOutputError, choose_readout
from .state import evaluating

_METHODS = ("predict_proba", "decision_function", "predict")
_RETURNS = {"predict_proba": "probabilities", "decision_function": "logits"}


@dataclass(frozen=True, eq=False)
class Answers:
    """What a model said about one target.

    Attributes:
        label: The target's name.
        output: What is explained: "probability", "log_odds", "value", or "vote", which is 1
            where a model that returns only labels chose the target and 0 elsewhere.
        scores: (N,) float64, the explained input's first; log-odds for "probability".
    """

    label: str
    output: str
    scores: Tensor

    @property
    def values(self) -> Tensor:
        """(N,) values of the explained output."""
        return self.scores.sigmoid() if self.output == "probability" else self.scores


def ask(
    predict: Any,
    batches: Iterable[Any],
    target: object,
    *,
    labels: Sequence[str] | None = None,
    output: str | None = None,
    task: str | None = None,
    returns: str = "auto",
) -> Answers:
    """Return a model's answers about one target.

    Args:
        predict: A function of a batch, or a scikit-learn estimator.
        batches: The inputs, the one being explained first.
        target: A class index or name; None for the class predicted for the first input.
        labels: Class names. By default a scikit-learn estimator's own.
        output: "probability", or "log_odds", which is the default for `decision_function`.
        task: As in `Classifier`. By default one column of floats is explained as it is.
        returns: As in `Classifier`.
    """
    if not callable(predict):
        predict = next((getattr(predict, m) for m in _METHODS if hasattr(predict, m)), None)
        if predict is None:
            raise ValueError("predict cannot be called. Give a function, or a fitted estimator.")
    if output is not None:
        limits.one_of("output", output, OUTPUTS)
    owner, method = getattr(predict, "__self__", None), getattr(predict, "__name__", "")
    classes = getattr(owner, "classes_", None)
    classes = classes if isinstance(classes, np.ndarray) else None
    model = Classifier(
        predict,
        labels=classes if labels is None else labels,  # type: ignore[arg-type]
        task=task or "multiclass",
        returns=_RETURNS.get(method, returns) if returns == "auto" else returns,
    )
    if labels is None and classes is not None:
        target = _unambiguous(target, classes.tolist())
    with evaluating(predict), torch.no_grad():
        table = np.concatenate([_call(predict, batch) for batch in batches])

    single, floats = table.shape[1] == 1, table.dtype.kind == "f"
    chooses = not floats or (method == "predict" and classes is not None)
    if single and chooses and task != "regression":
        answers = _votes(table[:, 0], target, model.labels, classes)
    else:
        if table.dtype.kind not in "buif":
            raise ValueError("predict returned rows that are not numbers. Return class scores.")
        if method == "decision_function" and not single:
            _refuse_pairwise(owner)
        undeclared = task is None and model.returns == "auto"
        regressor = method == "predict" and hasattr(owner, "get_params")
        if undeclared and (regressor or (single and len(model.labels or ()) != 2)):
            model = Classifier(predict, labels=model.labels, task="regression")
        default = "log_odds" if method == "decision_function" else "probability"
        answers = _scores(model, torch.from_numpy(table.astype(float)), target, output or default)
    if output not in (None, answers.output):
        raise ValueError(
            f"output is {output!r}, but predict returns a {answers.output}. Leave output out, or "
            "give a predict that returns class scores; task='binary' reads one column as such."
        )
    return answers


def _call(predict: Callable[[Any], Any], batch: Any) -> NDArray[Any]:
    """Return the (N, K) outputs for a batch, in memory that the model cannot reuse."""
    count, result = len(batch), predict(batch)
    result = getattr(result, "logits", result)
    if isinstance(result, Tensor):
        result = result.detach().cpu()
        result = (result.double() if result.is_floating_point() else result).numpy()
    table = np.array(result)
    if count == 1 and table.ndim < 2:  # the model may have squeezed its output
        table = table.reshape(1, -1)
    plain = table.dtype != object or all(np.isscalar(item) for item in table.flat)
    if table.shape[:1] != (count,) or table.ndim > 2 or not table.size or not plain:
        raise ValueError(
            f"predict returned a {type(result).__name__} of shape {table.shape} for {count} "
            "inputs. It must return a row of class scores, a number or a label for each input."
        )
    return table.reshape(count, -1)


def _unambiguous(target: object, classes: list[Any]) -> object:
    """Refuse a whole number that is the name of one class and the index of another."""
    if not isinstance(target, Integral | float) or target not in classes:
        return target
    index = classes.index(target)
    if isinstance(target, Integral) and index != target and 0 <= int(target) < len(classes):
        raise ValueError(
            f"target={target} is both a class and the index of class {classes[int(target)]}. "
            f"Give the class as a string, like target='{classes[index]}'."
        )
    return index


def _refuse_pairwise(estimator: Any) -> None:
    last = estimator[-1] if hasattr(estimator, "steps") else estimator
    if getattr(last, "decision_function_shape", None) == "ovo":
        raise ValueError("The scores are for pairs of classes. Use decision_function_shape='ovr'.")


def _votes(
    chosen: NDArray[Any], target: object, names: Sequence[str] | None, classes: NDArray[Any] | None
) -> Answers:
    if classes is None and names is not None and chosen.dtype.kind in "bui":
        classes = np.arange(len(names))
    elif classes is None:  # only the labels that were returned are known
        classes, names, target = np.unique(chosen), None, None if target is None else str(target)
    names = names or [str(name) for name in classes]
    if len(names) != len(classes) or not np.isin(chosen, classes).all():
        raise ValueError(f"The {len(names)} labels do not fit predict's classes. Name each one.")
    if target is None:
        index = classes.tolist().index(chosen[0])
    elif isinstance(target, str) and target.isdecimal() and target not in names:
        raise ValueError(f"predict never chose {target}. Give one of {', '.join(names[:10])}.")
    else:
        index = find_target(target, names)
    return Answers(names[index], "vote", torch.from_numpy(chosen == classes[index]).double())


def _scores(model: Classifier, table: Tensor, target: object, output: str) -> Answers:
    invalid = table.isnan() | table.isposinf()
    if not invalid.any():
        try:
            readout = choose_readout(model, table, lambda: table[:0])
        except AmbiguousOutputError:
            raise ValueError(
                "predict's outputs stay between 0 and 1, so they could be logits or probabilities. "
                "Pass returns='logits' or returns='probabilities', with task='multilabel' if each "
                "class has its own sigmoid."
            ) from None
        scores = readout.scores(table)
        invalid = ~scores.isfinite()
    if invalid.any():
        raise ValueError(
            f"predict gave NaN or infinity for {int(invalid.any(1).sum())} of {len(table)} inputs. "
            "Make it return a finite answer for every input near the one explained."
        )
    names = readout.class_names(model, scores.shape[1])
    regression = readout.task == "regression"
    if regression and target is None and len(names) > 1:
        raise ValueError(f"predict has {len(names)} outputs. Say which with target.")
    index = int(scores[0].argmax()) if target is None else find_target(target, names)
    return Answers(names[index], "value" if regression else output, scores[:, index].contiguous())
