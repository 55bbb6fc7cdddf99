"""Asking a user's `predict` about things that are not images: scikit-learn's ways, and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..base import limits
from ..base.defaults import OUTPUTS
from ..games.game import Game, Render
from ..models.classifier import Classifier, find_target
from ..models.forward import Forward
from ..models.outputs import table_in
from ..models.readout import choose_readout
from ..models.state import evaluating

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
        reading: How the outputs were read, in words.
    """

    label: str
    output: str
    scores: Tensor
    reading: str = "The model's output was read as the label that it chose."

    @property
    def values(self) -> Tensor:
        """(N,) values of the explained output."""
        return self.scores.sigmoid() if self.output == "probability" else self.scores


def ask(
    predict: Any,
    rows: Tensor,
    render: Render,
    batch_size: int,
    target: object,
    labels: Sequence[str] | None,
    output: str | None,
    task: str | None,
    returns: str,
) -> Answers:
    """Return a model's answers about one target. `rows` start with the one being explained."""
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
        task=task or "auto",
        returns=_RETURNS.get(method, returns) if returns == "auto" else returns,
    )
    if labels is None and classes is not None:
        target = _unambiguous(target, classes.tolist())
    codes: dict[str, int] = {}

    def read(raw: Any, count: int) -> Tensor:
        listed = isinstance(raw, list | tuple) or getattr(raw, "ndim", 0) == 1
        if listed and all(isinstance(name, str) for name in raw):
            raw = [codes.setdefault(name, len(codes)) for name in raw]
        return table_in(raw, count, model)

    with evaluating(predict) as held, torch.no_grad():
        size = limits.whole_number("batch_size", batch_size, 1, 2**62)
        game = Game(Forward(model, predict, held), render, read, size)
        table = game(rows)
        single = table.shape[1] == 1
        chooses = not table.is_floating_point() or (method == "predict" and classes is not None)
        if single and chooses and task != "regression":
            chosen = np.array([*codes])[table[:, 0]] if codes else table[:, 0].numpy()
            answers = _votes(chosen, target, model.labels, classes)
        else:
            if method == "decision_function" and not single:
                _refuse_pairwise(owner)
            undeclared = task is None and (model.task, model.returns) == ("multiclass", "auto")
            lone = undeclared and single and not model.declares_binary
            if lone and isinstance(predict, nn.Module):
                raise ValueError(
                    "The network has one output, which could be a logit or a plain value. Pass "
                    "task='binary' or task='regression'."
                )
            if lone or (undeclared and method == "predict" and hasattr(owner, "get_params")):
                model = Classifier(predict, labels=model.labels, task="regression")
            readout = choose_readout(model, table, lambda: game(rows[:1]))
            scores = readout.scores(table)
            readout.refuse_invalid(scores)
            names = readout.class_names(model)
            index = (
                readout.find(model, None, scores[0])
                if target is None
                else find_target(target, names)
            )
            kind = output or ("log_odds" if method == "decision_function" else "probability")
            kind = "value" if readout.task == "regression" else kind
            answers = Answers(names[index], kind, scores[:, index].contiguous(), str(readout))
    if output not in (None, answers.output):
        raise ValueError(
            f"output is {output!r}, but predict returns a {answers.output}. Leave output out, or "
            "give a predict that returns class scores; task='binary' reads one column as such."
        )
    return answers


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
