"""The result of explaining one class for one image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..base import limits
from ..base.defaults import ESTIMATORS, OUTPUTS
from ..base.devices import on_cpu
from ..base.files import PathLike
from ..base.threads import one_thread
from ..bayes.estimators import choose_estimator, estimate
from ..bayes.linear import fit_linear
from ..bayes.posterior import Posterior
from ..bayes.prior import Shapes
from ..bayes.samples import kernel_weights
from ..bayes.stopping import Tolerance
from ..models.readout import Readout
from ..priors.maps import PriorLike, resolve_prior
from ..views.values import Finding, Scene
from ..views.wording import summary
from . import storage
from .record import Record, geometry_of
from .refits import fit_sliders
from .weights import Surrogate, Weighted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..views.explorer import Explorer

SAME: Any = ...  # the default of an argument for which None has a meaning of its own
_MADE = ("model", "weights_digest", "fill", "estimator", "n_samples", "kernel_width", "seed")


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Record, Weighted):
    """A weight with its uncertainty for each segment. It is frozen and holds no model."""

    posterior: Posterior

    @classmethod
    @on_cpu()
    def fit(cls, record: Record) -> "Explanation":
        """Return the explanation that a record's samples, prior and settings give."""
        estimator, width = record.settings.estimator, record.settings.kernel_width
        geometry = geometry_of(record.partition)
        with one_thread():  # so that no digit depends on the number of cores
            posterior = estimate(estimator, record.samples, width, record.prior, geometry)
        return cls._of(record, posterior)

    @classmethod
    def _of(cls, record: Record, posterior: Posterior) -> "Explanation":
        return cls(**{f.name: getattr(record, f.name) for f in fields(Record)}, posterior=posterior)

    @property
    def segments(self) -> Tensor:
        """The (H, W) label map; −1 outside the region of interest."""
        return self.partition.paint(self.partition.labels, outside=-1)

    @property
    def segment_labels(self) -> Tensor:
        """The ascending label of the segment that each weight belongs to."""
        return self.partition.labels.clone()

    def heatmap(self) -> Tensor:
        """Return the (H, W) map of each pixel's segment's weight; zero outside the region."""
        return self.partition.paint(self.posterior.mean)

    def prior_map(self) -> Tensor:
        """Return the weight per pixel, which is how this serves as a prior for another image."""
        return self.partition.paint(self.posterior.mean / self.partition.areas)

    @on_cpu()
    def sparse(self, k: int = 5) -> Surrogate:
        """Return a linear surrogate refitted on the top k segments alone."""
        k = limits.whole_number("k", k, 1, limits.MAX_SEGMENTS)
        labels = self.partition.labels
        kept = torch.isin(labels, torch.tensor([w.segment for w in self.top(k)]))
        samples = self.samples
        weights = kernel_weights(samples.masks, self.settings.kernel_width)
        fit = fit_linear(samples.masks[:, kept], samples.outputs, weights, paired=samples.paired)
        return Surrogate(labels[kept], fit)

    @on_cpu()
    def refit(
        self,
        prior: PriorLike = SAME,
        *,
        kernel_width: float | None = None,
        estimator: str | None = None,
        output: str | None = None,
        n_samples: int | None = None,
    ) -> "Explanation":
        """Return another fit of the same samples, at no model call. What is left out stays.

        Args:
            prior: None, a `Prior`, heat maps, explanations, or the name of a prior in `trust`.
            kernel_width: Another width.
            estimator: "proxy" or "linear".
            output: "probability" or "log_odds".
            n_samples: Use only so many of the samples, from the first.
        """
        was, samples = self.settings, self.samples
        resolved = self.prior
        if prior is not SAME:
            resolved = resolve_prior(prior, self.partition, None, self._stored_shape)
        if estimator is not None:
            limits.one_of("estimator", estimator, ESTIMATORS)
        if output is not None and was.output != "value":
            limits.one_of("output", output, OUTPUTS)
            samples = replace(samples, sigmoid=output == "probability")
            was = replace(was, output=output)
        if n_samples is not None:
            samples = samples.first(limits.whole_number("n_samples", n_samples, 2, was.n_samples))
            was = replace(was, n_samples=len(samples.scores), stopped="n_samples")
        if kernel_width is not None:
            was = replace(was, kernel_width=limits.check_kernel_width(kernel_width))
        requested = estimator or ("linear" if was.design == "random" else "auto")
        if estimator is None and prior is SAME:
            requested = was.estimator
        settings = replace(was, estimator=choose_estimator(requested, resolved))
        return self.fit(replace(self, samples=samples, prior=resolved, settings=settings))

    def _stored_shape(self, source: Any) -> Tensor | None:
        name = "gradcam" if source == "auto" else source
        if isinstance(self.prior, Shapes) and name in self.prior.names:
            return self.prior.values[self.prior.names.index(name)]
        if source == "auto":
            return None
        raise ValueError(
            f"The prior {source!r} needs the model, which an explanation does not hold. Give a "
            "heat map, or explain again with that prior."
        )

    def samples_needed(self, tolerance: float | Tolerance) -> int:
        """Estimate how many more samples make every interval narrower than `tolerance`.

        It assumes that widths fall as 1 / √samples.
        """
        rule = tolerance if isinstance(tolerance, Tolerance) else Tolerance(tolerance)
        return math.ceil(self.settings.n_samples * max(rule.excess(self.posterior) ** 2 - 1, 0))

    @on_cpu()
    def scene(self) -> Scene:
        """Return the plain values that figures and pages are drawn from."""
        made, names = self.settings, {at: str(at) for at in self.segment_labels.tolist()}
        quantity = "value" if made.output == "value" else "probability"
        asked = self.label, made.output, quantity, self.prediction, made.n_samples, self.posterior
        notes = str(Readout(made.task, made.returns)), *made.notes
        finding = Finding(*asked, self.top(len(names)), names, "segment", made.stopped, notes)
        return Scene(finding, self.photo.numpy(), self.partition.index.numpy())

    @on_cpu()
    def plot(
        self,
        path: PathLike | None = None,
        *,
        top: int = 8,
        limit: float | None = None,
        show: bool = False,
    ) -> "Figure":
        """Return a figure of the photo, the heat map and the top segments' intervals.

        In a notebook it shows by itself, unless it is saved.

        Args:
            path: Where to save it; the suffix gives the format.
            top: How many segments get a number and a bar.
            limit: The |weight| at the ends of the colour scale. By default the largest.
            show: Open a window, from a script.
        """
        from ..views import figures, plot

        return figures.deliver(plot.draw([self.scene()], top, limit), path, show)

    @on_cpu()
    def explore(self, path: PathLike | None = None) -> "Explorer":
        """Return an interactive page, which shows in a notebook; with `path`, save it as HTML."""
        from ..views.explorer import explore

        made = {name: getattr(self.settings, name) for name in _MADE} | {"target": self.target}
        explorer = explore(self.scene(), fit_sliders(self, self.posterior, self.refit), made)
        if path is not None:
            explorer.save(path)
        return explorer

    @on_cpu()
    def save(self, path: PathLike) -> None:
        """Write a `.baylime` file, atomically."""
        storage.write(path, self, self.posterior)

    def __repr__(self) -> str:
        return summary(self.scene().finding)

    def _repr_png_(self) -> bytes:
        from ..views import figures, plot

        return figures.encode(plot.draw([self.scene()]))


def plot_together(
    explanations: Sequence[Explanation],
    path: PathLike | None = None,
    *,
    top: int = 8,
    show: bool = False,
) -> "Figure":
    """Return one figure with a row for each explanation, all on one colour scale."""
    from ..views import figures, plot

    return figures.deliver(plot.draw([ex.scene() for ex in explanations], top), path, show)


@on_cpu()
def load(path: PathLike) -> Explanation:
    """Return the explanation that a `.baylime` file holds."""
    return Explanation._of(*storage.read(path))
