"""One explanation as a self-contained interactive page. The page only looks up Python's fits."""

import html
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.colors import to_hex
from torch import Tensor

from ..base.files import PathLike
from ..bayes.prior import Prior, Shapes
from .outlines import drawing
from .pages import render, write_page
from .refits import plan_sliders, refits
from .style import COLOURMAP

if TYPE_CHECKING:
    from ..results.explanation import Explanation

_SLICES = 16  # of a volume


@dataclass(frozen=True)
class Explorer:
    """An interactive page. In a notebook, it shows as the last value of a cell.

    Attributes:
        html: The whole page.
    """

    html: str = field(repr=False)

    def save(self, path: PathLike) -> None:
        """Write the page as one HTML file, atomically."""
        write_page(path, self.html)

    def _repr_html_(self) -> str:
        # A frame keeps each page's names and styles from the notebook's and from each other's.
        return (
            '<iframe title="Explanation explorer" style="width:100%;height:1000px;border:0" '
            f'srcdoc="{html.escape(self.html)}"></iframe>'
        )


def explore(explanation: "Explanation", path: PathLike | None = None) -> Explorer:
    """Return the page of an explanation; with `path`, also save it."""
    sliders = plan_sliders(explanation)
    fits = {",".join(map(str, at)): _numbers(fit) for at, fit in refits(explanation, sliders)}
    pictures, first = _pictures(explanation)
    data = {
        "output": explanation.settings.output,
        "labels": [str(label) for label in explanation.segment_labels.tolist()],
        "steps": [
            [f"{count:,}" for count in sliders.counts],
            [f"{width:.3g}" for width in sliders.widths],
            ["none" if prior is None else name for name, prior in sliders.priors.items()],
        ],
        "saved": sliders.saved,
        "fits": fits,
        "pictures": pictures,
        "firstPicture": first,
        "palette": [to_hex(colour) for colour in COLOURMAP(np.linspace(0, 1, 65))],
    }
    prior = explanation.prior
    page = render(
        "explorer.html",
        data=data,
        ex=explanation,
        together=sliders.together,
        maps=prior.names if isinstance(prior, Shapes) else (),
        given=isinstance(prior, Prior),
    )
    explorer = Explorer(page)
    if path is not None:
        explorer.save(path)
    return explorer


def _numbers(fit: "Explanation") -> dict[str, Any]:
    def short(values: Tensor) -> list[float]:
        return [float(f"{value:.5g}") for value in values.tolist()]

    low, high = fit.interval()
    return {
        "weight": short(fit.weights),
        "low": short(low),
        "high": short(high),
        "r2": fit.r2 if math.isfinite(fit.r2) else None,
    }


def _pictures(explanation: "Explanation") -> tuple[list[dict[str, Any]], int]:
    """Return the drawing of an image, or those of a volume's slices, and which to show first."""
    photo, index = explanation.photo.numpy(), explanation.partition.index.numpy()
    if index.ndim == 2:
        return [drawing(photo, index)], 0
    first = int((index == int(explanation.weights.abs().argmax())).sum((1, 2)).argmax())
    used = np.flatnonzero((index >= 0).any((1, 2)))
    spread = used[np.linspace(0, len(used) - 1, _SLICES).round().astype(int)]
    slices = sorted({first, *spread.tolist()})
    return [drawing(photo[at], index[at]) | {"slice": at} for at in slices], slices.index(first)
