"""The explainer: image → segments → masks → model → posterior."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .base import defaults, limits
from .base.progress import progress_bar
from .bayes.estimators import choose_estimator
from .bayes.samples import Samples
from .bayes.stopping import FIRST_COUNT, StoppingRule, next_count
from .games.designs import paired_masks, random_masks
from .games.session import Session, Top
from .image.fills import FillLike
from .image.masked import MaskedImage
from .image.segments import SegmentsLike, segment
from .models.classifier import Classifier
from .models.inputs import ImageLike, Preprocessor
from .models.readout import Readout
from .models.runner import Runner
from .priors.maps import PriorLike
from .priors.sources import check_prior, compute_prior
from .results.explanation import SAME, Explanation
from .results.record import Record, Settings, library_versions

_DESIGNS = {"paired": paired_masks, "random": random_masks}

Target = int | str | None
Targets = list[Any] | tuple[Any, ...] | range | Top


class BayLime:
    """Explains one model's predictions. The model and torch's global state are left as found.

    Args:
        model: A `Classifier`, or a bare `nn.Module`, function or ONNX Runtime session from a
            preprocessed float batch (N, C, H, W) to class scores.
        prior: "auto" (Grad-CAM where it can be had), None, "gradcam", "integrated_gradients",
            a heat map, a Captum attribution, an earlier `Explanation`, a list or dict of
            these, or a `Prior`.
        fill: What hidden segments show: "haze" (halfway between blur and gray), "gray", "blur",
            "mean", "black", or a (C, H, W) tensor in the model's input space.
        output: Explain the target's "probability" or its "log_odds".
        kernel_width: How fast a mask's weight falls as it hides more.
        estimator: "proxy", "linear" (the BayLIME paper's), or "auto": the proxy unless a
            `Prior` gives a precision.
        device: By default a GPU, if there is one.
        precision: "auto", "float32", "float16" or "bfloat16", for a private copy of the model.
            A copy that disagrees with the model gives way to float32, then to the model itself.
        batch_size: By default chosen from the device and the image. Halved if memory runs out.
        compile: Run the copy under `torch.compile`.
        progress: Show a bar during long work. None shows one in terminals and notebooks.
    """

    def __init__(
        self,
        model: Any,
        *,
        prior: PriorLike = "auto",
        fill: FillLike = defaults.FILL,
        output: str = "probability",
        kernel_width: float = defaults.KERNEL_WIDTH,
        estimator: str = "auto",
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        compile: bool = False,
        progress: bool | None = None,
    ) -> None:
        check_prior(prior)
        limits.one_of("output", output, defaults.OUTPUTS)
        limits.one_of("estimator", estimator, defaults.ESTIMATORS)
        if isinstance(fill, str):
            limits.one_of("fill", fill, defaults.FILLS)
        if batch_size is not None:
            batch_size = limits.whole_number("batch_size", batch_size, 1, limits.MAX_SAMPLES)
        self.model = model if isinstance(model, Classifier) else Classifier(model)
        self.prior, self.fill, self.output, self.estimator = prior, fill, output, estimator
        self.kernel_width = limits.check_kernel_width(kernel_width)
        self.batch_size, self.progress = batch_size, progress
        self.runner = Runner(self.model, device, precision, compile)
        self._preprocess = Preprocessor(self.model, bare=model is not self.model)

    @overload
    def explain(
        self, image: ImageLike | MaskedImage, *, target: Target = None, **options: Any
    ) -> Explanation: ...

    @overload
    def explain(
        self, image: ImageLike | MaskedImage, *, target: Targets, **options: Any
    ) -> list[Explanation]: ...

    def explain(  # type: ignore[misc]
        self,
        image: ImageLike | MaskedImage,
        *,
        target: Target | Targets = None,
        segments: SegmentsLike = None,
        n_samples: int | None = None,
        seed: int = 0,
        prior: PriorLike = SAME,
        region: Tensor | ArrayLike | None = None,
        until: StoppingRule | None = None,
        max_samples: int = defaults.MAX_SAMPLES,
        preprocessed: bool = False,
    ) -> Explanation | list[Explanation]:
        """Return the explanation of one class, or a list of them for several.

        Args:
            image: A path, PIL image or array for a `Classifier`; the preprocessed (C, H, W)
                tensor for a bare model; or what `prepare` returned.
            target: A class index or name; None for the predicted class. A list, or `Top(k)`,
                explains several from one set of model calls.
            segments: A count; "slic", "quickshift", "felzenszwalb" or "grid", with ":count" if
                wanted; a label map of the model's input size; or a function that makes one.
            n_samples: How many masks: 512 by default. With `until`, how many to start with: 256.
            seed: Of the masks.
            prior: For this image, in place of the explainer's.
            region: A boolean map. Pixels outside it are never hidden.
            until: `TopSettled(k)` or `Tolerance(width)`: sample on until it is met.
            max_samples: Where `until` gives up.
            preprocessed: The image is already the model's input.
        """
        if n_samples is None:
            n_samples = defaults.SAMPLES if until is None else min(FIRST_COUNT, max_samples)
        limits.check_samples(n_samples)
        _check_rule(until, n_samples, max_samples)
        if isinstance(target, Tensor | np.ndarray):
            target = target.tolist()
        several = isinstance(target, list | tuple | range | Top)
        masked = self.prepare(image, segments=segments, region=region, preprocessed=preprocessed)
        targets: Any = target if several else [target]
        with self._recording(masked, targets, n_samples, seed, prior) as (session, records):
            results = [Explanation.fit(record) for record in records]
            if until is not None:
                results = self._sample_until(session, results, until, max_samples)
        return results if several else results[0]

    def prepare(
        self,
        image: ImageLike | MaskedImage,
        *,
        segments: SegmentsLike = None,
        region: Tensor | ArrayLike | None = None,
        preprocessed: bool = False,
        digest: str = "",
    ) -> MaskedImage:
        """Decode, preprocess, segment and fill an image. It runs no model; threads may share it.

        With an earlier result's `input_digest`, a large JPEG is decoded as far as it was then.
        """
        if isinstance(image, MaskedImage):
            if segments is None and region is None:
                return image
            x, colours, crop = image.input, image.colours, image.crop
        else:
            x, colours, crop = self._preprocess(image, preprocessed, digest)
        photo = colours.photo(x)
        unfilled = MaskedImage(x, photo, colours, segment(photo, segments, region), x, "", crop)
        return unfilled.with_fill(self.fill)

    def record(
        self,
        image: MaskedImage,
        targets: Sequence[Target] | Top = (None,),
        n_samples: int = defaults.SAMPLES,
        seed: int = 0,
    ) -> list[Record]:
        """Do the model's part of `explain` alone. `Explanation.fit` does the rest, anywhere."""
        with self._recording(image, targets, n_samples, seed, SAME) as (_, records):
            return records

    def extend(
        self,
        explanation: Explanation,
        image: ImageLike | MaskedImage,
        n_samples: int | None = None,
        *,
        until: StoppingRule | None = None,
        max_samples: int = defaults.MAX_SAMPLES,
        preprocessed: bool = False,
    ) -> Explanation:
        """Return an explanation with more samples. No model call is repeated.

        Args:
            explanation: Made with this model. Its own fill, prior and kernel are kept.
            image: The image that it explains.
            n_samples: How many masks to add.
            until: Then sample on until this rule is met, up to `max_samples` in all.
            max_samples: Where `until` gives up.
            preprocessed: As in `explain`.
        """
        was = explanation.settings
        if n_samples is None and until is None:
            raise ValueError("Say how far to extend, with n_samples or until.")
        added = limits.whole_number("n_samples", n_samples or 0, 0, limits.MAX_SAMPLES)
        total = limits.check_samples(was.n_samples + added, len(explanation.partition))
        _check_rule(until, total, max_samples)
        masked = self.prepare(
            image, segments=explanation.segments, preprocessed=preprocessed, digest=was.input_digest
        )
        if was.fill not in ("custom", masked.fill_name):
            masked = masked.with_fill(was.fill)
        if masked.digest() != was.input_digest:
            raise ValueError(
                "The image, its preprocessing or the custom fill differs from the explanation's. "
                "Give the same ones, or explain anew."
            )
        with self.runner.active(was.seed):
            if self.runner.weights_digest != was.weights_digest:
                raise ValueError(
                    "The model's weights or extra arguments differ from those that were "
                    "explained. Explain anew."
                )
            session = Session.resume(
                self.runner,
                masked,
                [explanation.target],
                Readout(was.task, was.returns),
                was.precision if was.tuned else None,
                self.batch_size,
            )
            results = self._grow(session, [explanation], total) if added else [explanation]
            if until is not None:
                results = self._sample_until(session, results, until, max_samples)
        return results[0]

    @contextlib.contextmanager
    def _recording(
        self,
        image: MaskedImage,
        targets: Sequence[Target] | Top,
        n_samples: int,
        seed: int,
        prior: PriorLike,
    ) -> Iterator[tuple[Session, list[Record]]]:
        """Yield a record for each target, and the session, still open, that made them."""
        n_samples = limits.check_samples(n_samples, len(image.segments))
        seed = limits.check_seed(seed)
        prior = self.prior if prior is SAME else prior
        check_prior(prior)
        estimator = choose_estimator(self.estimator, prior)
        design = "paired" if estimator == "proxy" else "random"
        masks = _DESIGNS[design](n_samples, len(image.segments), seed)
        with self.runner.active(seed):
            session = Session.start(self.runner, image, targets, self.batch_size, masks)
            priors = [compute_prior(prior, session, target) for target in session.targets]
            scores = self._score(session, masks)
            regression = session.readout.task == "regression"
            settings = Settings(
                model=self.model.name,
                weights_digest=self.runner.weights_digest,
                input_digest=image.digest(),
                task=session.readout.task,
                returns=session.readout.returns,
                output="value" if regression else self.output,
                fill=image.fill_name,
                kernel_width=self.kernel_width,
                estimator=estimator,
                design=design,
                seed=seed,
                versions=dict(library_versions()),
                **_run_settings(session, n_samples),
            )
            prediction = session.prediction if regression else session.prediction.sigmoid()
            records = [
                Record(
                    target=target,
                    label=session.names[target],
                    prediction=float(prediction[target]),
                    photo=image.photo,
                    partition=image.segments,
                    samples=Samples(masks, column.contiguous(), settings.output == "probability"),
                    prior=resolved,
                    model_calls=session.calls,
                    settings=settings,
                )
                for target, column, resolved in zip(session.targets, scores.T, priors, strict=True)
            ]
            yield session, records

    def _score(self, session: Session, masks: Tensor) -> Tensor:
        with progress_bar(len(masks), "masks", self.progress) as bar:
            session.advance = bar.update
            return session.scores(masks)

    def _grow(self, session: Session, results: list[Explanation], total: int) -> list[Explanation]:
        """Return the explanations with the next masks of their design, up to `total` in all."""
        was, calls = results[0].settings, session.calls
        masks = _DESIGNS[was.design](total, len(results[0].partition), was.seed)[was.n_samples :]
        scores = self._score(session, masks)
        grown = (
            replace(
                result,
                samples=result.samples.extended(masks, column),
                model_calls=result.model_calls + session.calls - calls,
                settings=replace(was, **_run_settings(session, total)),
            )
            for result, column in zip(results, scores.T, strict=True)
        )
        return [Explanation.fit(record) for record in grown]

    def _sample_until(
        self, session: Session, results: list[Explanation], rule: StoppingRule, cap: int
    ) -> list[Explanation]:
        cap = min(cap, limits.most_samples(len(results[0].partition)))
        while not (met := all(rule.met(result.posterior) for result in results)):
            count = results[0].settings.n_samples
            if count >= cap:
                break
            results = self._grow(session, results, min(cap, next_count(count)))
        stopped = rule.reason if met else "cap"
        return [replace(r, settings=replace(r.settings, stopped=stopped)) for r in results]


def as_explainer(model: Any) -> BayLime:
    """Return a `BayLime` as it is, and a default one for any model."""
    return model if isinstance(model, BayLime) else BayLime(model)


def _run_settings(session: Session, n_samples: int) -> dict[str, Any]:
    forward = session.forward
    return {
        "n_samples": n_samples,
        "stopped": "n_samples",
        "device": str(forward.device),
        "precision": forward.precision,
        "tuned": forward.tuned,
        "compiled": forward.compiled,
        "batch_size": session.batch_size,
    }


def _check_rule(rule: object, n_samples: int, cap: int) -> None:
    if rule is None:
        return
    if not isinstance(rule, StoppingRule):
        raise ValueError(f"until is {rule!r}. Give TopSettled(k) or Tolerance(width).")
    limits.whole_number("max_samples", cap, n_samples, limits.MAX_SAMPLES)
