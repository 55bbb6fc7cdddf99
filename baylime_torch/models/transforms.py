"""What can be read off a `preprocess` without running it."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..image.decode import Size, as_resized, as_viewed


def steps_of(transform: Any) -> list[Any]:
    """Return the steps of a torchvision pipeline, or any other transform alone."""
    if stock_name(transform) == "Compose" or type(transform) is nn.Sequential:
        parts = getattr(transform, "transforms", transform)
        return [step for part in parts for step in steps_of(part)]
    return [transform]


def stock_name(step: Any) -> str:
    """Return the name of a torchvision or timm class, and "" for the user's own."""
    stock = type(step).__module__.startswith(("torchvision.", "timm."))
    return type(step).__name__ if stock else ""


def decoder_for(transform: Any) -> Callable[[Image.Image], Image.Image]:
    """Return a decoder that does the transform's first step for large JPEGs, if that is a resize.

    The step then has nothing left to do, so every later one meets the same geometry.
    """
    first: Any = next(iter(steps_of(transform)), None)
    if stock_name(first) == "ImageClassification":  # torchvision's weights.transforms()
        size = first.resize_size
    elif stock_name(first) == "Resize" and first.max_size is None:
        size = [first.size] if isinstance(first.size, int) else first.size
    else:
        return as_viewed
    name = getattr(first.interpolation, "name", str(first.interpolation)).upper()
    if name not in ("BILINEAR", "BICUBIC", "LANCZOS"):  # these average, and so hide the difference
        return as_viewed

    def resized(*sides: int) -> Size:
        return tuple(size[::-1] if len(size) > 1 else (size[0] * n // min(sides) for n in sides))

    return partial(as_resized, size=resized, resample=Image.Resampling[name])


def accelerator_of(transform: Any) -> torch.device | None:
    """Return the device of the transform's constants, unless they are all on the CPU."""
    return next((t.device for t in _tensors_in(transform, 4) if not t.is_cpu), None)


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and not inspect.ismodule(value) and not inspect.isclass(value):
        if inspect.isfunction(value):
            seen = inspect.getclosurevars(value)
            parts = [*seen.nonlocals.values(), *seen.globals.values(), *(value.__defaults__ or ())]
        elif isinstance(value, partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        else:
            parts = [*getattr(getattr(value, "__self__", value), "__dict__", {}).values()]
        if isinstance(value, nn.Module):
            parts += [*value.buffers(), *value.parameters()]
        for step in (step for part in [*parts, value] for step in steps_of(part)):
            yield from () if step is value else _tensors_in(step, depth - 1)
