"""A model's raw outputs, read in each way that a target may ask for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..base.devices import CPU
from ..image.masked import MaskedImage
from ..models.classifier import Classifier
from ..models.detections import Detections, detections_in, is_detection
from ..models.forward import HALVES, Forward
from ..models.outputs import embedding_in, is_segmentation, maps_in, selected, table_in
from ..models.readout import Readout, choose_readout

_PIXELS_LOOKED_AT = 4096  # in telling logits from probabilities


@dataclass(frozen=True, eq=False)
class Outputs:
    """The raw outputs of one batch. Each reading is made once, however many targets use it.

    Attributes:
        raw: What the model returned.
        count: For how many inputs.
        own: The user's own model.
        size: The (H, W) of the inputs.
        device: Where readings go; None leaves them where they are.
    """

    raw: Any
    count: int
    own: Forward
    size: torch.Size
    device: torch.device | None = None

    @cached_property
    def table(self) -> Tensor:
        """The (N, K) scores of classes, or values of a regression."""
        return table_in(self.raw, self.count, self.own.model).to(self.device)

    @cached_property
    def maps(self) -> Tensor:
        """The (N, K, h, w) scores of classes at each pixel."""
        return maps_in(self.raw, self.count, self.own.model, self.size)

    @cached_property
    def embedding(self) -> Tensor:
        """The (N, D) embeddings."""
        return embedding_in(self.raw, self.count, self.own.model).to(self.device)

    @cached_property
    def detections(self) -> Detections:
        """The boxes, their labels and their scores."""
        raw = selected(self.raw, self.own.model)
        found = detections_in(raw, self.count, self.size, len(self.own.model.known_labels))
        return tree_map_only(Tensor, lambda part: part.to(self.device), found)

    @cached_property
    def as_own(self) -> Any:
        """The raw outputs on the device and in the dtype that the user's own model gives them."""
        own = self.own

        def back(part: Tensor) -> Tensor:
            return part.to(own.device, own.dtype if part.dtype in HALVES else None)

        copied = isinstance(own.net, nn.Module)
        return tree_map_only(Tensor, back, self.raw) if copied else self.raw

    @cached_property
    def _scores(self) -> dict[Readout, Tensor]:
        return {}

    def scores(self, readout: Readout) -> Tensor:
        """Return the (N, K) log-odds of all classes, or the values of a regression."""
        if readout not in self._scores:
            self._scores[readout] = readout.scores(self.table)
        return self._scores[readout]


@dataclass(frozen=True, eq=False)
class Sight:
    """What a model returned for a few inputs, the whole image first. It settles what targets mean.

    Attributes:
        model: What the user has declared.
        image: What is explained.
        batches: The outputs.
        ask: Returns the outputs for one more (C, …) input.
        prepare: Makes another image ready for the model.
    """

    model: Classifier
    image: MaskedImage
    batches: Sequence[Outputs]
    ask: Callable[[Tensor], Outputs]
    prepare: Callable[[Any], MaskedImage]

    @cached_property
    def kind(self) -> str:
        """What the model does: "classes", "detection", "segmentation" or "embedding"."""
        model, raw = self.model, selected(self.batches[0].raw, self.model)
        if model.task in ("detection", "segmentation", "embedding"):
            return model.task
        if is_detection(raw):
            return "detection"
        return "segmentation" if is_segmentation(raw, self.image.input.shape) else "classes"

    @cached_property
    def readout(self) -> Readout:
        """How to read the table of a classifier or a regression."""
        table = torch.cat([batch.table for batch in self.batches])
        return choose_readout(self.model, table, lambda: self.ask(self.image.input).table)

    @cached_property
    def pixel_readout(self) -> Readout:
        """How to read the scores of one pixel."""
        maps = self.batches[0].maps.flatten(2)
        table = maps[..., :: max(1, maps.shape[2] // _PIXELS_LOOKED_AT)].mT.flatten(0, 1).to(CPU)
        independent = self.model.task == "multilabel"
        task = "binary" if table.shape[1] == 1 else "multilabel" if independent else "multiclass"
        model = replace(self.model, task=task)
        return choose_readout(model, table, lambda: self.ask(self.image.input).maps)

    @property
    def whole(self) -> Tensor:
        """The (K,) log-odds of all classes, or the values of a regression, for the whole image."""
        return self.batches[0].scores(self.readout)[0]

    @property
    def names(self) -> Sequence[str]:
        """The name of each of those."""
        return self.readout.class_names(self.model)
