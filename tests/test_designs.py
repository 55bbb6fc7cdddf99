import numpy as np
import pytest
import torch

from baylime_torch.games.designs import paired_masks


@pytest.mark.parametrize("n_segments", [1, 2, 5, 16, 17, 64, 65, 4096])
def test_more_masks_keep_the_earlier_ones(n_segments):
    many = paired_masks(700, n_segments, seed=3)
    assert many.shape == (700, n_segments) and many.dtype == torch.bool
    for count in (0, 1, 2, 37, 128, 699):
        assert torch.equal(paired_masks(count, n_segments, seed=3), many[:count])


@pytest.mark.parametrize("n_segments", [1, 9, 60])
def test_each_mask_is_followed_by_its_complement(n_segments):
    masks = paired_masks(300, n_segments, seed=0)
    assert torch.equal(masks[::2], ~masks[1::2])


@pytest.mark.parametrize(
    ("n_segments", "block"), [(3, 8), (17, 40), (50, 120), (60, 120), (64, 136)]
)
def test_segments_are_orthogonal_in_every_block(n_segments, block):
    for signs in (2.0 * paired_masks(3 * block, n_segments, seed=1) - 1).split(block):
        assert torch.equal(signs.T @ signs, block * torch.eye(n_segments))


def test_no_product_of_three_segments_passes_for_a_fourth():
    signs = 2.0 * paired_masks(120, 60, seed=1) - 1
    triples = signs[:, torch.combinations(torch.arange(60), 3)].prod(2)
    assert (signs.T @ triples).abs().max() / len(signs) < 0.3


@pytest.mark.parametrize("n_segments", range(1, 13))
def test_few_segments_are_enumerated_before_any_mask_repeats(n_segments):
    for masks in paired_masks(2 * 2**n_segments, n_segments, seed=2).split(2**n_segments):
        assert len(masks.unique(dim=0)) == 2**n_segments


def test_seeds_share_no_mask():
    masks = torch.cat([paired_masks(256, 60, seed) for seed in range(4)])
    assert len(masks.unique(dim=0)) == 1024


def test_any_one_mask_is_uniform():
    firsts = torch.cat([paired_masks(1, 4, seed) for seed in range(1600)])
    counts = torch.bincount(firsts.long() @ 2 ** torch.arange(4), minlength=16)
    assert counts.min() > 65 and counts.max() < 135


def test_global_generators_are_left_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    paired_masks(64, 20, seed=0)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
