"""Explaining any number of images from Python."""

import bisect
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset
from torchvision.datasets import DatasetFolder

from ..base import limits
from ..base.progress import progress_bar
from ..explainer import BayLime, Target, as_explainer
from ..games.targets import Mistake
from ..image.segments import SegmentsLike
from ..results.explanation import Explanation
from ..results.record import Record
from .pipeline import default_workers, overlap
from .sources import Item, find_images, image_seed
from .truths import Truths


@dataclass(frozen=True, eq=False)
class Outcome:
    """What became of one image: an `explanation`, or the `error` that prevented it.

    Attributes:
        index: Its position among the images.
        name: A file's name, or else the position as text.
        contrast: For a misclassified image, why the predicted class and not the true one.
    """

    index: int
    name: str
    explanation: Explanation | None = None
    error: BaseException | None = None
    contrast: Explanation | None = None


@dataclass
class _Slot:
    index: int
    fetch: Callable[[], Any]
    name: str
    relative: str
    target: Any
    classes: tuple[str, ...] | None  # what its dataset's labels mean
    label: Any = None  # as a dataset gives it, or the item of a file


def explain_many(
    explainer: BayLime,
    images: Any,
    *,
    target: Target = None,
    use_labels: bool = False,
    segments: SegmentsLike = None,
    n_samples: int | None = None,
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
        use_labels: Explain each image's label. With or without this, it is the true class.
        segments: As in `explain`.
        n_samples: Masks per image, by default as in `explain`.
        seed: Each image's seed comes from this and from its relative path or else its position.
        preprocessed: The images are already the model's input.
        errors: "raise" at the first bad image, or "record" its error and go on.
        workers: Threads on each side of the model. By default one a core, up to 8.
    """
    explainer = as_explainer(explainer)
    limits.one_of("errors", errors, ("raise", "record"))
    if n_samples is not None:
        limits.check_samples(n_samples)
    limits.check_seed(seed)
    threads = default_workers() if workers is None else workers
    limits.whole_number("workers", threads, 1, 256)
    if isinstance(images, str | os.PathLike):
        images = find_images([images])
    if isinstance(images, Mapping) or hasattr(images, "columns"):
        raise ValueError("images is a mapping or a table. Give its values, or one column.")

    truths = functools.cache(Truths)
    named: dict[int, tuple[str, ...] | None] = {}  # the classes of each dataset

    def slot_at(index: int, fetch: Callable[[], Any]) -> _Slot:
        source, at = _source(images, index)
        if id(source) not in named:
            named[id(source)] = _class_names(source)
        names = _paths(source, at) or (str(index), str(index))
        return _Slot(index, fetch, *names, target, named[id(source)])

    def before(slot: _Slot) -> Any:
        image = _unpack(slot, use_labels)
        return explainer.prepare(image, segments=segments, preprocessed=preprocessed)

    def model(slot: _Slot, image: Any) -> list[Record]:
        def truth(names: Sequence[str]) -> int | None:
            found = truths(tuple(names)).of_entry(slot.label, slot.classes)
            return found.number if found else None

        target, labels = slot.target, explainer.model.labels
        if use_labels and slot.classes and labels and (true := truth(labels)) is not None:
            target = true
        mistake = [] if slot.label is None else [Mistake(truth)]
        own_seed = image_seed(seed, slot.relative)
        return explainer.record(image, [target, *mistake], n_samples, own_seed)

    def after(slot: _Slot, records: list[Record]) -> Outcome:
        explanation, *contrast = map(Explanation.fit, records)
        return Outcome(slot.index, slot.name, explanation, None, *contrast)

    def outcomes() -> Iterator[Outcome]:
        slots = itertools.starmap(slot_at, enumerate(_fetchers(images)))
        stream = overlap(slots, before, model, after, threads)
        total = len(images) if isinstance(images, Sized) else None
        with contextlib.closing(stream), progress_bar(total, "images", explainer.progress) as bar:
            for slot, future in stream:
                error = future.exception()
                if error and errors == "raise":
                    error.add_note(f"While explaining image {slot.name}. errors='record' goes on.")
                    raise error
                bar.update()
                yield Outcome(slot.index, slot.name, error=error) if error else future.result()

    return outcomes()


def _class_names(images: Any) -> tuple[str, ...] | None:
    """Return what a dataset's labels mean, as torchvision or Hugging Face keep it."""
    features = getattr(images, "features", None)
    described = features.get("label") if isinstance(features, Mapping) else None
    names = getattr(images, "classes", None) or getattr(described, "names", None)
    return names and tuple(
        n if isinstance(n, str) else ", ".join(map(str, np.ravel(n))) for n in names
    )


def _source(images: Any, index: int) -> tuple[Any, int]:
    """Return an entry's own dataset, through subsets and joins, and its index there."""
    if isinstance(images, Subset):
        return _source(images.dataset, int(images.indices[index]) % len(images.dataset))  # type: ignore[arg-type]
    if isinstance(images, ConcatDataset):
        part = bisect.bisect_right(images.cumulative_sizes, index)
        return _source(images.datasets[part], index - [0, *images.cumulative_sizes][part])
    return images, index


def _paths(images: Any, index: int) -> tuple[str, str] | None:
    """Return the path of an ImageFolder's entry, and that path below its root."""
    if not isinstance(images, DatasetFolder):
        return None
    path = os.fspath(images.samples[index][0])
    return path, Path(os.path.relpath(path, images.root)).as_posix()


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
    slot.label = label
    if isinstance(image, Item):
        slot.label = image
        slot.name, slot.relative = image.name, image.relative
        slot.target = image.target or slot.target
        if image.error:
            raise ValueError(image.error)
        label, image = image.target or image.label, image.path
    elif isinstance(image, str | os.PathLike):
        slot.name, slot.relative = os.fspath(image), Path(image).name
    if use_labels:
        if label is None:
            raise ValueError("use_labels is set but an image has none. Give (image, label) pairs.")
        slot.target = label
    return image
