"""The result of explaining one target for one image."""

import json
import math
from dataclasses import asdict, dataclass, fields, replace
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
from ..bayes.prior import Prior, Shapes
from ..bayes.samples import kernel_weights
from ..bayes.stopping import Tolerance
from ..image.frame import known
from ..models.readout import Readout
from ..priors.maps import PriorLike, resolve_prior
from ..views.values import Finding, Scene
from ..views.wording import UNITS
from . import asked, storage
from .drawable import Drawable
from .record import Record, geometry_of
from .refits import fit_sliders
from .weights import Surrogate, Weighted

if TYPE_CHECKING:
    from ..views.explorer import Explorer

SAME: Any = ...  # the default of an argument for which None has a meaning of its own
_MADE = ("model", "weights_digest", "fill", "estimator", "n_samples", "kernel_width", "seed")


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Record, Weighted, Drawable):
    """A weight with its uncertainty for each segment. It is frozen and holds no model."""

    posterior: Posterior

    @classmethod
    @on_cpu()
    def fit(cls, record: Record, device: str | None = None) -> "Explanation":
        """Return the explanation that a record's samples, prior and settings give.

        The heavy algebra runs on `device`; by default, where the model ran.
        """
        made, samples = record.settings, record.samples
        geometry = geometry_of(record.partition, samples.cells)
        at = torch.device(device or made.device)
        # On one thread, so that no digit depends on the number of cores.
        with one_thread(), torch.autocast("cpu", enabled=False):
            posterior = estimate(
                made.estimator, samples, made.kernel_width, record.prior, geometry, at
            )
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

    def heatmap(self, original: bool = False) -> Tensor:
        """Return the (H, W) map of each pixel's segment's weight; zero outside the region.

        With `original`, it has the size of the user's image, and is zero where that was cut off.
        """
        weights = self.partition.paint(self.posterior.mean)
        return known(self.frame).to_original(weights) if original else weights

    def as_prior(self) -> Tensor:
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
            resolved = resolve_prior(prior, self.partition, self.frame, self._stored_shape)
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
        return self.fit(replace(self, samples=samples, prior=resolved, settings=settings), "cpu")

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
        finding = Finding(
            label=self.label,
            output=made.output,
            quantity=asked.quantity_of(self),
            prediction=self.prediction,
            n_samples=made.n_samples,
            posterior=self.posterior,
            ranked=self.top(len(names)),
            names=names,
            noun="segment",
            stopped=made.stopped,
            notes=(str(Readout(made.task, made.returns)), *made.notes),
            moved=float((self.samples.outputs - self.prediction).abs().max()),
            sides=asked.sides_of(self),
        )
        pictures = self.photo.numpy(), self.partition.index.numpy()
        return Scene(finding, *pictures, self.prior, asked.marked_in(self), asked.other_of(self))

    def _without_prior(self) -> Posterior | None:
        if self.prior is None:
            return None
        return self.refit(None, estimator=self.settings.estimator).posterior

    def _in_log_odds(self) -> Finding:
        # A `Prior` is in the probability's units.
        prior = None if isinstance(self.prior, Prior) else SAME
        return self.refit(prior, output="log_odds").scene().finding

    @on_cpu()
    def explore(self, path: PathLike | None = None, *, name: str | None = None) -> "Explorer":
        """Return an interactive page, which shows in a notebook; with `path`, save it as HTML.

        `name` is what the page calls the image.
        """
        from ..views.explorer import explore

        made = {name: getattr(self.settings, name) for name in _MADE}
        made["target"] = self.target if isinstance(self.target, int) else self.label
        explorer = explore(
            self._scene(log_odds=True),
            fit_sliders(self, self.posterior, self.refit),
            made,
            name,
        )
        if path is not None:
            explorer.save(path)
        return explorer

    @on_cpu()
    def save(self, path: PathLike) -> None:
        """Write a `.baylime` file, atomically."""
        storage.write(path, self, self.posterior)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values for `json.dumps`, with a row for each segment, in label order.

        `centre` is (x, y) in the pixels of `photo`. What is undefined is None.
        """
        columns = self.partition.areas.tolist(), self.partition.centres.flip(1).tolist()
        weights = sorted(self.top(len(self.partition)))
        rows = [
            w._asdict() | {"certain": w.certain, "area": int(area), "centre": centre}
            for w, area, centre in zip(weights, *columns, strict=True)
        ]
        names = "label", "prediction", "intercept", "r2", "trust", "model_calls"
        values = {name: getattr(self, name) for name in names}
        values |= {"target": asked.plain_target(self), "quantity": UNITS[asked.quantity_of(self)]}
        text = json.dumps(values | {"settings": asdict(self.settings), "segments": rows})
        return json.loads(text, parse_constant=lambda _: None)  # strict JSON has no NaN


@on_cpu()
def load(path: PathLike) -> Explanation:
    """Return the explanation that a `.baylime` file holds."""
    return Explanation._of(*storage.read(path))
