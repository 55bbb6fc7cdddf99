"""The paper's posterior against oracles that share no code with it."""

import itertools

import numpy as np
import pytest
import torch
from lime.lime_image import LimeImageExplainer
from sklearn.linear_model import BayesianRidge, Ridge
from toys import exact_weights

from baylime_torch import Prior
from baylime_torch.bayes.linear import fit_linear
from baylime_torch.bayes.prior import Shapes
from baylime_torch.bayes.samples import kernel_weights
from baylime_torch.games.designs import random_masks


def problem(n, size, seed=0, noise=0.3):
    rng = torch.Generator().manual_seed(seed)
    masks = random_masks(n, size, seed)
    truth = torch.randn(size, generator=rng).double()
    y = 3 + masks.double() @ truth + noise * torch.randn(n, generator=rng).double()
    return masks, y, kernel_weights(masks, 0.25), truth


def centred(masks, y, w):
    x = masks.double()
    return x - w @ x / w.sum(), y - w @ y / w.sum()


@pytest.mark.parametrize(("n", "size"), [(40, 6), (5, 12), (2, 3), (30, 1)])
def test_full_mode_matches_gaussian_conditioning(n, size):
    masks, y, w, _ = problem(n, size)
    mu, lam, alpha = torch.linspace(-0.2, 0.4, size).double(), 3.0, 50.0
    x, centred_y = centred(masks, y, w)
    gain = torch.linalg.solve(x @ x.T / lam + torch.diag(1 / (alpha * w)), x / lam).T

    posterior = fit_linear(masks, y, w, Prior(mu, lam, alpha))

    torch.testing.assert_close(posterior.mean, mu + gain @ (centred_y - x @ mu))
    torch.testing.assert_close(posterior.covariance, (torch.eye(size) - gain @ x) / lam)


@pytest.mark.parametrize("seed", range(3))
def test_non_informative_mode_matches_bayesian_ridge(seed):
    masks, y, w, _ = problem(150, 20, seed, noise=1.0)
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    oracle = BayesianRidge(tol=1e-12, **flat).fit(masks.double(), y, (w / w.mean()).numpy())

    posterior = fit_linear(masks, y, w)

    np.testing.assert_allclose(posterior.mean, oracle.coef_, atol=1e-6)
    np.testing.assert_allclose(posterior.covariance, oracle.sigma_, atol=1e-6)
    assert posterior.intercept == pytest.approx(oracle.intercept_)


@pytest.mark.parametrize("given", ["precision", "noise_precision"])
def test_what_is_not_given_maximises_the_evidence(given):
    masks, y, w, truth = problem(60, 8)
    x, centred_y = centred(masks, y, w)
    mu = truth * 0.5

    def evidence(precision, noise_precision):
        covariance = x @ x.T / precision + torch.diag(1 / (noise_precision * w))
        return torch.distributions.MultivariateNormal(x @ mu, covariance).log_prob(centred_y)

    fit = fit_linear(masks, y, w, Prior(mu, **{given: 7.0}))
    best = {"precision": fit.precision, "noise_precision": fit.noise_precision}
    assert best[given] == pytest.approx(7.0)
    (free,) = best.keys() - {given}
    for factor in (0.99, 1.01):
        assert evidence(**best) > evidence(**best | {free: best[free] * factor})


def test_all_masks_of_ten_segments_give_the_defined_weights():
    def function(z):
        return torch.sigmoid(z @ torch.linspace(-1, 2, 10).double() + 2 * z[:, 0] * z[:, 1] - 3)

    masks = torch.tensor(list(itertools.product([False, True], repeat=10)))
    flat = Prior(torch.zeros(10), 1e-9, 1.0)
    posterior = fit_linear(masks, function(masks.double()), kernel_weights(masks, 0.25), flat)
    torch.testing.assert_close(posterior.mean, exact_weights(function, 10))


