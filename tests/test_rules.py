"""Intervals and stopping rules on models that decide by rule, or at random."""

import pytest
import torch
from test_proxy import all_masks, line

import baylime_torch as bl
from baylime_torch.bayes.prior import Shapes
from baylime_torch.bayes.proxy import fit_proxy
from baylime_torch.bayes.samples import Samples
from baylime_torch.games.designs import paired_masks

SIZE, FLAT = 40, 1e3  # under so wide a kernel, a weight is a difference of two means
RULES = {
    "all": lambda z: z.all(1),
    "any": lambda z: z.any(1),
    "all but one": lambda z: (~z).sum(1) <= 1,
    "odd": lambda z: z.sum(1) % 2 == 1,
}


def fit(rule, count, n_samples, seed, prior=None):
    deciding = torch.randperm(SIZE, generator=torch.Generator().manual_seed(seed))[:count]
    masks = paired_masks(n_samples, SIZE, seed)
    ends = torch.tensor([[True], [False]]).expand(2, count)
    scores, ends = (16 * RULES[rule](z).double() - 8 for z in (masks[:, deciding], ends))
    samples = Samples(masks, scores, True, tuple(ends.tolist()))
    return fit_proxy(samples, FLAT, prior, line(SIZE)), deciding


@pytest.mark.parametrize("count", [3, 6, 8])
@pytest.mark.parametrize("rule", RULES)
def test_intervals_hold_on_the_deciding_segments_and_are_no_wider_than_needed(rule, count):
    every = all_masks(count)
    outputs = (16 * RULES[rule](every).double() - 8).sigmoid()
    truth = outputs[every[:, 0]].mean() - outputs[~every[:, 0]].mean()
    fits = [fit(rule, count, 256, seed) for seed in range(8)]
    errors = torch.cat([found.mean[deciding] - truth for found, deciding in fits])
    stds = torch.cat([found.std[deciding] for found, deciding in fits])
    assert (errors.abs() <= 1.96 * stds).double().mean() >= 0.85
    # Counting the outputs, with three more events for caution, would be this sure.
    assert stds.median() < 3 * (4 * (256 * outputs.var() + 3)).sqrt() / 256


@pytest.mark.parametrize("rule", ["all", "any"])
def test_no_stopping_rule_is_met_on_what_no_sample_has_shown(rule):
    found, _ = fit(rule, 20, 512, 0)
    assert not found.mean.any() and found.std.min() > 1 / 512
    assert not bl.TopSettled(3).met(found) and not bl.Tolerance(0.001).met(found)


def test_a_random_model_is_not_exact_once_every_mask_is_seen():
    def run(seed):
        noise = torch.randn(130, generator=torch.Generator().manual_seed(seed)).double()
        masks = paired_masks(128, 7, seed)
        ends = 2 + float(noise[-1]), float(noise[-2])
        return fit_proxy(Samples(masks, 2 * masks[:, 0] + noise[:128], True, ends), 0.25)

    runs = [run(seed) for seed in range(20)]
    spread = torch.stack([found.mean for found in runs]).std(0).mean()
    assert spread < torch.stack([found.std for found in runs]).mean() < 3 * spread


def test_a_map_that_peaks_on_the_only_segment_that_matters_is_trusted():
    place = fit("all", 1, 128, 0)[1]
    peak = (-((torch.arange(SIZE) - place).double() ** 2) / 4).exp()
    assert fit("all", 1, 128, 0, Shapes(("map",), peak[None]))[0].trust["map"] > 3
