"""The colours and the bar chart that all plots share."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..bayes.posterior import Weight

# Okabe and Ito's blue and vermilion stay apart under every common kind of colour blindness.
NEGATIVE, POSITIVE = "#0072B2", "#D55E00"
COLOURMAP = LinearSegmentedColormap.from_list("weights", [NEGATIVE, "#FFFFFF", POSITIVE], 255)
POSITIVE_TEXT = "#B04A00"  # dark enough to read on white
FADE = 0.3  # a weight of uncertain sign gets the colour of this share of itself


def draw_bars(
    axes: Axes,
    weights: Sequence[Weight],
    names: Sequence[str],
    xlabel: str,
    cmap: Colormap = COLOURMAP,
    reach: float = 0,
) -> None:
    """Draw weights as bars with their 95% intervals. Those of uncertain sign are pale.

    The axis goes at least as far as `reach`, on the side of the first weight.
    """
    rows, values = range(len(weights)), [w.weight for w in weights]
    levels = [math.copysign(1 if w.certain else FADE, w.weight) for w in weights]
    axes.barh(rows, values, height=0.68, color=[cmap(0.5 + 0.5 * level) for level in levels])
    axes.update_datalim([(math.copysign(reach, sum(values[:1])), 0)])
    halves = [(w.high - w.low) / 2 for w in weights]
    for colour, width in (("white", 2.4), ("0.15", 1)):  # edged, to show on a bar of any colour
        axes.errorbar(values, rows, xerr=halves, fmt="none", ecolor=colour, capsize=2, lw=width)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(rows, names, parse_math=False)
    axes.set_ylim(max(len(weights), 3) - 0.4, -0.6)
    axes.set_xlabel(xlabel)
    if not any(values) and max(halves, default=0) < 1:
        axes.set_xlim(-1, 1)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.ticklabel_format(axis="x", scilimits=(-3, 4))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def legend_handles() -> list[Patch]:
    """Return the key to the colours."""
    return [
        Patch(color=POSITIVE, label="raises the output"),
        Patch(color=NEGATIVE, label="lowers it"),
        Patch(color=COLOURMAP(0.5 + 0.5 * FADE), label="pale: the sign is uncertain"),
    ]