def test_full_mode_reproduces_lime_on_its_own_masks():
    labels, seen = np.arange(12).reshape(3, 4), []

    def predict(images):
        z = images[..., 0].reshape(len(images), -1)
        p = 1 / (1 + np.exp(-(z @ np.linspace(-1, 1, 12) + z[:, 0] * z[:, 5])))
        seen.append(np.c_[z, p])
        return np.c_[1 - p, p]

    theirs = LimeImageExplainer(random_state=0).explain_instance(
        np.ones((3, 4, 3)), predict, hide_color=0, num_samples=200, segmentation_fn=lambda _: labels
    )
    data = torch.from_numpy(np.concatenate(seen))
    masks = data[:, :-1].bool()
    ours = fit_linear(masks, data[:, -1], kernel_weights(masks, 0.25), Prior(np.zeros(12), 1, 1))
    np.testing.assert_allclose(ours.mean, [w for _, w in sorted(theirs.local_exp[1])], atol=1e-9)
    assert ours.intercept == pytest.approx(theirs.intercept[1])


@pytest.mark.parametrize("group", [1, 2])
def test_r2_matches_refitting_without_each_group(group):
    masks, y, w, _ = problem(40, 6, noise=1.0)
    x, held_out = masks.double().numpy(), np.zeros(40)
    for start in range(0, 40, group):
        out = np.arange(40) // group == start // group
        held_out[out] = Ridge(alpha=0.5).fit(x[~out], y[~out], w[~out].numpy()).predict(x[out])
    expected = 1 - w @ (y - torch.from_numpy(held_out)) ** 2 / (w @ centred(masks, y, w)[1] ** 2)
    fit = fit_linear(masks, y, w, Prior(torch.zeros(6), 1.0, 2.0), paired=group == 2)
    assert fit.r2 == pytest.approx(float(expected))


def test_trust_is_learned_whatever_the_maps_units():
    masks, y, w, truth = problem(30, 40)
    good, bad = truth + 0.2 * torch.linspace(-1, 1, 40), truth.roll(7)
    plain = fit_linear(masks, y, w)
    fits = [
        fit_linear(masks, y, w, Shapes(("good", "bad"), torch.stack([good * unit, bad / unit])))
        for unit in (1.0, 1e6)
    ]
    torch.testing.assert_close(fits[0].mean, fits[1].mean)
    assert fits[0].trust["good"] > 10 and abs(fits[0].trust["bad"]) < 3
    assert (fits[0].mean - truth).norm() < 0.3 * (plain.mean - truth).norm()


@pytest.mark.parametrize(("n", "width"), [(200, 0.25), (15, 0.25), (200, 0.02), (200, 0.001)])
def test_intervals_cover_even_with_few_effective_samples(n, width):
    hits = []
    for seed in range(20):
        masks, y, _, truth = problem(n, 20, seed, noise=1.0)
        low, high = fit_linear(masks, y, kernel_weights(masks, width)).interval()
        hits.append((low <= truth) & (truth <= high))
    assert torch.cat(hits).double().mean() > 0.85


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_fit_follows_the_outputs_units(scale):
    masks, y, w, _ = problem(50, 8)
    plain, scaled = fit_linear(masks, y, w), fit_linear(masks, y * scale, w)
    torch.testing.assert_close(scaled.mean / scale, plain.mean)
    torch.testing.assert_close(scaled.std / scale, plain.std)


@pytest.mark.parametrize("prior", [None, Shapes(("map",), torch.zeros(1, 8).double())])
def test_constant_output_gives_zero_weights(prior):
    masks, y, w, _ = problem(50, 8)
    fit = fit_linear(masks, torch.full_like(y, 0.3), w, prior)
    assert not fit.mean.any() and not fit.std.any() and fit.intercept == 0.3


@pytest.mark.parametrize("bad", [{"precision": 0}, {"noise_precision": -1}, {"mean": [[1.0]]}])
def test_bad_prior_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Prior(**{"mean": [0.0]} | bad)
