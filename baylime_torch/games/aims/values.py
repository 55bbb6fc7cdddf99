"""A similarity or a function as a target."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from ...base.devices import send, widest_float
from ...image.arrays import as_tensor
from ...models.outputs import OutputError, as_table
from ...models.readout import Readout
from ..sight import Outputs, Sight
from ..targets import SimilarTo
from .aim import Aim


def aim_at_similarity(target: SimilarTo, sight: Sight) -> Aim:
    """Settle a similarity. Another image costs one model call."""
    other, name, photo = target.other, target.name, target.photo
    width = sight.batches[0].embedding.shape[1]
    shape = getattr(other, "shape", (len(other),) if isinstance(other, list) else ())
    if len(shape) == 1 or tuple(shape) == (1, width):
        vector, name = as_tensor(other).flatten(), name or "the given vector"
    else:
        ready = sight.prepare(other)
        vector, photo = sight.ask(ready.input).embedding[0], ready.photo
        name = name or (
            Path(other).name if isinstance(other, str | os.PathLike) else "the other image"
        )
    vector = vector.double()
    if len(vector) != width:
        raise ValueError(f"The model's embedding has {width} numbers, and the other {len(vector)}.")
    if not vector.isfinite().all() or not vector.any():
        raise ValueError("The other embedding must be finite and not all zero to have a cosine.")

    def score(out: Outputs) -> Tensor:
        rows = out.embedding.to(widest_float(out.embedding.device))
        return normalize(rows) @ send(vector / vector.norm(), rows.device, rows.dtype)

    settled = SimilarTo(vector, name, photo=photo)
    return Aim(settled, f"similarity to {name}", Readout("embedding", "values"), score)


def aim_at_function(function: Callable[[Any], Any]) -> Aim:
    """Settle a function of the raw outputs."""

    def score(out: Outputs) -> Tensor:
        values = as_table(given := function(out.as_own), out.count)
        if values is None or values.shape[1] != 1:
            raise OutputError(
                f"The target function returned {getattr(given, 'shape', type(given).__name__)} "
                f"for {out.count} inputs. It must return one number for each."
            )
        return values[:, 0]

    inner = function.func if isinstance(function, partial) else function
    name = getattr(inner, "__name__", type(inner).__name__).replace("<lambda>", "function")
    return Aim(function, name, Readout("function", "values"), score)
