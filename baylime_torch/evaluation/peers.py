"""The explainers that can be compared, each on the same segments, fill and budget."""

import contextlib
import copy
import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from captum import attr
from torch import Tensor, nn

from ..bayes.prior import Prior
from ..bayes.samples import kernel_weights
from ..explainer import BayLime
from ..games.session import Session
from ..image.arrays import resize
from ..metrics.attribution import Attribution
from ..metrics.game import Game
from ..models import state
from ..models.forward import Forward
from ..priors import gradients
from ..results.explanation import SAME

_MOST_STEPS = 50  # Captum's default for Integrated Gradients


@dataclass(frozen=True, eq=False)
class Job:
    """One target of one image to explain. Model calls are counted on the game's session.

    Attributes:
        explainer: Gives the model and the settings.
        game: Of the image and the target.
        budget: How many masks may be scored.
        seed: For whatever is random.
    """

    explainer: BayLime
    game: Game
    budget: int
    seed: int

    @property
    def session(self) -> Session:
        """The game's session."""
        return self.game.session


Peer = Callable[[Job], Attribution]


def ridge(masks: Tensor, outputs: Tensor, weights: Tensor, penalty: float = 1.0) -> Tensor:
    """Return the (S,) coefficients of a weighted ridge regression with a free intercept.

    With kernel weights and a penalty of 1, this is the `lime` package's fit.
    """
    x, y, w = masks.double(), outputs.double(), weights.double()
    x, y = x - w @ x / w.sum(), y - y[0] - w @ (y - y[0]) / w.sum()
    gram = x.T @ (w[:, None] * x) + penalty * torch.eye(x.shape[1])
    return torch.linalg.lstsq(gram, (x.T @ (w * y))[:, None], driver="gelsd").solution[:, 0]


def paper_prior(job: Job, full: bool) -> Prior:
    """Return a prior for the paper's partial or full mode, which need one in the output's units.

    μ₀ is Grad-CAM, scaled to sum to the output's fall when all is hidden.
    λ = S / ‖μ₀‖² lets each weight be off by a typical one, and α = 4 / ‖μ₀‖² expects as much
    noise as μ₀ predicts signal.
    """
    cam, nothing = gradcam(job), torch.zeros(1, len(job.game), dtype=torch.bool)
    mean = cam / cam.sum() * (job.game.whole - job.game.ask(nothing))
    energy = float(mean.square().sum())
    if not energy > 0:
        raise ValueError("This mode has no prior: Grad-CAM is zero, or the fill changes nothing.")
    return Prior(mean, len(mean) / energy, 4 / energy if full else None)


