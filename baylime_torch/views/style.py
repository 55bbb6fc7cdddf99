"""The colours and the bar chart that all plots share."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..bayes.posterior import Weight

# Okabe and Ito's blue and vermilion stay apart under every common kind of colour blindness.
NEGATIVE, POSITIVE = "#0072B2", "#D55E00"
COLOURMAP = LinearSegmentedColormap.from_list("weights", [NEGATIVE, "#FFFFFF", POSITIVE], 255)


def draw_bars(axes: Axes, weights: Sequence[Weight], names: Sequence[str], xlabel: str) -> None:
    """Draw weights as bars with their 95% intervals. Those of uncertain sign are hatched."""
    rows = range(len(weights))
    values = [w.weight for w in weights]
    colours = [NEGATIVE if value < 0 else POSITIVE for value in values]
    bars = axes.barh(rows, values, height=0.7, color=colours, edgecolor=colours)
    for bar, weight in zip(bars, weights, strict=True):
        if not weight.certain:
            bar.set(facecolor="white", hatch="////")
    halves = [(w.high - w.low) / 2 for w in weights]
    axes.errorbar(values, rows, xerr=halves, fmt="none", ecolor="black", capsize=3, linewidth=1)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(rows, names, parse_math=False)
    axes.set_ylim(max(len(weights), 3) - 0.4, -0.6)
    axes.set_xlabel(xlabel)
    if not any(values) and max(halves, default=0) < 1:
        axes.set_xlim(-1, 1)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.ticklabel_format(axis="x", scilimits=(-3, 4))
    axes.spines[["top", "right"]].set_visible(False)


def legend_handles() -> list[Patch]:
    """Return the key to the colours and the hatching."""
    return [
        Patch(color=POSITIVE, label="raises the output"),
        Patch(color=NEGATIVE, label="lowers it"),
        Patch(facecolor="white", edgecolor="0.35", hatch="////", label="sign uncertain"),
    ]
