"""Mask designs. Masks are drawn on the CPU, so a seed gives the same ones on every device.

A design is an endless sequence fixed by the seed: asking for more masks never changes
the earlier ones.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_MAX_ENUMERATED = 16
_Blocks = Iterator[tuple[np.ndarray, np.ndarray]]


def random_masks(n_samples: int, n_segments: int, seed: int) -> Tensor:
    """Return (N, S) bool masks that show each segment independently with probability ½."""
    return torch.from_numpy(np.random.default_rng(seed).random((n_samples, n_segments)) < 0.5)


def paired_masks(n_samples: int, n_segments: int, seed: int) -> Tensor:
    """Return (N, S) bool masks in which each odd row is the complement of the row before.

    The even rows come in blocks of M, the smallest power of two that is at least S: the rows
    of a Hadamard matrix, shuffled, with its columns shuffled and flipped at random. Any one
    mask is uniform. Over a whole block no segment is confounded with another, and within a
    pair none is confounded with an interaction of two. Up to 16 segments, no mask repeats
    until all 2^S have been drawn.
    """
    order = 1 << (n_segments - 1).bit_length()
    n_pairs = (n_samples + 1) // 2
    rng = np.random.default_rng(seed)
    draw = _disjoint_blocks if n_segments <= _MAX_ENUMERATED else _independent_blocks
    blocks = draw(order, n_segments, rng)
    masks = np.empty((2 * n_pairs, n_segments), dtype=bool)
    for start in range(0, n_pairs, order):
        columns, flips = next(blocks)
        rows = rng.permutation(order)[: n_pairs - start]
        # Which of a pair comes first is random too, or an odd N would favour one side.
        swaps = (rng.random(order) < 0.5)[: len(rows), None]
        masks[2 * start : 2 * (start + order) : 2] = _hadamard(rows, columns) ^ flips ^ swaps
    masks[1::2] = ~masks[::2]
    return torch.from_numpy(masks[:n_samples])


def _hadamard(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return where Sylvester's matrix is negative: the parity of the bits of row & column."""
    bits = rows.astype(np.uint32)[:, None] & columns.astype(np.uint32)
    for shift in (16, 8, 4, 2, 1):
        bits ^= bits >> shift
    return (bits & 1).astype(bool)


def _independent_blocks(order: int, n_segments: int, rng: np.random.Generator) -> _Blocks:
    """Yield each block's (S,) Hadamard columns and (S,) flips, drawn afresh."""
    while True:
        yield rng.permutation(order)[:n_segments], rng.random(n_segments) < 0.5


def _disjoint_blocks(order: int, n_segments: int, rng: np.random.Generator) -> _Blocks:
    """Yield (S,) Hadamard columns and (S,) flips whose blocks tile all masks, again and again.

    A block with its complements takes every value on the columns 0, 1, 2, 4, 8 and so on,
    and those values fix the rest. Each way to flip the rest thus gives a block of its own.
    """
    while True:
        columns = rng.permutation(n_segments)
        rest = np.flatnonzero(columns & (columns - 1))
        for pattern in rng.permutation(1 << len(rest)):
            flips = np.zeros(n_segments, dtype=bool)
            flips[rest] = pattern >> np.arange(len(rest)) & 1
            yield columns, flips
