"""A static site and CSV tables of what differs between two audits."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..audit.pipeline import default_workers, helpers
from ..base.files import PathLike
from ..base.progress import progress_bar
from ..results.explanation import load
from ..views.pages import render, write_page
from ..views.pictures import scale_limit
from ..views.tables import printable
from .cards import Card, draw, picture_name
from .changes import Change, Shift, change_of, distinct, paired, shares_on, shift_of
from .contents import read_cards, survey
from .patterns import Pattern, patterns_in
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

_SIDES = ("before", "after")
_CROPS = 4  # of a pattern
_MARKED = 5  # differing segments of an image
_MUST_AGREE = ("output", "fill", "kernel_width")
_CHANGES = (
    *("name", "true_class", "predicted_before", "predicted_after", "prediction_changed"),
    *("class_before", "class_after", "confidence_before", "confidence_after"),
    *("differs", "differing_segments", "largest_difference", "file_before", "file_after"),
)
_SHIFTS = ("found", "verdict", "images", "reclassified", "before", "after", "low", "high")


@dataclass(frozen=True, repr=False)
class Comparison:
    """Where a comparison's page is, and what it found.

    Attributes:
        page: Its `index.html`.
        changes: One for each image and class that both audits hold.
        patterns: How each pattern fares, the largest shift first.
        unpaired: How many results only the first audit holds, and how many only the second.
    """

    page: Path
    changes: Sequence[Change]
    patterns: Sequence[Shift]
    unpaired: tuple[int, int]

    def __repr__(self) -> str:
        images = {c.before.name: c for c in self.changes}.values()
        comparable = [c for c in self.changes if c.segments is not None]
        changed = sum(c.prediction_changed for c in images)
        differ = sum(bool(c.segments) for c in comparable)
        lines = [f"{changed:,} of {len(images):,} predictions changed."]
        if comparable:
            lines.append(
                f"{differ:,} of {len(comparable):,} explanations differ beyond their intervals."
            )
        for obstacle, count in Counter(c.obstacle for c in self.changes if c.obstacle).items():
            lines.append(f"{count:,} explanations could not be compared, because {obstacle}.")
        judged = [c for c in images if None not in (c.before.correct, c.after.correct)]
        if judged:
            errors = (sum(not getattr(c, side).correct for c in judged) for side in _SIDES)
            lines.append("Errors: {:,} before and {:,} after.".format(*errors))
        if any(self.unpaired):
            lines.append(
                "Left out: {:,} results only before, and {:,} only after.".format(*self.unpaired)
            )
        return "\n".join(lines)


def compare(
    before: PathLike, after: PathLike, out: PathLike | None = None, *, progress: bool | None = None
) -> Comparison:
    """Compare two audits of the same images, and write `index.html` and two tables.

    Args:
        before: A folder of `.baylime` files.
        after: Another, such as that of a model which was trained again.
        out: The site's folder; by default `comparison` inside `after`.
        progress: As in `BayLime`.
    """
    contents = survey(before), survey(after)
    cards = [read_cards(own, progress=progress)[0] for own in contents]
    if not (pairs := paired(*cards)):
        raise ValueError(f"{before} and {after} share no image. Audit the same images for both.")
    site = contents[1].folder.path / "comparison" if out is None else Path(out).expanduser()
    files = [site / name for name in ("index.html", "changes.csv", "pattern_changes.csv")]
    shelf = open_shelf(site, files, "comparison")
    old, new = map(patterns_in, cards)
    patterns = old, list(distinct(old, new, pairs))
    roots = [own.folder.real for own in contents]
    changes, shifts, crops = _inspect(roots, pairs, patterns, shelf, progress)
    made = Comparison(
        files[0], changes, shifts, (len(cards[0]) - len(pairs), len(cards[1]) - len(pairs))
    )

    write_table(files[1], _CHANGES, map(_row, changes))
    rows = ([s.pattern.label, s.pattern.rank, *(getattr(s, n) for n in _SHIFTS)] for s in shifts)
    write_table(files[2], ("class", "rank", *_SHIFTS), rows)
    shown = sorted(filter(_is_shown, changes), key=lambda change: -abs(change.largest))
    data = {
        "changes": [*map(_entry, shown)],
        "compared": sum(change.segments is not None for change in changes),
        "shifts": [_tile(shift, crops[id(shift.pattern)]) for shift in shifts],
    }
    settings = [settings_of(own) for own in cards]
    unlike = [name for name in _MUST_AGREE if len({*settings[0][name], *settings[1][name]}) > 1]
    names = [printable(str(own.folder.path)) for own in contents]
    totals = repr(made).splitlines()
    write_page(
        made.page, render("comparison.html", data=data, names=names, totals=totals, unlike=unlike)
    )
    kept = {card.picture for change in shown for card in (change.before, change.after)}
    clear_shelf(shelf, kept | {picture for own in crops.values() for picture, *_ in own})
    return made


def _inspect(
    roots: Sequence[Path],
    pairs: Sequence[tuple[Card, Card]],
    patterns: Sequence[Sequence[Pattern]],
    shelf: Path,
    progress: bool | None,
) -> tuple[list[Change], list[Shift], dict[int, list[tuple]]]:
    """Read each pair once. Return the changes, the shifts, and each pattern's crops by its id."""
    within = defaultdict(list)  # by side and file: each pattern, its segments, and whether to crop
    for side, own in enumerate(patterns):
        for pattern in own:
            for at, member in enumerate(pattern.members):
                within[side, member.file].append((pattern, member.segments, at < _CROPS))
    groups = [[within[side, card.file] for side, card in enumerate(pair)] for pair in pairs]

    def look(pair: tuple[Card, Card], groups: list[list[tuple]]) -> tuple[Change, list]:
        both = [load(root / card.file) for root, card in zip(roots, pair, strict=True)]
        change, cards, shares = change_of(pair, *both), [], []
        scenes = [explanation.scene() for explanation in both]
        limits = [scale_limit(scene.finding) for scene in scenes]
        for side, card in enumerate(pair):
            limit = max(limits) if pair[0].output == pair[1].output else limits[side]
            marked = [*(change.segments or ())[:_MARKED], *card.evidence.segments.tolist()]
            picture = picture_name(card.picture, side, limit, marked)
            if _is_shown(change) or any(cropped for *_, cropped in groups[side]):
                draw(scenes[side], marked, limit, shelf / picture)
            cards.append(replace(card, picture=picture, painted=card.output, limit=limit))
            segments = [own for _, own, _ in groups[side]]
            same_class = pair[0].subject == pair[1].subject
            shares.append(shares_on(segments, both[side], both[1 - side]) if same_class else None)
        return replace(change, before=cards[0], after=cards[1]), shares

    changes = []
    measured: dict[int, list] = defaultdict(list)
    crops: dict[int, list] = defaultdict(list)
    reclassified: Counter[int] = Counter()
    with helpers(default_workers()) as pool, progress_bar(len(pairs), "images", progress) as bar:
        for (change, shares), held in zip(pool.map(look, pairs, groups), groups, strict=True):
            changes.append(change)
            for side, card in enumerate((change.before, change.after)):
                for at, (pattern, segments, cropped) in enumerate(held[side]):
                    measured[id(pattern)] += [shares[side][at]] if shares[side] else []
                    crops[id(pattern)] += [(card.picture, segments, printable(card.name))] * cropped
                    reclassified[id(pattern)] += change.prediction_changed
            bar.update()
    shifts = [
        shift_of(pattern, found, measured[id(pattern)], reclassified[id(pattern)])
        for found, own in zip(_SIDES, patterns, strict=True)
        for pattern in own
    ]
    return changes, sorted(shifts, key=lambda shift: -shift.size), crops


