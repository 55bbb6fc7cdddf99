"""A static site and a CSV summary of a folder of explanations."""

import math
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..audit.folder import Folder, key, stamp_of
from ..audit.pipeline import default_workers, helpers
from ..audit.resume import option_words
from ..audit.sources import SITE_MARK
from ..base.files import PathLike, write_atomically
from ..base.progress import progress_bar
from ..views.pages import render, write_page
from ..views.tables import csv_text, printable
from .cards import Card, make_card

MAX_RESULTS = 200_000  # a page of about 60 MB
_WORTH_PROCESSES = 1000  # pictures
_MUST_AGREE = ("model", "weights_digest", "output", "fill", "kernel_width", "estimator")
_COLUMNS = (
    *("name", "target", "class", "confidence", "fit", "certainty", "reliability"),
    *("top_segment", "top_weight", "top_low", "top_high", "segments", "model_calls", "seed"),
    *("file", "error"),
)


@dataclass(frozen=True)
class Report:
    """Where a report's page and table are, and how many images it covers."""

    page: Path
    table: Path
    explained: int
    failed: int
    missing: int = 0


def write_report(
    results: PathLike,
    out: PathLike | None = None,
    *,
    progress: bool | None = None,
    processes: bool = False,
) -> Report:
    """Write `index.html`, `summary.csv` and their pictures. Pictures that are up to date stay.

    Args:
        results: A folder of `.baylime` files, from `baylime explain` or from `save`.
        out: The site's folder; by default `report` inside `results`.
        progress: As in `BayLime`.
        processes: Draw many pictures in worker processes. A script then needs the usual
            `if __name__ == "__main__"` guard.
    """
    folder = Folder(Path(results).expanduser())
    site = folder.path / "report" if out is None else Path(out).expanduser()
    report = Report(site / "index.html", site / "summary.csv", 0, 0)
    names = _results_in(folder)
    failures = {note.name: note.error for note in folder.notes("failure")}
    if not names and not failures:
        raise ValueError(f"{results} holds no .baylime file. Give the --out of baylime explain.")
    shelf = site / "pictures"
    for file in () if (shelf / SITE_MARK).exists() else (report.page, report.table, shelf):
        if file.exists() and not (file.is_dir() and not any(file.iterdir())):
            raise ValueError(f"{file} exists and is no report's. Give another --out.")
    write_atomically(shelf / SITE_MARK, b"")

    pictures = {file: shelf / f"{key(name + stamp_of(file))}.jpg" for file, name in names.items()}
    old = set(shelf.glob(f"{'[0-9a-f]' * len(key(''))}.jpg"))
    workers = default_workers()
    processes = processes and workers > 1 and len(pictures) >= _WORTH_PROCESSES
    cards: dict[Path, Card] = {}
    known: dict[object, Any] = {}  # one copy of the settings, not one for each image
    with helpers(workers, processes) as pool, progress_bar(len(names), "images", progress) as bar:
        made = pool.map(make_card, pictures, pictures.values(), chunksize=32)
        for file, card in zip(pictures, made, strict=True):
            if isinstance(card, str):
                failures[names[file]] = card
            else:
                cards[file] = replace(card, settings=known.setdefault(card.settings, card.settings))
                failures.pop(names[file], None)
            bar.update()

    failed = sorted((printable(name), printable(cause)) for name, cause in failures.items())
    rows = [_row(names[f], f.relative_to(folder.path), card) for f, card in cards.items()]
    rows += [[name, *[None] * (len(_COLUMNS) - 2), cause] for name, cause in failed]
    write_atomically(report.table, csv_text(_COLUMNS, rows).encode("utf-8-sig"))
    images = [_entry(names[file], pictures[file], card) for file, card in cards.items()]
    classes = sorted({(card.target, card.label) for card in cards.values()})
    data = {"images": images, "failures": failed}
    about = _about(folder, cards, failed)
    page = render("report.html", data=data, classes=len(classes), **about)
    write_page(report.page, page)
    for picture in old - set(pictures.values()):
        picture.unlink()
    return replace(report, explained=len(cards), failed=len(failed), missing=about["missing"])


def _results_in(folder: Folder) -> dict[Path, str]:
    """Return each `.baylime` file with the name of its image."""
    if not folder.path.is_dir():
        raise ValueError(f"{folder.path} is not a folder. Give the --out of baylime explain.")
    names = {}
    for parent, _, files in os.walk(folder.path):
        for file in (Path(parent, name) for name in files if name.endswith(".baylime")):
            if not file.name.startswith("._") and file.is_file():  # ._ is macOS's shadow of a file
                names[file] = file.relative_to(folder.path).as_posix().removesuffix(".baylime")
        if len(names) > MAX_RESULTS:
            raise ValueError(
                f"{folder.path} holds over {MAX_RESULTS:,} explanations, too many for one page. "
                "Report on its subfolders one by one."
            )
    return dict(sorted(names.items(), key=lambda pair: pair[1]))


def _row(name: str, file: Path, card: Card) -> list[object]:
    best = card.top[0]
    scores = card.confidence, card.fit, card.certainty, card.reliability
    return [
        *(name, card.target, card.label, *(_rounded(value, 6) for value in scores)),
        *(best.segment, *(_rounded(value, 6) for value in (best.weight, best.low, best.high))),
        *(card.segments, card.model_calls, card.seed, file.as_posix(), None),
    ]


def _entry(name: str, picture: Path, card: Card) -> list[object]:
    """Return an image's data for the page, in the order in which report.js unpacks it."""
    scores = card.confidence, card.fit, card.certainty, card.reliability
    top = [
        [w.segment, *(_rounded(value, 3) for value in (w.weight, w.low, w.high)), place]
        for w, place in zip(card.top, card.places, strict=True)
    ]
    return [
        *(printable(name), picture.stem, card.target, printable(card.label)),
        *(_rounded(value, 4) for value in scores),
        *(str(card.seed), top),
    ]


def _rounded(value: float, digits: int) -> float | None:
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None


def _about(folder: Folder, cards: Mapping[Path, Card], failed: list[Any]) -> dict[str, Any]:
    """Return how the results were made, and whether they are complete and of one kind."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for settings, count in Counter(card.settings for card in cards.values()).items():
        for name, value in sorted(settings):
            counts[name][value] += count
    commands, planned = [], 0
    for run in folder.read_all("run"):
        options = run["options"] | {"progress": None}
        words = [word for pair in options.items() for word in option_words(*pair)]
        for command in folder.read_all("command"):
            line = shlex.join(["baylime", "explain", *command["arguments"], *words])
            commands.append(f"cd {shlex.quote(command['folder'])}\n{line} --out NEW_FOLDER")
            planned = max(planned, command["images"])
    return {
        "title": printable(folder.path.resolve().name),
        "settings": counts,
        "mixed": [name for name in _MUST_AGREE if len(counts.get(name, ())) > 1],
        "commands": commands,
        "missing": max(0, planned - len(cards) - len(failed)),
    }
