"""The figure of an image's explanation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from ..base import limits
from .figures import NotebookFigure
from .pictures import cuts_of, deepest_point, scaled
from .style import COLOURMAP, draw_bars, legend_handles
from .values import Scene
from .wording import UNITS, fit_line, headline, top_names

_WIDTH, _ROW_HEIGHT = 12.0, 4.4  # inches
_SHOWN_PIXELS = 330  # along the longer side of a panel
_MAX_ROWS = 32


def draw(scenes: Sequence[Scene], top: int = 8, limit: float | None = None) -> NotebookFigure:
    """Return a row for each scene, on one scale. A volume gets one for a slice along each axis."""
    limits.whole_number("The number of explanations", len(scenes), 1, _MAX_ROWS)
    if len({scene.finding.output for scene in scenes}) > 1:
        raise ValueError("The explanations have different outputs. Refit them with one output.")
    limits.whole_number("top", top, 1, 30)
    if limit is not None and not 0 < limit < math.inf:
        raise ValueError(f"limit is {limit}. Give a positive weight, or None.")
    limit = limit or max(abs(scene.finding.ranked[0].weight) for scene in scenes) or 1
    cuts = [(scene, cut) for scene in scenes for cut in cuts_of(scene)]
    figure = NotebookFigure(figsize=(_WIDTH, _ROW_HEIGHT * len(cuts)), dpi=100)
    figure.set_layout_engine("none")
    rows = figure.subfigures(len(cuts), 1, squeeze=False)[:, 0]
    for row, (scene, cut) in zip(rows, cuts, strict=True):
        _draw_row(row, scaled(scene, cut, _SHOWN_PIXELS), cut, top, limit)
    return figure


def _draw_row(row: SubFigure, scene: Scene, cut: tuple, top: int, limit: float) -> None:
    finding, index = scene.finding, scene.index
    # Fixed places: a layout engine would draw everything twice.
    photo_axes, map_axes = (row.add_axes((x, 0.07, 0.275, 0.75)) for x in (0.012, 0.3))
    scale_axes = row.add_axes((0.583, 0.12, 0.011, 0.65))
    bar_axes = row.add_axes((0.7, 0.2, 0.285, 0.62))
    where = f"; slice {cut[-1]} along axis {len(cut) - 1}" if cut else ""
    row.text(0.012, 0.94, headline(finding), size=14, weight="bold", parse_math=False)
    row.text(0.012, 0.89, fit_line(finding) + where, color="0.3", parse_math=False)

    photo_axes.imshow(scene.photo, interpolation="nearest")
    map_axes.imshow(overlay(scene, limit), interpolation="nearest")
    for axes, title in ((photo_axes, "What the model saw"), (map_axes, "Weight of each segment")):
        axes.set_axis_off()
        axes.set_title(title, size=10, y=1)
    clipped = abs(finding.ranked[0].weight) > limit
    scale = row.colorbar(
        ScalarMappable(Normalize(-limit, limit), COLOURMAP),
        scale_axes,
        ticks=MaxNLocator(5, symmetric=True),
        extend="both" if clipped else "neither",
    )
    scale.ax.ticklabel_format(axis="y", scilimits=(-3, 4))

    weights = finding.ranked[:top]
    box = {"boxstyle": "round,pad=0.18", "facecolor": "white", "linewidth": 0.6}
    taken: list[tuple[int, int]] = []
    for weight in weights:
        inside = index == list(finding.names).index(weight.segment)
        if inside.any():
            y, x = deepest_point(inside)
            taken.append(_free_place(x, y, taken, len(index)))
            map_axes.plot(
                (x, taken[-1][0]), (y, taken[-1][1]), "k", linewidth=0.8, scaley=False, scalex=False
            )
            map_axes.text(
                *taken[-1], str(weight.segment), size=9, ha="center", va="center", bbox=box
            )
    unit = UNITS[finding.output]
    draw_bars(bar_axes, weights, top_names(finding, top), f"weight, in {unit}")
    bar_axes.set_ylabel("segment")
    title = "Top segments, with 95% intervals"
    bar_axes.set_title(title if weights[0].weight else "Every weight is zero", size=10, y=1)
    row.legend(handles=legend_handles(), loc="lower right", ncols=3, frameon=False, fontsize=9)


def _free_place(x: int, y: int, taken: Sequence[tuple[int, int]], height: int) -> tuple[int, int]:
    """Return the nearest place above or below (x, y) where a number covers no other."""
    for shift in sorted(range(-120, 121, 6), key=abs):
        clear = all(abs(x - a) > 22 or abs(y + shift - b) > 17 for a, b in taken)
        if clear and -10 < y + shift < height + 10:
            return x, y + shift
    return x, y


def overlay(scene: Scene, limit: float) -> NDArray[Any]:
    """Return RGB from 0 to 1: the weights' colours over a faint photo, hatched where uncertain."""
    fit, photo, index = scene.finding.posterior, scene.photo, scene.index
    low, high = fit.interval()
    uncertain = ((low <= 0) & (high >= 0) & (fit.std > 0)).numpy()[index]
    colours = COLOURMAP(0.5 + 0.5 * fit.mean.numpy() / limit)[:, :3][index]
    grey = photo.mean(-1, keepdims=True) / 255
    result = colours * (0.55 + 0.45 * grey)
    y, x = np.indices(index.shape)
    result[uncertain & ((x + y) % 7 == 0)] *= 0.62
    result[(np.diff(index, axis=0, prepend=index[:1]) != 0)] = 0.25
    result[(np.diff(index, axis=1, prepend=index[:, :1]) != 0)] = 0.25
    return np.where(index[..., None] < 0, 0.35 * grey, result)
