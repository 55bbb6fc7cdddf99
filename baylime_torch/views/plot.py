"""The figure of an image's explanation."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from ..base import limits
from ..base.files import PathLike
from .figures import NotebookFigure, deliver
from .style import COLOURMAP, draw_bars, legend_handles
from .wording import UNITS, fit_line, headline

if TYPE_CHECKING:
    from ..results.explanation import Explanation

_WIDTH, _ROW_HEIGHT = 12.0, 4.4  # inches
_SHOWN_PIXELS = 330  # along the longer side of a panel
_MAX_ROWS = 32


def plot_together(
    explanations: Sequence["Explanation"],
    path: PathLike | None = None,
    *,
    top: int = 8,
    show: bool = False,
) -> Figure:
    """Return one figure with a row for each explanation, all on one colour scale."""
    limits.whole_number("The number of explanations", len(explanations), 1, _MAX_ROWS)
    if len({explanation.settings.output for explanation in explanations}) > 1:
        raise ValueError("The explanations have different outputs. Refit them with one output.")
    limit = max(float(explanation.weights.abs().max()) for explanation in explanations)
    return deliver(_figure(explanations, top, limit or None), path, show)


def draw(explanation: "Explanation", top: int = 8, limit: float | None = None) -> NotebookFigure:
    """Return the figure of one explanation. A volume gets a row for a slice along each axis."""
    return _figure([explanation], top, limit)


def _figure(explanations: Sequence["Explanation"], top: int, limit: float | None) -> NotebookFigure:
    limits.whole_number("top", top, 1, 30)
    if limit is not None and not 0 < limit < math.inf:
        raise ValueError(f"limit is {limit}. Give a positive weight, or None.")
    cuts = [(explanation, cut) for explanation in explanations for cut in cuts_of(explanation)]
    figure = NotebookFigure(figsize=(_WIDTH, _ROW_HEIGHT * len(cuts)), dpi=100)
    figure.set_layout_engine("none")
    rows = figure.subfigures(len(cuts), 1, squeeze=False)[:, 0]
    for row, (explanation, cut) in zip(rows, cuts, strict=True):
        _draw_row(row, explanation, cut, top, limit or float(explanation.weights.abs().max()) or 1)
    return figure


def cuts_of(explanation: "Explanation") -> list[tuple[Any, ...]]:
    """Return the index of each picture: all of an image, or slices through the top segment."""
    index = explanation.partition.index.numpy()
    if index.ndim == 2:
        return [()]
    inside = index == int(explanation.weights.abs().argmax())
    widest = [inside.sum(tuple({0, 1, 2} - {axis})).argmax() for axis in range(3)]
    return [(*[slice(None)] * axis, int(at)) for axis, at in enumerate(widest)]


def _draw_row(
    row: SubFigure, explanation: "Explanation", cut: tuple[Any, ...], top: int, limit: float
) -> None:
    # Fixed places: a layout engine would draw everything twice.
    photo_axes, map_axes = (row.add_axes((x, 0.07, 0.275, 0.75)) for x in (0.012, 0.3))
    scale_axes = row.add_axes((0.583, 0.12, 0.011, 0.65))
    bar_axes = row.add_axes((0.7, 0.2, 0.285, 0.62))
    where = f"; slice {cut[-1]} along axis {len(cut) - 1}" if cut else ""
    row.text(0.012, 0.94, headline(explanation), size=14, weight="bold", parse_math=False)
    row.text(0.012, 0.89, fit_line(explanation) + where, color="0.3", parse_math=False)

    photo, index = _for_screen(
        explanation.photo.numpy()[cut], explanation.partition.index.numpy()[cut]
    )
    photo_axes.imshow(photo, interpolation="nearest")
    map_axes.imshow(overlay(explanation, photo, index, limit), interpolation="nearest")
    for axes, title in ((photo_axes, "What the model saw"), (map_axes, "Weight of each segment")):
        axes.set_axis_off()
        axes.set_title(title, size=10, y=1)
    clipped = float(explanation.weights.abs().max()) > limit
    scale = row.colorbar(
        ScalarMappable(Normalize(-limit, limit), COLOURMAP),
        scale_axes,
        ticks=MaxNLocator(5, symmetric=True),
        extend="both" if clipped else "neither",
    )
    scale.ax.ticklabel_format(axis="y", scilimits=(-3, 4))

    weights = explanation.top(top)
    labels = explanation.segment_labels.tolist()
    box = {"boxstyle": "round,pad=0.18", "facecolor": "white", "linewidth": 0.6}
    taken: list[tuple[int, int]] = []
    for weight in weights:
        inside = index == labels.index(weight.segment)
        if inside.any():
            y, x = deepest_point(inside)
            taken.append(_free_place(x, y, taken, len(index)))
            map_axes.plot(
                (x, taken[-1][0]), (y, taken[-1][1]), "k", linewidth=0.8, scaley=False, scalex=False
            )
            map_axes.text(
                *taken[-1], str(weight.segment), size=9, ha="center", va="center", bbox=box
            )
    unit = UNITS[explanation.settings.output]
    draw_bars(bar_axes, weights, [str(w.segment) for w in weights], f"weight, in {unit}")
    bar_axes.set_ylabel("segment")
    title = "Top segments, with 95% intervals"
    bar_axes.set_title(title if explanation.weights.any() else "Every weight is zero", size=10, y=1)
    row.legend(handles=legend_handles(), loc="lower right", ncols=3, frameon=False, fontsize=9)


def _free_place(x: int, y: int, taken: Sequence[tuple[int, int]], height: int) -> tuple[int, int]:
    """Return the nearest place above or below (x, y) where a number covers no other."""
    for shift in sorted(range(-120, 121, 6), key=abs):
        clear = all(abs(x - a) > 22 or abs(y + shift - b) > 17 for a, b in taken)
        if clear and -10 < y + shift < height + 10:
            return x, y + shift
    return x, y


def _for_screen(photo: NDArray[Any], index: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return both at the size of a panel, so that lines and hatching are one weight at any size."""
    height, width = (max(1, round(n * _SHOWN_PIXELS / max(index.shape))) for n in index.shape)
    blocky = max(index.shape) < 100
    resample = Image.Resampling.NEAREST if blocky else Image.Resampling.BILINEAR
    picture = Image.fromarray(np.ascontiguousarray(photo)).resize((width, height), resample)
    labels = Image.fromarray(index.astype(np.int32)).resize(picture.size, Image.Resampling.NEAREST)
    return np.asarray(picture), np.asarray(labels)


