"""The explainer: image → segments → masks → model → posterior."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from .base import defaults, limits
from .base.devices import on_cpu
from .base.errors import ChangedError
from .bayes.estimators import choose_estimator
from .bayes.stopping import FIRST_COUNT, StoppingRule, next_count
from .games.designs import paired_masks, random_masks
from .games.game import Game
from .games.images import ImageGame, Watch
from .games.targets import Mistake, Target, Top
from .image.fills import FillLike
from .image.maps import MapLike
from .image.masked import MaskedImage
from .image.segments import SegmentsLike, segment
from .models.classifier import Bare, Classifier
from .models.inputs import ImageLike, Preprocessor
from .models.readout import Readout
from .models.runner import Runner
from .priors.cells import Reader
from .priors.features import Features
from .priors.maps import PriorLike
from .priors.sources import check_prior, compute_prior
from .results.attributions import attribute_batch
from .results.explanation import SAME, Explanation
from .results.record import Class, Record, Settings, library_versions

_DESIGNS = {"paired": paired_masks, "random": random_masks}

Targets = list[Any] | tuple[Any, ...] | range | Top


@dataclass(frozen=True, eq=False, repr=False)
class BayLime:
    """Explains one model's predictions. The model and torch's global state are left as found.

    It is frozen. `dataclasses.replace` makes a variant, which shares the model's tuned copies.

    Attributes:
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
        cells: Read a CNN's last map of features cell by cell, which halves the calls needed.
        device: Used, or else the call fails. By default a GPU, if the model can run on one.
        precision: "auto", "float32", "float16" or "bfloat16", for a private copy of the model.
            A copy that disagrees with the model gives way to float32, then to the model itself.
        batch_size: By default chosen from the device and the image. Halved if memory runs out.
        compile: Run the copy under `torch.compile`.
        progress: Show a bar during long work. None shows one in terminals and notebooks.
    """

    model: Any
    _: KW_ONLY
    prior: PriorLike = "auto"
    fill: FillLike = defaults.FILL
    output: str = "probability"
    kernel_width: float = defaults.KERNEL_WIDTH
    estimator: str = "auto"
    cells: bool = True
    device: str | torch.device | None = None
    precision: str = "auto"
    batch_size: int | None = None
    compile: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        check_prior(self.prior)
        limits.one_of("output", self.output, defaults.OUTPUTS)
        limits.one_of("estimator", self.estimator, defaults.ESTIMATORS)
        if isinstance(self.fill, str):
            limits.one_of("fill", self.fill, defaults.FILLS)
        model = self.model if isinstance(self.model, Classifier) else Bare(self.model)
        self._runner: Runner
        self._preprocess: Preprocessor
        vars(self).update(
            model=model,
            kernel_width=limits.check_kernel_width(self.kernel_width),
            _runner=Runner(model, self.device, self.precision, self.batch_size, self.compile),
            _preprocess=Preprocessor(model, bare=isinstance(model, Bare)),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def runs_on(self) -> torch.device:
        """The device that the model is meant to run on."""
        return self._runner.device

    @on_cpu()
    def weights_digest(self) -> str:
        """Return the checksum of the model's weights, as in `Settings`."""
        with self._runner.active():
            return self._runner.weights_digest()

    @overload
    def explain(
        self, image: ImageLike | MaskedImage, *, target: Target = None, **options: Any
    ) -> Explanation: ...

    @overload
    def explain(
        self, image: ImageLike | MaskedImage, *, target: Targets, **options: Any
    ) -> list[Explanation]: ...

    @on_cpu()  # type: ignore[misc]
    def explain(
        self,
        image: ImageLike | MaskedImage,
        *,
        target: Target | Targets = None,
        segments: SegmentsLike = None,
        n_samples: int | None = None,
        seed: int = 0,
        prior: PriorLike = SAME,
        region: MapLike | None = None,
        until: StoppingRule | None = None,
        max_samples: int = defaults.SAMPLES_CAP,
        preprocessed: bool = False,
    ) -> Explanation | list[Explanation]:
        """Return the `Explanation` of one target, or a list of them for several.

        Args:
            image: A path, PIL image or array for a `Classifier`; the preprocessed (C, H, W)
                tensor for a bare model; or what `prepare` returned.
            target: A class index or name; a `Contrast`, `Box`, `Pixels` or `SimilarTo`; or a
                function from a batch's raw outputs to (N,) values. None is what the model ranks
                highest. A list, or `Top(k)`, explains several from one set of model calls.
            segments: A count; "slic", "quickshift", "felzenszwalb" or "grid", with ":count" if
                wanted; a label map, as an array or a file, at the size of the model's input or of
                the image; or a function that makes one.
            n_samples: How many masks: by default 256 where cells are read, and 512 elsewhere. With
                `until`, how many to start with: 256.
            seed: Of the masks.
            prior: For this image, in place of the explainer's.
            region: A boolean map, given in the same ways. Pixels outside it are never hidden.
            until: `TopSettled(k)` or `Tolerance(width)`: sample on until it is met.
            max_samples: Where `until` gives up.
            preprocessed: The image is already the model's input.
        """
        if n_samples is None and until is not None:
            n_samples = min(FIRST_COUNT, max_samples)
        if n_samples is not None:
            _check_rule(until, limits.check_samples(n_samples), max_samples)
        if isinstance(target, Tensor | np.ndarray):
            target = target.tolist()
        several = isinstance(target, list | tuple | range | Top)
        masked = self.prepare(image, segments=segments, region=region, preprocessed=preprocessed)
        targets: Any = target if several else [target]
        with self._recording(masked, targets, n_samples, seed, prior) as (game, records):
            results = [Explanation.fit(record) for record in records]
            if until is not None:
                results = self._sample_until(game, results, until, max_samples)
        return results if several else results[0]

    def attribute(self, inputs: Tensor | np.ndarray, target: Any = None, **options: Any) -> Tensor:
        """Return a preprocessed batch's heat maps as a tensor of its shape, as Captum does.

        Args:
            inputs: (N, C, H, W). Every channel of a pixel gets its segment's weight.
            target: One for all images, or a list or tensor with one for each.
            **options: Those of `explain`, for every image.
        """
        explain = partial(self.explain, **options | {"preprocessed": True})
        return attribute_batch(explain, inputs, target)

    @on_cpu()
    def prepare(
        self,
        image: ImageLike | MaskedImage,
        *,
        segments: SegmentsLike = None,
        region: MapLike | None = None,
        preprocessed: bool = False,
        digest: str = "",
    ) -> MaskedImage:
        """Decode, preprocess, segment and fill an image. It runs no model; threads may share it.

        With an earlier result's `input_digest`, a large JPEG is decoded as far as it was then.
        """
        if not isinstance(image, MaskedImage):
            image = self._preprocess(image, preprocessed, digest)
        elif segments is None and region is None:
            return image
        partition = segment(image.photo, segments, region, image.frame)
        return replace(image, segments=partition).with_fill(self.fill)

    @on_cpu()
    def record(
        self,
        image: MaskedImage,
        targets: Sequence[Target] | Top = (None,),
        n_samples: int | None = None,
        seed: int = 0,
    ) -> list[Record]:
        """Do the model's part of `explain` alone. `Explanation.fit` does the rest, anywhere.

        The records also hold the network's features under each segment, for finding patterns.
        """
        seen = Features(image)
        with self._recording(image, targets, n_samples, seed, SAME, seen.watch) as (_, records):
            features = seen.by_segment()
        return [replace(record, features=features) for record in records]

    @on_cpu()
    def extend(
        self,
        explanation: Explanation,
        image: ImageLike | MaskedImage,
        n_samples: int | None = None,
        *,
        until: StoppingRule | None = None,
        max_samples: int = defaults.SAMPLES_CAP,
        preprocessed: bool = False,
        target: Callable[[Any], Any] | None = None,
    ) -> Explanation:
        """Return an explanation with more samples. Eight old masks are asked again, as a check.

        Args:
            explanation: Made with this model. Its own fill, prior and kernel are kept.
            image: The image that it explains.
            n_samples: How many masks to add.
            until: Then sample on until this rule is met, up to `max_samples` in all.
            max_samples: Where `until` gives up.
            preprocessed: As in `explain`.
            target: The function that was the target, if the explanation comes from a file.
        """
        if not isinstance(explanation, Explanation):
            raise ValueError("extend takes one Explanation. Call it for each of a list.")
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
            raise ChangedError(
                "The image, its preprocessing or the custom fill differs from the explanation's. "
                "Give the same ones, or explain anew."
            )
        with self._runner.active(was.seed):
            if self._runner.weights_digest() != was.weights_digest:
                raise ChangedError(
                    "The model's weights or extra arguments differ from those that were "
                    "explained. Explain anew."
                )
            game = self._game(replace(masked, frame=explanation.frame))
            precision, alone = was.precision if was.tuned else None, was.batch_size == 1
            model = Readout(was.task, was.returns).declared_on(self.model)
            game.resume(model, target or explanation.target, explanation.samples, precision, alone)
            game.listener = Reader(game, self.cells, explanation.samples)
            explanation = replace(
                explanation, model_calls=explanation.model_calls + game.ledger.calls
            )
            results = self._grow(game, [explanation], total) if added else [explanation]
            if until is not None:
                results = self._sample_until(game, results, until, max_samples)
        return results[0]

    @contextlib.contextmanager
    def playing(
        self,
        image: MaskedImage,
        targets: Sequence[Target] | Top = (None,),
        seed: int = 0,
    ) -> Iterator[ImageGame]:
        """Yield the game of one image."""
        with on_cpu(), self._runner.active(seed):
            game = self._game(image)
            game.start(targets)
            yield game

    def _game(self, image: MaskedImage, watch: Watch = Game.__call__) -> ImageGame:
        def prepare(other: Any) -> MaskedImage:
            as_it_is = image.preprocessed and isinstance(other, Tensor | np.ndarray)
            return other if isinstance(other, MaskedImage) else self._preprocess(other, as_it_is)

        return ImageGame(self._runner, image, prepare, watch)

    @contextlib.contextmanager
    def _recording(
        self,
        image: MaskedImage,
        targets: Sequence[Target] | Top,
        n_samples: int | None,
        seed: int,
        prior: PriorLike,
        watch: Watch = Game.__call__,
    ) -> Iterator[tuple[ImageGame, list[Record]]]:
        """Yield a record for each target, and the game, still open, that made them."""
        most = defaults.SAMPLES if n_samples is None else n_samples
        most = limits.check_samples(most, len(image.segments))
        seed = limits.check_seed(seed)
        prior = self.prior if prior is SAME else prior
        check_prior(prior)
        estimator = choose_estimator(self.estimator, prior)
        design = "paired" if estimator == "proxy" else "random"
        masks = _DESIGNS[design](most, len(image.segments), seed)
        listed = () if isinstance(targets, Top) else targets
        truth = next((target.truth for target in listed if isinstance(target, Mistake)), None)
        with self._runner.active(seed):
            game = self._game(image, watch)
            game.probe(targets, masks, blank=True)
            game.listener = reader = Reader(game, self.cells and estimator == "proxy")
            if n_samples is None and reader.has_all_cells:
                masks = masks[: defaults.SAMPLES_WITH_CELLS]
            game.tune(masks)
            # A mistake comes last. It has no prior, which would cost calls.
            asked = len(listed) - 1 if truth else len(game.aims)
            priors = [
                compute_prior(prior if at < asked else None, game, at)
                for at in range(len(game.aims))
            ]
            scores = game.scores(masks, progress=self.progress)
            sampled = reader.first_samples(masks, scores, self.output == "probability")
            made = partial(
                Settings,
                model=self.model.name,
                weights_digest=self._runner.weights_digest(),
                input_digest=image.digest(),
                fill=image.fill_name,
                kernel_width=self.kernel_width,
                estimator=estimator,
                design=design,
                seed=seed,
                versions=dict(library_versions()),
                n_samples=len(masks),
                stopped="n_samples",
                **game.outcome(),
            )
            records = []
            for aim, whole, samples, resolved in zip(
                game.aims, game.whole, sampled, priors, strict=True
            ):
                readout, sight = aim.readout, game.sight
                output = self.output if readout.has_odds else "value"
                if output == "probability" and isinstance(aim.target, int):
                    readout.refuse_measurement(self.model, samples.scores, aim.target)
                top = int(sight.whole.argmax()) if readout.exclusive else None
                true = truth(sight.names) if truth and readout.exclusive else None
                record = Record(
                    target=aim.target,
                    label=aim.label,
                    prediction=float(whole.sigmoid() if readout.has_odds else whole),
                    photo=image.photo,
                    frame=image.frame,
                    partition=image.segments,
                    samples=samples,
                    prior=resolved,
                    model_calls=game.ledger.calls,
                    settings=_noted(
                        made(task=readout.task, returns=readout.returns, output=output), [aim.note]
                    ),
                    predicted_class=None if top is None else Class(top, sight.names[top]),
                    true_class=None if true is None else Class(true, sight.names[true]),
                )
                records.append(record)
            yield game, records

    def _grow(self, game: ImageGame, results: list[Explanation], total: int) -> list[Explanation]:
        """Return the explanations with the next masks of their design, up to `total` in all."""
        was, calls = results[0].settings, game.ledger.calls
        masks = _DESIGNS[was.design](total, len(results[0].partition), was.seed)[was.n_samples :]
        scores = game.scores(masks, progress=self.progress)
        sampled = game.listener.samples([result.samples for result in results], masks, scores)
        outcome = game.outcome()
        notes = outcome.pop("notes")
        outcome.update(n_samples=total, stopped="n_samples")
        grown = (
            replace(
                result,
                samples=samples,
                model_calls=result.model_calls + game.ledger.calls - calls,
                settings=_noted(replace(result.settings, **outcome), notes),
            )
            for result, samples in zip(results, sampled, strict=True)
        )
        return [Explanation.fit(record) for record in grown]

    def _sample_until(
        self, game: ImageGame, results: list[Explanation], rule: StoppingRule, cap: int
    ) -> list[Explanation]:
        cap = min(cap, limits.most_samples(len(results[0].partition)))
        while not (met := all(rule.met(result.posterior) for result in results)):
            count = results[0].settings.n_samples
            if count >= cap:
                break
            results = self._grow(game, results, min(cap, next_count(count)))
        stopped = rule.reason if met else "cap"
        return [replace(r, settings=replace(r.settings, stopped=stopped)) for r in results]


def as_explainer(model: Any) -> BayLime:
    """Return a `BayLime` as it is, and a default one for any model."""
    return model if isinstance(model, BayLime) else BayLime(model)


def _noted(settings: Settings, notes: Sequence[str]) -> Settings:
    return replace(settings, notes=tuple(filter(None, dict.fromkeys([*settings.notes, *notes]))))


def _check_rule(rule: object, n_samples: int, cap: int) -> None:
    if rule is None:
        return
    if not isinstance(rule, StoppingRule):
        raise ValueError(f"until is {rule!r}. Give TopSettled(k) or Tolerance(width).")
    limits.whole_number("max_samples", cap, n_samples, limits.MAX_SAMPLES)
