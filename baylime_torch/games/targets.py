"""What is explained: small frozen values that turn a model's raw outputs into scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..models.classifier import Classifier
from ..models.outputs import table_in
from ..models.readout import Readout


@dataclass(frozen=True)
class Top:
    """As a target: the k classes that the model ranks highest."""

    k: int


@dataclass(frozen=True)
class Classes:
    """Reads the log-odds of some classes, or some outputs of a regression."""

    model: Classifier
    readout: Readout
    indices: tuple[int, ...]

    @classmethod
    def find(
        cls, model: Classifier, readout: Readout, targets: Sequence[object] | Top, whole: Tensor
    ) -> "Classes":
        """Return the classes that names, indices or None mean, given the whole image's scores."""
        if isinstance(targets, Top):
            readout.find(model, None, whole)
            indices = whole.argsort(descending=True, stable=True)[: max(targets.k, 0)].tolist()
        else:
            indices = [readout.find(model, target, whole) for target in targets]
        if not indices:
            raise ValueError("No target is given. Name at least one class.")
        return cls(model, readout, tuple(indices))

    def table(self, raw: Any, count: int) -> Tensor:
        """Return the model's own (N, K) outputs."""
        return table_in(raw, count, self.model)

    def every(self, raw: Any, count: int) -> Tensor:
        """Return the scores of all classes."""
        return self.readout.scores(self.table(raw, count))

    def __call__(self, raw: Any, count: int) -> Tensor:
        """Return the (N, T) scores of these classes."""
        scores = self.every(raw, count)
        return torch.stack([scores[:, index] for index in self.indices], 1)
