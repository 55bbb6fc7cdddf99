"""Mask designs. Masks are drawn on the CPU, so a seed gives the same ones on every device.

A design is an endless sequence fixed by the seed: asking for more masks never changes
the earlier ones.
"""

import numpy as np
import torch
from torch import Tensor


def random_masks(n_samples: int, n_segments: int, seed: int) -> Tensor:
    """Return (N, S) bool masks that show each segment independently with probability ½."""
    return torch.from_numpy(np.random.default_rng(seed).random((n_samples, n_segments)) < 0.5)
