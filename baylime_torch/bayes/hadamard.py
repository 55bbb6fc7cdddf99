"""Rows of Hadamard matrices: masks over which every two segments are uncorrelated."""

import numpy as np


def hadamard_rows(count: int, size: int, seed: int) -> np.ndarray:
    """Return the first `count` rows of an endless sequence fixed by the seed, (count, S) bool.

    The rows come in blocks of M, the smallest power of two that is at least S: the rows of a
    Hadamard matrix, shuffled, with its columns shuffled and its rows and columns flipped at
    random. Any one row is uniform.
    """
    order = 1 << (size - 1).bit_length()
    rng = np.random.default_rng(seed)
    result = np.empty((count, size), dtype=bool)
    for start in range(0, count, order):
        columns, flips = rng.permutation(order)[:size], rng.random(size) < 0.5
        rows = rng.permutation(order)[: count - start]
        swaps = (rng.random(order) < 0.5)[: len(rows), None]
        result[start : start + order] = _sylvester(rows, columns) ^ flips ^ swaps
    return result


def _sylvester(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return where Sylvester's matrix is negative: the parity of the bits of row & column."""
    bits = rows.astype(np.uint32)[:, None] & columns.astype(np.uint32)
    for shift in (16, 8, 4, 2, 1):
        bits ^= bits >> shift
    return (bits & 1).astype(bool)
