"""Running the user's `preprocess`, and learning what it does to colours and places."""

import contextlib
import random
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..base.errors import one_line
from ..image.colours import Colours
from ..image.frame import Frame
from . import probes
from .arguments import Argument
from .steps import Steps

Found = TypeVar("Found")

DECLARE = (
    'Say what it takes with Classifier(takes="pil"), "tensor" (a photo is then from 0 to 1) or '
    '"array" (in its own units)'
)
_SIZES_KEPT = 4096
_REPEATS, _REPEATS_IF_IT_DRAWS = 7, 63  # of the first image, to see whether preprocess is random


class Transform:
    """A `preprocess`, with what has been measured of it. Threads may share it.

    Args:
        function: The user's. It runs under the default device that was set when this was made.
        lay_out: Returns its result as (C, …), and whether the model may want it as it was.
    """

    def __init__(
        self, function: Callable[[Any], Any], lay_out: Callable[[Any], tuple[Tensor, bool]]
    ) -> None:
        self.steps = Steps(function)
        self._function, self._lay_out = function, lay_out
        self._default = torch.get_default_device()
        self._measured: dict[object, Any] = {}
        self._channels_last: dict[object, bool] = {}
        self._lock = threading.RLock()

    def run(self, argument: Argument, pixels: Tensor | None = None) -> Tensor:
        """Return the (C, …) result for an image, or for other pixels in its place."""
        given = argument.make(argument.pixels if pixels is None else pixels)
        try:
            with self._default if self._default.type != "cpu" else contextlib.nullcontext():
                result = self._function(given)
        except Exception as error:
            raise ValueError(
                f"preprocess failed on {argument.words}: {one_line(error).rstrip('.')}. {DECLARE}, "
                "or convert in a function, as in lambda image: transform(image=np.array(image))."
            ) from error
        passed_over = pixels is None and result is given and isinstance(given, np.ndarray)
        if passed_over and np.array_equal(given, argument.make(argument.pixels)):
            raise ValueError(f"preprocess does nothing to {argument.words}. {DECLARE}.")
        if isinstance(result, Mapping):  # from Hugging Face or Albumentations
            result = result["pixel_values"][0] if "pixel_values" in result else result.get("image")
        if result is None or isinstance(result, Image.Image | tuple):
            raise ValueError(
                f"preprocess returned a {type(result).__name__} for {argument.words}. Return the "
                "model's input alone, as ToTensor() does."
            )
        x, self._channels_last[argument.kind] = self._lay_out(result)
        return x

    def returns_channels_last(self, argument: Argument) -> bool:
        """Whether the layout is in doubt, of the results for a kind of argument that was run."""
        return self._channels_last[argument.kind]

    def once(self, key: object, measure: Callable[[], Found]) -> Found:
        """Return a measurement, which is kept."""
        with self._lock:
            if key not in self._measured:
                if len(self._measured) >= _SIZES_KEPT:
                    self._measured.clear()
                self._measured[key] = measure()
            return self._measured[key]

    def probe(self, argument: Argument, measure: Callable[[probes.Show], Found]) -> Found | str:
        """Return a measurement on synthetic pictures, or why the transform refused them."""
        pixels, white = argument.pixels, argument.white
        low, high = (0, white) if white else (float(pixels.min()), float(pixels.max()))

        def show(picture: Tensor) -> Tensor:
            values = low + picture * ((high - low) or 1)
            values = values if pixels.is_floating_point() else values.round()
            return self.run(argument, values.to(pixels.dtype).expand_as(pixels)).float()

        try:
            return measure(show)
        except ValueError as error:
            return f"preprocess fails on a test pattern ({one_line(error.__cause__ or error)})"

    def colours(self, argument: Argument) -> Colours | None:
        """Return what it does to a photo's colours, if that is affine."""
        if argument.white is None:
            return None
        measure = partial(probes.measure_colours, channels=len(argument.pixels))
        found = self.once(argument.kind, lambda: self.probe(argument, measure))
        return found if isinstance(found, Colours) else None

    def frame(self, argument: Argument, x: Tensor) -> Frame:
        """Return where the result `x` lies in the image. A random transform is refused."""
        if self.steps.random:
            raise _random()
        sizes = tuple(argument.pixels.shape[1:]), tuple(x.shape[1:])
        if frame := self.steps.frame(*sizes):
            return frame

        def measure() -> Frame | str | None:
            self._check_repeats(argument, x)
            return self.probe(argument, lambda show: probes.measure_frame(_sized(show, x), *sizes))

        found = self.once((argument.words, *sizes), measure)
        if not isinstance(found, Frame):
            why = "preprocess does more than resize, crop, pad and flip, and change colours evenly"
            return Frame(*sizes, None, found or why)
        colours = self.colours(argument)
        if self.steps.for_photos or probes.shows(
            found, argument.pixels, colours.undo(x) if colours else x, 1.5
        ):
            return found
        return Frame(*sizes, None, "preprocess moves this image otherwise than a test pattern")

    def _check_repeats(self, argument: Argument, x: Tensor) -> None:
        before = _random_state()
        same = self.run(argument).equal(x)
        if "repeats" not in self._measured:
            count = _REPEATS if _random_state() == before else _REPEATS_IF_IT_DRAWS
            same = same and all(self.run(argument).equal(x) for _ in range(count))
        if not same:
            raise _random()
        self._measured["repeats"] = True


def _sized(show: probes.Show, x: Tensor) -> probes.Show:
    def checked(picture: Tensor) -> Tensor:
        if (shown := show(picture)).shape != x.shape:
            raise ValueError("the size of its result depends on the picture")
        return shown

    return checked


def _random_state() -> tuple[object, ...]:
    _, words, position, *_ = np.random.get_state()
    return (
        torch.get_rng_state().numpy().tobytes(),
        np.asarray(words).tobytes(),
        position,
        random.getstate(),
    )


def _random() -> ValueError:
    return ValueError(
        "preprocess is random: it gives different tensors for one image. Use the evaluation "
        "transform, without augmentation."
    )
