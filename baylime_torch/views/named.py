"""Showing explanations of points and of texts."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.patches import Ellipse

from ..base import limits
from ..base.files import PathLike
from .figures import NotebookFigure
from .pages import render, write_page
from .pictures import scale_limit
from .style import COLOURMAP, draw_bars, legend_handles
from .values import Finding, Neighbourhood
from .wording import UNITS, fit_line, headline, short, top_names

_MOST_DOTS = 3000


def draw(result: Finding, near: Neighbourhood | None, top: int = 8) -> NotebookFigure:
    """Return the figure of the top weights; for a point, beside its neighbourhood."""
    weights = result.ranked[: limits.whole_number("top", top, 1, 30)]
    point = near is not None
    height = max(4.6 if point else 3, 1.6 + 0.28 * len(weights))
    figure = NotebookFigure(figsize=(11 if point else 7, height), dpi=100, layout="constrained")
    figure.suptitle(f"{headline(result)}\n{fit_line(result)}", parse_math=False)
    axes = figure.subplots(1, 1 + point, squeeze=False)[0]
    if near:
        draw_neighbourhood(axes[0], result, near)
    unit = f"weight, in {UNITS[result.output]}{' per step' * point}, with 95% interval"
    reach = 0 if point else result.smallest_scale  # a slope's size is the scale's
    draw_bars(axes[-1], weights, top_names(result, top), unit, reach=reach)
    figure.legend(handles=legend_handles(), loc="outside lower right", ncols=3, frameon=False)
    return figure


def draw_neighbourhood(axes: Axes, result: Finding, near: Neighbourhood) -> None:
    """Draw a point's neighbours, larger where they count more, and the local boundary.

    Two features are drawn as a map. Any other number is seen from the side: the output against
    the distance along the weights.
    """
    points, outputs, kernel = (v[:_MOST_DOTS] for v in near.samples)
    x, scale, weights = near.x, near.scale, result.posterior.mean.numpy()
    length, intercept = float(np.linalg.norm(weights)), result.posterior.intercept
    direction = weights / length if length else np.eye(1, len(x))[0]
    # From x to the boundary, along the weights.
    gap = (near.threshold - intercept) / length if length else math.inf
    label = f"local boundary, at {near.threshold:g}"
    if len(x) == 2:
        centre = x
        axes.add_patch(Ellipse(tuple(x), *(2 * near.radius * scale), fill=False, linestyle=":"))
        if abs(gap) < near.radius:
            half = math.sqrt(near.radius**2 - gap**2) * direction[::-1] * (-1, 1)
            axes.plot(
                *(x + scale * (gap * direction + [-half, half])).T, "k", linewidth=2, label=label
            )
        axes.set_aspect(scale[0] / scale[1])
        xlabel, ylabel = map(short, result.names.values())
    else:
        centre = np.array([0, result.prediction])
        points = np.c_[(points - x) / scale @ direction, outputs]
        ends = np.array([points[:, 0].min(), points[:, 0].max()])
        axes.plot(ends, intercept + length * ends, "--", color="black", label="surrogate")
        if ends[0] < gap < ends[1]:
            axes.axvline(gap, color="black", linewidth=2, label=label)
        xlabel, ylabel = "distance from the point, along the weights", UNITS[result.output]
    limit = np.abs(outputs - near.threshold).max() or 1
    colours = COLOURMAP(0.5 + 0.5 * (outputs - near.threshold) / limit)
    sizes = 2 + 16 * kernel / kernel.max()
    axes.scatter(points[:, 0], points[:, 1], sizes, colours, edgecolors="0.5", linewidths=0.2)
    axes.plot(*centre, "k*", markersize=15, markerfacecolor="gold", label="the point")
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    axes.legend(loc="upper left", fontsize=8)


def highlight(result: Finding, text: str, spans: tuple, path: PathLike | None) -> str:
    """Return the text as HTML, coloured by weight; with `path`, also save it as a page."""
    weights = sorted(result.ranked)
    limit = scale_limit(result)
    pieces, end = [], 0
    for start, stop, position in spans:
        w = weights[position]
        pieces.append(
            {
                "before": text[end:start],
                "word": text[start:stop],
                # Short of the scale's ends, where black letters would be hard to read.
                "colour": to_hex(COLOURMAP(0.5 + 0.375 * w.weight / limit)),
                "tip": f"weight {w.weight:+.3g}, 95% interval {w.low:+.3g} to {w.high:+.3g}",
                "unsure": w.std > 0 and not w.certain,
            }
        )
        end = stop
    lines = headline(result), fit_line(result)
    values = {"headlines": lines, "pieces": pieces, "rest": text[end:]}
    if path is not None:
        write_page(path, render("words.html", standalone=True, **values))
    return render("words.html", standalone=False, **values)
