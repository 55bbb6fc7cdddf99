"""Explaining image files into a folder, so that the work survives any interruption."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..base.errors import one_line
from ..explainer import BayLime
from ..results.explanation import Explanation, load
from ..results.record import Record
from .folder import Folder, Note, digest_of, stamp_of
from .pipeline import helpers, overlap
from .sources import FIGURE_SUFFIX, Item, image_seed

# Compiling takes 7 to 16 s on an H200, and saves ResNet-50 37 ms in 1,000 calls and ViT-B/16 8.
_GPU_CALLS = 1_000_000
# On a CPU it saves a few percent, so the run must be long: ResNet-18 for about an hour.
_CPU_CALLS_TIMES_PARAMETERS = 10**13


def compiling_pays(explainer: BayLime, images: int, n_samples: int) -> bool:
    """Whether to compile for so many images. It is never timed, so that all processes agree."""
    device, net = explainer.runs_on, explainer.model.net
    if not isinstance(net, torch.nn.Module):
        return False
    calls = images * n_samples
    if device.type == "cuda":
        return calls >= _GPU_CALLS
    return calls * sum(p.numel() for p in net.parameters()) >= _CPU_CALLS_TIMES_PARAMETERS


def explain_into(
    folder: Folder,
    explainer: BayLime,
    items: Sequence[Item],
    options: Mapping[str, Any],
    workers: int,
    claim: Callable[[], object],
) -> Generator[tuple[Item, str], None, None]:
    """Write each image's result or failure, and yield it with its error, which is empty if none.

    `claim` is called before a result is written. A failure to write raises an OSError.
    """

    def before(item: Item) -> Any:
        note = _note_on(item)  # first: if the file changes meanwhile, the next run will see it
        return note, explainer.prepare(item.path, segments=options["segments"])

    def model(item: Item, ready: Any) -> tuple[Note, Record]:
        seed, target = image_seed(options["seed"], item.relative), item.target or options["target"]
        return ready[0], explainer.record(ready[1], [target], options["samples"], seed)[0]

    def after(item: Item, recorded: tuple[Note, Record]) -> OSError | None:
        explanation = Explanation.fit(recorded[1])
        try:
            claim()
            folder.remove_result(item.name)
            folder.write_note(recorded[0])
            folder.forget_failure(item.name)
            explanation.save(folder.result(item.name))
        except OSError as error:  # no fault of this image, and the next would fare no better
            return error
        return None

    with contextlib.closing(overlap(items, before, model, after, workers)) as stream:
        for item, future in stream:
            cause = ""
            if error := future.exception():
                cause, note = one_line(error), _note_on(item)
                earlier = folder.note(item.name)
                if earlier and (earlier.digest, earlier.target) != (note.digest, note.target):
                    folder.remove_result(item.name)
                folder.write_note(replace(note, error=cause))
            elif unwritten := future.result():
                raise unwritten
            yield item, cause


def _note_on(item: Item) -> Note:
    note = Note(item.name, str(item.path), item.target)
    with contextlib.suppress(OSError):  # decoding it will name the cause
        if item.path.is_file():
            return replace(note, stamp=stamp_of(item.path), digest=digest_of(item.path))
    return note


@contextlib.contextmanager
def drawing(processes: int) -> Iterator[Callable[[Path], None]]:
    """Yield a function that has a result's figure drawn, if it is missing. Leaving waits for all.

    matplotlib holds the interpreter's lock, so many figures need `processes`; 0 means a thread.
    """
    queue: deque[Future[None]] = deque()
    with helpers(processes or 1, processes > 0) as pool:

        def draw(result: Path) -> None:
            if not result.with_suffix(FIGURE_SUFFIX).exists():
                queue.append(pool.submit(_draw, result))
            while queue and queue[0].done():
                queue.popleft().result()

        yield draw
        for future in queue:
            future.result()


def _draw(result: Path) -> None:
    load(result).plot(result.with_suffix(FIGURE_SUFFIX))
