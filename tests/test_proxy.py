import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from baylime_torch.bayes.prior import Prior, Shapes
from baylime_torch.bayes.proxy import fit_proxy
from baylime_torch.bayes.samples import Geometry, Samples
from baylime_torch.games.designs import paired_masks, random_masks

SIZE = 16


def all_masks(size):
    return (torch.arange(2**size)[:, None] >> torch.arange(size) & 1).bool()


def kernel(masks, width):
    return torch.exp(-((1 - masks.double().mean(1).sqrt()) ** 2) / (2 * width**2))


def least_squares(masks, outputs, width):
    """Return the intercept, then the weights, straight from their definition."""
    root = kernel(masks, width).sqrt().numpy()
    design = np.column_stack([np.ones(len(masks)), masks.numpy()]) * root[:, None]
    return torch.from_numpy(np.linalg.lstsq(design, outputs.numpy() * root, rcond=None)[0])


def effects(size):
    rng = torch.Generator().manual_seed(size)
    return torch.randn(size, generator=rng).double() * 0.9 ** torch.arange(size)


def interacting(masks):
    z = masks.double()
    a, b, c, d = (z[:, i % z.shape[1]] for i in (0, 3, 7, 12))
    return (2 * z - 1) @ effects(z.shape[1]) * 0.7 + 2 * a * b - 1.5 * c * d + 2 * a * c * d - 1


MODELS = {
    "interacting": interacting,
    "saturated": lambda masks: 10 + 0.6 * interacting(masks),
    "hard": lambda masks: 28 * interacting(masks).sign(),
}


def sampled(model, count, size=SIZE, seed=0, design=paired_masks, sigmoid=True):
    masks = design(count, size, seed)
    return Samples(masks, model(masks), sigmoid)


@cache
def exact(name, width=0.25):
    masks = all_masks(SIZE)
    return least_squares(masks, MODELS[name](masks).sigmoid(), width)[1:]


def line(size):
    centres = torch.linspace(0, 1, size).double()[:, None]
    return Geometry(centres, torch.full((size,), 1 / size).double())


def error(weights, truth):
    return float((weights - truth).norm() / truth.norm())


def assert_sound(posterior):
    assert posterior.mean.isfinite().all() and math.isfinite(posterior.intercept)
    assert torch.equal(posterior.covariance, posterior.covariance.T)
    eigenvalues = torch.linalg.eigvalsh(posterior.covariance)
    assert eigenvalues[0] >= -1e-9 * eigenvalues[-1]


@pytest.mark.parametrize("size", [1, 2, 5, 9])
@pytest.mark.parametrize("width", [0.15, 2.0])
def test_sampling_every_mask_gives_the_exact_weights(size, width):
    posterior = fit_proxy(sampled(interacting, 2**size + 3, size), width, geometry=line(size))
    masks = all_masks(size)
    truth = least_squares(masks, interacting(masks).sigmoid(), width)
    torch.testing.assert_close(posterior.mean, truth[1:], rtol=0, atol=1e-7)
    assert posterior.intercept == pytest.approx(float(truth[0]), abs=1e-7)
    assert posterior.std.max() < 1e-7


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("width", [0.1, 0.25, 2.0])
def test_beats_least_squares_with_intervals_that_hold(name, width):
    truth, ours, theirs, covered, widths = exact(name, width), [], [], [], []
    for seed in range(8):
        posterior = fit_proxy(sampled(MODELS[name], 256, seed=seed), width, geometry=line(SIZE))
        plain = sampled(MODELS[name], 256, seed=seed, design=random_masks)
        ours.append(error(posterior.mean, truth))
        theirs.append(error(least_squares(plain.masks, plain.outputs, width)[1:], truth))
        covered.append((posterior.mean - truth).abs() <= 1.96 * posterior.std)
        widths.append(posterior.std.norm() / truth.norm())
    # A hard classifier has no log-odds to learn from, and need only be no worse.
    assert np.mean(ours) < (1.1 if name == "hard" else 0.6) * np.mean(theirs)
    assert torch.cat(covered).double().mean() > 0.85
    assert np.mean(widths) < 4 * np.mean(ours)  # nor are they far wider than the errors