def overlay(
    explanation: "Explanation", photo: NDArray[Any], index: NDArray[Any], limit: float
) -> NDArray[Any]:
    """Return RGB from 0 to 1: the weights' colours over a faint photo, hatched where uncertain."""
    low, high = explanation.interval()
    uncertain = ((low <= 0) & (high >= 0) & (explanation.std > 0)).numpy()[index]
    colours = COLOURMAP(0.5 + 0.5 * explanation.weights.numpy() / limit)[:, :3][index]
    grey = photo.mean(-1, keepdims=True) / 255
    result = colours * (0.55 + 0.45 * grey)
    y, x = np.indices(index.shape)
    result[uncertain & ((x + y) % 7 == 0)] *= 0.62
    result[(np.diff(index, axis=0, prepend=index[:1]) != 0)] = 0.25
    result[(np.diff(index, axis=1, prepend=index[:, :1]) != 0)] = 0.25
    return np.where(index[..., None] < 0, 0.35 * grey, result)


def deepest_point(inside: NDArray[np.bool_]) -> tuple[int, int]:
    """Return the (y, x) farthest from the edge. A centroid may lie outside a curved segment."""
    rows, columns = ndimage.find_objects(inside.view(np.int8))[0]
    depth = ndimage.distance_transform_edt(np.pad(inside[rows, columns], 1))
    y, x = np.unravel_index(depth.argmax(), depth.shape)
    return int(y) + rows.start - 1, int(x) + columns.start - 1
