"""Painting numbers onto a photo's segments, as arrays."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.colors import Colormap
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps
from scipy import ndimage

from ..bayes.prior import Shapes
from .pictures import scale_limit
from .style import COLOURMAP, FADE
from .values import Scene
from .wording import UNITS, short

_SMALLEST_OUTLINED = 100  # pixels; in a smaller picture, lines would cover the segments


@dataclass(frozen=True, eq=False)
class Shading:
    """A number for each segment, with what a reader needs to know about it."""

    title: str
    values: NDArray[Any]
    limit: float  # the |value| at the ends of the colour scale
    caption: str  # of the scale
    certain: NDArray[Any] | None = None  # whose sign is known; None where there are no intervals
    unitless: bool = False
    sides: tuple[str, ...] = ()  # the classes that positive and negative values speak for


def layer_of(scene: Scene, view: str, limit: float | None = None) -> Shading:
    """Return what the view "weights", "prior" or "change" paints."""
    finding, prior = scene.finding, scene.prior
    fit, unit, limit = finding.posterior, UNITS[finding.unit], limit or scale_limit(finding)
    if view == "weights":
        low, high = fit.interval()
        certain = ((low > 0) | (high < 0)).numpy()
        caption = f"weight, in {unit}" + "; all are negligible" * finding.negligible
        title = "Weight of each segment"
        return Shading(title, fit.mean.numpy(), limit, caption, certain, sides=finding.sides)
    if prior is None:
        raise ValueError(
            f"The view {view!r} shows a prior, and this explanation has none. Leave the view out, "
            "or explain with a prior."
        )
    if view == "change":
        assert scene.without_prior is not None
        change = (fit.mean - scene.without_prior.mean).numpy()
        caption = f"change of weight, in {unit}\nthe largest is {np.abs(change).max():.2g}"
        return Shading("What the prior changed", change, limit, caption)
    if not isinstance(prior, Shapes):
        mean = prior.mean.numpy()
        return Shading("The prior's mean", mean, np.abs(mean).max() or 1, f"weight, in {unit}")
    name = max(prior.names, key=lambda name: abs(fit.trust.get(name, 0)))
    values = prior.values[prior.names.index(name)].numpy()
    title = f"Prior: {short(name, 20)}, trust {fit.trust.get(name, 0):.1f}"
    return Shading(
        title, values, np.abs(values).max() or 1, "a guess, without units", unitless=True
    )


def each_prior(scene: Scene) -> list[Scene]:
    """Return the scene once for each of its prior's heat maps."""
    if not isinstance(maps := scene.prior, Shapes):
        return [scene]
    pairs = zip(maps.names, maps.values, strict=True)
    return [replace(scene, prior=Shapes((name,), values[None])) for name, values in pairs]


def overlay(scene: Scene, limit: float | None = None) -> NDArray[Any]:
    """Return the weights' heat map, as RGB from 0 to 1."""
    return painted(scene, layer_of(scene, "weights", limit))


def painted(scene: Scene, layer: Shading, cmap: Colormap = COLOURMAP) -> NDArray[Any]:
    """Return RGB from 0 to 1: a layer's colours over a pale grey photo.

    Under a strong colour only the photo's fine detail is kept, so that a dark patch does not read
    as a larger weight. Uncertain segments are faded, and the others outlined.
    """
    index, level = scene.index, (layer.values / layer.limit).clip(-1, 1)
    if layer.certain is not None:
        level = level * np.where(layer.certain, 1, FADE)
    cover = np.minimum(1, 2.5 * np.abs(level)).astype(np.float32)
    pale, detail = shades(scene.photo)
    result = _colours(cmap, level)[index]
    result *= (pale + cover[index] * (detail - pale))[..., None]
    if layer.certain is not None:
        edge = _edges(index) & layer.certain[index]
        result[edge] = (_colours(cmap, 1.6 * level) * (1 - 0.2 * cover[:, None]))[index[edge]]
    result[index < 0] = 0.62 * pale[index < 0, None]
    return outlined(scene, result.clip(0, 1))


def top_alone(scene: Scene, top: int) -> NDArray[Any]:
    """Return RGB from 0 to 1: the top positive segments as they are, and the rest pale grey."""
    kept = np.isin(scene.index, scene.finding.positions(scene.finding.positive[:top]))
    result = np.where(
        kept[..., None], scene.photo / np.float32(255), shades(scene.photo)[0][..., None]
    )
    result[_edges(kept)] = 0.1
    return outlined(scene, result)


def outlined(scene: Scene, picture: NDArray[Any]) -> NDArray[Any]:
    """Return RGB from 0 to 1 with the target's box or mask drawn in black, edged with white."""
    if scene.marked is None:
        return picture
    span = 2 * max(1, round(max(scene.marked.shape) / 180)) + 1
    inner = ndimage.minimum_filter(scene.marked, span, mode="constant")
    picture = np.where((ndimage.maximum_filter(scene.marked, span) & ~inner)[..., None], 1, picture)
    picture[scene.marked & ~inner] = 0
    return picture


def shades(photo: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return two (H, W) brightnesses near 1: the photo made pale, and its fine detail alone."""
    image = ImageOps.autocontrast(Image.fromarray(np.ascontiguousarray(photo)).convert("L"), 1)
    image = image.point(lambda value: 255 * (value / 255) ** 0.6)  # lifts the shadows
    around = image.filter(ImageFilter.GaussianBlur(max(image.size) / 30))
    grey = np.asarray(image, np.float32) / 255
    detail = grey - np.asarray(around, np.float32) / 255
    return (0.66 + 0.32 * grey + 0.55 * detail).clip(0.3, 1), 0.97 + 0.7 * detail


def _colours(cmap: Colormap, levels: NDArray[Any]) -> NDArray[Any]:
    return cmap(0.5 + 0.5 * levels.clip(-1, 1))[:, :3].astype(np.float32)


def _edges(index: NDArray[Any]) -> NDArray[Any]:
    """Return the pixels near a change of value, in lines as thick at any size."""
    edge = np.zeros(index.shape, bool)
    if max(index.shape) >= _SMALLEST_OUTLINED:
        reach = max(1, round(max(index.shape) / 450))
        for values, marks in ((index, edge), (index.T, edge.T)):
            differs = values[reach:] != values[:-reach]
            marks[reach:] |= differs
            marks[:-reach] |= differs
    return edge
