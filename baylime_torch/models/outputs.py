"""Finding the table of scores in what a model returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .classifier import Classifier
from .survey import survey

_SCORE_NAMES = ("logits", "logit", "probabilities", "probs", "scores", "out", "output", "pred")


class OutputError(ValueError):
    """The model ran, but what it returned cannot be read."""


def table_in(raw: Any, count: int, model: Classifier) -> Tensor:
    """Return the (N, K) scores in a model's raw outputs for N inputs."""
    key = model.output_key
    if key is not None:
        try:
            named = isinstance(key, str) and not isinstance(raw, Mapping)
            raw = getattr(raw, str(key)) if named else raw[key]
        except (LookupError, AttributeError, TypeError):
            raise OutputError(f"The model's output has no {key!r}. Correct output_key.") from None
    table = _as_table(raw, count)
    if table is None:
        table = _pick(raw, count, model)
    if table is None:
        got = f"shape {tuple(raw.shape)}" if hasattr(raw, "shape") else f"a {type(raw).__name__}"
        raise OutputError(
            f"The model returned {got} for {count} inputs. It must return one row of scores "
            "for each input; wrap it in a function that does."
        )
    return table


def _as_table(value: Any, count: int) -> Tensor | None:
    """Return `value` as (N, K) if it has one vector of numbers for each input."""
    if not isinstance(value, Tensor):
        rows = isinstance(value, list) and len(value) == count and _is_row(value[0])
        if not (rows or np.isscalar(value) or hasattr(value, "__array__")):
            return None
        array = np.asarray(value)
        if array.dtype.kind not in "buif":
            return None
        value = torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
    if count == 1 and value.ndim < 2:  # the model squeezed its output
        return value.reshape(1, -1)
    if value.shape[:1] != (count,) or sum(n != 1 for n in value.shape[1:]) > 1 or not value.numel():
        return None
    return value.reshape(count, -1)


def _is_row(item: Any) -> bool:
    """Whether the first item of a list is one input's scores, and not a table for all inputs."""
    if isinstance(item, list | tuple):
        return bool(item) and np.isscalar(item[0])
    return np.isscalar(item) or (isinstance(item, np.ndarray) and item.ndim == 1)


def _pick(raw: Any, count: int, model: Classifier) -> Tensor | None:
    """Return the class scores among the several things that a model returned."""
    is_mapping = isinstance(raw, Mapping)
    for name in _SCORE_NAMES:
        table = _as_table(raw.get(name) if is_mapping else getattr(raw, name, None), count)
        if table is not None:
            return table
    if not is_mapping and not isinstance(raw, tuple | list):
        return None
    items = raw.items() if is_mapping else enumerate(raw)
    tables = {key: table for key, v in items if (table := _as_table(v, count)) is not None}
    if len(tables) < 2:
        return next(iter(tables.values()), None)
    widths = {key: table.shape[1] for key, table in tables.items()}
    if model.labels:
        keys = [key for key, width in widths.items() if width == len(model.labels)]
    else:  # features are wider than the scores, and no linear layer gives as many
        linear = {len(weight) for weight in survey(model.net).weights if weight.ndim == 2}
        keys = [key for key, width in widths.items() if width in linear]
        keys *= all(widths[key] == min(widths.values()) for key in keys)
    if len(keys) == 1:
        return tables[keys[0]]
    raise OutputError(
        f"The model returns several things that could be its scores (widths {widths}). "
        "Say which with Classifier(net, output_key=...)."
    )
