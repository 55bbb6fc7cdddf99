"""What the report and the comparison share: a folder with a page, and the values in that page."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..audit.folder import key
from ..audit.sources import SITE_MARK
from ..base.files import write_atomically
from ..results.record import Class
from ..views.tables import csv_text, printable
from .cards import Card
from .patterns import Pattern


def open_shelf(site: Path, files: Iterable[Path], kind: str) -> Path:
    """Return a site's folder of pictures, unless writing `files` would replace someone's own."""
    shelf = site / "pictures"
    mark = shelf / SITE_MARK
    own = mark.exists() and (mark.read_text() or "report") == kind
    for file in () if own else (*files, shelf):
        if file.exists() and not (file.is_dir() and not any(file.iterdir())):
            raise ValueError(f"{file} exists and is no {kind}'s. Give another --out.")
    write_atomically(mark, kind.encode())
    return shelf


def clear_shelf(shelf: Path, kept: set[str]) -> None:
    """Remove the pictures that a page no longer shows."""
    for file in shelf.glob(f"{'[0-9a-f]' * len(key(''))}.j*"):
        if file.stem not in kept and file.suffix in (".jpg", ".js"):
            file.unlink()


def write_table(file: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV, with its numbers to six digits."""
    cells = ([rounded(c, 6) if isinstance(c, float) else c for c in row] for row in rows)
    write_atomically(file, csv_text(columns, cells).encode("utf-8-sig"))


def rounded(value: float, digits: int = 3) -> float | None:
    """Return a number to so many digits, and None for what JSON cannot hold."""
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None


def kind_of(of: Class) -> str:
    """Return a class as pages name it: with its index, as two classes may share a name."""
    return printable(of.name) + f" ({of.number})" * (of.number >= 0)


def settings_of(cards: Iterable[Card]) -> dict[str, Counter[str]]:
    """Return how many cards have each value of each setting."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for settings, count in Counter(card.settings for card in cards).items():
        for name, value in sorted(settings):
            counts[name][value] += count
    return dict(counts)


def explained(card: Card) -> list[object]:
    """Return one explanation's values, in the order in which cards.js unpacks them."""
    scores = card.confidence, card.fit, card.certainty
    return [
        *(card.picture, printable(card.label), card.output, card.painted, rounded(card.limit)),
        *(rounded(value, 4) for value in scores),
        [[w.segment, *map(rounded, (w.weight, w.low, w.high, effect))] for w, effect in card.top],
        rounded(card.strength),
    ]


def described(pattern: Pattern) -> dict[str, object]:
    """Return a pattern's values for a page, but for its members."""
    numbers = ("share", "evidence", "effect", "low", "high", "error_rate")
    return {name: rounded(getattr(pattern, name), 6) for name in numbers} | {
        "rank": pattern.rank,
        "images": len(pattern.members),
        "place": pattern.place,
        "points": [[round(100 * m.x), round(100 * m.y)] for m in pattern.members[:100]],
    }
