"""Whether the weight lies on a few features. No model is needed."""

import torch
from torch import Tensor

from ..base.devices import on_cpu
from .attribution import Attribution, Partition, partition_of, weights_of


@on_cpu()
def complexity(attribution: Attribution, *, segments: Partition = None) -> float:
    """Return the entropy −Σ pⱼ ln pⱼ of p = |w| / Σ|w|, from 0 to ln S. Lower is simpler."""
    return float(torch.special.entr(_shares(attribution, segments)).sum())


@on_cpu()
def sparseness(attribution: Attribution, *, segments: Partition = None) -> float:
    """Return the Gini index Σ (2k − S − 1) p₍ₖ₎ / S of ascending p = |w| / Σ|w|.

    It is 0 for equal weights and 1 − 1/S for a single one. Higher is simpler.
    """
    shares = _shares(attribution, segments).sort().values
    size = len(shares)
    return float(torch.arange(1 - size, size, 2).double() @ shares) / size


def _shares(attribution: Attribution, segments: Partition) -> Tensor:
    sizes = weights_of(attribution, partition_of(segments, attribution)).abs()
    return sizes / sizes.sum()  # NaN for an all-zero map
