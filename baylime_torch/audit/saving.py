"""Explaining image files into a folder, so that the work survives any interruption."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..base.errors import one_line
from ..explainer import BayLime
from ..games.targets import Mistake
from ..image.masked import MaskedImage
from ..models.classifier import find_target
from ..results.explanation import Explanation, load
from ..results.record import Record
from .asking import target_of
from .folder import Folder, Note
from .pipeline import helpers, overlap
from .sources import FIGURE_SUFFIX, Item, image_seed

# Compiling takes 7 to 16 s on an H200, and saves ResNet-50 37 ms in 1,000 calls and ViT-B/16 8.
_GPU_CALLS = 1_000_000
# On a CPU it saves a few percent, so the run must be long: ResNet-18 for about an hour.
_CPU_CALLS_TIMES_PARAMETERS = 10**13

# An item's note, with its record and any contrast, or else with why it failed.
_Recorded = tuple[Note, list[Record] | str]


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
) -> Generator[tuple[Item, Path | str], None, None]:
    """Write each item's result or failure, and yield it with the result's path or the cause.

    `claim` is called before a result is written. A failure to write raises an OSError.
    """

    def before(group: list[Item]) -> tuple[Note, MaskedImage]:
        item = group[0]
        if item.error:
            raise ValueError(item.error)
        note = folder.note_on(item.name, item.path)  # first: the next run sees any later change
        return note, explainer.prepare(
            item.path, segments=options["segments"], region=options["region"]
        )

    def model(group: list[Item], ready: tuple[Note, MaskedImage]) -> list[_Recorded]:
        seed, recorded = image_seed(options["seed"], group[0].relative), []
        # A label outlasts a command that does not repeat it.
        known = group[0].true_class or (folder.note(group[0].name) or ready[0]).true_class
        mistake = [Mistake(functools.partial(find_target, known.number))] if known else []
        for target in (item.target or options["target"] for item in group):
            records: list[Record] | str
            try:
                asked = [target_of(options, target), *mistake]
                records = explainer.record(ready[1], asked, options["samples"], seed)
            except ValueError as error:  # such as an unknown class; the image's others may be good
                records = one_line(error)
            recorded.append((replace(ready[0], asked=(target,)), records))
        return recorded

    def after(_: object, recorded: list[_Recorded]) -> list[Path | str] | OSError:
        try:
            return [write(*pair) for pair in recorded]
        except OSError as error:  # no fault of this image, and the next would fare no better
            return error

    def write(note: Note, records: list[Record] | str) -> Path | str:
        if isinstance(records, str):
            folder.write_note(note.failed(records))
            return records
        asked, *contrasts = map(Explanation.fit, records)
        claim()
        for contrast in contrasts:
            folder.save(replace(note, asked=()), contrast)
        result = folder.save(note, asked)
        folder.forget(note.failed("no longer"))
        return result

    groups = (list(group) for _, group in itertools.groupby(items, lambda item: item.name))
    with contextlib.closing(overlap(groups, before, model, after, workers)) as stream:
        for group, future in stream:
            if error := future.exception():
                note = folder.note_on(group[0].name, group[0].path)
                notes = (replace(note, asked=(i.target or options["target"],)) for i in group)
                ends = after(group, [(note, one_line(error)) for note in notes])
            else:
                ends = future.result()
            if isinstance(ends, OSError):
                raise ends
            yield from zip(group, ends, strict=True)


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
