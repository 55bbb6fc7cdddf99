"""Mask designs. Masks are drawn on the CPU, so a seed gives the same ones on every device.

A design is an endless sequence fixed by the seed: asking for more masks never changes
the earlier ones.
"""

import numpy as np
import torch
from torch import Tensor

from ..bayes.hadamard import hadamard_rows

_MAX_ENUMERATED = 16


def random_masks(n_samples: int, n_segments: int, seed: int) -> Tensor:
    """Return (N, S) bool masks that show each segment independently with probability ½."""
    return torch.from_numpy(np.random.default_rng(seed).random((n_samples, n_segments)) < 0.5)


def paired_masks(n_samples: int, n_segments: int, seed: int) -> Tensor:
    """Return (N, S) bool masks: rows of random Hadamard matrices, each followed by its complement.

    Any one mask is uniform. Within a pair, no segment is confounded with an interaction of two.
    Over a block of a little more than 2S masks, none is confounded
    with another segment. Up to 16 segments, a block would confound each with a few interactions
    of three, so the pairs are drawn at random instead, and none repeats until all have been.
    """
    draw = hadamard_rows if n_segments > _MAX_ENUMERATED else _enumerated_rows
    rows = draw((n_samples + 1) // 2, n_segments, seed)
    return torch.from_numpy(np.stack([rows, ~rows], 1).reshape(-1, n_segments)[:n_samples])


def _enumerated_rows(count: int, size: int, seed: int) -> np.ndarray:
    """Return (count, S) bool: one mask of every pair, in random order, again and again."""
    rng = np.random.default_rng(seed)
    pairs = 1 << (size - 1)
    codes = np.empty(count, dtype=np.int64)
    for start in range(0, count, pairs):
        swapped = rng.permutation(pairs) ^ rng.integers(2, size=pairs) * (2 * pairs - 1)
        codes[start : start + pairs] = swapped[: count - start]
    return (codes[:, None] >> np.arange(size) & 1).astype(bool)
