"""The explainers that can be compared, each on the same segments, fill and budget."""

import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from captum import attr
from torch import Tensor, nn

from ..bayes.prior import Prior
from ..bayes.samples import kernel_weights
from ..bayes.selection import ridge
from ..explainer import BayLime
from ..games.game import CALLS_PER_PASS, Game
from ..games.images import ImageGame
from ..image.arrays import resize
from ..metrics.attribution import Attribution
from ..metrics.removals import Removals
from ..models.copies import private_copy
from ..models.survey import survey
from ..priors import gradients
from ..results.explanation import SAME, Explanation

_MOST_STEPS = 50  # Captum's default for Integrated Gradients


@dataclass(frozen=True, eq=False)
class Job:
    """One target of one image to explain, with `explainer`'s settings and `budget` masks."""

    explainer: BayLime
    removals: Removals
    budget: int
    seed: int

    @property
    def game(self) -> ImageGame:
        """The game of the image and the target, which counts the model calls."""
        return self.removals.game


Peer = Callable[[Job], Attribution]


def paper_prior(job: Job, full: bool) -> Prior:
    """Return a prior for the paper's partial or full mode, which need one in the output's units.

    μ₀ is Grad-CAM, scaled to sum to the output's fall when all is hidden.
    λ = S / ‖μ₀‖² lets each weight be off by a typical one, and α = 4 / ‖μ₀‖² expects as much
    noise as μ₀ predicts signal.
    """
    cam, nothing = gradcam(job), torch.zeros(1, len(job.removals), dtype=torch.bool)
    mean = cam / cam.sum() * (job.removals.whole - job.removals.ask(nothing))
    energy = float(mean.square().sum())
    if not energy > 0:
        raise ValueError("This mode has no prior: Grad-CAM is zero, or the fill changes nothing.")
    return Prior(mean, len(mean) / energy, 4 / energy if full else None)


def _ours(job: Job, estimator: str | None = None, prior: Any = SAME) -> Explanation:
    explainer = replace(
        job.explainer, estimator=estimator or job.explainer.estimator, progress=False
    )
    target = job.game.aims[0].target
    return explainer.explain(
        job.game.image, target=target, n_samples=job.budget, seed=job.seed, prior=prior
    )


def _given_precision(job: Job, full: bool) -> Attribution:
    return _ours(job, "linear", paper_prior(job, full))


class _Surrogate:
    """What Captum's Lime fits. Its own surrogates need scikit-learn."""

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def fit(self, loader: Any) -> None:
        masks, outputs, weights = loader.dataset.tensors
        self.coefficients = ridge(masks, outputs, weights, self.penalty)

    def representation(self) -> Tensor:
        return self.coefficients


def _on_masks(job: Job, build: Callable[[Any], Any], **options: Any) -> Tensor:
    """Run a Captum method on the mask itself, so that it gets our fast model calls too."""
    method = build(lambda masks: job.removals.ask(masks.bool()))
    return method.attribute(torch.ones(1, len(job.removals)), baselines=0.0, **options).flatten()


def _lime(job: Job) -> Tensor:
    # Captum's default, a lasso with a kernel on pixels, sets most weights of a probability to zero.
    def similarity(_image: Tensor, _masked: Tensor, mask: Tensor, **_: Any) -> Tensor:
        return kernel_weights(mask, job.explainer.kernel_width)

    build = partial(attr.Lime, interpretable_model=_Surrogate(1.0), similarity_func=similarity)
    return _regression(job, build)


def _kernel_shap(job: Job) -> Tensor:
    def build(function: Any) -> Any:
        method = attr.KernelShap(function)
        method.interpretable_model = _Surrogate(0.0)
        return method

    return _regression(job, build)


def _regression(job: Job, build: Callable[[Any], Any]) -> Tensor:
    count = job.budget
    return _on_masks(
        job, build, n_samples=count, perturbations_per_eval=count, return_input_shape=False
    )


