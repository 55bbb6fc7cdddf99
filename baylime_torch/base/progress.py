"""Progress bars that stay out of logs and out of short work."""

import sys

from tqdm import tqdm

_DELAY = 1.0  # seconds


def in_notebook() -> bool:
    """Whether this code runs in a Jupyter kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def progress_bar(total: int | None, unit: str, show: bool | None) -> tqdm:
    """Return a bar that appears after a second. None shows it in terminals and notebooks."""
    if show is None:
        show = in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(total=total, unit=f" {unit}", disable=not show, delay=_DELAY, leave=False)
