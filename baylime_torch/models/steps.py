"""What can be read off a `preprocess` without running it."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..image.frame import Frame, Size

# torchvision's weights.transforms() that resize and normalise. The first also crops.
_PRESETS = ("ImageClassification", "SemanticSegmentation")
_FROM_PICTURES = {"ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage"}
_FROM_PICTURES |= {"ObjectDetection"}
_FROM_TENSORS = {"ConvertImageDtype", "ToDtype", "Normalize", "ToPILImage"}
_KEEP_PLACES = {*_FROM_PICTURES, *_FROM_TENSORS, "Grayscale", "RGB"}
_TAKES = dict.fromkeys([*_FROM_PICTURES, *_PRESETS, "processor"], "pil") | {"": "auto"}
_TAKES |= dict.fromkeys(_FROM_TENSORS, "tensor")


class Steps:
    """A transform, with what its torchvision, timm or Hugging Face steps say about it.

    Attributes:
        takes: "pil" or "tensor", or "auto" if a step of the user's own comes before any that tells.
        for_photos: Every step is a known one, and none expects other units than a photo's.
        opens: The types that its first step takes in any layout. Of a library's, most take
            neither an array, which those of v2 pass over, nor a tensor with its channels last.
        random: A step is applied only some of the time.
        device: Of its constants, unless they are all on the CPU.
    """

    def __init__(self, transform: Any) -> None:
        self._steps = steps = _steps_of(transform)
        self._names = names = [_stock_name(step) for step in steps]
        means = (step.mean for step, name in zip(steps, names, strict=True) if name == "Normalize")
        own_units = any(torch.as_tensor(mean, device="cpu").abs().max() > 1 for mean in means)
        self.takes = next((_TAKES[name] for name in names if name in _TAKES), "tensor")
        self.for_photos = all(names) and not own_units
        arrays = names[0] in ("ToTensor", "MaybeToTensor", "ToImage", "ToPILImage")
        self.opens = (Image.Image, *[np.ndarray] * arrays) if names[0] else (object,)
        chances = [getattr(step, "p", 1) for step, name in zip(steps, names, strict=True) if name]
        self.random = any(isinstance(p, float) and 0 < p < 1 for p in chances)
        self.device = next((t.device for t in _tensors_in(transform, 4) if not t.is_cpu), None)

    def first_resize(self, size: Size) -> tuple[Size, Image.Resampling] | None:
        """Return the (H, W) and the filter of a first step that resizes by averaging."""
        first, resized = self._steps[0], _resized(self._steps[0], size)
        name = resized and getattr(first.interpolation, "name", str(first.interpolation)).upper()
        smooth = name in ("BILINEAR", "BICUBIC", "LANCZOS") and (
            self.takes == "pil" or first.antialias  # which only a tensor's resizing can leave out
        )
        return (resized, Image.Resampling[name]) if resized and name and smooth else None

    def frame(self, size: Size, input_size: Size) -> Frame | None:
        """Return the frame of a transform that only resizes and then crops at the centre."""
        resized = _resized(self._steps[0], size) if len(size) == 2 else None
        rest = [name for name in self._names[bool(resized) :] if name not in _KEEP_PLACES]
        if rest not in ([], ["CenterCrop"], ["Resize"]) or len(size) != len(input_size):
            return None
        if rest == ["Resize"]:
            return Frame.whole(size, input_size)
        sides = list(zip(resized or size, input_size, strict=True))
        if any(n < kept for n, kept in sides):  # the crop pads
            return None
        starts = [(round((n - kept) / 2), kept) for n, kept in sides]
        spans = tuple((start, start + kept, 0, kept) for start, kept in starts)
        return Frame(resized or size, input_size, spans).of_size(size)


def _steps_of(transform: Any) -> list[Any]:
    if _stock_name(transform) == "Compose" or type(transform) is nn.Sequential:
        parts = getattr(transform, "transforms", transform)
        return [step for part in parts for step in _steps_of(part)] or [None]
    return [transform]


def _stock_name(step: Any) -> str:
    """Return the name of a library's class, and "" for what runs the user's own code."""
    library, name = type(step).__module__.partition(".")[0], type(step).__name__
    if library == "transformers":
        return "processor"
    return name if library in ("torchvision", "timm") and name != "Lambda" else ""


def _resized(step: Any, size: Size) -> Size | None:
    """Return the (H, W) that a torchvision `Resize` makes of an image."""
    if _stock_name(step) in _PRESETS and step.resize_size:
        wanted = step.resize_size
    elif _stock_name(step) == "Resize" and step.max_size is None:
        wanted = [step.size] if isinstance(step.size, int) else step.size
    else:
        return None
    return tuple(wanted if len(wanted) > 1 else (wanted[0] * n // min(size) for n in size))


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
        for step in (step for part in [*parts, value] for step in _steps_of(part)):
            yield from () if step is value else _tensors_in(step, depth - 1)
