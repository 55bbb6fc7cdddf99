"""One panel of an image's explanation, on any axes or as an array."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.transforms import ScaledTranslation, blended_transform_factory
from numpy.typing import NDArray

from ..base import limits
from .heat import Shading, layer_of, outlined, painted, top_alone
from .heat import overlay as overlay
from .pictures import deepest_point, scaled
from .style import COLOURMAP, FADE, draw_bars
from .values import Finding, Scene
from .wording import UNITS, photo_title, short, top_names

PICTURES = ("photo", "weights", "top", "prior", "change", "other")
VIEWS = (*PICTURES, "bars")
_SIDE = 672  # pixels along the longer side of a panel, at least


@dataclass(frozen=True)
class Look:
    """The user's choices for a panel, as `Explanation.draw` describes them."""

    top: int
    limit: float | None = None
    cmap: str | Colormap | None = None
    numbers: bool = False
    scale: bool = True

    def __post_init__(self) -> None:
        limits.whole_number("top", self.top, 1, 30)
        if self.limit is not None and not 0 < self.limit < math.inf:
            raise ValueError(f"limit is {self.limit}. Give a positive weight, or None.")

    @property
    def colours(self) -> Colormap:
        """The colour map, whose middle is zero."""
        return COLOURMAP if self.cmap is None else matplotlib.colormaps.get_cmap(self.cmap)


def picture(scene: Scene, view: str, look: Look) -> NDArray[np.uint8]:
    """Return a view of a flat scene as (H, W, 3) bytes."""
    limits.one_of("view", view, PICTURES)
    if view == "other":
        return _other(scene).copy()
    if view == "photo":
        values = outlined(scene, scene.photo / np.float32(255))
    elif view == "top":
        values = top_alone(scene, look.top)
    else:
        values = painted(scene, layer_of(scene, view, look.limit), look.colours)
    return (255 * values + 0.5).astype(np.uint8)


def _other(scene: Scene) -> NDArray[np.uint8]:
    if scene.other is None:
        raise ValueError(
            "The view 'other' shows the image of a SimilarTo target, and this explanation has "
            "none. Leave the view out."
        )
    return scene.other


def draw_panel(
    axes: Axes, scene: Scene, cut: tuple, view: str, look: Look, title: str | None = None
) -> None:
    """Draw one view. A picture's data coordinates are the scene's pixels."""
    limits.one_of("view", view, VIEWS)
    if view == "bars":
        own = _draw_bars(axes, scene.finding, look)
    elif view == "other":
        axes.imshow(_other(scene))
        axes.set_axis_off()
        own = "The other image"
    else:
        own = _draw_picture(axes, scene, cut, view, look)
    axes.set_title(own if title is None else title, size="medium", y=1, parse_math=False)


def _draw_bars(axes: Axes, finding: Finding, look: Look) -> str:
    weights, caption = finding.ranked[: look.top], f"weight, in {UNITS[finding.unit]}"
    reach = look.limit or finding.smallest_scale
    draw_bars(axes, weights, top_names(finding, look.top), caption, look.colours, reach)
    axes.set_ylabel("segment")
    return "Top weights, 95% intervals" if weights[0].weight else "Every weight is zero"


def _draw_picture(axes: Axes, scene: Scene, cut: tuple, view: str, look: Look) -> str:
    height, width = scene.index[cut].shape
    shown = scaled(scene, cut, min(max(_SIDE, height, width), 2 * _SIDE))
    axes.imshow(picture(shown, view, look), extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    axes.set_axis_off()
    if view == "photo":
        return photo_title(scene.finding)
    finding = scene.finding
    top = (finding.positive if view == "top" else finding.ranked)[: look.top]
    if look.numbers and view in ("weights", "top"):
        names = [str(w.segment) for w in top if abs(w.weight) > abs(top[0].weight) / 50]  # visible
        _draw_numbers(axes, scene.index[cut], finding.positions(top), names)
    if view == "top":
        titles = ["No segment has a positive weight", "The top positive segment"]
        return titles[len(top)] if len(top) < 2 else f"The top {len(top)} positive segments"
    layer = layer_of(scene, view, look.limit)
    if look.scale:
        # Across in parts of the panel, and down in inches, so that it is as thick at any size.
        below = axes.figure.dpi_scale_trans + ScaledTranslation(0, 0, axes.transAxes)  # type: ignore[arg-type]
        where = blended_transform_factory(axes.transAxes, below)
        draw_scale(axes.inset_axes((0.08, -0.21, 0.84, 0.13), transform=where), layer, look.colours)
    return layer.title


def draw_scale(axes: Axes, layer: Shading, cmap: Colormap) -> None:
    """Fill the axes with a layer's colour scale, and under it that of the uncertain segments."""
    limit, fades = layer.limit, [1] if layer.certain is None else [1, FADE]
    levels = np.outer(fades, np.linspace(-1, 1, 255))
    style: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest", "vmin": -1, "vmax": 1}
    axes.imshow(levels, cmap, extent=(-limit, limit, 0, 1), **style)
    low, high = ("≤ ", "≥ ") if np.abs(layer.values).max() > limit else ("", "")
    size = "" if layer.unitless else f"{limit:.2g}" if limit < 10 else f"{limit:,.0f}"
    axes.set_xticks([-limit, 0, limit], [f"{low}−{size}", "0", f"{high}+{size}"])
    for x, name, edge in zip((1, 0), layer.sides, ("right", "left"), strict=False):
        place: dict[str, Any] = {"xy": (x, 0), "xycoords": "axes fraction", "xytext": (0, -15)}
        words: dict[str, Any] = {"ha": edge, "va": "top", "size": "small", "parse_math": False}
        axes.annotate(
            textwrap.fill(f"for {short(name, 28)}", 17, max_lines=2, placeholder="…"),
            textcoords="offset points",
            **place,
            **words,
        )
    lines = max((text.get_text().count("\n") + 1 for text in axes.texts), default=0)
    axes.set_yticks([])
    axes.tick_params(length=2, pad=2, labelsize="small")
    axes.spines[:].set(linewidth=0.4, color="0.5")
    faded = "" if layer.certain is None else "\nlower strip: where the sign is uncertain"
    axes.set_xlabel(layer.caption + faded, size="small", labelpad=2 + 11 * lines)


def _draw_numbers(
    axes: Axes, index: NDArray[Any], positions: Sequence[int], names: Sequence[str]
) -> None:
    """Write each name in its segment, or beside it with a line where it would cover another."""
    box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "alpha": 0.9, "linewidth": 0}
    (height, width), unit = index.shape, max(index.shape) / 100
    taken: list[tuple[float, float]] = []
    for position, name in zip(positions, names, strict=False):
        if not (inside := index == position).any():
            continue
        y, x = deepest_point(inside)
        half = 1.2 * unit * (len(name) + 1)
        u = min(max(x, half - 0.5), width - 0.5 - half)
        rows = np.arange(3 * unit, max(height - 3 * unit, 4 * unit), unit) - 0.5
        clear = [
            v for v in rows if all(abs(u - a) > 2 * half or abs(v - b) > 6 * unit for a, b in taken)
        ]
        v = min(clear, key=lambda row: abs(row - y), default=y)
        taken.append((u, v))
        if abs(v - y) > 3 * unit:
            axes.plot((x, u), (y, v), "k", linewidth=0.7, scalex=False, scaley=False)
        axes.text(u, v, name, size="small", ha="center", va="center", bbox=box)
