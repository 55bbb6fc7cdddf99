"""One process's part of `baylime explain`, from its plan to its summary."""

import contextlib
import errno
import functools
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..base.files import first_free
from ..base.progress import progress_bar
from ..explainer import BayLime
from ..results.explanation import load
from ..views.tables import printable
from .folder import Folder
from .pipeline import default_workers
from .ranks import Rank
from .resume import Work, differences, identity_of, sort_out
from .saving import compiling_pays, drawing, explain_into
from .sources import FIGURE_SUFFIX, Item

FEW = 20  # so many images are drawn and printed one by one
_HOPELESS = 10  # if so many fail alike before any succeeds, the fault is not in the images
_LOG_SECONDS = 60


@dataclass(frozen=True)
class Request:
    """What the command line asks for.

    Attributes:
        items: The images of all processes.
        skipped: How many other files were found.
        arguments: The paths, as they were typed.
        options: The options that commands share, by name.
        out: The folder; None for the first of out, out-2… that suits the settings.
        figures: Whether to draw them; None for a few images only.
        workers: Threads on each side of the model; None to choose.
    """

    items: Sequence[Item]
    skipped: int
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

    options, few = request.options, len(request.items) <= FEW
    folder, run = _open(request, explainer, rank, say)
    litter = folder.partial_files()
    work = sort_out(folder, request.items[rank.index :: rank.size])
    say(_plan(request, work, rank, run["options"]["compile"], folder))
    progress = explainer.progress if few else False  # the bar then counts images, not masks
    explainer = replace(explainer, compile=run["options"]["compile"], progress=progress)

    @functools.cache
    def claim() -> None:
        folder.claim(run)
        command = {"folder": str(Path.cwd()), "arguments": request.arguments}
        folder.write("command", repr(command), command | {"images": len(request.items)})

    workers = request.workers or default_workers()
    figures = few if request.figures is None else request.figures
    stream = explain_into(folder, explainer, work.todo, options, workers, claim)
    failures: list[tuple[Item, str]] = []
    explained = 0
    with (
        _resumable(folder),
        drawing(workers if figures and not few else 0) as draw,
        _progress(len(work.todo), False if few else options["progress"], say) as advance,
        contextlib.closing(stream),
    ):
        if work.done and not work.todo:
            claim()  # the command may cover fewer images than it did
        for item, cause in itertools.chain(stream, ((item, None) for item in work.done)):
            if cause:
                failures.append((item, cause))
                if not explained and _hopeless(failures):
                    break
            else:
                explained += cause is not None
                result = folder.result(item.name)
                if figures:
                    draw(result)
                if few:
                    say("", *_describe(item, result, figures))
            advance(cause is not None)
        _tidy(folder, litter, rank)
    left = len(work.todo) - explained - len(failures)
    if not few and not left:
        say(
            f"Explained {_count(explained, 'image')}; {len(work.done):,} finished earlier; "
            f"{len(failures):,} failed. Review them with: baylime report {folder.path}"
        )
    return prefix + _complaint(failures, work, left, folder) if failures else ""


def _open(
    request: Request, explainer: BayLime, rank: Rank, say: Callable[[str], object]
) -> tuple[Folder, dict[str, Any]]:
    """Return the folder and what it records of the run, and settle whether to compile."""
    options = dict(request.options)
    identity = identity_of(explainer, options)
    first = request.out or Path("out")
    clashes = functools.cache(lambda path: differences(Folder(path), identity, explainer))
    folder = Folder(first_free(first, clashes))
    if folder.path != first:
        clash = f"{first} holds results made with {', '.join(clashes(first))}"
        if request.out:
            raise ValueError(
                f"{clash}. Give a folder of its own, as in --out {folder.path}, or go back to "
                "those settings to resume."
            )
        say(f"{clash}, so these go to {folder.path}.")
    if options["compile"] is None:
        share = math.ceil(len(request.items) / rank.size)  # of the whole, so that all ranks agree
        earlier = (run["identity"]["compile"] for run in folder.read_all("run"))
        options["compile"] = next(earlier, compiling_pays(explainer, share, options["samples"]))
    identity["compile"] = options["compile"]
    return folder, {"identity": identity, "options": options}


def _plan(request: Request, work: Work, rank: Rank, compiled: bool, folder: Folder) -> str:
    samples, target = request.options["samples"], request.options["target"]
    listed = sum(item.target is not None for item in request.items)
    parts = [
        (True, _count(len(request.items), "image")),
        (request.skipped, f"{_count(request.skipped, 'other file')} skipped"),
        (rank.size > 1, f"{len(work.todo) + len(work.done):,} for this process"),
        (work.done, f"{len(work.done):,} already finished"),
        (work.changed, f"{work.changed:,} changed since they were explained and to be redone"),
    ]
    found = ", ".join(text for shown, text in parts if shown)
    if not work.todo:
        return f"{found}. Nothing is left to do in {folder.path}."
    classes = "the predicted class" if target is None else f"the class {target}"
    if listed:
        classes = "the listed classes" + f" or else {classes}" * (listed < len(request.items))
    return (
        f"{found}. Explaining {classes} for {len(work.todo):,} at {samples:,} samples: about "
        f"{len(work.todo) * samples:,} model calls{', compiled' * compiled}, into {folder.path}."
    )


def _describe(item: Item, result: Path, figure: bool) -> list[str]:
    explanation = load(result)
    drawn = [f"Figure: {result.with_suffix(FIGURE_SUFFIX)}"] * figure
    title = f"{item.name} (seed {explanation.settings.seed})"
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


def _tidy(folder: Folder, litter: Sequence[Path], rank: Rank) -> None:
    """Remove what a killed run left half written, and failures of files that are gone."""
    if litter:
        time.sleep(2)  # any that another process was writing has its own name by now
    for file in litter:
        file.unlink(missing_ok=True)
    for note in folder.notes("failure") if rank.index == 0 else ():
        source = Path(note.source)
        if note.stamp and source.parent.exists() and not source.exists():
            folder.forget_failure(note.name)


@contextlib.contextmanager
def _resumable(folder: Folder) -> Iterator[None]:
    """Say, of an interruption or a failure to write, how to go on."""
    advice = f"Finished images are kept in {folder.path}, and the same command resumes."
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(advice) from None
    except OSError as error:
        if not error.strerror:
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
