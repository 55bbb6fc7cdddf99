"""One process's part of `baylime explain`, from its plan to its summary."""

import contextlib
import errno
import functools
import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..base import defaults
from ..base.files import first_free
from ..base.progress import progress_bar
from ..explainer import BayLime
from ..results.explanation import load
from ..views.tables import printable
from .asking import KINDS
from .folder import Folder, Note, mistake_of
from .identity import (
    behaves_otherwise,
    claim,
    differences,
    identity_of,
    option_words,
    preprocessing_of,
    recorded,
)
from .pipeline import default_workers
from .ranks import Rank, under_torchrun
from .resume import Work, find_photos, sort_out, unfinished
from .saving import compiling_pays, drawing, explain_into
from .sources import FIGURE_SUFFIX, Item, Skipped
from .truths import with_true_classes

FEW = 20  # so many images are drawn and printed one by one
_HOPELESS = 10  # if so many fail alike before any succeeds, the fault is not in the images
_LOG_SECONDS = 60


@dataclass(frozen=True)
class Request:
    """What the command line asks for.

    Attributes:
        items: The images of all processes.
        skipped: What else was found.
        arguments: The paths, as they were typed.
        options: The options that commands share, by name.
        out: The folder; None for the first of out, out-2… that suits the settings.
        figures: Whether to draw them; None for a few images only.
        workers: Threads on each side of the model; None to choose.
    """

    items: Sequence[Item]
    skipped: Skipped
    arguments: Sequence[str]
    options: Mapping[str, Any]
    out: Path | None
    figures: bool | None
    workers: int | None


def audit(request: Request, explainer: BayLime, rank: Rank, echo: Callable[[str], object]) -> str:
    """Explain this process's share of the images. Return what failed, in one line, if any did."""
    prefix = f"[{rank.index + 1}/{rank.size}] " if rank.size > 1 else ""

    def say(*lines: str) -> None:
        echo("\n".join(prefix + printable(line) for line in lines))

    few, target = len(request.items) <= FEW, request.options["target"]
    labelled: list[str] = []
    if request.options["true_labels"] is not False:
        items, labelled = with_true_classes(request.items, explainer.model)
        request = replace(request, items=items)
    folder, identity, photos = _open(request, explainer, rank, say)
    litter = folder.partial_files()
    with _resumable(folder):
        work = sort_out(folder, request.items, photos, target, rank)
    say(
        _plan(request, work, rank, identity["compile"], folder), *labelled, *_remarks(request, work)
    )
    for line in preprocessing_of(explainer, [(item.name, item.path) for item in work.todo[:3]]):
        say(line)
    progress = explainer.progress if few else False  # the bar then counts images, not masks
    explainer = replace(explainer, compile=identity["compile"], progress=progress)

    @functools.cache
    def begin() -> None:
        claim(folder, identity)
        _note_command(folder, request, identity, work.besides, finished=False)

    workers = request.workers or default_workers()
    figures = few if request.figures is None else request.figures
    stream = explain_into(folder, explainer, work.todo, request.options, workers, begin)
    failures: list[tuple[Item, str]] = []
    explained = 0
    with (
        _resumable(folder),
        drawing(workers if figures and not few else 0) as draw,
        _progress(len(work.todo), False if few else request.options["progress"], say) as advance,
        contextlib.closing(stream),
    ):
        for at, (item, end) in enumerate(itertools.chain(stream, work.done)):
            if isinstance(end, str):
                failures.append((item, end))
                if not explained and not work.done and _hopeless(failures):
                    break
            else:
                explained += at < len(work.todo)
                if figures:
                    draw(end)
                if few:
                    say("", *_describe(item, end, figures))
            advance(at < len(work.todo))
        _tidy(litter)
        left = len(work.todo) - explained - len(failures)
        elsewhere = unfinished(folder, work.others, target) if work.others else 0
        if explained or work.done:
            begin()
            _note_command(folder, request, identity, work.besides, not left and not elsewhere)
    if not few and not left:
        say(
            f"Explained {_count(explained, 'image')}; {len(work.done):,} finished earlier; "
            f"{len(failures):,} failed. Review them with: baylime report {folder.path}"
        )
    if elsewhere and not under_torchrun():
        say(
            f"The audit is incomplete: this is process {rank.index + 1} of {rank.size}, and "
            f"{_count(elsewhere, 'image')} of the others' shares had no result when it ended. If "
            "they are not running, as in an interactive Slurm shell, finish it by giving the same "
            "command after srun, or alone after RANK=0 WORLD_SIZE=1."
        )
    return prefix + _complaint(failures, work, left, folder) if failures else ""


def _open(
    request: Request, explainer: BayLime, rank: Rank, say: Callable[[str], object]
) -> tuple[Folder, dict[str, Any], dict[Note, Path]]:
    """Return the folder, the run's identity and its results' images. Settle whether to compile."""
    identity, first = identity_of(explainer, request.options), request.out or Path("out")
    photos_of = functools.cache(lambda path: find_photos(Folder(path), request.items))

    @functools.cache
    def clashes(path: Path) -> list[str]:
        folder = Folder(path)
        return differences(folder, identity) or behaves_otherwise(
            folder, photos_of(path), explainer
        )

    folder = Folder(first_free(first, clashes))
    if folder.path != first:
        clash = f"{first} holds results made with {', '.join(clashes(first))}"
        if request.out:
            raise ValueError(
                f"{clash}. Give a folder of its own, as in --out {folder.path}, or go back to "
                "those settings to resume."
            )
        say(f"{clash}, so these go to {folder.path}.")
    if identity["compile"] is None:
        share = math.ceil(len(request.items) / rank.size)  # of the whole, so that all ranks agree
        pays = compiling_pays(explainer, share, request.options["samples"] or defaults.SAMPLES)
        identity["compile"] = next((earlier["compile"] for earlier in recorded(folder)), pays)
    return folder, identity, photos_of(folder.path)


