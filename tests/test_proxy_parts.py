from functools import partial

import numpy as np
import pytest
import torch
from test_proxy import all_masks, interacting, kernel, least_squares, line

from baylime_torch.base.devices import CPU
from baylime_torch.bayes.constants import FITTED
from baylime_torch.bayes.link import fit_link
from baylime_torch.bayes.population import Population
from baylime_torch.bayes.process import fit_process
from baylime_torch.bayes.samples import Samples
from baylime_torch.games.designs import paired_masks


def each_flipped(function, masks):
    return torch.stack([function(masks ^ flip) for flip in torch.eye(masks.shape[1]).bool()], 1)


@pytest.mark.parametrize("width", [0.05, 0.25, 2.0])
def test_population_moments_match_enumeration(width):
    masks = all_masks(9)
    weights, population = kernel(masks, width), Population.of(9, width)
    gram = torch.cov(masks.double().T, correction=0, aweights=weights)
    torch.testing.assert_close(population.gram(), gram)
    torch.testing.assert_close(population.solve(gram), torch.eye(9).double())
    assert population.efficiency == pytest.approx(float(weights.mean() ** 2 / (weights**2).mean()))


@pytest.mark.parametrize("width", [0.02, 0.1, 0.25, 2.0])
def test_flips_give_the_weights_of_a_free_function(width):
    def output(masks):
        return interacting(masks).sigmoid()

    population = Population.of(13, width)
    masks = population.draw(4096, seed=0)
    weights, _ = population.weights_from_flips(masks, output(masks), each_flipped(output, masks))
    truth = least_squares(all_masks(13), output(all_masks(13)), width)[1:]
    assert (weights - truth).norm() < 0.02 * truth.norm()


def fitted_process(paired, count=48):
    masks = paired_masks(count, 14, 0)
    masks = masks if paired else masks[torch.arange(count).roll(1)]
    return fit_process(Samples(masks, interacting(masks), False), line(14), CPU, FITTED)


def predict(process, masks):
    return process.survey(masks, masks[:0])[2]


@pytest.mark.parametrize("paired", [True, False])
def test_flips_match_predicting_each_flipped_mask(paired):
    process, masks = fitted_process(paired), paired_masks(20, 14, 1)
    _, _, scores, flips = process.survey(masks, masks)
    torch.testing.assert_close(flips[:, 0], scores)
    torch.testing.assert_close(flips[:, 1:], each_flipped(partial(predict, process), masks))


def test_splitting_pairs_matches_conditioning_on_all_masks_at_once():
    masks, process = paired_masks(48, 14, 0), fitted_process(paired=True)
    prior, scores = process.prior, interacting(masks)
    root, level = prior.relevance[0].sqrt(), scores.mean()

    def covariance(first, second):
        a, b = 2 * first.double() - 1, 2 * second.double() - 1
        t = a * prior.rates[0] @ b.T
        total = a * root @ prior.layout.correlation @ (b * root).T
        total += prior.odd_radial[0] * (t.sinh() - t) + prior.even_radial * t.cosh()
        for (i, j), variance in zip(prior.layout.pairs.T, prior.products[0], strict=True):
            total += variance * (a[:, i] * a[:, j]).outer(b[:, i] * b[:, j])
        return total

    within = prior.even_noise + prior.odd_noise[0] * torch.tensor([[1, -1], [-1, 1]])
    gram = covariance(masks, masks) + torch.block_diag(*[within] * 24)
    new = paired_masks(10, 14, 1)
    expected = level + covariance(new, masks) @ torch.linalg.solve(gram, scores - level)
    held_out, _, predicted, _ = process.survey(new, new[:0])
    torch.testing.assert_close(predicted, expected)
    without = level + gram[:2, 2:] @ torch.linalg.solve(gram[2:, 2:], scores[2:] - level)
    torch.testing.assert_close(held_out[:2], without)


@pytest.mark.parametrize("level", [-14.0, 0.0, 3.0])
@pytest.mark.parametrize("deviation", [0.0, 1.5])
def test_link_matches_averaging_the_sigmoid_over_noise(level, deviation):
    rng = torch.Generator().manual_seed(0)
    predicted, noise = torch.randn(2, 40000, generator=rng).double()
    link = fit_link(level + predicted, level + predicted + deviation * noise)
    at = level + torch.linspace(-1.5, 1.5, 7).double()
    nodes, shares = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(60))
    expected = (at[:, None] + deviation * nodes).sigmoid() @ shares / shares.sum()
    torch.testing.assert_close(link(at), expected, rtol=0.06 * deviation + 1e-9, atol=0)