def _shapley_sampling(job: Job) -> Tensor:
    size = len(job.removals)
    orders = max(1, (job.budget - 1) // size)
    return _on_masks(job, attr.ShapleyValueSampling, n_samples=orders, perturbations_per_eval=size)


def _feature_ablation(job: Job) -> Tensor:
    return _on_masks(job, attr.FeatureAblation, perturbations_per_eval=len(job.removals))


def from_function(function: Callable[..., Attribution], isolated: bool = False) -> Peer:
    """Return the peer that calls `function(model, x, target)`.

    `model` maps a batch to its (N, K) outputs, and `x` is the (1, C, H, W) input. For a target that
    is no class, the one output is its score. The function is also given
    those of `segments`, `baseline`, `budget`, `batch_size` and `seed` that it names.
    If `isolated`, the model has weights of its own, which the function may change.
    """
    wanted = inspect.signature(function).parameters

    def run(job: Job) -> Attribution:
        game, image, (aim,) = job.game, job.game.image, job.game.aims
        is_class = isinstance(aim.target, int)

        def read(raw: Any, count: int) -> Tensor:
            if not is_class:
                return game.read(raw, count)
            table = game.outputs(raw, count).table
            if aim.readout.task != "binary":
                return table
            return torch.cat([int(aim.readout.returns == "probabilities") - table, table], 1)

        def call(through: Game, _: gradients.Score, x: Tensor) -> Attribution:
            extras = {
                "segments": image.segments.index.to(x.device, copy=True),
                "baseline": image.fill[None].to(x, copy=True),
                "budget": job.budget,
                "batch_size": through.rows_at_once,
                "seed": job.seed,
            }
            if through.forward is not game.reference.forward:  # it is a copy, so it can be copied
                through = _disposable(through, isolated)
            evaluate = replace(through, read=read).evaluate
            model = gradients.Scoring(through.forward.layers, lambda batch: evaluate(batch.clone()))
            named = {name: value for name, value in extras.items() if name in wanted}
            return function(model, x, aim.target if is_class else 0, **named)

        try:
            return gradients.differentiate(game, 0, call)
        except gradients.NoGradientError as error:  # its advice is about priors
            raise error.__cause__ or error from None

    return run


def _disposable(game: Game, isolated: bool) -> Game:
    """Return the game on modules of its own, since DeepLift and its like leave things on them."""
    forward = game.forward
    net = private_copy(forward.layers, forward.device if isolated else None, forward.dtype)
    for module in net.modules():
        if getattr(module, "inplace", None) is True:  # backward hooks refuse these
            module.inplace = False  # type: ignore[assignment]
    return replace(game, forward=replace(forward, net=net, held=survey(net)))


def gradcam(job: Job) -> Tensor:
    """Return the standard Grad-CAM, of the model's own output and with ReLU, summed by segment."""
    layer, segments = gradients.gradcam_layer(job.game), job.game.image.segments

    def method(model: Any, x: Tensor, target: int) -> Tensor:
        return gradients.gradcam_map(model.net, layer, lambda batch: model(batch)[:, target], x)

    cam = from_function(method)(job)
    return segments.sum(resize(cam.relu().double(), tuple(segments.index.shape)))


def _integrated_gradients(
    model: nn.Module, x: Tensor, target: int, baseline: Tensor, budget: int, batch_size: int
) -> Tensor:
    steps = max(2, min(_MOST_STEPS, budget // CALLS_PER_PASS))
    size = max(1, batch_size // 2)
    method = attr.IntegratedGradients(model)
    return method.attribute(x, baseline, target, n_steps=steps, internal_batch_size=size)


def _deeplift(model: nn.Module, x: Tensor, target: int, baseline: Tensor) -> Tensor:
    return attr.DeepLift(model).attribute(x.requires_grad_(), baseline, target)


def _plain(method: Any, model: nn.Module, x: Tensor, target: int) -> Tensor:
    return method(model).attribute(x.requires_grad_(), target=target)


def _random(job: Job) -> Tensor:
    # Seeded by the image too: one fixed vector would look perfectly insensitive to noise.
    image = zlib.crc32(job.game.image.digest().encode())
    return torch.from_numpy(np.random.default_rng([job.seed, image]).normal(size=len(job.removals)))


PEERS: dict[str, Peer] = {
    "baylime": _ours,
    "baylime_no_prior": partial(_ours, prior=None),
    "baylime_non_informative": partial(_ours, estimator="linear", prior=None),
    "baylime_partial": partial(_given_precision, full=False),
    "baylime_full": partial(_given_precision, full=True),
    "baylime_learned_trust": partial(_ours, estimator="linear", prior="gradcam"),
    "lime": _lime,
    "kernel_shap": _kernel_shap,
    "shapley_sampling": _shapley_sampling,
    "feature_ablation": _feature_ablation,
    "gradcam": gradcam,
    "integrated_gradients": from_function(_integrated_gradients),
    "deeplift": from_function(_deeplift),
    "saliency": from_function(partial(_plain, attr.Saliency)),
    "input_x_gradient": from_function(partial(_plain, attr.InputXGradient)),
    "random": _random,
}