def _ours(job: Job, estimator: str | None = None, prior: Any = SAME) -> Attribution:
    explainer = copy.copy(job.explainer)  # it shares the model's tuned copies
    explainer.estimator, explainer.progress = estimator or explainer.estimator, False
    (target,) = job.session.targets
    result = explainer.explain(
        job.session.image, target=target, n_samples=job.budget, seed=job.seed, prior=prior
    )
    job.session.calls += result.model_calls
    return result.weights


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
    method = build(lambda masks: job.game.ask(masks.bool()))
    return method.attribute(torch.ones(1, len(job.game)), baselines=0.0, **options).flatten()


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
    size = len(job.game)
    orders = max(1, (job.budget - 1) // size)
    return _on_masks(job, attr.ShapleyValueSampling, n_samples=orders, perturbations_per_eval=size)


def _feature_ablation(job: Job) -> Tensor:
    return _on_masks(job, attr.FeatureAblation, perturbations_per_eval=len(job.game))


class _Outputs(nn.Module):
    """The model's own (N, K) outputs, counted. One output is shown as two classes."""

    def __init__(self, forward: Forward, session: Session) -> None:
        super().__init__()
        self.net, self._forward, self._session = forward.net, forward, session

    def forward(self, batch: Tensor) -> Tensor:
        backward = batch.requires_grad and torch.is_grad_enabled()
        self._session.calls += len(batch) * (gradients.CALLS_PER_PASS if backward else 1)
        outputs = self._forward(batch.clone())  # the clone lets a model write to its input
        if self._session.readout.task != "binary":
            return outputs
        other = 1 - outputs if self._session.readout.returns == "probabilities" else -outputs
        return torch.cat([other, outputs], 1)


def from_function(function: Callable[..., Attribution], isolated: bool = False) -> Peer:
    """Return the peer that calls `function(model, x, target)`.

    `model` maps a batch to its (N, K) outputs, and `x` is the (1, C, H, W) input. The function is
    also given those of `segments`, `baseline`, `budget`, `batch_size` and `seed` that it names.
    If `isolated`, the model has weights of its own, which the function may change.
    """
    wanted = inspect.signature(function).parameters

    def run(job: Job) -> Attribution:
        session, image = job.session, job.session.image

        def call(forward: Forward, _: gradients.Score, x: Tensor) -> Attribution:
            extras = {
                "segments": image.segments.index.to(x.device, copy=True),
                "baseline": image.fill[None].to(x, copy=True),
                "budget": job.budget,
                "batch_size": session.batch_size,
                "seed": job.seed,
            }
            model = _Outputs(_disposable(forward, isolated), session)
            named = {name: value for name, value in extras.items() if name in wanted}
            return function(model, x, session.targets[0], **named)

        try:
            return gradients.differentiate(session, session.targets[0], call)
        except gradients.NoGradientError as error:  # its advice is about priors
            raise error.__cause__ or error from None

    return run


def _disposable(forward: Forward, isolated: bool) -> Forward:
    """Return the model on modules of its own, since DeepLift and its like leave things on them."""
    if isinstance(forward.net, nn.Module):
        with contextlib.suppress(Exception):  # what cannot be copied runs as it is
            net = state.private_copy(forward.net, share_tensors=not isolated)
            for module in net.modules():
                if getattr(module, "inplace", None) is True:  # backward hooks refuse these
                    module.inplace = False  # type: ignore[assignment]
            return Forward(forward.model, net, forward.device, forward.dtype)
    return forward


def gradcam(job: Job) -> Tensor:
    """Return the standard Grad-CAM, of the model's own output and with ReLU, summed by segment."""
    session, segments = job.session, job.session.image.segments
    layer = gradients.gradcam_layer(session, session.targets[0])

    def method(model: Any, x: Tensor, target: int) -> Tensor:
        return gradients.gradcam_map(model.net, layer, lambda batch: model(batch)[:, target], x)

    calls = session.calls
    cam = from_function(method)(job)
    session.calls = (
        calls + gradients.CALLS_PER_PASS
    )  # its input needs no gradient, but it takes one
    return segments.sum(resize(cam.relu().double(), tuple(segments.index.shape)))


def _integrated_gradients(
    model: nn.Module, x: Tensor, target: int, baseline: Tensor, budget: int, batch_size: int
) -> Tensor:
    steps = max(2, min(_MOST_STEPS, budget // gradients.CALLS_PER_PASS))
    size = max(1, batch_size // 2)
    method = attr.IntegratedGradients(model)
    return method.attribute(x, baseline, target, n_steps=steps, internal_batch_size=size)


def _deeplift(model: nn.Module, x: Tensor, target: int, baseline: Tensor) -> Tensor:
    return attr.DeepLift(model).attribute(x.requires_grad_(), baseline, target)


def _plain(method: Any, model: nn.Module, x: Tensor, target: int) -> Tensor:
    return method(model).attribute(x.requires_grad_(), target=target)


def _random(job: Job) -> Tensor:
    # Seeded by the image too: one fixed vector would look perfectly insensitive to noise.
    image = zlib.crc32(job.session.image.digest().encode())
    return torch.from_numpy(np.random.default_rng([job.seed, image]).normal(size=len(job.game)))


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
