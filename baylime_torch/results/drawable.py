"""The figures of an image's explanation. Matplotlib is imported when the first one is drawn."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from ..base.devices import on_cpu
from ..base.files import PathLike
from ..bayes.posterior import Posterior
from ..image.frame import Frame, known
from ..views.values import Finding, Scene
from ..views.wording import summary
from .originals import at_original_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure


class Drawable(ABC):
    """The ways to show a result that can hand over a `Scene`."""

    frame: Frame | None

    @abstractmethod
    def scene(self) -> Scene:
        """Return the plain values that figures and pages are drawn from."""

    @abstractmethod
    def _without_prior(self) -> Posterior | None:
        """Return the fit of the same samples with no prior; None if there was none."""

    @abstractmethod
    def _in_log_odds(self) -> Finding:
        """Return the fit of the same samples' log-odds."""

    def _scene(self, views: Collection[str] | None = None, log_odds: bool = False) -> Scene:
        """Return the scene with the refits that these views need, and no others."""
        scene = self.scene()
        if "change" in (views or ()):
            scene = replace(scene, without_prior=self._without_prior())
        finding = scene.finding
        wanted = log_odds and finding.output == "probability" and finding.negligible
        if wanted and (refit := self._in_log_odds()).ranked[0].weight:
            scene = replace(scene, finding=replace(finding, log_odds=refit))
        return scene

    @on_cpu()
    def plot(
        self,
        path: PathLike | None = None,
        *,
        views: Sequence[str] | None = None,
        title: str | None = None,
        cmap: "str | Colormap | None" = None,
        top: int = 8,
        limit: float | None = None,
        show: bool = False,
    ) -> "Figure":
        """Return a figure of the photo, the heat map and the top segments' intervals.

        In a notebook it shows by itself, unless it is saved. Negligible weights of a probability
        are followed by their refit in log-odds.

        Args:
            path: Where to save it; the suffix gives the format.
            views: The panels from left to right, each as `draw` names it. By default "photo",
                "weights" and "bars", with "other" for the similarity to an image.
            title: In place of the heading; "" for none.
            cmap, top, limit: As in `draw`.
            show: Open a window, from a script.
        """
        from ..views import figures, grid, plot

        look = plot.Look(top, limit, cmap)
        figure = grid.draw_one(self._scene(views, log_odds=True), views, look, title)
        return figures.deliver(figure, path, show)

    @on_cpu()
    def draw(
        self,
        ax: "Axes",
        view: str = "weights",
        *,
        title: str | None = None,
        cmap: "str | Colormap | None" = None,
        top: int = 5,
        limit: float | None = None,
        numbers: bool = False,
        scale: bool = True,
    ) -> "Axes":
        """Draw one panel on your own axes, and return them.

        Args:
            ax: Matplotlib axes. A picture's coordinates on them are its pixels. A target's box or
                mask is outlined on it.
            view: "photo", "weights", "top" (the top positive segments alone), "bars", "prior",
                "change" (what the prior changed), or "other" (the image that a similarity is to).
            title: In place of the panel's own; "" for none.
            cmap: A Matplotlib colour map or its name. Its middle is zero.
            top: How many segments are kept, numbered or given a bar.
            limit: The |weight| at the ends of the colour scale. By default the largest, but at
                least 0.05 for a probability.
            numbers: Write the top segments' labels on them.
            scale: Draw the colour scale under a heat map.
        """
        from ..views import pictures, plot

        scene, look = self._scene([view]), plot.Look(top, limit, cmap, numbers, scale)
        plot.draw_panel(ax, scene, pictures.cuts_of(scene)[0], view, look, title)
        return ax

    @on_cpu()
    def overlay(
        self,
        view: str = "weights",
        original: "bool | PathLike | Image.Image | ArrayLike" = False,
        *,
        cmap: "str | Colormap | None" = None,
        top: int = 5,
        limit: float | None = None,
    ) -> NDArray[np.uint8]:
        """Return the picture that `draw` shows as an (H, W, 3) array, without any text.

        With `original=True` it has the size of the user's image. A result keeps only what the
        model saw, so give that image itself as `original` to draw on all of it, in full detail.
        """
        from ..views import pictures, plot

        scene = self._scene([view])
        if not isinstance(original, bool) or original:
            scene = at_original_size(scene, known(self.frame), original)
        flat = pictures.scaled(scene, pictures.cuts_of(scene)[0])
        return plot.picture(flat, view, plot.Look(top, limit, cmap))

    @on_cpu()
    def __repr__(self) -> str:
        return summary(self._scene(log_odds=True).finding)

    @on_cpu()
    def _repr_png_(self) -> bytes:
        from ..views import figures, grid, plot

        return figures.encode(grid.draw_one(self._scene(log_odds=True), None, plot.Look(8), None))


@on_cpu()
def plot_together(
    explanations: Sequence[Drawable],
    path: PathLike | None = None,
    *,
    names: Sequence[str] | None = None,
    views: Sequence[str] | None = None,
    columns: int | None = None,
    shared: bool = True,
    title: str | None = None,
    cmap: "str | Colormap | None" = None,
    top: int = 5,
    limit: float | None = None,
    show: bool = False,
) -> "Figure":
    """Return a grid of up to 100 explanations.

    Args:
        explanations: In reading order.
        names: One for each, written over its panels.
        views: The panels of each, as `Explanation.draw` names them. By default "weights", with
            "other" for the similarity to an image.
        columns: How many explanations stand side by side.
        shared: Put all on one colour scale. Otherwise each has its own.
        path, title, cmap, top, limit, show: As in `Explanation.plot`.
    """
    from ..views import figures, grid, plot

    scenes, look = [ex._scene(views) for ex in explanations], plot.Look(top, limit, cmap)
    return figures.deliver(
        grid.draw_many(scenes, views, look, title, names, columns, shared), path, show
    )