def _note_command(
    folder: Folder, request: Request, identity: Mapping[str, Any], besides: int, finished: bool
) -> None:
    """Record the command for the report, in place of its record from before any move."""
    here, target = str(Path.cwd()), request.options["target"]
    name = repr([here, request.arguments, target])
    options = {**request.options, "compile": identity["compile"]}
    command = {"folder": here, "arguments": request.arguments, "options": options, "name": name}
    progress = {"images": len(request.items), "besides": besides, "finished": finished}
    folder.write("command", name, command | progress | {"identity": identity})
    for other in folder.commands():
        same = (other["arguments"], other["options"].get("target")) == (request.arguments, target)
        replaced = other["folder"] == here or not os.path.isdir(other["folder"])
        if same and replaced and other["name"] != name:
            folder.remove("command", other["name"])


def _remarks(request: Request, work: Work) -> Iterator[str]:
    for file, columns in request.skipped.columns.items():
        if columns:
            yield f"Not used in {file}: the column{'s' * (len(columns) > 1)} {', '.join(columns)}."
    if work.gone:
        yield (
            f"The images of {_count(work.gone, 'earlier result')} have gone or changed. Those "
            "results are kept, but only baylime report --all shows them."
        )


def _plan(request: Request, work: Work, rank: Rank, compiled: bool, folder: Folder) -> str:
    samples, target = request.options["samples"], request.options["target"]
    listed = sum(item.target is not None for item in request.items)
    images = len({item.name for item in request.items})
    parts = [
        (True, _count(images, "image")),
        (images < len(request.items), f"{len(request.items):,} targets in all"),
        (request.skipped.files, f"{_count(len(request.skipped.files), 'other file')} skipped"),
        (rank.size > 1, f"{len(work.todo) + len(work.done):,} for this process"),
        (work.done, f"{len(work.done):,} already finished"),
        (work.changed, f"{work.changed:,} changed since they were explained and to be redone"),
    ]
    found = ", ".join(text for shown, text in parts if shown)
    if not work.todo:
        return f"{found}. Nothing is left to do in {folder.path}."
    classes = "the predicted class" if target is None else f"the class {target}"
    if kind := next((k for k in KINDS if request.options.get(k)), None):
        classes = "the target that " + " ".join(option_words(kind, request.options[kind])) + " sets"
    elif listed:
        classes = "the listed classes" + f" or else {classes}" * (listed < len(request.items))
    counts = [samples] if samples else [defaults.SAMPLES_WITH_CELLS, defaults.SAMPLES]
    each, total = (" or ".join(f"{n * c:,}" for c in counts) for n in (1, len(work.todo)))
    return (
        f"{found}. Explaining {classes} for {len(work.todo):,} at {each} samples: about "
        f"{total} model calls{', compiled' * compiled}, into {folder.path}."
    )


def _describe(item: Item, result: Path, figure: bool) -> list[str]:
    explanation = load(result)
    drawn = [f"Figure: {result.with_suffix(FIGURE_SUFFIX)}"] * figure
    title = f"{item.name} (seed {explanation.settings.seed})"
    if mistake_of(explanation) and explanation.predicted_class and explanation.true_class:
        title += f": {explanation.true_class.name}, mistaken for {explanation.predicted_class.name}"
    return [title, *str(explanation).splitlines(), f"Saved:  {result}", *drawn]


def _hopeless(failures: Sequence[tuple[Item, str]]) -> bool:
    latest = failures[-_HOPELESS:]
    return sum(not item.target and cause == latest[0][1] for item, cause in latest) == _HOPELESS


def _complaint(failures: Sequence[tuple[Item, str]], work: Work, left: int, folder: Folder) -> str:
    cause, alike = Counter(cause for _, cause in failures).most_common(1)[0]
    total = len(work.todo) + len(work.done)
    if left:
        return printable(f"Stopped, as the first {len(failures)} images all failed. {cause}")
    if alike == total:
        return printable(cause)
    name = next(item.name for item, own in failures if own == cause)
    more = f" baylime report {folder.path} lists them all." * (len(failures) > 1)
    which = "" if name in cause else f"{name}: "
    return printable(f"{len(failures):,} of {total:,} images failed. {which}{cause}{more}")


def _tidy(litter: Sequence[Path]) -> None:
    """Remove what a killed run left half written."""
    if litter:
        time.sleep(2)  # any that another process was writing has its own name by now
    for file in litter:
        file.unlink(missing_ok=True)


@contextlib.contextmanager
def _resumable(folder: Folder) -> Iterator[None]:
    """Say, of an interruption or a failure to write, how to go on."""
    advice = f"Finished images are kept in {folder.path}, and the same command resumes."
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(advice) from None
    except OSError as error:
        if not error.strerror or isinstance(error, BrokenPipeError):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "Free some space." if full else "Make it writable, or give another --out."
        raise OSError(f"Cannot write {error.filename}: {error.strerror}. {fix} {advice}") from error


@contextlib.contextmanager
def _progress(
    total: int, show: bool | None, say: Callable[[str], object]
) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts images: on a bar, or in a log by a line each minute."""
    start = logged = time.monotonic()
    done = 0
    with progress_bar(total, "images", show) as bar:

        def advance(count: int) -> None:
            nonlocal done, logged
            done += count
            bar.update(count)
            now = time.monotonic()
            if show is None and bar.disable and count and now - logged >= _LOG_SECONDS:
                logged, left = now, (now - start) * (total - done) / done
                say(f"{done:,} of {total:,} images, {tqdm.format_interval(left)} left")

        yield advance


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
