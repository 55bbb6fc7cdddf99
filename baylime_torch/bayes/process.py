"""A Gaussian process for each cell, whose sum predicts a model's score from the mask.

This is the heavy algebra of the fit. It runs on any device, and waits for it once.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.devices import CPU, send, widest_float
from .conditioning import add_to_diagonal
from .constants import Constants
from .process_prior import Layout, ProcessPrior, normalised
from .samples import Geometry, Samples

_CPU_BLOCK, _GPU_BLOCK = 2**19, 2**25  # entries in the largest array of a block of predictions
_SMALLEST_HALVED = 32


@dataclass(frozen=True, eq=False)
class Process:
    """The posterior mean of K channels, as a function of masks coded x = ±1.

    The score is −log Σ_k exp(−channel k). Channels are held less `centre` and over `scale`.

    Attributes:
        prior: Its covariance between masks.
        x: (n, S) the masks fitted, one from each pair if they are paired.
        centre, scale: Of the fitted scores. Where there are rivals, the scale is 1.
        level: (K,) the constant terms.
        effects: (S, K) coefficients of x.
        products: (S, S, K) symmetric: half of xᵀ products x is what neighbours add.
        rising, falling: (C n, K) coefficients of exp t and exp −t, by cell and fitted mask.
        held_out: (N,) each score as predicted without it, or without its pair.
        unsure: (S,) the main effects' variances, over that of a held-out residual.
    """

    prior: ProcessPrior
    x: Tensor
    centre: float
    scale: float
    level: Tensor
    effects: Tensor
    products: Tensor
    rising: Tensor
    falling: Tensor
    held_out: Tensor
    unsure: Tensor

    def survey(self, masks: Tensor, free: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return all that is needed of the process, in float64 on the CPU.

        Args:
            masks: (L, S) bool, to be predicted.
            free: (M, S) bool, to be predicted as they are and with each segment flipped.

        Returns:
            The held-out scores (N,), `unsure` (S,), the scores of `masks` (L,), and those
            of the free masks (M, 1 + S).
        """
        device, size = self.x.device, self.x.shape[1]
        width = max(len(self.rising), self.effects.numel())
        step = max(16, (_CPU_BLOCK if device == CPU else _GPU_BLOCK) // width)
        rates = self.prior.rates[:, None]
        rated, flipping = ((self.x * by).flatten(0, 1) for by in (rates, (2 * rates).sinh()))
        blocks = _signs(torch.cat([free, masks]), self.x).split(step)
        scores, flips = [], []
        for start, x in zip(range(0, len(free) + len(masks), step), blocks, strict=True):
            plain, flipped = self._predict(x, rated, flipping if start < len(free) else None)
            scores.append(plain)
            flips += [] if flipped is None else [flipped]
        parts = [self.held_out, *scores, *(part.flatten() for part in flips), self.unsure]
        found = torch.cat(parts).cpu().double()
        values = self.centre + self.scale * found[:-size]
        sizes = len(self.held_out), len(free), len(masks)
        held_out, at_free, at_masks = values[: sum(sizes)].split(sizes)
        flipped = values[sum(sizes) :][: len(free) * size].view(len(free), size)
        return held_out, found[-size:], at_masks, torch.cat([at_free[:, None], flipped], 1)

    def _predict(
        self, x: Tensor, rated: Tensor, flipping: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        rising = (x @ rated.T).exp()
        falling = rising.reciprocal()
        partners = (x @ self.products.flatten(1)).view(len(x), *self.effects.shape)
        radial = torch.addmm(self.level, rising, self.rising).addmm(falling, self.falling)
        own = x[..., None] * (self.effects + partners)
        channels = radial + (x @ self.effects + own.sum(1)) / 2
        if flipping is None:
            return _score(channels), None
        # A flip of j negates every product that holds j, and scales each exp(±t) by
        # cosh 2r_j ∓ x_j x'_j sinh 2r_j, so all S flips cost little more than one prediction.
        # That second change is small, and is found for the mask's own mix of rivals alone.
        mix = (-channels).softmax(1)
        rising, falling = rising * (mix @ self.rising.T), falling * (mix @ self.falling.T)
        by_cell = (rising + falling).view(len(x), len(self.prior.rates), -1).sum(2)
        change = by_cell @ ((2 * self.prior.rates).cosh() - 1) - x * ((rising - falling) @ flipping)
        return _score(channels), _score(channels[:, None].add(own, alpha=-2)) + change


def fit_process(
    samples: Samples, geometry: Geometry | None, device: torch.device, constants: Constants
) -> Process:
    """Condition the process on samples, all of them detailed.

    Paired masks, of which there must be an even number, split the problem exactly into two of half
    the size: differences within pairs see only the odd covariance, and their means only the even.
    """
    cells, paired, scores = samples.cells, samples.paired, samples.scores
    # Probabilities of rivals give scores a unit. Without them, any unit must fit into float32.
    centre = float(scores.mean())
    scale = 1.0 if samples.rivals else float((scores - centre).abs().max()) or 1.0
    channels = ((scores - centre) / scale)[:, None]
    if samples.rivals:
        channels = channels - samples.rivals.shares.double().log_softmax(1)
    channels = send(
        channels.to(torch.float32 if cells and device == CPU else widest_float(device)), device
    )
    level = channels.mean(0)
    y = _by_cell(channels - level, send(cells.values, device) if cells else None)

    x = _signs(samples.masks[::2] if paired else samples.masks, y)
    first, second = y[:, ::2], y[:, 1::2]
    y = torch.stack([first - second, first + second]) / 2 if paired else y[None]
    variances = y.square().mean((2, 3), keepdim=True) + 1e-20
    layout = Layout.of(geometry, cells.grid if cells else (), x, constants)
    prior = ProcessPrior.of(layout, x, y[0], variances[-1] / variances[0], constants)

    # Squeeze-excitation and attention show every cell a little of what all the others see.
    apart = (torch.arange(y.shape[1], device=device) < y.shape[1] - 1)[:, None, None]
    sharing = variances.sum(0) * apart
    sharing = constants.shared * sharing / (sharing.sum() + 1e-30)
    grams = prior.grams(x)
    grams = grams + (sharing.view(1, -1) @ grams.flatten(2)).view_as(grams[:, :1])
    noise = torch.stack([prior.odd_noise, 0 * prior.odd_noise + prior.even_noise])[..., 0]
    grams = add_to_diagonal(grams, noise)
    duals, errors, whitening = _solve(grams if paired else grams.sum(0, keepdim=True), y)
    left: Tensor | float = 1.0
    if cells:
        # Where the cells mislead, the last one, which is given the channels whole, predicts better.
        share = errors[:, :-1].sum(1).square().sum() / (errors[:, -1].square().sum() + 1e-30)
        used, left = apart == (share < 1), share.clamp(1e-9, 1)
        duals, errors = duals * used, errors * used
        duals = duals + sharing * duals.sum(1, keepdim=True)

    residuals = errors.sum(1)
    if paired:
        residuals = torch.stack([residuals[1] + residuals[0], residuals[1] - residuals[0]], 1)
    odd, even = prior.odd_radial * duals[0], prior.even_radial * duals[-1]
    by_pair = (prior.products[..., None] * (prior.pairs_at(x).T @ duals[-1])).sum(0)
    size = x.shape[1]
    products = x.new_zeros(size, size, len(level)).index_put(tuple(layout.pairs), by_pair)
    return Process(
        prior=prior,
        x=x,
        centre=centre,
        scale=scale,
        level=level,
        effects=prior.effects(x.T @ duals[0]),
        products=products + products.transpose(0, 1),
        rising=((even + odd) / 2).flatten(0, 1),
        falling=((even - odd) / 2).flatten(0, 1),
        held_out=_score(channels - residuals.view_as(channels)),
        unsure=_unsure(prior, x, whitening[0], errors[0], sharing) * left**constants.locality,
    )


def _by_cell(channels: Tensor, values: Tensor | None) -> Tensor:
    """Return (C, N, K) centred targets: each cell, what they leave, and the channels themselves."""
    if values is None:
        return channels[None]
    values = values.to(channels.dtype)
    values = values - values.mean(0)
    total = values.sum(1)
    factor = (total * channels).sum() / (total.square().sum() + 1e-30)
    rest = torch.stack([channels - factor * total, channels])
    return torch.cat([factor * values.transpose(0, 1), rest])


def _solve(grams: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return K⁻¹y, the held-out residuals (K⁻¹y)_i / K⁻¹_ii and L⁻¹, for a batch of K = LLᵀ."""
    inverse = _inverse_root(grams)
    duals = inverse.mT @ (inverse @ y)
    return duals, duals / inverse.square().sum(-2)[..., None], inverse


def _inverse_root(grams: Tensor) -> Tensor:
    """Return L⁻¹ for a batch of K = LLᵀ. On a CPU it goes by halves, as products are faster."""
    size = grams.shape[-1]
    if size <= _SMALLEST_HALVED or grams.device != CPU:
        eye = torch.eye(size, dtype=grams.dtype, device=grams.device)
        return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(grams).L, eye, upper=False)
    half = size // 2
    first = _inverse_root(grams[..., :half, :half])
    below = grams[..., half:, :half] @ first.mT
    second = _inverse_root(grams[..., half:, half:] - below @ below.mT)
    inverse = torch.zeros_like(grams)
    inverse[..., :half, :half], inverse[..., half:, half:] = first, second
    inverse[..., half:, :half] = -second @ (below @ first)
    return inverse


def _unsure(
    prior: ProcessPrior, x: Tensor, whitening: Tensor, errors: Tensor, sharing: Tensor
) -> Tensor:
    """Return the (S,) posterior variances of the main effects, over that of a held-out residual.

    Each cell's variances are scaled so that the residuals which it expects match those that it has.
    """
    cross, before = (part + (sharing * part).sum(0) for part in prior.main_effects(x))
    variances = (before[:, 0] - (whitening @ cross).square().sum(1)).clamp_min(0)
    expected = whitening.square().sum(1).reciprocal().mean(1)
    return normalised(errors.square().sum((1, 2))) / expected @ variances


def _score(channels: Tensor) -> Tensor:
    return -(-channels).logsumexp(-1)


def _signs(masks: Tensor, like: Tensor) -> Tensor:
    """Return bool masks as ±1, on the device and in the dtype of another tensor."""
    return 2 * send(masks, like.device).to(like.dtype) - 1
