"""One explanation as a self-contained interactive page. The page only looks up Python's fits."""

import html
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from ..base.files import PathLike
from ..bayes.posterior import Posterior
from ..bayes.prior import Prior, Shapes
from .heat import Shading, each_prior, layer_of
from .outlines import data_url, drawing
from .pages import render, write_page
from .pictures import cuts_of
from .style import COLOURMAP, FADE
from .values import Scene, Sliders
from .wording import UNITS, meaning, photo_title

_SLICES = 16  # of a volume


@dataclass(frozen=True)
class Explorer:
    """An interactive page, whole in `html`. In a notebook, it shows as a cell's last value."""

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


def explore(scene: Scene, sliders: Sliders, made: dict[str, Any], name: str | None) -> Explorer:
    """Return the page of a scene, with its refits, and the settings that it was `made` with."""
    finding, prior = scene.finding, sliders.priors["as saved"]
    if prior is not None:  # the slider's first step is the fit without it
        scene = replace(scene, without_prior=sliders.fits[*sliders.saved[:2], 0])
    layers = _layers(scene)
    data = {
        "output": finding.unit,
        "quantity": "predicted value" if finding.unit == "value" else UNITS[finding.unit],
        "labels": list(finding.names.values()),
        "steps": [
            [f"{count:,}" for count in sliders.counts],
            [f"{width:.3g}" for width in sliders.widths],
            ["none" if prior is None else name for name, prior in sliders.priors.items()],
        ],
        "saved": sliders.saved,
        "fits": {",".join(map(str, at)): _numbers(fit) for at, fit in sliders.fits.items()},
        **_pictures(scene),
        "layers": [
            {
                "values": _short(layer.values),
                "limit": float(layer.limit),
                "certain": None if layer.certain is None else layer.certain.tolist(),
                "output": None if layer.unitless else output,
            }
            for layer, output in layers
        ],
        "smallestScale": finding.smallest_scale,
        "negligible": finding.negligible,
        "fade": FADE,
        "palette": [to_hex(colour) for colour in COLOURMAP(np.linspace(0, 1, 65))],
    }
    page = render(
        "explorer.html",
        data=data,
        finding=finding,
        made=made,
        name=name,
        meaning=meaning(finding),
        photo_title=photo_title(finding),
        other=None if scene.other is None else data_url(scene.other),
        layers=layers,
        maps=prior.names if isinstance(prior, Shapes) else (),
        given=isinstance(prior, Prior),
    )
    return Explorer(page)


def _layers(scene: Scene) -> list[tuple[Shading, str]]:
    """Return the further heat maps, each with the output that it is about."""
    layers, output = [], scene.finding.unit
    if refit := scene.finding.log_odds:
        layer = layer_of(replace(scene, finding=refit), "weights")
        layers.append((replace(layer, title="The same samples in log-odds"), refit.output))
    if scene.prior is not None:
        layers += [(layer_of(one, "prior"), output) for one in each_prior(scene)]
        layers.append((layer_of(scene, "change"), output))
    return layers


def _short(values: Any) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]


def _numbers(fit: Posterior) -> dict[str, Any]:
    low, high = fit.interval()
    return {
        "weight": _short(fit.mean),
        "low": _short(low),
        "high": _short(high),
        "r2": fit.r2 if math.isfinite(fit.r2) else None,
    }


def _pictures(scene: Scene) -> dict[str, Any]:
    """Return the drawing of an image, or those of a volume's slices, and which to show first."""
    if scene.index.ndim == 2:
        return {"pictures": [drawing(scene, ())], "firstPicture": 0}
    (first,), used = cuts_of(scene)[0], np.flatnonzero((scene.index >= 0).any((1, 2)))
    spread = used[np.linspace(0, len(used) - 1, _SLICES).round().astype(int)]
    slices = sorted({first, *spread.tolist()})
    pictures = [drawing(scene, (at,)) | {"slice": at} for at in slices]
    return {"pictures": pictures, "firstPicture": slices.index(first)}
