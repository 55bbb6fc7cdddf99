"""`lime.lime_image`, with our masks and estimator, and with credible intervals."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..base import defaults, limits
from ..base.devices import on_cpu
from ..bayes import selection
from ..bayes.samples import kernel_weights
from ..games.designs import paired_masks, random_masks
from ..results.record import geometry_of
from ..results.weights import Surrogate
from .layouts import channel_axis, default_segments
from .queries import Array, ClassifierFn, distances, hidden_image, partition_of, query
from .wrappers.scikit_image import SegmentationAlgorithm

__all__ = ["ImageExplanation", "LimeImageExplainer", "SegmentationAlgorithm"]

_FEWEST_PAIRED = 5  # samples: the whole image and two pairs


class ImageExplanation:
    """What `explain_instance` returns. Each dict has the explained classes as its keys.

    Attributes:
        image: The image, with its channels last.
        segments: Its (H, W) label map.
        top_labels: The classes, likeliest first. Set only if `top_labels` was asked for.
        local_exp: (segment, weight) pairs, the largest |weight| first.
        intercept: The surrogate's output with its segments hidden.
        score: The surrogate's kernel-weighted R² on the samples, for the class explained last,
            which with `top_labels` is the likeliest.
        local_pred: (1,), the surrogate's output for the whole image, for that class.
        scores, local_preds: Those two for every class.
        surrogates: The posteriors, with `std`, `probability_positive` and `top`.
    """

    top_labels: list[Any]
    score: float

    def __init__(self, image: Array, segments: Array) -> None:
        self.image, self.segments = image, segments
        self.local_exp: dict[Any, list[tuple[Any, Any]]] = {}
        self.intercept: dict[Any, Any] = {}
        self.local_pred: Array | None = None
        self.scores: dict[Any, float] = {}
        self.local_preds: dict[Any, Array] = {}
        self.surrogates: dict[Any, Surrogate] = {}

    def intervals(self, label: int, level: float = 0.95) -> list[tuple[int, float, float]]:
        """Return (segment, low, high) credible intervals, in the order of `local_exp[label]`."""
        order = [int(segment) for segment, _ in self._weights(label)]
        surrogate = self.surrogates[label]
        ends = torch.stack(surrogate.interval(level), 1).tolist()
        by_segment = dict(zip(surrogate.labels.tolist(), ends, strict=True))
        return [(s, by_segment[s][0], by_segment[s][1]) for s in order]

    def get_image_and_mask(
        self,
        label: int,
        positive_only: bool = True,
        negative_only: bool = False,
        hide_rest: bool = False,
        num_features: int = 5,
        min_weight: float = 0.0,
    ) -> tuple[Array, Array]:
        """Return an image and an (H, W) mask of the top segments, for `mark_boundaries`.

        Args:
            label: The class.
            positive_only: Mark only segments that speak for it, with 1.
            negative_only: Mark only segments that speak against it, with 1. With neither, both
                are marked: for it with 1 and in green, against it with −1 and in red.
            hide_rest: Set all other pixels to zero, in a float64 image.
            num_features: The most segments to mark.
            min_weight: The least |weight| to mark.
        """
        pairs = self._weights(label)
        if positive_only and negative_only:
            raise ValueError("Both signs are asked for alone. Pass positive_only=False.")
        tinted = not (positive_only or negative_only)
        if tinted:
            top = pairs[:num_features]
            marks = [(s, -1 if w < 0 else 1) for s, w in top if abs(w) >= min_weight]
        else:
            sign = 1 if positive_only else -1
            marks = [(s, 1) for s, w in pairs if sign * w > max(min_weight, 0)][:num_features]
        image = self.image.repeat(3, -1) if tinted and self.image.shape[-1] == 1 else self.image
        picture = np.zeros(image.shape) if hide_rest else image.copy()
        # −1 needs a signed dtype.
        signed = np.int64 if tinted and self.segments.dtype.kind in "ub" else None
        mask = np.zeros_like(self.segments, dtype=signed)
        for mark, channel in ((-1, 0), (1, 1)):
            inside = np.isin(self.segments, [s for s, m in marks if m == mark])
            mask[inside] = np.array(mark).astype(mask.dtype)
            picture[inside] = image[inside]
            if tinted and inside.any():
                picture[inside, channel] = image.max()
        return picture, mask

    def _weights(self, label: int) -> list[tuple[Any, Any]]:
        if label not in self.local_exp:
            explained = ", ".join(map(str, self.local_exp))
            raise KeyError(f"Class {label} was not explained. Choose from: {explained}.")
        return self.local_exp[label]


class LimeImageExplainer:
    """Explains a function of NumPy images. It takes the arguments of `lime`'s class.

    Args:
        kernel_width: How fast a mask's weight falls with its distance from the whole image.
        kernel: `kernel(distances, kernel_width=…)` gives the masks' weights. By default
            exp(−distance² / 2 kernel_width²).
        verbose: Print each surrogate's intercept and prediction beside the model's.
        feature_selection: How to keep `num_features` segments: "forward_selection",
            "highest_weights", "lasso_path", "none", or "auto": forward for up to six.
        random_state: A seed for the masks, None being 0, so that every call gives the same
            answer; or a NumPy `RandomState` or `Generator`, from which each call draws a seed.
    """

    def __init__(
        self,
        kernel_width: float = defaults.KERNEL_WIDTH,
        kernel: Callable[..., ArrayLike] | None = None,
        verbose: bool = False,
        feature_selection: str = "auto",
        random_state: Any = None,
    ) -> None:
        limits.one_of("feature_selection", feature_selection, selection.SELECTIONS)
        self.kernel_width = limits.check_kernel_width(float(kernel_width))
        self.kernel, self.verbose = kernel, verbose
        self.feature_selection, self.random_state = feature_selection, random_state

    @on_cpu()
    def explain_instance(
        self,
        image: ArrayLike,
        classifier_fn: ClassifierFn,
        labels: Iterable[int] = (1,),
        hide_color: ArrayLike | None = None,
        top_labels: int | None = 5,
        num_features: int = 100000,
        num_samples: int = 1000,
        batch_size: int = 10,
        segmentation_fn: Callable[[Array], ArrayLike] | None = None,
        distance_metric: str | Callable[..., float] = "cosine",
        model_regressor: Any = None,
        random_seed: int | None = None,
        progress_bar: bool = True,
    ) -> ImageExplanation:
        """Return the explanation of one image.

        Args:
            image: (H, W, C) of any dtype and range. (H, W) is repeated to three channels. The
                channels may also come first, and the image may be a volume.
            classifier_fn: From a batch of images of that dtype and layout to (B, K) scores of any
                scale.
            labels: The classes to explain, if `top_labels` is None.
            hide_color: What hidden segments show: a value, a colour or an image. By default
                each segment's mean colour.
            top_labels: Explain so many of the classes that score highest.
            num_features: The most segments in an explanation.
            num_samples: Images shown to `classifier_fn`, of which the first is the whole one.
            batch_size: Images in each call.
            segmentation_fn: From the image to an (H, W) label map. By default quickshift.
            distance_metric: Between a mask and the whole image: a metric of scikit-learn's
                `pairwise_distances`, or a function of two vectors.
            model_regressor: Fits the reported weights in place of our estimator. It needs `fit`
                and `score` with `sample_weight`, `predict`, `coef_` and `intercept_`.
            random_seed: Has no effect, as in `lime` with current scikit-image: quickshift
                always breaks its ties the same way.
            progress_bar: Show one during long work in terminals and notebooks.
        """
        count = limits.whole_number("num_features", num_features, 1, 2**62)
        given = _as_image(image)
        label_map = np.asarray(segmentation_fn(given)) if segmentation_fn else None
        axis = channel_axis(given.shape, None if label_map is None else label_map.shape)
        image = given if axis == -1 else np.moveaxis(given, axis, -1)
        if hide_color is not None and np.ndim(hide_color) == image.ndim:
            hide_color = np.moveaxis(np.asarray(hide_color), axis, -1)
        result = ImageExplanation(
            image, default_segments(image) if label_map is None else label_map
        )
        partition = partition_of(image, result.segments)
        usual = self.kernel is None and distance_metric == "cosine"
        paired = usual and limits.check_samples(num_samples) >= _FEWEST_PAIRED
        masks = self._masks(num_samples, len(partition), paired)
        weights = self._weigh(masks, distance_metric)
        hidden = hidden_image(image, partition, hide_color)
        outputs = query(
            classifier_fn, image, hidden, partition, masks, batch_size, progress_bar, axis
        )
        if top_labels:
            labels = list(np.argsort(outputs[0].numpy())[-top_labels:])
            result.top_labels = labels[::-1]
        geometry, method = geometry_of(partition), self.feature_selection
        for label in labels:
            column = _column(outputs, label)
            if paired:
                kept, posterior = selection.fit_default(
                    masks, column, self.kernel_width, geometry, method, count
                )
            else:
                kept, posterior = selection.fit_weighted(masks, column, weights, method, count)
            result.surrogates[label] = Surrogate(partition.labels[kept], posterior)
            data = masks[:, kept].long().numpy(), column.numpy(), weights.numpy()
            _report(result, label, model_regressor, *data)
            if self.verbose:
                print("Intercept", result.intercept[label])
                print("Prediction_local", result.local_pred)
                print("Right:", float(column[0]))
        return result

    @on_cpu()
    def data_labels(
        self,
        image: Array,
        fudged_image: Array,
        segments: Array,
        classifier_fn: ClassifierFn,
        num_samples: int,
        batch_size: int = 10,
        progress_bar: bool = True,
    ) -> tuple[Array, Array]:
        """Return (N, S) masks of 0 and 1, the first all ones, and their (N, K) outputs."""
        partition = partition_of(image, segments)
        masks = self._masks(num_samples, len(partition), paired=True)
        outputs = query(
            classifier_fn, image, fudged_image, partition, masks, batch_size, progress_bar
        )
        return masks.long().numpy(), outputs.numpy()

    def _masks(self, n_samples: int, n_segments: int, paired: bool) -> Tensor:
        n_samples = limits.check_samples(n_samples, n_segments)
        state = self.random_state
        if hasattr(state, "bytes"):  # a RandomState, a Generator or numpy.random itself
            state = int.from_bytes(state.bytes(8))
        seed = 0 if state is None else limits.whole_number("random_state", state, 0, 2**64 - 1)
        masks = (paired_masks if paired else random_masks)(n_samples - 1, n_segments, seed)
        return torch.cat([masks.new_ones(1, n_segments), masks])

    def _weigh(self, masks: Tensor, metric: str | Callable[..., float]) -> Tensor:
        if self.kernel is None and metric == "cosine":
            return kernel_weights(masks, self.kernel_width)
        far = distances(masks, metric)
        if self.kernel is None:
            weights = np.exp(-0.5 * (far / self.kernel_width) ** 2)
        else:
            weights = np.array(self.kernel(far, kernel_width=self.kernel_width), float)
        if weights.shape != far.shape or not 0 <= weights.min() < weights.sum() < np.inf:
            raise ValueError(
                "The masks' weights are NaN, negative or all zero. Give a kernel and a "
                "distance_metric that make one finite weight >= 0 of each distance."
            )
        return torch.from_numpy(weights)


def _as_image(image: ArrayLike) -> Array:
    pixels = np.asarray(image)
    if pixels.ndim < 2 or pixels.dtype.kind not in "buif":
        raise ValueError(
            f"The image is a {type(image).__name__} of shape {pixels.shape}. Give an (H, W, C) "
            "or (H, W) array of numbers."
        )
    limits.check_pixels(sorted(pixels.shape)[-2:])
    return np.stack([pixels] * 3, -1) if pixels.ndim == 2 else pixels


def _column(outputs: Tensor, label: int) -> Tensor:
    width = outputs.shape[1]
    column = outputs[:, limits.whole_number("A label", label, -width, width - 1)].contiguous()
    if not column.isfinite().all():
        raise ValueError(
            f"classifier_fn gave NaN or infinity for class {label} on "
            f"{int((~column.isfinite()).sum())} images. Check it, or try another hide_color."
        )
    return column


def _report(
    result: ImageExplanation, label: int, regressor: Any, x: Array, y: Array, weights: Array
) -> None:
    """Set `lime`'s attributes for a class, from its surrogate or from the user's regressor."""
    surrogate = result.surrogates[label]
    if regressor is None:
        slopes, intercept = surrogate.weights.numpy(), np.float64(surrogate.intercept)
        fitted = x @ slopes + intercept
        score, whole = selection.weighted_r2(y, fitted, weights), fitted[:1].copy()
    else:
        regressor.fit(x, y, sample_weight=weights)
        slopes, intercept = regressor.coef_, regressor.intercept_
        score, whole = regressor.score(x, y, sample_weight=weights), regressor.predict(x[:1])
    pairs = zip(surrogate.segment_labels.numpy(), slopes, strict=True)
    result.local_exp[label] = sorted(pairs, key=lambda pair: -abs(pair[1]))
    result.intercept[label] = intercept
    result.score = result.scores[label] = score
    result.local_pred = result.local_preds[label] = whole
