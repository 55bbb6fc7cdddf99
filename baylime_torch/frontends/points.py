"""Explaining any function of a feature vector, near one point."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ..base import limits
from ..base.devices import on_cpu
from ..bayes.prior import Prior
from ..bayes.sandwich import fit_sandwich
from ..image.arrays import as_tensor
from ..models.survey import survey
from ..views.values import Neighbourhood
from .answers import ask
from .features import FeatureExplanation, check_prior

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Boundary(NamedTuple):
    """The points p with normal · p + offset = 0, in the features' own units.

    `normal` (D,) has length 1 and points to where the output is higher.
    """

    normal: Tensor
    offset: float


@dataclass(frozen=True, eq=False, repr=False)
class PointExplanation(FeatureExplanation):
    """The surrogate `intercept + weights · (p − x) / scale` of a model near x.

    Attributes:
        x: (D,) the explained point.
        scale: (D,) the step in each feature that counts as distance 1.
        radius: Of the neighbourhood.
        neighbours: (N, D) the points that were sampled.
        outputs: (N,) the explained output at each.
        kernel: (N,) their weights, exp(−d²/σ²).
        threshold: The output at the local boundary.
    """

    x: Tensor
    scale: Tensor
    radius: float
    neighbours: Tensor
    outputs: Tensor
    kernel: Tensor
    threshold: float

    def surrogate(self, points: Tensor | ArrayLike) -> Tensor:
        """Return the surrogate's output at (…, D) points."""
        return self.intercept + (as_tensor(points).double() - self.x) / self.scale @ self.weights

    @property
    def boundary(self) -> Boundary | None:
        """Where the surrogate equals `threshold`; None if it is flat.

        It says nothing about the model outside the radius.
        """
        slopes = self.weights / self.scale
        if not (length := float(slopes.norm())):
            return None
        offset = self.intercept - self.threshold - float(slopes @ self.x)
        return Boundary(slopes / length, offset / length)

    def draw(self, axes: "Axes") -> None:
        """Draw the neighbours and the local boundary on your own axes."""
        from ..views.named import draw_neighbourhood

        draw_neighbourhood(axes, self._finding(), self._near())

    def _near(self) -> Neighbourhood:
        samples = self.neighbours.numpy(), self.outputs.numpy(), self.kernel.numpy()
        centre = self.x.numpy(), self.scale.numpy()
        return Neighbourhood(self.radius, self.threshold, *centre, samples)

    def _repr_png_(self) -> bytes:
        from ..views import figures, named

        return figures.encode(named.draw(self._finding(), self._near()))