def test_unpaired_masks_beat_least_squares_on_the_same_masks():
    truth, ratios = exact("interacting"), []
    for seed in range(8):
        samples = sampled(interacting, 256, seed=seed, design=random_masks)
        plain = least_squares(samples.masks, samples.outputs, 0.25)[1:]
        ratios.append(error(fit_proxy(samples, 0.25).mean, truth) / error(plain, truth))
    assert np.mean(ratios) < 0.8


def test_many_samples_remove_what_the_proxy_gets_wrong():
    # Four idle segments keep the masks too many to count off one by one.
    def model(masks):
        return MODELS["hard"](masks[:, :SIZE])

    truth = torch.cat([exact("hard", 1e3), torch.zeros(4)])
    few, many = (fit_proxy(sampled(model, count, SIZE + 4), 1e3) for count in (1024, 16384))
    assert error(many.mean, truth) < 0.4 * error(few.mean, truth)
    assert ((many.mean - truth).abs() < 4 * many.std).all()


@pytest.mark.parametrize("sigmoid", [False, True])
def test_an_output_that_is_linear_is_recovered(sigmoid):
    truth = effects(30) / 40
    masks = paired_masks(256, 30, 0)
    outputs = 0.5 + masks.double() @ truth
    posterior = fit_proxy(Samples(masks, outputs.logit() if sigmoid else outputs, sigmoid), 0.25)
    assert error(posterior.mean, truth) < 1e-8
    assert posterior.intercept == pytest.approx(0.5) and posterior.r2 == pytest.approx(1)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0.0), (1e6, -1e6), (-1.0, 1e6)])
