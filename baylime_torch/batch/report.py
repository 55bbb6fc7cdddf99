"""A static site and CSV tables of a folder of explanations."""

import base64
import io
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..audit.folder import Folder
from ..audit.identity import option_words
from ..base.files import PathLike
from ..views.pages import render, write_page
from ..views.style import COLOURMAP
from ..views.tables import printable
from .cards import Card
from .contents import read_cards, survey
from .patterns import Pattern, by_class, patterns_in
from .site import (
    clear_shelf,
    described,
    explained,
    kind_of,
    open_shelf,
    rounded,
    settings_of,
    write_table,
)

_MUST_AGREE = ("model", "weights_digest", "output", "fill", "kernel_width", "estimator")
_SUMMARY = (
    *("name", "target", "class", "confidence", "fit", "certainty", "reliability"),
    *("top_segment", "top_weight", "top_low", "top_high", "segments", "model_calls", "seed"),
    *("file", "error", "true_class", "predicted_class", "correct", "contrast_file"),
)
_PATTERNS = (
    *("class", "rank", "name", "segments", "effect", "x", "y", "correct", "file", "target"),
    *("evidence", "share", "mean_effect", "low", "high", "place", "error_rate", "grouped_by"),
)


@dataclass(frozen=True)
class Report:
    """Where a report's page and table are, how many results it covers, and what it found."""

    page: Path
    table: Path
    explained: int
    failed: int
    missing: int = 0
    outdated: int = 0
    labelled: int = 0
    errors: int = 0
    patterns: Sequence[Pattern] = ()


def write_report(
    results: PathLike,
    out: PathLike | None = None,
    *,
    progress: bool | None = None,
    processes: bool = False,
    outdated: bool = False,
) -> Report:
    """Write `index.html`, `summary.csv`, `patterns.csv` and the pictures that are not there yet.

    Args:
        results: A folder of `.baylime` files, from `baylime explain` or from `save`.
        out: The site's folder; by default `report` inside `results`.
        progress: As in `BayLime`.
        processes: Draw many pictures in worker processes. A script then needs the usual
            `if __name__ == "__main__"` guard.
        outdated: Include the results of images that an audit found to have gone or changed.
    """
    contents = survey(results, outdated)
    site = contents.folder.path / "report" if out is None else Path(out).expanduser()
    page, summary, table = (site / name for name in ("index.html", "summary.csv", "patterns.csv"))
    shelf = open_shelf(site, (page, summary, table), "report")
    cards, failures = read_cards(contents, shelf, progress, processes)
    patterns = patterns_in(cards)

    rows = [_row(card) for card in cards] + [{"name": n, "error": e} for n, e in failures]
    write_table(summary, _SUMMARY, ([*map(row.get, _SUMMARY)] for row in rows))
    write_table(table, _PATTERNS, _pattern_rows(patterns))
    verdicts = list(
        {card.name: card.correct for card in cards if card.correct is not None}.values()
    )
    data = {
        "images": [_entry(card) for card in cards],
        "classes": _classes(cards, patterns),
        "failures": [[*map(printable, failure)] for failure in failures],
    }
    counts = {"missing": contents.missing, "outdated": contents.outdated}
    counts |= {"labelled": len(verdicts), "errors": verdicts.count(False)}
    about = _about(contents.folder, cards) | {"grouped_by": {p.grouped_by for p in patterns}}
    write_page(page, render("report.html", data=data, **counts, **about))
    clear_shelf(shelf, {c.picture for card in cards for c in (card, card.contrast) if c})
    return Report(page, summary, len(cards), len(failures), patterns=patterns, **counts)


def _row(card: Card) -> dict[str, object]:
    best = card.best
    return {name: getattr(card, name) for name in _SUMMARY if hasattr(card, name)} | {
        "target": card.subject.number if card.subject.number >= 0 else None,
        "class": card.label,
        **{f"top_{name}": getattr(best, name) for name in ("segment", "weight", "low", "high")},
        "true_class": card.true and card.true.name,
        "predicted_class": card.predicted and card.predicted.name,
        "contrast_file": card.contrast and card.contrast.file,
    }


def _pattern_rows(patterns: Sequence[Pattern]) -> Iterator[list[object]]:
    for p in patterns:
        shared = p.target, p.evidence, p.share, p.effect, p.low, p.high, p.place, p.error_rate
        for m in p.members:
            own = m.name, " ".join(map(str, m.segments)), m.effect, m.x, m.y, m.correct, m.file
            yield [p.label, p.rank, *own, *shared, p.grouped_by]


def _entry(card: Card) -> list[object]:
    """Return an image's values, in the order in which report.js unpacks them."""
    classes = (c and kind_of(c) for c in (card.subject, card.true, card.predicted))
    contrast = card.contrast and explained(card.contrast)
    return [printable(card.name), str(card.seed), *classes, explained(card), contrast]


def _classes(cards: Sequence[Card], patterns: Sequence[Pattern]) -> list[dict[str, object]]:
    """Return each class's mean heat map and patterns, whose members point into the cards."""
    position, found = {card.file: at for at, card in enumerate(cards)}, defaultdict(list)
    for pattern in patterns:
        members = [[position[member.file], *member.segments] for member in pattern.members]
        found[pattern.target, pattern.label].append(described(pattern) | {"members": members})
    classes = []
    for of, own in by_class(cards).items():
        heat = np.mean([card.evidence.heat for card in own], 0)
        limit, buffer = float(np.abs(heat).max()), io.BytesIO()
        colours = np.array(COLOURMAP(0.5 + 0.5 * heat / (limit or 1), bytes=True))[..., :3]
        Image.fromarray(colours).save(buffer, "PNG")
        classes.append(
            {
                "kind": kind_of(of),
                "images": len(own),
                "unit": "value" if own[0].output == "value" else "log_odds",
                "heat": base64.b64encode(buffer.getvalue()).decode(),
                "limit": rounded(limit),
                "patterns": found[of],
            }
        )
    return classes


def _about(folder: Folder, cards: Sequence[Card]) -> dict[str, Any]:
    """Return how the results were made, and whether they are of one kind."""
    counts = settings_of(cards)
    commands = []
    for command in folder.commands():
        options = command["options"] | {"progress": None, "out": "NEW_FOLDER"}
        words = [word for pair in options.items() for word in option_words(*pair)]
        paths = (
            f"./{a}" if a.startswith("-") and a != "--example" else a for a in command["arguments"]
        )
        line = shlex.join(["baylime", "explain", *paths, *words])
        commands.append(f"cd {shlex.quote(command['folder'])}\n{line}")
    return {
        "folder": printable(folder.real.name),
        "models": [*map(printable, counts.get("model", ()))],
        "settings": counts,
        "mixed": [name for name in _MUST_AGREE if len(counts.get(name, ())) > 1],
        "commands": commands,
    }
