"""What the loaders of all libraries share."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..state import first_convolution
from .checkpoints import Checkpoint
from .recipes import Recipe


@dataclass(frozen=True)
class Order:
    """The model that is asked for.

    Attributes:
        name: Its name in its library.
        state: Weights to use instead of a download.
        recipe: Where its preprocessing differs from its own.
        labels: The user's class names, which for CLIP are the prompts.
        task: The user's.
    """

    name: str
    state: Checkpoint | None
    recipe: Recipe
    labels: Sequence[str] | None
    task: str | None


def channels_of(net: Any) -> int:
    """Return how many channels a network takes."""
    # TResNet stacks blocks of pixels before its first convolution.
    stacks = any(
        type(module).__name__ == "SpaceToDepth" for module in getattr(net, "modules", list)()
    )
    return 3 if stacks else first_convolution(net)[0] or 3


def fit_channels(net: nn.Module, state: Checkpoint) -> None:
    """Give the first convolution of a network that was just built the checkpoint's channels."""
    for name, first in net.named_modules():
        if isinstance(first, nn.Conv2d):
            saved = state.find(f"{name}.weight")
            if saved is not None and saved.ndim == 4 and saved.shape[1] != first.weight.shape[1]:
                first.in_channels = saved.shape[1]
                shape = len(first.weight), saved.shape[1], *first.kernel_size
                first.weight = nn.Parameter(first.weight.new_empty(shape))
            return


def unknown(source: str, name: str, known: Iterable[str]) -> ValueError:
    """Return the error for a name that a library does not know."""
    near = [f"{source}:{match}" for match in difflib.get_close_matches(name, list(known))]
    hint = f"Did you mean {' or '.join(near)}?" if near else f"See list_models() in {source}."
    return ValueError(f"Unknown model '{source}:{name}'. {hint}")


@contextlib.contextmanager
def fetching(spec: str) -> Iterator[None]:
    """Say which model a library failed to download or build. Their errors have many types."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"Cannot load the model {spec}: {cause}. Check its name and the connection, or give "
            "local weights."
        ) from error