def test_regression_weights_follow_the_output_units(scale, offset):
    samples = sampled(interacting, 128, 30, sigmoid=False)
    plain = fit_proxy(samples, 0.25)
    moved = fit_proxy(replace(samples, scores=scale * samples.scores + offset), 0.25)
    torch.testing.assert_close(moved.mean / scale, plain.mean, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(moved.std / abs(scale), plain.std, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("size", [3, 60])
def test_a_constant_output_has_zero_weights(size, sigmoid):
    masks = paired_masks(256, size, 0)
    samples = Samples(masks, torch.full((256,), 0.3).double(), sigmoid)
    posterior = fit_proxy(samples, 0.25, Shapes(("map",), effects(size)[None]))
    assert not posterior.mean.any() and posterior.std.max() < 1e-12
    assert posterior.intercept == pytest.approx(float(samples.outputs[0]))
    assert math.isnan(posterior.r2) and posterior.trust == {"map": 0.0}


def test_an_output_that_first_moves_late_still_has_uncertainty():
    masks = paired_masks(3000, 20, 0)
    scores = torch.full((3000,), -28.0).double().index_fill(0, torch.tensor([2000, 2500]), 28)
    posterior = fit_proxy(Samples(masks, scores, True), 0.25)
    assert_sound(posterior)
    assert (posterior.mean.abs() < 3 * posterior.std).all()


@pytest.mark.parametrize("design", [paired_masks, random_masks])
@pytest.mark.parametrize("size", [1, 2, 3, 11, 40])
def test_any_number_of_samples_gives_a_sound_posterior(size, design):
    shapes = Shapes(("a", "b"), torch.stack([effects(size), torch.ones(size)]))
    for count in (1, 2, 3, 4, 7, 41, 81):
        for geometry in (None, line(size)):
            posterior = fit_proxy(
                sampled(interacting, count, size, 1, design), 0.25, shapes, geometry
            )
            assert_sound(posterior)
            assert all(map(math.isfinite, posterior.trust.values()))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("width", [1e-9, 0.01, 0.03])
def test_a_kernel_that_leaves_no_samples_gives_wide_intervals(name, width):
    posterior = fit_proxy(sampled(MODELS[name], 256, 60), width)
    assert_sound(posterior)
    assert posterior.std.min() > 0.25 and math.isnan(posterior.r2)


def test_a_model_that_answers_one_mask_in_several_ways_keeps_its_uncertainty():
    masks = paired_masks(400, 3, 0)
    noise = torch.randn(400, generator=torch.Generator().manual_seed(0)).double()
    posterior = fit_proxy(Samples(masks, masks.double() @ effects(3) + noise, False), 1e3)
    torch.testing.assert_close(posterior.std, torch.full((3,), 0.1).double(), rtol=0.15, atol=0)


def test_noise_in_the_scores_barely_moves_the_weights():
    samples = sampled(interacting, 256, 60)
    noise = 0.02 * torch.randn(256, generator=torch.Generator().manual_seed(0)).double()
    noisy = replace(samples, scores=samples.scores + noise)
    clean = fit_proxy(samples, 0.25, geometry=line(60)).mean
    assert error(fit_proxy(noisy, 0.25, geometry=line(60)).mean, clean) < 0.01


def mean_error(prior, count):
    fits = (fit_proxy(sampled(interacting, count, seed=seed), 0.25, prior) for seed in range(8))
    return np.mean([error(fit.mean, exact("interacting")) for fit in fits])


def test_a_good_prior_helps():
    assert mean_error(Prior(exact("interacting")), 128) < 0.65 * mean_error(None, 128)


def test_a_misleading_prior_does_no_harm():
    assert mean_error(Prior(exact("interacting").roll(5)), 128) < 1.05 * mean_error(None, 128)


def test_its_own_result_as_the_prior_makes_a_fit_no_surer():
    samples = sampled(interacting, 128, 30)
    plain = fit_proxy(samples, 0.25)
    torch.testing.assert_close(fit_proxy(samples, 0.25, Prior(plain.mean)).std, plain.std)


def test_trust_tells_shapes_apart_at_any_scale():
    truth, samples = exact("interacting"), sampled(interacting, 256)
    shapes = {"good": 1e-200 * truth, "wrong": 1e200 * truth.roll(5), "zero": 0 * truth}
    trust = fit_proxy(samples, 0.25, Shapes(tuple(shapes), torch.stack([*shapes.values()]))).trust
    assert trust["good"] > 5 and abs(trust["wrong"]) < 3 and trust["zero"] == 0
    assert fit_proxy(samples, 0.25, Shapes(("negated",), -truth[None])).trust["negated"] < -5


def test_a_prior_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="3 values but the image has 16 segments"):
        fit_proxy(sampled(interacting, 32), 0.25, Prior([1.0, 2.0, 3.0]))


def test_r2_matches_the_surrogate_on_new_masks():
    posterior = fit_proxy(sampled(interacting, 512, 40), 0.25)
    new = sampled(interacting, 20000, 40, 1, random_masks)
    share = kernel(new.masks, 0.25) / kernel(new.masks, 0.25).sum()
    residuals = new.outputs - new.masks.double() @ posterior.mean - posterior.intercept
    r2 = 1 - share @ residuals**2 / (share @ (new.outputs - share @ new.outputs) ** 2)
    assert posterior.r2 == pytest.approx(float(r2), abs=0.03)


def test_fits_are_repeatable_across_threads_and_change_nothing():
    samples = sampled(interacting, 128, 30)
    state, scores = torch.get_rng_state(), samples.scores.clone()
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: fit_proxy(samples, 0.25, None, line(30)), range(4))
    assert all(torch.equal(first.covariance, other.covariance) for other in others)
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(scores, samples.scores)


def test_the_default_device_is_not_used():
    samples, geometry = sampled(interacting, 64, 9), line(9)
    expected = fit_proxy(samples, 0.25, None, geometry).mean
    with torch.device("meta"):
        assert torch.equal(fit_proxy(samples, 0.25, None, geometry).mean, expected)
