"""Explanations of a batch in the form that Captum's methods return."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .explanation import Explanation


def attribute_batch(explain: Callable[..., Any], inputs: Any, target: Any) -> Any:
    """Return the heat maps of `explain(image, target=…)`, repeated over the channels.

    As in Captum, a tuple of one batch gives a tuple, and a list holds a target for each image.
    """
    if isinstance(inputs, tuple) and len(inputs) == 1:
        return (attribute_batch(explain, inputs[0], target),)
    if not isinstance(inputs, Tensor | np.ndarray) or inputs.ndim not in (4, 5):
        given = tuple(inputs.shape) if hasattr(inputs, "shape") else f"a {type(inputs).__name__}"
        raise ValueError(
            f"inputs is {given}. Give one preprocessed batch, (N, C, H, W) or (N, C, D, H, W). "
            "For one image x, that is x[None]."
        )
    targets = _one_each(target, len(inputs))
    like = inputs if isinstance(inputs, Tensor) else torch.empty(0, device="cpu")
    dtype = torch.promote_types(like.dtype, torch.float32)  # half precision loses small weights
    maps = torch.empty(inputs.shape, dtype=dtype, device=like.device)
    for image, own, place in zip(inputs, targets, maps, strict=True):
        result = explain(image, target=own)
        if not isinstance(result, Explanation):
            raise ValueError(f"The target {own!r} means several. Give one for each image.")
        heat = result.heatmap()
        if heat.shape != place.shape[1:]:
            raise ValueError(f"inputs is {tuple(maps.shape)}. Put the channels second.")
        place.copy_(heat.to(dtype))
    return maps


def _one_each(target: Any, count: int) -> list[Any]:
    if isinstance(target, Tensor | np.ndarray):
        target = target.item() if target.shape in ((), (1,)) else target.tolist()
    if not isinstance(target, list):
        return [target] * count
    if len(target) != count:
        raise ValueError(
            f"There are {count} images but {len(target)} targets. Give one for each image, or one "
            "for all that is not in a list."
        )
    return target