@on_cpu()
def explain_point(
    predict: Any,
    x: Any,
    radius: float = 0.5,
    n_samples: int = 2000,
    *,
    sigma: float | None = None,
    scale: Tensor | ArrayLike = 1.0,
    target: int | str | None = None,
    feature_names: Sequence[str] | None = None,
    prior: Prior | None = None,
    threshold: float | None = None,
    seed: int = 0,
    batch_size: int = 4096,
    labels: Sequence[str] | None = None,
    output: str | None = None,
    task: str | None = None,
    returns: str = "auto",
) -> PointExplanation:
    """Return the slopes of a model near a point, with credible intervals.

    Neighbours p are uniform over d = ‖(p − x) / scale‖ ≤ radius and weighted by exp(−d²/σ²).
    The intervals are about the weighted least-squares slopes over that whole ball.

    Args:
        predict: From (N, D) points to class scores, numbers or labels; or a fitted estimator.
            It is given tensors if it is a module or `x` is a tensor, a data frame if `x` is
            a pandas row, and otherwise NumPy arrays.
        x: (D,) the point.
        radius: Of the neighbourhood.
        n_samples: How many neighbours.
        sigma: The kernel's σ. By default the radius.
        scale: The step in each feature that counts as distance 1, such as its standard
            deviation. A weight is the change in output over one such step.
        target: A class index or name; None for the predicted class.
        feature_names: By default a pandas row's own, or x0, x1 and so on.
        prior: On the weights.
        threshold: The output at the boundary. By default ½ for an output that stays between
            0 and 1, and 0 for log-odds and other values.
        seed: Of the neighbours. With one seed, more samples keep the earlier ones.
        batch_size: The most points in one call.
        labels: Class names. By default a scikit-learn estimator's own.
        output: "probability", or "log_odds", which is the default for `decision_function`.
        task: As in `Classifier`. By default a function's one column of floats is a plain value.
        returns: As in `Classifier`.
    """
    frame = x.to_frame().T if hasattr(x, "to_frame") else x if hasattr(x, "columns") else None
    centre = _vector("x", x if frame is None else frame.infer_objects())
    size = limits.whole_number("The number of features", len(centre), 1, limits.MAX_SEGMENTS)
    if feature_names is None:
        feature_names = [f"x{i}" for i in range(size)] if frame is None else frame.columns
    names, steps = tuple(map(str, feature_names)), _vector("scale", scale).double()
    if len(names) != size or len(steps) not in (1, size):
        raise ValueError(f"x has {size} features. Give as many feature_names and scales.")
    sigma = radius if sigma is None else sigma
    for name, value in (("radius", radius), ("sigma", sigma), ("scale", float(steps.min()))):
        if np.ndim(value) or not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}. Give a positive number.")
    n_samples = limits.check_samples(n_samples, size)
    check_prior(prior, size, "features")

    dtype, convert = _input_format(predict, x, centre, frame)
    centre, steps = centre.double(), steps.expand(size)
    ball = _unit_ball(n_samples, size, limits.check_seed(seed))
    # Rounded as the model will see them, so that the fit is of what it was really given.
    points = torch.cat([centre[None], centre + radius * steps * ball]).to(dtype).double()
    offsets = (points[1:] - centre) / steps
    if not ((offsets / radius - ball).norm(dim=0) < 0.25 * ball.norm(dim=0)).all():
        raise ValueError(f"radius {radius} is lost in {dtype} at this x. Raise radius or scale.")
    answers = ask(
        predict,
        points,
        lambda batch: convert(batch.to(dtype, copy=True)),
        batch_size,
        target,
        labels,
        output,
        task,
        returns,
    )

    outputs = answers.values[1:]
    kernel = (-(offsets / sigma).square().sum(1)).exp()
    effective = float((kernel / kernel.max()).sum() ** 2 / (kernel / kernel.max()).square().sum())
    if not effective >= min(n_samples / 4, 2 * size + 20):
        raise ValueError(f"sigma {sigma} leaves too few neighbours. Raise it, or lower the radius.")
    posterior = fit_sandwich(
        offsets, outputs, kernel, prior, answers.output in ("probability", "vote")
    )
    if threshold is None:
        unit_range = answers.output != "log_odds" and outputs.min() >= 0 and outputs.max() <= 1
        threshold = 0.5 if unit_range else 0.0
    return PointExplanation(
        posterior=posterior,
        names=names,
        label=answers.label,
        output=answers.output,
        prediction=float(answers.values[0]),
        n_samples=n_samples,
        reading=answers.reading,
        x=centre,
        scale=steps,
        radius=float(radius),
        neighbours=points[1:],
        outputs=outputs,
        kernel=kernel,
        threshold=float(threshold),
    )


def _vector(name: str, values: Any) -> Tensor:
    vector = as_tensor(values).squeeze()
    if vector.ndim > 1 or not vector.isfinite().all():
        raise ValueError(f"{name} has shape {tuple(vector.shape)} or holds NaN. Give one vector.")
    return vector.reshape(-1).clone()


def _input_format(
    predict: Any, x: Any, centre: Tensor, frame: Any
) -> tuple[torch.dtype, Callable[[Tensor], Any]]:
    """Return the dtype that `predict` gets, and what turns a batch in it into its input."""
    if isinstance(getattr(predict, "__self__", predict), nn.Module) or isinstance(x, Tensor):
        device, dtype = survey(predict).placement
        if dtype is None and isinstance(x, Tensor):
            device, dtype = x.device, x.dtype if x.is_floating_point() else None
        return dtype or torch.float32, lambda batch: batch.to(device)
    dtype = torch.float32 if centre.dtype == torch.float32 else torch.float64
    if frame is None:
        return dtype, Tensor.numpy
    return dtype, lambda batch: type(frame)(batch.numpy(), columns=frame.columns)


def _unit_ball(count: int, size: int, seed: int) -> Tensor:
    """Return (N, D) uniform points: those of a sphere in D + 2 dimensions, less two axes."""
    normal = torch.from_numpy(np.random.default_rng(seed).standard_normal((count, size + 2)))
    return normal[:, :size] / normal.norm(dim=1, keepdim=True)
