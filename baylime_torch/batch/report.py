"""A static site and a CSV summary of a folder of explanations."""

import math
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..audit.folder import Folder, Note, key, stamp_of
from ..audit.identity import option_words
from ..audit.pipeline import default_workers, helpers
from ..audit.sources import NOTES, SITE_MARK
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
    outdated: int = 0


def write_report(
    results: PathLike,
    out: PathLike | None = None,
    *,
    progress: bool | None = None,
    processes: bool = False,
    outdated: bool = False,
) -> Report:
    """Write `index.html`, `summary.csv` and their pictures. Pictures that are up to date stay.

    Args:
        results: A folder of `.baylime` files, from `baylime explain` or from `save`.
        out: The site's folder; by default `report` inside `results`.
        progress: As in `BayLime`.
        processes: Draw many pictures in worker processes. A script then needs the usual
            `if __name__ == "__main__"` guard.
        outdated: Include the results of images that an audit found to have gone or changed.
    """
    folder = Folder(Path(results).expanduser())
    site = folder.path / "report" if out is None else Path(out).expanduser()
    report = Report(site / "index.html", site / "summary.csv", 0, 0)
    files, notes, failures = _contents(folder)
    hidden = set() if outdated else {file for file in files & notes.keys() if notes[file].outdated}
    names = {f: notes[f].name if f in notes else _stem(folder, f) for f in files - hidden}
    names = dict(sorted(names.items(), key=lambda pair: (pair[1], len(pair[0].name), pair[0])))
    if not files and not failures:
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
                failures.append((names[file], card))
            else:
                cards[file] = replace(card, settings=known.setdefault(card.settings, card.settings))
            bar.update()

    failed = sorted((printable(name), printable(cause)) for name, cause in failures)
    rows = [_row(names[f], f.relative_to(folder.real), card) for f, card in cards.items()]
    rows += [[name, *[None] * (len(_COLUMNS) - 2), cause] for name, cause in failed]
    write_atomically(report.table, csv_text(_COLUMNS, rows).encode("utf-8-sig"))
    images = [_entry(names[file], pictures[file], card) for file, card in cards.items()]
    classes = sorted({(card.target, card.label) for card in cards.values()})
    data = {"images": images, "failures": failed}
    ended = len(failures) - len(names) + len(cards)
    ended += sum(len(notes[file].asked) if file in notes else 1 for file in files)
    lost = sum(not note.outdated for file, note in notes.items() if file not in files)
    about = _about(folder, cards, ended, lost) | {"outdated": len(hidden)}
    page = render("report.html", data=data, classes=len(classes), **about)
    write_page(report.page, page)
    for picture in old - set(pictures.values()):
        picture.unlink()
    return Report(report.page, report.table, len(cards), len(failed), about["missing"], len(hidden))


def _contents(folder: Folder) -> tuple[set[Path], dict[Path, Note], list[tuple[str, str]]]:
    """Return the `.baylime` files, the notes on them by file, and each failure's name and cause.

    The folder may be an audit's, hold several audits, or be a part of one.
    """
    if not folder.path.is_dir():
        raise ValueError(f"{folder.path} is not a folder. Give the --out of baylime explain.")
    files: set[Path] = set()
    audits = [Folder(above) for above in folder.real.parents if os.path.isdir(above / NOTES)][:1]
    for parent, folders, names in os.walk(folder.real):
        if NOTES in folders:
            audits.append(Folder(Path(parent)))
            folders.remove(NOTES)
        named = (n for n in names if n.endswith(".baylime") and not n.startswith("._"))  # macOS's
        files.update(filter(os.path.isfile, (Path(parent, name) for name in named)))
        if len(files) > MAX_RESULTS:
            raise ValueError(
                f"{folder.path} holds over {MAX_RESULTS:,} explanations, too many for one page. "
                "Report on its subfolders one by one."
            )

    def within(kind: str) -> Iterator[tuple[Folder, Note]]:
        for audit in audits:
            for note in audit.notes(kind):
                if (path := audit.path / note.name).is_relative_to(folder.real):
                    yield audit, replace(note, name=path.relative_to(folder.real).as_posix())

    notes = {audit.result(note.stem): note for audit, note in within("image")}
    return files, notes, [(note.name, note.error) for _, note in within("failure")]


def _stem(folder: Folder, file: Path) -> str:
    return file.relative_to(folder.real).as_posix().removesuffix(".baylime")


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


def _about(folder: Folder, cards: Mapping[Path, Card], ended: int, lost: int) -> dict[str, Any]:
    """Return how the results were made, and whether they are complete and of one kind."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for settings, count in Counter(card.settings for card in cards.values()).items():
        for name, value in sorted(settings):
            counts[name][value] += count
    commands, planned = [], 0
    for command in folder.commands():
        options = command["options"] | {"progress": None}
        words = [word for pair in options.items() for word in option_words(*pair)]
        line = shlex.join(["baylime", "explain", *command["arguments"], *words])
        commands.append(f"cd {shlex.quote(command['folder'])}\n{line} --out NEW_FOLDER")
        if not command["finished"]:
            planned = max(planned, command["images"] + command["besides"])
    return {
        "title": printable(folder.path.resolve().name),
        "settings": counts,
        "mixed": [name for name in _MUST_AGREE if len(counts.get(name, ())) > 1],
        "commands": commands,
        "missing": max(lost, planned - ended),
    }
