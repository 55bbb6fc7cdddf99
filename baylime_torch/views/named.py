"""Showing explanations of points and of texts."""

import math
from collections import Counter
from typing import TYPE_CHECKING, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.patches import Ellipse

from ..base import limits
from ..base.files import PathLike
from ..bayes.posterior import Weight
from .figures import NotebookFigure
from .pages import render, write_page
from .style import COLOURMAP, draw_bars, legend_handles
from .wording import UNITS

if TYPE_CHECKING:
    from ..frontends.features import FeatureExplanation
    from ..frontends.points import PointExplanation
    from ..frontends.texts import TextExplanation

_MOST_DOTS = 3000


def summary(result: "FeatureExplanation", top: int = 8) -> str:
    """Return the headline and a table of the top weights."""
    weights = result.top(top)
    rows = zip(weights, _names(result, weights), strict=True)
    lines = [f"{w.weight:>+10.3g} {_interval(w):>23}  {name}" for w, name in rows]
    return "\n".join([*_headlines(result), f"{'weight':>10} {'95% interval':>23}", *lines])


def draw(result: "FeatureExplanation", top: int = 8) -> NotebookFigure:
    """Return the figure of the top weights; for a point, beside its neighbourhood."""
    weights = result.top(limits.whole_number("top", top, 1, 30))
    point = hasattr(result, "neighbours")
    height = max(4.6 if point else 3, 1.6 + 0.28 * len(weights))
    figure = NotebookFigure(figsize=(11 if point else 7, height), dpi=100, layout="constrained")
    figure.suptitle("\n".join(_headlines(result)), parse_math=False)
    axes = figure.subplots(1, 1 + point, squeeze=False)[0]
    if point:
        draw_neighbourhood(axes[0], cast("PointExplanation", result))
    unit = f"weight, in {_unit(result)}{' per step of the feature' * point}, with 95% interval"
    draw_bars(axes[-1], weights, _names(result, weights), unit)
    figure.legend(handles=legend_handles(), loc="outside lower right", ncols=3, frameon=False)
    return figure


def draw_neighbourhood(axes: Axes, result: "PointExplanation") -> None:
    """Draw a point's neighbours, larger where they count more, and the local boundary.

    Two features are drawn as a map. Any other number is seen from the side: the output against
    the distance along the weights.
    """
    points, outputs, kernel = (
        values[:_MOST_DOTS].numpy() for values in (result.neighbours, result.outputs, result.kernel)
    )
    x, scale, weights = result.x.numpy(), result.scale.numpy(), result.weights.numpy()
    length = float(np.linalg.norm(weights))
    direction = weights / length if length else np.eye(1, len(x))[0]
    # From x to the boundary, along the weights.
    gap = (result.threshold - result.intercept) / length if length else math.inf
    label = f"local boundary, at {result.threshold:g}"
    if len(x) == 2:
        centre = x
        axes.add_patch(Ellipse(tuple(x), *(2 * result.radius * scale), fill=False, linestyle=":"))
        if abs(gap) < result.radius:
            half = math.sqrt(result.radius**2 - gap**2) * direction[::-1] * (-1, 1)
            axes.plot(
                *(x + scale * (gap * direction + [-half, half])).T, "k", linewidth=2, label=label
            )
        axes.set_aspect(scale[0] / scale[1])
        xlabel, ylabel = map(_short, result.names)
    else:
        centre = np.array([0, result.prediction])
        points = np.c_[(points - x) / scale @ direction, outputs]
        ends = np.array([points[:, 0].min(), points[:, 0].max()])
        axes.plot(ends, result.intercept + length * ends, "--", color="black", label="surrogate")
        if ends[0] < gap < ends[1]:
            axes.axvline(gap, color="black", linewidth=2, label=label)
        xlabel, ylabel = "distance from the point, along the weights", _unit(result)
    limit = np.abs(outputs - result.threshold).max() or 1
    colours = COLOURMAP(0.5 + 0.5 * (outputs - result.threshold) / limit)
    sizes = 2 + 16 * kernel / kernel.max()
    axes.scatter(points[:, 0], points[:, 1], sizes, colours, edgecolors="0.5", linewidths=0.2)
    axes.plot(*centre, "k*", markersize=15, markerfacecolor="gold", label="the point")
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    axes.legend(loc="upper left", fontsize=8)


def highlight(result: "TextExplanation", path: PathLike | None) -> str:
    """Return the text as HTML, coloured by weight; with `path`, also save it as a page."""
    weights = sorted(result.top(len(result.names)))
    limit = float(result.weights.abs().max()) or 1
    pieces, end = [], 0
    for start, stop, position in result.spans:
        w = weights[position]
        pieces.append(
            {
                "before": result.text[end:start],
                "word": result.text[start:stop],
                # Short of the scale's ends, where black letters would be hard to read.
                "colour": to_hex(COLOURMAP(0.5 + 0.375 * w.weight / limit)),
                "tip": f"weight {w.weight:+.3g}, 95% interval {_interval(w)}",
                "unsure": w.std > 0 and not w.certain,
            }
        )
        end = stop
    values = {"headlines": _headlines(result), "pieces": pieces, "rest": result.text[end:]}
    if path is not None:
        write_page(path, render("words.html", standalone=True, **values))
    return render("words.html", standalone=False, **values)


def _headlines(result: "FeatureExplanation") -> tuple[str, str]:
    r2 = "undefined" if math.isnan(result.r2) else f"{result.r2:.2f}"
    label = f"class {result.label}" if result.label.isdecimal() else result.label
    return (
        f"{_short(label)}: {_unit(result)} {result.prediction:.3g}",
        f"{result.n_samples:,} samples, held-out R² {r2}",
    )


def _names(result: "FeatureExplanation", weights: list[Weight]) -> list[str]:
    """Return the weights' names. One that occurs more than once gets its position."""
    counts = Counter(result.names)
    named = ((result.names[w.segment], w.segment) for w in weights)
    return [_short(name) + f" [{at}]" * (counts[name] > 1) for name, at in named]


def _short(name: str) -> str:
    name = "".join(c if c.isprintable() else " " for c in name[:33])
    return name if len(name) <= 32 else f"{name[:31]}…"


def _interval(weight: Weight) -> str:
    return f"{weight.low:+.3g} to {weight.high:+.3g}"


def _unit(result: "FeatureExplanation") -> str:
    return UNITS.get(result.output, result.output)
