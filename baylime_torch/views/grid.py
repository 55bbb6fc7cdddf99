"""Whole figures of images' explanations: panels in rows, at fixed places in inches.

A layout engine would draw everything twice.
"""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes

from ..base import limits
from .figures import NotebookFigure
from .heat import each_prior, layer_of
from .pictures import cuts_of, scale_limit
from .plot import VIEWS, Look, draw_panel, draw_scale
from .values import Scene
from .wording import fit_line, headline, meaning, short, smallness

_GAP, _LINE, _TITLE, _FOOT = 0.14, 0.21, 0.3, 0.78  # inches
_BAR_LABELS = 0.7
_MOST_TOGETHER = 100

Panel = tuple[Scene, str, Look, str | None]  # with its view, and a title in place of its own


class _Sheet:
    """A figure on which things are placed in inches from the top left."""

    def __init__(self, width: float, height: float) -> None:
        self.figure = NotebookFigure(figsize=(width, height), dpi=120)
        self.figure.set_layout_engine("none")
        self.width, self.height = width, height

    def axes(self, x: float, y: float, width: float, height: float) -> Axes:
        across, down = self.width, self.height
        box = x / across, 1 - (y + height) / down, width / across, height / down
        return self.figure.add_axes(box)

    def text(self, x: float, y: float, text: str, **style: Any) -> None:
        place = x / self.width, 1 - y / self.height
        self.figure.text(*place, text, va="top", parse_math=False, **style)

    def row(self, x: float, y: float, panels: list[Panel], cut: tuple, size: tuple) -> None:
        for scene, view, look, title in panels:
            x += _BAR_LABELS * (view == "bars")
            draw_panel(self.axes(x, y, *size), scene, cut, view, look, title)
            x += size[0] + _GAP


def draw_one(
    scene: Scene, views: Sequence[str] | None, look: Look, title: str | None
) -> NotebookFigure:
    """Return a row of views under a heading. A volume gets a row for a slice along each axis."""
    finding, cuts = scene.finding, cuts_of(scene)
    if views is None:
        views = ["photo", *_other(scene), "weights", "bars"]
    panels = list(_panels(scene, views, look))
    size = _panel_size([scene.index[cuts[0]].shape], 3.2, views)
    width = _GAP + _row_width(panels, size)
    lines = [fit_line(finding), meaning(finding)] * (title is None) + [smallness(finding)]
    lines = [part for line in lines for part in textwrap.wrap(line, int(12.5 * width))]
    heading = textwrap.wrap(headline(finding) if title is None else title, int(8.5 * width))
    top = _GAP / 2 + _TITLE * len(heading) + _LINE * len(lines)
    height = _TITLE + size[1] + _foot([scene], views) + _LINE * (len(cuts) > 1)
    sheet = _Sheet(width, top + height * len(cuts))
    sheet.text(_GAP, 0.1, "\n".join(heading), size=13, weight="bold")
    sheet.text(_GAP, 0.1 + _TITLE * len(heading), "\n".join(lines), color="0.3", linespacing=1.4)
    for row, cut in enumerate(cuts):
        y = top + height * row
        if cut:
            sheet.text(_GAP, y + 0.05, f"Slice {cut[-1]} along axis {len(cut) - 1}", weight="bold")
        sheet.row(_GAP, y + _TITLE + _LINE * bool(cut), panels, cut, size)
    return sheet.figure


