"""The figures of a comparison."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..metrics.fidelity import Curve
from ..views.figures import NotebookFigure
from ..views.style import NEGATIVE, POSITIVE

_COLUMNS = 5


def differences(
    panels: Mapping[str, Mapping[str, Sequence[float]]], costs: Mapping[str, tuple[float, float]]
) -> NotebookFigure:
    """Draw each panel's (mean, low, high) by explainer, then the (seconds, calls)."""
    names, count = list(costs), len(panels) + 2
    columns = min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    size = 2 + 2.5 * columns, 0.5 + rows * (0.9 + 0.2 * len(names))
    figure = NotebookFigure(figsize=size, layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for axes, (title, panel) in zip(grid, panels.items(), strict=False):
        draw_intervals(axes, panel, title, lower_is_better=title.endswith("↓"))
    for at, title in enumerate(("seconds an image", "model calls an image")):
        axes = grid[len(panels) + at]
        axes.barh(range(len(names)), [cost[at] for cost in costs.values()], 0.6, color="0.6")
        _frame(axes, names, title)
    for axes in grid[count:]:
        axes.remove()
    figure.suptitle(
        f"Paired difference from {names[0]}, with 95% intervals. Orange is better, blue worse.",
        parse_math=False,
    )
    return figure


def draw_intervals(
    axes: Axes, panel: Mapping[str, Sequence[float]], title: str, lower_is_better: bool = False
) -> None:
    """Draw a (mean, low, high) for each name. An interval that leaves out zero is coloured."""
    above, below = (NEGATIVE, POSITIVE) if lower_is_better else (POSITIVE, NEGATIVE)
    axes.axvline(0, color="black", linewidth=0.8)
    for at, (mean, low, high) in enumerate(panel.values()):
        colour = above if low > 0 else below if high < 0 else "0.5"
        axes.plot([low, high], [at, at], color=colour)
        axes.plot(mean, at, "o", color=colour, markersize=4)
        if math.isnan(mean):
            axes.text(
                0.02, at, "no score", transform=axes.get_yaxis_transform(), size=8, va="center"
            )
    _frame(axes, list(panel), title)


def _frame(axes: Axes, names: Sequence[str], title: str) -> None:
    axes.set_title(title, size=10)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.grid(axis="y", color="0.93")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def curves(by_explainer: Mapping[str, Sequence[Mapping[str, Curve]]]) -> NotebookFigure:
    """Draw each explainer's mean curves, from its curves on each image."""
    figure = NotebookFigure(figsize=(11, 4.2), layout="constrained")
    shares, lines = np.linspace(0, 1, 101), {}
    kinds = {"deletion": ("lower", "hidden"), "insertion": ("higher", "shown")}
    for axes, (kind, (better, verb)) in zip(
        figure.subplots(1, 2, sharey=True), kinds.items(), strict=True
    ):
        for at, (name, images) in enumerate(by_explainer.items()):
            values = [image[kind].values.numpy() for image in images if kind in image]
            if values:
                mean = np.mean([np.interp(shares, np.linspace(0, 1, len(v)), v) for v in values], 0)
                colour = colormaps["tab10"]((at - 1) % 10) if at else "black"
                style = "-" if at <= 10 else "--"
                label = name + f" ({len(values)} of {len(images)} images)" * (
                    len(values) < len(images)
                )
                (lines[label],) = axes.plot(shares, mean, style, color=colour, lw=1 if at else 2)
        axes.set(title=f"{kind}: {better} is better", xlabel=f"share of segments {verb}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("mean output")
    legend = figure.legend(lines.values(), lines, loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
