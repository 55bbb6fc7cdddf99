"""One way to call every kind of model: a batch in, an (N, K) tensor out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .classifier import Classifier
from .state import CONVOLUTIONS

_SCORE_NAMES = ("logits", "logit", "probabilities", "probs", "scores", "out", "output", "pred")


class OutputError(ValueError):
    """The model ran, but what it returned cannot be read."""


@dataclass(frozen=True, eq=False)
class Forward:
    """The user's model, or a copy of it, and the input that it wants.

    Attributes:
        model: The description of the user's model.
        net: What is called.
        device: Where inputs go.
        dtype: Their dtype.
        channels_last: Whether they are laid out channels-last in memory.
        numpy: Whether they are passed as NumPy arrays.
        tuned: Whether `net` is a private copy made for speed.
        compiled: Whether it is compiled, and so wants every batch at one size.
    """

    model: Classifier
    net: Callable[..., Any]
    device: torch.device
    dtype: torch.dtype
    channels_last: bool = False
    numpy: bool = False
    tuned: bool = False
    compiled: bool = False

    @property
    def precision(self) -> str:
        """The dtype's name."""
        return str(self.dtype).removeprefix("torch.")

    def __call__(self, batch: Tensor) -> Tensor:
        """Return the model's (N, K) outputs for an (N, C, …) batch."""
        batch = batch.to(self.device, self.dtype)
        args = [self._extra(value, len(batch)) for value in self.model.forward_args]
        kwargs = {k: self._extra(v, len(batch)) for k, v in self.model.forward_kwargs.items()}
        result = self.net(batch.numpy() if self.numpy else batch, *args, **kwargs)
        return _scores_in(result, len(batch), self.model)

    def _extra(self, value: Any, count: int) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.to(self.device, self.dtype if value.is_floating_point() else value.dtype)
        return value.expand(count, *value.shape[1:]) if value.shape[:1] == (1,) else value


def onnx_function(session: Any) -> Callable[..., dict[str, Any]]:
    """Return a NumPy function for an ONNX Runtime session. Further inputs go by keyword."""
    spec = session.get_inputs()[0]
    names = [output.name for output in session.get_outputs()]
    dtype = {"tensor(float16)": np.float16, "tensor(double)": np.float64}.get(spec.type, np.float32)
    fixed = spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else None

    def run(batch: Any, **others: Any) -> dict[str, Any]:
        if spec.shape and spec.shape[-1] == batch.shape[1] != spec.shape[1]:
            batch = np.moveaxis(batch, 1, -1)
        count, size = len(batch), fixed or len(batch)
        padded = batch[np.arange(-(-count // size) * size) % count].astype(dtype, order="C")
        parts = [
            session.run(None, {spec.name: padded[at : at + size], **others})
            for at in range(0, count, size)
        ]
        columns = zip(names, zip(*parts, strict=True), strict=True)
        return {name: np.concatenate(column)[:count] for name, column in columns}

    return run


def _scores_in(result: Any, count: int, model: Classifier) -> Tensor:
    key = model.output_key
    if key is not None:
        try:
            named = isinstance(key, str) and not isinstance(result, Mapping)
            result = getattr(result, str(key)) if named else result[key]
        except (LookupError, AttributeError, TypeError):
            raise OutputError(f"The model's output has no {key!r}. Correct output_key.") from None
    elif not isinstance(result, Tensor | np.ndarray):
        result = _pick(result, count, model)
    table = _as_table(result, count)
    if table is None:
        got = f"shape {tuple(result.shape)}" if hasattr(result, "shape") else type(result).__name__
        raise OutputError(
            f"The model returned {got} for {count} images. It must return one row of scores "
            "per image; wrap it in a function that does."
        )
    return table


def _as_table(value: Any, count: int) -> Tensor | None:
    """Return `value` as (N, K) if it has one vector per image."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "buif":
        value = torch.from_numpy(value.astype(np.float64))
    if not isinstance(value, Tensor):
        return None
    if count == 1 and value.ndim < 2:  # the model squeezed its output
        return value.reshape(1, -1)
    if value.shape[:1] != (count,) or sum(n != 1 for n in value.shape[1:]) > 1:
        return None
    return value.reshape(count, -1)


def _pick(result: Any, count: int, model: Classifier) -> Any:
    """Return the class scores among the several things that a model returned."""
    is_mapping = isinstance(result, Mapping)
    for name in _SCORE_NAMES:
        value = result.get(name) if is_mapping else getattr(result, name, None)
        if _as_table(value, count) is not None:
            return value
    if isinstance(result, list) and len(result) == count and np.isscalar(_first_item(result)):
        return np.array(result)
    if not is_mapping and not isinstance(result, tuple | list):
        return result
    items = result.items() if is_mapping else enumerate(result)
    tables = {k: table for k, v in items if (table := _as_table(v, count)) is not None}
    if not tables:
        return result
    widths = {key: table.shape[1] for key, table in tables.items()}
    expected = len(model.labels) if model.labels else _head_width(model.net)
    keys = [key for key in tables if widths[key] == expected] or list(tables)
    # By convention a tuple leads with its scores, unless that entry is as wide as features are.
    if len(keys) == 1 or (not is_mapping and widths[keys[0]] == min(widths[k] for k in keys)):
        return tables[keys[0]]
    raise OutputError(
        f"The model returns several things that could be its scores (widths {widths}). "
        "Say which with Classifier(net, output_key=...)."
    )


def _first_item(nested: Any) -> Any:
    return _first_item(nested[0]) if isinstance(nested, list) and nested else nested


def _head_width(net: Any) -> int | None:
    modules = net.modules() if isinstance(net, nn.Module) else ()
    layers = [m for m in modules if isinstance(m, (nn.Linear, *CONVOLUTIONS))]
    return len(layers[-1].weight) if layers else None
