"""Finding the scores, maps or embeddings in what a model returns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .classifier import Classifier
from .survey import survey

_SCORE_NAMES = ("logits", "logit", "probabilities", "probs", "scores", "out", "output", "pred")
_EMBEDDING_NAMES = ("image_embeds", "embedding", "embeddings", "pooler_output", "features")
_NO_CLASSES = (
    "The model returns an embedding, which has no classes. Give target=SimilarTo(other) or a "
    "function; on the command line, --similar-to."
)


class OutputError(ValueError):
    """The model ran, but what it returned cannot be read."""


def part_of(raw: Any, name: str) -> Any:
    """Return the entry or the attribute of that name, or None."""
    return raw.get(name) if isinstance(raw, Mapping) else getattr(raw, name, None)


def selected(raw: Any, model: Classifier) -> Any:
    """Return the part of a model's raw outputs that its `output_key` names; without one, all."""
    if (key := model.output_key) is None:
        return raw
    try:
        named = isinstance(key, str) and not isinstance(raw, Mapping)
        return getattr(raw, str(key)) if named else raw[key]
    except (LookupError, AttributeError, TypeError):
        raise OutputError(f"The model's output has no {key!r}. Correct output_key.") from None


def table_in(raw: Any, count: int, model: Classifier) -> Tensor:
    """Return the (N, K) scores in a model's raw outputs for N inputs."""
    if model.task == "embedding":
        raise OutputError(_NO_CLASSES)
    raw = selected(raw, model)
    table = _named(raw, count, _SCORE_NAMES)
    if table is None and (table := _pick(raw, count, model)) is None:
        if _named(raw, count, _EMBEDDING_NAMES) is not None:
            raise OutputError(_NO_CLASSES)
        raise OutputError(
            f"The model returned {_described(raw)} for {count} inputs. It must return one row of "
            "scores for each input. For any other output, give a function as the target; for a "
            "segmentation, declare task='segmentation'."
        )
    return table


def embedding_in(raw: Any, count: int, model: Classifier) -> Tensor:
    """Return the (N, D) embeddings in a model's raw outputs for N inputs."""
    raw = selected(raw, model)
    table = _named(raw, count, _EMBEDDING_NAMES)
    if table is None:
        raise OutputError(
            f"The model returned {_described(raw)} for {count} inputs, and not one embedding for "
            "each. Say which part it is with Classifier(net, output_key=...), or wrap the model."
        )
    declared = model.task == "embedding" or model.output_key is not None
    if not declared and table.shape[1] == len(model.labels or ()):
        raise OutputError(
            "The model returns the scores of its classes, and no embedding. Load it with "
            "task='embedding', or give a network without its head."
        )
    return table


def maps_in(raw: Any, count: int, model: Classifier, size: torch.Size) -> Tensor:
    """Return the (N, K, h, w) scores in a segmentation model's outputs for N (H, W) inputs."""
    maps, axes = _maps(raw := selected(raw, model)), len(size)
    if maps is not None and maps.ndim == axes + 1 and maps.is_floating_point():
        maps = maps[:, None]
    if maps is None or maps.ndim != axes + 2 or len(maps) != count:
        raise OutputError(
            f"The model returned {_described(raw)} for {count} inputs. Pixels needs (N, K, h, w) "
            "scores, alone or as out or logits. Say which part they are with output_key."
        )
    return maps.movedim(-1, 1) if maps.shape[1:-1] == size != maps.shape[2:] else maps


def is_segmentation(raw: Any, shape: torch.Size) -> bool:
    """Whether outputs for (C, …) inputs are maps that are named as scores, or can be nothing else.

    A lone map that is coarser could be features; one with C channels or one, an image or a depth.
    """
    maps = _maps(raw)
    if maps is None or maps.ndim != len(shape) + 1 or maps.shape[2:].numel() == 1:
        return False
    named = not isinstance(raw, Tensor | np.ndarray)
    return named or (maps.shape[2:] == shape[1:] and maps.shape[1] not in (1, shape[0]))


def _maps(raw: Any) -> Tensor | None:
    parts = (raw, part_of(raw, "out"), part_of(raw, "logits"))
    return next((torch.as_tensor(p) for p in parts if isinstance(p, Tensor | np.ndarray)), None)


def _named(raw: Any, count: int, names: tuple[str, ...]) -> Tensor | None:
    """Return the outputs if they are a table, or else the first table with one of the names."""
    parts = (raw, *(part_of(raw, name) for name in names))
    return next((table for part in parts if (table := as_table(part, count)) is not None), None)


def _described(raw: Any) -> str:
    return f"shape {tuple(raw.shape)}" if hasattr(raw, "shape") else f"a {type(raw).__name__}"


def as_table(value: Any, count: int) -> Tensor | None:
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
    found = dict(_tables(raw, count))
    named = {key: table for key, table in found.items() if key[-1] in _SCORE_NAMES}
    tables = named or {k: table for k, table in found.items() if k[-1] not in _EMBEDDING_NAMES}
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
    listed = ", ".join(f"{list(key)} with {width} numbers" for key, width in widths.items())
    raise OutputError(
        f"The model returns several things that could be its scores ({listed}). Say which with "
        "Classifier(net, output_key=...), or wrap the model in a function that returns them."
    )


def _tables(raw: Any, count: int, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Tensor]]:
    """Yield each table in nested tuples, lists and dicts, after the keys that lead to it."""
    if path and (table := as_table(raw, count)) is not None:
        yield path, table
    elif isinstance(raw, Mapping | tuple | list):
        names = getattr(raw, "_fields", range(len(raw)))
        for key, part in raw.items() if isinstance(raw, Mapping) else zip(names, raw, strict=True):
            yield from _tables(part, count, (*path, key))
