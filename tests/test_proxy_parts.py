import numpy as np
import pytest
import torch
from test_proxy import all_masks, interacting, kernel, least_squares, line

from baylime_torch.bayes.link import Link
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


def fitted_process(paired):
    masks = paired_masks(48, 14, 0)
    scores = interacting(masks)
    scores = (scores - scores.mean()) / scores.std()
    shapes = torch.arange(14.0).double()[None]
    return masks, scores, fit_process(masks, scores, paired, shapes, line(14))


@pytest.mark.parametrize("paired", [True, False])
def test_flips_match_predicting_each_flipped_mask(paired):
    process, masks = fitted_process(paired)[2], paired_masks(20, 14, 1)
    scores, flipped = process.predict_flips(masks)
    torch.testing.assert_close(scores, process.predict(masks))
    torch.testing.assert_close(flipped, each_flipped(process.predict, masks))


def test_splitting_pairs_matches_conditioning_on_all_masks_at_once():
    masks, scores, process = fitted_process(paired=True)
    prior = process.kernel

    def covariance(first, second):
        a, b = 2 * first.double() - 1, 2 * second.double() - 1
        t = a * prior.rates @ b.T
        total = 1 + a @ prior.linear @ b.T
        total += prior.odd_radial * (t.sinh() - t) + prior.even_radial * t.cosh()
        u, v = a @ prior.direction, b @ prior.direction
        total += prior.square * (u**2).outer(v**2) + prior.cube * (u**3 - 3 * u).outer(v**3 - 3 * v)
        for products in (prior.pairs, prior.triples):
            total += (
                a[:, products.members].prod(2)
                * products.variances
                @ b[:, products.members].prod(2).T
            )
        return total

    within = prior.even_noise + prior.odd_noise * torch.tensor([[1, -1], [-1, 1]])
    gram = covariance(masks, masks) + torch.block_diag(*[within] * 24)
    new = paired_masks(10, 14, 1)
    expected = covariance(new, masks) @ torch.linalg.solve(gram, scores)
    torch.testing.assert_close(process.predict(new), expected)


@pytest.mark.parametrize("variance", [0.0, 0.3, 2.0])
def test_link_matches_averaging_the_sigmoid_over_noise(variance):
    scores = torch.linspace(-15, 6, 43).double()
    link, standard = Link.standardise(Samples(paired_masks(43, 2, 0), scores, True))
    nodes, shares = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(60))
    expected = (scores[:, None] + variance**0.5 * nodes).sigmoid() @ shares / shares.sum()
    actual = link.output(standard, variance / link.scale**2)
    torch.testing.assert_close(actual, expected, rtol=0.1 * variance + 1e-9, atol=0)
