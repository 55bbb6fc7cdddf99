"""Explaining any number of images from Python."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from ..base import defaults, limits
from ..base.progress import progress_bar
from ..explainer import BayLime, Target, as_explainer
from ..image.segments import SegmentsLike
from ..results.explanation import Explanation
from .pipeline import default_workers, overlap
from .sources import Item, find_images, image_seed


@dataclass(frozen=True, eq=False)
class Outcome:
    """What became of one image: an `explanation`, or the `error` that prevented it.

    Attributes:
        index: Its position among the images.
        name: A file's name, or else the position as text.
    """

    index: int
    name: str
    explanation: Explanation | None = None
    error: BaseException | None = None


@dataclass
class _Slot:
    index: int
    fetch: Callable[[], Any]
    name: str
    relative: str
    target: Any


def explain_many(
    explainer: BayLime,
    images: Any,
    *,
    target: Target = None,
    use_labels: bool = False,
    segments: SegmentsLike = None,
    n_samples: int = defaults.SAMPLES,
    seed: int = 0,
    preprocessed: bool = False,
    errors: str = "raise",
    workers: int | None = None,
) -> Iterator[Outcome]:
    """Yield an `Outcome` for each image, lazily and in order. Only a few are in memory at a time.

    Decoding, segmenting and fitting go on in other threads while the model runs.

    Args:
        explainer: The model and its settings. Anything else is given to `BayLime` first.
        images: A folder, glob or CSV; or an iterable or `Dataset` of images as `explain` takes
            them, of (image, label) pairs, or of mappings with "image" and "label".
        target: The class for every image that has none of its own; None for the predicted.
        use_labels: Explain each image's label.
        segments: As in `explain`.
        n_samples: Masks per image.
        seed: Each image's seed comes from this and from its relative path or else its position.
        preprocessed: The images are already the model's input.
        errors: "raise" at the first bad image, or "record" its error and go on.
        workers: Threads on each side of the model. By default one a core, up to 8.
    """
    explainer = as_explainer(explainer)
    limits.one_of("errors", errors, ("raise", "record"))
    limits.check_samples(n_samples)
    limits.check_seed(seed)
    threads = default_workers() if workers is None else workers
    limits.whole_number("workers", threads, 1, 256)
    if isinstance(images, str | os.PathLike):
        images = find_images([images])
    if isinstance(images, Mapping) or hasattr(images, "columns"):
        raise ValueError("images is a mapping or a table. Give its values, or one column.")

    def before(slot: _Slot) -> Any:
        image = _unpack(slot, use_labels)
        return explainer.prepare(image, segments=segments, preprocessed=preprocessed)

    def model(slot: _Slot, image: Any) -> Any:
        return explainer.record(image, [slot.target], n_samples, image_seed(seed, slot.relative))[0]

    def outcomes() -> Iterator[Outcome]:
        slots = (_Slot(i, get, str(i), str(i), target) for i, get in enumerate(_fetchers(images)))
        stream = overlap(slots, before, model, lambda _, record: Explanation.fit(record), threads)
        total = len(images) if isinstance(images, Sized) else None
        with contextlib.closing(stream), progress_bar(total, "images", explainer.progress) as bar:
            for slot, future in stream:
                error = future.exception()
                if error and errors == "raise":
                    error.add_note(f"While explaining image {slot.name}. errors='record' goes on.")
                    raise error
                bar.update()
                yield Outcome(slot.index, slot.name, None if error else future.result(), error)

    return outcomes()


def _fetchers(images: Any) -> Iterable[Callable[[], Any]]:
    """Return a function for each entry, so that a dataset is read off the model's thread."""
    indexed = isinstance(images, Dataset) or not isinstance(images, Iterable)
    if isinstance(images, IterableDataset) or not (indexed and isinstance(images, Sized)):
        return map(_taken_now, images)
    lock = threading.Lock()  # datasets are written for processes, and may share a file handle

    def fetch(index: int) -> Any:
        with lock:
            return _snapshot(images[index])  # type: ignore[index]

    return (functools.partial(fetch, index) for index in range(len(images)))


def _taken_now(entry: Any) -> Callable[[], Any]:
    """Return a function that gives the entry as it is now, or raises what kept it from loading."""
    taken: Future[Any] = Future()
    try:
        taken.set_result(_snapshot(entry))
    except Exception as error:
        taken.set_exception(error)
    return taken.result


def _snapshot(entry: Any) -> Any:
    """Copy an entry's pixels: its source may reuse the buffer, or close the file, for the next."""
    if isinstance(entry, Mapping):
        return {name: _snapshot(value) for name, value in entry.items()}
    if isinstance(entry, tuple | list):
        return [*map(_snapshot, entry[:2]), *entry[2:]]
    if isinstance(entry, Tensor):
        return entry.detach().clone()
    return entry.copy() if isinstance(entry, np.ndarray | Image.Image) else entry


def _unpack(slot: _Slot, use_labels: bool) -> Any:
    """Return a slot's image, and fill in the name and the target that come with it."""
    image, label = slot.fetch(), None
    if isinstance(image, Mapping):
        if "image" not in image:
            raise ValueError(f"An entry has the keys {list(image)}. Name its image 'image'.")
        image, label = image["image"], image.get("label")
    elif isinstance(image, tuple | list) and len(image) > 1:
        image, label = image[:2]
    if isinstance(image, Item):
        slot.name, slot.relative = image.name, image.relative
        slot.target = image.target or slot.target
        if image.error:
            raise ValueError(image.error)
        label, image = image.target, image.path
    elif isinstance(image, str | os.PathLike):
        slot.name, slot.relative = os.fspath(image), Path(image).name
    if use_labels:
        if label is None:
            raise ValueError("use_labels is set but an image has none. Give (image, label) pairs.")
        slot.target = label
    return image
