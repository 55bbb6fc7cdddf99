"""What is believed about the weights before sampling."""

import math
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor


@dataclass(frozen=True, eq=False, init=False)
class Prior:
    """A Gaussian prior in the weights' own units. What is None is fitted.

    Attributes:
        mean: μ₀ (S,), in ascending label order.
        precision: λ, in 1 / weight².
        noise_precision: α, in 1 / output², for a sample of kernel weight 1.
    """

    mean: Tensor
    precision: float | None
    noise_precision: float | None

    def __init__(
        self,
        mean: Tensor | ArrayLike,
        precision: float | None = None,
        noise_precision: float | None = None,
    ) -> None:
        values = torch.as_tensor(mean, dtype=torch.float64, device="cpu").detach().clone()
        if values.ndim != 1 or not values.isfinite().all():
            raise ValueError(
                f"A Prior's mean needs one finite number per segment, but has shape "
                f"{tuple(values.shape)} or holds NaN. Pass a heat map as prior= directly."
            )
        object.__setattr__(self, "mean", values)
        for name, value in (("precision", precision), ("noise_precision", noise_precision)):
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"A Prior's {name} is {value}. Give a positive number or None.")
            object.__setattr__(self, name, None if value is None else float(value))

    @property
    def gives_precision(self) -> bool:
        """Whether λ or α is given, which has a meaning for the linear estimator alone."""
        return self.precision is not None or self.noise_precision is not None


@dataclass(frozen=True, eq=False)
class Shapes:
    """Unitless guesses at the weights, such as heat maps summed per segment.

    The scale of each is learned from the samples, so a misleading one is ignored.

    Attributes:
        names: K names, under which each shape's trust is reported.
        values: (K, S) float64, of any scale. A row may be constant or zero.
    """

    names: tuple[str, ...]
    values: Tensor