def _is_shown(change: Change) -> bool:
    return change.prediction_changed or bool(change.segments)


def _row(change: Change) -> list[object]:
    old, new, segments = change.before, change.after, change.segments
    classes = (c and c.name for c in (new.true or old.true, old.predicted, new.predicted))
    differences: list[object] = [None] * 3
    if segments is not None:
        differences = [bool(segments), " ".join(map(str, segments)), change.largest]
    compared = old.label, new.label, old.confidence, new.confidence
    return [
        old.name,
        *classes,
        change.prediction_changed,
        *compared,
        *differences,
        old.file,
        new.file,
    ]


def _entry(change: Change) -> list[object]:
    """Return an image's values, in the order in which comparison.js unpacks them."""
    old, new = change.before, change.after
    classes = (c and kind_of(c) for c in (new.true or old.true, old.predicted, new.predicted))
    marked = (change.segments or ())[:_MARKED]
    sides = explained(old), explained(new)
    return [
        printable(old.name),
        *classes,
        change.prediction_changed,
        marked,
        rounded(change.largest),
        *sides,
    ]


def _tile(shift: Shift, crops: list[tuple]) -> dict[str, object]:
    values = {name: getattr(shift, name) for name in _SHIFTS}
    values |= {name: rounded(v, 6) for name, v in values.items() if isinstance(v, float)}
    return values | {
        "label": printable(shift.pattern.label),
        "pattern": described(shift.pattern),
        "crops": crops,
    }
