"""Figures that need no pyplot state, and show by themselves in a notebook."""

import io
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..base.files import PathLike, write_atomically
from ..base.progress import in_notebook


class NotebookFigure(Figure):
    """A figure that a notebook shows once, whether or not it is the cell's last value."""

    pending = False

    def _ipython_display_(self) -> None:
        from IPython.display import display

        self.pending = False
        display({"image/png": encode(self), "text/plain": repr(self)}, raw=True)


def encode(figure: Figure, kind: str = "png") -> bytes:
    """Return a figure as the bytes of an image file."""
    buffer = io.BytesIO()
    options: dict[str, Any] = {"pil_kwargs": {"compress_level": 3}} if kind == "png" else {}
    if kind in ("pdf", "svg", "eps"):
        options["dpi"] = 300  # of the pictures in it, for print
    figure.savefig(buffer, format=kind, **options)
    return buffer.getvalue()


def deliver(figure: NotebookFigure, path: PathLike | None, show: bool) -> Figure:
    """Save a figure to `path`, or show it in a notebook; with `show`, also in a window."""
    if path is not None:
        write_atomically(path, encode(figure, Path(path).suffix[1:].lower() or "png"))
    if in_notebook():
        if show or path is None:
            _show_after_cell(figure)
    elif show:
        from matplotlib import pyplot

        pyplot.figure(FigureClass=lambda **_: figure)  # type: ignore[arg-type]
        pyplot.show()
    return figure


def _show_after_cell(figure: NotebookFigure) -> None:
    events = sys.modules["IPython"].get_ipython().events

    def flush() -> None:
        events.unregister("post_execute", flush)
        if figure.pending:
            figure._ipython_display_()

    figure.pending = True
    events.register("post_execute", flush)