def draw_many(
    scenes: Sequence[Scene],
    views: Sequence[str] | None,
    look: Look,
    title: str | None,
    names: Sequence[str] | None,
    columns: int | None,
    shared: bool,
) -> NotebookFigure:
    """Return a grid with a named cell of views for each scene, perhaps on a `shared` scale."""
    count = limits.whole_number("The number of explanations", len(scenes), 1, _MOST_TOGETHER)
    if shared and len({scene.finding.unit for scene in scenes}) > 1:
        raise ValueError(
            "The explanations have different outputs. Refit them, or give shared=False."
        )
    if names is not None and (isinstance(names, str) or len(names) != count):
        raise ValueError(f"There are {count} explanations. Give a list of as many names.")
    largest = max(scenes, key=lambda scene: abs(scene.finding.ranked[0].weight))
    if shared:
        look = replace(look, limit=look.limit or scale_limit(largest.finding), scale=False)
    titled = views is not None and len(views) > 1
    cells = [
        list(_panels(s, ["weights", *_other(s)] if views is None else views, look, titled))
        for s in scenes
    ]
    views = views or ["weights"]
    cuts = [cuts_of(scene)[0] for scene in scenes]
    size = _panel_size(
        [s.index[cut].shape for s, cut in zip(scenes, cuts, strict=True)], 2.6, views
    )
    across = max(_row_width(panels, size) for panels in cells)
    if columns is None:
        columns = math.ceil(count / math.ceil(count / max(1, 14 // across)))
    columns = min(limits.whole_number("columns", columns, 1, _MOST_TOGETHER), count)
    rows = math.ceil(count / columns)

    above = _LINE * (1 + (names is not None) + titled)
    foot = (0.6 if "bars" in views else _GAP) if shared else _foot(scenes, views) + 0.05
    down = above + size[1] + foot
    top = 0.1 + (_TITLE + 0.05) * bool(title)
    scale = shared and bool({"weights", "change"} & set(views))
    sheet = _Sheet(_GAP + across * columns, top + down * rows + 0.65 * scale)
    sheet.text(_GAP, 0.1, title or "", size=13, weight="bold")
    letters = int(13 * across) - 2
    for at, (scene, panels, cut) in enumerate(zip(scenes, cells, cuts, strict=True)):
        x, y = _GAP + across * (at % columns), top + down * (at // columns)
        if names is not None:
            sheet.text(x, y, short(str(names[at]), int(0.85 * letters)), weight="bold")
        line = headline(scene.finding, letters)
        sheet.text(x, y + _LINE * (names is not None), line, size="small", color="0.2")
        sheet.row(x, y + above, panels, cut, size)
    if shared and (bars := [axes for axes in sheet.figure.axes if axes.containers]):
        ends = [end for axes in bars for end in axes.get_xlim()]
        for axes in bars:
            axes.set_xlim(min(ends), max(ends))
    if scale:
        axes = sheet.axes(sheet.width / 2 - 1.05, top + down * rows - 0.03, 2.1, 0.13)
        layer = replace(layer_of(largest, "weights", look.limit), sides=())  # they differ by cell
        draw_scale(axes, layer, look.colours)
    return sheet.figure


def _panels(scene: Scene, views: Sequence[str], look: Look, titled: bool = True) -> Iterator[Panel]:
    """Yield a panel for each view and each of the prior's maps.

    Where the weights are negligible, their log-odds refit follows them, and the bars are its own.
    """
    if isinstance(views, str) or not views:
        raise ValueError(f"views is {views!r}. Give a list, such as ['photo', 'weights'].")
    look, title = replace(look, numbers="bars" in views), None if titled else ""
    refit = scene.finding.log_odds and replace(scene, finding=scene.finding.log_odds)
    for view in views:
        limits.one_of("A view", view, VIEWS)
        if view == "prior":
            yield from ((one, view, look, title) for one in each_prior(scene))
        elif refit and view in ("weights", "top", "bars"):
            if view == "weights":
                yield scene, view, replace(look, numbers=False), title
            own = "The same samples in log-odds" if view == "weights" else title
            yield refit, view, replace(look, limit=None), own
        else:
            yield scene, view, look, title


def _other(scene: Scene) -> list[str]:
    return [] if scene.other is None else ["other"]


def _foot(scenes: Sequence[Scene], views: Sequence[str]) -> float:
    """Return the inches that the panels' own scales need under them."""
    if set(views) <= {"photo", "top", "other"}:
        return _GAP
    return _FOOT + 0.3 * any(scene.finding.sides for scene in scenes)


def _panel_size(shapes: list[tuple], side: float, views: Sequence[str]) -> tuple[float, float]:
    """Return the width and height of a box that suits pictures of these shapes."""
    ratios = [width / height for height, width in shapes]
    width = side * min(max(*ratios, 0.9), 1.4)
    return width, side if "bars" in views else min(side, max(width / min(ratios), 1))


def _row_width(panels: list[Panel], size: tuple[float, float]) -> float:
    return sum(size[0] + _GAP + _BAR_LABELS * (view == "bars") for _, view, _, _ in panels)
