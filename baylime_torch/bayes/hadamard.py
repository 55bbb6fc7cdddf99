"""Rows of Hadamard matrices: masks over which every two segments are uncorrelated."""

from collections.abc import Iterator

import numpy as np

_MAX_ENUMERATED = 16
_Blocks = Iterator[tuple[np.ndarray, np.ndarray]]


def hadamard_rows(count: int, size: int, seed: int) -> np.ndarray:
    """Return the first `count` rows of an endless sequence fixed by the seed, (count, S) bool.

    The rows come in blocks of M, the smallest power of two that is at least S: the rows of a
    Hadamard matrix, shuffled, with its columns shuffled and flipped at random. Any one row is
    uniform. For S up to 16, no row or its complement repeats until all have been drawn.
    """
    order = 1 << (size - 1).bit_length()
    rng = np.random.default_rng(seed)
    blocks = (_disjoint_blocks if size <= _MAX_ENUMERATED else _independent_blocks)(
        size, order, rng
    )
    result = np.empty((count, size), dtype=bool)
    for start in range(0, count, order):
        columns, flips = next(blocks)
        rows = rng.permutation(order)[: count - start]
        # Disjoint blocks leave some columns unflipped, so rows are complemented at random too.
        swaps = (rng.random(order) < 0.5)[: len(rows), None]
        result[start : start + order] = _sylvester(rows, columns) ^ flips ^ swaps
    return result


def _sylvester(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return where Sylvester's matrix is negative: the parity of the bits of row & column."""
    bits = rows.astype(np.uint32)[:, None] & columns.astype(np.uint32)
    for shift in (16, 8, 4, 2, 1):
        bits ^= bits >> shift
    return (bits & 1).astype(bool)


def _independent_blocks(size: int, order: int, rng: np.random.Generator) -> _Blocks:
    """Yield each block's (S,) Hadamard columns and (S,) flips, drawn afresh."""
    while True:
        yield rng.permutation(order)[:size], rng.random(size) < 0.5


def _disjoint_blocks(size: int, order: int, rng: np.random.Generator) -> _Blocks:
    """Yield (S,) Hadamard columns and (S,) flips whose blocks tile all masks, again and again.

    A block with its complements takes every value on the columns 0, 1, 2, 4, 8 and so on,
    and those values fix the rest. Each way to flip the rest thus gives a block of its own.
    """
    while True:
        columns = rng.permutation(size)
        rest = np.flatnonzero(columns & (columns - 1))
        for pattern in rng.permutation(1 << len(rest)):
            flips = np.zeros(size, dtype=bool)
            flips[rest] = pattern >> np.arange(len(rest)) & 1
            yield columns, flips
